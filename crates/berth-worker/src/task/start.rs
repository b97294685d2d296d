//! How a task is started. Any of it may hang, so it needs nothing of the task's lane.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use berth_core::job::{Launcher, Stage};
use berth_core::watch::Fault;
use berth_topo::CpuSet;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::presence::Presence;
use crate::failure::Failure;
use crate::nest;
use crate::node::Node;
use crate::prepare::{Prepared, Preparer};
use crate::process::spawn::{Stack, Start};
use crate::ranks::rendezvous::Notice;

/// One try at starting a task.
pub struct Request {
    pub presence: Presence,
    pub(super) start: Arc<Start>,
}

#[derive(Default)]
pub struct Started {
    pub(super) first: Option<Pid>,
    pub(super) pidfd: Option<OwnedFd>,
    pub(super) pipes: [Option<OwnedFd>; 2],
    pub(super) faults: Vec<Fault>,
}

/// Each thread that starts tasks has one.
pub struct Starter {
    preparer: Preparer,
    stack: Stack,
}

impl Starter {
    pub fn new() -> nix::Result<Self> {
        Ok(Self { preparer: Preparer::default(), stack: Stack::new()? })
    }

    /// Nothing if the start was given up meanwhile. `thread_cpus` is the mask of the calling thread,
    /// and `notify` hears of the task's ranks.
    pub fn start(
        &mut self,
        request: &Request,
        node: &Arc<Node>,
        thread_cpus: &CpuSet,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> Option<Result<Started, Failure>> {
        let result = self.try_to_start(request, node, thread_cpus, notify);
        if request.start.conclude() {
            return Some(result);
        }
        let first = result.ok()?.first?;
        let _ = killpg(first, Signal::SIGKILL).and(waitpid(first, None));
        None
    }

    fn try_to_start(
        &mut self,
        Request { presence: Presence { launch, tag, ranks, .. }, start }: &Request,
        node: &Arc<Node>,
        thread_cpus: &CpuSet,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> Result<Started, Failure> {
        let launcher = match ranks {
            Some(ranks) => match ranks.open(node, notify)? {
                None => return Ok(Started::default()),
                launcher => launcher,
            },
            None if launch.stage == Stage::Command => nest::command(launch, node)?,
            None => None,
        };
        // Where several nodes write to one file, their leader empties it before the others start.
        let empties = launch.is_first()
            && launch.ranks.as_ref().is_none_or(|ranks| {
                let (lead, is_alone) = (&ranks.layout.lead, ranks.layout.members.len() == 1);
                is_alone || lead.goes_first || lead.launcher != Launcher::None
            });
        let Prepared { command, pipes, faults } =
            self.preparer.prepare(launch, launcher, empties, || !start.is_abandoned(), node)?;
        let (first, pidfd) = node.spawner.spawn(&command, *tag, start, thread_cpus, &mut self.stack)?;
        Ok(Started { first: Some(first), pidfd, pipes, faults })
    }
}
