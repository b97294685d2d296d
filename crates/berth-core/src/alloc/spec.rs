//! What a user asked of a queue. None of it changes afterwards.

use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::Bytes;
use crate::time::Overrides;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum System {
    #[n(0)]
    Slurm,
    #[n(1)]
    Pbs,
}

impl System {
    /// As it stands in a worker's [`crate::protocol::Profile::allocation`].
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Spec {
    #[n(0)]
    pub system: System,
    /// Random. It tells this queue's jobs from those of other state folders.
    #[n(1)]
    pub tag: u32,
    #[n(2)]
    pub lifetime: Duration,
    #[n(3)]
    pub max_nodes: u32,
    /// An allocation has more only for an MPI task that needs them.
    #[n(4)]
    pub nodes_per_alloc: u32,
    /// How many allocations may wait at once.
    #[n(5)]
    pub backlog: u32,
    /// In node time, over the queue's whole life.
    #[n(6)]
    pub budget: Option<Duration>,
    /// Tasks that can start within this time on the nodes that there are cause no more.
    #[n(7)]
    pub max_wait: Duration,
    #[n(8)]
    pub idle_timeout: Duration,
    /// How long an allocation may run without a worker.
    #[n(9)]
    pub start_timeout: Duration,
    /// The time between two questions to the batch system, and the unit of the queue's other delays.
    #[n(10)]
    pub poll: Duration,
    /// What the workers' options say of their time.
    #[n(11)]
    pub overrides: Overrides,
    /// The names of the custom resources that the workers offer.
    #[n(12)]
    pub provides: Vec<String>,
    #[n(13)]
    pub script: Script,
}

/// What goes into a submission, and means nothing to the policy.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Script {
    /// For `sbatch` or `qsub`.
    #[n(0)]
    pub arguments: Vec<String>,
    /// What PBS is to give on each node, such as `ncpus=64:ngpus=4`.
    #[n(1)]
    pub chunk: Option<String>,
    #[n(2)]
    pub worker_flags: Vec<String>,
    #[n(3)]
    pub setup: Option<String>,
    #[n(4)]
    pub teardown: Option<String>,
    /// Where those two run.
    #[n(5)]
    pub folder: Option<Bytes>,
}

impl Spec {
    /// Slurm rounds time limits up to whole minutes.
    pub const LIFETIME_UNIT: Duration = Duration::from_secs(60);
    /// Only a test's private cluster would bear more questions than this allows.
    const SHORTEST_POLL: Duration = Duration::from_millis(100);
    /// A worker must stay long enough to be lent a task, and to be seen.
    const SHORTEST_STAY: Duration = Duration::from_secs(1);
    /// More than any cluster has.
    const MOST_NODES: u32 = 1_000_000;
    /// The longest time limit that Slurm can print.
    const LONGEST: Duration = Duration::from_secs(365 * 86_400);

    pub fn check(&self) -> Result<(), String> {
        let times = [
            ("--lifetime", self.lifetime, Self::SHORTEST_STAY),
            ("--idle-timeout", self.idle_timeout, Self::SHORTEST_STAY),
            ("--start-timeout", self.start_timeout, Self::SHORTEST_STAY),
            ("--poll", self.poll, Self::SHORTEST_POLL),
            ("--max-wait", self.max_wait, Duration::ZERO),
        ];
        for (flag, time, least) in times {
            if !(least..=Self::LONGEST).contains(&time) {
                return Err(format!("{flag} must be between {least:?} and 365d"));
            }
        }
        let counts = [
            ("--nodes-per-alloc", self.nodes_per_alloc),
            ("--max-nodes", self.max_nodes),
            ("--backlog", self.backlog),
        ];
        if let Some((flag, _)) = counts.iter().find(|(_, count)| !(1..=Self::MOST_NODES).contains(count)) {
            return Err(format!("{flag} must be between 1 and {}", Self::MOST_NODES));
        }
        if self.nodes_per_alloc > self.max_nodes {
            return Err(format!(
                "--nodes-per-alloc {} is more than --max-nodes {}",
                self.nodes_per_alloc, self.max_nodes
            ));
        }
        let shortest = self.lifetime.min(Self::LIFETIME_UNIT);
        if self.budget.is_some_and(|budget| budget < shortest * self.nodes_per_alloc) {
            return Err("--budget is too small for even one short allocation".into());
        }
        Ok(())
    }
}
