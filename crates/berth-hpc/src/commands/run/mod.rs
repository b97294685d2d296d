//! `berth run`: a whole instance for the life of one job.

pub mod history;
pub mod plan;
mod printer;
mod setup;
mod supervise;

use std::io::IsTerminal;
use std::path::Path;
use std::time::Instant;

use berth_core::{Counts, IndexSet, State};
use berth_server::{Claim, Store};
use berth_wire::api::{JobSummary, TaskDetails};
use clap::Args;

use self::printer::{Mode, Printer};
use self::supervise::{Ending, Engine};
use super::job::{job_object, report_failures};
use crate::cli::Global;
use crate::error::{Error, Result, SUCCESS, TASK_FAILED, refuse, stopped_by};
use crate::job::JobArgs;
use crate::options::MachineOptions;
use crate::show;

#[derive(Args)]
#[command(override_usage = "berth run [OPTIONS] [-- CMD...]\n       berth run --dir DIR  (resumes)")]
pub struct Run {
    /// Print where the first tasks would go, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Print output in the order of tasks, not as they end
    #[arg(long)]
    keep_order: bool,
    /// Use --dir at once, even if a run on another host may still have it
    #[arg(long)]
    take_over: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    machine: MachineOptions,
}

impl Run {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let started = Instant::now();
        let machine = self.machine.machine()?;
        let given = if global.last_run {
            Some(history::newest()?)
        } else {
            global.dir.as_ref().map(std::path::absolute).transpose()?
        };
        let folder = given.clone().map_or_else(history::new_folder, Ok)?;
        let resumes = self.job.is_empty() && !self.dry_run && given.is_some();
        if resumes && !Store::exists(&folder) {
            refuse!("{} holds no run to resume; give a command after --", folder.display());
        }
        let draft = if resumes { None } else { Some(self.job.draft()?) };
        if let Some(draft) = &draft {
            if !draft.after.is_empty() {
                refuse!(
                    "--after names jobs of a server, and a `run` is its own instance; use `submit` or --workflow"
                );
            }
            plan::check_fit(&draft.steps, &machine)?;
            // The plan of another machine may name programs that only it has.
            if !self.dry_run {
                plan::check_programs(&draft.job, &draft.steps, &machine)?;
            }
        }
        let draft = match draft {
            Some(draft) if self.dry_run => {
                return plan::dry_run(draft, &machine, &folder, global.json).map(|()| SUCCESS);
            }
            draft => draft,
        };

        let owner = setup::claim(&folder, if self.take_over { Claim::TakeOver } else { Claim::IfFree })?;
        let engine = Engine::start(machine.clone(), &folder)?;
        let store = Store::open(owner)?;
        let id = setup::install(&store, draft, &machine)?;
        let job = store.summary(id)?;
        let (before, total) = (job.counts[State::Succeeded], job.counts.total());
        if before == total {
            show::say(&format!("nothing to do: {} succeeded already", show::count(total, "task")));
            return global.json.then(|| print_json(&job, &folder)).transpose().map(|_| SUCCESS);
        } else if before > 0 {
            show::say(&format!(
                "resuming: {} of {} succeeded already",
                show::number(before),
                show::count(total, "task")
            ));
        }

        let mode = match total {
            1 => Mode::Live,
            _ if self.keep_order => Mode::InOrder(unfinished(&store)?),
            _ => Mode::AsTasksEnd,
        };
        let printer = Printer::new(mode, folder.clone(), global.json)?;
        let Ending { instance, signal, error, failures } =
            engine.run(store, job.counts, given.is_some(), printer)?;
        let (job, failures) = instance.finish(|store| {
            Ok((
                store.summary(id)?,
                failures
                    .iter()
                    .map(|index| store.task(id, *index))
                    .collect::<std::result::Result<Vec<_>, _>>()?,
            ))
        })?;

        let is_closed_pipe = matches!(error, Some(Error::ClosedPipe));
        if job.counts.all_succeeded() || (is_closed_pipe && given.is_none()) {
            history::retire(&folder);
        }
        if is_closed_pipe {
            return Err(Error::ClosedPipe);
        }
        if global.json {
            print_json(&job, &folder)?;
        }
        let code = match (error, signal) {
            (Some(error), _) => error.report(),
            (None, Some(signal)) if job.counts.unfinished() > 0 => stopped_by(signal),
            _ if job.counts.all_succeeded() => SUCCESS,
            _ => TASK_FAILED,
        };
        summarise(&job.counts, failures, started, &folder, &self.machine);
        Ok(code)
    }
}

fn unfinished(store: &Store) -> Result<IndexSet> {
    let mut unfinished = IndexSet::default();
    let steps = store.load()?.jobs.into_iter().flat_map(|job| job.steps);
    let mut ranges: Vec<_> = steps
        .flat_map(|(_, progress)| progress.unlent)
        .flat_map(|(_, set)| set.ranges().collect::<Vec<_>>())
        .collect();
    ranges.sort_by_key(|range| range.start);
    ranges.into_iter().for_each(|range| unfinished.insert(range));
    Ok(unfinished)
}

fn print_json(job: &JobSummary, folder: &Path) -> Result<()> {
    let mut object = job_object(job);
    object["dir"] = folder.to_string_lossy().into();
    show::print(object)
}

fn summarise(
    counts: &Counts,
    mut failures: Vec<TaskDetails>,
    started: Instant,
    folder: &Path,
    machine: &MachineOptions,
) {
    let (time, on_terminal) = (show::duration(started.elapsed()), std::io::stderr().is_terminal());
    if counts.all_succeeded() {
        if counts.total() > 1 && on_terminal {
            show::say(&format!("{} succeeded in {time}", show::count(counts.total(), "task")));
        }
        return;
    }
    // A single task's errors have just been shown live.
    failures
        .iter_mut()
        .filter(|_| counts.total() == 1 && on_terminal)
        .for_each(|task| task.stderr_tail.clear());
    failures.sort_by_key(|task| task.summary.index);
    let dir = format!("--dir {}", show::shell_word(folder.as_os_str().as_encoded_bytes()));
    report_failures(&failures, counts, &format!("berth task list 1 --state failed {dir}"));
    show::say(&format!("{} after {time}", show::counts(counts)));
    let words: Vec<String> = ["berth run".into(), dir].into_iter().chain(machine.flags()).collect();
    show::say(&format!("to run what has not succeeded: {}", words.join(" ")));
}
