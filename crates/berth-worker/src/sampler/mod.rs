//! The thread that measures the node and the running tasks.
//!
//! It asks the lanes who is there and reads `/proc`. Nothing is done when a task starts or ends, so a
//! task that falls between two rounds costs nothing. Between rounds it glances at the memory of young
//! tasks, and of those with `--mem auto`.

mod budget;
mod cpus;
mod gpus;
mod memory;
mod task;
mod tree;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use berth_core::protocol::{Ticket, ToServer};
use berth_core::watch::{Sample, Share};
use berth_topo::{Core, CpuSet, Machine};

use self::budget::Budget;
use self::cpus::{CpuClock, Loads};
use self::gpus::GpuMeter;
pub use self::gpus::wake_nvidia_driver;
use self::task::{Look, Round, Watched};
use crate::hub::{Hub, Wish};
use crate::process::sys::own_cpu_time;
use crate::task::Presence;

/// The pause between rounds lies within these bounds.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// It is this many times the CPU time of a round, so sampling takes 0.5 % of a core at most.
const THRIFT: u32 = 200;
/// The kernel counts in hundredths of a second, so a shorter round would measure only noise.
const SHORTEST: Duration = Duration::from_millis(250);

/// The time between glances, and their thrift: they take another 0.25 % of a core at most.
const GLANCES: (Duration, u32) = (Duration::from_millis(250), 400);
/// And 2 % while a task has `--mem auto`, where they decide what starts and what is ended.
const CLOSE_GLANCES: (Duration, u32) = (Duration::from_millis(50), 50);
/// The most that one dear glance puts off the next, since a task may outgrow the node meanwhile.
const MOST_DEBT: Duration = Duration::from_secs(1);

/// More are dropped. The server repeats a pace that is not kept, and a sample is coming anyway.
pub const MOST_WISHES: usize = 4;

struct Sampler<'a> {
    hub: &'a Hub,
    managed: Vec<Core>,
    /// With `--smt`, a hardware thread counts as a core here too.
    all: Vec<Core>,
    node: CpuSet,
    clock: CpuClock,
    gpus: GpuMeter,
    tasks: HashMap<Ticket, Watched>,
    last_round: Instant,
    glances: Budget,
    close_glances: Budget,
}

