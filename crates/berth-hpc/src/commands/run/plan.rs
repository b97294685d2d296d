//! What can be told before anything starts: whether tasks can run here, and where the first would.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::{Environment, Invocation, Job, Site, Step};
use berth_core::time::{Budget, Claim, Outlook, Overrides};
use berth_core::{AttemptId, JobId};
use berth_topo::{GpuToken, Machine, MemoryPolicy, Placement, Pool, Resource, Resources};
use bstr::ByteSlice;
use serde_json::{Value, json};

use crate::commands::topo::cpu_numbers;
use crate::error::{Error, Result, refuse};
use crate::job::Draft;
use crate::show::{self, Listing};

fn site(machine: &Machine, folder: &Path) -> Site {
    Site {
        environment: berth_worker::own_environment(),
        gpus: machine.topology.gpus.clone(),
        state_folder: folder.as_os_str().as_bytes().to_vec(),
    }
}

fn subject(step: &Step) -> String {
    step.name.as_ref().map_or("tasks ask".into(), |name| format!("task `{name}` asks"))
}

/// What can be checked here of a job that may run on other nodes.
pub struct Checks<'a> {
    pub machine: &'a Machine,
    pub is_only_node: bool,
    pub has_same_files: bool,
}

impl Checks<'_> {
    pub fn run(&self, job: &Job, steps: &[Step]) -> Result<()> {
        if self.is_only_node {
            check_fit(steps, self.machine)?;
        }
        if self.has_same_files { check_programs(job, steps, self.machine) } else { Ok(()) }
    }
}

/// Once the workers of a run on several nodes have said what they have.
pub fn check_fit_on_nodes<'a>(
    steps: &[Step],
    capacities: impl Iterator<Item = &'a Resources> + Clone,
) -> Result<()> {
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
    Ok(())
}

fn check_fit(steps: &[Step], machine: &Machine) -> Result<()> {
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
            _ => "; `berth topo` shows what may be used".into(),
        };
        refuse!(
            "{} for {}, but this machine has {}{advice}",
            subject(step),
            shortfall.wanted(),
            shortfall.offered()
        );
    }
    Ok(())
}

/// Checks the programs and folders that are the same for every task. A later step's may be made by
/// an earlier one.
fn check_programs(job: &Job, steps: &[Step], machine: &Machine) -> Result<()> {
    let inherited = site(machine, Path::new("")).inherited(job);
    for step @ Step { program, .. } in steps.iter().filter(|step| step.plan.needs.is_empty()) {
        if program.cwd.as_ref().is_some_and(|cwd| cwd.as_literal().is_none()) {
            continue;
        }
        let id = AttemptId { job: JobId(1), index: step.plan.indexes.start, attempt: 1 };
        let cwd = Invocation { id, job, step, entry: None, placement: &Placement::default() }
            .cwd()
            .map_err(Error::Usage)?;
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
            berth_worker::find_program(name, search_path, &cwd).map_err(Error::Usage).map_err(in_step)?;
        }
    }
    Ok(())
}

struct Planned {
    task: u64,
    argv: Vec<Vec<u8>>,
    variables: Environment,
    placement: Placement,
}

