//! Tasks as clients see them. A task's state is that of its last attempt if that has ended it or still runs,
//! else that of a verdict, else that of its closed step.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_core::job::Step;
use berth_core::protocol::Stream;
use berth_core::server::Progress;
use berth_core::watch::{Fault, Finding, Kind};
use berth_core::{AttemptId, Bytes, JobId, Outcome, State, Usage, WorkerId};
use berth_topo::GpuToken;
use berth_wire::api::{Attempt, Extra, Response, TaskDetails, TaskSummary};
use rusqlite::{Row, params};

use super::read::{PAGE, PAGE_BYTES};
use super::{Cbor, Store, clamped, decoded};
use crate::Error;

const ATTEMPTS_SHOWN: u64 = 100;
/// A few lines of a traceback, and its last.
const STDERR_BYTES: usize = 2_000;
const LAST_LINES: usize = 3;

const ATTEMPT_COLUMNS: &str = "idx, state, attempt, worker, coalesce((SELECT host FROM workers WHERE worker = attempts.worker), ''), \
    started_ms, cpus, gpus, outcome, exit_code, signal, error, wall_us, cpu_us, max_rss_bytes, nodes, gpu_busy_us, \
    coalesce(is_excused, 0), nullif(guesses.memory_bytes, 0)";
const ATTEMPTS: &str = "attempts LEFT JOIN guesses USING (job, idx, attempt)";

impl Store {
    /// The tasks of one step, as far as `indexes` reaches.
    fn tasks_of(
        &self,
        job: JobId,
        step: &Step,
        progress: &Progress,
        indexes: Range<u64>,
    ) -> Result<Vec<TaskSummary>, Error> {
        let sql = format!(
            "SELECT {ATTEMPT_COLUMNS} FROM {ATTEMPTS} WHERE job = ? AND idx >= ? AND idx < ? ORDER BY idx, attempt"
        );
        let mut last: BTreeMap<u64, (State, Attempt)> =
            self.db.rows(&sql, [job.0, indexes.start, indexes.end], attempt)?.into_iter().collect();
        let (is_dead_run, standing) = (self.is_dead_run()?, self.standing(job)?);
        let (verdicts, entries) =
            (self.verdicts(job, indexes.clone())?, self.entries(job, step, indexes.clone())?);
        let is_alone = step.plan.count() == 1 && step.plan.head.is_none();
        let task = |index| {
            let (state, last) = last.remove(&index).unzip();
            let own = state.filter(|state| state.is_final() || (*state == State::Running && !is_dead_run));
            let verdict = verdicts.get(verdicts.partition_point(|verdict| verdict.indexes.end <= index));
            let ruled =
                verdict.filter(|verdict| verdict.indexes.contains(&index)).map(|verdict| verdict.state);
            let state = own.or(ruled).or(progress.closed).unwrap_or(State::Waiting);
            let entry = entries.as_ref().and_then(|entries| entries.get(index));
            TaskSummary {
                name: step.name.as_ref().map(|name| {
                    if is_alone { name.clone() } else { format!("{name}[{}]", step.array_id(index)) }
                }),
                state,
                last,
                parameters: entry.map(|entry| step.program.parameters(entry)).unwrap_or_default(),
                is_held: state == State::Waiting && standing.holds(index),
                ..TaskSummary::untried(index, step.number(index))
            }
        };
        Ok(indexes.map(task).collect())
    }

    /// Only that of the attempt which has ended the task counts.
    fn result_of(&self, job: JobId, task: &TaskSummary) -> Result<Option<Result<Bytes, String>>, Error> {
        let Some(last) =
            task.last.as_ref().filter(|_| matches!(task.state, State::Succeeded | State::Failed))
        else {
            return Ok(None);
        };
        let sql = "SELECT result FROM results WHERE job = ? AND idx = ? AND attempt = ?";
        if let Some(bytes) = self.db.optional::<Vec<u8>>(sql, params![job.0, task.index, last.number])? {
            return Ok(Some(Ok(bytes.into())));
        }
        let sql = "SELECT finding FROM findings WHERE job = ? AND kind = ? AND idx = ? AND attempt = ?";
        let found =
            self.db.rows(sql, params![job.0, Kind::BadResult.name(), task.index, last.number], |row| {
                decoded::<Finding>(row, 0)
            })?;
        Ok(found.into_iter().find_map(|finding| {
            if let Fault::BadResult(flaw) = finding.fault { Some(Err(flaw)) } else { None }
        }))
    }

