//! `hq job`, and the forms in which programs read jobs.

use berth_core::State;
use berth_wire::api::JobSummary;
use clap::Subcommand;
use serde_json::{Value, json};

use super::context::{Context, Mode, Words};
use super::status::Status;
use super::submit::Submit;
use super::{ids, tasks};
use crate::error::{Error, Result, SUCCESS};
use crate::options::Selection;
use crate::show;

#[derive(Subcommand)]
pub enum Command {
    Submit(Box<Submit>),
    /// List the jobs that wait or run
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
        "task_stats": Value::from_iter(Status::IN_USE.iter().map(count)),
    })
}

fn details(job: &JobSummary) -> Value {
    let time =
        |unix_ms: u64| jiff::Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default().to_string();
    json!({"info": object(job), "started_at": time(job.submitted_ms), "finished_at": job.finished_ms.map(time)})
}

/// It needs a server, also where Berth's own would read the store: scripts poll it to wait for one.
fn list(context: &Context, wanted: &[Status]) -> Result<u8> {
    let folder = &mut context.global.connect()?;
    if context.mode == Mode::Cli && wanted.iter().any(|status| Status::IN_USE.contains(status)) {
        let states = wanted.iter().flat_map(|status| status.states()).map(State::name);
        return context.act(Words::of("job list").with("state", states));
    }
    let status = |job: &JobSummary| Status::of(job.state());
    let mut jobs = folder.jobs(&[Selection::All])?;
    jobs.retain(|job| wanted.contains(&status(job)));
    let line = |job: &JobSummary| format!("{} {}", job.id, status(job).name().to_uppercase());
    match context.mode {
        Mode::Json => show::print(Value::from_iter(jobs.iter().map(object)))?,
        _ if jobs.is_empty() => {}
        _ => show::print(jobs.iter().map(line).collect::<Vec<_>>().join("\n"))?,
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
            Self::List { all: true, .. } => list(context, &Status::IN_USE),
            Self::List { filter, .. } if filter.is_empty() => {
                list(context, &[Status::Waiting, Status::Running])
            }
            Self::List { filter, .. } => list(context, &filter),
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
