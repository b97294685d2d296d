//! What one task has done from one round to the next.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use berth_core::job::Bind;
use berth_core::watch::{Finding, Given, GpuUse, Judge, Reading, Share, TaskUse};
use berth_core::worker::MemoryReading;
use berth_topo::{CpuSet, GpuToken, Resources};
use nix::unistd::Pid;

use super::cpus::Loads;
use super::memory::Gauges;
use super::tree::{self, Depth, Tree};
use crate::process::peak::OwnPeak;
use crate::task::Presence;
use berth_host::tag::Tag;

/// The kernel brings a process's times up to date only every few milliseconds. For a task younger
/// than this, the load of its CPUs says more.
const MEASURABLE: Duration = Duration::from_millis(100);
/// A thread is busy if it runs, or waits to, for this share of the time.
const BUSY_SHARE: f32 = 0.7;
/// A thread that has hardly run says little about how long others wait.
const MOST_SLOWDOWN: f32 = 8.0;
/// As much of a name as a screen shows.
const NAME_CHARS: usize = 24;

/// What is the same for all tasks.
pub struct Round<'a> {
    pub span: Duration,
    pub loads: Option<&'a Loads>,
    pub gpus: &'a [GpuUse],
    pub look: Look<'a>,
}

/// As much of that as reading memory takes.
pub struct Look<'a> {
    pub orphans: BTreeMap<Tag, Vec<Pid>>,
    pub own_peak: &'a OwnPeak,
    /// See [`Gauges::read`].
    pub thrift: u32,
}

pub struct Watched {
    judge: Judge,
    is_bound: bool,
    gpus_held: f64,
    /// A device that several ranks share is here once for each.
    gpu_shares: Vec<GpuToken>,
    last_look: Instant,
    cpu_us: u64,
    has_dipped: bool,
    /// Set for a call until we know how much its interpreter had run before.
    lacks_baseline: bool,
    /// Each thread's time running and waiting.
    threads: HashMap<Pid, [u64; 2]>,
    gauges: Gauges,
    /// Until the state machine is told.
    pub memory: Option<MemoryReading>,
}

impl Watched {
    pub fn new(
        Presence { launch, started, is_warm, .. }: &Presence,
        held: &Resources,
        is_real: bool,
    ) -> Self {
        let program = &launch.batch.step.program;
        let given = Given {
            cores: held.cores.as_f64() as f32,
            cpus: launch.placement.cpus(),
            threads_per_core: program.threads_per_core,
            gpus: launch.placement.gpus.clone(),
            // To outgrow Berth's own guess is no fault of the task's.
            memory_bytes: if launch.batch.step.plan.learns_memory() { 0 } else { held.memory_bytes },
            ranks: launch.ranks.as_ref().map(|ranks| ranks.placements.len() as u32),
            is_real,
        };
        let placements =
            launch.ranks.as_ref().map_or(std::slice::from_ref(&launch.placement), |ranks| &ranks.placements);
        Self {
            gpus_held: held.gpus.as_f64(),
            gpu_shares: placements.iter().flat_map(|placement| placement.gpus.clone()).collect(),
            judge: Judge::new(given),
            is_bound: is_real && program.bind != Bind::None,
            last_look: *started,
            cpu_us: 0,
            has_dipped: false,
            lacks_baseline: *is_warm,
            threads: HashMap::new(),
            gauges: Gauges::default(),
            memory: None,
        }
    }

    /// Reads only its memory.
    pub fn glance(&mut self, task: &Presence, look: &Look) {
        self.walk(task, look, Depth::Processes);
    }

    fn walk(&mut self, task: &Presence, look: &Look, depth: Depth) -> Tree {
        let (roots, ranks) = task.roots(&look.orphans);
        let tree = tree::walk(&roots, ranks.as_deref(), depth);
        self.memory = Some(self.gauges.read(&tree.processes, look.own_peak, look.thrift));
        tree
    }

