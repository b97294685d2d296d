//! `--mem-limit`, by looking. Users seldom have a cgroup that they may divide, and a limit on the
//! address space breaks CUDA, Java and every program that maps more than it touches.

use std::time::Duration;

use nix::unistd::Pid;

/// About the fastest that a process can touch new memory.
const GROWTH_BYTES_PER_MS: u64 = 4 << 20;

/// The nearer a task is to its limit, the sooner we look again.
pub fn next_look(headroom_bytes: u64) -> Duration {
    Duration::from_millis((headroom_bytes / GROWTH_BYTES_PER_MS).clamp(10, 1000))
}

/// Resident sizes are cheap to read but count shared pages once for each process. The exact figure
/// costs a walk of the page tables, and is taken only when the cheap one is over the limit.
pub fn used_bytes(processes: &[Pid], limit_bytes: u64) -> u64 {
    let sum = |file: &str, key: &str| -> u64 {
        let kibibytes = |pid: &Pid| {
            let text = std::fs::read(format!("/proc/{pid}/{file}")).ok()?;
            String::from_utf8_lossy(&text)
                .lines()
                .find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        processes.iter().filter_map(kibibytes).sum::<u64>() * 1024
    };
    match sum("status", "VmRSS:") {
        resident if resident > limit_bytes && processes.len() > 1 => sum("smaps_rollup", "Pss:"),
        resident => resident,
    }
}
