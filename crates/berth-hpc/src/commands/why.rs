//! `berth why`

use berth_client::{Cause, Folder, TaskFilter, location};
use berth_core::job::{Intake, Plan, Step};
use berth_core::learn::Prediction;
use berth_core::server::Obstacle;
use berth_core::{Counts, JobId, State};
use berth_wire::api::{JobSummary, TaskDetails};
use clap::Args;
use serde_json::json;

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::options::{Selection, TaskRef};
use crate::show;
use crate::show::causes::Rerun;
use crate::show::prediction::{self, TimeLeft};
use crate::show::task;

#[derive(Args)]
pub struct Why {
    #[arg(value_name = "JOB[.TASK]", default_value = "last")]
    what: TaskRef,
}

impl Why {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut global.open()?;
        let Explanation { job, state, text, causes, prediction } = explain(folder, &self.what)?;
        let rerun = &Rerun::of(folder, job);
        let causes = Vec::from_iter(causes.iter().map(|cause| show::causes::object(cause, rerun)));
        show::print(if global.json {
            let prediction = prediction.as_ref().map(prediction::object);
            json!({"job": job.0, "state": state.name(), "why": text, "causes": causes, "prediction": prediction}).to_string()
        } else {
            text
        })?;
        Ok(SUCCESS)
    }
}

pub struct Explanation {
    job: JobId,
    state: State,
    pub text: String,
    /// Only of a whole job.
    causes: Vec<Cause>,
    /// Of the task, or of the job's next.
    prediction: Option<Prediction>,
}

pub fn explain(folder: &mut Folder, what: &TaskRef) -> Result<Explanation> {
    let (job, tasks) = folder.split(what)?;
    let (indexes, is_of_job) = (folder.select(&job, tasks.as_deref())?, tasks.is_none());
    let (state, why, prediction) = match indexes.first() {
        Some(first) if !is_of_job || (job.counts.total() == 1 && job.intake == Intake::Closed) => {
            // Of several, the first that has not succeeded speaks for all.
            let others = Vec::from_iter(State::ALL.into_iter().filter(|state| *state != State::Succeeded));
            let index = folder
                .first_indexes(
                    job.id,
                    &indexes,
                    &TaskFilter::in_states(&others),
                    usize::from(indexes.len() > 1),
                )?
                .pop();
            let task = folder.task(job.id, index.unwrap_or(first))?;
            let (state, index) = (task.summary.state, task.summary.index);
            let why = format!("Task {}.{} {}.", job.id, task::label(&task), of_task(folder, &job, &task)?);
            let prediction = if state.is_final() { None } else { folder.prediction(job.id, Some(index))? };
            (state, why + &expected(prediction.as_ref(), state), prediction)
        }
        _ => {
            let next = if job.counts[State::Waiting] > 0 { folder.prediction(job.id, None)? } else { None };
            (job.state(), of_job(folder, &job, next.as_ref())?, next)
        }
    };
    let tallies = folder.serious_findings(&[job.id]).map(|all| if is_of_job { all } else { Vec::new() })?;
    let found = tallies.iter().map(|tally| {
        format!(" {} {}", show::findings::of_tally(tally), show::findings::advice(&tally.example.finding))
    });
    let mut text = why + &String::from_iter(found);
    let causes = if is_of_job && job.counts[State::Failed] > 0 { folder.causes(job.id)? } else { Vec::new() };
    if !causes.is_empty() && job.counts.total() > 1 {
        let (rerun, listing) = (
            Rerun::of(folder, job.id),
            format!("berth task list {} --state failed{}", job.id, location::flag(&folder.path)),
        );
        text +=
            &format!("\n\n{}", show::causes::lines(&job, &causes, &rerun, "Failed:", &listing).join("\n"));
        if let Rerun::ByResuming(command) = rerun {
            text += &format!("\nTo run what has not succeeded: {command}");
        }
    }
    Ok(Explanation { job: job.id, state, text, causes, prediction })
}

fn expected(prediction: Option<&Prediction>, state: State) -> String {
    prediction.map(|known| prediction::sentences(known, state)).unwrap_or_default()
}