    /// Also gives the task's findings, if there is news among them.
    pub fn measure(&mut self, task: &Presence, round: &Round) -> (TaskUse, Option<Vec<Finding>>) {
        let is_baseline = std::mem::take(&mut self.lacks_baseline);
        if is_baseline {
            let tree = self.walk(task, &round.look, Depth::Threads);
            self.read_threads(&tree, round.span.as_secs_f32(), &task.launch.placement.cores);
            self.last_look = Instant::now();
        }
        let (launch, given) = (&task.launch, self.judge.given());
        let (step, cores) = (&launch.batch.step, &launch.placement.cores);
        let mut used = TaskUse {
            job: launch.batch.loan.step.job,
            index: launch.ticket.index,
            number: step.number(launch.ticket.index),
            name: step.name.as_ref().map(|name| name.chars().take(NAME_CHARS).collect()),
            cpus: given.cpus.clone(),
            is_bound: self.is_bound,
            gpus: given.gpus.clone(),
            cores: Share { held: given.cores, used: 0.0 },
            seen_ms: round.span.as_millis() as u64,
            ..TaskUse::default()
        };
        let loads = round.loads.filter(|_| self.is_bound);
        if is_baseline || task.started.elapsed() < MEASURABLE {
            let busy = loads.map_or(0.0, |loads| loads.busy_cores(cores.iter()));
            used.cores.used = busy * given.cores / cores.len().max(1) as f32;
            return (used, None);
        }

        let (tree, now) = (self.walk(task, &round.look, Depth::Threads), Instant::now());
        let span = now - std::mem::replace(&mut self.last_look, now);
        let (mut reading, ran_cores) = self.read_threads(&tree, span.as_secs_f32(), cores);
        // The loads must be of the task's own time, and of cores that it has to itself.
        let is_alone = used.cores.held >= cores.len() as f32 && span >= round.span.mul_f32(0.9);
        if let Some(loads) = loads.filter(|_| is_alone) {
            reading.foreign_cores = loads.sum(&used.cpus) - ran_cores;
        }
        reading.memory_bytes = self.memory.map_or(0, |memory| memory.used_bytes);
        let percent = |token: &GpuToken| round.gpus.iter().find(|gpu| gpu.token == *token)?.percent;
        reading.gpu_percents = used.gpus.iter().map(percent).collect();
        if let Some(time) = &task.gpu_time {
            time.add(span, self.gpus_held, &self.gpu_shares, round.gpus);
        }

        let findings = self.judge.hear(&reading);
        (used.cores.used, used.threads) = (ran_cores, tree.threads.len() as u32);
        (used.strays, used.memory_bytes) = (reading.strays, reading.memory_bytes);
        used.findings = self.judge.kinds();
        (used, findings)
    }

    /// Also gives how many cores' worth of time the task has had.
    fn read_threads(&mut self, tree: &Tree, span_s: f32, cores: &[CpuSet]) -> (Reading, f32) {
        let mut reading = Reading { span_s, ..Reading::default() };
        let (mut ran, mut waited, mut busy_cpus) = (0.0, 0.0, CpuSet::default());
        let (before, own) = (std::mem::take(&mut self.threads), &self.judge.given().cpus);
        for thread in &tree.threads {
            let (times, before) =
                ([thread.run_ns, thread.wait_ns], before.get(&thread.tid).unwrap_or(&[0; 2]));
            let [run, wait] =
                [0, 1].map(|which| times[which].saturating_sub(before[which]) as f32 / 1e9 / span_s);
            (ran, waited) = (ran + run, waited + wait);
            self.threads.insert(thread.tid, times);
            let Some(mask) = &thread.mask else { continue };
            if run + wait >= BUSY_SHARE {
                reading.busy_threads += 1;
                busy_cpus.extend(mask.iter());
            }
            if self.is_bound && mask != own {
                reading.strays.extend(mask.difference(own).iter());
            }
        }
        if self.is_bound && reading.strays.is_empty() {
            let room = cores.iter().filter(|core| core.intersects(&busy_cpus)).count();
            reading.room = (1..cores.len()).contains(&room).then_some(room as u32);
        }
        // Processes that came and went are only in the tree's sum. They will have waited as the others did.
        let all_ran = (self.cpu_since_us(tree.cpu_us) as f32 / 1e6 / span_s).max(ran);
        let slowdown = if ran > 0.0 { 1.0 + waited / ran } else { 1.0 };
        reading.wanted_cores = ran + waited + (all_ran - ran) * slowdown.min(MOST_SLOWDOWN);
        (reading, all_ran)
    }

    /// The sum falls for one round if a child was missed, and for good if nobody waited for it.
    fn cpu_since_us(&mut self, cpu_us: u64) -> u64 {
        self.has_dipped = cpu_us < self.cpu_us && !self.has_dipped;
        let before = self.cpu_us;
        self.cpu_us = if self.has_dipped { before } else { cpu_us };
        self.cpu_us.saturating_sub(before)
    }
}
