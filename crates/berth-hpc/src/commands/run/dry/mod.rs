//! `--dry-run`: the tasks that would start at once on idle nodes, and exactly how.

mod place;

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::gang::Layout;
use berth_core::job::{
    Bind, Environment, Invocation, Job, MAX_TASKS, Step, WorkerContext, rank_variables, select,
};
use berth_core::time::Overrides;
use berth_core::{AttemptId, IndexSet, JobId};
use berth_server::Store;
use berth_spec::{Draft, Stored};
use berth_topo::affinity::{self, Host, Rank};
use berth_topo::{Machine, Placement};
use berth_worker::Entrance;
use berth_worker::launchers::{Search, Wiring};
use bstr::ByteSlice;
use serde_json::{Value, json};

use self::place::Placed;
use super::checks;
use super::setup::{self, EntriesOf, Wish};
use crate::error::{Result, refuse};
use crate::show::{self, JsonArray, Table};

/// Of steps, and of the characters for the tasks of each.
const MOST_LISTED: usize = 100;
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
    pub fn print_draft(&self, Draft { job, steps, mut entries, .. }: Draft, json: bool) -> Result<()> {
        self.print(&job, &steps, &select::live(&steps), &mut entries, json)
    }

    /// If the folder has a job, it says first what would become of that.
    pub fn print_run(&self, wish: Wish, rerun: &[String], json: bool) -> Result<()> {
        let store = Store::exists(self.folder).then(|| Store::open_to_read(self.folder)).transpose()?;
        let ((store, id), wish) =
            match (store.as_ref().and_then(|store| Some((store, store.job_of_run().ok()??))), wish) {
                (Some(found), wish) => (found, wish),
                (None, Wish::Given(draft)) => return self.print_draft(*draft, json),
                (None, Wish::Resumed(_)) => {
                    refuse!("{} holds no run to resume; give a command after --", self.folder.display())
                }
            };
        let ((mut revision, _), end) = (
            setup::revise(store, id, wish, rerun)?,
            store.last_step(id)?.map_or(0, |(_, step)| step.plan.indexes.end),
        );
        let (to_run, new) = (revision.to_run(), revision.entries.take().map(|spool| (end..MAX_TASKS, spool)));
        let steps = setup::amended(&revision, &to_run);
        show::say(&setup::tally_in_words(revision.tally));
        say_what_would_run(&steps, &to_run);
        self.print(&revision.job, &steps, &to_run, &mut EntriesOf { store, job: id, new }, json)
    }

    /// Programs are not checked: another machine may have some that this one lacks.
    fn print(
        &self,
        job: &Job,
        all: &[Step],
        to_run: &IndexSet,
        entries: &mut dyn Stored,
        json: bool,
    ) -> Result<()> {
        let steps = Vec::from_iter(all.iter().filter(|step| !step.plan.is_dropped).cloned());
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
        let mut placed = place::first_tasks(job, all, to_run, self.machine, &hosts, &self.time);
        for Placed { step, index, entry, .. } in &mut placed {
            entries.each_entry(step, *index..*index + 1, &mut |_, own| {
                *entry = Some(own.to_vec());
                Ok(())
            })?;
        }
        let context = checks::context(self.machine, self.folder);
        let planned = placed.into_iter().map(|placed| plan(placed, job, &context));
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
        match to_run.len() - planned.len() as u64 {
            _ if to_run.is_empty() => show::say(if job.pattern.is_some() {
                "its tasks are yet to come"
            } else {
                "no task would run"
            }),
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

/// By step.
fn say_what_would_run(steps: &[Step], to_run: &IndexSet) {
    let mut numbers: BTreeMap<u32, (Option<&String>, IndexSet)> = BTreeMap::new();
    for (step, position) in steps.iter().zip(0..).filter(|(step, _)| !step.plan.is_dropped) {
        let head = if step.name.is_some() { step.plan.head.unwrap_or(position) } else { 0 };
        let (_, all) = numbers.entry(head).or_insert((step.name.as_ref(), IndexSet::default()));
        for run in to_run.within(step.plan.indexes.clone()).take(MOST_LISTED) {
            let span = step.number(run.start)..step.number(run.end - 1) + 1;
            match span.end - span.start == run.end - run.start {
                true => all.insert(span),
                false => run
                    .take(MOST_LISTED)
                    .for_each(|index| all.insert(step.number(index)..step.number(index) + 1)),
            }
        }
    }
    for (name, all) in numbers.values().take(MOST_LISTED) {
        let step = name.map(|name| format!(" `{}`", show::safe(name))).unwrap_or_default();
        show::say(&format!("would run{step}: {}", console::truncate_str(&all.to_string(), MOST_LISTED, "…")));
    }
    numbers
        .len()
        .checked_sub(MOST_LISTED + 1)
        .inspect(|more| show::say(&format!("and {}", show::count(*more as u64 + 1, "more step"))));
}

fn plan<'a>(
    Placed { step, index, mut layout, outlook, entry }: Placed<'a>,
    job: &Job,
    context: &WorkerContext,
) -> Result<Planned<'a>> {
    let placement: Placement = layout.ranks().next().map(|(_, first)| first.clone()).unwrap_or_default();
    let id = AttemptId { job: JobId(1), index, attempt: 1 };
    let invocation =
        Invocation { id, job, step, entry: entry.as_deref(), placement: &placement, continues: 0 };
    let (mut argv, mut variables) = (invocation.argv()?, invocation.variables(context, &outlook)?);
    if step.program.container.is_some() {
        argv = Entrance::of(b"apptainer".into(), invocation, context, &[])?.around(argv);
    }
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
            allows_builtin: true,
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
            || (name.starts_with(b"BERTH_ENTRY") || name.starts_with(b"BERTH_FIELD_"))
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
