//! `berth job`

mod info;

use std::time::Duration;

use berth_client::{Folder, json};
use berth_core::{Counts, JobId, State};
use berth_wire::api::JobSummary;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use self::info::info;
use crate::error::{Result, SUCCESS, TASK_FAILED, refuse};
use crate::global::Global;
use crate::options::{Selection, state_parser};
use crate::show::{self, Listing, Progress};

/// How many failed tasks `job wait` names.
const FAILURES_NAMED: usize = 5;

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
            Self::List { jobs, state } => list(&mut global.open()?, &jobs, &state, global.json)?,
            Self::Info(Jobs { jobs }) => info(&mut global.open()?, &jobs, global.json)?,
            Self::Wait(Jobs { jobs }) => {
                let folder = &mut global.open()?;
                let ids = ids(&folder.jobs(&jobs)?);
                let jobs = wait(folder, &ids)?;
                global
                    .json
                    .then(|| show::json(Vec::from_iter(jobs.iter().map(json::Job::from))))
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
                    |folder, jobs| Ok(folder.forget(ids(jobs))?),
                )?;
            }
        }
        Ok(SUCCESS)
    }
}

fn ids(jobs: &[JobSummary]) -> Vec<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

fn list(folder: &mut Folder, selections: &[Selection], states: &[State], json: bool) -> Result<()> {
    let mut jobs = folder.jobs(if selections.is_empty() { &[Selection::All] } else { selections })?;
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
    listing.page(&jobs, row, json::Job::from)?;
    listing.finish("no jobs")
}

pub fn wait(folder: &mut Folder, ids: &[JobId]) -> Result<Vec<JobSummary>> {
    let mut jobs = ids.iter().map(|id| Ok(folder.job(*id)?)).collect::<Result<Vec<_>>>()?;
    let total = |jobs: &[JobSummary]| jobs.iter().map(|job| job.counts).sum::<Counts>();
    let progress = Progress::new(&total(&jobs));
    for position in 0..jobs.len() {
        let JobSummary { id, counts, .. } = jobs[position];
        if counts.unfinished() > 0 && progress.is_hidden() {
            jobs[position] = folder.wait(id, Duration::MAX)?;
        } else if counts.unfinished() > 0 {
            let others = [total(&jobs[..position]), total(&jobs[position + 1..])];
            jobs[position] =
                folder.follow(id, |counts| progress.update(&others.into_iter().chain([counts]).sum()))?;
        }
    }
    drop(progress);
    folder.serious_findings(ids)?.iter().for_each(show::findings::say);
    for JobSummary { id, counts, .. } in jobs.iter().filter(|job| !job.counts.all_succeeded()) {
        let failed =
            folder.first_tasks(*id, State::Failed, FAILURES_NAMED.min(counts[State::Failed] as usize))?;
        show::say(&format!("job {id}: {}", show::counts(counts)));
        show::task::failures(*id, &failed, counts, &format!("berth task list {id} --state failed"));
    }
    Ok(jobs)
}

pub fn exit_code(jobs: &[JobSummary]) -> u8 {
    if jobs.iter().all(|job| job.counts.all_succeeded()) { SUCCESS } else { TASK_FAILED }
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
    let folder = &mut global.connect()?;
    let (jobs, passed): (Vec<_>, Vec<_>) = folder.jobs(selections)?.into_iter().partition(applies);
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
    folder.cancel(ids(jobs))?;
    let deadline = std::time::Instant::now() + Duration::from_secs(2);
    for job in jobs {
        folder.wait(job.id, deadline.saturating_duration_since(std::time::Instant::now()))?;
    }
    Ok(())
}

fn retry(folder: &mut Folder, jobs: &[JobSummary]) -> Result<()> {
    for job in jobs {
        // It may have been opened together with an earlier one.
        if folder.job(job.id)?.finished_ms == job.finished_ms {
            folder.retry(job.id)?;
        }
    }
    Ok(())
}
