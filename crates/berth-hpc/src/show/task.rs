//! Tasks in words and in rows.

use std::io::{self, Write};

use berth_client::task_files::file;
use berth_core::protocol::Stream;
use berth_core::{JobId, Outcome, State};
use berth_topo::{GpuToken, Size};
use berth_wire::api::{Attempt, TaskDetails, TaskSummary};
use bstr::ByteSlice;

use super::words;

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
    let misses_a_file =
        task.step.program.staging().is_some() && task.stderr_tail.contains_str("No such file");
    match () {
        () if picks_by_rank => Some(
            "each rank sees only its own GPU, as number 0; for code that picks one by LOCAL_RANK, give --visible-gpus task",
        ),
        () if misses_a_file => {
            Some("with staging a task runs in its scratch folder, which has only what --stage-in names")
        }
        () => None,
    }
}

pub fn entry(task: &TaskDetails) -> Option<Vec<u8>> {
    task.entry.as_ref().map(|entry| task.step.program.shown(entry))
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
        (Outcome::Exited(0), State::Failed) => {
            " only when it ran again as a test of its worker, so its first failure stands".into()
        }
        (Outcome::Lost | Outcome::Interrupted | Outcome::CutOff, State::Failed) => {
            format!(", more often than --max-requeues {} allows", task.step.plan.max_requeues)
        }
        (Outcome::Continued, State::Failed) => {
            format!(", more often than --max-continues {} allows", task.step.plan.most_continues())
        }
        (Outcome::OutOfMemory, State::Failed) if task.step.plan.learns_memory_up_to == Some(u64::MAX) => {
            let given = task.summary.last.as_ref().and_then(|last| last.memory_given_bytes);
            format!(
                " on the largest worker{}",
                given.map(|bytes| format!(", with {}", Size(bytes))).unwrap_or_default()
            )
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
    [vec![format!("{job}.{name}"), state(task)], tried].concat()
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

pub fn state(task: &TaskSummary) -> String {
    words::state(task.state) + if task.is_held { ",held" } else { "" }
}

/// As in `temp=0.8 seed=3`. A line stands alone.
pub fn parameters(task: &TaskSummary) -> String {
    let text = match &task.parameters[..] {
        [(name, line)] if name[..] == *b"entry" => line.to_vec(),
        all => bstr::join(" ", all.iter().map(|(name, value)| [name, &b"="[..], value].concat())),
    };
    console::truncate_str(&words::safe(text), 200, "…").into()
}

/// What `--tag` puts before each line of its output: its entry, or else its name or number, and a tab.
pub fn tag(task: &TaskSummary) -> Vec<u8> {
    let entry = (!task.parameters.is_empty())
        .then(|| bstr::join(",", task.parameters.iter().map(|(_, value)| &value[..])));
    let own = entry.unwrap_or_else(|| task.name.clone().unwrap_or(task.number.to_string()).into());
    [own.replace("\n", "\\n").replace("\t", "\\t"), b"\t".into()].concat()
}

/// Writes a piece of a task's output with its tag before each line. `mid_line` is whether the piece before has left one open.
pub fn write_tagged(out: &mut impl Write, tag: &[u8], bytes: &[u8], mid_line: &mut bool) -> io::Result<()> {
    bytes.lines_with_terminator().try_for_each(|line| {
        let was_mid_line = std::mem::replace(mid_line, !line.ends_with(b"\n"));
        out.write_all(if was_mid_line { &[] } else { tag }).and_then(|()| out.write_all(line))
    })
}
