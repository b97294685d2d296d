//! Which processes are a running task's. This is how a task is contained: by descent, by its tag, and by
//! its cgroup if it has one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use berth_core::supervisor::{Role, Terms};
use berth_core::worker::Launch;
use berth_host::procfs;
use berth_host::tag::Tag;
use berth_topo::Want;
use nix::unistd::Pid;

use super::gpu_time::GpuTime;
use crate::node::Node;
use crate::process::cgroup::Cgroup;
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
    pub(super) cgroup: Option<Arc<Cgroup>>,
    pub(super) ranks: Option<Arc<Rendezvous>>,
}

/// An interpreter outlasts its calls, and a launcher's ranks may be a daemon's children.
pub(super) fn cgroup_for(launch: &Launch, terms: &Terms, tag: Tag, node: &Node) -> Option<Arc<Cgroup>> {
    node.cgroups.delegated.as_ref()?;
    let plan = &launch.batch.step.plan;
    let states_memory =
        !plan.learns_memory() && plan.requests.iter().any(|request| request.memory_bytes != Want::Exactly(0));
    let is_own =
        plan.calls.is_none() && matches!(terms.role, Role::Plain | Role::Nest) && !launch.stage.copies();
    let ranks = launch.ranks.as_ref().map_or(1, |ranks| u64::from(ranks.seat.ranks));
    let limit = terms.memory_limit_bytes.map(|bytes| bytes.saturating_mul(ranks));
    (is_own && (states_memory || limit.is_some())).then(|| node.cgroups.for_task(tag, limit))?.map(Arc::new)
}

impl Presence {
    /// Parents come before their children.
    pub(super) fn processes(&self, node: &Node) -> Vec<Pid> {
        let mut all = procfs::with_descendants(
            self.first.into_iter().chain(node.orphans.of(self.tag, self.group)).collect(),
        );
        self.cgroup.iter().for_each(|cgroup| tree::add_new(&mut all, cgroup.processes()));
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
