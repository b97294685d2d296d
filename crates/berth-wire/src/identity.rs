//! Naming hosts and processes so that another process can tell whether they still exist.

use std::{fs, io};

use berth_core::protocol::{Process, Profile};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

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

/// A task's processes carry a tag in their `RLIMIT_LOCKS`: the pid of their worker's inner process,
/// followed by this many bits.
pub const TAG_SERIAL_BITS: u32 = 40;

/// Whether nothing runs any more on behalf of a worker; `None` if it ran where we cannot see.
///
/// When both its processes are killed at once, neither can end its tasks. So this kills what they
/// have left, and says yes once it finds nothing.
pub fn ensure_gone(worker: &Profile) -> Option<bool> {
    let inner = worker.processes.last()?;
    if worker.processes.iter().map(is_alive).collect::<Option<Vec<bool>>>()?.contains(&true) {
        return Some(false);
    }
    // With the pid in use again, the tag may be that of a living worker.
    if start_ticks(inner.pid).is_some() {
        return Some(true);
    }
    Some(!kill_tagged(inner))
}

/// Kills the processes of a worker's tasks, whoever their parents are. Tells whether it found any.
pub fn kill_tagged(inner: &Process) -> bool {
    let is_left_over = |pid: &u32| {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap_or_default();
        let tag = limits.lines().find_map(|line| {
            line.strip_prefix("Max file locks")?.split_whitespace().next()?.parse::<u64>().ok()
        });
        tag.is_some_and(|tag| tag >> TAG_SERIAL_BITS == u64::from(inner.pid))
            && start_ticks(*pid).is_some_and(|start| start >= inner.start_ticks)
    };
    let names = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(is_left_over).filter(|pid| kill(Pid::from_raw(*pid as i32), Signal::SIGKILL).is_ok()).count()
        > 0
}
