//! The thread that measures the node and the running tasks.
//!
//! It asks the lanes who is there and reads `/proc`. Nothing is done when a task starts or ends, so a
//! task that falls between two rounds costs nothing.

mod cpus;
mod gpus;
mod task;
mod tree;

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use berth_core::protocol::{Ticket, ToServer};
use berth_core::watch::{Sample, Share};
use berth_topo::{Core, CpuSet, Machine};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use self::cpus::{CpuClock, Loads};
use self::gpus::GpuMeter;
pub use self::gpus::wake_nvidia_driver;
use self::task::{Round, Watched};
use crate::hub::Hub;

/// The pause between rounds lies within these bounds.
const PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// It is this many times the CPU time of a round, so sampling takes 0.5 % of a core at most.
const THRIFT: u32 = 200;
/// The kernel counts in hundredths of a second, so a shorter round would measure only noise.
const SHORTEST: Duration = Duration::from_millis(250);

/// More are dropped. The server repeats a pace that is not kept, and a sample is coming anyway.
pub const MOST_WISHES: usize = 4;

/// What the server asks for.
pub enum Wish {
    /// Send a sample only this often, as the mean of the rounds between.
    Pace(Duration),
    Now,
}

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
    };
    let (mut pause, mut pace, mut unsent, mut spent) = (PAUSE[0], Duration::ZERO, None, own_cpu_time());
    loop {
        let is_wanted = loop {
            match wishes.recv_timeout(pause.saturating_sub(sampler.last_round.elapsed())) {
                Ok(Wish::Pace(new)) => pace = new,
                Ok(Wish::Now) => break true,
                Err(RecvTimeoutError::Timeout) => break false,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        };
        std::thread::sleep(SHORTEST.saturating_sub(sampler.last_round.elapsed()));
        let mut sample = sampler.round();
        unsent.take().into_iter().for_each(|older| sample.absorb(older));
        if is_wanted || Duration::from_millis(sample.span_ms) >= pace {
            let message = ToServer::Sample(Box::new(sample), pace);
            hub.update(|worker, _| worker.handle_aside(&message));
        } else {
            unsent = Some(sample);
        }
        // One dear round, as when a large task's memory is first counted exactly, only doubles it.
        let before = std::mem::replace(&mut spent, own_cpu_time());
        pause = (spent.saturating_sub(before) * THRIFT).min(pause * 2).clamp(PAUSE[0], PAUSE[1]);
    }
}

fn own_cpu_time() -> Duration {
    let used = getrusage(UsageWho::RUSAGE_THREAD).map(|used| used.user_time() + used.system_time());
    Duration::from_micros(used.map_or(0, |time| time.num_microseconds() as u64))
}

impl Sampler<'_> {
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
        let mut before = std::mem::take(&mut self.tasks);
        self.hub.update(|worker, _| {
            for task in &present {
                let ticket = task.launch.ticket;
                let new = || Some(Watched::new(task, worker.held_by(ticket)?, self.hub.node.binds));
                self.tasks.extend(before.remove(&ticket).or_else(new).map(|watched| (ticket, watched)));
            }
        });

        let orphans = self.hub.node.orphans.by_task();
        let round = Round { span, loads: loads.as_ref(), gpus: &sample.gpus, orphans: &orphans };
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
