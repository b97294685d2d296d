//! What `/proc/PID/stat` says of a process.

use std::sync::LazyLock;

use nix::unistd::{Pid, SysconfVar, sysconf};

/// Linux counts in these for user space, whatever its own clock does.
const TICK_US: u64 = 10_000;

/// The highest number among those that are read.
const LAST_FIELD: usize = 24;

static PAGE_BYTES: LazyLock<u64> =
    LazyLock::new(|| sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as u64);

pub fn page_bytes() -> u64 {
    *PAGE_BYTES
}

pub struct Stat {
    /// It only waits to be reaped.
    pub has_ended: bool,
    /// It runs, or waits for a CPU or a disk.
    pub is_busy: bool,
    pub parent: Pid,
    pub cpu_us: u64,
    /// Of the children that it has waited for.
    pub reaped_cpu_us: u64,
    /// With the pid, this names it for all time.
    pub start_ticks: u64,
    pub rss_bytes: u64,
    /// Its own page faults so far.
    pub faults: u64,
    pub threads: u64,
}

impl Stat {
    pub fn of(pid: Pid) -> Option<Self> {
        Self::parse(&super::read(pid, "stat"))
    }

    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        // The name comes before these fields, and may hold spaces and parentheses.
        let text = String::from_utf8_lossy(text);
        let fields: Vec<&str> = text.rsplit_once(") ")?.1.splitn(LAST_FIELD, ' ').collect();
        // By their numbers in proc(5).
        let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
        Some(Self {
            // A process whose first thread has ended reads as a zombie while the others go on.
            has_ended: matches!(*fields.first()?, "Z" | "X") && field(20)? <= 1,
            is_busy: matches!(*fields.first()?, "R" | "D"),
            parent: Pid::from_raw(field(4)? as i32),
            cpu_us: (field(14)? + field(15)?) * TICK_US,
            reaped_cpu_us: (field(16)? + field(17)?) * TICK_US,
            start_ticks: field(22)?,
            rss_bytes: field(24)? * *PAGE_BYTES,
            faults: field(10)? + field(12)?,
            threads: field(20)?,
        })
    }
}