fn of_job(folder: &mut Folder, job: &JobSummary, next: Option<&Prediction>) -> Result<String> {
    let JobSummary { id, counts, .. } = job;
    let mut text = format!("Job {id}: {}.", show::counts(counts));
    if let Some(TimeLeft::About(left)) = TimeLeft::of([job]) {
        text += &format!(" It has about {} to go.", show::duration(left));
    }
    match job.intake {
        Intake::Open => text += &format!(" It takes more tasks until `berth job close {id}`."),
        Intake::CutShort => text += " It was ended before it had got all its tasks.",
        Intake::Closed => {}
    }
    if counts[State::Waiting] > 0 {
        text += &format!(" The next task {}.{}", waiting(folder, *id, None)?, expected(next, State::Waiting));
    }
    let worst =
        [State::Failed, State::Cancelled, State::Skipped].into_iter().find(|state| counts[*state] > 0);
    if let Some(task) =
        worst.map(|state| folder.first_tasks(*id, state, 1)).transpose()?.into_iter().flatten().next()
    {
        text += &format!(" Task {} {}.", task::label(&task), of_task(folder, job, &task)?);
    }
    Ok(text)
}

/// Completes "The task …".
fn of_task(folder: &mut Folder, job: &JobSummary, task: &TaskDetails) -> Result<String> {
    let last = task.summary.last.as_ref();
    let own =
        task.findings.iter().filter(|found| !found.finding.kind().is_sampled() && job.counts.total() > 1);
    let remarks = task::whereabouts(job.id, task)
        .filter(|_| last.is_some())
        .into_iter()
        .chain(task::hint(task).map(String::from));
    let remarks = String::from_iter(
        remarks
            .chain(own.map(|found| format!("it {}", show::findings::seen(&found.finding))))
            .map(|remark| format!("; {remark}")),
    );
    Ok(match task.summary.state {
        State::Succeeded => "succeeded".into(),
        State::Running => {
            format!("is running on {}", last.map(|last| show::safe(&last.host)).unwrap_or_default())
        }
        State::Failed => {
            let last_words = show::tail(task.last_words(), 1)
                .pop()
                .map(|line| format!("; its last words were \"{}\"", line.trim()));
            format!("failed: it {}{}", task::fate(task), last_words.unwrap_or_default())
        }
        State::Waiting => {
            let before = Some(task::fate(task))
                .filter(|fate| !fate.is_empty())
                .map(|fate| format!("{fate}, and now "));
            before.unwrap_or_default() + &waiting(folder, job.id, Some(task.summary.index))?
        }
        State::Cancelled => {
            match task.job.limits.max_fails.filter(|most| job.counts[State::Failed] > *most) {
                Some(most) => {
                    format!("was cancelled because more tasks failed than --max-fails {most} allows")
                }
                None => "was cancelled".into(),
            }
        }
        State::Skipped => format!("was skipped because {}", culprit(folder, job.id, task)?),
    } + &remarks)
}

fn name(steps: &[(Step, Counts)], position: u32) -> String {
    show::safe(steps.get(position as usize).and_then(|(step, _)| step.name.as_deref()).unwrap_or_default())
}

/// Follows skipped steps back to the one that started it.
fn culprit(folder: &mut Folder, id: JobId, task: &TaskDetails) -> Result<String> {
    let ended =
        |state: State| if state == State::Failed { "failed".into() } else { format!("was {}", state.name()) };
    for follow in &task.step.plan.follows {
        let (job, index) =
            (follow.job.unwrap_or(id), follow.leaders(task.summary.index..task.summary.index + 1).start);
        if let Some(leader) = folder.task(job, index).ok().filter(|leader| leader.summary.state.is_setback())
        {
            return Ok(format!(
                "task {job}.{}, which it follows, {}",
                task::label(&leader),
                ended(leader.summary.state)
            ));
        }
    }
    let steps = super::job::wholes(folder.steps(id)?.1);
    let (mut plan, mut found) = (&task.step.plan, None);
    let unsuccessful = |need: &u32, plan: &Plan| {
        steps.get(need).filter(|(_, counts)| counts.state().is_setback() && !plan.tolerates.contains(need))
    };
    while let Some((step, counts)) = plan.needs.iter().find_map(|need| unsuccessful(need, plan)) {
        (plan, found) = (&step.plan, Some((step, counts.state())));
    }
    if let Some((step, state)) =
        found.filter(|(step, state)| *state != State::Skipped || !step.plan.follows.is_empty())
    {
        return Ok(format!(
            "`{}`, which it depends on, {}",
            show::safe(step.name.as_deref().unwrap_or_default()),
            ended(state)
        ));
    }
    let earlier = task
        .job
        .after
        .iter()
        .filter_map(|earlier| folder.job(*earlier).ok())
        .find(|job| job.state().is_setback() && !task.job.tolerates.contains(&job.id));
    Ok(earlier.map_or("a job that it came after did not succeed".into(), |job| {
        format!("job {}, which it comes after, {}", job.id, ended(job.state()))
    }))
}

