//! A task's placement as a Flux resource set, in the outermost ids.

use std::time::{Duration, UNIX_EPOCH};

use berth_batch::resource_set::{Node, ResourceSet};
use berth_core::WorkerId;
use berth_topo::{CpuSet, GpuToken, Placement};
use berth_wire::api::{TaskDetails, WorkerSummary};

use crate::error::{Error, Result, refuse};

/// What its last attempt held on each worker.
pub fn holdings(task: &TaskDetails) -> Result<Vec<(WorkerId, CpuSet, Vec<GpuToken>)>> {
    let Some(last) = task.summary.last.as_ref().filter(|last| !last.cpus.is_empty()) else {
        refuse!("the task has not started, so it has no placement")
    };
    let members = task.layout.iter().flat_map(|layout| &layout.members);
    let unions = members.map(|member| (member.worker, Placement::union(&member.placements)));
    Ok(match task.layout {
        Some(_) => unions.map(|(worker, all)| (worker, all.cpus(), all.gpus)).collect(),
        None => vec![(last.worker, last.cpus.clone(), last.gpus.clone())],
    })
}

/// `workers` are those of its [`holdings`]. The set expires when a running task would be stopped.
pub fn of(task: &TaskDetails, workers: &[WorkerSummary]) -> Result<ResourceSet> {
    let node = |(id, cpus, gpus): (WorkerId, CpuSet, Vec<GpuToken>)| {
        let profile = &workers.iter().find(|worker| worker.id == id)?.record.profile;
        let inventory = &profile.inventory;
        Some(Node {
            rank: inventory.outer_rank.unwrap_or(id.rank()),
            host: profile.host.clone(),
            cores: inventory
                .cores()
                .filter(|core| core.cpus.intersects(&cpus))
                .map(|core| core.index)
                .collect(),
            gpus: gpus.iter().filter_map(|gpu| gpu.number(&inventory.gpus)).collect(),
        })
    };
    let last = task.summary.last.as_ref();
    let started_ms = last.and_then(|last| last.started_ms);
    let own_end_ms =
        started_ms.zip(task.step.plan.timing.limit).map(|(ms, limit)| ms + limit.as_millis() as u64);
    let end_ms = workers.iter().filter_map(|worker| worker.record.budget.stop_ms()).chain(own_end_ms).min();
    let end_ms = end_ms.filter(|_| end_ms > started_ms && last.is_some_and(|last| last.outcome.is_none()));
    let [start, end] = [started_ms, end_ms].map(|ms| Some(UNIX_EPOCH + Duration::from_millis(ms?)));
    ResourceSet::new(holdings(task)?.into_iter().filter_map(node).collect(), start, end)
        .map_err(Error::System)
}
