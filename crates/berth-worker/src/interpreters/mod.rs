//! The interpreters that serve no call at present.
//!
//! An idle one holds nothing in the state machine's books, so its cores, memory and GPUs can be given to any task. It
//! really has the last two, though. So a start that needs them first ends it, and waits until it is gone.

mod channel;
mod interpreter;
mod meter;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_core::supervisor::UNKILLABLE;
use berth_core::worker::Launch;
use berth_topo::GpuToken;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

pub use self::channel::{Answer, Broken, Channel};
pub use self::interpreter::{Interpreter, Kept};
use crate::prepare::{Call, Kin};
use crate::process::orphans::Orphans;
use crate::process::{sys, tree};

/// To flush its files and run its exit handlers.
const TIME_TO_EXIT: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(2);
/// One that has been idle for less may be about to serve a call whose memory is reserved already.
const SETTLED: Duration = Duration::from_millis(250);
/// So many are idle for each CPU at most, apart from those of the kin that starts another.
const IDLE_PER_CPU: usize = 4;

pub struct Interpreters {
    state: Mutex<State>,
    /// Until it is set, a task that is no call takes no lock here.
    is_in_use: AtomicBool,
    most_idle: usize,
}

#[derive(Default)]
struct State {
    /// Each with since when, the oldest first.
    idle: Vec<(Kept, Instant)>,
    leaving: Vec<Leaving>,
}

struct Leaving {
    kept: Kept,
    since: Instant,
    is_reaped: bool,
}

impl Interpreters {
    pub fn new(cpus: usize) -> Self {
        Self { state: Mutex::default(), is_in_use: AtomicBool::new(false), most_idle: cpus * IDLE_PER_CPU }
    }

    /// One that can serve the call, and if possible need not be moved for it.
    pub fn take(&self, call: &Call) -> Option<Kept> {
        let idle = &mut self.state.lock().idle;
        let suits = |kept: &Kept| kept.interpreter.kin == call.kin;
        let in_place = idle.iter().rposition(|(kept, _)| suits(kept) && kept.interpreter.cpus == call.cpus);
        Some(idle.remove(in_place.or_else(|| idle.iter().rposition(|(kept, _)| suits(kept)))?).0)
    }

    /// Before its call's place is given to another task.
    pub fn keep(&self, kept: Kept) {
        if kept.interpreter.calls_left == Some(0) {
            return self.retire(kept);
        }
        self.is_in_use.store(true, Ordering::SeqCst);
        self.state.lock().idle.push((kept, Instant::now()));
    }

    pub fn retire(&self, kept: Kept) {
        self.is_in_use.store(true, Ordering::SeqCst);
        self.state.lock().leaving.push(Leaving::new(kept));
    }

    pub fn retire_those_of(&self, job: JobId) {
        self.state.lock().retire_while(|_| true, |kept, _| kept.interpreter.job == job);
    }

    /// Returns when no interpreter has what the task is to get. Those of its own kin are spared.
    pub fn make_room(&self, launch: &Launch, kin: Option<Kin>, orphans: &Orphans) {
        if !self.is_in_use.load(Ordering::SeqCst) {
            return;
        }
        let (Launch { placement, room, .. }, mut state) = (launch, self.state.lock());
        let is_other = |kept: &Kept| Some(kept.interpreter.kin) != kin;
        if state.leaving.is_empty() && !state.idle().any(is_other) {
            return;
        }
        let is_on = |kept: &Kept, gpu: &GpuToken| kept.interpreter.gpus.contains(gpu);
        let is_overfull = |others: &[&Kept], gpu: &GpuToken| {
            let shares =
                others.iter().filter(|kept| is_on(kept, gpu)).map(|kept| kept.interpreter.gpu_share.0);
            shares.sum::<u64>() > room.spare_gpu_share.0
        };
        for gpu in &placement.gpus {
            state.retire_while(
                |others| is_overfull(others, gpu),
                |kept, _| is_other(kept) && is_on(kept, gpu),
            );
        }
        state.retire_while(
            |others| others.len() > self.most_idle || rss_bytes(others) > room.spare_memory_bytes,
            |kept, _| is_other(kept),
        );
        drop(state);
        self.wait_while(orphans, |state| {
            let leaving = state.leaving.iter().map(|leaving| &leaving.kept);
            let others = Vec::from_iter(state.idle().filter(|kept| is_other(kept)).chain(leaving));
            rss_bytes(&others) > room.spare_memory_bytes
                || placement.gpus.iter().any(|gpu| is_overfull(&others, gpu))
        });
    }

