//! `berth why`

use berth_core::job::Step;
use berth_core::server::Obstacle;
use berth_core::{Counts, JobId, State};
use berth_wire::api::{JobSummary, TaskDetails};
use clap::Args;
use serde_json::json;

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::options::TaskRef;
use crate::show;
use crate::show::task;
use berth_client::Folder;

#[derive(Args)]
pub struct Why {
    #[arg(value_name = "JOB[.TASK]", default_value = "last")]
    what: TaskRef,
}

impl Why {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut global.open()?;
        let (job, state, why) = explain(folder, &self.what)?;
        show::print(if global.json {
            json!({"job": job.0, "state": state.name(), "why": why}).to_string()
        } else {
            why
        })?;
        Ok(SUCCESS)
    }
}

pub fn explain(folder: &mut Folder, what: &TaskRef) -> Result<(JobId, State, String)> {
    let (job, indexes) = folder.resolve(what)?;
    let (state, why) = match what.task {
        None if job.counts.total() > 1 => (job.counts.state(), of_job(folder, &job)?),
        _ => {
            // Of a whole array in a workflow, the first task that has not succeeded speaks for it.
            let mut index = indexes.start;
            let others =
                State::ALL.into_iter().filter(|state| *state != State::Succeeded).collect::<Vec<_>>();
            if indexes.end - indexes.start > 1 {
                folder.each_task_page(job.id, indexes.start, &others, |tasks| {
                    index = tasks
                        .first()
                        .map(|task| task.index)
                        .filter(|index| indexes.contains(index))
                        .unwrap_or(index);
                    !tasks.is_empty()
                })?;
            }
            let task = folder.task(job.id, index)?;
            (
                task.summary.state,
                format!("Task {}.{} {}.", job.id, task::label(&task), of_task(folder, &job, &task)?),
            )
        }
    };
    let tallies =
        folder.serious_findings(&[job.id]).map(|all| if what.task.is_none() { all } else { Vec::new() })?;
    let found = tallies.iter().map(|tally| {
        format!(" {} {}", show::findings::of_tally(tally), show::findings::advice(&tally.example.finding))
    });
    Ok((job.id, state, why + &String::from_iter(found)))
}

fn of_job(folder: &mut Folder, job: &JobSummary) -> Result<String> {
    let JobSummary { id, counts, .. } = job;
    let mut text = format!("Job {id}: {}.", show::counts(counts));
    if counts[State::Waiting] > 0 {
        text += &format!(" The next task {}.", waiting(folder, *id, None)?);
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
            let last_words = show::tail(&task.stderr_tail, 1)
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
    let steps = folder.steps(id)?.1;
    let (mut needs, mut found) = (&task.step.plan.needs, None);
    let unsuccessful = |need: &&u32| {
        steps
            .get(**need as usize)
            .is_some_and(|(_, counts)| counts.unfinished() == 0 && !counts.all_succeeded())
    };
    while let Some(&need) = needs.iter().find(unsuccessful) {
        (needs, found) = (&steps[need as usize].0.plan.needs, Some((need, steps[need as usize].1.state())));
    }
    let ended =
        |state: State| if state == State::Failed { "failed".into() } else { format!("was {}", state.name()) };
    if let Some((position, state)) = found.filter(|(_, state)| *state != State::Skipped) {
        return Ok(format!("`{}`, which it depends on, {}", name(&steps, position), ended(state)));
    }
    let earlier = task
        .job
        .after
        .iter()
        .filter_map(|earlier| folder.job(*earlier).ok())
        .find(|job| job.counts.unfinished() == 0 && !job.counts.all_succeeded());
    Ok(earlier.map_or("a job that it came after did not succeed".into(), |job| {
        format!("job {}, which it comes after, {}", job.id, ended(job.counts.state()))
    }))
}

fn waiting(folder: &mut Folder, id: JobId, index: Option<u64>) -> Result<String> {
    if !folder.is_live() {
        return Ok("waits because neither a server nor `berth run` is running in this folder".into());
    }
    let obstacle = folder.obstacle(id, index)?;
    let of_queues = super::alloc::explain_wait(folder, id, index, obstacle.as_ref())?;
    Ok(match obstacle {
        Some(Obstacle::Job(earlier)) => format!("waits for job {earlier}"),
        Some(Obstacle::Step(position)) => {
            format!("waits for task `{}`", name(&folder.steps(id)?.1, position))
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
        Some(Obstacle::Queued) => "waits behind tasks that are older or of higher priority".into(),
        None => "is about to start".into(),
    } + &of_queues)
}
