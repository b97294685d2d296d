//! Naming hosts and processes so that another process can tell whether they still exist.

use std::{fs, io};

use berth_core::protocol::Process;

pub fn host() -> String {
    nix::unistd::gethostname().map_or_else(|_| "localhost".into(), |name| name.to_string_lossy().into_owned())
}

/// A random number that no other process will draw.
pub fn token() -> io::Result<u64> {
    Ok(getrandom::u64()?)
}

/// This boot of this kernel and our pid namespace: `BOOT_ID/NAMESPACE`.
pub fn space() -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{}/{}", boot.trim(), fs::read_link("/proc/self/ns/pid")?.display()))
}

pub fn process(pid: u32) -> io::Result<Process> {
    Ok(Process { space: space()?, pid, start_ticks: start_ticks(pid).ok_or(io::ErrorKind::NotFound)? })
}

/// `None` for a process that is gone or only waits to be reaped.
fn start_ticks(pid: u32) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name comes before these fields, and may hold spaces and parentheses.
    let stat = String::from_utf8_lossy(&stat);
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
    fields.nth(18)?.parse().ok()
}

/// `None` if it ran somewhere that we cannot see.
pub fn is_alive(process: &Process) -> Option<bool> {
    (space().ok()? == process.space).then(|| start_ticks(process.pid) == Some(process.start_ticks))
}
