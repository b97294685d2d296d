//! One attempt: it carries out what its [`Supervisor`] decides.

mod call;
mod gpu_time;
mod presence;
mod start;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;
use std::time::Instant;

use berth_core::job::Stage;
use berth_core::protocol::{Stream, Ticket};
use berth_core::supervisor::{Action, Census, Role, Supervisor, Target, Terms};
use berth_core::watch::Fault;
use berth_core::worker::Launch;
use berth_core::{Outcome, Usage};
use berth_topo::CpuSet;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::call::Call;
#[cfg(test)]
pub use self::gpu_time::GpuTime;
pub use self::presence::Presence;
pub use self::start::{Request, Started, Starter};
use crate::cut_off::CutOffWatch;
use crate::node::Node;
use crate::process::spawn::Start;
use crate::process::sys;
use crate::process::tree::{self, Warned};
use crate::ranks::rendezvous::Rendezvous;
use crate::ranks::seating::Seating;
use crate::ranks::table::News;

/// Enough for a launcher to say why it starts no rank.
const ERROR_BYTES: usize = 4096;

pub struct Task {
    pub ticket: Ticket,
    pub supervisor: Supervisor,
    pub pipes: [Option<OwnedFd>; 2],
    pub output_bytes: usize,
    /// The first that a launcher has written, or the process that copies for it.
    pub first_errors: Vec<u8>,
    pub has_processes: bool,
    /// What has happened to it, and is yet to be reported.
    pub faults: Vec<Fault>,
    terms: Terms,
    presence: Presence,
    start: Arc<Start>,
    pidfd: Option<OwnedFd>,
    call: Option<Call>,
    /// As last counted.
    processes: Vec<Pid>,
    warned: Warned,
    has_named_leftovers: bool,
    usage: Usage,
}

/// What the state machine must hear of.
pub enum Report {
    RanksGone,
    Ended(Outcome, Usage),
}

impl Task {
    pub fn new(launch: Arc<Launch>, seating: Option<Seating>, node: &Node) -> Self {
        let (now, tag, mut terms) = (Instant::now(), node.orphans.enrol(), Terms::new(&launch));
        let cgroup = presence::cgroup_for(&launch, &terms, tag, node);
        // Each rank's own limit is still kept by looking.
        terms.memory_limit_bytes.take_if(|_| cgroup.is_some() && launch.ranks.is_none());
        // No rank calls on a task that nests.
        let ranks = seating
            .filter(|_| terms.role != Role::Nest)
            .map(|seating| Arc::new(Rendezvous::new(seating, launch.clone(), tag)));
        let gpu_time = (!launch.placement.gpus.is_empty()).then(Arc::default);
        Self {
            ticket: launch.ticket,
            supervisor: Supervisor::new(terms, now),
            pipes: [None, None],
            output_bytes: 0,
            first_errors: Vec::new(),
            has_processes: false,
            faults: Vec::new(),
            terms,
            presence: Presence {
                launch,
                started: now,
                gpu_time,
                is_warm: false,
                first: None,
                group: None,
                tag,
                cgroup,
                ranks,
            },
            start: Arc::default(),
            pidfd: None,
            call: None,
            processes: Vec::new(),
            warned: Warned::default(),
            has_named_leftovers: false,
            usage: Usage::default(),
        }
    }

    pub fn launch(&self) -> &Launch {
        &self.presence.launch
    }

    pub fn request(&self) -> Request {
        Request { presence: self.presence.clone(), start: self.start.clone() }
    }

    pub fn postpone(&mut self, now: Instant) {
        (self.start, self.presence.started) = (Arc::default(), now);
        self.supervisor.handle_postponed(now);
    }

    pub fn started(
        &mut self,
        Started { first, pidfd, pipes, faults, interpreter }: Started,
        node: &Node,
        now: Instant,
    ) {
        if let Some((interpreter, is_warm)) = interpreter {
            is_warm.then(|| node.orphans.dismiss(std::mem::replace(&mut self.presence.tag, interpreter.tag)));
            (self.presence.is_warm, self.call) =
                (is_warm, Some(Call { interpreter, answer: None, is_last: false }));
        }
        (self.presence.first, self.presence.group, self.pidfd, self.pipes, self.faults) =
            (first, first, pidfd, pipes, faults);
        self.has_processes = true;
        self.presence.ranks.iter().for_each(|ranks| ranks.note_started());
        self.supervisor.handle_started(now);
    }

    pub fn note_output(&mut self, stream: Stream, bytes: &[u8]) {
        self.output_bytes += bytes.len();
        if stream == Stream::Stderr
            && (matches!(self.terms.role, Role::Launcher { .. }) || self.launch().stage.copies())
        {
            self.first_errors.extend(bytes.iter().take(ERROR_BYTES - self.first_errors.len()));
        }
    }

    pub fn pidfd(&self) -> Option<&OwnedFd> {
        self.pidfd.as_ref()
    }

    pub fn presence(&self) -> Option<Presence> {
        self.supervisor.is_running().then(|| self.presence.clone())
    }

