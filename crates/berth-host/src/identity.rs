//! Naming hosts and processes so that another process can tell whether they still exist.

use std::io;

use berth_core::protocol::Process;
use nix::unistd::Pid;

use crate::procfs::{self, Stat};

pub fn host() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().into_owned())
}

/// A random number that no other process will draw.
pub fn token() -> io::Result<u64> {
    Ok(getrandom::u64()?)
}

/// This boot of this kernel and our pid namespace: `BOOT_ID/NAMESPACE`.
pub fn space() -> io::Result<String> {
    Ok(format!("{}/{}", procfs::boot_id()?, procfs::pid_namespace(Pid::this())?.display()))
}

pub fn process(pid: u32) -> io::Result<Process> {
    Ok(Process { space: space()?, pid, start_ticks: start_ticks(pid).ok_or(io::ErrorKind::NotFound)? })
}

/// `None` for a process that is gone or only waits to be reaped.
pub(crate) fn start_ticks(pid: u32) -> Option<u64> {
    Stat::of(Pid::from_raw(pid as i32)).filter(|stat| !stat.has_ended).map(|stat| stat.start_ticks)
}

/// `None` if it ran somewhere that we cannot see.
pub fn is_alive(process: &Process) -> Option<bool> {
    (space().ok()? == process.space).then(|| start_ticks(process.pid) == Some(process.start_ticks))
}
