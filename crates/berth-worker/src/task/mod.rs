//! One running attempt: its limits, its ending, and the wait for its last process.

mod doubt;
mod presence;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::protocol::Ticket;
use berth_core::worker::Launch;
use berth_core::{Outcome, Usage};
use berth_topo::{CpuSet, affinity};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};

pub use self::doubt::Doubt;
pub use self::presence::Presence;
use crate::hub::Hub;
use crate::mpi::door::Door;
use crate::prepare::Preparer;
use crate::process::spawn::Stack;
use crate::process::{memory, orphans, sys, tree};
use crate::{nest, observe, sight};

/// How long processes that a task leaves behind may go on before they are told to end. It lets a
/// helper such as the `gzip` of `> >(gzip)` write its last block.
const LINGER: Duration = Duration::from_millis(500);
/// How often such processes are looked at.
const STRAY_POLL: Duration = Duration::from_millis(5);
/// Ranks are looked at after a tenth of the time that they have run, within these bounds.
const GUEST_POLL: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(1)];
/// How long a launcher gets to tear down, once its ranks have had their grace.
const TEAR_DOWN: Duration = Duration::from_secs(2);

pub struct Task {
    pub ticket: Ticket,
    pub pipes: [Option<OwnedFd>; 2],
    pub output_bytes: usize,
    presence: Presence,
    pidfd: Option<OwnedFd>,
    time_limit: Option<Instant>,
    memory_limit: Option<(u64, Instant)>,
    /// How the first process ended. Without one, it is set when nothing more is to come.
    status: Option<ExitStatus>,
    /// Why we ended it. A task that was told to stop has not succeeded, whatever it returns.
    verdict: Option<Outcome>,
    term_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// Who has had TERM. A second one makes many programs abandon their clean-up.
    warned: Vec<Pid>,
    next_look: Option<Instant>,
    /// See [`Doubt`].
    doubtful_until: Option<Instant>,
    usage: Usage,
}

impl Task {
    pub fn start(
        launch: &Arc<Launch>,
        hub: &Arc<Hub>,
        preparer: &mut Preparer,
        lane_cpus: &CpuSet,
        stack: &mut Stack,
    ) -> Result<Self, String> {
        let (step, started, tag) = (&launch.batch.step, Instant::now(), hub.orphans.enrol());
        let mut task = Self {
            ticket: launch.ticket,
            pipes: [None, None],
            output_bytes: 0,
            presence: Presence {
                launch: launch.clone(),
                started,
                gpu_time: (!launch.placement.gpus.is_empty()).then(Arc::default),
                first: None,
                group: None,
                tag,
                guests: None,
            },
            pidfd: None,
            time_limit: step.plan.timing.limit.and_then(|limit| started.checked_add(limit)),
            memory_limit: step
                .program
                .memory_limit_bytes
                .map(|limit| (limit, started + memory::next_look(limit))),
            status: None,
            verdict: None,
            term_at: None,
            kill_at: None,
            warned: Vec::new(),
            next_look: launch.ranks.as_ref().map(|_| started + GUEST_POLL[0]),
            doubtful_until: None,
            usage: Usage::default(),
        };
        task.spawn(hub, preparer, lane_cpus, stack).inspect_err(|_| _ = task.release(hub))?;
        Ok(task)
    }

    fn spawn(
        &mut self,
        hub: &Arc<Hub>,
        preparer: &mut Preparer,
        lane_cpus: &CpuSet,
        stack: &mut Stack,
    ) -> Result<(), String> {
        let Presence { launch, first, group, tag, guests, .. } = &mut self.presence;
        let mut launcher = nest::command(launch, hub)?;
        if launcher.is_none() && launch.ranks.is_some() {
            let (ranks, own) = Door::open(hub, launch, *tag)?;
            (*guests, launcher) = (Some(ranks), own);
            if launcher.is_none() {
                return Ok(());
            }
        }
        let (command, pipes) = preparer.prepare(launch, launcher, hub)?;
        let (pid, pidfd) = hub.spawner.spawn(&command, *tag, lane_cpus, stack)?;
        (*first, *group, self.pidfd, self.pipes) = (Some(pid), Some(pid), Some(pidfd), pipes);
        Ok(())
    }

