//! How much of the core-time that is held ends as finished work, and how long a run's tail is.
//!
//! A trial is one command line. [`real`] runs it with tasks that sleep, and [`simulated`] gives the job that it
//! describes to the state machines.

mod real;
mod simulated;
mod tasks;
mod workloads;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use self::tasks::{Tasks, Workload};
use crate::Result;
use crate::table::Table;
use crate::workspace::Workspace;

/// In percentage points, below ignoring the deadline.
const MOST_LOSS: f64 = 1.0;
/// In percent, where something tells a task's duration.
const LEAST_WHEN_TOLD: f64 = 95.0;
const MOST_OVER_BOUND: f64 = 1.1;

/// Real runs only sleep, so this many fit on two cores.
const SIDE_BY_SIDE: usize = 18;

#[derive(Clone, Copy)]
struct Setting {
    title: &'static str,
    is_real: bool,
    workers: u64,
    cores_each: u64,
    /// The workloads' durations are stretched in proportion.
    lifetime: Duration,
    seeds: u64,
    /// With known durations the share hardly varies, and a simulated hour of their many requests is slow.
    seeds_when_known: u64,
}

const SIMULATED: Setting = Setting {
    title: "Simulated, 64 cores for 40 s",
    is_real: false,
    workers: 1,
    cores_each: 64,
    lifetime: workloads::LIFETIME,
    seeds: 20,
    seeds_when_known: 20,
};
const AN_HOUR: Setting = Setting {
    title: "Simulated, an allocation of 8 × 16 cores for an hour",
    workers: 8,
    cores_each: 16,
    lifetime: Duration::from_secs(3600),
    seeds: 4,
    seeds_when_known: 1,
    ..SIMULATED
};
const REAL: Setting =
    Setting { title: "Real processes, 64 cores for 40 s", is_real: true, seeds: 3, ..SIMULATED };

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    /// With no estimates.
    Berth,
    /// Not told of the deadline, in the given order, and killed when the time is up.
    IgnoringDeadline,
    /// Each task states its duration.
    KnownDurations,
    NoDeadline,
    NoDeadlineGivenOrder,
}

impl Variant {
    fn knows_deadline(self) -> bool {
        matches!(self, Self::Berth | Self::KnownDurations)
    }
}

struct Trial {
    setting: Setting,
    variant: Variant,
    tasks: Tasks,
}

/// What came of a trial.
#[derive(Clone, Copy)]
struct Tally {
    finished_core_s: f64,
    /// From the first worker's joining until the last has left or was killed.
    held_s: f64,
    /// Of its tasks. It is known only if all have finished.
    longest_s: f64,
}

impl Setting {
    fn cores(&self) -> u64 {
        self.workers * self.cores_each
    }

    fn topology(&self) -> String {
        format!("core:{} pu:1", self.cores_each)
    }

    fn percent_finished(&self, tally: &Tally) -> f64 {
        100.0 * tally.finished_core_s / (tally.held_s * self.cores() as f64)
    }

    fn over_lower_bound(&self, tally: &Tally) -> f64 {
        tally.held_s / tally.longest_s.max(tally.finished_core_s / self.cores() as f64)
    }
}

pub fn with_real_processes(workspace: &Workspace, table: &mut Table) -> Result<()> {
    measure(workspace, REAL, table)
}

pub fn in_simulation(workspace: &Workspace, table: &mut Table) -> Result<()> {
    measure(workspace, SIMULATED, table)
}

pub fn for_a_simulated_hour(workspace: &Workspace, table: &mut Table) -> Result<()> {
    measure(workspace, AN_HOUR, table)
}

pub fn measure_all(workspace: &Workspace, table: &mut Table) -> Result<()> {
    [SIMULATED, AN_HOUR, REAL].into_iter().try_for_each(|setting| measure(workspace, setting, table))
}

