//! `berth run`: a whole instance for the life of one job.

pub mod checks;
pub mod dry;
mod printer;
mod resubmit;
mod setup;
mod summary;
mod supervise;
mod unprinted;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use berth_client::{Feed, runs};
use berth_core::State;
use berth_core::job::Intake;
use berth_instance::{OnSignal, Place, Starting, Workers, succession};
use berth_server::{Claim, Store};
use berth_spec::{Draft, JobArgs};
use berth_worker::surroundings::Surroundings;
use clap::Args;

use self::checks::Checks;
use self::dry::DryRun;
use self::printer::{Backlog, Doubt, Mode, Printer};
use self::resubmit::Resubmitter;
use self::setup::Wish;
use self::summary::{Summary, print_json};
use self::supervise::Course;
pub use self::supervise::end_if_reader_stalls;
use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::help::{self, Help};
use crate::show;

#[derive(Args)]
#[command(override_usage = "berth run [OPTIONS] [-- CMD... | SCRIPT]\n       berth run --dir DIR  (resumes)")]
pub struct Run {
    /// Print where the first tasks would go, and their exact commands, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Print output in the order of tasks, not as they end
    #[arg(long, short)]
    keep_order: bool,
    /// Start each line of output with its task's entry and a tab
    #[arg(long)]
    tag: bool,
    /// With --dir: run these steps or tasks again, and what depends on them; also `failed` or `all`
    #[arg(long, value_name = "NAMES|IDS")]
    rerun: Vec<String>,
    /// With --dir, in a Slurm job script: if time runs out after some progress, submit it again, at most N times
    #[arg(long, value_name = "N", conflicts_with = "rerun")]
    resubmit: Option<u32>,
    /// Use --dir at once, even if a run on another host may still have it
    #[arg(long)]
    take_over: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    place: Place,
    #[command(flatten)]
    help: Help,
}

