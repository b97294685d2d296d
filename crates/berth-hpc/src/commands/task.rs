//! `berth task`

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use berth_core::job::Invocation;
use berth_core::protocol::Stream;
use berth_core::{AttemptId, JobId, Outcome, State};
use berth_topo::{GpuToken, Placement, Size};
use berth_wire::api::{Attempt, JobSummary, Query, Response, TaskDetails, TaskSummary};
use bstr::ByteSlice;
use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Value, json};

use super::job;
use super::topo::cpu_numbers;
use crate::cli::Global;
use crate::error::{Error, Result, SUCCESS, refuse};
use crate::folder::{Folder, answer};
use crate::options::{Selection, TaskRef};
use crate::show::{self, Listing, Table};

const TAIL_LINES: usize = 10;
const TAIL_BYTES: u64 = 2_000;

#[derive(Subcommand)]
pub enum Command {
    /// List the tasks of jobs
    List {
        /// Ids, ranges, `last` or `all`
        #[arg(value_name = "JOB", default_value = "last")]
        jobs: Vec<Selection>,
        /// Only tasks in these states
        #[arg(long, value_delimiter = ',', value_parser = state_parser())]
        state: Vec<State>,
        /// Print CSV, with the fields of --json
        #[arg(long)]
        csv: bool,
    },
    /// Show one task, with all its attempts
    Info {
        /// As in 3.17; in a workflow also 3.NAME or 3.NAME[ID]
        #[arg(value_name = "JOB.TASK")]
        task: TaskRef,
        /// R prints its placement as a resource set in Flux's format, version 1
        #[arg(long, value_parser = ["R"], ignore_case = true)]
        format: Option<String>,
    },
}

pub fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.map(State::name))
        .try_map(|name| State::from_name(&name).ok_or("unknown state"))
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut Folder::open(global)?;
        match self {
            Self::List { csv: true, .. } if global.json => refuse!("give only one of --csv and --json"),
            Self::List { jobs, state, csv: true } => list_as_csv(folder, &jobs, &state)?,
            Self::List { jobs, state, csv: false } => list(folder, &jobs, &state, global.json)?,
            Self::Info { task, format } => {
                let (job, indexes) = resolve(folder, &task)?;
                if indexes.end - indexes.start > 1 {
                    refuse!(
                        "that is {}; name one, as listed by `berth task list {}`",
                        show::count(indexes.end - indexes.start, "task"),
                        job.id
                    );
                }
                let details = details(folder, job.id, indexes.start)?;
                if format.is_some() {
                    let held = show::resource_set::holdings(&details)?
                        .into_iter()
                        .map(|(worker, ..)| worker.0..worker.0 + 1);
                    let workers = super::worker::select(folder, &[Selection::Ids(held.collect())])?;
                    show::print(show::resource_set::of(&details, &workers)?.to_json())?
                } else if global.json {
                    show::print(details_object(job.id, &details, &folder.path))?
                } else {
                    print_details(job.id, &details, &folder.path)?
                }
            }
        }
        Ok(SUCCESS)
    }
}

/// The job, and the indexes of the tasks that are meant.
pub fn resolve(folder: &mut Folder, TaskRef { job, task }: &TaskRef) -> Result<(JobSummary, Range<u64>)> {
    let job = job::select(folder, std::slice::from_ref(job))?
        .pop()
        .ok_or_else(|| Error::Usage("there is no job yet".into()))?;
    let indexes = match task {
        Some(task) => {
            answer!(folder.read(Query::Find(job.id, task.clone()))?, Response::Indexes(indexes) => indexes)
        }
        None => 0..job.counts.total(),
    };
    Ok((job, indexes))
}

pub fn details(folder: &mut Folder, job: JobId, index: u64) -> Result<TaskDetails> {
    let mut task = answer!(folder.read(Query::Task(job, index))?, Response::Task(details) => *details);
    add_tail_of_file(job, &mut task);
    Ok(task)
}

