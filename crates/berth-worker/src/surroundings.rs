//! What this process runs in: the allocations of batch systems, or a task of another Berth.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use berth_batch::{Allocation, Limit, Reading};
use berth_core::protocol::Leave;
use berth_core::time::{Allowance, Power};
use berth_host::{procfs, tag};
use berth_topo::{CpuSet, Machine};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use parking_lot::Mutex;

use crate::process::sys;

/// Controllers under load take seconds. Launches do not wait for this long.
const QUERY_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Surroundings {
    /// Innermost first. Inside a task there are none: its worker watches them, and thousands of
    /// tasks must not all ask the batch system.
    pub allocations: Vec<Allocation>,
    pub parent_end_ms: Option<u64>,
    /// The last good figures of each allocation.
    known: Mutex<Vec<Allowance>>,
}

/// One allocation's answer.
pub struct Answer<'a> {
    pub allocation: &'a Allocation,
    pub reading: Result<Reading, String>,
}

impl Surroundings {
    pub fn detect() -> Self {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        // Variables alone would not tell: `sbatch` in a task carries them into another allocation.
        let (allocations, parent_end_s) = match tag::is_inside_a_task() {
            true => {
                (Vec::new(), std::env::var("BERTH_DEADLINE").ok().and_then(|end| end.parse::<u32>().ok()))
            }
            false => (with_outer_slurm(variables.collect()), None),
        };
        let known = allocations
            .iter()
            .map(|one| one.first_guess().map(|guess| allowance(one, &guess)).unwrap_or_default());
        Self {
            known: Mutex::new(known.collect()),
            allocations,
            parent_end_ms: parent_end_s.map(|end_s| u64::from(end_s) * 1000),
        }
    }

    /// The same on every node of the allocation, such as `slurm 4711`.
    pub fn name(&self) -> Option<String> {
        let names = self.allocations.iter().map(|one| one.name());
        names.reduce(|inner, outer| format!("{inner} in {outer}"))
    }

    /// The tightest of what is known so far, for one node.
    pub fn allowance(&self) -> Option<Allowance> {
        self.known.lock().iter().copied().reduce(Allowance::within)
    }

    /// Asks every batch system. One that fails keeps its last figures.
    pub fn ask(&self) -> Vec<Answer<'_>> {
        let answers: Vec<Answer> = self
            .allocations
            .iter()
            .map(|allocation| Answer { allocation, reading: allocation.read(QUERY_TIMEOUT) })
            .collect();
        for (known, answer) in self.known.lock().iter_mut().zip(&answers) {
            if let Ok(reading) = &answer.reading {
                let new = allowance(answer.allocation, reading);
                *known = if reading.end == Limit::Unknown {
                    Allowance { end_ms: known.end_ms, lifetime: known.lifetime, ..new }
                } else {
                    new
                };
            }
        }
        answers
    }

    /// What a signal asks of a worker. Every batch system may send TERM, and USR1 is what users
    /// have it send as a warning.
    pub fn meaning(&self, signal: Signal) -> Leave {
        let ends = |one: &Allocation| {
            matches!(signal, Signal::SIGTERM | Signal::SIGUSR1) || one.end_signals().contains(&signal)
        };
        if signal != Signal::SIGINT && self.allocations.iter().any(ends) {
            Leave::CutOff
        } else {
            Leave::Stop
        }
    }
}

/// Flux takes Slurm's variables from what it starts. Its broker, an ancestor of ours, still has them.
fn with_outer_slurm(mut variables: BTreeMap<String, String>) -> Vec<Allocation> {
    if variables.contains_key("FLUX_URI") && !variables.contains_key("SLURM_JOB_ID") {
        let outer = procfs::ancestors(Pid::this())
            .map(procfs::variables)
            .find(|outer| outer.contains_key("SLURM_JOB_ID"));
        variables.extend(outer.into_iter().flatten().filter(|(name, _)| name.starts_with("SLURM")));
    }
    berth_batch::detect(&variables)
}

/// A CPU limit holds for all nodes together, and each gets an equal part.
fn allowance(allocation: &Allocation, reading: &Reading) -> Allowance {
    let nodes = || allocation.nodes().map_or(1, |nodes| nodes.len().max(1) as u32);
    Allowance {
        end_ms: if let Limit::Known(end) = reading.end { Some(unix_ms(end)) } else { None },
        is_unlimited: reading.end == Limit::Unlimited,
        lifetime: reading.lifetime,
        cpu_limit: reading.cpu_limit.map(|limit| limit / nodes()),
        cpu_used: reading.cpu_used.filter(|_| reading.cpu_limit.is_some()).map(|used| used / nodes()),
        power: reading.power.and_then(Power::new),
    }
}

pub fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// The CPUs to measure: one of each managed core, or any one for a machine that is only described.
pub fn benchmark_cpus(machine: &Machine) -> Vec<CpuSet> {
    if machine.described {
        vec![CpuSet::default()]
    } else {
        machine.cores().into_iter().map(|core| core.cpus).collect()
    }
}

/// Runs the benchmark on all these cores at once, since a full node is slower for each, and gives
/// the slowest.
pub fn measure_power(cores: &[CpuSet]) -> Option<Power> {
    std::thread::scope(|scope| {
        let measure = |cpus| {
            // Unbound, it still measures something.
            let _ = sys::set_affinity(cpus);
            berth_batch::power::measure()
        };
        let threads: Vec<_> = cores
            .iter()
            .filter_map(|cpus| std::thread::Builder::new().spawn_scoped(scope, move || measure(cpus)).ok())
            .collect();
        threads.into_iter().filter_map(|thread| Power::new(thread.join().ok()?)).min()
    })
}
