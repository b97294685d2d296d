//! Whether all workers have come, and whether they hold what the batch system has granted.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_batch::{Allocation, Grant};
use berth_core::protocol::Profile;
use berth_spec::words::{count, number};

use crate::options::MachineOptions;

/// Launchers reach thousands of nodes well within this.
const PATIENCE: Duration = Duration::from_secs(30);
/// Work that took less may be over before the last worker has started.
const SHORT_WORK: Duration = Duration::from_secs(5);

/// What workers have between them.
#[derive(Clone, Copy, Default)]
pub struct Holdings {
    pub cores: u64,
    pub threads: u64,
    pub gpus: u64,
}

/// The check of holdings against an allocation.
pub struct GrantCheck {
    allocation: Allocation,
    is_for_all_nodes: bool,
    counts_threads: bool,
}

impl GrantCheck {
    /// None outside an allocation, and for a user who has said which part of it to use.
    pub fn new(
        allocation: Option<&Allocation>,
        machine: &MachineOptions,
        is_for_all_nodes: bool,
    ) -> Option<Self> {
        let allocation = allocation.filter(|_| !machine.is_narrowed())?.clone();
        Some(Self { allocation, is_for_all_nodes, counts_threads: machine.counts_threads() })
    }

    /// A warning, if they differ. This may ask the batch system.
    pub fn compare(&self, held: Holdings) -> Option<String> {
        let grant =
            if self.is_for_all_nodes { self.allocation.grant() } else { self.allocation.grant_here() }?;
        let (granted, has, advice) = difference(grant, held, self.counts_threads)?;
        let (place, holder) = if self.is_for_all_nodes {
            ("", "the workers hold")
        } else {
            (" on this node", "the worker holds")
        };
        Some(format!("{} has granted {granted}{place}, but {holder} {has}; {advice}", self.allocation.name()))
    }
}

/// A site may count cores or hardware threads as CPUs, so any figure between the two agrees.
fn difference(grant: Grant, held: Holdings, counts_threads: bool) -> Option<(String, String, &'static str)> {
    let least_cpus = if grant.is_exclusive || counts_threads { 0 } else { held.cores };
    let cpus = grant.cpus.filter(|cpus| !(least_cpus..=held.threads).contains(cpus));
    let gpus = grant.gpus.filter(|gpus| *gpus > held.gpus || (*gpus < held.gpus && !grant.is_exclusive));
    let threads = if held.threads > held.cores {
        format!(" with {} threads", number(held.threads))
    } else {
        String::new()
    };
    let (granted, has): (Vec<_>, Vec<_>) = (cpus
        .map(|cpus| (count(cpus, "CPU"), count(held.cores, "core") + &threads)))
    .into_iter()
    .chain(gpus.map(|gpus| (count(gpus, "GPU"), count(held.gpus, "GPU"))))
    .unzip();
    let advice = match cpus > Some(held.threads) || gpus > Some(held.gpus) {
        true => "the rest stays idle, and `berth topo` on a node shows what may be used there",
        false if cpus.is_some() => "tasks may disturb other users' jobs unless --use-cpus names yours",
        false => "tasks may disturb other users' jobs unless CUDA_VISIBLE_DEVICES or its like names yours",
    };
    (!granted.is_empty()).then(|| (granted.join(" and "), has.join(" and "), advice))
}

/// Counts the workers that were started. Whatever it has to say, it says once.
pub struct Attendance {
    expected: usize,
    joined: BTreeMap<u64, Profile>,
    check: Option<GrantCheck>,
    /// Where those that do not come have written why, if not to our own errors.
    logs: Option<String>,
    since: Instant,
    has_warned: bool,
}

impl Attendance {
    pub fn new(expected: usize, check: Option<GrantCheck>, logs: Option<String>) -> Self {
        Self { expected, joined: BTreeMap::new(), check, logs, since: Instant::now(), has_warned: false }
    }

    pub fn expected(&self) -> usize {
        self.expected
    }

    pub fn is_complete(&self) -> bool {
        self.joined.len() >= self.expected
    }

    pub fn profiles(&self) -> impl Iterator<Item = &Profile> + Clone {
        self.joined.values()
    }

    /// Gives a warning if this one was the last, and they do not hold what was granted.
    pub fn enter(&mut self, profile: &Profile) -> Option<String> {
        self.joined.entry(profile.token).or_insert_with(|| profile.clone());
        let is_complete = self.is_complete();
        let check = self.check.take_if(|_| is_complete)?;
        check.compare(self.profiles().fold(Holdings::default(), |sum, profile| Holdings {
            cores: sum.cores + profile.capacity.cores.whole(),
            threads: sum.threads + profile.cpus.len() as u64,
            gpus: sum.gpus + profile.capacity.gpus.whole(),
        }))
    }

    /// When [`Self::missing`] is worth asking.
    pub fn patience_left(&self) -> Option<Duration> {
        (!self.is_complete() && !self.has_warned).then(|| PATIENCE.saturating_sub(self.since.elapsed()))
    }

    /// At the end. Gives a warning if some have never come, unless they may have had no time to.
    pub fn close(&mut self, has_work_left: bool) -> Option<String> {
        (has_work_left || self.since.elapsed() > SHORT_WORK).then(|| self.missing()).flatten()
    }

    pub fn missing(&mut self) -> Option<String> {
        self.patience_left()?;
        self.has_warned = true;
        let logs = self.logs.as_ref().map(|logs| format!("; see {logs}")).unwrap_or_default();
        let (joined, all) = (self.joined.len(), count(self.expected as u64, "worker"));
        Some(format!("only {joined} of {all} joined, so the other nodes are idle{logs}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_agrees_with_any_figure_between_cores_and_threads() {
        let held = Holdings { cores: 8, threads: 16, gpus: 2 };
        let differ = |cpus, gpus, is_exclusive, smt| {
            difference(Grant { cpus, gpus, is_exclusive }, held, smt)
                .map(|(granted, has, _)| format!("{granted} / {has}"))
        };
        assert_eq!(differ(Some(8), Some(2), false, false), None);
        assert_eq!(differ(Some(16), None, false, false), None);
        assert_eq!(differ(Some(4), Some(1), true, false), None);
        assert_eq!(differ(Some(4), None, false, true), None);
        assert_eq!(differ(Some(4), Some(2), false, false).unwrap(), "4 CPUs / 8 cores with 16 threads");
        assert_eq!(differ(None, Some(0), false, false).unwrap(), "0 GPUs / 2 GPUs");
        assert_eq!(
            differ(Some(32), Some(4), true, true).unwrap(),
            "32 CPUs and 4 GPUs / 8 cores with 16 threads and 2 GPUs"
        );
    }
}
