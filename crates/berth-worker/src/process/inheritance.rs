//! What a worker has inherited that its tasks must not, and what its own limits leave room for.

use std::os::fd::RawFd;

use berth_core::job::{Job, Rlimit};
use berth_core::watch::Fault;
use berth_core::worker::Shortage;
use berth_host::limits;
use berth_host::procfs::{self, Status};
use nix::unistd::{Pid, Uid};

use super::sys;

/// Two pipes, and one that tells of its end.
const DESCRIPTORS_PER_TASK: u64 = 3;
/// For starts that are under way, for ranks, and for reading `/proc`.
const SPARE_DESCRIPTORS: u64 = 96;
/// A shell and a short pipeline. A task that cannot fork fails, so it must be left the room.
const PROCESSES_PER_TASK: u64 = 4;
const SPARE_PROCESSES: u64 = 8;
/// Under a higher limit, it is not worth the time to count the user's processes.
const AMPLE_PROCESSES: u64 = 16_384;

/// The worker's own, as it was started with them.
pub struct Limits {
    pub umask: Option<u32>,
    rlimits: [(u64, u64); Rlimit::ALL.len()],
}

impl Limits {
    pub fn own() -> Self {
        Self {
            umask: Status::of(nix::unistd::Pid::this()).and_then(|status| status.umask),
            rlimits: Rlimit::ALL.map(limits::own),
        }
    }

    /// What a job's tasks must set. Ours on open files has been raised, and `select` breaks above the usual one.
    pub fn of(&self, job: &Job, faults: &mut Vec<Fault>) -> Vec<(Rlimit, u64, u64)> {
        let mut changes = Vec::new();
        for (kind, own @ (soft, hard)) in Rlimit::ALL.into_iter().zip(self.rlimits) {
            let wish = job.ulimits.iter().find(|limit| limit.kind == kind);
            let given = wish.map_or(soft, |wish| wish.within(own));
            faults.extend(
                wish.filter(|wish| wish.is_chosen && wish.soft > given).map(|wish| Fault::LimitLowered {
                    kind,
                    wanted: wish.soft,
                    given,
                }),
            );
            changes.extend((given != limits::own(kind).0).then_some((kind, given, hard)));
        }
        changes
    }
}

/// Done once here, it costs a task nothing. Call it before any thread is started.
pub fn keep_from_tasks(passed_on: &[RawFd]) {
    sys::block_instead_of_ignoring();
    let open = procfs::descriptors(Pid::this()).into_iter().map(|(number, _)| number);
    open.filter(|number| *number > 2 && !passed_on.contains(number)).for_each(sys::close_on_exec);
}

/// How many tasks can run at once, and what bounds that.
pub fn most_tasks() -> (usize, Shortage) {
    let free = limits::own(Rlimit::OpenFiles).0.saturating_sub(procfs::descriptors(Pid::this()).len() as u64);
    let by_descriptors = (free - SPARE_DESCRIPTORS.min(free / 2)) / DESCRIPTORS_PER_TASK;
    // Root has no such limit.
    let limit = Some(limits::own(Rlimit::Processes).0)
        .filter(|limit| *limit < AMPLE_PROCESSES && !Uid::current().is_root());
    let by_processes = limit.map_or(u64::MAX, |limit| {
        let own = procfs::all().filter_map(Status::of).filter(|status| status.user == Uid::current());
        limit.saturating_sub(own.map(|status| status.threads).sum::<u64>() + SPARE_PROCESSES)
            / PROCESSES_PER_TASK
    });
    if by_processes < by_descriptors {
        (by_processes as usize, Shortage::Processes)
    } else {
        (by_descriptors as usize, Shortage::Descriptors)
    }
}
