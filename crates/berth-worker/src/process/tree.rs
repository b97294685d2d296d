//! Signalling, measuring and ending sets of processes.

use std::time::{Duration, Instant};

use berth_core::supervisor::UNKILLABLE;
use berth_host::procfs::{self, Stat, Status};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};

use super::sys;

/// Of how many leftovers the names are kept.
const MOST_NAMED: usize = 5;

/// Without those that only wait to be reaped.
pub fn living(mut processes: Vec<Pid>) -> Vec<Pid> {
    processes.retain(|pid| Stat::of(*pid).is_some_and(|stat| !stat.has_ended));
    processes
}

pub fn add_new(all: &mut Vec<Pid>, more: impl IntoIterator<Item = Pid>) {
    for pid in more {
        if !all.contains(&pid) {
            all.push(pid);
        }
    }
}

/// The group also reaches a child that was forked since we looked. Its number is ours only until its
/// leader is reaped. Errors mean that a process has just ended.
pub fn signal(processes: &[Pid], group: Option<Pid>, signal: Signal) {
    let _ = group.map(|group| killpg(group, signal));
    for pid in processes.iter().filter(|pid| group.is_none() || getpgid(Some(**pid)).ok() != group) {
        let _ = kill(*pid, signal);
    }
}

/// Leaves out a container's runtime and the helpers that serve its files, and tells whether there were such. They end
/// by themselves. With a signal, they would take those files from a task that is using its grace, or pass it on twice.
pub fn spare_container(processes: &mut Vec<Pid>) -> bool {
    let is_runtime =
        |pid: Pid| procfs::arguments(pid).first().is_some_and(|name| name.contains(" runtime parent"));
    let is_helper = |status: Status| status.name.contains("fuse") || status.name == "gocryptfs";
    let runtimes = Vec::from_iter(processes.extract_if(.., |pid| is_runtime(*pid)));
    if !runtimes.is_empty() {
        processes.retain(|pid| {
            !Status::of(*pid).filter(|status| runtimes.contains(&status.parent)).is_some_and(is_helper)
        });
    }
    !runtimes.is_empty()
}

/// Who has had TERM.
#[derive(Default)]
pub struct Warned(Vec<Pid>);

impl Warned {
    pub fn among(&self, processes: &[Pid]) -> usize {
        processes.iter().filter(|pid| self.0.contains(pid)).count()
    }

    pub fn term(&mut self, mut processes: Vec<Pid>, group: Option<Pid>) {
        let has_container = spare_container(&mut processes);
        let group = group.filter(|_| self.0.is_empty() && !has_container);
        processes.retain(|pid| !self.0.contains(pid));
        signal(&processes, group, Signal::SIGTERM);
        // A stopped process cannot act on it.
        signal(&processes, group, Signal::SIGCONT);
        self.0.extend(processes);
    }
}

/// See [`berth_core::supervisor::Census`].
pub fn activity(processes: &[Pid]) -> (u64, bool) {
    let (mut sum, mut is_busy) = (0u64, false);
    for (pid, stat) in processes.iter().filter_map(|pid| Some((*pid, Stat::of(*pid)?))) {
        sum = [pid.as_raw() as u64, stat.cpu_us, stat.reaped_cpu_us, procfs::transferred_bytes(pid)]
            .into_iter()
            .fold(sum, u64::wrapping_add);
        is_busy |= stat.is_busy || processes.contains(&stat.parent);
    }
    (sum, is_busy)
}

pub fn as_leftovers(processes: &[Pid], were_working: bool) -> berth_core::watch::Fault {
    let mut names: Vec<String> = Vec::new();
    for name in processes.iter().filter_map(|pid| Status::of(*pid)).map(|status| status.name) {
        names.extend((!names.contains(&name) && names.len() < MOST_NAMED).then_some(name));
    }
    berth_core::watch::Fault::Leftovers { names, count: processes.len() as u32, were_working }
}

/// For `--mem-limit` where there is no cgroup to divide. A
/// limit on the address space breaks CUDA, Java and every program that maps more than it touches.
///
/// Resident sizes are cheap to read but count shared pages once for each process. The exact figure
/// is taken only when the cheap one is over the limit.
pub fn memory_bytes(processes: &[Pid], limit_bytes: u64) -> u64 {
    match processes.iter().filter_map(|pid| Status::of(*pid)).map(|status| status.rss_bytes).sum() {
        resident if resident > limit_bytes && processes.len() > 1 => {
            processes.iter().copied().filter_map(procfs::proportional_bytes).sum()
        }
        resident => resident,
    }
}

/// Kills what a worker's tasks run outside its tree: the ranks that a site's daemon has started.
pub fn end_ranks(inner: &berth_core::protocol::Process) {
    let begun = Instant::now();
    while berth_host::tag::kill_tasks_of(inner) && begun.elapsed() < UNKILLABLE {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Kills and reaps our children and their descendants. As we adopt orphans, one that forks while
/// we kill is caught in the next round.
pub fn end_children(spared: &[Pid]) {
    let begun = Instant::now();
    while begun.elapsed() < UNKILLABLE {
        // One that we may not signal, such as a command under `sudo`, would be waited for in vain.
        let mut doomed = procfs::children(Pid::this());
        doomed.retain(|pid| !spared.contains(pid) && kill(*pid, None).is_ok());
        if doomed.is_empty() {
            return;
        }
        signal(&procfs::with_descendants(doomed.clone()), None, Signal::SIGKILL);
        std::thread::sleep(Duration::from_millis(1).max(begun.elapsed() / 10));
        doomed.into_iter().for_each(|pid| _ = sys::try_reap(pid));
    }
}
