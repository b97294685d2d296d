//! `berth task`

use std::path::Path;

use berth_client::Folder;
use berth_client::json::{self, cpu_numbers};
use berth_client::task_files::{file, last_invocation};
use berth_core::protocol::Stream;
use berth_core::{JobId, State};
use berth_topo::Placement;
use berth_wire::api::{TaskDetails, TaskSummary};
use bstr::ByteSlice;
use clap::Subcommand;
use serde_json::{Value, json};

use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{Selection, TaskRef, state_parser};
use crate::show::task::{HEADINGS, attempt_row, entry, fate, hint, row};
use crate::show::{self, Listing, Table};

const TAIL_LINES: usize = 10;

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

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut global.open()?;
        match self {
            Self::List { csv: true, .. } if global.json => refuse!("give only one of --csv and --json"),
            Self::List { jobs, state, csv: true } => list_as_csv(folder, &jobs, &state)?,
            Self::List { jobs, state, csv: false } => list(folder, &jobs, &state, global.json)?,
            Self::Info { task, format } => {
                let (job, indexes) = folder.resolve(&task)?;
                if indexes.end - indexes.start > 1 {
                    refuse!(
                        "that is {}; name one, as listed by `berth task list {}`",
                        show::count(indexes.end - indexes.start, "task"),
                        job.id
                    );
                }
                let details = folder.task(job.id, indexes.start)?;
                if format.is_some() {
                    let held = show::resource_set::holdings(&details)?
                        .into_iter()
                        .map(|(worker, ..)| worker.0..worker.0 + 1);
                    let workers = folder.workers(&[Selection::Ids(held.collect())])?;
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

fn list(folder: &mut Folder, jobs: &[Selection], states: &[State], json: bool) -> Result<()> {
    let mut listing = Listing::new(json, &HEADINGS);
    for job in folder
        .jobs(jobs)?
        .iter()
        .filter(|job| states.is_empty() || states.iter().any(|state| job.counts[*state] > 0))
    {
        let mut next = Some(0);
        while let Some(from) = next {
            let tasks;
            (tasks, next) = folder.task_page(job.id, from, states)?;
            listing.page(&tasks, |task| row(job.id, task), |task| json::Task::of(job.id, task))?;
        }
    }
    listing.finish("no such tasks")
}

fn list_as_csv(folder: &mut Folder, jobs: &[Selection], states: &[State]) -> Result<()> {
    let jobs = folder.jobs(jobs)?;
    let blank = TaskSummary { index: 0, number: 0, name: None, state: State::Waiting, last: None };
    show::spreadsheet::print_header(&json!(json::Task::of(JobId::default(), &blank)))?;
    for job in jobs {
        let mut next = Some(0);
        while let Some(from) = next {
            let tasks;
            (tasks, next) = folder.task_page(job.id, from, states)?;
            show::spreadsheet::print_rows(tasks.iter().map(|task| json!(json::Task::of(job.id, task))))?;
        }
    }
    Ok(())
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

fn details_object(job: JobId, task: &TaskDetails, state_folder: &Path) -> Value {
    let (argv, cwd, nest) = invocation(job, task, state_folder);
    let Value::Object(details) = json!({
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
        "history": Vec::from_iter(task.attempts.iter().map(json::Attempt::from)),
    }) else {
        unreachable!("braces make an object")
    };
    let mut object = json!(json::Task::of(job, &task.summary));
    details.into_iter().for_each(|(name, value)| object[name] = value);
    object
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
        ("request", show::requests(&task.step.plan)),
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