/// The store has no errors that went to a file.
pub fn add_tail_of_file(job: JobId, task: &mut TaskDetails) {
    let tail = |path: PathBuf| {
        let (mut file, mut tail) = (open_regular(&path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut tail).map(|_| tail)
    };
    if let Some(Ok(tail)) =
        file(job, task, Stream::Stderr, None).filter(|_| task.summary.last.is_some()).map(tail)
    {
        task.stderr_tail = tail.into();
    }
}

/// Reading a pipe or a terminal would take what is meant for another.
pub fn open_regular(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() && !path.starts_with("/dev") && !path.starts_with("/proc")
        || path.starts_with("/dev/shm")
    {
        File::open(path)
    } else {
        Err(io::Error::other("it is no ordinary file"))
    }
}

/// Where a stream of this attempt goes, or else of the last, unless Berth keeps it.
pub fn file(job: JobId, task: &TaskDetails, stream: Stream, attempt: Option<u32>) -> Option<PathBuf> {
    let placement = Placement::default();
    let mut invocation = last_invocation(job, task, &placement);
    invocation.id.attempt = attempt.unwrap_or(invocation.id.attempt);
    Some(OsString::from_vec(invocation.file(stream).ok()??).into())
}

fn last_invocation<'a>(job: JobId, task: &'a TaskDetails, placement: &'a Placement) -> Invocation<'a> {
    let id = AttemptId {
        job,
        index: task.summary.index,
        attempt: task.summary.last.as_ref().map_or(1, |last| last.number),
    };
    Invocation {
        id,
        job: &task.job,
        step: &task.step,
        entry: task.entry.as_ref().map(|entry| &entry[..]),
        placement,
    }
}

/// Where a task's output is, as in "its output is in FILE", if it is in a file.
pub fn whereabouts(job: JobId, task: &TaskDetails) -> Option<String> {
    let shown = Stream::BOTH.map(|stream| {
        file(job, task, stream, None).map(|path| show::safe(path.as_os_str().as_encoded_bytes()))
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

/// Calls `take` with each page from the index `from` on, until it says that it has enough.
pub fn each_page(
    folder: &mut Folder,
    job: JobId,
    from: u64,
    states: &[State],
    mut take: impl FnMut(Vec<TaskSummary>) -> Result<bool>,
) -> Result<()> {
    let mut cursor = Some(from);
    while let Some(from) = cursor {
        let (tasks, next) = answer!(folder.read(Query::Tasks(job, from, states.to_vec()))?, Response::Tasks(tasks, next) => (tasks, next));
        cursor = if take(tasks)? { None } else { next };
    }
    Ok(())
}

pub fn first_in_state(
    folder: &mut Folder,
    job: JobId,
    state: State,
    count: usize,
) -> Result<Vec<TaskDetails>> {
    let mut indexes = Vec::new();
    each_page(folder, job, 0, &[state], |tasks| {
        indexes.extend(tasks.iter().map(|task| task.index));
        Ok(indexes.len() >= count)
    })?;
    indexes.into_iter().take(count).map(|index| details(folder, job, index)).collect()
}

pub const HEADINGS: [&str; 10] =
    ["TASK", "STATE", "ATTEMPTS", "EXIT", "HOST", "CPUS", "GPUS", "WALL", "CPU", "MEMORY"];

pub fn row(job: JobId, task: &TaskSummary) -> Vec<String> {
    let name = task.name.as_ref().map_or(task.number.to_string(), show::safe);
    let tried = task.last.as_ref().map_or(vec![String::new(); 8], attempt_row);
    [vec![format!("{job}.{name}"), show::state(task.state)], tried].concat()
}

fn list(folder: &mut Folder, jobs: &[Selection], states: &[State], json: bool) -> Result<()> {
    let mut listing = Listing::new(json, &HEADINGS);
    for job in job::select(folder, jobs)?
        .iter()
        .filter(|job| states.is_empty() || states.iter().any(|state| job.counts[*state] > 0))
    {
        each_page(folder, job.id, 0, states, |tasks| {
            listing.page(&tasks, |task| row(job.id, task), |task| object(job.id, task)).map(|()| false)
        })?;
    }
    listing.finish("no such tasks")
}

fn list_as_csv(folder: &mut Folder, jobs: &[Selection], states: &[State]) -> Result<()> {
    let jobs = job::select(folder, jobs)?;
    let blank = TaskSummary { index: 0, number: 0, name: None, state: State::Waiting, last: None };
    show::spreadsheet::print_header(&object(JobId::default(), &blank))?;
    jobs.iter().try_for_each(|job| {
        each_page(folder, job.id, 0, states, |tasks| {
            show::spreadsheet::print_rows(tasks.iter().map(|task| object(job.id, task))).map(|()| false)
        })
    })
}

fn attempt_row(attempt: &Attempt) -> Vec<String> {
    let running_for =
        attempt.started_ms.filter(|_| attempt.outcome.is_none()).map(|started| show::since(started, None));
    vec![
        attempt.number.to_string(),
        attempt.outcome.as_ref().map(show::short_outcome).unwrap_or_default(),
        show::safe(&attempt.host)
            + &if attempt.nodes > 1 { format!("+{}", attempt.nodes - 1) } else { String::new() },
        attempt.cpus.to_string(),
        show::safe(GpuToken::comma_list(&attempt.gpus)),
        attempt.usage.map(|usage| show::micros(usage.wall_us)).or(running_for).unwrap_or_default(),
        attempt.usage.map(|usage| show::micros(usage.cpu_us)).unwrap_or_default(),
        attempt.usage.map(|usage| Size(usage.max_rss_bytes).to_string()).unwrap_or_default(),
    ]
}

/// Every field is there, as null or empty, also for a task that has not been tried.
fn attempt_object(attempt: Option<&Attempt>) -> Value {
    let (outcome, usage) =
        (attempt.and_then(|attempt| attempt.outcome.as_ref()), attempt.and_then(|attempt| attempt.usage));
    json!({
        "attempts": attempt.map_or(0, |attempt| attempt.number),
        "outcome": outcome.map(Outcome::name),
        "exit_code": outcome.and_then(Outcome::exit_code),
        "signal": outcome.and_then(Outcome::signal),
        "error": outcome.and_then(Outcome::error),
        "worker": attempt.map(|attempt| attempt.worker.0),
        "host": attempt.map(|attempt| &attempt.host),
        "nodes": attempt.map(|attempt| attempt.nodes),
        "cpus": attempt.map(|attempt| cpu_numbers(&attempt.cpus)).unwrap_or_default(),
        "gpus": show::ranks::tokens(attempt.map_or(&[], |attempt| &attempt.gpus)),
        "started_at": attempt.and_then(|attempt| attempt.started_ms).map(|ms| ms as f64 / 1e3),
        "wall_s": usage.map(|usage| usage.wall_us as f64 / 1e6),
        "cpu_s": usage.map(|usage| usage.cpu_us as f64 / 1e6),
        "max_rss_bytes": usage.map(|usage| usage.max_rss_bytes),
    })
}

fn merged(mut first: Value, mut second: Value) -> Value {
    first
        .as_object_mut()
        .zip(second.as_object_mut())
        .into_iter()
        .for_each(|(first, second)| first.append(second));
    first
}

pub fn object(job: JobId, task: &TaskSummary) -> Value {
    merged(
        json!({"job": job.0, "task": task.number, "name": task.name, "state": task.state.name()}),
        attempt_object(task.last.as_ref()),
    )
}

/// The command and the folder of its last attempt, or else of its first, and that of its child instance.
pub fn invocation(
    job: JobId,
    task: &TaskDetails,
    state_folder: &Path,
) -> (Vec<Vec<u8>>, Vec<u8>, Option<String>) {
    let placement = Placement::default();
    let invocation = last_invocation(job, task, &placement);
    let nest = invocation
        .nest()
        .filter(|_| task.summary.last.is_some())
        .map(|nest| state_folder.join(nest).display().to_string());
    (
        invocation.argv().unwrap_or_else(|_| show::command(&task.step)),
        invocation.cwd().unwrap_or_default(),
        nest,
    )
}

fn entry(task: &TaskDetails) -> Option<Vec<u8>> {
    task.entry.as_ref().map(|entry| show::entry(entry, &task.step))
}

fn details_object(job: JobId, task: &TaskDetails, state_folder: &Path) -> Value {
    let (argv, cwd, nest) = invocation(job, task, state_folder);
    let details = json!({
        "argv": Value::from_iter(argv.iter().map(|word| word.to_str_lossy())),
        "cwd": cwd.to_str_lossy(),
        "child_dir": nest,
        "stdout_file": file(job, task, Stream::Stdout, None).map(|path| path.display().to_string()),
        "stderr_file": file(job, task, Stream::Stderr, None).map(|path| path.display().to_string()),
        "entry": entry(task).map(|entry| entry.to_str_lossy().into_owned()),
        "launcher": task.layout.as_ref().map(|layout| layout.lead.launcher.name()),
        "ranks": match (&task.layout, &task.summary.last) {
            (Some(layout), _) => show::ranks::objects(layout),
            (None, last) => last.iter().map(|last| json!({"rank": 0, "host": last.host, "cpus": cpu_numbers(&last.cpus), "gpus": show::ranks::tokens(&last.gpus)})).collect(),
        },
        "findings": Value::from_iter(task.findings.iter().map(show::findings::object)),
        "history": Value::from_iter(task.attempts.iter().map(|attempt| attempt_object(Some(attempt)))),
    });
    merged(object(job, &task.summary), details)
}

/// As in `17 (sample.txt)`.
pub fn label(task: &TaskDetails) -> String {
    let name = task.summary.name.as_ref().map_or(task.summary.number.to_string(), show::safe);
    entry(task).map_or(name.clone(), |entry| {
        format!("{name} ({})", console::truncate_str(&show::safe(entry), 60, "…"))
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
    show::outcome(outcome, &task.step) + &circumstance
}

fn print_details(job: JobId, task: &TaskDetails, state_folder: &Path) -> Result<()> {
    let ((argv, cwd, nest), summary) = (invocation(job, task, state_folder), &task.summary);
    let file_of = |stream| {
        file(job, task, stream, None)
            .map(|path| show::safe(path.as_os_str().as_encoded_bytes()))
            .unwrap_or_default()
    };
    show::fields(&[
        ("task", format!("{job}.{}", summary.number)),
        ("name", summary.name.as_ref().map(show::safe).unwrap_or_default()),
        ("state", show::state(summary.state)),
        ("outcome", fate(task)),
        ("entry", entry(task).map(show::safe).unwrap_or_default()),
        ("command", show::shell_line(&argv)),
        ("folder", show::safe(cwd)),
        ("stdout", file_of(Stream::Stdout)),
        ("stderr", file_of(Stream::Stderr)),
        ("hint", hint(task).unwrap_or_default().into()),
        ("child --dir", nest.map(show::safe).unwrap_or_default()),
        ("request", job::requests(&task.step)),
        (
            "launcher",
            task.layout.as_ref().map(|layout| layout.lead.launcher.name().into()).unwrap_or_default(),
        ),
        (
            "notes",
            task.layout.as_ref().map(|layout| show::safe(layout.lead.notes.join("; "))).unwrap_or_default(),
        ),
        (
            "started",
            summary.last.as_ref().and_then(|last| last.started_ms).map(show::time).unwrap_or_default(),
        ),
    ])?;
    if !task.attempts.is_empty() {
        show::print("")?;
        Table::new(&["ATTEMPT", "EXIT", "HOST", "CPUS", "GPUS", "WALL", "CPU", "MEMORY"])
            .print(task.attempts.iter().map(attempt_row).collect())?;
    }
    if let Some(layout) = &task.layout {
        show::print("")?;
        show::ranks::table(layout)?;
    }
    if !task.findings.is_empty() {
        show::print("\nFindings:")?;
        for found in &task.findings {
            show::print(format_args!(
                "    {}\n    {}",
                show::findings::of_task(task, found),
                show::findings::advice(&found.finding)
            ))?;
        }
    }
    match &show::tail(&task.stderr_tail, TAIL_LINES)[..] {
        [] => Ok(()),
        lines => show::print(format_args!("\nThe end of its stderr:\n{}", lines.join("\n"))),
    }
}
