//! `--dry-run`: the tasks that would start at once on idle nodes, and exactly how.

mod place;

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::gang::Layout;
use berth_core::job::{Bind, Environment, Invocation, Job, Step, WorkerContext, rank_variables};
use berth_core::time::Overrides;
use berth_core::{AttemptId, JobId};
use berth_topo::affinity::{self, Host, Rank};
use berth_topo::{Machine, Placement};
use berth_worker::launchers::{Search, Wiring};
use bstr::ByteSlice;
use serde_json::{Value, json};

use self::place::Placed;
use super::checks;
use crate::error::Result;
use crate::show::{self, JsonArray, Table};
use berth_spec::Draft;

/// It is written on each node as the task starts.
const HOSTFILE: &str = "$BERTH_HOSTFILE";

pub struct DryRun<'a> {
    pub machine: &'a Machine,
    /// The nodes that the run would have. Without them, it pretends as many as `--nodes` asks for.
    pub hosts: Option<Vec<String>>,
    /// Of time, it knows only what is stated.
    pub time: Overrides,
    pub folder: &'a Path,
}

struct Planned<'a> {
    step: &'a Step,
    task: u64,
    /// The launcher's, if there is one.
    argv: Vec<Vec<u8>>,
    /// Of its first rank, and of its launcher.
    variables: Environment,
    layout: Layout,
}

impl DryRun<'_> {
    /// Programs are not checked: another machine may have some that this one lacks.
    pub fn print(&self, Draft { job, steps, entries, .. }: Draft, json: bool) -> Result<()> {
        let hosts = self.hosts.clone().unwrap_or_else(|| {
            match steps.iter().filter_map(|step| step.plan.shape?.nodes).max().unwrap_or(1) {
                1 => vec![berth_host::identity::host()],
                count => (0..count).map(|node| format!("node{node}")).collect(),
            }
        });
        let is_open = steps.iter().any(|step| step.plan.shape.is_some_and(|shape| shape.nodes.is_none()));
        let advice = if self.hosts.is_none() && is_open {
            "; with --nodes K, a dry run pretends K such nodes"
        } else {
            ""
        };
        checks::check_fit(&steps, self.machine, hosts.len(), advice)?;
        let mut placed = place::first_tasks(&job, &steps, self.machine, &hosts, &self.time);
        entries.drain(|chunks| {
            for Placed { index, entry, .. } in placed.iter_mut().filter(|placed| placed.entry.is_none()) {
                *entry = chunks.iter().find_map(|chunk| chunk.get(*index)).map(<[u8]>::to_vec);
            }
            Result::Ok(())
        })?;
        let context = checks::context(self.machine, self.folder);
        let planned = placed.into_iter().map(|placed| plan(placed, &job, &context));
        let planned = planned.collect::<Result<Vec<_>>>()?;
        let notes: BTreeSet<&String> = planned.iter().flat_map(|task| &task.layout.lead.notes).collect();
        notes.into_iter().for_each(|note| show::note(note));

        let map = self.map(&planned, &hosts);
        if json {
            map.iter().for_each(|map| show::say(map.trim_end()));
            let mut array = JsonArray::default();
            return array.extend(planned.iter().map(object)).and_then(|()| array.finish());
        }
        print_tables(&planned, hosts.len() > 1)?;
        map.iter().try_for_each(|map| show::print(format_args!("\n{}", map.trim_end())))?;
        match steps.iter().map(|step| step.plan.count()).sum::<u64>() - planned.len() as u64 {
            _ if planned.is_empty() => show::say("no task fits into the time"),
            0 => {}
            later => show::say(&format!("{} would start as these end", show::count(later, "more task"))),
        }
        Ok(())
    }

    fn map(&self, planned: &[Planned], names: &[String]) -> Option<String> {
        let columns = planned.iter().find_map(|task| task.step.program.map_columns)?;
        let topology = &self.machine.topology;
        let mut hosts: Vec<Host> = names
            .iter()
            .map(|name| Host { name: name.clone(), topology: topology.clone(), ranks: Vec::new() })
            .collect();
        for Planned { step, task, layout, .. } in planned {
            let label = (planned.len() > 1).then(|| format!("task {task}"));
            let ranks = layout
                .members
                .iter()
                .flat_map(|member| member.placements.iter().map(|rank| (member.worker, rank)));
            for ((node, placement), number) in ranks.zip(0..) {
                let cpus =
                    if step.program.bind == Bind::None { topology.allowed.clone() } else { placement.cpus() };
                let rank = Rank {
                    number,
                    label: label.clone(),
                    cpus,
                    gpus: placement.gpus.clone(),
                    ..Rank::default()
                };
                hosts[node.0 as usize].ranks.push(rank);
            }
        }
        hosts.retain(|host| !host.ranks.is_empty());
        Some(affinity::render(&hosts, columns.into()))
    }
}

