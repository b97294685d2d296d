//! The ranks of a task on this node. Under `srun` or PALS they are some daemon's children, so
//! nothing tells the worker when they end or what they have used: it has to look.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_core::Usage;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::process::orphans::Tag;
use crate::process::stat::Stat;
use crate::process::tree;

/// Whether this worker may have processes that are not its descendants.
pub static HAS_HAD_GUESTS: AtomicBool = AtomicBool::new(false);

pub struct Guests {
    pub tag: Tag,
    state: Mutex<State>,
}

struct State {
    /// By local rank.
    ranks: Vec<Option<Guest>>,
    is_open: bool,
    scratch: Option<TempDir>,
}

struct Guest {
    pid: Pid,
    start_ticks: u64,
    /// As last seen.
    usage: Usage,
}

impl Guest {
    /// Nothing once the rank has ended.
    fn first(&self) -> Option<Pid> {
        Stat::of(self.pid)
            .filter(|stat| stat.start_ticks == self.start_ticks && !stat.has_ended)
            .map(|_| self.pid)
    }

    fn tree(&self) -> Vec<Pid> {
        tree::with_descendants(Vec::from_iter(self.first()))
    }
}

impl Guests {
    pub(super) fn new(count: usize, tag: Tag, scratch: TempDir) -> Self {
        let state =
            State { ranks: (0..count).map(|_| None).collect(), is_open: true, scratch: Some(scratch) };
        Self { tag, state: Mutex::new(state) }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn admit(&self, local: usize, pid: Pid) -> Option<()> {
        let mut state = Some(self.lock()).filter(|state| state.is_open)?;
        HAS_HAD_GUESTS.store(true, Ordering::Relaxed);
        state.ranks[local] =
            Some(Guest { pid, start_ticks: Stat::of(pid)?.start_ticks, usage: Usage::default() });
        Some(())
    }

    pub(super) fn is_open(&self) -> bool {
        self.lock().is_open
    }

    /// No rank starts after this.
    pub fn close(&self) {
        self.lock().is_open = false;
    }

    pub fn has_any_come(&self) -> bool {
        self.lock().ranks.iter().any(Option::is_some)
    }

    pub fn have_all_come_and_gone(&self) -> bool {
        self.lock().ranks.iter().all(|guest| guest.as_ref().is_some_and(|guest| guest.tree().is_empty()))
    }

    /// The first process of each rank that runs.
    pub fn firsts(&self) -> Vec<Pid> {
        self.lock().ranks.iter().flatten().filter_map(Guest::first).collect()
    }

    /// The processes of each rank.
    pub fn trees(&self) -> Vec<Vec<Pid>> {
        self.lock().ranks.iter().map(|guest| guest.as_ref().map(Guest::tree).unwrap_or_default()).collect()
    }

    /// Notes what the ranks have used so far.
    pub fn look(&self) {
        for guest in self.lock().ranks.iter_mut().flatten() {
            let stats: Vec<Stat> = guest.tree().into_iter().filter_map(Stat::of).collect();
            let usage = &mut guest.usage;
            usage.cpu_us = usage.cpu_us.max(stats.iter().map(|stat| stat.cpu_us + stat.reaped_cpu_us).sum());
            usage.max_rss_bytes = stats.iter().map(|stat| stat.rss_bytes).fold(usage.max_rss_bytes, u64::max);
        }
    }

    /// For a task that has no process left. Gives what its ranks were seen to use.
    pub fn finish(&self) -> Usage {
        let mut state = self.lock();
        (state.is_open, state.scratch) = (false, None);
        state.ranks.iter().flatten().fold(Usage::default(), |sum, guest| sum.combined(guest.usage))
    }
}
