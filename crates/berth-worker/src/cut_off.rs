//! A batch system that ends an allocation signals all its processes, and may reach a task before
//! the worker. Whatever that task then returns, it has not run to its end. So where that may have
//! happened, a task that has ended keeps its place a little, to see whether the worker is next.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use parking_lot::Mutex;

use crate::signals::STOPS;

/// After a task has died of such a signal.
const AFTER_SIGNAL: Duration = Duration::from_millis(300);
/// Slurm sends CONT to all processes before it sends TERM to any.
const AFTER_CONT: Duration = Duration::from_secs(1);
/// Other systems give no sign. There, every task waits this part of its own time, within these
/// bounds: too little to notice, and more than it takes to signal a node's processes.
const PART: u32 = 500;
const UNPROMPTED: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(100)];

/// In an allocation: the CONTs that we have not read, and when we last read one.
pub struct CutOffWatch(Option<Mutex<(SignalFd, Option<Instant>)>>);

impl CutOffWatch {
    /// Call it before any thread is started, so that all leave CONT to us.
    pub fn new(is_in_allocation: bool) -> io::Result<Self> {
        let cont = SigSet::from(Signal::SIGCONT);
        let listen = || {
            cont.thread_block()
                .and(SignalFd::with_flags(&cont, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC))
        };
        Ok(Self(is_in_allocation.then(listen).transpose()?.map(|conts| Mutex::new((conts, None)))))
    }

    /// Until when to doubt a task that has just ended so.
    pub fn doubt_until(&self, status: ExitStatus, wall: Duration, now: Instant) -> Option<Instant> {
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let after_signal = STOPS.iter().any(|stop| signal == Some(*stop as i32)).then(|| now + AFTER_SIGNAL);
        let Some(state) = &self.0 else { return after_signal };
        let (conts, last_cont) = &mut *state.lock();
        *last_cont = conts.read_signal().ok().flatten().map(|_| now).or(*last_cont);
        let after_cont = last_cont.map(|when| when + AFTER_CONT).filter(|until| *until > now);
        let unprompted =
            Some(wall / PART).filter(|wait| *wait >= UNPROMPTED[0]).map(|wait| now + wait.min(UNPROMPTED[1]));
        after_signal.max(after_cont).max(unprompted)
    }
}
