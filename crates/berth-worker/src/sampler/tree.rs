//! One pass over a task's processes and threads, with as few files opened as will do.

use berth_host::procfs::{self, Stat};
use berth_topo::CpuSet;
use nix::unistd::Pid;

use crate::process::sys;

pub struct Thread {
    pub tid: Pid,
    /// How long it has run, and how long it has waited for a CPU. A kernel may not count them.
    pub run_ns: u64,
    pub wait_ns: u64,
    /// Not for the threads of a launcher, which is not bound as its ranks are.
    pub mask: Option<CpuSet>,
}

#[derive(Default)]
pub struct Tree {
    pub processes: Vec<Pid>,
    pub threads: Vec<Thread>,
    /// With that of the children that have been waited for.
    pub cpu_us: u64,
    pub rss_bytes: u64,
}

/// `ranks` is for a task that has such: the first process of each, whether below `roots` or not.
///
/// A parent is read before its children. So one that is reaped meanwhile is missed for this
/// once, and never counted twice.
pub fn walk(roots: &[Pid], ranks: Option<&[Pid]>) -> Tree {
    let mut found = Tree::default();
    roots.iter().for_each(|root| descend(*root, ranks, &mut found));
    for rank in ranks.unwrap_or_default() {
        if !found.processes.contains(rank) {
            descend(*rank, None, &mut found);
        }
    }
    found
}

/// With `ranks`, masks count only from one of those on.
fn descend(root: Pid, ranks: Option<&[Pid]>, found: &mut Tree) {
    let mut waiting = vec![(root, ranks)];
    while let Some((pid, ranks)) = waiting.pop() {
        let Some(stat) = Stat::of(pid) else { continue };
        let ranks = ranks.filter(|ranks| !ranks.contains(&pid));
        found.processes.push(pid);
        found.cpu_us += stat.cpu_us + stat.reaped_cpu_us;
        found.rss_bytes += stat.rss_bytes;
        let threads = if stat.threads <= 1 {
            Vec::from_iter((!stat.has_ended).then_some(pid))
        } else {
            procfs::threads(pid).collect()
        };
        for tid in threads {
            let (run_ns, wait_ns) = procfs::run_and_wait_ns(pid, tid);
            let mask = ranks.is_none().then(|| sys::affinity_of(tid)).flatten();
            found.threads.push(Thread { tid, run_ns, wait_ns, mask });
            waiting.extend(procfs::children_of_thread(pid, tid).into_iter().map(|child| (child, ranks)));
        }
    }
}
