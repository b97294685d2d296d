//! Which task a process belongs to.
//!
//! Every task carries a *tag* in two limits that do nothing to it. Unlike a process group or a
//! variable it survives `setsid` and `env -i`, and unlike a cgroup it needs no delegation.

use berth_core::protocol::{Process, Profile};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};

use crate::identity;
use crate::procfs::{self, Stat, Status};

/// Linux has not enforced the first since 2.4. The second bounds how long a real-time thread may
/// run without a pause, and a tag makes that days. It serves where a site or a script has set `ulimit -x`.
const CARRIERS: [Resource; 2] = [Resource::RLIMIT_LOCKS, Resource::RLIMIT_RTTIME];
const SERIAL_BITS: u32 = 40;

/// The worker's pid in the high bits and a serial number in the low ones, so that the tags of a Berth
/// that runs inside a task differ from ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u64);

impl Tag {
    pub fn first_of_this_worker() -> Self {
        Self(u64::from(std::process::id()) << SERIAL_BITS)
    }

    /// Whether the hard limits leave room for tags at all.
    pub fn can_be_set() -> bool {
        CARRIERS.iter().any(|carrier| getrlimit(*carrier).is_ok_and(|(_, hard)| hard == libc::RLIM_INFINITY))
    }

    /// Gives it to the calling process. This only makes system calls, and a finite hard limit refuses them.
    pub fn set(self) {
        CARRIERS.iter().for_each(|carrier| _ = setrlimit(*carrier, self.0, libc::RLIM_INFINITY));
    }

    pub fn of(pid: Pid) -> Option<Self> {
        let mut limits = CARRIERS.iter().filter_map(|carrier| soft_limit(pid, *carrier));
        limits.find(|limit| limit >> SERIAL_BITS > 0 && *limit != libc::RLIM_INFINITY).map(Self)
    }

    /// The living processes that carry it, whoever has adopted them.
    pub fn bearers(self) -> Vec<Pid> {
        bearers(|tag| tag == self).map(|(pid, _)| pid).collect()
    }
}

#[allow(unsafe_code)]
fn soft_limit(pid: Pid, resource: Resource) -> Option<u64> {
    let mut limit = libc::rlimit64 { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: nothing is set, and the old limit is written to a live local.
    (unsafe { libc::prlimit64(pid.as_raw(), resource as _, std::ptr::null(), &mut limit) } == 0)
        .then_some(limit.rlim_cur)
}

/// Root sees other users' processes, and everyone those in containers, whose workers may have the same pid as ours.
fn bearers(is_wanted: impl Fn(Tag) -> bool) -> impl Iterator<Item = (Pid, Stat)> {
    let is_ours = |pid: Pid| {
        Status::of(pid).is_some_and(|status| status.user == Uid::current())
            && procfs::pid_namespace(pid)
                .ok()
                .is_none_or(|theirs| procfs::pid_namespace(Pid::this()).ok() == Some(theirs))
    };
    let tagged = procfs::all().filter(move |pid| Tag::of(*pid).is_some_and(&is_wanted) && is_ours(*pid));
    tagged.filter_map(|pid| Some((pid, Stat::of(pid).filter(|stat| !stat.has_ended)?)))
}

pub fn is_inside_a_task() -> bool {
    Tag::of(Pid::this()).is_some()
}

/// Kills the processes of the tasks of a worker's inner process, whoever their parents are. Tells
/// whether it found any.
pub fn kill_tasks_of(worker: &Process) -> bool {
    let left = bearers(|tag| tag.0 >> SERIAL_BITS == u64::from(worker.pid));
    left.filter(|(pid, stat)| stat.start_ticks >= worker.start_ticks && kill(*pid, Signal::SIGKILL).is_ok())
        .count()
        > 0
}

/// Whether nothing runs any more on behalf of a worker; `None` if it ran where we cannot see.
///
/// When both its processes are killed at once, neither can end its tasks. So this kills what they
/// have left, and says yes once it finds nothing.
pub fn ensure_gone(worker: &Profile) -> Option<bool> {
    let inner = worker.processes.last()?;
    if worker.processes.iter().map(identity::is_alive).collect::<Option<Vec<bool>>>()?.contains(&true) {
        return Some(false);
    }
    // With the pid in use again, the tag may be that of a living worker.
    Some(identity::start_ticks(inner.pid).is_some() || !kill_tasks_of(inner))
}
