//! Making a sound store from what can be read of a damaged one.

use std::fs;
use std::path::PathBuf;

use berth_core::alloc::QueueId;
use berth_core::job::{Factor, Intake, Outline, Standing, Step};
use berth_core::server::WorkerEnd;
use berth_core::{IndexSet, JobId, State};
use berth_wire::api::JobSummary;
use rusqlite::types::Value;
use rusqlite::{Connection, OpenFlags, params_from_iter};

use super::{Db, Store, database};
use crate::Owner;
use crate::error::{Error, cannot};

#[derive(Default)]
pub struct Salvaged {
    /// Where the damaged files are now, unchanged.
    pub set_aside: PathBuf,
    pub jobs_kept: u64,
    /// Jobs whose command or entries could not be read.
    pub jobs_lost: Vec<JobId>,
    /// Jobs in which every task that is not known to have succeeded waits again.
    pub jobs_reopened: Vec<JobId>,
    /// Jobs of which tasks may lack what they wrote to `BERTH_RESULT`. They keep their states.
    pub results_lost: Vec<JobId>,
    /// Jobs that may have lost holds, cancels and changed requests, and so are held.
    pub jobs_held: Vec<JobId>,
    /// Jobs that were submitted open, and of which nobody knows whether they have got all their tasks.
    pub jobs_cut_short: Vec<JobId>,
    pub queues_paused: Vec<QueueId>,
}

impl Store {
    pub fn salvage(owner: Owner) -> Result<Salvaged, Error> {
        let folder = &owner.folder;
        let file = database::create(folder)?;
        let db = Db(database::connect(file.path(), OpenFlags::SQLITE_OPEN_READ_WRITE, false)?);
        db.0.execute_batch("PRAGMA journal_mode = MEMORY")?;
        let new = Self::new(db, folder)?;
        new.journal.leap();
        let mut salvaged = Salvaged::default();
        // With its first page gone, nothing says where the tables are.
        match database::connect_to_read(folder).and_then(|old| database::check_format(&old).map(|()| old)) {
            Err(newer @ Error::Newer { .. }) => return Err(newer),
            Err(_) => {}
            Ok(old) => new.transaction(|| new.take_from(&old, &mut salvaged))?,
        }
        new.db.0.execute_batch("PRAGMA journal_mode = WAL")?;
        drop(new);
        file.as_file().sync_all().map_err(cannot("write to", folder))?;

        let aside = tempfile::Builder::new()
            .prefix("damaged-")
            .tempdir_in(folder)
            .map_err(cannot("write to", folder))?
            .keep();
        for path in
            [database::wal_path(folder), database::path(folder)].into_iter().filter(|path| path.exists())
        {
            fs::rename(&path, aside.join(path.file_name().unwrap_or_default()))
                .map_err(cannot("move", &path))?;
        }
        file.persist(database::path(folder)).map_err(|error| cannot("write to", folder)(error.error))?;
        Ok(Salvaged { set_aside: aside, ..salvaged })
    }

