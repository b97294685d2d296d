//! Failures by their causes, each with the command that runs its tasks again.

use berth_client::{Cause, Folder, location};
use berth_core::{JobId, Outcome, State};
use berth_topo::{Size, Want};
use berth_wire::api::JobSummary;
use bstr::ByteSlice;
use serde_json::{Value, json};

use super::{task, words};

/// How many lines of a failed task's errors are shown.
const TAIL_LINES: usize = 3;
/// A longer list of tasks is not worth typing.
const MOST_RUNS: usize = 12;

/// How failed tasks of a job are run again.
pub enum Rerun {
    /// With the `--dir` that reaches it, if it needs one.
    OnServer(JobId, String),
    /// With the whole command that resumes it.
    ByResuming(String),
}

impl Rerun {
    pub fn of(folder: &Folder, job: JobId) -> Self {
        let dir = location::flag(&folder.path);
        if folder.is_of_ended_run() {
            Self::ByResuming(format!("berth run{dir}"))
        } else {
            Self::OnServer(job, dir)
        }
    }

    fn command(&self, cause: &Cause) -> String {
        let more = more_for(cause);
        match self {
            Self::ByResuming(command) => format!("{command}{more}"),
            Self::OnServer(job, dir) if cause.numbers.ranges().count() <= MOST_RUNS => {
                format!("berth task retry {job}.{}{more}{dir}", cause.numbers)
            }
            Self::OnServer(job, dir) => {
                let shared = cause.parameters.iter().map(|(name, value)| {
                    format!(" --where {}", words::shell_word(&[name, &b"="[..], value].concat()))
                });
                format!(
                    "berth job retry {job} --outcome {}{}{more}{dir}",
                    cause.outcome.name(),
                    String::from_iter(shared)
                )
            }
        }
    }
}

/// Whether the commands that are shown with the causes are for all failed tasks, so that a plain resume would mislead.
pub fn all_need_more(job: &JobSummary, causes: &[Cause]) -> bool {
    let needy = causes.iter().filter(|cause| !more_for(cause).is_empty());
    !causes.is_empty() && needy.map(|cause| cause.numbers.len()).sum::<u64>() == job.counts[State::Failed]
}

/// Options that give twice as much of what the tasks have lacked.
fn more_for(Cause { outcome, example, .. }: &Cause) -> String {
    let asked_bytes =
        if let Want::Exactly(bytes) = example.step.plan.requests[0].memory_bytes { bytes } else { 0 };
    let used_bytes =
        example.summary.last.as_ref().and_then(|last| last.usage).map_or(0, |usage| usage.max_rss_bytes);
    match (outcome, example.step.plan.timing.limit) {
        // It has had all that a worker has, or all that its limit allows.
        (Outcome::OutOfMemory, _) if example.step.plan.learns_memory() => String::new(),
        (Outcome::OutOfMemory, _) => {
            let bytes = example
                .step
                .program
                .memory_limit_bytes
                .unwrap_or(used_bytes)
                .max(asked_bytes)
                .saturating_mul(2);
            format!(
                " --mem {}",
                Size(bytes.max(1 << 20).next_multiple_of(1 << 20)).to_string().replace(' ', "")
            )
        }
        (Outcome::TimedOut, Some(limit)) => {
            format!(" --time-limit {}", words::duration(limit.saturating_mul(2)))
        }
        (Outcome::Continued, _) => {
            let attempts = example.summary.last.as_ref().map_or(1, |last| last.number);
            format!(" --max-continues {}", attempts.max(example.step.plan.most_continues()).saturating_mul(2))
        }
        _ => String::new(),
    }
}

fn heading(cause @ Cause { numbers, example, .. }: &Cause) -> String {
    if numbers.len() == 1 {
        return format!("task {} {}", task::label(example), task::fate(example));
    }
    let parameters = words::safe(bstr::join(
        " ",
        cause.parameters.iter().map(|(name, value)| [name, &b"="[..], value].concat()),
    ));
    let shared = [
        (!parameters.is_empty()).then(|| format!(", all with {parameters}")),
        cause.host.as_ref().map(|host| format!(", all on {}", words::safe(host))),
    ];
    let step =
        example.step.name.as_ref().map(|name| format!(" of `{}`", words::safe(name))).unwrap_or_default();
    let fate = if cause.outcome.error().is_some() {
        "could not start".into()
    } else if cause.outcome == Outcome::Continued {
        format!("were not done after --max-continues {}", example.step.plan.most_continues())
    } else {
        words::outcome(&cause.outcome, &example.step).replace("was ", "were ").replace("its ", "their ")
    };
    let (shared, listed) = (String::from_iter(shared.into_iter().flatten()), numbers.to_string());
    format!(
        "{}{step} {fate}{shared}: {}",
        words::count(numbers.len(), "task"),
        console::truncate_str(&listed, 60, "…")
    )
}

/// Each cause's first line starts with `label`.
pub fn lines(job: &JobSummary, causes: &[Cause], rerun: &Rerun, label: &str, listing: &str) -> Vec<String> {
    let mut lines = Vec::new();
    for cause @ Cause { numbers, example, .. } in causes {
        lines.push(format!("{label} {}", heading(cause)));
        lines.extend(
            (numbers.len() > 1)
                .then(|| format!("  for example, task {} {}", task::label(example), task::fate(example))),
        );
        lines.extend(words::tail(example.last_words(), TAIL_LINES));
        lines.extend(task::whereabouts(job.id, example).map(|files| format!("    ({files})")));
        // A run says at its end what resumes it.
        if matches!(rerun, Rerun::OnServer(..)) || !more_for(cause).is_empty() {
            lines.push(format!(
                "  to run {} again: {}",
                if numbers.len() > 1 { "them" } else { "it" },
                rerun.command(cause)
            ));
        }
    }
    lines.extend(
        causes.iter().find_map(|cause| task::hint(&cause.example)).map(|hint| format!("note: {hint}")),
    );
    let more = job.counts[State::Failed].saturating_sub(causes.iter().map(|cause| cause.numbers.len()).sum());
    lines.extend((more > 0).then(|| format!("and {} more; see `{listing}`", words::number(more))));
    lines
}

pub fn object(cause @ Cause { outcome, numbers, host, parameters, example }: &Cause, rerun: &Rerun) -> Value {
    let last_lines = words::tail(example.last_words(), TAIL_LINES);
    json!({
        "count": numbers.len(),
        "tasks": numbers.to_string(),
        "outcome": outcome.name(),
        "exit_code": outcome.exit_code(),
        "host": host,
        "params": Value::from_iter(parameters.iter().map(|(name, value)| (name.to_str_lossy(), value.to_str_lossy()))),
        "example": example.summary.number,
        "last_lines": Value::from_iter(last_lines.iter().map(|line| line.strip_prefix("    "))),
        "command": rerun.command(cause),
    })
}

/// On standard error, for a command that has waited for the job.
pub fn say(job: &JobSummary, causes: &[Cause], rerun: &Rerun, listing: &str) {
    let label = console::style("failed:").for_stderr().red().bold().to_string();
    lines(job, causes, rerun, &label, listing).iter().for_each(|line| super::messages::say(line));
}
