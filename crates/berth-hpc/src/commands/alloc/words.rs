//! What a queue is doing, and why, in words.

use std::path::Path;
use std::time::Duration;

use berth_batch::submit::Files;
use berth_core::alloc::{Activity, Allocation, AllocationId, Ending, Failure, Misfit, Mode, Queue, Spec};

use crate::show;

pub fn now_ms() -> u64 {
    jiff::Timestamp::now().as_millisecond() as u64
}

pub fn hours(node_time: Duration) -> f64 {
    node_time.as_secs_f64() / 3600.0
}

/// As in "12.5 of 500".
pub fn node_hours(used: Duration, budget: Option<Duration>) -> String {
    let rounded = |time| (hours(time) * 100.0).round() / 100.0;
    budget.map_or(rounded(used).to_string(), |budget| format!("{} of {}", rounded(used), rounded(budget)))
}

pub fn limits(spec: &Spec) -> String {
    format!(
        "allocations of {} for {}, at most {} at once, and {}",
        show::count(spec.nodes_per_alloc.into(), "node"),
        show::duration(spec.lifetime),
        show::count(spec.max_nodes.into(), "node"),
        spec.budget
            .map_or("no --budget".into(), |budget| format!("{} node-hours in all", node_hours(budget, None)))
    )
}

pub fn arguments(spec: &Spec) -> String {
    spec.script.arguments.iter().map(|word| show::shell_word(word.as_bytes())).collect::<Vec<_>>().join(" ")
}

pub fn mode(queue: &Queue) -> &'static str {
    match queue.mode {
        Mode::Active => "active",
        Mode::Paused => "paused",
        Mode::Removed => "removed",
    }
}

/// For scripts.
pub fn reason(activity: &Activity) -> &'static str {
    match activity {
        Activity::Asking => "asking",
        Activity::NoWork => "no_work",
        Activity::Covered => "covered",
        Activity::NothingFits(_) => "nothing_fits",
        Activity::Probing => "probing",
        Activity::Backlog => "backlog",
        Activity::MaxNodes => "max_nodes",
        Activity::Budget => "budget",
        Activity::BackingOff => "backing_off",
        Activity::OnTrial => "on_trial",
        Activity::NoStatus => "no_status",
        Activity::Stopped => "stopped",
    }
}

pub fn state(allocation: &Allocation) -> &'static str {
    match allocation.end.map(|end| end.how) {
        None if allocation.job.is_none() => "submitting",
        None if allocation.cancel.is_some() => "cancelling",
        None if allocation.is_pending() => "pending",
        None => "running",
        Some(Ending::NotSubmitted) => "not_submitted",
        Some(Ending::Vanished) if allocation.cancel.is_some() => "cancelled",
        Some(Ending::Completed | Ending::Vanished) => "ended",
        Some(Ending::TimeLimit) => "timed_out",
        Some(Ending::Preempted) => "preempted",
        Some(Ending::Cancelled) => "cancelled",
        Some(Ending::Failed | Ending::NodeLost) => "failed",
    }
}

pub fn state_and_note(allocation: &Allocation) -> String {
    let state = state(allocation).replace('_', " ");
    if allocation.note.is_empty() { state } else { format!("{state} ({})", show::safe(&allocation.note)) }
}

/// Completes "The task …".
pub fn misfit(misfit: &Misfit, queue: &Queue) -> String {
    match misfit {
        Misfit::TooLarge(wanted, offered) => {
            show::safe(format!("asks for {wanted}, but the queue's nodes have {offered}"))
        }
        Misfit::TooLong(needed, true) => {
            format!("needs {} of CPU time, which is more than --cpu-budget", show::duration(*needed))
        }
        Misfit::TooLong(needed, false) => format!(
            "needs about {}, which --lifetime {} does not leave{}",
            show::duration(*needed),
            show::duration(queue.spec.lifetime),
            if *needed <= queue.spec.lifetime { " after start-up, reserve and margin" } else { "" }
        ),
        Misfit::CutOff(had) => format!(
            "needs more than the {} after which tasks of its job were cut off, and --lifetime is {}",
            show::duration(*had),
            show::duration(queue.spec.lifetime)
        ),
        Misfit::TooWide(nodes) => format!("needs {nodes} nodes, but --max-nodes is {}", queue.spec.max_nodes),
    }
}

