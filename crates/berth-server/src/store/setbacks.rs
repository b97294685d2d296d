//! Tasks that have ended without success, as a retry and those that follow them need to know them.

use std::collections::BTreeSet;
use std::ops::Range;

use berth_core::server::{History, OpenJob, Verdict};
use berth_core::{IndexSet, JobId, State};
use rusqlite::{Row, params};

use super::{Store, clamped};
use crate::Error;

fn verdict(row: &Row) -> rusqlite::Result<Verdict> {
    let state = State::from_name(row.get_ref(2)?.as_str()?).unwrap_or(State::Cancelled);
    Ok(Verdict { indexes: row.get(0)?..row.get(1)?, state, attempts: row.get(3)? })
}

impl Store {
    /// Those that have any of these tasks, whole and in order.
    pub(super) fn verdicts(&self, job: JobId, indexes: Range<u64>) -> Result<Vec<Verdict>, Error> {
        let sql = "SELECT idx, until, state, attempts FROM verdicts WHERE job = ?1 AND idx < ?3 AND until > ?2 \
                   AND idx >= coalesce((SELECT max(idx) FROM verdicts WHERE job = ?1 AND idx <= ?2), 0) ORDER BY idx";
        self.db.rows(sql, [job.0, clamped(indexes.start), clamped(indexes.end)], verdict)
    }

    /// It replaces what was said of these tasks before.
    pub(super) fn write_verdict(&self, job: JobId, new: &Verdict) -> Result<(), Error> {
        let insert = |indexes: Range<u64>, Verdict { state, attempts, .. }: &Verdict| match indexes.is_empty()
        {
            true => Ok(0),
            false => self.db.run(
                "INSERT INTO verdicts VALUES (?, ?, ?, ?, ?)",
                params![job.0, indexes.start, indexes.end, state.name(), attempts],
            ),
        };
        for old in self.verdicts(job, new.indexes.clone())? {
            self.db.run("DELETE FROM verdicts WHERE job = ? AND idx = ?", [job.0, old.indexes.start])?;
            insert(old.indexes.start..new.indexes.start, &old)
                .and(insert(new.indexes.end..old.indexes.end, &old))?;
        }
        match new.state {
            State::Waiting if new.attempts == 0 => Ok(0),
            State::Waiting => {
                let sql = "UPDATE attempts SET state = 'waiting' WHERE job = ? AND idx >= ? AND idx < ? AND attempt = ?";
                self.db.run(sql, params![job.0, new.indexes.start, new.indexes.end, new.attempts])
            }
            _ => insert(new.indexes.clone(), new),
        }
        .map(drop)
    }

    /// No task is in two of them.
    pub(super) fn setbacks(&self, job: JobId) -> Result<Vec<Verdict>, Error> {
        let sql = "SELECT idx, idx + 1, state, attempt FROM attempts WHERE job = ? AND (state = 'failed' OR state = 'cancelled' OR state = 'skipped')";
        let mut all = self.db.rows(sql, [job.0], verdict)?;
        let indexes_of =
            |all: &[Verdict]| IndexSet::from_iter(all.iter().map(|setback| setback.indexes.clone()));
        let of_attempts = indexes_of(&all);
        for verdict in self.verdicts(job, 0..u64::MAX)? {
            all.extend(
                of_attempts
                    .gaps(verdict.indexes.clone())
                    .map(|indexes| Verdict { indexes, ..verdict.clone() }),
            );
        }
        // Formats 1 and 2 have no verdicts. There, a closed step speaks for its tasks that have no final state of their own.
        let known = indexes_of(&all);
        for (indexes, progress) in self.all_progress(job)? {
            let ended =
                progress.counts.total() - progress.counts.unfinished() - progress.counts[State::Succeeded];
            let Some(state) = progress.closed.filter(|_| {
                known.within(indexes.clone()).map(|run| run.end - run.start).sum::<u64>() < ended
            }) else {
                continue;
            };
            let sql = "SELECT idx, idx + 1, state, max(attempt) FROM attempts WHERE job = ? AND idx >= ? AND idx < ? GROUP BY idx";
            let tried = self.db.rows(sql, [job.0, indexes.start, indexes.end], verdict)?;
            let untried = Vec::from_iter(indexes_of(&tried).gaps(indexes).map(|indexes| Verdict {
                indexes,
                state: State::Waiting,
                attempts: 0,
            }));
            for task in tried.into_iter().chain(untried).filter(|task| task.state == State::Waiting) {
                all.extend(known.gaps(task.indexes.clone()).map(|indexes| Verdict {
                    indexes,
                    state,
                    ..task.clone()
                }));
            }
        }
        Ok(all)
    }

    /// The first forgotten job whose success this one needs, and which is not known to have succeeded.
    fn forgotten_before(&self, job: &OpenJob) -> Result<Option<JobId>, Error> {
        // No task starts before all the jobs that its job comes after have succeeded.
        let has_begun: bool =
            self.db.value("SELECT EXISTS (SELECT 1 FROM attempts WHERE job = ?)", [job.id.0])?;
        let after = self
            .job(job.id)?
            .after
            .into_iter()
            .filter(|earlier| !has_begun && !job.tolerates.contains(earlier));
        for earlier in after.chain(job.followed()) {
            if self.may_have_failed_and_is_forgotten(earlier, job.id)? {
                return Ok(Some(earlier));
            }
        }
        Ok(None)
    }

    /// For retrying these tasks of a job: its own, and those of all that come after it.
    pub(crate) fn histories(&self, id: JobId, tasks: &IndexSet) -> Result<Vec<History>, Error> {
        let (mut pending, mut all) = (BTreeSet::from([self.summary(id)?.id]), Vec::new());
        let has_chosen = |setbacks: &[Verdict]| {
            setbacks.iter().any(|setback| tasks.within(setback.indexes.clone()).next().is_some())
        };
        while let Some(job) = pending.pop_first() {
            let mut history = History { job: self.open_job(job)?, setbacks: self.setbacks(job)? };
            // Nothing would hold its tasks up any more. Only of those that have run is it known that they may.
            if let Some(earlier) = self.forgotten_before(&history.job)? {
                let untried =
                    Vec::from_iter(history.setbacks.extract_if(.., |setback| setback.attempts == 0));
                if job == id && has_chosen(&untried) && !has_chosen(&history.setbacks) {
                    return Err(Error::Refused(format!(
                        "job {id} comes after job {earlier}, which has been forgotten and is not known to have succeeded, \
                         so its tasks that have never run stay as they are; submit them anew"
                    )));
                }
            }
            let OpenJob { after, tolerates, .. } = &history.job;
            if let Some((earlier, _)) = after
                .iter()
                .find(|(earlier, state)| job == id && state.is_setback() && !tolerates.contains(earlier))
            {
                return Err(Error::Refused(format!(
                    "job {id} comes after job {earlier}, which has not succeeded; retry that one"
                )));
            }
            let sql = "SELECT job FROM job_order JOIN jobs USING (job) WHERE earlier = ?";
            pending.extend(self.db.rows(sql, [job.0], |row| row.get(0).map(JobId))?);
            all.push(history);
        }
        Ok(all)
    }
}
