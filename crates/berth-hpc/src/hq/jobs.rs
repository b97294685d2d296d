//! `hq job`, and the forms in which programs read jobs.

use berth_core::IndexSet;
use berth_core::job::Intake;
use berth_wire::api::JobSummary;
use clap::Subcommand;
use serde_json::{Value, json};

use super::context::{Context, Mode, Words};
use super::open::Open;
use super::status::Status;
use super::submit::Submit;
use super::{ids, tasks};
use crate::error::{Error, Result, SUCCESS};
use crate::options::Selection;
use crate::show;

#[derive(Subcommand)]
pub enum Command {
    Submit(Box<Submit>),
    /// Make an empty job, to which `submit --job` adds tasks
    Open(Open),
    /// Say that open jobs get no more tasks
    Close {
        #[arg(value_parser = ids::selection)]
        jobs: Selection,
    },
    /// List the jobs that wait, run or are open
    List {
        /// Also those that have ended
        #[arg(long, conflicts_with = "filter")]
        all: bool,
        #[arg(long, value_delimiter = ',')]
        filter: Vec<Status>,
    },
    Info {
        #[arg(value_parser = ids::selection)]
        jobs: Selection,
    },
    #[command(visible_alias = "progress")]
    Wait {
        #[arg(value_parser = ids::selection)]
        jobs: Selection,
    },
    Cancel {
        #[arg(value_parser = ids::selection)]
        jobs: Selection,
    },
    /// Print the output of a job's tasks
    Cat(tasks::Cat),
    /// Print the ids of jobs' tasks
    TaskIds(tasks::Choice),
    Forget {
        #[arg(value_parser = ids::selection)]
        jobs: Selection,
    },
}

fn object(job: &JobSummary) -> Value {
    let count =
        |status: &Status| (status.name(), status.states().map(|state| job.counts[state]).sum::<u64>());
    json!({
        "id": job.id.0,
        "name": job.name,
        "task_count": job.counts.total(),
        "is_open": job.intake == Intake::Open,
        "task_stats": Value::from_iter(Status::IN_USE.iter().map(count)),
    })
}

fn details(job: &JobSummary) -> Value {
    let time =
        |unix_ms: u64| jiff::Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default().to_string();
    json!({"info": object(job), "started_at": time(job.submitted_ms), "finished_at": job.finished_ms.map(time)})
}

/// It needs a server, also where Berth's own would read the store: scripts poll it to wait for one.
fn list(context: &Context, is_wanted: impl Fn(&JobSummary) -> bool) -> Result<u8> {
    let folder = &mut context.global.connect()?;
    let mut jobs = folder.jobs(&[Selection::All])?;
    jobs.retain(is_wanted);
    let line = |job: &JobSummary| format!("{} {}", job.id, Status::of_job(job).name().to_uppercase());
    match context.mode {
        Mode::Json => show::print(Value::from_iter(jobs.iter().map(object)))?,
        Mode::Cli if jobs.is_empty() => show::say("no jobs"),
        Mode::Cli => {
            let ids = IndexSet::from_iter(jobs.iter().map(|job| job.id.0..job.id.0 + 1));
            return context.act(Words::of("job list").selecting(&[Selection::Ids(ids.ranges().collect())]));
        }
        Mode::Quiet if jobs.is_empty() => {}
        Mode::Quiet => show::print(jobs.iter().map(line).collect::<Vec<_>>().join("\n"))?,
    }
    Ok(SUCCESS)
}

/// Callers do not try again, so an id that names no job must not keep the others alive.
fn cancel(context: &Context, jobs: Selection) -> Result<u8> {
    let act = |jobs: &[Selection]| context.act(Words::of("job cancel").selecting(jobs));
    let outcome = act(std::slice::from_ref(&jobs));
    if let (Err(Error::Usage(_)), Selection::Ids(ranges)) = (&outcome, jobs) {
        let folder = &mut context.global.connect()?;
        let mut known: Vec<_> = ranges.into_iter().map(|ids| Selection::Ids(vec![ids])).collect();
        known.retain(|ids| folder.jobs(std::slice::from_ref(ids)).is_ok());
        if !known.is_empty() {
            act(&known)?;
        }
    }
    outcome
}

impl Command {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        match self {
            Self::Submit(submit) => submit.execute(context),
            Self::Open(open) => open.execute(context),
            Self::Close { jobs } => context.act(Words::of("job close").selecting(&[jobs])),
            Self::List { all: true, .. } => list(context, |_| true),
            Self::List { filter, .. } if filter.is_empty() => list(context, |job| !job.is_finished()),
            Self::List { filter, .. } => list(context, |job| filter.contains(&Status::of_job(job))),
            Self::Info { jobs } if context.mode == Mode::Json => {
                let jobs = context.global.connect()?.jobs(&[jobs])?;
                show::print(Value::from_iter(jobs.iter().map(details))).map(|()| SUCCESS)
            }
            Self::Info { jobs } => context.show(Words::of("job info").selecting(&[jobs])),
            Self::Wait { jobs } => context.act(Words::of("job wait").selecting(&[jobs])),
            Self::Cancel { jobs } => cancel(context, jobs),
            Self::Cat(cat) => cat.execute(context),
            Self::TaskIds(choice) => choice.print_ids(context),
            Self::Forget { jobs } => context.act(Words::of("job forget").selecting(&[jobs])),
        }
    }
}