pub fn run(hub: &Hub, machine: &Machine, wishes: &Receiver<Wish>) {
    let mut whole = machine.clone();
    whole.topology.allowed = whole.topology.cpus();
    let mut sampler = Sampler {
        hub,
        managed: machine.cores(),
        all: whole.cores(),
        node: whole.topology.allowed,
        gpus: GpuMeter::new(machine),
        clock: CpuClock::start(),
        tasks: HashMap::new(),
        last_round: Instant::now(),
        glances: Budget::default(),
        close_glances: Budget::default(),
    };
    let (mut pause, mut pace, mut unsent) = (PAUSE[0], Duration::ZERO, None);
    let mut next_glance = Instant::now();
    loop {
        let is_wanted = loop {
            let (now, next_round) = (Instant::now(), sampler.last_round + pause);
            match wishes.recv_timeout(next_round.min(next_glance).saturating_duration_since(now)) {
                Ok(Wish::Pace(new)) => pace = new,
                Ok(Wish::Now) => break true,
                Ok(Wish::Glance) => next_glance = next_glance.min(Instant::now() + CLOSE_GLANCES.0),
                Err(RecvTimeoutError::Timeout) if next_glance < next_round => next_glance = sampler.glance(),
                Err(RecvTimeoutError::Timeout) => break false,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        };
        while let Some(wait) = SHORTEST.checked_sub(sampler.last_round.elapsed()) {
            std::thread::sleep(wait.min(next_glance.saturating_duration_since(Instant::now())));
            if next_glance <= Instant::now() {
                next_glance = sampler.glance();
            }
        }
        let before = own_cpu_time();
        let mut sample = sampler.round();
        unsent.take().into_iter().for_each(|older| sample.absorb(older));
        if is_wanted || Duration::from_millis(sample.span_ms) >= pace {
            let message = ToServer::Sample(Box::new(sample), pace);
            hub.update(|worker, _| worker.handle_aside(&message));
        } else {
            unsent = Some(sample);
        }
        // One dear round, as when a large task's memory is first counted exactly, only doubles it.
        pause = (own_cpu_time().saturating_sub(before) * THRIFT).min(pause * 2).clamp(PAUSE[0], PAUSE[1]);
    }
}

impl<'a> Sampler<'a> {
    /// Watches exactly these tasks from now on. They share what `thrift` allows.
    fn enrol(&mut self, present: &[Presence], thrift: u32) -> Look<'a> {
        let (mut before, node) = (std::mem::take(&mut self.tasks), &self.hub.node);
        self.hub.update(|worker, _| {
            for task in present {
                let ticket = task.launch.ticket;
                let new = || Some(Watched::new(task, worker.held_by(ticket)?, node.binds));
                self.tasks.extend(before.remove(&ticket).or_else(new).map(|watched| (ticket, watched)));
            }
        });
        let thrift = thrift.saturating_mul(present.len() as u32);
        Look { orphans: node.orphans.by_task(), own_peak: &node.own_peak, thrift }
    }

    fn report_memory(&mut self) {
        let readings =
            self.tasks.iter_mut().filter_map(|(ticket, task)| Some((*ticket, task.memory.take()?)));
        self.hub.update(|worker, now| worker.handle_memory(readings, now));
    }

    /// Tells when the next is due.
    fn glance(&mut self) -> Instant {
        let (now, before) = (Instant::now(), own_cpu_time());
        let (is_close, due) = self.hub.memory_to_read();
        let (gap, thrift) = if is_close { CLOSE_GLANCES } else { GLANCES };
        if !due.is_empty() && !self.budget(is_close).is_spent(now) {
            let present = self.hub.roll_call();
            let look = self.enrol(&present, thrift);
            for task in present.iter().filter(|task| due.contains(&task.launch.ticket)) {
                self.tasks
                    .get_mut(&task.launch.ticket)
                    .into_iter()
                    .for_each(|watched| watched.glance(task, &look));
            }
            self.report_memory();
            let debt = own_cpu_time().saturating_sub(before) * thrift;
            self.budget(is_close).charge(if is_close { debt.min(MOST_DEBT) } else { debt }, now);
        }
        Instant::now() + gap
    }

    fn budget(&mut self, is_close: bool) -> &mut Budget {
        if is_close { &mut self.close_glances } else { &mut self.glances }
    }

    fn round(&mut self) -> Sample {
        let present = self.hub.roll_call();
        let (now, loads) = (Instant::now(), self.hub.node.binds.then(|| self.clock.lap()));
        let span = now - std::mem::replace(&mut self.last_round, now);
        let mut sample = Sample {
            span_ms: span.as_millis() as u64,
            node: self.node.clone(),
            loads: loads.as_ref().map(|loads| loads.percents(&self.node).into()),
            gpus: self.gpus.read(),
            ..Sample::default()
        };
        let look = self.enrol(&present, THRIFT);
        let round = Round { span, loads: loads.as_ref(), gpus: &sample.gpus, look };
        let mut news = Vec::new();
        for task in &present {
            let Some(watched) = self.tasks.get_mut(&task.launch.ticket) else { continue };
            let (used, findings) = watched.measure(task, &round);
            news.extend(findings.map(|findings| (task.launch.ticket, findings)));
            sample.totals.assigned += used.cores;
            *sample.jobs.entry(used.job).or_default() += used.cores;
            sample.assigned.extend(used.cpus.iter());
            sample.tasks.push(used);
        }
        self.report_memory();
        self.hub.update(|worker, now| {
            news.into_iter().for_each(|(ticket, findings)| worker.handle_findings(ticket, findings, now))
        });
        self.sum_up(&mut sample, loads.as_ref());
        sample.tasks.sort_by_cached_key(|task| (task.cpus.first(), task.job, task.index));
        sample.tasks.truncate(Sample::MOST_TASKS);
        sample
    }

    fn sum_up(&self, Sample { totals, gpus, tasks, .. }: &mut Sample, loads: Option<&Loads>) {
        let of_tasks = totals.assigned.used;
        let share = |cores: &[Core]| Share {
            held: cores.len() as f32,
            used: loads.map_or(of_tasks, |loads| loads.busy_cores(cores.iter().map(|core| &core.cpus))),
        };
        (totals.managed, totals.all) = (share(&self.managed), share(&self.all));
        let held = gpus.iter().filter(|gpu| tasks.iter().any(|task| task.gpus.contains(&gpu.token)));
        for percent in held.filter_map(|gpu| gpu.percent) {
            totals.gpus += Share { held: 1.0, used: f32::from(percent) / 100.0 };
        }
    }
}
