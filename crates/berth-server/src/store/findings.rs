//! What workers have found wrong with tasks' use of their places.

use berth_core::watch::{Findings, Kind};
use berth_core::{JobId, WorkerId, encode};
use berth_wire::api::{Found, Tally};
use rusqlite::{Row, params};

use super::{Store, decoded};
use crate::Error;

const COLUMNS: &str =
    "idx, attempt, worker, coalesce((SELECT host FROM workers WHERE worker = findings.worker), ''), finding";
/// Of one kind for one task. A task on thousands of nodes may have the same on each.
const NODES_SHOWN: u64 = 4;

fn found(row: &Row) -> rusqlite::Result<Found> {
    Ok(Found {
        index: row.get(0)?,
        attempt: row.get(1)?,
        worker: WorkerId(row.get(2)?),
        host: row.get(3)?,
        finding: decoded(row, 4)?,
    })
}

impl Store {
    pub(super) fn write_findings(&self, worker: WorkerId, findings: &Findings) -> Result<(), Error> {
        let Findings { job, index, attempt, all } = findings;
        for kind in Kind::ALL {
            let (job, name, worker) = (job.0, kind.name(), worker.0);
            match all.iter().find(|finding| finding.kind() == kind) {
                // A job may be forgotten while a worker that was cut off still has things to say of it.
                Some(finding) => self.db.run(
                    "REPLACE INTO findings SELECT job, ?2, ?3, ?4, ?5, ?6 FROM jobs WHERE job = ?1",
                    params![job, name, index, attempt, worker, encode(finding)],
                )?,
                None => self.db.run(
                    "DELETE FROM findings WHERE job = ? AND kind = ? AND idx = ? AND attempt = ? AND worker = ?",
                    params![job, name, index, attempt, worker],
                )?,
            };
        }
        Ok(())
    }

    pub(super) fn findings_of(&self, job: JobId, index: u64, attempt: u32) -> Result<Vec<Found>, Error> {
        let sql = format!(
            "SELECT {COLUMNS} FROM findings WHERE job = ? AND kind = ? AND idx = ? AND attempt = ? LIMIT ?"
        );
        let of_kind =
            |kind: Kind| self.db.rows(&sql, params![job.0, kind.name(), index, attempt, NODES_SHOWN], found);
        Ok(Kind::ALL.into_iter().map(of_kind).collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// For each kind of finding, how many of the job's tasks have it, and the last of them.
    pub fn tallies(&self, job: JobId) -> Result<Vec<Tally>, Error> {
        let last = format!(
            "SELECT {COLUMNS} FROM findings WHERE job = ? AND kind = ? ORDER BY idx DESC, attempt DESC LIMIT 1"
        );
        let count =
            "SELECT count(*) FROM (SELECT DISTINCT idx FROM findings WHERE job = ? AND kind = ? LIMIT ?)";
        let mut tallies = Vec::new();
        for kind in Kind::ALL {
            let Some(example) = self.db.rows(&last, params![job.0, kind.name()], found)?.pop() else {
                continue;
            };
            let tasks = self.db.value(count, params![job.0, kind.name(), Tally::MOST_COUNTED])?;
            let number = self.step_at(job, example.index)?.1.number(example.index);
            tallies.push(Tally { job, tasks, number, example });
        }
        Ok(tallies)
    }
}