fn plan<'a>(
    Placed { step, index, mut layout, outlook, entry }: Placed<'a>,
    job: &Job,
    context: &WorkerContext,
) -> Result<Planned<'a>> {
    let placement: Placement = layout.ranks().next().map(|(_, first)| first.clone()).unwrap_or_default();
    let id = AttemptId { job: JobId(1), index, attempt: 1 };
    let invocation = Invocation { id, job, step, entry: entry.as_deref(), placement: &placement };
    let (mut argv, mut variables) = (invocation.argv()?, invocation.variables(context, &outlook)?);
    if step.plan.shape.is_some() {
        let (program, mut inherited) = (&step.program, context.inherited(job));
        let neighbours = layout.members.first().map_or(&[][..], |leader| &leader.placements);
        if let Some((name, mask)) =
            context.gpus.mask(&Placement::gpus_in_rank_order(neighbours)).filter(|_| program.shows_task_gpus)
        {
            variables.insert(name.into(), mask.into());
        }
        inherited.extend(variables.clone());
        let search = Search {
            wishes: &program.launcher,
            variables: &inherited,
            cwd: &invocation.cwd()?,
            program: &argv[0],
        };
        let chosen = search.choose_or_pretend()?;
        (layout.lead.launcher, layout.lead.notes) = (chosen.launcher, chosen.notes.clone());
        let (berth, hostfile) = (&std::env::current_exe()?, Path::new(HOSTFILE));
        let binds = program.bind != Bind::None;
        let command = Wiring { chosen: &chosen, layout: &layout, program, binds, key: 0, berth, hostfile }
            .command(argv, &inherited)?;
        let of_rank = rank_variables(&layout, 0, hostfile.as_os_str().as_bytes());
        (argv, variables) =
            (command.argv, command.variables.into_iter().chain(of_rank).chain(variables).collect());
    }
    Ok(Planned { step, task: step.number(index), argv, variables, layout })
}

fn print_tables(planned: &[Planned], has_hosts: bool) -> Result<()> {
    let (with_ranks, plain): (Vec<_>, Vec<_>) =
        planned.iter().partition(|task| task.step.plan.shape.is_some());
    let row = |planned: &&Planned| {
        let ranks = planned.layout.ranks();
        let place = ranks.flat_map(|(host, rank)| {
            has_hosts.then(|| show::safe(host)).into_iter().chain(show::ranks::cells(rank))
        });
        [planned.task.to_string()].into_iter().chain(place).chain([command(planned)]).collect()
    };
    let headings = ["TASK", "HOST", "CPUS", "NUMA", "GPUS", "COMMAND"]
        .into_iter()
        .filter(|name| has_hosts || *name != "HOST");
    Table::new(&headings.collect::<Vec<_>>()).print(plain.iter().map(row).collect())?;
    for (task, before) in with_ranks.into_iter().zip(plain.len()..) {
        show::print(format_args!(
            "{}task {}: {}",
            if before > 0 { "\n" } else { "" },
            task.task,
            command(task)
        ))?;
        show::ranks::table(&task.layout)?;
    }
    Ok(())
}

fn command(Planned { argv, variables, .. }: &Planned) -> String {
    // Values that shell code takes from variables would otherwise not be seen.
    let is_value = |name: &[u8]| {
        name == b"SLURM_HOSTFILE"
            || (name == b"BERTH_ENTRY" || name.starts_with(b"BERTH_FIELD_"))
                && argv.iter().any(|word| word.contains_str(name))
    };
    let word =
        |word: &[u8]| if word == HOSTFILE.as_bytes() { HOSTFILE.into() } else { show::shell_word(word) };
    let values = variables
        .iter()
        .filter(|(name, _)| is_value(name))
        .map(|(name, value)| format!("{}={}", name.as_bstr(), word(value)));
    values.chain(argv.iter().map(|argument| word(argument))).collect::<Vec<_>>().join(" ")
}

fn object(Planned { step, task, argv, variables, layout }: &Planned) -> Value {
    json!({
        "task": task,
        "argv": Value::from_iter(argv.iter().map(|word| word.to_str_lossy())),
        "env": Value::from_iter(variables.iter().map(|(name, value)| (name.to_str_lossy(), value.to_str_lossy()))),
        "launcher": step.plan.shape.map(|_| layout.lead.launcher.name()),
        "ranks": show::ranks::objects(layout),
    })
}
