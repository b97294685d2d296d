//! `berth alloc list` and `berth alloc info`

use berth_core::alloc::{Allocation, AllocationId, Cancel, Queue};
use berth_topo::{Resources, Size};
use serde_json::{Value, json};

use super::words::{self, hours, node_hours, now_ms};
use crate::error::Result;
use crate::show::{self, Listing, Table};
use berth_client::Folder;

/// The nodes of the queue's allocations that run, and of those that wait.
fn nodes(queue: &Queue) -> [u32; 2] {
    [Allocation::is_running, Allocation::is_pending]
        .map(|test| queue.allocations.values().filter(|one| test(one)).map(|one| one.nodes).sum())
}

fn status(queue: &Queue, folder: &Folder) -> String {
    match folder.is_live() {
        true => words::doing(queue, &queue.activity, &folder.path),
        false => "does nothing, as no server is running".into(),
    }
}

pub fn line(queue: &Queue, folder: &Folder) -> String {
    let ([running, pending], id, most) = (nodes(queue), queue.id, queue.spec.max_nodes);
    let most = show::count(most.into(), "node");
    format!("{id} has {running} of {most}, {pending} pending, and {}", status(queue, folder))
}

pub fn list(queues: &[Queue], folder: &Folder, json: bool) -> Result<()> {
    let row = |queue: &Queue| {
        let [running, pending] = nodes(queue);
        vec![
            queue.id.to_string(),
            queue.spec.system.name().into(),
            words::mode(queue).into(),
            show::duration(queue.spec.lifetime),
            format!("{running}/{}", queue.spec.max_nodes),
            pending.to_string(),
            node_hours(queue.used(now_ms()), queue.spec.budget).replace(" of ", "/"),
            status(queue, folder),
        ]
    };
    let headings = ["QUEUE", "SYSTEM", "STATE", "LIFETIME", "NODES", "PENDING", "NODE-HOURS", "STATUS"];
    let mut listing = Listing::new(json, &headings);
    listing.page(queues, row, |queue| object(queue, folder))?;
    listing.finish("no queues; add one with `berth alloc add`")
}

fn object(queue: &Queue, folder: &Folder) -> Value {
    let (spec, [running, pending]) = (&queue.spec, nodes(queue));
    let seconds = |unix_ms: u64| unix_ms as f64 / 1e3;
    let allocation = |(number, one): (&u64, &Allocation)| {
        json!({
            "allocation": AllocationId { queue: queue.id, number: *number }.to_string(),
            "batch_job": one.job,
            "state": words::state(one),
            "nodes": one.nodes,
            "workers": one.workers,
            "lifetime_s": one.lifetime.as_secs(),
            "submitted_at": seconds(one.submitted_ms),
            "started_at": one.started_ms.map(seconds),
            "ended_at": one.end.map(|end| seconds(end.at_ms)),
            "node_hours": hours(one.held(now_ms()).saturating_mul(one.nodes)),
            "note": one.note,
        })
    };
    let node = |node: &Resources| json!({"cores": node.cores.whole(), "gpu_count": node.gpus.whole(), "memory_bytes": node.memory_bytes});
    json!({
        "queue": queue.id.0,
        "system": spec.system.name(),
        "state": words::mode(queue),
        "reason": words::reason(&queue.activity),
        "why": format!("Queue {} {}.", queue.id, status(queue, folder)),
        "lifetime_s": spec.lifetime.as_secs(),
        "max_nodes": spec.max_nodes,
        "nodes_per_alloc": spec.nodes_per_alloc,
        "backlog": spec.backlog,
        "arguments": spec.script.arguments,
        "running_nodes": running,
        "pending_nodes": pending,
        "budget_node_hours": spec.budget.map(hours),
        "used_node_hours": hours(queue.used(now_ms())),
        "failures": queue.failure.as_ref().map_or(0, |failure| failure.in_a_row),
        "node": queue.learned.capacity.as_ref().map(node),
        "allocations": Value::from_iter(queue.allocations.iter().map(allocation)),
    })
}

pub fn info(queue: &Queue, folder: &Folder, json: bool) -> Result<()> {
    if json {
        return show::print(object(queue, folder));
    }
    let (spec, [running, pending]) = (&queue.spec, nodes(queue));
    let node = |node: &Resources| {
        let (cores, gpus) = (show::count(node.cores.whole(), "core"), show::count(node.gpus.whole(), "GPU"));
        format!("{cores}, {gpus}, {}", Size(node.memory_bytes))
    };
    let failures = queue
        .failure
        .as_ref()
        .map(|last| format!("{} in a row; {}", last.in_a_row, words::failure(queue, last, &folder.path)));
    show::fields(&[
        ("queue", format!("{}, {}, {}", queue.id, spec.system.name(), words::mode(queue))),
        ("status", status(queue, folder)),
        ("limits", format!("{}; --backlog {}", words::limits(spec), spec.backlog)),
        ("nodes", format!("{running} running, {pending} pending")),
        ("node-hours", node_hours(queue.used(now_ms()), spec.budget)),
        (
            "each node",
            queue.learned.capacity.as_ref().map_or("not known until the first worker".into(), node),
        ),
        ("failures", failures.unwrap_or_default()),
        ("arguments", words::arguments(spec)),
        ("chunk", spec.script.chunk.as_ref().map(show::safe).unwrap_or_default()),
        ("workers", show::safe(spec.script.worker_flags.join(" "))),
        ("idle timeout", show::duration(spec.idle_timeout)),
        ("set-up", spec.script.setup.as_ref().map(show::safe).unwrap_or_default()),
        ("tear-down", spec.script.teardown.as_ref().map(show::safe).unwrap_or_default()),
    ])?;
    if !queue.allocations.is_empty() {
        show::print("")?;
    }
    let rows = queue
        .allocations
        .iter()
        .map(|(number, one)| row(AllocationId { queue: queue.id, number: *number }, one));
    Table::new(&["ALLOCATION", "JOB", "STATE", "NODES", "WORKERS", "SUBMITTED", "HELD", "NOTE"])
        .print(rows.collect())
}

fn row(id: AllocationId, allocation: &Allocation) -> Vec<String> {
    let held = Some(allocation.held(now_ms())).filter(|held| !held.is_zero());
    let note = match (allocation.cancel, allocation.after) {
        (Some(Cancel::Unneeded), _) if allocation.end.is_some() => "no longer needed".into(),
        (Some(Cancel::NoWorker), _) => "no worker within --start-timeout".into(),
        (Some(Cancel::Requeued), _) => "it was requeued".into(),
        (None, Some(number)) if allocation.is_pending() => {
            format!("follows {}", AllocationId { number, ..id })
        }
        _ => show::safe(&allocation.note),
    };
    vec![
        id.to_string(),
        allocation.job.as_ref().map(show::safe).unwrap_or_default(),
        words::state(allocation).into(),
        allocation.nodes.to_string(),
        allocation.workers.to_string(),
        show::time(allocation.submitted_ms),
        held.map(show::duration).unwrap_or_default(),
        note,
    ]
}
