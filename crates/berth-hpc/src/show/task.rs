//! Tasks in words and in rows.

use berth_client::task_files::file;
use berth_core::protocol::Stream;
use berth_core::{Counts, JobId, Outcome, State};
use berth_topo::{GpuToken, Size};
use berth_wire::api::{Attempt, TaskDetails, TaskSummary};
use bstr::ByteSlice;
use console::style;

use super::{messages, words};

/// How many lines of a failed task's errors are shown.
const TAIL_LINES: usize = 3;

/// Where a task's output is, as in "its output is in FILE", if it is in a file.
pub fn whereabouts(job: JobId, task: &TaskDetails) -> Option<String> {
    let shown = Stream::BOTH.map(|stream| {
        file(job, task, stream, None).map(|path| words::safe(path.as_os_str().as_encoded_bytes()))
    });
    match shown {
        [Some(output), Some(errors)] if output != errors => {
            Some(format!("its output is in {output}, and its errors are in {errors}"))
        }
        [Some(output), _] => Some(format!("its output is in {output}")),
        [None, errors] => errors.map(|errors| format!("its errors are in {errors}")),
    }
}

/// For a failure whose cause is known to mislead.
pub fn hint(task: &TaskDetails) -> Option<&'static str> {
    let picks_by_rank = task.step.plan.shape.is_some()
        && !task.step.program.shows_task_gpus
        && task.stderr_tail.contains_str("invalid device ordinal");
    picks_by_rank.then_some("each rank sees only its own GPU, as number 0; for code that picks one by LOCAL_RANK, give --visible-gpus task")
}

pub fn entry(task: &TaskDetails) -> Option<Vec<u8>> {
    task.entry.as_ref().map(|entry| words::entry(entry, &task.step))
}

/// As in `17 (sample.txt)`.
pub fn label(task: &TaskDetails) -> String {
    let name = task.summary.name.as_ref().map_or(task.summary.number.to_string(), words::safe);
    entry(task).map_or(name.clone(), |entry| {
        format!("{name} ({})", console::truncate_str(&words::safe(entry), 60, "…"))
    })
}

/// How its last attempt ended. Completes "The task …".
pub fn fate(task: &TaskDetails) -> String {
    let Some(Attempt { outcome: Some(outcome), number, .. }) = &task.summary.last else {
        return String::new();
    };
    let circumstance = match (outcome, task.summary.state) {
        (Outcome::Lost | Outcome::Interrupted | Outcome::CutOff, State::Failed) => {
            format!(", more often than --max-requeues {} allows", task.step.plan.max_requeues)
        }
        _ if *number > 1 => format!(" on attempt {number}"),
        _ => String::new(),
    };
    words::outcome(outcome, &task.step) + &circumstance
}

pub const HEADINGS: [&str; 10] =
    ["TASK", "STATE", "ATTEMPTS", "EXIT", "HOST", "CPUS", "GPUS", "WALL", "CPU", "MEMORY"];

pub fn row(job: JobId, task: &TaskSummary) -> Vec<String> {
    let name = task.name.as_ref().map_or(task.number.to_string(), words::safe);
    let tried = task.last.as_ref().map_or(vec![String::new(); 8], attempt_row);
    [vec![format!("{job}.{name}"), words::state(task.state)], tried].concat()
}

pub fn attempt_row(attempt: &Attempt) -> Vec<String> {
    let running_for =
        attempt.started_ms.filter(|_| attempt.outcome.is_none()).map(|started| words::since(started, None));
    vec![
        attempt.number.to_string(),
        attempt.outcome.as_ref().map(words::short_outcome).unwrap_or_default(),
        words::safe(&attempt.host)
            + &if attempt.nodes > 1 { format!("+{}", attempt.nodes - 1) } else { String::new() },
        attempt.cpus.to_string(),
        words::safe(GpuToken::comma_list(&attempt.gpus)),
        attempt.usage.map(|usage| words::micros(usage.wall_us)).or(running_for).unwrap_or_default(),
        attempt.usage.map(|usage| words::micros(usage.cpu_us)).unwrap_or_default(),
        attempt.usage.map(|usage| Size(usage.max_rss_bytes).to_string()).unwrap_or_default(),
    ]
}

/// Names failed tasks with the ends of their errors. `listing` is the command that shows them all.
pub fn failures(job: JobId, tasks: &[TaskDetails], counts: &Counts, listing: &str) {
    for task in tasks {
        messages::say(&format!(
            "{} task {} {}",
            style("failed:").for_stderr().red().bold(),
            label(task),
            fate(task)
        ));
        words::tail(&task.stderr_tail, TAIL_LINES).iter().for_each(|line| messages::say(line));
        whereabouts(job, task).iter().for_each(|files| messages::say(&format!("    ({files})")));
    }
    tasks.iter().find_map(hint).into_iter().for_each(messages::note);
    if let Some(more) = counts[State::Failed].checked_sub(tasks.len() as u64).filter(|more| *more > 0) {
        messages::say(&format!("and {} more; see `{listing}`", words::number(more)));
    }
}