impl Run {
    pub fn execute(mut self, global: &Global) -> Result<u8> {
        if self.help.is_wanted {
            return help::print_for_run();
        }
        let started = Instant::now();
        self.place.time.fix_end(None);
        self.keep_order.then(|| self.job.keep_order());
        let surroundings = Arc::new(Surroundings::detect());
        let nodes = self.place.nodes(&surroundings, show::tell)?;
        let machine = if nodes.is_some() {
            self.place.machine.like_other_nodes()?
        } else {
            self.place.machine.machine()?
        };
        let given = if global.last_run {
            Some(runs::newest()?)
        } else {
            global.dir.as_deref().map(|dir| berth_client::location::absolute(dir, show::tell)).transpose()?
        };
        if self.resubmit.is_some() && (given.is_none() || global.last_run) {
            refuse!("--resubmit needs --dir DIR, in which the next job finds what is left");
        }
        let folder = given.clone().map_or_else(runs::new_folder, Ok)?;
        let (resumes, submitter) =
            (given.is_some() && !self.job.has_command(), &show::submitter().dry(self.dry_run));
        let wish = match resumes.then(|| self.job.amendment()).transpose()? {
            Some(_) if !Store::exists(&folder) => {
                refuse!("{} holds no run to resume; give a command after --", folder.display())
            }
            Some(Some(amendment)) => Wish::Resumed(Box::new(amendment)),
            Some(None) => refuse!(
                "to resume with other task options than requests and limits, repeat the command and its entries too"
            ),
            None if given.is_none() && !self.rerun.is_empty() => {
                refuse!("--rerun is for the tasks of an earlier run; give its --dir")
            }
            None => Wish::Given(Box::new(self.job.draft(submitter)?)),
        };
        let draft = if let Wish::Given(draft) = &wish { Some(&**draft) } else { None };
        if draft.is_some_and(|draft| !draft.after.is_empty() || !draft.after_any.is_empty()) {
            refuse!(
                "--after names jobs of a server, and a `run` is its own instance; use `submit` or --workflow"
            );
        } else if self.dry_run {
            let (hosts, time) = (
                nodes.map(|nodes| nodes.names().to_vec()),
                self.place.time.overrides().within(self.place.machine.end_ms()),
            );
            return DryRun { machine: &machine, hosts, time, folder: &folder }
                .print_run(wish, &self.rerun, global.json)
                .map(|()| SUCCESS);
        }
        let checks = Checks {
            machine: &machine,
            nodes: nodes.as_ref().map(|nodes| nodes.names().len()),
            has_same_files: self.place.hosts.is_none(),
        };
        draft.map(|draft| checks.run(&draft.job, &draft.steps)).transpose()?;
        let feed = draft.map(|draft| Feed::of(draft, submitter)).transpose()?.flatten();
        if given.is_none() && !surroundings.allocations.is_empty() {
            show::note(
                "with --dir DIR, this job script could be submitted again to go on where time ran out",
            );
        }

        let resubmitter = self.resubmit.and_then(|most| Resubmitter::prepare(most, &surroundings, &folder));
        let nodes_must_fit = nodes.is_some();
        let descriptors = draft.map(Draft::named_descriptors).unwrap_or_default();
        let mut workers = self.place.workers(nodes, machine.clone(), &surroundings, &folder)?;
        match (&mut workers, descriptors.first()) {
            (Workers::Local(config, _), _) => config.passed_on = descriptors,
            (_, Some(number)) => refuse!(
                "/dev/fd/{number} is open only on this node, as for a `<( )`; use a file, or put it inside --shell"
            ),
            _ => {}
        }
        let owner = succession::claim(
            &folder,
            if self.take_over { Claim::TakeOver } else { Claim::IfFree },
            show::tell,
        )?;
        let starting = Starting::begin(workers, OnSignal::StopWorkers(surroundings.clone()))?;
        supervise::end_if_reader_stalls(starting.control())?;
        let store = Store::open(owner)?;
        let (id, steps, is_wanted) = setup::install(&store, wish, &self.rerun, &checks, surroundings.name())?;
        let job = store.summary(id)?;
        let (before, total) = (job.counts[State::Succeeded], job.counts.total());
        if job.is_finished() {
            let cancelled = (total > before).then(|| {
                format!(
                    ", and {} cancelled one by one, which `--rerun failed` undoes",
                    show::count(total - before, "task")
                )
            });
            show::say(&format!(
                "nothing to do: {} succeeded already{}",
                show::count(before, "task"),
                cancelled.unwrap_or_default()
            ));
            if resumes && store.last_step(id)?.is_some_and(|(_, step)| step.plan.entry_bytes.is_some()) {
                show::note(
                    "this went by the stored entries; to read an edited table or list, repeat the whole command",
                );
            }
            return global
                .json
                .then(|| print_json(&job, &folder))
                .transpose()
                .map(|_| super::job::exit_code(&[job]));
        } else if before > 0 {
            show::say(&format!(
                "resuming: {} of {} succeeded already",
                show::number(before),
                show::count(total, "task")
            ));
        }

        let mode = if total == 1 && job.intake != Intake::Open {
            Mode::Live
        } else if self.keep_order {
            Mode::InOrder
        } else {
            Mode::AsTasksEnd
        };
        let end = store.last_step(id)?.map_or(0, |(_, step)| step.plan.indexes.end);
        let to_come = end..if job.intake == Intake::Open { berth_core::job::MAX_TASKS } else { end };
        let doubt = match nodes_must_fit && !matches!(mode, Mode::Live) {
            true if steps.iter().any(|step| step.name.is_some()) => Doubt::UntilTheEnd,
            true => Doubt::UntilItsWorkerSucceeds,
            false => Doubt::None,
        };
        let printer = Printer::new(
            (mode, doubt),
            backlog(&store, to_come)?,
            folder.clone(),
            given.is_some(),
            global.json,
        )?;
        let unchecked = nodes_must_fit.then_some(steps);
        let course = Course {
            job,
            unchecked,
            keep_all_output: given.is_some(),
            is_tagged: self.tag,
            feed: feed.map(|feed| (feed, is_wanted)),
        };
        let (instance, ending) = supervise::run(starting, store, course, printer)?;
        let summary = instance.server.finish(|store| Summary::read(store, id))?;

        let is_closed_pipe = matches!(ending.error, Some(Error::ClosedPipe));
        if (summary.job.has_succeeded() && ending.error.is_none()) || (is_closed_pipe && given.is_none()) {
            runs::retire(&folder);
        }
        if is_closed_pipe {
            return Err(Error::ClosedPipe);
        }
        summary.job.is_finished().then(|| resubmit::forget_count(&folder));
        // Before anything is printed, since the batch system's KILL may be near.
        let has_progressed = ending.has_continued || summary.job.counts[State::Succeeded] > before;
        let sequel = resubmitter
            .filter(|_| summary.is_out_of_time(&ending))
            .map(|resubmitter| resubmitter.act(has_progressed, ending.signal.map(|(signal, _)| signal)));
        global.json.then(|| print_json(&summary.job, &folder)).transpose()?;
        let code = summary.conclude(ending, started.elapsed(), &folder, &self.place.flags(), sequel);
        (code != SUCCESS && given.is_none()).then(super::clean::note_if_large);
        Ok(code)
    }
}

fn backlog(store: &Store, to_come: Range<u64>) -> Result<Backlog> {
    let jobs = store.load()?.jobs;
    let with = |least_continues| {
        let unlent = jobs.iter().flat_map(|job| job.unlent());
        let chosen = unlent.filter(|(_, tries, _)| tries.continues >= least_continues);
        chosen.flat_map(|(.., set)| Vec::from_iter(set.ranges())).collect()
    };
    Ok(Backlog { unfinished: with(0), continued: with(1), to_come })
}
