//! The `--on-finish` of jobs that have ended, until it has run.

use berth_core::job::Job;
use berth_core::{Counts, JobId, State, encode};
use minicbor::{Decode, Encode};

use super::{Store, decoded};
use crate::Error;

#[derive(Encode, Decode)]
pub(crate) struct Finish {
    #[n(0)]
    pub id: JobId,
    #[n(1)]
    pub job: Job,
    #[n(2)]
    pub state: State,
    #[n(3)]
    pub counts: Counts,
}

impl Store {
    /// In the transaction that ends the job.
    pub(super) fn write_finish(&self, id: JobId, counts: Counts) -> Result<(), Error> {
        let job = self.job(id)?;
        if job.on_finish.is_some() {
            let (state, job) = (self.standing(id)?.intake.state(&counts), Job { texts: Vec::new(), ..job });
            self.db
                .run("INSERT INTO finishes VALUES (NULL, ?)", [encode(&Finish { id, job, state, counts })])?;
            self.has_new_finish.set(true);
        }
        Ok(())
    }

    /// The first after this serial number, with its own.
    pub(crate) fn next_finish(&self, after: u64) -> Result<Option<(u64, Finish)>, Error> {
        let sql = "SELECT serial, finish FROM finishes WHERE serial > ? ORDER BY serial LIMIT 1";
        Ok(self.db.rows(sql, [after], |row| Ok((row.get(0)?, decoded(row, 1)?)))?.pop())
    }

    pub(crate) fn drop_finish(&self, serial: u64) -> Result<(), Error> {
        self.transaction(|| self.db.run("DELETE FROM finishes WHERE serial = ?", [serial]).map(drop))
    }
}
