//! What a worker tells the process that starts its ranks, and hears back. Both are files in the task's private folder.

use std::io;
use std::os::fd::RawFd;
use std::path::Path;
use std::time::Duration;

use berth_core::gang::Builtin;
use berth_core::watch::Fault;
use minicbor::{Decode, Encode};

const PLAN: &str = "plan";
const FAULT: &str = "fault";

#[derive(Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub key: u64,
    /// Each node's host, and how many ranks it has.
    #[n(1)]
    pub nodes: Vec<(String, u32)>,
    #[n(2)]
    pub position: usize,
    #[n(3)]
    pub grace: Duration,
    #[n(4)]
    pub labels: bool,
    #[n(5)]
    pub builtin: Option<Builtin>,
    /// The addresses of its parent, and the socket at which its children call.
    #[n(6)]
    pub parent: Vec<String>,
    #[n(7)]
    pub listener: Option<RawFd>,
    /// Another node may then start much later.
    #[n(8)]
    pub is_staged: bool,
}

impl Plan {
    pub fn write(&self, folder: &Path) -> io::Result<()> {
        std::fs::write(folder.join(PLAN), berth_core::encode(self))
    }

    pub(super) fn read(folder: &Path) -> Option<Self> {
        minicbor::decode(&std::fs::read(folder.join(PLAN)).ok()?)
            .ok()
            .filter(|plan: &Self| plan.position < plan.nodes.len())
    }

    pub(super) fn ranks_of(&self, node: usize) -> std::ops::Range<u32> {
        let first = self.nodes[..node].iter().map(|(_, ranks)| ranks).sum();
        first..first + self.nodes[node].1
    }

    pub(super) fn size(&self) -> u32 {
        self.ranks_of(self.nodes.len() - 1).end
    }

    /// Of the task's world, for MPI libraries.
    pub(super) fn name(&self) -> String {
        format!("berth-{:016x}", self.key)
    }
}

pub(super) fn leave_fault(folder: &Path, fault: &Fault) {
    // The exit code still tells that the task has failed.
    let _ = std::fs::write(folder.join(FAULT), berth_core::encode(fault));
}

pub fn fault_in(folder: &Path) -> Option<Fault> {
    minicbor::decode(&std::fs::read(folder.join(FAULT)).ok()?).ok()
}
