//! `berth job`

mod info;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use berth_core::{Counts, JobId, State};
use berth_wire::api::{JobSummary, Query, Request, Response, Tally, TaskDetails};
use clap::{Args, Subcommand};
use console::style;
use serde_json::{Value, json};

use self::info::info;
pub use self::info::{requests, requests_of, steps};
use super::task::{self, state_parser};
use crate::cli::Global;
use crate::error::{Result, SUCCESS, TASK_FAILED, refuse};
use crate::folder::{Folder, answer};
use crate::options::Selection;
use crate::show::{self, Listing, Progress};

/// How many failed tasks `job wait` names, and how many lines of each one's errors are shown.
const FAILURES_NAMED: usize = 5;
const TAIL_LINES: usize = 3;

#[derive(Args)]
pub struct Jobs {
    /// Ids, ranges, `last` or `all`
    #[arg(required = true)]
    jobs: Vec<Selection>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List jobs
    List {
        /// Ids, ranges, `last` or `all` [default: all]
        jobs: Vec<Selection>,
        /// Only jobs in these states
        #[arg(long, value_delimiter = ',', value_parser = state_parser())]
        state: Vec<State>,
    },
    /// Show jobs in detail
    Info(Jobs),
    /// Wait until jobs have finished; exits with 1 unless all succeeded
    Wait(Jobs),
    /// Cancel jobs, and end their running tasks
    Cancel(Jobs),
    /// Run again what has not succeeded, and what was skipped because of it
    Retry(Jobs),
    /// Remove finished jobs, with their output
    Forget(Jobs),
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        match self {
            Self::List { jobs, state } => list(&mut Folder::open(global)?, &jobs, &state, global.json)?,
            Self::Info(Jobs { jobs }) => info(&mut Folder::open(global)?, &jobs, global.json)?,
            Self::Wait(Jobs { jobs }) => {
                let folder = &mut Folder::open(global)?;
                let ids = ids(&select(folder, &jobs)?);
                let jobs = wait(folder, &ids)?;
                global
                    .json
                    .then(|| show::print(Value::from_iter(jobs.iter().map(job_object))))
                    .transpose()?;
                return Ok(exit_code(&jobs));
            }
            Self::Cancel(Jobs { jobs }) => {
                change(global, &jobs, "cancelled", |job| job.counts.unfinished() > 0, cancel)?
            }
            Self::Retry(Jobs { jobs }) => change(
                global,
                &jobs,
                "retrying",
                |job| job.counts.unfinished() == 0 && !job.counts.all_succeeded(),
                retry,
            )?,
            Self::Forget(Jobs { jobs }) => {
                change(
                    global,
                    &jobs,
                    "forgot",
                    |job| job.counts.unfinished() == 0,
                    |folder, jobs| folder.call(&Request::Forget(ids(jobs))).map(drop),
                )?;
            }
        }
        Ok(SUCCESS)
    }
}

fn ids(jobs: &[JobSummary]) -> Vec<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

pub fn in_range(folder: &mut Folder, mut range: Range<u64>) -> Result<Vec<JobSummary>> {
    let mut jobs = Vec::new();
    while !range.is_empty() {
        let page = answer!(folder.read(Query::Jobs(range.clone()))?, Response::Jobs(page) => page);
        range.start = page.last().map_or(range.end, |last| last.id.0 + 1);
        jobs.extend(page);
    }
    Ok(jobs)
}

/// In the order of their ids. A range may have gaps, but each id or range must name some job.
pub fn select(folder: &mut Folder, selections: &[Selection]) -> Result<Vec<JobSummary>> {
    let mut jobs = BTreeMap::new();
    for selection in selections {
        let parts = match selection {
            Selection::Ids(ranges) => {
                ranges.iter().map(|range| Selection::Ids(vec![range.clone()])).collect()
            }
            other => vec![other.clone()],
        };
        for part in parts {
            let found = match &part {
                Selection::Ids(ranges) => in_range(folder, ranges[0].clone())?,
                Selection::All => in_range(folder, 0..u64::MAX)?,
                Selection::Last => answer!(folder.read(Query::LastJob)?, Response::Jobs(last) => last),
            };
            if found.is_empty() && part != Selection::All {
                refuse!("there is no job {part}");
            }
            jobs.extend(found.into_iter().map(|job| (job.id, job)));
        }
    }
    Ok(jobs.into_values().collect())
}

pub fn counts_object(counts: &Counts) -> Value {
    State::ALL.into_iter().map(|state| (state.name(), counts[state])).collect()
}

pub fn job_object(job: &JobSummary) -> Value {
    json!({
        "job": job.id.0,
        "name": job.name,
        "state": job.counts.state().name(),
        "counts": counts_object(&job.counts),
        "submitted_at": job.submitted_ms as f64 / 1e3,
        "finished_at": job.finished_ms.map(|ms| ms as f64 / 1e3),
    })
}

fn list(folder: &mut Folder, selections: &[Selection], states: &[State], json: bool) -> Result<()> {
    let mut jobs = select(folder, if selections.is_empty() { &[Selection::All] } else { selections })?;
    jobs.retain(|job| states.is_empty() || states.contains(&job.counts.state()));
    let row = |job: &JobSummary| {
        vec![
            job.id.to_string(),
            show::safe(&job.name),
            show::state(job.counts.state()),
            show::time(job.submitted_ms),
            show::counts(&job.counts),
        ]
    };
    let mut listing = Listing::new(json, &["JOB", "NAME", "STATE", "SUBMITTED", "TASKS"]);
    listing.page(&jobs, row, job_object)?;
    listing.finish("no jobs")
}

