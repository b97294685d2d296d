//! The signals that ask a process to stop, taken by a thread that waits for them. No handler is
//! installed, so none can run in a child that still shares our memory.

use std::io;
use std::sync::{Arc, OnceLock};

use berth_core::protocol::Leave;
use nix::sys::signal::{SigSet, Signal, raise};

use crate::process::sys;
use crate::surroundings::Surroundings;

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

/// The first signal that came, and what it meant.
pub type FirstStop = OnceLock<(Signal, Leave)>;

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

    /// For Ctrl-Z, and before any other thread is started. `pause` is called with true before this process stops, and with false once it goes on.
    pub fn relay_suspension(pause: impl Fn(bool) + Send + 'static) -> io::Result<()> {
        let suspension = SigSet::from(Signal::SIGTSTP);
        if sys::is_ignored(Signal::SIGTSTP) {
            return Ok(());
        }
        suspension.thread_block()?;
        crate::thread("suspension", move || {
            while suspension.wait().is_ok() {
                pause(true);
                // By its own action, which the kernel skips where no shell could continue us.
                let _ =
                    raise(Signal::SIGTSTP).and(suspension.thread_unblock()).and(suspension.thread_block());
                pause(false);
            }
        })
    }

    /// Passes on what each signal means, from a thread of its own, and notes the first. A second
    /// signal kills, unless it is a batch system's: those send theirs more than once.
    pub fn relay(
        self,
        surroundings: Arc<Surroundings>,
        first: Arc<FirstStop>,
        send_off: impl Fn(Leave) + Send + 'static,
    ) -> io::Result<()> {
        crate::thread("signals", move || {
            while let Ok(signal) = self.wait() {
                let leave = surroundings.meaning(signal);
                send_off(if first.set((signal, leave)).is_err() && leave != Leave::CutOff {
                    Leave::Kill
                } else {
                    leave
                });
            }
        })
    }

    pub fn wait(&self) -> io::Result<Signal> {
        Ok(self.0.wait()?)
    }
}
