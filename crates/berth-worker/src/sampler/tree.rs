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

pub struct Process {
    pub pid: Pid,
    /// The first process of the rank that it belongs to.
    pub rank: Option<Pid>,
    pub rss_bytes: u64,
    pub faults: u64,
}

#[derive(Default)]
pub struct Tree {
    /// Without those that run in their parent's memory.
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    /// With that of the children that have been waited for.
    pub cpu_us: u64,
}

/// How much is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    Processes,
    Threads,
}

/// `ranks` is for a task that has such: the first process of each, whether below `roots` or not.
///
/// A parent is read before its children. So one that is reaped meanwhile is missed for this
/// once, and never counted twice.
pub fn walk(roots: &[Pid], ranks: Option<&[Pid]>, depth: Depth) -> Tree {
    let mut found = Tree::default();
    roots.iter().for_each(|root| descend(*root, ranks, depth, &mut found));
    for rank in ranks.unwrap_or_default() {
        if !found.processes.iter().any(|process| process.pid == *rank) {
            descend(*rank, ranks, depth, &mut found);
        }
    }
    found
}

/// With `ranks`, masks count only from one of those on.
fn descend(root: Pid, ranks: Option<&[Pid]>, depth: Depth, found: &mut Tree) {
    let mut waiting = vec![(root, None, 0)];
    while let Some((pid, rank, parent_bytes)) = waiting.pop() {
        let Some(stat) = Stat::of(pid) else { continue };
        let rank = rank.or(ranks.is_some_and(|ranks| ranks.contains(&pid)).then_some(pid));
        if !borrows_memory(pid, &stat, parent_bytes) {
            found.processes.push(Process { pid, rank, rss_bytes: stat.rss_bytes, faults: stat.faults });
        }
        found.cpu_us += stat.cpu_us + stat.reaped_cpu_us;
        let threads = if stat.threads <= 1 {
            Vec::from_iter((!stat.has_ended).then_some(pid))
        } else {
            procfs::threads(pid).collect()
        };
        for tid in threads {
            if depth == Depth::Threads {
                let (run_ns, wait_ns) = procfs::run_and_wait_ns(pid, tid);
                let mask = (ranks.is_none() || rank.is_some()).then(|| sys::affinity_of(tid)).flatten();
                found.threads.push(Thread { tid, run_ns, wait_ns, mask });
            }
            waiting.extend(
                procfs::children_of_thread(pid, tid).into_iter().map(|child| (child, rank, stat.rss_bytes)),
            );
        }
    }
}

/// Between a `vfork` and its `exec`, a child shows all of its parent's memory as its own, even in
/// proportional sizes.
fn borrows_memory(pid: Pid, stat: &Stat, parent_bytes: u64) -> bool {
    let is_alike = stat.rss_bytes.abs_diff(parent_bytes) < parent_bytes / 8;
    is_alike && sys::share_memory(pid, stat.parent).unwrap_or(stat.rss_bytes == parent_bytes)
}
