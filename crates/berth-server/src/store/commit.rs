//! The state machine's changes going to disk, and coming back after a restart.

use std::collections::BTreeSet;
use std::sync::Arc;

use berth_core::job::Job;
use berth_core::protocol::{Lend, Loan};
use berth_core::server::{
    AttemptRecord, Commit, LoanRecord, Marks, Output, Progress, Running, Saved, SavedLoan,
};
use berth_core::{Counts, JobId, LoanId, Outcome, State, StepId, WorkerId, encode};
use berth_topo::GpuToken;
use berth_wire::events::News;
use rusqlite::params;

use super::{Store, clamped, decoded};
use crate::{Error, unix_ms};

impl Store {
    /// If it fails, nothing has changed and the same commit can be tried again.
    pub fn commit(&mut self, commit: &Commit, output: &[&Output]) -> Result<(), Error> {
        // Output is on disk before the rows that point to it.
        let bytes: Vec<u8> = output.iter().map(|piece| &piece.bytes[..]).collect::<Vec<_>>().concat();
        let start = if bytes.is_empty() {
            0
        } else {
            self.reserve.admit(bytes.len() as u64).and_then(|()| self.log.write(&bytes))?
        };
        self.transaction_in_any_room(|| {
            let mut position = start;
            for Output { id, stream, bytes } in output.iter().filter(|piece| !piece.bytes.is_empty()) {
                let row = params![position, id.job.0, id.index, id.attempt, *stream as u8, bytes.len()];
                self.db.run("INSERT INTO output VALUES (?, ?, ?, ?, ?, ?)", row)?;
                position += bytes.len() as u64;
            }
            BTreeSet::from_iter(output.iter().map(|piece| piece.id.job)).into_iter().for_each(|job| self.journal.record(Some(job), News::Output));
            self.journal.record_answers(&commit.answers);
            self.journal.record_attempts(&commit.attempts);
            self.journal.record_verdicts(&commit.verdicts);
            commit.additions.iter().try_for_each(|addition| self.write_addition(addition))?;
            commit.standings.iter().try_for_each(|(job, standing)| self.write_standing(*job, standing))?;
            let ended = BTreeSet::from_iter(&commit.ended);
            commit.jobs.iter().try_for_each(|(job, counts)| self.write_counts(*job, counts, ended.contains(job)))?;
            commit.jobs.iter().filter(|(job, _)| ended.contains(job)).try_for_each(|(job, counts)| self.write_finish(*job, *counts))?;
            commit.steps.iter().try_for_each(|(step, progress)| self.write_progress(*step, progress))?;
            self.write_attempts(&commit.attempts)?;
            commit.verdicts.iter().try_for_each(|(job, verdict)| self.write_verdict(*job, verdict))?;
            for (id, bytes, is_from_first_node) in &commit.results {
                let sql = "INSERT INTO results VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO UPDATE SET result = ?4 WHERE ?5";
                self.db.run(sql, params![id.job.0, id.index, id.attempt, &bytes[..], is_from_first_node])?;
            }
            commit.findings.iter().try_for_each(|(worker, findings)| self.write_findings(*worker, findings))?;
            for (worker, Marks { last_report, last_loan }) in &commit.marks {
                self.db.run("REPLACE INTO worker_marks VALUES (?, ?, ?)", [worker.0, *last_report, last_loan.0])?;
            }
            for (worker, record) in &commit.workers {
                if !self.db.value::<bool>("SELECT EXISTS (SELECT 1 FROM workers WHERE worker = ?)", [worker.0])? {
                    self.journal.record(None, News::WorkerJoined(*worker));
                }
                record.end.inspect(|_| self.journal.record(None, News::WorkerEnded(*worker)));
                self.db.run(
                    "INSERT INTO workers VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET ended_ms = ?4, record = ?5",
                    params![worker.0, record.profile.host, unix_ms(), record.end.map(|_| unix_ms()), encode(record)],
                )?;
            }
            for (worker, loan, record) in &commit.loans {
                match record {
                    Some(record) => self.db.run("REPLACE INTO loans VALUES (?, ?, ?)", params![worker.0, loan.0, encode(record)])?,
                    None => self.db.run("DELETE FROM loans WHERE worker = ? AND loan = ?", [worker.0, loan.0])?,
                };
            }
            for ((worker, loan), record) in &commit.gangs {
                match record {
                    Some(record) => self.db.run("REPLACE INTO gangs VALUES (?, ?, ?)", params![worker.0, loan.0, encode(record)])?,
                    None => self.db.run("DELETE FROM gangs WHERE worker = ? AND loan = ?", [worker.0, loan.0])?,
                };
            }
            Ok(())
        }).inspect_err(|error| _ = matches!(error, Error::Full(_)).then(|| self.log.drop_unkept()))?;
        self.log.keep(bytes.len());
        Ok(())
    }

    pub(super) fn write_counts(&self, job: JobId, counts: &Counts, is_finished: bool) -> Result<(), Error> {
        let [waiting, running, succeeded, failed, cancelled, skipped] = State::ALL.map(|state| counts[state]);
        let finished_ms = is_finished.then(unix_ms);
        self.journal.record(
            Some(job),
            if finished_ms.is_some() { News::Finished(*counts) } else { News::Progress(*counts) },
        );
        let sql = "UPDATE jobs SET waiting = ?, running = ?, succeeded = ?, failed = ?, cancelled = ?, skipped = ?, finished_ms = ? WHERE job = ?";
        self.db
            .run(sql, params![waiting, running, succeeded, failed, cancelled, skipped, finished_ms, job.0])
            .map(drop)
    }

    pub(super) fn write_progress(&self, step: StepId, progress: &Progress) -> Result<(), Error> {
        self.db
            .run(
                "REPLACE INTO progress VALUES (?, ?, ?)",
                params![step.job.0, step.position, encode(progress)],
            )
            .map(drop)
    }

