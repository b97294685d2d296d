//! Workers, and what they see.

use std::ops::Range;

use berth_core::protocol::Leave;
use berth_core::{JobId, WorkerId};
use berth_spec::options::Selection;
use berth_topo::affinity::Host;
use berth_wire::api::{History, HistoryQuery, Query, Request, Response, WorkerSummary};
use berth_wire::ledger::Stay;

use crate::error::{Result, answer, refuse};
use crate::folder::Folder;

impl Folder {
    /// Also those that have ended.
    pub fn workers_from(&mut self, first: WorkerId) -> Result<Vec<WorkerSummary>> {
        let mut workers: Vec<WorkerSummary> = Vec::new();
        loop {
            let next = workers.last().map_or(first, |last| WorkerId(last.id.0 + 1));
            match answer!(self.read(Query::Workers(next))?, Response::Workers(page) => page) {
                page if page.is_empty() => return Ok(workers),
                page => workers.extend(page),
            }
        }
    }

    pub fn workers(&mut self, selections: &[Selection]) -> Result<Vec<WorkerSummary>> {
        let mut workers = self.workers_from(WorkerId(0))?;
        let last = workers.last().map(|last| last.id);
        let picks = |selection: &Selection, id: WorkerId| match selection {
            Selection::All => true,
            Selection::Last => Some(id) == last,
            Selection::Name(_) => false,
            Selection::Ids(ranges) => ranges.iter().any(|range| range.contains(&id.0)),
        };
        if let Some(missed) = selections.iter().find(|selection| {
            **selection != Selection::All && !workers.iter().any(|worker| picks(selection, worker.id))
        }) {
            refuse!("there is no worker {missed}");
        }
        workers.retain(|worker| selections.iter().any(|selection| picks(selection, worker.id)));
        Ok(workers)
    }

    /// When each worker was there, and with what.
    pub fn stays(&mut self) -> Result<Vec<Stay>> {
        let mut stays: Vec<Stay> = Vec::new();
        loop {
            let next = WorkerId(stays.last().map_or(0, |last| last.worker.0 + 1));
            match answer!(self.read(Query::Stays(next))?, Response::Stays(page) => page) {
                page if page.is_empty() => return Ok(stays),
                page => stays.extend(page),
            }
        }
    }

    /// How CPUs, memory and GPUs have been used.
    pub fn history(&mut self, query: HistoryQuery) -> Result<History> {
        Ok(answer!(self.read(Query::History(query))?, Response::History(history) => *history))
    }

    /// Where running tasks are bound now: these, or else all. It gives some of their workers from an id on,
    /// with nothing for one that did not answer. An empty page is the last.
    pub fn binding_page(
        &mut self,
        tasks: Option<(JobId, Range<u64>)>,
        from: WorkerId,
    ) -> Result<Vec<(WorkerId, Option<Host>)>> {
        Ok(answer!(self.call(&Request::BindingQuery(tasks, from))?, Response::Bindings(page) => page))
    }

    pub fn stop_workers(&mut self, workers: Vec<WorkerId>, leave: Leave) -> Result<()> {
        self.call(&Request::StopWorkers(workers, leave)).map(drop)
    }

    pub fn resume_workers(&mut self, workers: Vec<WorkerId>) -> Result<()> {
        self.call(&Request::ResumeWorkers(workers)).map(drop)
    }

    /// The caller vouches that nothing runs on them any more.
    pub fn give_up_workers(&mut self, workers: Vec<WorkerId>) -> Result<()> {
        self.call(&Request::GiveUpWorkers(workers)).map(drop)
    }

    /// For a worker's guardian, which has ended all that the worker with this token left behind.
    pub fn report_death(&mut self, token: u64) -> Result<()> {
        self.call(&Request::WorkerDied(token)).map(drop)
    }
}
