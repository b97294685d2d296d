//! One process that serves calls.

use std::collections::HashSet;
use std::io;
use std::os::fd::OwnedFd;

use berth_core::JobId;
use berth_core::job::Bind;
use berth_core::worker::Launch;
use berth_host::procfs;
use berth_host::tag::Tag;
use berth_topo::{Amount, CpuSet, GpuToken};
use nix::errno::Errno;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::channel::Channel;
use super::meter::Meter;
use crate::prepare::{Call, Kin};
use crate::process::orphans::Orphans;
use crate::process::sys;

/// Threads that start faster than they can be bound are left to the sampler's findings after so many passes.
const MOST_PASSES: usize = 8;

pub struct Interpreter {
    pub pid: Pid,
    /// Each of its calls has it.
    pub tag: Tag,
    pub channel: Channel,
    pub meter: Meter,
    pub(super) kin: Kin,
    pub(super) gpus: Vec<GpuToken>,
    /// These three are of its last call.
    pub(super) gpu_share: Amount,
    pub(super) job: JobId,
    pub(super) cpus: Option<CpuSet>,
    pub(super) calls_left: Option<u32>,
}

/// With what a lane watches while it serves a call.
pub struct Kept {
    pub interpreter: Box<Interpreter>,
    pub pidfd: Option<OwnedFd>,
    pub pipes: [Option<OwnedFd>; 2],
}

impl Interpreter {
    /// Of a process that has been started in the call's place.
    pub fn new(pid: Pid, tag: Tag, channel: Channel, call: &Call, launch: &Launch) -> Self {
        Self {
            pid,
            tag,
            channel,
            meter: Meter::new(pid),
            kin: call.kin,
            gpus: launch.placement.gpus.clone(),
            gpu_share: launch.room.own_gpu_share,
            job: launch.batch.loan.step.job,
            cpus: call.cpus.clone(),
            calls_left: launch.batch.step.plan.calls.and_then(|calls| calls.per_interpreter),
        }
    }

    /// Its socket cannot tell, since a child may hold that open.
    pub fn is_alive(&self) -> bool {
        let flags = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT;
        waitid(Id::Pid(self.pid), flags) == Ok(WaitStatus::StillAlive)
    }

    pub fn hand_over(&mut self, call: &Call, launch: &Launch) -> io::Result<()> {
        (self.job, self.gpu_share) = (launch.batch.loan.step.job, launch.room.own_gpu_share);
        self.calls_left = self.calls_left.map(|left| left.saturating_sub(1));
        self.channel.send(&call.variables, launch.call().unwrap_or_default())
    }

    pub(super) fn processes(&self, is_reaped: bool, orphans: &Orphans) -> Vec<Pid> {
        let own = Some(self.pid).filter(|_| !is_reaped);
        procfs::with_descendants(own.into_iter().chain(orphans.of(self.tag, Some(self.pid))).collect())
    }

    /// Binds all threads of all its processes to the place of its next call. The last may have changed their masks.
    pub fn move_to(&mut self, call: &Call, launch: &Launch, orphans: &Orphans) -> Result<(), Errno> {
        // OpenMP has pinned its threads, and it only serves calls on the same CPUs.
        let is_pinned = launch.batch.step.program.bind == Bind::Threads;
        let Some(cpus) = call.cpus.as_ref().filter(|_| !is_pinned) else { return Ok(()) };
        if self.cpus == call.cpus && sys::affinity_of(self.pid) == call.cpus {
            return Ok(());
        }
        sys::bind(self.pid, cpus)?;
        let mut bound = HashSet::new();
        for _ in 0..MOST_PASSES {
            let threads = self.processes(false, orphans).into_iter().flat_map(procfs::threads);
            let new = Vec::from_iter(threads.filter(|thread| bound.insert(*thread)));
            // An error means that the thread has just ended.
            new.iter().for_each(|thread| _ = sys::bind(*thread, cpus));
            if new.is_empty() {
                break;
            }
        }
        self.cpus = call.cpus.clone();
        Ok(())
    }
}