    /// For a task without ranks that is to have its map shown. Ranks report their own.
    pub fn mask_to_show(&self) -> Option<CpuSet> {
        let Presence { launch, first, ranks, .. } = &self.presence;
        let first = first.filter(|_| {
            launch.batch.step.program.map_columns.is_some()
                && ranks.is_none()
                && launch.stage == Stage::Command
        })?;
        Some(sys::affinity_of(first).unwrap_or_default())
    }

    /// Whether it is a launcher that has not got as far as starting a rank here.
    pub fn is_fruitless_launcher(&self) -> bool {
        matches!(self.terms.role, Role::Launcher { .. })
            && self.presence.ranks.as_ref().is_some_and(|ranks| !ranks.table.has_any_come())
    }

    /// Collects the first process if it has ended, and gives back its descriptor.
    pub fn reap(&mut self, node: &Node, cut_offs: &CutOffWatch) -> io::Result<Option<OwnedFd>> {
        let Some(sys::Reaped { status, mut usage, faults }) =
            self.presence.first.map(sys::try_reap).transpose()?.flatten()
        else {
            return Ok(None);
        };
        let now = Instant::now();
        usage.max_rss_bytes = node.own_peak.of_child(usage.max_rss_bytes, faults);
        self.presence.first = None;
        self.give_up_interpreter();
        match &self.call {
            Some(Call { answer: Some(_), .. }) => return Ok(self.pidfd.take()),
            Some(call) => self.usage = self.usage.combined(call.interpreter.meter.last(usage)),
            None => self.usage = self.usage.combined(usage),
        }
        let outcome = status.code().map_or(Outcome::Signalled(status.signal().unwrap_or(0)), Outcome::Exited);
        self.supervisor.handle_exit(
            outcome,
            cut_offs.doubt_until(status, now - self.presence.started, now),
            now,
        );
        Ok(self.pidfd.take())
    }

    /// Signals the processes that are ready for it, or else the first, of each rank. Sent to all, it
    /// would kill the shell script around a program that checkpoints, or the children of a script that does.
    pub fn warn(&self, signal: i32, node: &Node) {
        let Ok(signal) = Signal::try_from(signal) else { return };
        for mut processes in self.presence.by_rank(node) {
            tree::spare_container(&mut processes);
            let is_ready =
                |pid: &Pid| berth_host::procfs::Status::of(*pid).is_some_and(|status| status.awaits(signal));
            let ready: Vec<Pid> = processes.iter().copied().filter(is_ready).collect();
            let chosen = if ready.is_empty() { &processes[..processes.len().min(1)] } else { &ready };
            chosen.iter().for_each(|pid| _ = kill(*pid, signal));
        }
    }

    /// Does what is due, up to the first thing that has to be reported.
    pub fn supervise(&mut self, node: &Node, now: Instant) -> Option<Report> {
        let mut may_count = true;
        loop {
            self.hear_from_ranks(now);
            while let Some(action) = self.supervisor.poll_action() {
                tracing::debug!(task = ?self.presence.launch.invocation().id, ?action, "supervising");
                if let Some(report) = self.carry_out(action, node, now) {
                    return Some(report);
                }
                self.hear_from_ranks(now);
            }
            // Once, so that a busy task cannot keep its lane from the others.
            self.supervisor.due().filter(|due| *due <= now && std::mem::take(&mut may_count))?;
            let census = self.census(node);
            self.hear_from_ranks(now);
            self.supervisor.handle_census(census, now);
        }
    }

    fn hear_from_ranks(&mut self, now: Instant) {
        let Some(ranks) = self.presence.ranks.as_ref().filter(|_| self.supervisor.has_started()) else {
            return;
        };
        for news in ranks.table.take_news() {
            match news {
                News::Came => self.supervisor.handle_rank_came(),
                News::Ended(end) => {
                    self.faults.extend(
                        end.leftovers.filter(|_| !std::mem::replace(&mut self.has_named_leftovers, true)),
                    );
                    self.supervisor.handle_rank_ended(end.failure, now);
                }
            }
        }
    }

    fn all_processes(&self, node: &Node) -> Vec<Pid> {
        let mut all = self.presence.processes(node);
        // What a rank has left to some daemon.
        if self.presence.ranks.is_some() && !self.supervisor.is_running() {
            tree::add_new(&mut all, self.presence.tag.bearers());
        }
        all
    }

