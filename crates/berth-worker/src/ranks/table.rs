//! The ranks of a task on this node. Under `srun` or PALS they are some daemon's children, so the
//! worker knows of them only what their steps say, and what it sees.

use std::sync::atomic::{AtomicBool, Ordering};

use berth_core::Usage;
use berth_host::procfs::{self, Stat, Status};
use berth_wire::Connection;
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::step::RankEnd;
use crate::process::tree;

/// Whether this worker may have processes that are not its descendants.
pub static HAS_HAD_RANKS: AtomicBool = AtomicBool::new(false);

pub enum News {
    Came,
    Ended(RankEnd),
}

pub struct RankTable {
    /// Whether each step stays, as the parent of its rank's processes.
    steps_stay: bool,
    state: Mutex<State>,
}

struct State {
    /// By local rank.
    ranks: Vec<Option<Rank>>,
    is_open: bool,
    /// For the task's lane.
    news: Vec<News>,
    /// To the steps whose ranks have ended, and which wait for us to hang up.
    held: Vec<Connection>,
}

struct Rank {
    step: Pid,
    start_ticks: u64,
    /// As last seen.
    usage: Usage,
}

impl Rank {
    /// Nothing once it has ended.
    fn step(&self) -> Option<Pid> {
        Stat::of(self.step)
            .filter(|stat| stat.start_ticks == self.start_ticks && !stat.has_ended)
            .map(|_| self.step)
    }

    fn note_usage(&mut self) {
        let processes = procfs::with_descendants(Vec::from_iter(self.step()));
        let (stats, usage) = (processes.iter().copied().filter_map(Stat::of), &mut self.usage);
        usage.cpu_us = usage.cpu_us.max(stats.map(|stat| stat.cpu_us + stat.reaped_cpu_us).sum());
        let peaks = processes.into_iter().filter_map(Status::of).map(|status| status.peak_bytes);
        usage.max_rss_bytes = peaks.fold(usage.max_rss_bytes, u64::max);
    }
}

impl RankTable {
    pub(super) fn new(count: usize, steps_stay: bool) -> Self {
        let state = State {
            ranks: (0..count).map(|_| None).collect(),
            is_open: true,
            news: Vec::new(),
            held: Vec::new(),
        };
        Self { steps_stay, state: Mutex::new(state) }
    }

    /// Tells whether it is still wanted.
    pub(super) fn admit(&self, local: usize, step: Pid) -> bool {
        let mut state = self.state.lock();
        let Some(stat) = Stat::of(step).filter(|_| state.is_open) else { return false };
        HAS_HAD_RANKS.store(true, Ordering::Relaxed);
        state.ranks[local] = Some(Rank { step, start_ticks: stat.start_ticks, usage: Usage::default() });
        state.news.extend(self.steps_stay.then_some(News::Came));
        true
    }

    pub(super) fn note_end(&self, local: usize, end: RankEnd, connection: Connection) {
        let mut state = self.state.lock();
        state.ranks[local].iter_mut().for_each(Rank::note_usage);
        state.news.push(News::Ended(end));
        state.held.push(connection);
    }

    pub fn take_news(&self) -> Vec<News> {
        std::mem::take(&mut self.state.lock().news)
    }

    /// Lets go of those whose end has been taken as news.
    pub fn release(&self) {
        let mut state = self.state.lock();
        let untold = state.news.iter().filter(|news| matches!(news, News::Ended(_))).count();
        let told = state.held.len() - untold;
        state.held.drain(..told);
    }

    pub(super) fn is_open(&self) -> bool {
        self.state.lock().is_open
    }

    /// No rank starts after this.
    pub fn close(&self) {
        self.state.lock().is_open = false;
    }

    pub fn has_any_come(&self) -> bool {
        self.state.lock().ranks.iter().any(Option::is_some)
    }

    pub fn steps(&self) -> Vec<Pid> {
        self.state.lock().ranks.iter().flatten().filter_map(Rank::step).collect()
    }

    /// The processes of each rank, with the program first.
    pub fn trees(&self) -> Vec<Vec<Pid>> {
        let steps: Vec<Option<Pid>> =
            self.state.lock().ranks.iter().map(|rank| rank.as_ref()?.step()).collect();
        let roots = |step: Pid| if self.steps_stay { procfs::children(step) } else { vec![step] };
        steps
            .into_iter()
            .map(|step| tree::living(procfs::with_descendants(step.map(roots).unwrap_or_default())))
            .collect()
    }

    pub fn note_usage(&self) {
        self.state.lock().ranks.iter_mut().flatten().for_each(Rank::note_usage);
    }

    /// What the ranks were seen to use.
    pub fn usage(&self) -> Usage {
        self.state.lock().ranks.iter().flatten().fold(Usage::default(), |sum, rank| sum.combined(rank.usage))
    }
}
