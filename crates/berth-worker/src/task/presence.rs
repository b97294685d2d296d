//! Which processes are a running task's. This is how a task is contained: by descent, and by its tag.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_core::worker::Launch;
use berth_host::procfs;
use berth_host::tag::Tag;
use nix::unistd::Pid;

use super::gpu_time::GpuTime;
use crate::node::Node;
use crate::process::tree;
use crate::ranks::rendezvous::Rendezvous;

#[derive(Clone)]
pub struct Presence {
    pub launch: Arc<Launch>,
    pub started: Instant,
    /// Only for a task with GPUs.
    pub gpu_time: Option<Arc<GpuTime>>,
    /// Whether its processes have a past: it is a call whose interpreter has served others.
    pub is_warm: bool,
    /// The process that we started, until it is reaped. Where a launcher on another node starts
    /// this node's ranks, there is none.
    pub(super) first: Option<Pid>,
    /// The process group that it led.
    pub(super) group: Option<Pid>,
    pub(super) tag: Tag,
    pub(super) ranks: Option<Arc<Rendezvous>>,
}

impl Presence {
    /// Parents come before their children.
    pub(super) fn processes(&self, node: &Node) -> Vec<Pid> {
        let mut all = procfs::with_descendants(
            self.first.into_iter().chain(node.orphans.of(self.tag, self.group)).collect(),
        );
        if let Some(ranks) = &self.ranks {
            tree::add_new(&mut all, procfs::with_descendants(ranks.table.steps()));
        }
        all
    }

    /// Where a walk of its processes starts, given all tasks' orphans; and its ranks, if it has such.
    pub fn roots(&self, orphans: &BTreeMap<Tag, Vec<Pid>>) -> (Vec<Pid>, Option<Vec<Pid>>) {
        let own = self.first.iter().chain(orphans.get(&self.tag).into_iter().flatten());
        (own.copied().collect(), self.ranks.as_ref().map(|ranks| ranks.table.steps()))
    }

    /// The processes of each rank on this node. A task without ranks counts as one.
    pub fn by_rank(&self, node: &Node) -> Vec<Vec<Pid>> {
        self.ranks.as_ref().map_or_else(|| vec![self.processes(node)], |ranks| ranks.table.trees())
    }
}
