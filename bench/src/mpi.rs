//! Short MPI tasks under each launcher, and what Berth adds to the start of a rank.
//!
//! All trials go into one script, so that they can run in one Slurm job. They are judged afterwards
//! by the records that they leave.

use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::Result;
use crate::measure::{Spread, json, number, timed};
use crate::table::{Row, Table, Target};
use crate::workspace::Workspace;

const SITE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/mpi-site");
const BUILTIN: &str = "builtin";
/// In a trial of a program that ends at once. The median of so many is steady to a tenth of a millisecond.
const EMPTY_TASKS: u64 = 100;
/// So that ranks that hang fail the benchmark.
const TIME_LIMIT: &str = "30s";

struct Library {
    name: &'static str,
    /// As in Debian's `mpicc.mpich`. It also names the program.
    suffix: &'static str,
    own_launcher: &'static str,
    protocol: &'static str,
    /// For a trial of about three seconds.
    tasks: u64,
}

static LIBRARIES: [Library; 2] = [
    Library { name: "MPICH", suffix: "mpich", own_launcher: "hydra", protocol: "PMI", tasks: 40 },
    Library { name: "Open MPI", suffix: "openmpi", own_launcher: "openmpi", protocol: "PMIx", tasks: 10 },
];

/// One `berth run` in each round. It has two CPUs and each task takes both, so they run one by one.
struct Trial {
    library: &'static Library,
    /// Without one, the tasks are plain ones.
    launcher: Option<&'static str>,
    /// Whether the program ends at once, before `MPI_Init`.
    is_empty: bool,
    tasks: u64,
}

/// Of one round of a trial. The first task pays for what a worker does only once, so the others are kept apart.
struct Times {
    first_ms: f64,
    median_ms: f64,
    /// From a task's end to the next one's start. A mean, since starts are recorded in whole milliseconds.
    gap_ms: f64,
    per_second: f64,
}

impl Trial {
    fn folder(&self, round: usize) -> String {
        let work = if self.is_empty { "empty" } else { "sum" };
        format!("{}-{}-{work}-{round}", self.library.suffix, self.launcher.unwrap_or("plain"))
    }

    /// A line of the script, to which `$BERTH` is the program.
    fn line(&self, round: usize, cpus: &str) -> String {
        let (folder, program, tasks) = (self.folder(round), self.library.suffix, self.tasks);
        let shape = self.launcher.map_or("--cores 2".into(), |name| format!("--ranks 2 --launcher {name}"));
        let argument = if self.is_empty { "empty" } else { "" };
        format!(
            "(mkdir {folder} && cd {folder} && \"$BERTH\" --dir state run --use-cpus {cpus} --smt {shape} \
             --array 1-{tasks} --time-limit {TIME_LIMIT} --max-fails 0 -- ../{program} {argument} >output 2>&1) \
             || {{ echo {folder}:; cat {folder}/output; exit 1; }} >&2"
        )
    }

    fn times(&self, workspace: &Workspace, round: usize) -> Result<Times> {
        let folder = self.folder(round);
        let ask = |words: &str| json(workspace.berth(&format!("--dir {folder}/state --json {words}")));
        let (list, launcher) = (ask("task list")?, ask("task info 1.1")?["launcher"].take());
        if launcher.as_str() != self.launcher {
            return Err(format!("{folder}: the launcher was {launcher}").into());
        }
        let is_clean = |task: &&Value| task["state"] == "succeeded" && task["attempts"] == 1;
        let mut spans = (list.as_array().into_iter().flatten().filter(is_clean))
            .map(|task| Ok((number(task, "started_at")? * 1e3, number(task, "wall_s")? * 1e3)))
            .collect::<Result<Vec<_>>>()?;
        if spans.len() as u64 != self.tasks {
            return Err(format!("{folder}: only {} tasks have succeeded at once", spans.len()).into());
        }
        spans.sort_by(|a, b| a.0.total_cmp(&b.0));
        let end = |(start, wall): (f64, f64)| start + wall;
        let (walls, others) = (spans[1..].iter().map(|(_, wall)| *wall), spans.len() - 1);
        let cycle_ms = (end(spans[others]) - end(spans[0])) / others as f64;
        Ok(Times {
            first_ms: spans[0].1,
            median_ms: Spread::from_iter(walls.clone()).median,
            gap_ms: cycle_ms - walls.sum::<f64>() / others as f64,
            per_second: 1e3 / cycle_ms,
        })
    }
}

/// The trials of one library.
struct Comparison {
    library: &'static Library,
    builtin: Trial,
    peers: Vec<Trial>,
    empty_plain: Trial,
    empty_builtin: Trial,
}

impl Comparison {
    fn new(workspace: &Workspace, library: &'static Library, has_slurm: bool) -> Self {
        let trial = |launcher, is_empty| {
            let tasks = workspace.size(if is_empty { EMPTY_TASKS } else { library.tasks }).max(2);
            Trial { library, launcher, is_empty, tasks }
        };
        let peers = [library.own_launcher].into_iter().chain(has_slurm.then_some("srun"));
        Self {
            library,
            builtin: trial(Some(BUILTIN), false),
            peers: peers.map(|name| trial(Some(name), false)).collect(),
            empty_plain: trial(None, true),
            empty_builtin: trial(Some(BUILTIN), true),
        }
    }

