//! Allocation queues.

use berth_core::JobId;
use berth_core::alloc::{Activity, Mode, Queue, QueueId, Spec};
use berth_spec::options::Selection;
use berth_wire::alloc;
use berth_wire::api::{Query, Request, Response};

use crate::error::{Result, answer, refuse};
use crate::folder::Folder;

impl Folder {
    /// Also those that were removed.
    pub fn all_queues(&mut self) -> Result<Vec<Queue>> {
        let mut queues: Vec<Queue> = Vec::new();
        loop {
            let next = alloc::Query::Next(QueueId(queues.last().map_or(0, |last| last.id.0 + 1)));
            match answer!(self.read(Query::Alloc(next))?, Response::Alloc(alloc::Response::Queue(queue)) => queue)
            {
                Some(queue) => queues.push(*queue),
                None => return Ok(queues),
            }
        }
    }

    /// A removed queue is picked only by its own id.
    pub fn queues(&mut self, selections: &[Selection]) -> Result<Vec<Queue>> {
        let mut queues = self.all_queues()?;
        let last = queues.iter().rfind(|queue| queue.mode != Mode::Removed).map(|queue| queue.id);
        let picks = |selection: &Selection, queue: &Queue| match selection {
            Selection::All => queue.mode != Mode::Removed,
            Selection::Last => Some(queue.id) == last,
            Selection::Name(_) => false,
            Selection::Ids(ranges) => ranges.iter().any(|ids| {
                ids.contains(&queue.id.0) && (queue.mode != Mode::Removed || ids.end - ids.start == 1)
            }),
        };
        let misses = |selection: &&Selection| !queues.iter().any(|queue| picks(selection, queue));
        if let Some(missed) = selections.iter().filter(|selection| **selection != Selection::All).find(misses)
        {
            refuse!("there is no queue {missed}");
        }
        queues.retain(|queue| selections.iter().any(|selection| picks(selection, queue)));
        Ok(queues)
    }

    /// With a warning, if its allocations may never start.
    pub fn add_queue(&mut self, spec: Spec) -> Result<(QueueId, Option<String>)> {
        let response = self.call(&Request::Alloc(alloc::Request::Add(Box::new(spec))))?;
        Ok(answer!(response, Response::Alloc(alloc::Response::Added(id, warning)) => (id, warning)))
    }

    pub fn set_queue_mode(&mut self, queues: Vec<QueueId>, mode: Mode) -> Result<()> {
        self.call(&Request::Alloc(alloc::Request::SetMode(queues, mode))).map(drop)
    }

    /// What each queue does for the waiting task with this index, or else for the job's first.
    pub fn queue_activities(&mut self, job: JobId, index: Option<u64>) -> Result<Vec<(QueueId, Activity)>> {
        let response = self.call(&Request::Alloc(alloc::Request::Why(job, index)))?;
        Ok(answer!(response, Response::Alloc(alloc::Response::Why(activities)) => activities))
    }
}