    fn write_attempts(&self, attempts: &[AttemptRecord]) -> Result<(), Error> {
        // The columns of the start stay as the record of the running attempt has set them.
        let sql = "INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) \
                   ON CONFLICT DO UPDATE SET state = ?4, outcome = ?9, exit_code = ?10, signal = ?11, error = ?12, \
                   wall_us = ?13, cpu_us = ?14, max_rss_bytes = ?15, gpu_busy_us = ?20";
        let mut statement = self.db.0.prepare_cached(sql)?;
        for AttemptRecord {
            id,
            worker,
            start,
            state,
            outcome,
            usage,
            held,
            layout,
            is_excused,
            learned_bytes,
        } in attempts
        {
            let (start, outcome) = (start.as_ref(), outcome.as_ref());
            let row = params![
                id.job.0,
                id.index,
                id.attempt,
                state.name(),
                worker.0,
                start.map(|start| start.unix_ms),
                start.map(|start| start.placement.cpus().to_string()),
                start.map(|start| GpuToken::comma_list(&start.placement.gpus)),
                outcome.map(Outcome::name),
                outcome.and_then(Outcome::exit_code),
                outcome.and_then(Outcome::signal),
                outcome.and_then(Outcome::error),
                usage.map(|usage| usage.wall_us),
                usage.map(|usage| usage.cpu_us),
                usage.map(|usage| usage.max_rss_bytes),
                held.cores.as_f64(),
                held.gpus.as_f64(),
                layout.as_ref().map_or(1, |layout| layout.members.len()),
                start.map(|start| start.request),
                usage.and_then(|usage| usage.gpu_busy_us),
            ];
            if let Some(layout) = layout {
                self.db.run(
                    "REPLACE INTO layouts VALUES (?, ?, ?, ?)",
                    params![id.job.0, id.index, id.attempt, encode(layout)],
                )?;
            }
            if *is_excused || learned_bytes.is_some() {
                let guesses = params![id.job.0, id.index, id.attempt, is_excused, learned_bytes.map(clamped)];
                self.db.run("REPLACE INTO guesses VALUES (?, ?, ?, ?, ?)", guesses)?;
            }
            statement.execute(row)?;
        }
        Ok(())
    }

    /// Reads only what is unfinished, so it takes no longer for a long history.
    pub fn load(&self) -> Result<Saved, Error> {
        let jobs =
            self.db.rows("SELECT job FROM jobs WHERE finished_ms IS NULL ORDER BY job", (), |row| {
                row.get(0).map(JobId)
            })?;
        let saved = Saved {
            jobs: jobs.into_iter().map(|job| self.open_job(job)).collect::<Result<_, _>>()?,
            workers: self.db.rows(
                "SELECT worker, record, last_report, last_loan FROM workers LEFT JOIN worker_marks USING (worker) WHERE ended_ms IS NULL",
                (),
                |row| {
                    let marks = Marks { last_report: row.get(2)?, last_loan: LoanId(row.get(3)?) };
                    Ok((WorkerId(row.get(0)?), decoded(row, 1)?, marks))
                },
            )?,
            loans: self.loans()?,
            gangs: self.db.rows("SELECT worker, loan, record FROM gangs", (), |row| {
                Ok(((WorkerId(row.get(0)?), LoanId(row.get(1)?)), decoded(row, 2)?))
            })?,
            last_worker: WorkerId(self.db.value("SELECT coalesce(max(worker), 0) FROM workers", ())?),
        };
        saved.check().map_err(Error::Damaged)?;
        Ok(saved)
    }

    fn loans(&self) -> Result<Vec<SavedLoan>, Error> {
        let loans = self.db.rows("SELECT worker, loan, record FROM loans", (), |row| {
            Ok((WorkerId(row.get(0)?), LoanId(row.get(1)?), decoded(row, 2)?))
        })?;
        let with_running = |(worker, id, record): (WorkerId, LoanId, LoanRecord)| {
            let sql = "SELECT idx, request, started_ms FROM attempts \
                       WHERE job = ? AND idx >= ? AND idx < ? AND attempt = ? AND outcome IS NULL";
            let key = params![
                record.step.job.0,
                record.started().start,
                record.started().end,
                record.tries.attempt()
            ];
            let running = self.db.rows(sql, key, |row| {
                Ok((row.get(0)?, Running { request: row.get(1)?, started_ms: row.get(2)? }))
            })?;
            Ok(SavedLoan { worker, id, record, running: running.into_iter().collect() })
        };
        loans.into_iter().map(with_running).collect()
    }

    /// Adds to a loan what the state machine does not keep in memory. The job comes separately,
    /// since most loans need not repeat it.
    pub(crate) fn complete(&self, loan: Loan) -> Result<(Lend, Arc<Job>), Error> {
        let id = loan.step.job;
        let known = self.last_read.borrow_mut().job.take().filter(|(last, _)| *last == id);
        let job = known.map_or_else(|| self.job(id).map(Arc::new), |(_, job)| Ok(job))?;
        self.last_read.borrow_mut().job = Some((id, job.clone()));
        let (_, mut step) = self.step_at(id, loan.indexes.start)?;
        if loan.tries.amendment > 0 {
            self.standing(id)?
                .amendments
                .get(loan.tries.amendment)
                .into_iter()
                .for_each(|amendment| amendment.apply(&mut step));
        }
        if step.plan.learns_memory() {
            step.plan.set_memory(loan.tries.memory_bytes);
        }
        let entries = step.entries(loan.indexes.clone(), |stored| self.stored_entries(id, stored))?;
        Ok((Lend { loan, job: None, step, entries }, job))
    }
}