fn measure(workspace: &Workspace, setting: Setting, table: &mut Table) -> Result<()> {
    let setting = Setting { seeds: workspace.size(setting.seeds).max(1), ..setting };
    let missed = |is_missed: bool| if is_missed { ", **missed**" } else { "" };
    let title = format!("{}, {} seeds", setting.title, setting.seeds);

    let variants = [Variant::Berth, Variant::IgnoringDeadline, Variant::KnownDurations];
    table.begin(&[
        &title,
        "Target",
        "Berth",
        "Ignoring the deadline",
        "Known durations",
        "Time that Berth held",
    ]);
    for (workload, tallies) in try_all(workspace, setting, workloads::TOO_MANY, variants)? {
        let held = mean(&tallies[0], |tally| 100.0 * tally.held_s / setting.lifetime.as_secs_f64());
        let [berth, ignoring, known] =
            tallies.map(|each| mean(&each, |tally| setting.percent_finished(tally)));
        let least = (ignoring - MOST_LOSS).max(if workload.is_told { LEAST_WHEN_TOLD } else { 0.0 });
        println!(
            "| {} | ≥ {least:.1} % | {berth:.1} %{} | {ignoring:.1} % | {known:.1} % | {held:.0} % |",
            workload.name,
            missed(berth < least)
        );
    }

    let variants = [Variant::NoDeadline, Variant::NoDeadlineGivenOrder];
    table.begin(&["The same with no deadline: time ÷ lower bound", "Target", "Berth", "`--order given`"]);
    for (workload, tallies) in try_all(workspace, setting, workloads::LONG_TAILED, variants)? {
        let [berth, given] = tallies.map(|each| mean(&each, |tally| setting.over_lower_bound(tally)));
        println!(
            "| {} | ≤ {MOST_OVER_BOUND} | {berth:.3}{} | {given:.3} |",
            workload.name,
            missed(berth > MOST_OVER_BOUND)
        );
    }
    Ok(())
}

fn mean(tallies: &[Tally], figure: impl Fn(&Tally) -> f64) -> f64 {
    tallies.iter().map(figure).sum::<f64>() / tallies.len() as f64
}

/// For each of its variants, a tally for each seed.
type Tried<'a, const N: usize> = (&'a Workload, [Vec<Tally>; N]);

fn try_all<'a, const N: usize>(
    workspace: &Workspace,
    setting: Setting,
    workloads: &'a [Workload],
    variants: [Variant; N],
) -> Result<Vec<Tried<'a, N>>> {
    let stretch = setting.lifetime.div_duration_f64(workloads::LIFETIME);
    let mut trials = Vec::new();
    for position in 0..workloads.len() {
        for seed in 0..setting.seeds {
            let is_tried = |variant: &usize| {
                variants[*variant] != Variant::KnownDurations || seed < setting.seeds_when_known
            };
            trials.extend((0..N).filter(is_tried).map(|variant| (position, seed, variant)));
        }
    }
    let run = |number: usize| {
        let (position, seed, variant) = trials[number];
        let tasks = workloads[position].draw(seed, setting.cores(), stretch);
        let trial = Trial { setting, variant: variants[variant], tasks };
        let tally =
            if setting.is_real { real::run(workspace, &trial) } else { simulated::run(workspace, &trial) };
        tally.map_err(|error| format!("{}, seed {seed}: {error}", workloads[position].name).into())
    };
    // Runs that began together would also launch their first tasks and end together, and slow each other.
    let (threads, stagger) = match setting.is_real {
        true => (SIDE_BY_SIDE, setting.lifetime / SIDE_BY_SIDE as u32),
        false => (std::thread::available_parallelism()?.get(), Duration::ZERO),
    };
    let mut rows = Vec::from_iter(workloads.iter().map(|workload| (workload, [const { Vec::new() }; N])));
    for (number, tally) in side_by_side(trials.len(), threads, stagger, run)? {
        let (position, _, variant) = trials[number];
        rows[position].1[variant].push(tally);
    }
    Ok(rows)
}

/// Runs the trials with numbers below `count`. None starts after one has failed.
fn side_by_side(
    count: usize,
    threads: usize,
    stagger: Duration,
    run: impl Fn(usize) -> Result<Tally> + Sync,
) -> Result<Vec<(usize, Tally)>> {
    let next = AtomicUsize::new(0);
    let take_turns = |delay| -> Result<Vec<_>> {
        std::thread::sleep(delay);
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        let tallies = numbers.take_while(|number| *number < count).map(|number| Ok((number, run(number)?)));
        tallies.collect::<Result<_>>().inspect_err(|_| next.store(count, Ordering::Relaxed))
    };
    std::thread::scope(|scope| {
        let spawn = |thread| scope.spawn(move || take_turns(stagger * thread as u32));
        let mut all = Vec::new();
        for thread in Vec::from_iter((0..threads).map(spawn)) {
            all.extend(thread.join().map_err(|_| "a trial has panicked")??);
        }
        Ok(all)
    })
}
