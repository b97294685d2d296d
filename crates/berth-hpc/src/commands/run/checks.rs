//! What can be told before anything starts: whether tasks can run here.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::{Invocation, Job, Step, WorkerContext};
use berth_core::protocol::Profile;
use berth_core::{AttemptId, JobId};
use berth_topo::{Machine, Placement, Request, Resource, Resources};
use berth_worker::launchers::Search;
use bstr::ByteSlice;

use crate::error::{Error, Result, refuse};

pub(super) fn context(machine: &Machine, folder: &Path) -> WorkerContext {
    WorkerContext::new(machine, berth_worker::own_environment(), folder.as_os_str().as_bytes().to_vec())
}

fn subject(step: &Step) -> String {
    match (&step.name, step.array.last()) {
        (Some(name), _) => format!("task `{name}` asks"),
        // Its rows have requests of their own.
        (None, Some(_)) if step.plan.indexes.start > 0 => format!("task {} asks", step.array.id(0)),
        (None, _) => "tasks ask".into(),
    }
}

/// What can be checked here of a job that may run on other nodes.
pub struct Checks<'a> {
    pub machine: &'a Machine,
    /// How many workers the run has, unless its only one is on this machine.
    pub nodes: Option<usize>,
    pub has_same_files: bool,
}

impl Checks<'_> {
    pub fn run(&self, job: &Job, steps: &[Step]) -> Result<()> {
        if let Some(conflict) = steps.iter().find_map(|step| step.plan.conflict()) {
            refuse!("{conflict}");
        }
        match self.nodes {
            None => check_fit(steps, self.machine, 1, "")?,
            Some(nodes) => check_ranks(steps, |_| vec![vec![berth_topo::MAX_RANKS; nodes]], "")?,
        }
        if self.has_same_files {
            check_programs(job, steps, self.machine, self.nodes.is_none())
        } else {
            Ok(())
        }
    }
}

/// Once the workers of a run on several nodes have said what they have.
pub fn check_fit_on_nodes(steps: &[Step], workers: &[&Profile]) -> Result<()> {
    let capacities = workers.iter().map(|worker| &worker.capacity);
    for step in steps {
        let tries = capacities
            .clone()
            .flat_map(|capacity| step.plan.requests.iter().map(|request| request.resolve(capacity).err()));
        if let Some(shortfall) = tries
            .collect::<Option<Vec<_>>>()
            .into_iter()
            .flatten()
            .max_by_key(|shortfall| shortfall.available)
        {
            refuse!(
                "{} for {}, but the largest node has {}",
                subject(step),
                shortfall.wanted(),
                shortfall.offered()
            );
        }
    }
    // A task cannot span the parts of a heterogeneous job, each of which is an allocation of its own.
    let rooms = |request: &Request| {
        let mut by_allocation: BTreeMap<_, Vec<u32>> = BTreeMap::new();
        for worker in workers {
            by_allocation.entry(&worker.allocation).or_default().push(room(request, &worker.capacity));
        }
        by_allocation.into_values().collect()
    };
    check_ranks(steps, rooms, "")
}

fn room(request: &Request, capacity: &Resources) -> u32 {
    request.resolve(capacity).map_or(0, |need| capacity.room_for(&need))
}

/// `rooms` gives the ranks that each node can take, for each allocation.
fn check_ranks(steps: &[Step], rooms: impl Fn(&Request) -> Vec<Vec<u32>>, advice: &str) -> Result<()> {
    for step in steps {
        let misfits =
            step.plan.requests.iter().map(|request| step.plan.shape?.misfit(request, rooms(request)));
        if let Some(what) = misfits.collect::<Option<Vec<_>>>().into_iter().flatten().next() {
            refuse!("{} for {what}{advice}", subject(step));
        }
    }
    Ok(())
}

