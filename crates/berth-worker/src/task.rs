//! One running attempt: its limits, its ending, and the wait for its last process.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use berth_core::protocol::Ticket;
use berth_core::worker::Launch;
use berth_core::{Outcome, Usage};
use berth_topo::CpuSet;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgid};

use crate::hub::Hub;
use crate::prepare::Preparer;
use crate::process::orphans::Tag;
use crate::process::spawn::Stack;
use crate::process::{memory, sys, tree};
use crate::signals::STOPS;

/// How long processes that a task leaves behind may go on before they are told to end. It lets a
/// helper such as the `gzip` of `> >(gzip)` write its last block.
const LINGER: Duration = Duration::from_millis(500);
/// How often such processes are looked at.
const STRAY_POLL: Duration = Duration::from_millis(5);

/// A batch system signals all processes of an allocation, and may reach a task before the worker.
/// So a task that dies of such a signal keeps its place this long, to see whether the worker is next.
const DOUBT: Duration = Duration::from_millis(300);

pub struct Task {
    pub ticket: Ticket,
    pub pipes: [Option<OwnedFd>; 2],
    pub output_bytes: usize,
    /// Of the first process, which also leads the task's process group.
    pid: Pid,
    pidfd: Option<OwnedFd>,
    tag: Tag,
    started: Instant,
    grace: Duration,
    time_limit: Option<Instant>,
    memory_limit: Option<(u64, Instant)>,
    /// How the first process ended.
    status: Option<ExitStatus>,
    /// Why we ended it. A task that was told to stop has not succeeded, whatever it returns.
    verdict: Option<Outcome>,
    term_at: Option<Instant>,
    kill_at: Option<Instant>,
    /// Who has had TERM. A second one makes many programs abandon their clean-up.
    warned: Vec<Pid>,
    next_look: Option<Instant>,
    /// See [`DOUBT`].
    doubtful_until: Option<Instant>,
    usage: Usage,
}

impl Task {
    pub fn start(
        launch: &Launch,
        hub: &Hub,
        preparer: &mut Preparer,
        lane_cpus: &CpuSet,
        stack: &mut Stack,
    ) -> Result<Self, String> {
        let (command, pipes) = preparer.prepare(launch, hub)?;
        let (program, started) = (&launch.batch.step.program, Instant::now());
        let tag = hub.orphans.enrol();
        let (pid, pidfd) = hub
            .spawner
            .spawn(&command, tag, lane_cpus, stack)
            .inspect_err(|_| _ = hub.orphans.dismiss(tag))?;
        Ok(Self {
            ticket: launch.ticket,
            pipes,
            output_bytes: 0,
            pid,
            pidfd: Some(pidfd),
            tag,
            started,
            grace: program.grace,
            time_limit: program.time_limit.and_then(|limit| started.checked_add(limit)),
            memory_limit: program.memory_limit_bytes.map(|limit| (limit, started + memory::next_look(limit))),
            status: None,
            verdict: None,
            term_at: None,
            kill_at: None,
            warned: Vec::new(),
            next_look: None,
            doubtful_until: None,
            usage: Usage::default(),
        })
    }

    pub fn pidfd(&self) -> Option<&OwnedFd> {
        self.pidfd.as_ref()
    }

