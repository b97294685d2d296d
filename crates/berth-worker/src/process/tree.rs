//! Walking and ending process trees.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use super::sys;

pub fn parse_pids(list: &[u8]) -> impl Iterator<Item = Pid> + '_ {
    list.split(u8::is_ascii_whitespace)
        .filter_map(|pid| str::from_utf8(pid).ok()?.parse().ok())
        .map(Pid::from_raw)
}

/// Of all its threads. A process that has gone has none.
pub fn children(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.filter_map(|thread| fs::read(thread.path().join("children")).ok());
    lists.flat_map(|list| parse_pids(&list).collect::<Vec<_>>()).collect()
}

/// Parents come before their children.
pub fn with_descendants(mut processes: Vec<Pid>) -> Vec<Pid> {
    let mut next = 0;
    while let Some(&pid) = processes.get(next) {
        processes.extend(children(pid));
        next += 1;
    }
    processes
}

/// Whether a process catches the signal, or blocks it as one does that waits for it.
pub fn awaits(pid: Pid, signal: Signal) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    String::from_utf8_lossy(&status).lines().any(|line| {
        let mask = line
            .strip_prefix("SigCgt:")
            .or(line.strip_prefix("SigBlk:"))
            .and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
        // Shells block every signal for a moment now and then.
        mask.is_some_and(|mask| mask >> (signal as u32 - 1) & 1 == 1 && mask.count_ones() < 40)
    })
}

/// Kills what a worker's tasks run outside its tree: the ranks that a site's daemon has started.
pub fn end_guests(inner: &berth_core::protocol::Process) {
    while berth_wire::identity::kill_tagged(inner) {
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// Kills and reaps our children and their descendants. As we adopt orphans, one that forks while
/// we kill is caught in the next round.
pub fn end_children(spared: &[Pid]) {
    loop {
        // One that we may not signal, such as a command under `sudo`, would be waited for for ever.
        let mut doomed = children(getpid());
        doomed.retain(|pid| !spared.contains(pid) && kill(*pid, None).is_ok());
        if doomed.is_empty() {
            return;
        }
        with_descendants(doomed.clone()).into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
        std::thread::sleep(Duration::from_millis(1));
        doomed.into_iter().for_each(|pid| _ = sys::try_reap(pid));
    }
}
