//! The signals that ask a process to stop, taken by a thread that waits for them. No handler is
//! installed, so none can run in a child that still shares our memory.

use std::io;

use nix::sys::signal::{SigSet, Signal};

use crate::process::sys;

/// The last four are those by which batch systems announce an allocation's end.
pub(crate) const STOPS: [Signal; 7] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGXCPU,
];

pub struct Stops(SigSet);

impl Stops {
    /// Call it before any thread is started, so that all inherit the mask.
    pub fn block() -> io::Result<Self> {
        sys::restore_child_signal();
        let mut set = SigSet::from_iter(STOPS);
        // `nohup` means that hanging up must not stop us.
        if !sys::is_ignored(Signal::SIGHUP) {
            set.add(Signal::SIGHUP);
        }
        set.thread_block()?;
        Ok(Self(set))
    }

    pub fn wait(&self) -> io::Result<Signal> {
        Ok(self.0.wait()?)
    }
}