    /// The lines that most likely say why an attempt has failed. What a launcher adds is the same for every
    /// failure, and many simulation codes write their errors to stdout.
    fn last_words(&mut self, id: AttemptId) -> Result<Vec<u8>, Error> {
        let [output, errors] =
            [Stream::Stdout, Stream::Stderr].map(|stream| self.tail(id, stream, STDERR_BYTES));
        let (output, errors) = (output?, errors?);
        let begins = |line: &[u8], words: [&str; 2]| {
            words.iter().any(|word| line.trim_ascii().starts_with(word.as_bytes()))
        };
        let lines =
            |text| <[u8]>::split(text, |byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
        let mut words = Vec::from_iter(lines(&errors).filter(|line| !begins(line, ["srun:", "slurmstepd"])));
        words.extend(lines(&output).rfind(|line| begins(line, ["ERROR", "FATAL"])));
        Ok(words[words.len().saturating_sub(LAST_LINES)..].join(&b'\n'))
    }

    /// The first task from an index on that has been tried, or has a verdict if those count.
    fn next_with_a_state(&self, job: JobId, from: u64, with_verdicts: bool) -> Result<u64, Error> {
        let tried = self.db.optional(
            "SELECT idx FROM attempts WHERE job = ? AND idx >= ? ORDER BY idx LIMIT 1",
            [job.0, from],
        )?;
        let later = self.db.optional(
            "SELECT idx FROM verdicts WHERE job = ? AND idx >= ? ORDER BY idx LIMIT 1",
            [job.0, from],
        )?;
        let ruled =
            self.verdicts(job, from..from + 1)?.first().map(|_| from).or(later).filter(|_| with_verdicts);
        Ok(tried.into_iter().chain(ruled).min().unwrap_or(u64::MAX))
    }

    pub(super) fn tasks(
        &mut self,
        job: JobId,
        from: u64,
        states: &[State],
        extra: Option<Extra>,
    ) -> Result<Response, Error> {
        let end =
            self.summary(job).and_then(|_| self.last_step(job))?.map_or(0, |(_, step)| step.plan.indexes.end);
        let wanted = |state: State| states.is_empty() || states.contains(&state);
        let (mut tasks, mut next, mut effort, mut bytes) = (Vec::new(), clamped(from), 0, 0);
        let only_tried = ![State::Waiting, State::Cancelled, State::Skipped].into_iter().any(wanted);
        while effort < PAGE && bytes < PAGE_BYTES {
            next = if only_tried { self.next_with_a_state(job, next, false)? } else { next };
            if next >= end {
                break;
            }
            let (position, step) = self.step_at(job, next)?;
            let progress = self.progress(job, position, &step.plan)?;
            let mut indexes = next..step.plan.indexes.end;
            if step.plan.is_dropped {
                indexes.start = indexes.end;
            } else if !wanted(progress.closed.unwrap_or(State::Waiting)) {
                // Tasks with which nothing has happened are all alike, and there may be a trillion of them.
                indexes.start = self
                    .next_with_a_state(job, next, wanted(State::Cancelled) || wanted(State::Skipped))?
                    .min(indexes.end);
            }
            let most =
                (PAGE - effort).min((PAGE_BYTES as u64 / (step.plan.entry_bytes.unwrap_or(0) + 1)).max(1));
            indexes.end = indexes.end.min(indexes.start + most);
            (next, effort) = (indexes.end, effort + 1 + indexes.end - indexes.start);
            for mut task in
                self.tasks_of(job, &step, &progress, indexes)?.into_iter().filter(|task| wanted(task.state))
            {
                if bytes >= PAGE_BYTES {
                    next = task.index;
                    break;
                }
                match (extra, &task.last) {
                    (Some(Extra::Results), _) => task.result = self.result_of(job, &task)?,
                    (Some(Extra::LastWords), Some(last)) => {
                        let id = AttemptId { job, index: task.index, attempt: last.number };
                        task.last_words = Some(self.last_words(id)?.into());
                    }
                    _ => {}
                }
                bytes += task.parameters.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
                bytes += task.result.iter().flatten().map(|result| result.len()).sum::<usize>();
                bytes += task.last_words.as_ref().map_or(0, |words| words.len());
                tasks.push(task);
            }
        }
        Ok(Response::Tasks(tasks, Some(next).filter(|next| *next < end)))
    }

    pub fn task_in_brief(&self, id: JobId, index: u64) -> Result<(Step, TaskSummary), Error> {
        let (position, step) = self.step_at(id, index)?;
        let summary =
            self.tasks_of(id, &step, &self.progress(id, position, &step.plan)?, index..index + 1)?.remove(0);
        Ok((step, summary))
    }

    pub fn task(&mut self, id: JobId, index: u64) -> Result<TaskDetails, Error> {
        let (mut step, mut summary) = self.summary(id).and_then(|_| self.task_in_brief(id, index))?;
        summary.result = self.result_of(id, &summary)?;
        self.standing(id)?.amendments.of(index).into_iter().for_each(|amendment| amendment.apply(&mut step));
        let sql = format!(
            "SELECT {ATTEMPT_COLUMNS} FROM {ATTEMPTS} WHERE job = ? AND idx = ? ORDER BY attempt DESC LIMIT ?"
        );
        let attempts = self
            .db
            .rows(&sql, [id.0, index, ATTEMPTS_SHOWN], attempt)?
            .into_iter()
            .rev()
            .map(|(_, (_, attempt))| attempt)
            .collect();
        let last = summary.last.as_ref().map_or(0, |last| last.number);
        if summary.state == State::Failed {
            summary.last_words = Some(self.last_words(AttemptId { job: id, index, attempt: last })?.into());
        }
        let stderr_tail =
            self.tail(AttemptId { job: id, index, attempt: last }, Stream::Stderr, STDERR_BYTES)?.into();
        let sql = "SELECT layout FROM layouts WHERE job = ? AND idx = ? AND attempt = ?";
        let layout = self.db.optional(sql, params![id.0, index, last])?.map(|Cbor(layout)| layout);
        let entry = self
            .entries(id, &step, index..index + 1)?
            .and_then(|entries| Some(entries.get(index)?.to_vec().into()));
        let (job, findings) = (self.job_as_changed(id)?, self.findings_of(id, index, last)?);
        Ok(TaskDetails { summary, job, step, entry, attempts, stderr_tail, layout, findings })
    }
}

/// Reads [`ATTEMPT_COLUMNS`]: the task's index, the state in which the attempt left it, and the attempt.
fn attempt(row: &Row) -> rusqlite::Result<(u64, (State, Attempt))> {
    let text = |column| row.get::<_, Option<String>>(column).map(Option::unwrap_or_default);
    let usage = match row.get(12)? {
        Some(wall_us) => Some(Usage {
            wall_us,
            cpu_us: row.get(13)?,
            max_rss_bytes: row.get(14)?,
            gpu_busy_us: row.get(16)?,
        }),
        None => None,
    };
    let attempt = Attempt {
        number: row.get(2)?,
        worker: WorkerId(row.get(3)?),
        host: row.get(4)?,
        started_ms: row.get(5)?,
        cpus: text(6)?.parse().unwrap_or_default(),
        gpus: text(7)?.split_terminator(',').map(|token| GpuToken(token.to_owned())).collect(),
        outcome: Outcome::from_parts(&text(8)?, row.get(9)?, row.get(10)?, row.get(11)?),
        usage,
        nodes: row.get(15)?,
        is_excused: row.get(17)?,
        memory_given_bytes: row.get(18)?,
    };
    Ok((row.get(0)?, (State::from_name(&text(1)?).unwrap_or(State::Waiting), attempt)))
}
