//! `berth job`

mod add;
mod info;

use std::time::Duration;

use berth_client::{Change, Folder, TaskFilter, json};
use berth_core::job::{Amendment, Intake};
use berth_core::{Counts, JobId, State};
use berth_wire::api::JobSummary;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use self::info::info;
pub use self::info::wholes;
use crate::error::{Result, SUCCESS, TASK_FAILED, refuse};
use crate::global::Global;
use crate::options::{FilterOptions, Selection, TermOptions, state_parser};
use crate::show::causes::Rerun;
use crate::show::prediction::TimeLeft;
use crate::show::{self, Listing, Progress};

#[derive(Args)]
pub struct Jobs {
    /// Ids, ranges, names, `last` or `all`
    #[arg(required = true)]
    jobs: Vec<Selection>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List jobs
    List {
        /// Ids, ranges, names, `last` or `all` [default: all]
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
    Retry {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        filter: FilterOptions,
        #[command(flatten)]
        terms: Box<TermOptions>,
    },
    /// Let running tasks go on, and start no others until `job release`
    Hold(Jobs),
    /// Let the tasks of held jobs start
    Release(Jobs),
    /// Change the priority, limits or requests of the attempts that have not started
    #[command(
        after_help = "An option that is left out stays as it is. The defaults above are those of a new job."
    )]
    Set {
        #[command(flatten)]
        jobs: Jobs,
        #[command(flatten)]
        terms: Box<TermOptions>,
    },
    /// Give an open job more tasks, and print their numbers
    Add(Box<add::Add>),
    /// Say that open jobs get no more tasks
    Close(Jobs),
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
            Self::Cancel(jobs) => jobs.change(global, "cancelled", unfinished, cancel)?,
            Self::Retry { jobs, filter, terms } => {
                let (filter, amendment) = (TaskFilter::from(filter), &terms.amendment()?);
                jobs.change(global, "retrying", has_setbacks, |folder, jobs| {
                    retry(folder, jobs, filter, amendment)
                })?
            }
            Self::Hold(jobs) => jobs.change(global, "holding", unfinished, each(Change::Hold(None)))?,
            Self::Release(jobs) => jobs.change(global, "released", held, each(Change::Release(None)))?,
            Self::Set { jobs, terms } => match terms.amendment()? {
                nothing if nothing.is_empty() => {
                    refuse!("give what is to change, such as --priority 5 or --mem 8G")
                }
                amendment => jobs.change(
                    global,
                    "changed",
                    |job| unfinished(job).map_err(Passed::refused),
                    each(Change::Set(Box::new(amendment))),
                )?,
            },
            Self::Add(add) => add.execute(global)?,
            Self::Close(jobs) => jobs.change(global, "closed", open, each(Change::Close(true)))?,
            Self::Forget(jobs) => jobs.change(global, "forgot", finished, |folder, jobs| {
                Ok(folder.forget(ids(jobs)).map(|()| ids(jobs))?)
            })?,
        }
        Ok(SUCCESS)
    }
}

fn ids(jobs: &[JobSummary]) -> Vec<JobId> {
    jobs.iter().map(|job| job.id).collect()
}

