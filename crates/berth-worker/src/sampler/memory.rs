//! The memory of a task's processes together.
//!
//! Resident sizes are cheap to read, but count a shared page once for each process. Proportional sizes
//! add up rightly, but the kernel walks the page tables for them, at about 10 ms for each GiB.

use std::collections::BTreeMap;
use std::time::Instant;

use berth_core::worker::MemoryReading;
use berth_host::procfs::{self, Stat, Status};
use nix::unistd::Pid;

use super::tree::Process;
use crate::process::peak::OwnPeak;
use crate::process::sys::own_cpu_time;

/// Beside its largest process, a task's others do not count while they hold less than this, or than this
/// part of all. They are shells and filters, and most of that is libraries.
const TRIFLE_BYTES: u64 = 4 << 20;
const TRIFLE_PART: u64 = 32;
/// Growth by this part, beyond all that was counted before, has a task counted again at once.
const GROWTH_PART: u64 = 20;

/// Of one task: a gauge for each of its ranks, by their first processes, and one for the rest.
#[derive(Default)]
pub struct Gauges(BTreeMap<Option<Pid>, Gauge>);

#[derive(Default)]
struct Gauge {
    last_count: Option<Count>,
    most_counted_rss_bytes: u64,
    faults: u64,
    peak_bytes: u64,
}

/// An exact one.
struct Count {
    bytes: u64,
    /// The resident size and the page faults at that time. While they stay, so does the result.
    of: (u64, u64),
    paid_at: Instant,
}

impl Gauges {
    /// A count that is not forced by growth waits for `thrift` times the cost of the last.
    pub fn read(&mut self, processes: &[Process], own_peak: &OwnPeak, thrift: u32) -> MemoryReading {
        let mut by_rank = BTreeMap::<_, Vec<_>>::new();
        processes.iter().for_each(|process| by_rank.entry(process.rank).or_default().push(process));
        let mut all = MemoryReading::default();
        for (rank, processes) in by_rank {
            let gauge = self.0.entry(rank).or_default();
            all.used_bytes += gauge.read(&processes, own_peak, thrift);
            all.peak_bytes = all.peak_bytes.max(gauge.peak_bytes);
        }
        all
    }
}

impl Gauge {
    fn read(&mut self, processes: &[&Process], own_peak: &OwnPeak, thrift: u32) -> u64 {
        let sizes = || processes.iter().map(|process| process.rss_bytes);
        let (rss_bytes, largest_bytes) = (sizes().sum::<u64>(), sizes().max().unwrap_or(0));
        let faults = processes.iter().map(|process| process.faults).sum();
        let used_bytes = match rss_bytes - largest_bytes <= TRIFLE_BYTES.max(rss_bytes / TRIFLE_PART) {
            true => largest_bytes,
            false => self.count(processes, (rss_bytes, faults), thrift).clamp(largest_bytes, rss_bytes),
        };
        self.peak_bytes = self.peak_bytes.max(used_bytes);
        // The kernel will tell of a larger process's own peak when it ends.
        if std::mem::replace(&mut self.faults, faults) != faults && own_peak.may_hide(self.peak_bytes) {
            let peaks = processes.iter().filter_map(|process| Some(Status::of(process.pid)?.peak_bytes));
            self.peak_bytes = peaks.fold(self.peak_bytes, u64::max);
        }
        used_bytes
    }

    fn count(&mut self, processes: &[&Process], of @ (rss_bytes, _): (u64, u64), thrift: u32) -> u64 {
        let has_grown = rss_bytes > self.most_counted_rss_bytes + self.most_counted_rss_bytes / GROWTH_PART;
        let holds = |last: &&Count| !has_grown && (last.of == of || Instant::now() < last.paid_at);
        if let Some(last) = self.last_count.as_ref().filter(holds) {
            return last.bytes;
        }
        let before = own_cpu_time();
        // One that has changed its user hides the exact figure.
        let size = |pid| procfs::proportional_bytes(pid).or_else(|| Some(Stat::of(pid)?.rss_bytes));
        let bytes = processes.iter().filter_map(|process| size(process.pid)).sum();
        let paid_at = Instant::now() + own_cpu_time().saturating_sub(before) * thrift;
        self.last_count = Some(Count { bytes, of, paid_at });
        self.most_counted_rss_bytes = self.most_counted_rss_bytes.max(rss_bytes);
        bytes
    }
}