pub fn wait(folder: &mut Folder, ids: &[JobId]) -> Result<Vec<JobSummary>> {
    let mut jobs = ids.iter().map(|id| folder.job(*id)).collect::<Result<Vec<_>>>()?;
    let total = |jobs: &[JobSummary]| jobs.iter().map(|job| job.counts).sum::<Counts>();
    let progress = Progress::new(&total(&jobs));
    let interval = Duration::from_millis(if progress.is_hidden() { 20_000 } else { 250 });
    for position in 0..jobs.len() {
        while jobs[position].counts.unfinished() > 0 {
            progress.update(&total(&jobs));
            jobs[position] = folder.wait(jobs[position].id, interval)?;
        }
    }
    drop(progress);
    findings(folder, ids)?.iter().for_each(show::findings::say);
    for JobSummary { id, counts, .. } in jobs.iter().filter(|job| !job.counts.all_succeeded()) {
        let failed = task::first_in_state(
            folder,
            *id,
            State::Failed,
            FAILURES_NAMED.min(counts[State::Failed] as usize),
        )?;
        show::say(&format!("job {id}: {}", show::counts(counts)));
        report_failures(*id, &failed, counts, &format!("berth task list {id} --state failed"));
    }
    Ok(jobs)
}

/// Those that may bear on results.
pub fn findings(folder: &mut Folder, ids: &[JobId]) -> Result<Vec<Tally>> {
    let mut all = Vec::new();
    for ids in ids.chunks(Tally::MOST_JOBS) {
        all.extend(
            answer!(folder.read(Query::Findings(ids.to_vec()))?, Response::Findings(tallies) => tallies),
        );
    }
    all.retain(|tally| !tally.example.finding.kind().is_sampled());
    Ok(all)
}

pub fn exit_code(jobs: &[JobSummary]) -> u8 {
    if jobs.iter().all(|job| job.counts.all_succeeded()) { SUCCESS } else { TASK_FAILED }
}

/// Names failed tasks with the ends of their errors. `listing` is the command that shows them all.
pub fn report_failures(job: JobId, tasks: &[TaskDetails], counts: &Counts, listing: &str) {
    for task in tasks {
        show::say(&format!(
            "{} task {} {}",
            style("failed:").for_stderr().red().bold(),
            task::label(task),
            task::fate(task)
        ));
        show::tail(&task.stderr_tail, TAIL_LINES).iter().for_each(|line| show::say(line));
        task::whereabouts(job, task).iter().for_each(|files| show::say(&format!("    ({files})")));
    }
    tasks.iter().find_map(task::hint).into_iter().for_each(show::note);
    if let Some(more) = counts[State::Failed].checked_sub(tasks.len() as u64).filter(|more| *more > 0) {
        show::say(&format!("and {} more; see `{listing}`", show::number(more)));
    }
}

/// Acts on those of the selected jobs that it `applies` to. `all` means just those; of a job that
/// is named and passed over, the user is told.
fn change(
    global: &Global,
    selections: &[Selection],
    done: &str,
    applies: fn(&JobSummary) -> bool,
    act: fn(&mut Folder, &[JobSummary]) -> Result<()>,
) -> Result<()> {
    let folder = &mut Folder::connect(global)?;
    let (jobs, passed): (Vec<_>, Vec<_>) = select(folder, selections)?.into_iter().partition(applies);
    for JobSummary { id, counts, .. } in passed.iter().filter(|_| !selections.contains(&Selection::All)) {
        if counts.unfinished() > 0 {
            refuse!("job {id} has not finished; wait for it or cancel it first");
        }
        show::note(&format!("job {id} has finished already: {}", show::counts(counts)));
    }
    act(folder, &jobs)?;
    match &jobs[..] {
        _ if global.json => show::print(json!({"jobs": Value::from_iter(jobs.iter().map(|job| job.id.0))}))?,
        [] => {}
        [job] => show::say(&format!("{done} job {}", job.id)),
        _ => show::say(&format!("{done} {}", show::count(jobs.len() as u64, "job"))),
    }
    Ok(())
}

/// Gives tasks a moment to die, so that the next command sees the job as cancelled. One that takes
/// its whole grace, or is on a silent worker, is not waited for.
fn cancel(folder: &mut Folder, jobs: &[JobSummary]) -> Result<()> {
    folder.call(&Request::Cancel(ids(jobs)))?;
    let deadline = std::time::Instant::now() + Duration::from_secs(2);
    jobs.iter().try_for_each(|job| {
        folder.wait(job.id, deadline.saturating_duration_since(std::time::Instant::now())).map(drop)
    })
}

fn retry(folder: &mut Folder, jobs: &[JobSummary]) -> Result<()> {
    for job in jobs {
        // It may have been opened together with an earlier one.
        if folder.job(job.id)?.finished_ms == job.finished_ms {
            folder.call(&Request::Retry(job.id))?;
        }
    }
    Ok(())
}