    fn take_from(&self, old: &Connection, salvaged: &mut Salvaged) -> Result<(), Error> {
        for (table, key) in [
            ("jobs", "job"),
            ("job_specs", "job"),
            ("job_order", "earlier"),
            ("sightings", "worker"),
            ("forgotten", "worker"),
            ("output", "position"),
            ("queues", "queue"),
            ("workers", "worker"),
            ("samples", "serial"),
        ] {
            self.copy(old, table, "1", key)?;
        }
        let has_all_standings = self.copy(old, "standings", "1", "job")?;
        salvaged.queues_paused = self.pause_salvaged_queues()?;
        let count = |sql| old.query_row(sql, (), |row| row.get::<_, u64>(0)).unwrap_or(0);
        let last_job = count("SELECT seq FROM sqlite_sequence")
            .max(self.db.value("SELECT coalesce(max(job), 0) FROM jobs", ())?);
        self.db.0.execute_batch(&format!(
            "DELETE FROM sqlite_sequence; INSERT INTO sqlite_sequence VALUES ('jobs', {last_job})"
        ))?;
        // Their loans may be lost, so they are dismissed when they call.
        if self.end_workers(WorkerEnd::GivenUp).is_err() {
            self.db.run("DELETE FROM workers", ())?;
        }

        let jobs = self.db.rows(
            "SELECT job, upload FROM job_specs LEFT JOIN jobs USING (job) UNION SELECT job, upload FROM jobs",
            (),
            |row| <(u64, Option<i64>)>::try_from(row),
        )?;
        for (job, upload) in jobs {
            let (id, of_job) = (JobId(job), format!("job = {job}"));
            for (table, key) in [
                ("progress", "position"),
                ("attempts", "idx"),
                ("layouts", "idx"),
                ("findings", "idx"),
                ("verdicts", "idx"),
                ("guesses", "idx"),
            ] {
                self.copy(old, table, &of_job, key)?;
            }
            let has_all_results = self.copy(old, "results", &of_job, "idx")?;
            for table in ["step_specs", "entries"] {
                self.copy(old, table, &format!("upload = {}", upload.unwrap_or(0)), "idx")?;
            }
            if self.is_runnable(id).is_err() {
                self.discard_job(id)?;
                salvaged.jobs_lost.push(id);
                continue;
            }
            salvaged.jobs_kept += 1;
            let has_standing: bool =
                self.db.value("SELECT EXISTS (SELECT 1 FROM standings WHERE job = ?)", [job])?;
            // One that was submitted open has had a standing from the start.
            let is_cut_short = !has_standing && self.job(id)?.pattern.is_some();
            if is_cut_short {
                self.write_standing(id, &Standing { intake: Intake::CutShort, ..Standing::default() })?;
                salvaged.jobs_cut_short.push(id);
            }
            let summary @ JobSummary { counts, .. } = &self.summary(id)?;
            if !has_all_results && counts[State::Succeeded] + counts[State::Failed] > 0 {
                salvaged.results_lost.push(id);
            }
            let results: u64 = self.db.value(
                "SELECT count(*) FROM attempts WHERE job = ? AND state IN ('succeeded', 'failed')",
                [job],
            )?;
            if !summary.is_finished()
                || results != counts[State::Succeeded] + counts[State::Failed]
                || self.open_job(id).is_err()
            {
                self.reopen(id, &self.steps(id)?, &self.succeeded_besides(id, &Default::default())?)?;
                salvaged.jobs_reopened.push(id);
                if (is_cut_short || !(has_standing || has_all_standings)) && !self.summary(id)?.is_finished()
                {
                    self.write_standing(
                        id,
                        &Standing { is_held: true, ..Standing::clone(&*self.standing(id)?) },
                    )?;
                    salvaged.jobs_held.push(id);
                }
            } else {
                self.journal.record(Some(id), berth_wire::events::News::Finished(*counts));
            }
        }
        Ok(())
    }

    fn is_runnable(&self, id: JobId) -> Result<(), Error> {
        let (steps, total) = (self.job(id).and_then(|_| self.steps(id))?, self.summary(id)?.counts.total());
        Outline::of(&steps)
            .and(self.standing(id).map_err(|error| error.to_string()))
            .map_err(Error::Damaged)?;
        if steps.iter().filter(|step| !step.plan.is_dropped).map(|step| step.plan.count()).sum::<u64>()
            != total
        {
            return Err(Error::Damaged("it lacks some of its tasks".into()));
        }
        let stored = |step: &Step| match &step.product {
            Some(product) => product
                .factors
                .iter()
                .filter_map(|factor| if let Factor::Stored(run) = factor { Some(run.clone()) } else { None })
                .collect(),
            None => Vec::from_iter(step.plan.entry_bytes.map(|_| step.plan.indexes.clone())),
        };
        for indexes in IndexSet::from_iter(steps.iter().flat_map(stored)).ranges() {
            indexes.clone().step_by(1024).try_for_each(|start| {
                self.stored_entries(id, start..indexes.end.min(start + 1024)).map(drop)
            })?;
        }
        Ok(())
    }

    /// Copies rows in the order of `key`. At a bad page it jumps ahead, further each time, until
    /// it lands on a good one. Tells whether it has got them all.
    fn copy(&self, old: &Connection, table: &str, filter: &str, key: &str) -> Result<bool, Error> {
        let Ok(mut statement) = old
            .prepare(&format!("SELECT {key}, * FROM {table} WHERE {filter} AND {key} >= ? ORDER BY {key}"))
        else {
            // An older format lacks the table.
            return Ok(true);
        };
        let columns = statement.column_count();
        let insert = format!("INSERT OR IGNORE INTO {table} VALUES ({})", vec!["?"; columns - 1].join(", "));
        let (mut from, mut jump, mut is_whole) = (0i64, 1i64, true);
        loop {
            let mut rows = statement.query([from])?;
            while let Ok(row) = rows.next() {
                let Some(row) = row else { return Ok(is_whole) };
                let values: Result<Vec<Value>, _> = (1..columns).map(|column| row.get(column)).collect();
                if let (Ok(found), Ok(values)) = (row.get::<_, i64>(0), values) {
                    self.db.run(&insert, params_from_iter(values))?;
                    (from, jump) = (from.max(found), 1);
                } else {
                    is_whole = false;
                }
            }
            is_whole = false;
            let Some(next) = from.checked_add(jump) else { return Ok(false) };
            (from, jump) = (next, jump.saturating_add(jump / 8 + 1));
        }
    }
}
