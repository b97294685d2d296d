//! Which processes are a running task's.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_core::worker::Launch;
use nix::unistd::Pid;

use crate::hub::Hub;
use crate::mpi::guests::Guests;
use crate::process::orphans::Tag;
use crate::process::tree;
use crate::sampler::GpuTime;

#[derive(Clone)]
pub struct Presence {
    pub launch: Arc<Launch>,
    pub started: Instant,
    /// Only for a task with GPUs.
    pub gpu_time: Option<Arc<GpuTime>>,
    /// The process that we started, until it is reaped. Where a launcher on another node starts
    /// this node's ranks, there is none.
    pub(super) first: Option<Pid>,
    /// The process group that it led.
    pub(super) group: Option<Pid>,
    pub(super) tag: Tag,
    pub(super) guests: Option<Arc<Guests>>,
}

impl Presence {
    /// Parents come before their children.
    pub fn processes(&self, hub: &Hub) -> Vec<Pid> {
        let mut all = tree::with_descendants(
            self.first.into_iter().chain(hub.orphans.of(self.tag, self.group)).collect(),
        );
        add_new(&mut all, self.guests.iter().flat_map(|guests| guests.trees()).flatten());
        all
    }

    /// Where a walk of its processes starts, given all tasks' orphans; and its ranks, if it has such.
    pub fn roots(&self, orphans: &BTreeMap<Tag, Vec<Pid>>) -> (Vec<Pid>, Option<Vec<Pid>>) {
        let own = self.first.iter().chain(orphans.get(&self.tag).into_iter().flatten());
        (own.copied().collect(), self.guests.as_ref().map(|guests| guests.firsts()))
    }

    /// The processes of each rank on this node. A task without ranks counts as one.
    pub fn by_rank(&self, hub: &Hub) -> Vec<Vec<Pid>> {
        self.guests.as_ref().map_or_else(|| vec![self.processes(hub)], |guests| guests.trees())
    }
}

pub(super) fn add_new(all: &mut Vec<Pid>, more: impl IntoIterator<Item = Pid>) {
    for pid in more {
        if !all.contains(&pid) {
            all.push(pid);
        }
    }
}