    /// Trials that are compared are neighbours, and every other round goes backwards.
    fn order(&self, round: usize) -> Vec<&Trial> {
        let mut trials = vec![&self.empty_plain, &self.empty_builtin, &self.builtin];
        trials.extend(&self.peers);
        if round % 2 == 1 {
            trials.reverse();
        }
        trials
    }

    fn report(&self, workspace: &Workspace, rounds: usize, table: &mut Table) -> Result<()> {
        let Library { name, protocol, .. } = self.library;
        let read = |trial: &Trial| -> Result<Vec<Times>> {
            (0..rounds).map(|round| trial.times(workspace, round)).collect()
        };
        let each = |all: &[Times], figure: fn(&Times) -> f64| Spread::from_iter(all.iter().map(figure));
        let paired = |ours: &[Times], theirs: &[Times], figure: fn(&Times, &Times) -> f64| {
            Spread::from_iter(ours.iter().zip(theirs).map(|(ours, theirs)| figure(ours, theirs)))
        };

        let builtin = read(&self.builtin)?;
        let what = format!("{name}: tasks of two ranks on two CPUs, with `{BUILTIN}`");
        table.add(Row::new(what, each(&builtin, |times| times.per_second), "a second"));
        for peer in &self.peers {
            let (launcher, times) = (peer.launcher.unwrap_or_default(), read(peer)?);
            let rate = each(&times, |times| times.per_second);
            table.add(Row::new(format!("… with `{launcher}`"), rate, "a second"));
            let ratio = paired(&builtin, &times, |ours, theirs| ours.per_second / theirs.per_second);
            let what = format!("… time ÷ that of `{BUILTIN}`: `{launcher}`");
            table.add(Row::new(what, ratio, "").target(Target::AtLeast(1.0)));
        }

        let (plain, ranks) = (read(&self.empty_plain)?, read(&self.empty_builtin)?);
        let what = format!("A program linked with {name} that ends at once, as a plain task");
        table.add(Row::new(what, each(&plain, |times| times.median_ms), "ms"));
        let added = paired(&ranks, &plain, |ranks, plain| ranks.median_ms - plain.median_ms);
        let what = format!("… what two ranks under `{BUILTIN}` add, with {protocol}");
        table.add(Row::new(what, added, "ms").target(Target::AtMost(5.0)));
        let added = paired(&ranks, &plain, |ranks, plain| ranks.first_ms - plain.first_ms);
        table.add(Row::new("… the same for a worker's first task", added, "ms"));
        for (kind, times) in [("plain tasks", &plain), ("tasks of two ranks", &ranks)] {
            let what = format!("… from one's end to the next one's start: {kind}");
            table.add(Row::new(what, each(times, |times| times.gap_ms), "ms"));
        }
        Ok(())
    }
}

pub fn measure(workspace: &Workspace, rounds: u32, table: &mut Table) -> Result<()> {
    let Some(cpus) = two_cpus(workspace)? else {
        table.note("The MPI rows are left out: two ranks need two CPUs.");
        return Ok(());
    };
    let lack = String::from_utf8(Command::new(SITE).arg("lacks").output()?.stdout)?;
    let (has_slurm, rounds) = (lack.is_empty(), rounds as usize);
    if !has_slurm {
        table.note(&format!("The rows of `srun` are left out: {}.", lack.trim()));
    }
    let mut comparisons = Vec::new();
    for library in &LIBRARIES {
        let compiler = format!("mpicc.{}", library.suffix);
        if timed(workspace.command(&compiler).arg("--version")).is_err() {
            table.note(&format!("The rows of {} are left out: `{compiler}` does not run.", library.name));
            continue;
        }
        let source = Path::new(SITE).with_file_name("mpi-task.c");
        timed(workspace.command(&compiler).arg(source).args(["-O2", "-o", library.suffix]))?;
        comparisons.push(Comparison::new(workspace, library, has_slurm));
    }

    let mut script = String::new();
    for round in 0..rounds {
        for trial in comparisons.iter().flat_map(|comparison| comparison.order(round)) {
            writeln!(script, "{}", trial.line(round, &cpus))?;
        }
    }
    fs::write(workspace.path("mpi-trials"), script)?;
    let mut site = workspace.command(SITE);
    site.args([if has_slurm { "slurm" } else { "plain" }, "mpi-trials"]).env("BERTH", workspace.program());
    if !site.status()?.success() {
        return Err("an MPI trial has failed".into());
    }
    comparisons.iter().try_for_each(|comparison| comparison.report(workspace, rounds, table))
}

/// As a list, and of two cores where there are as many.
fn two_cpus(workspace: &Workspace) -> Result<Option<String>> {
    let machine = json(workspace.berth("topo --json"))?;
    let allowed = machine["cpus"].as_array().into_iter().flatten().filter(|cpu| cpu["allowed"] == true);
    let [first, others @ ..] = &Vec::from_iter(allowed)[..] else { return Ok(None) };
    let second = others.iter().find(|cpu| cpu["core"] != first["core"]).or(others.first());
    Ok(second.map(|second| format!("{},{}", first["id"], second["id"])))
}
