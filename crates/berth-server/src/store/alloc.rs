//! Allocation queues on disk.

use berth_core::alloc::{Mode, Queue, QueueId};
use berth_core::encode;
use berth_wire::alloc::{Query, Response};

use super::{Cbor, Store, clamped, decoded};
use crate::Error;

impl Store {
    pub(crate) fn queues(&self) -> Result<Vec<Queue>, Error> {
        self.db.rows("SELECT record FROM queues", (), |row| decoded(row, 0))
    }

    pub(crate) fn save_queues(&self, queues: &[Queue]) -> Result<(), Error> {
        self.transaction(|| queues.iter().try_for_each(|queue| self.save_queue(queue)))
    }

    fn save_queue(&self, queue: &Queue) -> Result<(), Error> {
        self.db.run("INSERT OR REPLACE INTO queues VALUES (?, ?)", (queue.id.0, encode(queue))).map(drop)
    }

    /// After a salvage: drops the queues that cannot be read, and pauses the active ones, since their
    /// latest allocations may be missing from their budgets. Gives the latter.
    pub(super) fn pause_salvaged_queues(&self) -> Result<Vec<QueueId>, Error> {
        let readable =
            self.db.rows("SELECT record FROM queues", (), |row| Ok(decoded::<Queue>(row, 0).ok()))?;
        self.db.run("DELETE FROM queues", ())?;
        let mut paused = Vec::new();
        for mut queue in readable.into_iter().flatten() {
            if queue.mode == Mode::Active {
                queue.set_mode(Mode::Paused);
                paused.push(queue.id);
            }
            self.save_queue(&queue)?;
        }
        Ok(paused)
    }

    pub(super) fn answer_alloc(&self, Query::Next(from): Query) -> Result<Response, Error> {
        let sql = "SELECT record FROM queues WHERE queue >= ? ORDER BY queue LIMIT 1";
        Ok(Response::Queue(self.db.optional(sql, [clamped(from.0)])?.map(|Cbor(queue)| Box::new(queue))))
    }
}