/// With the last line of the allocation's log, which as a rule says why.
pub fn failure(queue: &Queue, failure: &Failure, folder: &Path) -> String {
    let id = AllocationId { queue: queue.id, number: failure.number };
    let last_line = show::tail(&Files::of(folder).read_log(id).unwrap_or_default(), 1).pop();
    let log = last_line.map(|line| format!(" (\"{}\"; see `berth alloc log {id}`)", line.trim()));
    format!("allocation {id} {}{}", show::safe(&failure.what), log.unwrap_or_default())
}

/// Completes "The queue …".
pub fn doing(queue: &Queue, activity: &Activity, folder: &Path) -> String {
    let Spec { max_nodes, backlog, budget, .. } = queue.spec;
    let last_failure = || queue.failure.as_ref().map(|last| failure(queue, last, folder)).unwrap_or_default();
    let words = match activity {
        Activity::Stopped if queue.mode == Mode::Removed => "was removed".into(),
        Activity::Stopped if queue.mode == Mode::Paused => {
            format!("is paused until `berth alloc resume {}`", queue.id)
        }
        Activity::Stopped => "stopped with the server".into(),
        Activity::Asking => "is asking for an allocation".into(),
        Activity::NoWork => "asks for nothing, as no ready task waits".into(),
        Activity::Covered => "asks for no more, as the nodes that run or are requested will do".into(),
        Activity::NothingFits(why) => {
            format!("asks for nothing, as no ready task fits: one {}", misfit(why, queue))
        }
        Activity::Probing => "asks for no more until its first worker shows what a node has".into(),
        Activity::Backlog => format!("has reached --backlog {backlog}"),
        Activity::MaxNodes => format!("has no room for another allocation within --max-nodes {max_nodes}"),
        Activity::Budget if queue.open().next().is_none() => format!(
            "has spent {} node-hours, and the rest of its --budget is too little for the tasks that wait; \
             add another queue to go on",
            node_hours(queue.spent, budget)
        ),
        Activity::Budget => format!(
            "cannot pay for another allocation: {} node-hours of its --budget are spent or reserved",
            node_hours(
                budget.unwrap_or_default().saturating_sub(queue.budget_left().unwrap_or_default()),
                budget
            )
        ),
        Activity::BackingOff => {
            let retry_ms = queue.failure.as_ref().map_or(0, |failure| failure.retry_ms);
            let left = Duration::from_secs(retry_ms.saturating_sub(now_ms()).div_ceil(1000));
            format!("tries again in {}, as {}", show::duration(left), last_failure())
        }
        Activity::OnTrial => format!("tries one allocation at a time, as {}", last_failure()),
        Activity::NoStatus => "asks for no more until the batch system answers".into(),
    };
    let next = queue.open().find(|(_, allocation)| allocation.workers == 0 && !allocation.was_refused);
    let news = match (&queue.status_error, next) {
        (Some(error), _) => format!("; its last status query failed: {}", show::safe(error)),
        (None, Some((id, Allocation { job: None, .. }))) => {
            format!("; the batch system has not yet confirmed allocation {id}")
        }
        (None, Some((id, allocation @ Allocation { job: Some(job), .. }))) => format!(
            "; allocation {id}, job {}, is {}",
            show::safe(job),
            if state(allocation) == "running" {
                "starting its workers".into()
            } else {
                state_and_note(allocation)
            }
        ),
        (None, None) => String::new(),
    };
    words + &news
}
