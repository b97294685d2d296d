//! Starting a program from one of our threads, all of which have signals blocked.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::{SigSet, Signal};

/// Has a program start with no signal blocked, and get `signal` when the calling thread ends.
pub fn tie_with(command: &mut Command, signal: Signal) -> &mut Command {
    let tie =
        move || Ok(nix::sys::prctl::set_pdeathsig(signal).and_then(|()| SigSet::empty().thread_set_mask())?);
    // SAFETY: between `fork` and `exec` it makes two system calls and allocates nothing.
    unsafe { command.pre_exec(tie) }
}