    /// Gives all that the task has used.
    fn release(&self, hub: &Hub) -> Usage {
        let waited_for = self.usage.combined(hub.orphans.dismiss(self.presence.tag));
        let seen = self.presence.guests.as_ref().map(|guests| guests.finish()).unwrap_or_default();
        let gpu_busy_us = self.presence.gpu_time.as_ref().and_then(|time| time.busy_us(self.usage.wall_us));
        // Ranks below our own launcher are in both figures.
        Usage { cpu_us: waited_for.cpu_us.max(seen.cpu_us), gpu_busy_us, ..waited_for.combined(seen) }
    }

    pub fn pidfd(&self) -> Option<&OwnedFd> {
        self.pidfd.as_ref()
    }

    pub fn presence(&self) -> Option<Presence> {
        self.status.is_none().then(|| self.presence.clone())
    }

    /// For a task without ranks that is to have its map shown. That of ranks comes from their door.
    pub fn first_sight(&self, hub: &Hub) -> Option<affinity::Host> {
        let Presence { launch, first, guests, .. } = &self.presence;
        let first = first.filter(|_| launch.batch.step.program.map_columns.is_some() && guests.is_none())?;
        Some(sight::at_launch(hub, launch, vec![observe::rank(&[first], None).cpus]))
    }

