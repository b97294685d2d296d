//! What an interpreter has used for one call. The kernel counts only for its whole life.

use std::time::{Duration, Instant};

use berth_core::Usage;
use berth_host::procfs::{self, Stat, Status};
use nix::time::ClockId;
use nix::unistd::Pid;

/// Reading `/proc` costs as much as an empty call. So it is done for a call that has taken this long,
const WORTH_READING: Duration = Duration::from_millis(2);
/// and for one of the briefer ones in this time.
const BETWEEN_READINGS: Duration = Duration::from_millis(20);

pub struct Meter {
    pid: Pid,
    clock: Option<ClockId>,
    /// As the call began: of its own threads, of the children that it has waited for, and of those that live.
    own_cpu_us: u64,
    reaped_cpu_us: u64,
    living_cpu_us: u64,
    read_at: Option<Instant>,
    /// With its children.
    pub rss_bytes: u64,
}

impl Meter {
    pub fn new(pid: Pid) -> Self {
        let clock = ClockId::pid_cpu_clock_id(pid).ok();
        Self { pid, clock, own_cpu_us: 0, reaped_cpu_us: 0, living_cpu_us: 0, read_at: None, rss_bytes: 0 }
    }

    fn own_cpu_us(&self) -> u64 {
        let time = self.clock.and_then(|clock| clock.now().ok());
        time.map_or(self.own_cpu_us, |time| Duration::from(time).as_micros() as u64)
    }

    /// For any call but the first, which pays for the start.
    pub fn begin(&mut self) {
        self.own_cpu_us = self.own_cpu_us();
    }

    /// Of a call that has been answered.
    pub fn end(&mut self, wall: Duration, now: Instant) -> Usage {
        let cpu_us = self.own_cpu_us().saturating_sub(self.own_cpu_us);
        if wall < WORTH_READING && self.read_at.is_some_and(|when| now < when + BETWEEN_READINGS) {
            return Usage { cpu_us, max_rss_bytes: self.rss_bytes, ..Usage::default() };
        }
        let before = self.reaped_cpu_us + self.living_cpu_us;
        let all = Vec::from_iter(procfs::with_descendants(vec![self.pid]).into_iter().filter_map(Stat::of));
        if let Some((own, others)) = all.split_first() {
            self.reaped_cpu_us = own.reaped_cpu_us;
            self.living_cpu_us = others.iter().map(|stat| stat.cpu_us + stat.reaped_cpu_us).sum();
        }
        (self.rss_bytes, self.read_at) = (all.iter().map(|stat| stat.rss_bytes).sum(), Some(now));
        // A peak that cannot be reset may be an earlier call's.
        let peak_bytes =
            Status::of(self.pid).filter(|_| procfs::reset_peak(self.pid)).map(|own| own.peak_bytes);
        Usage {
            cpu_us: cpu_us + (self.reaped_cpu_us + self.living_cpu_us).saturating_sub(before),
            max_rss_bytes: peak_bytes.unwrap_or(self.rss_bytes),
            ..Usage::default()
        }
    }

    /// Of the call with which the interpreter has ended, from the figure for its whole life.
    pub fn last(&self, life: Usage) -> Usage {
        Usage { cpu_us: life.cpu_us.saturating_sub(self.own_cpu_us + self.reaped_cpu_us), ..life }
    }
}