/// Prints the tasks that would start at once on the idle machine. Of time, it knows only what
/// is stated. Programs are not checked: another machine may have some that this one lacks.
pub fn dry_run(
    Draft { job, steps, entries, .. }: Draft,
    machine: &Machine,
    time: &Overrides,
    folder: &Path,
    json: bool,
) -> Result<()> {
    check_fit(&steps, machine)?;
    let (stated, now_ms) = (time.stated, berth_worker::surroundings::unix_ms(std::time::SystemTime::now()));
    let reserve = Budget::reserve_for(stated.lifetime.unwrap_or_default());
    let mut budget = Budget {
        end_ms: stated.end_ms,
        reserve,
        cpu_left: stated.cpu_limit,
        power: stated.power,
        margin: time.margin,
    };
    let (mut pool, mut placed) = (Pool::new(machine), Vec::new());
    let mut ready: Vec<&Step> = steps.iter().filter(|step| step.plan.needs.is_empty()).collect();
    ready.sort_by_key(|step| std::cmp::Reverse(step.plan.priority));
    for step in ready {
        let demands: Vec<_> =
            step.plan.requests.iter().filter_map(|request| pool.demand(request).ok()).collect();
        let most = step
            .plan
            .limits
            .max_running
            .or(job.limits.max_running.map(|most| most.saturating_sub(placed.len() as u64)));
        let indexes = step.plan.indexes.clone().take(most.unwrap_or(u64::MAX) as usize);
        let mut place = |demand: &berth_topo::Demand| {
            let reserved = budget
                .admit(
                    &Claim { timing: step.plan.timing, cores: demand.need.cores, ..Claim::default() },
                    now_ms,
                )
                .ok()?;
            let start = (
                pool.place(demand)?.placement,
                budget.outlook(step.program.time_limit, demand.need.cores, now_ms),
            );
            budget.cpu_left = budget.cpu_left.map(|left| left - reserved);
            Some(start)
        };
        placed.extend(
            indexes.map_while(|index| Some((step, index, demands.iter().find_map(&mut place)?, None))),
        );
    }
    entries.drain(|chunks| {
        for (_, index, _, entry) in placed.iter_mut().filter(|(.., entry)| entry.is_none()) {
            *entry = chunks.iter().find_map(|chunk| chunk.get(*index)).map(<[u8]>::to_vec);
        }
        Ok(())
    })?;

    let site = site(machine, folder);
    let plan =
        |(step, index, (placement, outlook), entry): (&Step, u64, (Placement, Outlook), Option<Vec<u8>>)| {
            let invocation = Invocation {
                id: AttemptId { job: JobId(1), index, attempt: 1 },
                job: &job,
                step,
                entry: entry.as_deref(),
                placement: &placement,
            };
            Ok(Planned {
                task: step.number(index),
                argv: invocation.argv()?,
                variables: invocation.variables(&site, &outlook)?,
                placement,
            })
        };
    let planned = placed
        .into_iter()
        .map(plan)
        .collect::<std::result::Result<Vec<_>, String>>()
        .map_err(Error::Usage)?;
    let mut listing = Listing::new(json, &["TASK", "CPUS", "NUMA", "GPUS", "COMMAND"]);
    listing.page(&planned, row, object)?;
    listing.finish("no task fits into the time")?;
    let later = steps.iter().map(|step| step.plan.count()).sum::<u64>() - planned.len() as u64;
    if later > 0 && !json && !planned.is_empty() {
        show::say(&format!("{} would start as these end", show::count(later, "more task")));
    }
    Ok(())
}

fn row(Planned { task, argv, variables, placement }: &Planned) -> Vec<String> {
    let list =
        |nodes: &[berth_topo::NodeId]| nodes.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let nodes = match &placement.memory_policy {
        MemoryPolicy::Bind(nodes) => format!("{} (bound)", list(nodes)),
        _ => list(&placement.nodes),
    };
    // Values that shell code takes from variables would otherwise not be seen.
    let is_value = |name: &[u8]| {
        (name == b"BERTH_ENTRY" || name.starts_with(b"BERTH_FIELD_"))
            && argv.iter().any(|word| word.contains_str(name))
    };
    let values = variables
        .iter()
        .filter(|(name, _)| is_value(name))
        .map(|(name, value)| format!("{}={} ", name.as_bstr(), show::shell_word(value)));
    let command = values.collect::<String>() + &show::shell_line(argv);
    vec![
        task.to_string(),
        placement.cpus().to_string(),
        nodes,
        show::safe(GpuToken::comma_list(&placement.gpus)),
        command,
    ]
}

fn object(Planned { task, argv, variables, placement }: &Planned) -> Value {
    let gpus: Vec<&str> = placement.gpus.iter().map(|gpu| gpu.0.as_str()).collect();
    let nodes: Vec<u16> = placement.nodes.iter().map(|node| node.0).collect();
    json!({
        "task": task,
        "argv": Value::from_iter(argv.iter().map(|word| word.to_str_lossy())),
        "env": Value::from_iter(variables.iter().map(|(name, value)| (name.to_str_lossy(), value.to_str_lossy()))),
        "ranks": [{"rank": 0, "host": berth_wire::identity::host(), "cpus": cpu_numbers(&placement.cpus()), "gpus": gpus, "numa": nodes}],
    })
}