/// On so many nodes like `machine`. `if_too_few` is the advice for ranks that need more.
pub(super) fn check_fit(steps: &[Step], machine: &Machine, nodes: usize, if_too_few: &str) -> Result<()> {
    let capacity = machine.capacity();
    for step in steps {
        let shortfalls: Option<Vec<_>> =
            step.plan.requests.iter().map(|request| request.resolve(&capacity).err()).collect();
        let Some(shortfall) = shortfalls.as_ref().and_then(|shortfalls| shortfalls.first()) else { continue };
        let advice = match &shortfall.resource {
            _ if step.plan.requests.len() > 1 => ", and no alternative fits either".into(),
            Resource::Custom(name) => format!("; offer it with --provide {name}=N"),
            Resource::Cores
                if machine.topology.allowed.len() as u64 > capacity.cores.whole()
                    && machine.topology.cpu_quota.is_none() =>
            {
                format!(
                    "; with --smt, its {} hardware threads would count as cores",
                    machine.topology.allowed.len()
                )
            }
            _ if machine.described => {
                "; `berth topo` with the same --topology shows what that describes".into()
            }
            _ => "; `berth topo` shows what may be used".into(),
        };
        refuse!(
            "{} for {}{}, but this machine has {}{advice}",
            subject(step),
            shortfall.wanted(),
            if step.plan.shape.is_some() { " for each rank" } else { "" },
            shortfall.offered()
        );
    }
    check_ranks(steps, |request| vec![vec![room(request, &capacity); nodes]], if_too_few)
}

pub fn missing_image(job: &Job, step: &Step) -> Option<String> {
    let image = step.program.container.as_ref()?.image.as_literal()?.to_path_lossy();
    (!job.folder.to_path_lossy().join(&image).exists()).then(|| image.display().to_string())
}

/// Checks the programs and folders that are the same for every task. A later step's may be made by
/// an earlier one.
fn check_programs(job: &Job, steps: &[Step], machine: &Machine, launches_here: bool) -> Result<()> {
    let inherited = context(machine, Path::new("")).inherited(job);
    let unlike = steps
        .chunk_by(|a, b| {
            a.program == b.program && a.name == b.name && a.plan.shape.is_some() == b.plan.shape.is_some()
        })
        .map(|alike| &alike[0]);
    for step @ Step { program, .. } in
        unlike.chain(job.pattern.iter().map(|pattern| &pattern.step)).filter(|step| step.plan.is_free())
    {
        if let Some(image) = missing_image(job, step).filter(|_| launches_here) {
            refuse!("--container: there is no image {image}");
        }
        if program.cwd.as_ref().is_some_and(|cwd| cwd.as_literal().is_none())
            || program.has_hidden_program()
            || program.setup.is_some()
        {
            continue;
        }
        let id = AttemptId { job: JobId(1), index: step.plan.indexes.start, attempt: 1 };
        let cwd = Invocation { id, job, step, entry: None, placement: &Placement::default(), continues: 0 }
            .cwd()?;
        if !cwd.to_path().is_ok_and(Path::is_dir) {
            refuse!("--cwd: there is no folder {}", cwd.as_bstr());
        }
        let own_path = program
            .environment
            .iter()
            .rfind(|(name, _)| name.as_slice() == b"PATH")
            .map(|(_, path)| path.as_literal());
        if let (Some(name), None | Some(Some(_))) = (program.argv[0].as_literal(), own_path) {
            let search_path = own_path.flatten().or(inherited.get(&b"PATH"[..]).map(Vec::as_slice));
            let in_step = |error: Error| match &step.name {
                Some(name) => error.at(format!("task `{name}`")),
                None => error,
            };
            berth_host::find_program(name, search_path, &cwd).map_err(Error::from).map_err(in_step)?;
            if launches_here && step.plan.shape.is_some() && own_path.is_none() {
                let search = Search {
                    allows_builtin: true,
                    wishes: &program.launcher,
                    variables: &inherited,
                    cwd: &cwd,
                    program: name,
                };
                search.choose().map_err(Error::from).map_err(in_step)?;
            }
        }
    }
    Ok(())
}
