//! How a task is started. Any of it may hang, so it needs nothing of the task's lane.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use berth_core::job::Stage;
use berth_core::watch::Fault;
use berth_topo::CpuSet;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::presence::Presence;
use crate::failure::Failure;
use crate::interpreters::{Channel, Interpreter, Kept};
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
    /// Of a call, with whether it has served others.
    pub(super) interpreter: Option<(Box<Interpreter>, bool)>,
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
        let result = match request.presence.launch.call() {
            Some(_) => self.call(request, node, thread_cpus),
            None => self.try_to_start(request, node, thread_cpus, notify),
        };
        if request.start.conclude() {
            return Some(result);
        }
        let started = result.ok()?;
        let first = started.first?;
        let _ = killpg(first, Signal::SIGKILL).and(waitpid(first, None));
        started
            .interpreter
            .into_iter()
            .for_each(|(interpreter, _)| _ = node.orphans.dismiss(interpreter.tag));
        None
    }

    fn try_to_start(
        &mut self,
        Request { presence: Presence { launch, tag, ranks, cgroup, .. }, start }: &Request,
        node: &Arc<Node>,
        thread_cpus: &CpuSet,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> Result<Started, Failure> {
        node.interpreters.make_room(launch, None, &node.orphans);
        if launch.batch.step.program.scratch.is_some() {
            node.scratch.make(launch.invocation().id, &node.context)?;
        }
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
                is_alone || lead.goes_first || lead.launcher.is_foreign()
            });
        let Prepared { mut command, pipes, faults } =
            self.preparer.prepare(launch, launcher, empties, || !start.is_abandoned(), node)?;
        command.cgroup = cgroup.as_ref().map(|cgroup| cgroup.entrance());
        let (first, pidfd) = node.spawner.spawn(&command, *tag, start, thread_cpus, &mut self.stack)?;
        Ok(Started { first: Some(first), pidfd, pipes, faults, interpreter: None })
    }

    /// Hands a call to an idle interpreter, or else starts one in its place.
    fn call(
        &mut self,
        Request { presence: Presence { launch, tag, .. }, start }: &Request,
        node: &Node,
        thread_cpus: &CpuSet,
    ) -> Result<Started, Failure> {
        let call = self.preparer.call(launch, node)?;
        node.interpreters.make_room(launch, Some(call.kin), &node.orphans);
        while let Some(mut kept) = node.interpreters.take(&call) {
            if start.is_abandoned() {
                node.interpreters.keep(kept);
                return Ok(Started::default());
            }
            kept.interpreter.meter.begin();
            if kept.interpreter.is_alive()
                && kept.interpreter.move_to(&call, launch, &node.orphans).is_ok()
                && kept.interpreter.hand_over(&call, launch).is_ok()
            {
                let Kept { interpreter, pidfd, pipes } = kept;
                let (first, interpreter) = (Some(interpreter.pid), Some((interpreter, true)));
                return Ok(Started { first, pidfd, pipes, faults: Vec::new(), interpreter });
            }
            node.interpreters.retire(kept);
        }
        let (channel, theirs) = Channel::new(call.variables.clone())
            .map_err(|error| Failure::of("make a socket for its interpreter", error))?;
        let Prepared { mut command, pipes, faults } =
            self.preparer.prepare(launch, None, false, || false, node)?;
        command.input = Some(theirs);
        let (pid, pidfd) = node.spawner.spawn(&command, *tag, start, thread_cpus, &mut self.stack)?;
        drop(command);
        let mut interpreter = Box::new(Interpreter::new(pid, *tag, channel, &call, launch));
        // If it has ended already, its code and its errors say why.
        let _ = interpreter.hand_over(&call, launch);
        Ok(Started { first: Some(pid), pidfd, pipes, faults, interpreter: Some((interpreter, false)) })
    }
}