    fn census(&mut self, node: &Node) -> Census {
        if self.leaves_interpreter() {
            return Census::default();
        }
        let (wanted, table) =
            (self.supervisor.wanted(), self.presence.ranks.as_ref().map(|ranks| &ranks.table));
        table.iter().for_each(|table| table.note_usage());
        self.processes = self.all_processes(node);
        let by_rank = table
            .map(|table| table.trees())
            .filter(|_| self.supervisor.is_running() || self.terms.role != Role::Plain);
        let by_rank = by_rank.as_deref().unwrap_or(std::slice::from_ref(&self.processes));
        let limit = self.terms.memory_limit_bytes.filter(|_| wanted.memory);
        let memory_bytes = limit
            .and_then(|limit| by_rank.iter().map(|rank| tree::memory_bytes(rank, limit)).max())
            .unwrap_or(0);
        // Below the limit, the figure counts shared pages many times.
        if limit.is_some_and(|limit| memory_bytes > limit) {
            self.usage.max_rss_bytes = self.usage.max_rss_bytes.max(memory_bytes);
        }
        let (activity, is_busy) = if wanted.activity { tree::activity(&self.processes) } else { (0, false) };
        let (of_ranks, warned) = (by_rank.iter().map(Vec::len).sum(), self.warned.among(&self.processes));
        Census { processes: self.processes.len(), of_ranks, warned, memory_bytes, activity, is_busy }
    }

    /// With the group that reaches them too, if there is one.
    fn targets(&self, target: Target, node: &Node) -> (Vec<Pid>, Option<Pid>) {
        match target {
            Target::All => (self.all_processes(node), self.presence.first),
            Target::First => (Vec::from_iter(self.presence.first), None),
            Target::Ranks => (self.presence.by_rank(node).concat(), None),
        }
    }

    fn carry_out(&mut self, action: Action, node: &Node, now: Instant) -> Option<Report> {
        matches!(action, Action::Term(_) | Action::Kill(_)).then(|| self.give_up_interpreter());
        let table = self.presence.ranks.as_ref().map(|ranks| &ranks.table);
        match action {
            Action::Abandon if self.start.abandon() => self.supervisor.handle_not_started(String::new(), now),
            Action::Abandon => {}
            Action::Term(target) => {
                let (processes, group) = self.targets(target, node);
                self.warned.term(processes, group);
            }
            Action::Kill(target) => {
                let (processes, group) = self.targets(target, node);
                self.presence
                    .cgroup
                    .iter()
                    .filter(|_| target == Target::All)
                    .for_each(|cgroup| cgroup.kill());
                tree::signal(&processes, group, Signal::SIGKILL);
            }
            Action::Pause(is_paused) => {
                let (processes, group) = self.targets(Target::All, node);
                tree::signal(&processes, group, if is_paused { Signal::SIGSTOP } else { Signal::SIGCONT });
            }
            Action::CloseToRanks => table.iter().for_each(|table| table.close()),
            Action::ReleaseRanks => table.iter().for_each(|table| table.release()),
            Action::ReportRanksGone => return Some(Report::RanksGone),
            Action::NameLeftovers { were_working } => {
                self.faults.push(tree::as_leftovers(&self.processes, were_working))
            }
            Action::Finish(outcome, wall) => {
                let outcome = self.launch().batch.step.plan.heeding(self.supervisor.exit(), outcome);
                let is_meant = self.launch().batch.step.plan.is_continue_code(&outcome);
                self.faults.extend(
                    self.presence.ranks.as_ref().filter(|_| !is_meant).and_then(|ranks| ranks.fault()),
                );
                // A shell passes on the fate of its child as 128 and the signal.
                let was_killed = matches!(outcome, Outcome::Signalled(9) | Outcome::Exited(137));
                let has_run_out = self.presence.cgroup.as_ref().map(|cgroup| cgroup.has_run_out());
                let is_claimed =
                    was_killed && has_run_out != Some(false) && node.oom_kills.claim(self.presence.started);
                let has_failed = matches!(outcome, Outcome::Signalled(_) | Outcome::Exited(1..));
                let outcome = if is_claimed || (has_failed && has_run_out == Some(true)) {
                    Outcome::OutOfMemory
                } else {
                    outcome
                };
                return Some(Report::Ended(outcome, self.close(wall.as_micros() as u64, node)));
            }
        }
        None
    }

    /// Gives all that the task has used.
    fn close(&self, wall_us: u64, node: &Node) -> Usage {
        let of_orphans = match self.leaves_interpreter() {
            true => node.orphans.take_usage(self.presence.tag),
            false => node.orphans.dismiss(self.presence.tag),
        };
        // For ranks, the peak is that of the largest.
        let cgroup = self.presence.cgroup.as_ref().filter(|_| self.presence.ranks.is_none());
        let max_rss_bytes =
            cgroup.and_then(|cgroup| cgroup.peak_bytes()).unwrap_or(0).max(self.usage.max_rss_bytes);
        let waited_for = Usage { wall_us, max_rss_bytes, ..self.usage }.combined(of_orphans);
        let seen = self
            .presence
            .ranks
            .as_ref()
            .inspect(|ranks| ranks.finish())
            .map(|ranks| ranks.table.usage())
            .unwrap_or_default();
        let gpu_busy_us = self.presence.gpu_time.as_ref().and_then(|time| time.busy_us(wall_us));
        // Ranks below our own launcher are in both figures.
        Usage { cpu_us: waited_for.cpu_us.max(seen.cpu_us), gpu_busy_us, ..waited_for.combined(seen) }
    }
}
