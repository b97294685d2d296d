//! `berth run`: a whole instance for the life of one job.

mod checks;
pub mod dry;
mod printer;
mod setup;
mod summary;
mod supervise;
mod unprinted;

use std::sync::Arc;
use std::time::Instant;

use berth_core::{IndexSet, State};
use berth_server::{Claim, Store};
use berth_worker::surroundings::Surroundings;
use clap::Args;

use self::checks::Checks;
use self::dry::DryRun;
use self::printer::{Mode, Printer};
use self::summary::{Summary, print_json};
pub use self::supervise::end_if_reader_stalls;
use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::show;
use berth_client::runs;
use berth_instance::{OnSignal, Place, Starting, Workers, succession};
use berth_spec::{Draft, JobArgs};

#[derive(Args)]
#[command(override_usage = "berth run [OPTIONS] [-- CMD... | SCRIPT]\n       berth run --dir DIR  (resumes)")]
pub struct Run {
    /// Print where the first tasks would go, and their exact commands, and start nothing
    #[arg(long)]
    dry_run: bool,
    /// Print output in the order of tasks, not as they end
    #[arg(long, short)]
    keep_order: bool,
    /// Use --dir at once, even if a run on another host may still have it
    #[arg(long)]
    take_over: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten)]
    place: Place,
}

impl Run {
    pub fn execute(mut self, global: &Global) -> Result<u8> {
        let started = Instant::now();
        self.place.time.fix_end(None);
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
        let folder = given.clone().map_or_else(runs::new_folder, Ok)?;
        let resumes = given.is_some() && !self.job.has_command();
        if resumes && !Store::exists(&folder) {
            refuse!("{} holds no run to resume; give a command after --", folder.display());
        } else if resumes && (!self.job.is_empty() || self.dry_run) {
            refuse!("to resume with other task options, repeat the command and its entries too");
        }
        let draft = if resumes { None } else { Some(self.job.draft(&show::submitter())?) };
        if draft.as_ref().is_some_and(|draft| !draft.after.is_empty()) {
            refuse!(
                "--after names jobs of a server, and a `run` is its own instance; use `submit` or --workflow"
            );
        }
        let draft = match draft {
            Some(draft) if self.dry_run => {
                let (hosts, time) = (
                    nodes.map(|nodes| nodes.names().to_vec()),
                    self.place.time.overrides().within(self.place.machine.end_ms()),
                );
                let dry_run = DryRun { machine: &machine, hosts, time, folder: &folder };
                return dry_run.print(draft, global.json).map(|()| SUCCESS);
            }
            draft => draft,
        };
        let checks = Checks {
            machine: &machine,
            nodes: nodes.as_ref().map(|nodes| nodes.names().len()),
            has_same_files: self.place.hosts.is_none(),
        };
        draft.as_ref().map(|draft| checks.run(&draft.job, &draft.steps)).transpose()?;
        if given.is_none() && !surroundings.allocations.is_empty() {
            show::note(
                "with --dir DIR, this job script could be submitted again to go on where time ran out",
            );
        }

        let nodes_must_fit = nodes.is_some();
        let descriptors = draft.as_ref().map(Draft::named_descriptors).unwrap_or_default();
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
        let id = setup::install(&store, draft, &checks, surroundings.name())?;
        let (job, steps) = (store.summary(id)?, store.steps(id)?);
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

        let mode = if total == 1 {
            Mode::Live
        } else if self.keep_order {
            Mode::InOrder
        } else {
            Mode::AsTasksEnd
        };
        let printer = Printer::new(mode, unfinished(&store)?, folder.clone(), given.is_some(), global.json)?;
        let (instance, ending) = supervise::run(
            starting,
            store,
            job.counts,
            nodes_must_fit.then_some(steps),
            given.is_some(),
            printer,
        )?;
        let summary = instance.server.finish(|store| Summary::read(store, id, &ending))?;

        let is_closed_pipe = matches!(ending.error, Some(Error::ClosedPipe));
        if (summary.job.counts.all_succeeded() && ending.error.is_none())
            || (is_closed_pipe && given.is_none())
        {
            runs::retire(&folder);
        }
        if is_closed_pipe {
            return Err(Error::ClosedPipe);
        }
        global.json.then(|| print_json(&summary.job, &folder)).transpose()?;
        let code = summary.conclude(ending, started.elapsed(), &folder, &self.place.flags());
        (code != SUCCESS && given.is_none()).then(super::clean::note_if_large);
        Ok(code)
    }
}

fn unfinished(store: &Store) -> Result<IndexSet> {
    let mut unfinished = IndexSet::default();
    let jobs = store.load()?.jobs;
    let unlent = jobs.iter().flat_map(|job| job.unlent());
    let mut ranges: Vec<_> = unlent.flat_map(|(.., set)| set.ranges().collect::<Vec<_>>()).collect();
    ranges.sort_by_key(|range| range.start);
    ranges.into_iter().for_each(|range| unfinished.insert(range));
    Ok(unfinished)
}