fn waiting(folder: &mut Folder, id: JobId, index: Option<u64>) -> Result<String> {
    if folder.is_of_ended_run() {
        let dir = location::flag(&folder.path);
        return Ok(format!(
            "waits because its run has ended, whose last lines say why; `berth run{dir}` goes on"
        ));
    } else if !folder.is_live() {
        return Ok("waits because neither a server nor `berth run` is running in this folder".into());
    }
    let obstacle = folder.obstacle(id, index)?;
    let of_queues = super::alloc::explain_wait(folder, id, index, obstacle.as_ref())?;
    Ok(match obstacle {
        Some(Obstacle::Job(earlier)) => format!("waits for job {earlier}"),
        Some(Obstacle::Step(position)) => {
            format!("waits for task `{}`", name(&folder.steps(id)?.1, position))
        }
        Some(Obstacle::NoWorker) if folder.workers(&[Selection::All])?.iter().any(|worker| worker.state() == "sick") => {
            "waits for a worker that is not sick; `berth worker list` says why those are, and `berth worker resume` lifts it".into()
        }
        Some(Obstacle::NoWorker) if !of_queues.is_empty() => "waits for a worker".into(),
        Some(Obstacle::NoWorker) => "waits for a worker; start one with `berth worker start`, or have Berth ask for nodes with `berth alloc add`".into(),
        Some(Obstacle::TooLarge(what)) => {
            format!("waits for a worker that can hold it: it asks for {}", show::safe(what))
        }
        Some(Obstacle::MaxRunning(limit)) => format!("waits because of --max-running {limit}"),
        Some(Obstacle::Busy(resource)) => format!("waits for {resource} that other tasks are using"),
        Some(Obstacle::SilentWorker(worker, left_s)) => format!(
            "is held by worker {worker}, which has fallen silent; it goes elsewhere in {}, or at once after `berth worker stop --lost {worker}`",
            show::duration(std::time::Duration::from_secs(left_s))
        ),
        Some(Obstacle::NoTime(needed, is_cpu)) => format!(
            "waits for a worker with more {}time left{}",
            if is_cpu { "CPU " } else { "" },
            if needed.is_zero() {
                String::new()
            } else {
                format!(": it needs about {}", show::duration(needed))
            }
        ),
        Some(Obstacle::Reserved(nodes, wait_s)) => format!(
            "has reserved room on {} and waits for the tasks there to end, perhaps for {}",
            show::count(nodes.into(), "node"),
            show::duration(std::time::Duration::from_secs(wait_s.max(1)))
        ),
        Some(Obstacle::KeptFor(job)) => format!(
            "waits because the free room is reserved for an MPI task of job {job}; with a short enough --time-request it could use that"
        ),
        Some(Obstacle::Held(true)) => format!("is held with its job, until `berth job release {id}`"),
        Some(Obstacle::Held(false)) => "is held, until `berth task release` lets it go".into(),
        Some(Obstacle::Leader(job, index)) => format!("waits for task {job}.{}, which it follows", task::label(&folder.task(job, index)?)),
        Some(Obstacle::Suspect(worker)) => format!(
            "waits while Berth finds out whether worker {worker} is sick, which has failed many of the job's tasks in a row"
        ),
        Some(Obstacle::Queued) => "waits behind tasks that are older or of higher priority".into(),
        None => "is about to start".into(),
    } + &of_queues)
}
