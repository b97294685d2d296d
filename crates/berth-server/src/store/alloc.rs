//! Allocation queues on disk.

use berth_core::alloc::Queue;
use berth_core::encode;
use berth_wire::alloc::{Query, Response};

use super::{Cbor, Store, clamped, decoded};
use crate::Error;

impl Store {
    pub(crate) fn queues(&self) -> Result<Vec<Queue>, Error> {
        self.db.rows("SELECT record FROM queues", (), |row| decoded(row, 0))
    }

    pub(crate) fn save_queues(&self, queues: &[Queue]) -> Result<(), Error> {
        let save = |queue: &Queue| {
            self.db.run("INSERT OR REPLACE INTO queues VALUES (?, ?)", (queue.id.0, encode(queue)))
        };
        self.transaction(|| queues.iter().try_for_each(|queue| save(queue).map(drop)))
    }

    pub(super) fn answer_alloc(&self, Query::Next(from): Query) -> Result<Response, Error> {
        let sql = "SELECT record FROM queues WHERE queue >= ? ORDER BY queue LIMIT 1";
        Ok(Response::Queue(self.db.optional(sql, [clamped(from.0)])?.map(|Cbor(queue)| Box::new(queue))))
    }
}
