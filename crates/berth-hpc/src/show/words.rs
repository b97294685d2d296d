//! Numbers, times, states and outcomes in words.

use std::time::Duration;

use berth_core::job::{Intake, Plan, Step};
use berth_core::{Counts, Outcome, State};
pub use berth_spec::words::*;
use berth_topo::{Resources, Size};
use berth_wire::api::JobSummary;
use bstr::ByteSlice;
use console::Style;
use nix::sys::signal::Signal;

pub fn shell_line(argv: &[Vec<u8>]) -> String {
    argv.iter().map(|word| shell_word(word)).collect::<Vec<_>>().join(" ")
}

pub fn micros(us: u64) -> String {
    duration(Duration::from_micros(us))
}

pub fn since(unix_ms: u64, until_ms: Option<u64>) -> String {
    let now_ms = jiff::Timestamp::now().as_millisecond() as u64;
    duration(Duration::from_millis(until_ms.unwrap_or(now_ms).saturating_sub(unix_ms)))
}

/// In the local time zone.
pub fn time(unix_ms: u64) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default();
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn state(state: State) -> String {
    let style = match state {
        State::Waiting => Style::new(),
        State::Running => Style::new().cyan(),
        State::Succeeded => Style::new().green(),
        State::Failed => Style::new().red(),
        State::Cancelled | State::Skipped => Style::new().yellow(),
    };
    style.apply_to(state.name()).to_string()
}

/// As in "7 succeeded, 1 failed".
pub fn counts(counts: &Counts) -> String {
    let order =
        [State::Succeeded, State::Failed, State::Cancelled, State::Skipped, State::Running, State::Waiting];
    let parts = order
        .into_iter()
        .filter(|state| counts[*state] > 0)
        .map(|state| format!("{} {}", number(counts[state]), state.name()));
    Some(parts.collect::<Vec<_>>().join(", ")).filter(|text| !text.is_empty()).unwrap_or("no tasks".into())
}

/// With whether it is open or held.
pub fn job_state(job: &JobSummary) -> String {
    let flags = [(job.intake == Intake::Open, ",open"), (job.is_held && !job.is_finished(), ",held")];
    state(job.state())
        + &String::from_iter(flags.into_iter().filter_map(|(is_so, word)| is_so.then_some(word)))
}

pub fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
}

/// For a table's cell.
pub fn short_outcome(outcome: &Outcome) -> String {
    match outcome {
        Outcome::Exited(code) => code.to_string(),
        Outcome::Signalled(signal) => signal_name(*signal),
        other => other.name().replace('_', "-"),
    }
}

/// Completes "The task …".
pub fn outcome(outcome: &Outcome, step: &Step) -> String {
    match (outcome, step.program.memory_limit_bytes) {
        (Outcome::Exited(code), _) => format!("exited with code {code}"),
        (Outcome::Signalled(signal), _) => format!("was killed by {}", signal_name(*signal)),
        (Outcome::TimedOut, _) => {
            format!("timed out after {}", duration(step.plan.timing.limit.unwrap_or_default()))
        }
        (Outcome::OutOfMemory, Some(limit)) => {
            format!("ran out of memory (its --mem-limit is {})", Size(limit))
        }
        (Outcome::OutOfMemory, None) if step.plan.learns_memory() => "ran out of memory".into(),
        (Outcome::OutOfMemory, None) => "ran out of memory and was killed by the kernel".into(),
        (Outcome::CouldNotStart(cause), _) => format!("could not start: {}", safe(cause)),
        (Outcome::Cancelled, _) => "was cancelled".into(),
        (Outcome::Interrupted, _) => "was interrupted when its worker stopped".into(),
        (Outcome::Continued, _) => "stopped at a checkpoint".into(),
        (Outcome::CutOff, _) => "was cut off by the end of its allocation".into(),
        (Outcome::Lost, _) => "lost its worker".into(),
    }
}

/// Of a line that was redrawn with CR, only its last form.
pub fn output_line(line: &[u8]) -> String {
    safe(line.rsplit_str("\r").next().unwrap_or(line).replace("\t", "    "))
}

/// The last few lines, indented.
pub fn tail(text: &[u8], most_lines: usize) -> Vec<String> {
    let lines: Vec<&[u8]> = text.lines().filter(|line| !line.trim_ascii().is_empty()).collect();
    lines[lines.len().saturating_sub(most_lines)..]
        .iter()
        .map(|line| format!("    {}", console::truncate_str(&output_line(line), 200, "…")))
        .collect()
}

/// What each task asks for.
pub fn requests(plan: &Plan) -> String {
    let each = plan.requests.iter().map(ToString::to_string).collect::<Vec<_>>().join("; or ");
    plan.shape.map_or(each.clone(), |shape| format!("{shape}, each with {each}"))
}

/// What a worker offers.
pub fn capacity(capacity: &Resources) -> String {
    let gpus = Some(capacity.gpus.whole()).filter(|gpus| *gpus > 0).map(|gpus| count(gpus, "GPU"));
    let custom = capacity.custom.iter().map(|(name, amount)| format!("{name}={amount}"));
    let parts = [count(capacity.cores.whole(), "core")]
        .into_iter()
        .chain(gpus)
        .chain([Size(capacity.memory_bytes).to_string()]);
    parts.chain(custom).collect::<Vec<_>>().join(", ")
}

/// To a tenth, and whole numbers plainly.
pub fn amount(cores: f32) -> String {
    match cores {
        100.0.. => number(cores.round() as u64),
        ..1.0 => format!("{}", (cores * 100.0).round() / 100.0),
        _ => format!("{}", (cores * 10.0).round() / 10.0),
    }
}