    /// When [`Self::supervise`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        let memory = self.memory_limit.map(|(_, due)| due);
        let signals = self.term_at.filter(|_| self.warned.is_empty()).or(self.kill_at);
        [self.time_limit, memory, self.next_look.or(signals)].into_iter().flatten().min()
    }

    pub fn end(&mut self, outcome: Outcome, grace: Duration) {
        if self.status.is_none() || self.doubtful_until.take().is_some() {
            self.verdict.get_or_insert(outcome);
        }
        self.terminate_at(Instant::now(), grace);
    }

    fn terminate_at(&mut self, when: Instant, grace: Duration) {
        self.term_at = self.term_at.into_iter().chain([when]).min();
        self.kill_at = self.kill_at.into_iter().chain(when.checked_add(grace)).min();
        (self.time_limit, self.memory_limit) = (None, None);
    }

    /// Collects the first process if it has ended, and gives back its descriptor.
    pub fn reap(&mut self) -> io::Result<Option<OwnedFd>> {
        let Some((status, usage)) = sys::try_reap(self.pid)? else { return Ok(None) };
        let now = Instant::now();
        self.usage =
            Usage { wall_us: (now - self.started).as_micros() as u64, ..sys::combine(self.usage, usage) };
        (self.status, self.next_look) = (Some(status), Some(now));
        self.terminate_at(now + LINGER, self.grace);
        let signal = status.signal().or(status.code().map(|code| code - 128));
        let may_be_for_all = self.verdict.is_none() && STOPS.iter().any(|stop| signal == Some(*stop as i32));
        self.doubtful_until = may_be_for_all.then(|| now + DOUBT);
        Ok(self.pidfd.take())
    }

    fn processes(&self, hub: &Hub) -> Vec<Pid> {
        let first = Some(self.pid).filter(|_| self.status.is_none());
        tree::with_descendants(first.into_iter().chain(hub.orphans.of(self.tag, self.pid)).collect())
    }

    /// Signals the processes that are ready for it, or else the first. Sent to all, it would kill
    /// the shell script around a program that checkpoints, or the children of a script that does.
    pub fn warn(&self, signal: i32, hub: &Hub) {
        let (Ok(signal), processes) = (Signal::try_from(signal), self.processes(hub)) else { return };
        let ready: Vec<Pid> = processes.iter().copied().filter(|pid| tree::awaits(*pid, signal)).collect();
        let chosen = if ready.is_empty() { &processes[..processes.len().min(1)] } else { &ready };
        chosen.iter().for_each(|pid| _ = kill(*pid, signal));
    }

    /// Does what is due. Gives the result once the last process is gone.
    pub fn supervise(&mut self, hub: &Hub, now: Instant) -> Option<(Outcome, Usage)> {
        let processes = self.processes(hub);
        if let Some(status) = self
            .status
            .filter(|_| processes.is_empty() && self.doubtful_until.is_none_or(|until| until <= now))
        {
            let usage = sys::combine(self.usage, hub.orphans.dismiss(self.tag));
            return Some((self.verdict.take().unwrap_or_else(|| outcome(status, hub)), usage));
        }
        if self.time_limit.is_some_and(|limit| limit <= now) {
            self.end(Outcome::TimedOut, self.grace);
        }
        if let Some((limit, _)) = self.memory_limit.filter(|(_, due)| *due <= now) {
            let used = memory::used_bytes(&processes, limit);
            self.usage.max_rss_bytes = self.usage.max_rss_bytes.max(used);
            self.memory_limit = Some((limit, now + memory::next_look(limit.saturating_sub(used))));
            if used > limit {
                self.end(Outcome::OutOfMemory, Duration::ZERO);
            }
        }
        let now = Instant::now();
        let killing = self.kill_at.is_some_and(|when| when <= now);
        if killing {
            self.signal(&processes, Signal::SIGKILL);
        } else if self.term_at.is_some_and(|when| when <= now) {
            let unwarned: Vec<Pid> = processes.into_iter().filter(|pid| !self.warned.contains(pid)).collect();
            self.signal(&unwarned, Signal::SIGTERM);
            // A stopped process cannot act on it.
            self.signal(&unwarned, Signal::SIGCONT);
            self.warned.extend(unwarned);
        }
        self.next_look = (killing || self.status.is_some()).then(|| now + STRAY_POLL);
        None
    }

    /// Errors mean that the process has just ended.
    fn signal(&self, processes: &[Pid], signal: Signal) {
        // The group also reaches a child that was forked since we looked. Its number is ours only
        // until the first process is reaped.
        let group = Some(self.pid).filter(|_| self.status.is_none());
        let _ = group.map(|group| killpg(group, signal));
        for pid in processes.iter().filter(|pid| group.is_none() || getpgid(Some(**pid)).ok() != group) {
            let _ = kill(*pid, signal);
        }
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
