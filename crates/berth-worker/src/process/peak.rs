//! The peak memory of a process that we have started, from what the kernel says as it is reaped.
//!
//! A child runs in our memory until its `exec`, and the kernel's figure for it is never below our own peak.
//! A figure above that is the task's, and exact. One below is lost, and page faults stand in for it.

use std::sync::atomic::{AtomicU64, Ordering};

use berth_host::procfs::{self, Status};
use nix::unistd::Pid;

/// The kernel counts pages on each CPU and adds them up lazily, so two figures of one size differ by this.
const SLACK_BYTES: u64 = 512 << 10;
/// What a small program has of its libraries beyond the pages that it has touched: the kernel maps
/// their neighbours too.
const MAPPED_AHEAD_BYTES: u64 = 1 << 20;

/// Our own peak, as last read. It only grows.
#[derive(Default)]
pub struct OwnPeak(AtomicU64);

impl OwnPeak {
    /// Whether the kernel's figure for a child may be ours. Small tasks cost no system call here.
    pub fn may_hide(&self, peak_bytes: u64) -> bool {
        let hides = || peak_bytes <= self.0.load(Ordering::Relaxed) + SLACK_BYTES;
        hides() || {
            self.0.fetch_max(Status::of(Pid::this()).map_or(0, |own| own.peak_bytes), Ordering::Relaxed);
            hides()
        }
    }

    pub fn of_child(&self, reported_bytes: u64, faults: u64) -> u64 {
        match self.may_hide(reported_bytes) {
            true => estimate(faults.saturating_mul(procfs::page_bytes()), reported_bytes),
            false => reported_bytes,
        }
    }
}

/// A task that has touched more than it can ever have held has used its memory over and over, as a script
/// does. Its faults then say nothing, and only readings can raise the figure.
fn estimate(touched_bytes: u64, most_bytes: u64) -> u64 {
    (MAPPED_AHEAD_BYTES + if touched_bytes < most_bytes { touched_bytes } else { 0 }).min(most_bytes)
}