fn list(folder: &mut Folder, selections: &[Selection], states: &[State], json: bool) -> Result<()> {
    let mut jobs = folder.jobs(if selections.is_empty() { &[Selection::All] } else { selections })?;
    jobs.retain(|job| states.is_empty() || states.contains(&job.state()));
    let row = |job: &JobSummary| {
        vec![
            job.id.to_string(),
            show::safe(&job.name),
            show::job_state(job),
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
        let (id, is_finished) = (jobs[position].id, jobs[position].is_finished());
        if !is_finished && progress.is_hidden() {
            jobs[position] = folder.wait(id, Duration::MAX)?;
        }
        while !jobs[position].is_finished() {
            // No event tells of a new estimate.
            let unfinished = jobs.iter_mut().filter(|job| !job.is_finished());
            for job in unfinished.take(JobSummary::MOST_ESTIMATED) {
                folder.find_job(job.id)?.into_iter().for_each(|now| *job = now);
            }
            progress.expect(TimeLeft::of(&jobs).and_then(TimeLeft::whole));
            let others = [total(&jobs[..position]), total(&jobs[position + 1..])];
            let update = |counts| progress.update(&others.into_iter().chain([counts]).sum());
            jobs[position] = folder.follow_for(id, Progress::ESTIMATE_LIFE, update)?;
        }
    }
    drop(progress);
    if total(&jobs).total() >= berth_core::health::LONG_STREAK {
        show::workers::warn_of_sick(&folder.workers(&[Selection::All])?);
    }
    folder.serious_findings(ids)?.iter().for_each(show::findings::say);
    for job @ JobSummary { id, counts, intake, .. } in jobs.iter().filter(|job| !job.has_succeeded()) {
        let causes = if counts[State::Failed] > 0 { folder.causes(*id)? } else { Vec::new() };
        let rest = if *intake == Intake::CutShort { ", and it had not got all its tasks" } else { "" };
        show::say(&format!("job {id}: {}{rest}", show::counts(counts)));
        show::causes::say(
            job,
            &causes,
            &Rerun::of(folder, *id),
            &format!("berth task list {id} --state failed"),
        );
    }
    Ok(jobs)
}

pub fn exit_code(jobs: &[JobSummary]) -> u8 {
    if jobs.iter().all(JobSummary::has_succeeded) { SUCCESS } else { TASK_FAILED }
}

/// Why a command does not apply to a job. It completes "job 3 …".
enum Passed {
    /// The job is as the user wants it.
    Noted(String),
    Refused(String),
}

impl Passed {
    fn refused(self) -> Self {
        let (Self::Noted(why) | Self::Refused(why)) = self;
        Self::Refused(why)
    }
}

type Applies = std::result::Result<(), Passed>;

fn unfinished(job: &JobSummary) -> Applies {
    if job.is_finished() {
        Err(Passed::Noted(format!("has finished already: {}", show::counts(&job.counts))))
    } else {
        Ok(())
    }
}

fn finished(job: &JobSummary) -> Applies {
    if job.is_finished() {
        Ok(())
    } else {
        Err(Passed::Refused("has not finished; wait for it or cancel it first".into()))
    }
}

fn has_setbacks(job: &JobSummary) -> Applies {
    match State::ALL.into_iter().any(|state| state.is_setback() && job.counts[state] > 0) {
        true => Ok(()),
        false => unfinished(job)
            .and(Err(Passed::Refused("has not finished, and none of its tasks has failed".into()))),
    }
}

fn held(job: &JobSummary) -> Applies {
    let why = "is not held; `berth task release` is for tasks that are";
    unfinished(job).and(if job.is_held { Ok(()) } else { Err(Passed::Noted(why.into())) })
}

/// For commands after which tasks would otherwise be expected to start.
pub fn note_hold(job: &JobSummary) {
    if job.is_held {
        show::note(&format!("job {0} is held as a whole, until `berth job release {0}`", job.id));
    }
}

fn open(job: &JobSummary) -> Applies {
    if job.intake == Intake::Open { Ok(()) } else { Err(Passed::Noted("is not open".into())) }
}

impl Jobs {
    /// Acts on those of the selected jobs that it `applies` to, which gives those that have changed. `all` means just
    /// those; of a job that is named and passed over, the user is told.
    fn change(
        self,
        global: &Global,
        done: &str,
        applies: fn(&JobSummary) -> Applies,
        act: impl FnOnce(&mut Folder, &[JobSummary]) -> Result<Vec<JobId>>,
    ) -> Result<()> {
        let (folder, mut jobs) = (&mut global.connect()?, Vec::new());
        for job in folder.jobs(&self.jobs)? {
            match applies(&job) {
                Ok(()) => jobs.push(job),
                Err(_) if self.jobs.contains(&Selection::All) => {}
                Err(Passed::Noted(why)) => show::note(&format!("job {} {why}", job.id)),
                Err(Passed::Refused(why)) => refuse!("job {} {why}", job.id),
            }
        }
        match &act(folder, &jobs)?[..] {
            changed if global.json => {
                show::print(json!({"jobs": Value::from_iter(changed.iter().map(|id| id.0))}))?
            }
            [] => {}
            [id] => show::say(&format!("{done} job {id}")),
            changed => show::say(&format!("{done} {}", show::count(changed.len() as u64, "job"))),
        }
        Ok(())
    }
}

fn each(change: Change) -> impl FnOnce(&mut Folder, &[JobSummary]) -> Result<Vec<JobId>> {
    move |folder, jobs| {
        jobs.iter().map(|job| Ok(folder.change(job.id, change.clone()).map(|_| job.id)?)).collect()
    }
}

/// Gives tasks a moment to die, so that the next command sees the job as cancelled. One that takes
/// its whole grace, or is on a silent worker, is not waited for.
fn cancel(folder: &mut Folder, jobs: &[JobSummary]) -> Result<Vec<JobId>> {
    folder.cancel(ids(jobs))?;
    let deadline = std::time::Instant::now() + Duration::from_secs(2);
    for job in jobs {
        folder.wait(job.id, deadline.saturating_duration_since(std::time::Instant::now()))?;
    }
    Ok(ids(jobs))
}

fn retry(
    folder: &mut Folder,
    jobs: &[JobSummary],
    mut filter: TaskFilter,
    amendment: &Amendment,
) -> Result<Vec<JobId>> {
    folder.check_filter(&ids(jobs), &filter)?;
    if filter.states.is_empty() && !filter.is_empty() {
        filter.states.extend(State::ALL.into_iter().filter(|state| state.is_setback()));
    }
    let mut retried = Vec::new();
    for job @ JobSummary { id, .. } in jobs {
        // It may have been opened together with an earlier one.
        let now = folder.job(*id)?;
        let is_opened = now.finished_ms != job.finished_ms && job.is_finished();
        if is_opened && (job.counts[State::Skipped] == job.counts.total() || now.is_finished()) {
            retried.push(*id);
            continue;
        }
        let tasks = (!filter.is_empty())
            .then(|| folder.filter_tasks(*id, (0..u64::MAX).into(), &filter))
            .transpose()?;
        match folder.retry(*id, tasks, amendment)? {
            Some(0) if !is_opened && filter.is_empty() => {
                refuse!("the tasks of job {id} follow others that have not succeeded; retry those")
            }
            Some(0) if !is_opened => show::warning(&format!(
                "no task of job {id} that is like that can be retried, so nothing has changed"
            )),
            _ => {
                note_hold(job);
                retried.push(*id)
            }
        }
    }
    Ok(retried)
}