    /// Called now and then. Ends those for which running tasks leave no memory, and collects those that have ended.
    pub fn tidy(&self, unused_memory_bytes: impl FnOnce() -> u64, orphans: &Orphans) {
        if self.is_in_use.load(Ordering::SeqCst) {
            let (unused_bytes, mut state) = (unused_memory_bytes(), self.state.lock());
            state.retire_while(|idle| rss_bytes(idle) > unused_bytes, |_, since| since.elapsed() >= SETTLED);
            state.leaving.retain_mut(|leaving| !leaving.is_gone(orphans));
        }
    }

    /// As the worker ends, which kills whatever is left.
    pub fn retire_all(&self, orphans: &Orphans) {
        self.state.lock().retire_while(|_| true, |_, _| true);
        self.wait_while(orphans, |state| {
            state.leaving.iter().any(|leaving| leaving.since.elapsed() < TIME_TO_EXIT)
        });
    }

    /// And while any is leaving.
    fn wait_while(&self, orphans: &Orphans, is_in_the_way: impl Fn(&State) -> bool) {
        loop {
            let mut state = self.state.lock();
            state.leaving.retain_mut(|leaving| !leaving.is_gone(orphans));
            if state.leaving.is_empty() || !is_in_the_way(&state) {
                return;
            }
            drop(state);
            std::thread::sleep(POLL);
        }
    }
}

fn rss_bytes(interpreters: &[&Kept]) -> u64 {
    interpreters.iter().map(|kept| kept.interpreter.meter.rss_bytes).sum()
}

impl State {
    fn idle(&self) -> impl Iterator<Item = &Kept> {
        self.idle.iter().map(|(kept, _)| kept)
    }

    /// Of the idle ones that may go, retires the oldest while they are too many.
    fn retire_while(
        &mut self,
        are_too_many: impl Fn(&[&Kept]) -> bool,
        may_go: impl Fn(&Kept, Instant) -> bool,
    ) {
        while let Some(oldest) = self.idle.iter().position(|(kept, since)| may_go(kept, *since)) {
            let candidates = self.idle.iter().filter(|(kept, since)| may_go(kept, *since));
            if !are_too_many(&Vec::from_iter(candidates.map(|(kept, _)| kept))) {
                return;
            }
            self.leaving.push(Leaving::new(self.idle.remove(oldest).0));
        }
    }
}

impl Leaving {
    fn new(kept: Kept) -> Self {
        kept.interpreter.channel.end();
        Self { kept, since: Instant::now(), is_reaped: false }
    }

    /// Kills what it has left behind, and itself if it takes too long.
    fn is_gone(&mut self, orphans: &Orphans) -> bool {
        let (interpreter, waited) = (&self.kept.interpreter, self.since.elapsed());
        self.is_reaped = self.is_reaped || !matches!(sys::try_reap(interpreter.pid), Ok(None));
        if !self.is_reaped && waited < TIME_TO_EXIT {
            return false;
        }
        let left = interpreter.processes(self.is_reaped, orphans);
        tree::signal(&left, None, Signal::SIGKILL);
        (left.is_empty() || waited >= UNKILLABLE).then(|| orphans.dismiss(interpreter.tag)).is_some()
    }
}
