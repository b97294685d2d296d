//! `berth task info`

use std::path::Path;

use berth_client::Folder;
use berth_client::json::{self, cpu_numbers};
use berth_client::task_files::{file, last_invocation};
use berth_core::JobId;
use berth_core::protocol::Stream;
use berth_topo::{Placement, Size};
use berth_wire::api::{Attempt, TaskDetails};
use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::error::{Result, refuse};
use crate::options::{Selection, TaskRef};
use crate::show::task::{attempt_row, entry, fate, hint};
use crate::show::{self, Table};

const TAIL_LINES: usize = 10;

pub fn info(folder: &mut Folder, task: &TaskRef, as_resource_set: bool, json: bool) -> Result<()> {
    let (job, indexes) = folder.resolve(task)?;
    let Some(index) = indexes.first().filter(|_| indexes.len() == 1) else {
        refuse!(
            "that is {}; name one, as listed by `berth task list {}`",
            show::count(indexes.len(), "task"),
            job.id
        );
    };
    let details = folder.task(job.id, index)?;
    if as_resource_set {
        let held =
            show::resource_set::holdings(&details)?.into_iter().map(|(worker, ..)| worker.0..worker.0 + 1);
        let workers = folder.workers(&[Selection::Ids(held.collect())])?;
        show::print(show::resource_set::of(&details, &workers)?.to_json())
    } else if json {
        show::print(details_object(job.id, &details, &folder.path))
    } else {
        print_details(job.id, &details, &folder.path)
    }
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
        invocation.argv().unwrap_or_else(|_| task.step.program.spelled()),
        invocation.cwd().unwrap_or_default(),
        nest,
    )
}

fn details_object(job: JobId, task: &TaskDetails, state_folder: &Path) -> Value {
    let (argv, cwd, nest) = invocation(job, task, state_folder);
    let row = json::Row::of(job, &task.summary);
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
        "result": row.result,
        "result_error": row.result_error,
        "history": Vec::from_iter(task.attempts.iter().map(json::Attempt::from)),
    }) else {
        unreachable!("braces make an object")
    };
    let mut object = json!(json::Task::of(job, &task.summary));
    details.into_iter().for_each(|(name, value)| object[name] = value);
    object
}

/// The last two columns are there only if they have something to say.
fn print_attempts(task: &TaskDetails) -> Result<()> {
    let mut headings = vec!["ATTEMPT", "EXIT", "HOST", "CPUS", "GPUS", "WALL", "CPU", "MEMORY"];
    let mut rows: Vec<_> = task.attempts.iter().map(attempt_row).collect();
    let mut add_column = |heading, cell: fn(&Attempt) -> Option<String>| {
        if task.attempts.iter().any(|attempt| cell(attempt).is_some()) {
            headings.push(heading);
            rows.iter_mut()
                .zip(&task.attempts)
                .for_each(|(row, attempt)| row.push(cell(attempt).unwrap_or_default()));
        }
    };
    add_column("GIVEN", |attempt| attempt.memory_given_bytes.map(|bytes| Size(bytes).to_string()));
    add_column("NOTE", |attempt| attempt.is_excused.then(|| "excused: it counts against no limit".into()));
    Table::new(&headings).print(rows)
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
        ("state", show::task::state(summary)),
        ("outcome", fate(task)),
        ("entry", entry(task).map(show::safe).unwrap_or_default()),
        (
            "params",
            if task.step.program.columns.is_empty() {
                String::new()
            } else {
                show::task::parameters(summary)
            },
        ),
        (
            "result",
            show::safe(
                Vec::from_iter(
                    json::Row::of(job, summary)
                        .result
                        .0
                        .iter()
                        .map(|(name, value)| format!("{name}={value}")),
                )
                .join(" "),
            ),
        ),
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
        print_attempts(task)?;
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
