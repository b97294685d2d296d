//! Forgetting jobs. One small transaction makes them vanish. Their room is then given back bit by
//! bit, which works on a full disk and holds up no commit for long.

use berth_core::job::{Script, nests_of};
use berth_core::{JobId, State};
use berth_wire::events::News;

use super::Store;
use crate::Error;

/// Rows of one transaction. Few have more than a hundred bytes, apart from those of [`OF_UPLOAD`].
const BATCH_ROWS: usize = 4_000;
const BATCH_PAGES: u32 = 250;
/// Rewriting a database of format 1, which cannot shrink otherwise, holds it in memory.
const MOST_REWRITTEN_PAGES: u64 = 64_000;

/// Each with the key of its rows.
const OF_JOB: [(&str, &str); 9] = [
    ("output", "position"),
    ("attempts", "job, idx, attempt"),
    ("findings", "job, kind, idx, attempt, worker"),
    ("guesses", "job, idx, attempt"),
    ("layouts", "rowid"),
    ("results", "rowid"),
    ("verdicts", "job, idx"),
    ("standings", "job"),
    ("progress", "job, position"),
];
const OF_UPLOAD: [(&str, &str); 2] = [("entries", "rowid"), ("step_specs", "upload, idx")];

impl Store {
    pub(crate) fn forget(&self, jobs: &[JobId]) -> Result<(), Error> {
        self.transaction(|| {
            for id in jobs {
                let summary = self.summary(*id)?;
                if !summary.is_finished() {
                    return Err(Error::unfinished(*id));
                } else if summary.state() == State::Succeeded {
                    self.db.run("UPDATE job_order SET earlier = -earlier WHERE earlier = ?", [id.0])?;
                }
                self.write_off(*id)?;
                self.discard_job(*id)?;
            }
            let sql = "DELETE FROM job_order WHERE earlier < 0 AND job NOT IN (SELECT job FROM jobs)";
            self.db.run(sql, ()).map(drop)
        })
    }

    /// The jobs after one that had succeeded keep their rows of `job_order`, under its negated id. A lost row, or a
    /// folder of an older format, so errs on the safe side.
    pub(super) fn may_have_failed_and_is_forgotten(
        &self,
        earlier: JobId,
        later: JobId,
    ) -> Result<bool, Error> {
        let sql = "SELECT NOT EXISTS (SELECT 1 FROM jobs WHERE job = ?1) \
                   AND NOT EXISTS (SELECT 1 FROM job_order WHERE earlier = -?1 AND job = ?2)";
        self.db.value(sql, [earlier.0, later.0])
    }

    pub(super) fn discard_job(&self, id: JobId) -> Result<(), Error> {
        self.db.run(
            "REPLACE INTO discarded VALUES (?1, coalesce((SELECT upload FROM jobs WHERE job = ?1), 0))",
            [id.0],
        )?;
        self.db.run("DELETE FROM job_order WHERE earlier = ?", [id.0])?;
        self.db.run("DELETE FROM job_specs WHERE job = ?", [id.0])?;
        self.db.run("DELETE FROM jobs WHERE job = ?", [id.0])?;
        self.journal.record(Some(id), News::Forgotten);
        Ok(())
    }

    /// Does a bounded part of what forgetting has left, and says whether there is more.
    pub(crate) fn sweep(&mut self) -> Result<bool, Error> {
        let discarded = self
            .db
            .rows("SELECT job, upload FROM discarded LIMIT 200", (), |row| <(u64, i64)>::try_from(row))?;
        let pragma = |name| self.db.value::<u64>(&format!("PRAGMA {name}"), ());
        let (free, is_incremental) = (pragma("freelist_count")?, pragma("auto_vacuum")? != 0);
        let has_more = !discarded.is_empty() || (is_incremental && free > 0);
        if !discarded.is_empty() {
            self.transaction(|| {
                let mut left = BATCH_ROWS;
                discarded
                    .iter()
                    .try_for_each(|(job, upload)| self.remove_rows(JobId(*job), *upload, &mut left))
            })?;
        } else if has_more {
            self.db.rows(&format!("PRAGMA incremental_vacuum({BATCH_PAGES})"), (), |_| Ok(()))?;
        } else {
            let used = pragma("page_count")? - free;
            if free > used / 4 && used < MOST_REWRITTEN_PAGES {
                // It needs room for a copy. Without that, the free pages serve later jobs.
                let _ = self.db.0.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM");
            }
            let sql = "SELECT EXISTS (SELECT 1 FROM output WHERE position >= ?1 << 32 AND position < (?1 + 1) << 32)";
            self.log.prune(|number| self.db.value(sql, [number]))?;
        }
        // If it fails, the log is only longer.
        let _ = self.db.rows("PRAGMA wal_checkpoint(TRUNCATE)", (), |_| Ok(()));
        Ok(has_more)
    }

    /// Removes at most `left` rows, and counts them off.
    fn remove_rows(&self, job: JobId, upload: i64, left: &mut usize) -> Result<(), Error> {
        let pieces = self.db.rows(
            "SELECT position, length FROM output WHERE job = ? LIMIT ?",
            (job.0, *left),
            |row| row.try_into(),
        )?;
        self.log.free(pieces);
        let of_job = OF_JOB.map(|(table, key)| (table, key, "job = ?1", job.0 as i64, 1));
        let of_upload = OF_UPLOAD.map(|(table, key)| (table, key, "upload = ?1", upload, 10));
        // The last says that it has been forgotten.
        let events = (
            "events",
            "cursor",
            "job = ?1 AND cursor < (SELECT max(cursor) FROM events WHERE job = ?1)",
            job.0 as i64,
            1,
        );
        for (table, key, condition, owner, weight) in of_job.into_iter().chain(of_upload).chain([events]) {
            let sql = format!(
                "DELETE FROM {table} WHERE ({key}) IN (SELECT {key} FROM {table} WHERE {condition} LIMIT ?2)"
            );
            *left = left.saturating_sub(self.db.run(&sql, (owner, left.div_ceil(weight)))? * weight);
        }
        if *left > 0 {
            // Most jobs have neither.
            [nests_of(job), Script::copies_of(job)]
                .iter()
                .for_each(|own| _ = std::fs::remove_dir_all(self.folder.join(own)));
            self.db.run("DELETE FROM discarded WHERE job = ?", [job.0])?;
        }
        Ok(())
    }
}