    /// When [`Self::supervise`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        let memory = self.memory_limit.map(|(_, due)| due);
        let signals = self.term_at.filter(|_| self.warned.is_empty()).or(self.kill_at);
        [self.time_limit, memory, self.next_look.or(signals)].into_iter().flatten().min()
    }

    pub fn end(&mut self, outcome: Outcome, grace: Duration) {
        let now = Instant::now();
        self.look_at_guests(now);
        if self.status.is_none() || self.doubtful_until.take().is_some() {
            self.verdict.get_or_insert(outcome);
        }
        if self.presence.first.is_none() && self.status.is_none() {
            self.close(ExitStatus::default(), now);
        }
        self.terminate_at(now, grace);
        self.next_look = self.next_look.map(|_| now);
    }

    fn terminate_at(&mut self, when: Instant, grace: Duration) {
        self.term_at = self.term_at.into_iter().chain([when]).min();
        self.kill_at = self.kill_at.into_iter().chain(when.checked_add(grace)).min();
        (self.time_limit, self.memory_limit) = (None, None);
        self.presence.guests.iter().for_each(|guests| guests.close());
    }

    /// From now on, the task only waits for the processes that it has left.
    fn close(&mut self, status: ExitStatus, now: Instant) {
        self.usage.wall_us = (now - self.presence.started).as_micros() as u64;
        (self.status, self.next_look, self.presence.first) = (Some(status), Some(now), None);
        self.terminate_at(now + LINGER, self.grace());
    }

    fn grace(&self) -> Duration {
        self.presence.launch.batch.step.program.grace
    }

    /// Collects the first process if it has ended, and gives back its descriptor.
    pub fn reap(&mut self, hub: &Hub) -> io::Result<Option<OwnedFd>> {
        let Some((status, usage)) = self.presence.first.map(sys::try_reap).transpose()?.flatten() else {
            return Ok(None);
        };
        let now = Instant::now();
        self.usage = self.usage.combined(usage);
        self.close(status, now);
        self.doubtful_until =
            hub.doubt.until(status, now - self.presence.started, now).filter(|_| self.verdict.is_none());
        Ok(self.pidfd.take())
    }

    /// Where the launcher is on another node, our part is over once our ranks are.
    fn look_at_guests(&mut self, now: Instant) {
        let Some(guests) = self.presence.guests.clone() else { return };
        guests.look();
        if self.presence.first.is_none() && self.status.is_none() && guests.have_all_come_and_gone() {
            self.close(ExitStatus::default(), now);
        }
    }

    /// Signals the processes that are ready for it, or else the first, of each rank. Sent to all, it
    /// would kill the shell script around a program that checkpoints, or the children of a script that does.
    pub fn warn(&self, signal: i32, hub: &Hub) {
        let Ok(signal) = Signal::try_from(signal) else { return };
        for processes in self.presence.by_rank(hub) {
            let ready: Vec<Pid> =
                processes.iter().copied().filter(|pid| tree::awaits(*pid, signal)).collect();
            let chosen = if ready.is_empty() { &processes[..processes.len().min(1)] } else { &ready };
            chosen.iter().for_each(|pid| _ = kill(*pid, signal));
        }
    }

    /// Does what is due. Gives the result once the last process is gone.
    pub fn supervise(&mut self, hub: &Hub, now: Instant) -> Option<(Outcome, Usage)> {
        self.look_at_guests(now);
        let mut processes = self.presence.processes(hub);
        if self.presence.guests.is_some() && self.status.is_some() {
            presence::add_new(&mut processes, orphans::tagged(self.presence.tag));
        }
        if let Some(status) = self.status.filter(|_| processes.is_empty()) {
            self.next_look = self.doubtful_until.filter(|until| *until > now);
            let result = || (self.verdict.clone().unwrap_or_else(|| outcome(status, hub)), self.release(hub));
            return self.next_look.is_none().then(result);
        }
        if self.time_limit.is_some_and(|limit| limit <= now) {
            self.end(Outcome::TimedOut, self.grace());
        }
        if let Some((limit, _)) = self.memory_limit.filter(|(_, due)| *due <= now) {
            let used = self
                .presence
                .by_rank(hub)
                .iter()
                .map(|rank| memory::used_bytes(rank, limit))
                .max()
                .unwrap_or(0);
            self.usage.max_rss_bytes = self.usage.max_rss_bytes.max(used);
            self.memory_limit = Some((limit, now + memory::next_look(limit.saturating_sub(used))));
            if used > limit {
                self.end(Outcome::OutOfMemory, Duration::ZERO);
            }
        }
        let now = Instant::now();
        let is_killing = self.send_signals(processes, hub, now);
        self.next_look = match &self.presence.guests {
            Some(_) if self.term_at.is_some() => Some(now + GUEST_POLL[0]),
            Some(_) => Some(now + ((now - self.presence.started) / 10).clamp(GUEST_POLL[0], GUEST_POLL[1])),
            None => (is_killing || self.status.is_some()).then(|| now + STRAY_POLL),
        };
        None
    }

    /// Tells whether the grace is over.
    ///
    /// A launcher that gets TERM kills its ranks at once, and one that gets KILL leaves them running.
    /// So the ranks get their signals from us, and the launcher, which as a rule ends with them, gets
    /// its own only when their grace is over.
    fn send_signals(&mut self, mut processes: Vec<Pid>, hub: &Hub, now: Instant) -> bool {
        let is_due = |when: Option<Instant>| when.is_some_and(|when| when <= now);
        let is_killing = is_due(self.kill_at);
        let mut group = self.presence.first;
        let has_launched = self.presence.guests.as_ref().is_some_and(|guests| guests.has_any_come());
        if has_launched && group.is_some() && !is_due(self.kill_at.map(|when| when + TEAR_DOWN)) {
            let ranks = self.presence.by_rank(hub).concat();
            if is_killing {
                self.term(Vec::from_iter(group), None);
            }
            (processes, group) = (ranks, None);
        }
        // A child instance passes it on. Its tasks must not get it twice.
        if let Some(first) =
            self.presence.first.filter(|_| !is_killing && self.presence.launch.batch.step.program.nests)
        {
            (processes, group) = (vec![first], None);
        }
        if is_killing {
            signal(&processes, group, Signal::SIGKILL);
        } else if is_due(self.term_at) {
            let group = group.filter(|first| !self.warned.contains(first));
            self.term(processes, group);
        }
        is_killing
    }

    fn term(&mut self, mut processes: Vec<Pid>, group: Option<Pid>) {
        processes.retain(|pid| !self.warned.contains(pid));
        signal(&processes, group, Signal::SIGTERM);
        // A stopped process cannot act on it.
        signal(&processes, group, Signal::SIGCONT);
        self.warned.extend(processes);
    }
}

/// The group also reaches a child that was forked since we looked. Its number is ours only until the
/// first process is reaped. Errors mean that a process has just ended.
fn signal(processes: &[Pid], group: Option<Pid>, signal: Signal) {
    let _ = group.map(|group| killpg(group, signal));
    for pid in processes.iter().filter(|pid| group.is_none() || getpgid(Some(**pid)).ok() != group) {
        let _ = kill(*pid, signal);
    }
}

fn outcome(status: ExitStatus, hub: &Hub) -> Outcome {
    const KILL: i32 = Signal::SIGKILL as i32;
    match (status.code(), status.signal()) {
        // A shell passes on the fate of its child as 128 and the signal.
        (code, signal) if (signal == Some(KILL) || code == Some(128 + KILL)) && hub.oom_kills.claim() => {
            Outcome::OutOfMemory
        }
        (Some(code), _) => Outcome::Exited(code),
        (None, signal) => Outcome::Signalled(signal.unwrap_or(0)),
    }
}
