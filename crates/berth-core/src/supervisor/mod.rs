//! What happens to the processes of one attempt on one node: its limits, its ending, and the wait
//! for its last process.
//!
//! After any `handle_*` call, the driver carries out every [`Supervisor::poll_action`]. At
//! [`Supervisor::due`] it counts the processes, as far as [`Supervisor::wanted`] says, and calls
//! [`Supervisor::handle_census`].

mod terms;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use self::terms::{Action, Census, Role, Target, Terms, Wanted};
use crate::Outcome;

/// How long processes that are left behind may go on in any case. It lets a helper such as the
/// `gzip` of `> >(gzip)` write its last block, and shows whether they are doing anything.
pub const LINGER: Duration = Duration::from_millis(500);
/// How long a launcher gets to end by itself once its ranks have, and so to pass on their last output.
pub const LAST_OUTPUT: Duration = Duration::from_millis(500);
/// And how long to tear down after TERM. Open MPI's can stick for ever.
pub const TEAR_DOWN: Duration = Duration::from_secs(2);
/// A process that outlasts KILL by this much hangs in the kernel, or is not ours to signal.
pub const UNKILLABLE: Duration = Duration::from_secs(30);
/// Nothing tells us when a process ends that is not our child. So we look again after a tenth of
/// the time that we have waited, within these bounds.
pub const POLL: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(250)];
/// The same for running ranks, whose use is known only from looking.
const RANK_POLL: [Duration; 2] = [Duration::from_millis(25), Duration::from_secs(1)];
/// About the fastest that a process can touch new memory.
const GROWTH_BYTES_PER_MS: u64 = 4 << 20;
/// A time that never comes, and to which others can still be added.
const NEVER: Duration = Duration::from_secs(200 * 365 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    /// With the grace to give, if it is to end as soon as it has started.
    Starting {
        doomed: Option<Duration>,
    },
    Running,
    /// The first process has ended by itself. With the activity of the others at that time.
    Lingering {
        activity: Option<u64>,
    },
    /// They are left to their work.
    Waiting {
        until: Instant,
    },
    /// TERM has been sent. Those that came after it get theirs once the others have been gone a while.
    Ending {
        kill_at: Instant,
        stragglers_at: Option<Instant>,
    },
    /// A launcher that learns of one rank's end kills all others. So it learns of none until the
    /// ranks on all nodes have had their grace.
    Holding {
        kill_at: Instant,
    },
    /// The ranks are gone, and their launcher gets TERM then.
    TearingDown {
        term_at: Instant,
    },
    Killing,
    /// No process is left, but the allocation's end may have been the cause.
    AwaitingCutOff,
    Done,
}

pub struct Supervisor {
    terms: Terms,
    phase: Phase,
    started: Instant,
    /// When the phase began.
    since: Instant,
    due: Option<Instant>,
    /// How the first process has ended, and when the task did.
    exit: Option<(Outcome, Instant)>,
    /// Why we have ended it. A task that was told to stop has not succeeded, whatever it returns.
    verdict: Option<Outcome>,
    /// Until then, being told to stop still counts although the task has ended.
    doubtful_until: Option<Instant>,
    paused_since: Option<Instant>,
    ranks: RankCounts,
    actions: VecDeque<Action>,
}

#[derive(Default)]
struct RankCounts {
    come: u32,
    ended: u32,
    /// The code of the first that has failed by itself.
    failure: Option<i32>,
}

impl Supervisor {
    pub fn new(terms: Terms, now: Instant) -> Self {
        Self {
            terms: Terms { grace: terms.grace.min(NEVER), ..terms },
            phase: Phase::Starting { doomed: None },
            started: now,
            since: now,
            due: terms.time_limit.map(|limit| now + limit.min(NEVER)),
            exit: None,
            verdict: None,
            doubtful_until: None,
            paused_since: None,
            ranks: RankCounts::default(),
            actions: VecDeque::new(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn wanted(&self) -> Wanted {
        Wanted {
            memory: self.terms.memory_limit_bytes.is_some() && self.is_at_work(),
            activity: matches!(self.phase, Phase::Lingering { .. }),
        }
    }

    /// How the first process has ended, even if it was told to.
    pub fn exit(&self) -> Option<&Outcome> {
        self.exit.as_ref().map(|(outcome, _)| outcome)
    }

    pub fn has_started(&self) -> bool {
        !matches!(self.phase, Phase::Starting { .. })
    }

    /// Whether it is the task that runs, and not only its start or its clean-up.
    pub fn is_running(&self) -> bool {
        self.has_started() && (self.exit.is_none() || self.is_at_work())
    }

    fn is_at_work(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Waiting { .. })
    }

    fn time_limit(&self) -> Option<Instant> {
        self.terms
            .time_limit
            .filter(|_| self.paused_since.is_none())
            .map(|limit| self.started + limit.min(NEVER))
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        (self.phase, self.since, self.due) = (phase, now, Some(now));
    }

    pub fn handle_started(&mut self, now: Instant) {
        let Phase::Starting { doomed } = self.phase else { unreachable!("an attempt starts once") };
        self.enter(Phase::Running, now);
        match doomed {
            Some(grace) => self.terminate(grace, now),
            None => self.due = self.next_look(0, now),
        }
        self.actions.extend(self.paused_since.map(|_| Action::Pause(true)));
    }

    /// The time in between is not the task's, nor that of what it has left behind. One that is ending is left to that.
    pub fn handle_pause(&mut self, is_paused: bool, now: Instant) {
        let has_work =
            self.is_at_work() || matches!(self.phase, Phase::Starting { .. } | Phase::Lingering { .. });
        match self.paused_since {
            None if is_paused && self.verdict.is_none() && has_work => self.paused_since = Some(now),
            Some(since) if !is_paused => {
                let moved = |when: Instant| when.min(since) + (now - since);
                (self.started, self.since) = (moved(self.started), moved(self.since));
                self.exit.iter_mut().for_each(|(_, when)| *when = moved(*when));
                if let Phase::Waiting { until } = &mut self.phase {
                    *until += now - since;
                }
                (self.paused_since, self.due) = (None, Some(now));
            }
            _ => return,
        }
        self.actions.extend(self.has_started().then_some(Action::Pause(is_paused)));
    }

    pub fn handle_not_started(&mut self, cause: String, now: Instant) {
        assert!(matches!(self.phase, Phase::Starting { .. }), "an attempt starts once");
        let wall = if self.verdict.is_some() { now - self.started } else { Duration::ZERO };
        (self.phase, self.due) = (Phase::Done, None);
        self.actions
            .push_back(Action::Finish(self.verdict.take().unwrap_or(Outcome::CouldNotStart(cause)), wall));
    }

    /// The worker lacks the means to start it just now. That time is not the task's.
    pub fn handle_postponed(&mut self, now: Instant) {
        match self.phase {
            Phase::Starting { doomed: None } => {
                *self = Self {
                    ranks: std::mem::take(&mut self.ranks),
                    paused_since: self.paused_since.map(|_| now),
                    ..Self::new(self.terms, now)
                }
            }
            _ => self.handle_not_started(String::new(), now),
        }
    }

    /// The first process has ended so.
    pub fn handle_exit(&mut self, outcome: Outcome, doubtful_until: Option<Instant>, now: Instant) {
        self.exit = Some((outcome, now));
        match self.phase {
            Phase::Running => {
                self.doubtful_until = doubtful_until;
                self.actions.push_back(Action::CloseToRanks);
                self.enter(Phase::Lingering { activity: None }, now);
            }
            _ => self.due = self.due.map(|_| now),
        }
    }

    pub fn handle_rank_came(&mut self) {
        self.ranks.come += 1;
    }

    /// `failure` is its code, unless that is 0 or its launcher has ended it.
    pub fn handle_rank_ended(&mut self, failure: Option<i32>, now: Instant) {
        self.ranks.ended += 1;
        self.ranks.failure = self.ranks.failure.or(failure.filter(|_| self.verdict.is_none()));
        match self.phase {
            Phase::Ending { .. } | Phase::Holding { .. } if self.verdict.is_some() => self.due = Some(now),
            _ => self.actions.push_back(Action::ReleaseRanks),
        }
        if self.terms.role == (Role::RanksOnly { ranks: self.ranks.ended }) {
            self.handle_exit(Outcome::Exited(0), None, now);
        }
    }

    pub fn handle_all_ranks_gone(&mut self, now: Instant) {
        if let Phase::Holding { .. } = self.phase {
            self.tear_down(now);
        }
    }

    /// It is to end as `outcome`. This may come again with less grace.
    pub fn handle_end(&mut self, outcome: Outcome, grace: Duration, now: Instant) {
        self.handle_pause(false, now);
        let is_doubtful = self.doubtful_until.take().is_some_and(|until| now <= until);
        let may_have_work = matches!(self.phase, Phase::Lingering { .. }) && self.waits_for_leftovers();
        if self.exit.is_none() || is_doubtful || self.is_at_work() || may_have_work {
            self.verdict.get_or_insert(outcome);
        }
        let grace = grace.min(NEVER);
        match &mut self.phase {
            Phase::Starting { doomed } => {
                if doomed.replace(doomed.map_or(grace, |other| other.min(grace))).is_none() {
                    self.actions.push_back(Action::Abandon);
                }
                self.due = None;
            }
            Phase::Lingering { .. } if self.verdict.is_none() => self.end_leftovers(false, grace, now),
            Phase::Running | Phase::Lingering { .. } | Phase::Waiting { .. } => self.terminate(grace, now),
            Phase::Ending { kill_at, .. } | Phase::Holding { kill_at } => {
                (*kill_at, self.due) = ((*kill_at).min(now + grace), Some(now))
            }
            Phase::AwaitingCutOff => self.due = Some(now),
            Phase::TearingDown { .. } | Phase::Killing | Phase::Done => {}
        }
    }

    fn has_succeeded(&self) -> bool {
        matches!(self.exit, Some((Outcome::Exited(0), _))) && self.verdict.is_none()
    }

    /// Under a launcher, each rank sees to its own.
    fn waits_for_leftovers(&self) -> bool {
        self.terms.waits_for_leftovers && self.has_succeeded() && !self.terms.has_launcher()
    }

    fn spares_launcher(&self) -> bool {
        self.terms.has_launcher() && self.verdict.is_some()
    }

    fn terminate(&mut self, grace: Duration, now: Instant) {
        let target = match self.terms.role {
            _ if self.spares_launcher() => Target::Ranks,
            Role::Nest if self.exit.is_none() => Target::First,
            _ => Target::All,
        };
        self.actions.extend([Action::CloseToRanks, Action::Term(target)]);
        self.enter(Phase::Ending { kill_at: now + grace, stragglers_at: None }, now);
    }

    fn end_leftovers(&mut self, were_working: bool, grace: Duration, now: Instant) {
        if self.has_succeeded() && !self.terms.has_launcher() {
            self.actions.push_back(Action::NameLeftovers { were_working });
        }
        self.terminate(grace, now);
    }

    fn tear_down(&mut self, now: Instant) {
        self.actions.push_back(Action::ReleaseRanks);
        self.enter(Phase::TearingDown { term_at: now + LAST_OUTPUT }, now);
    }

    pub fn handle_census(&mut self, census: Census, now: Instant) {
        let is_due = |when: Instant| when <= now;
        let has_first = self.exit.is_none() && !matches!(self.terms.role, Role::RanksOnly { .. });
        let is_empty = census.processes == 0 && !has_first && self.ranks.come == self.ranks.ended;
        let grace = self.terms.grace;
        match self.phase {
            // Stopped processes would pass for idle ones, and could not use their grace.
            _ if self.paused_since.is_some() => return self.due = None,
            Phase::Starting { .. } if self.time_limit().is_some_and(is_due) => {
                return self.handle_end(Outcome::TimedOut, grace, now);
            }
            Phase::Starting { doomed: None } => return self.due = self.time_limit(),
            Phase::Starting { .. } | Phase::Done => return,
            Phase::Waiting { .. } if is_empty => {
                self.exit.iter_mut().for_each(|(_, when)| *when = now);
                return self.finish(now);
            }
            _ if is_empty && self.phase != Phase::Running => return self.finish(now),
            _ if self.wanted().memory && self.terms.memory_limit_bytes < Some(census.memory_bytes) => {
                return self.handle_end(Outcome::OutOfMemory, Duration::ZERO, now);
            }
            Phase::Waiting { until } if is_due(until) => self.end_leftovers(true, grace, now),
            Phase::Running | Phase::Waiting { .. } if self.time_limit().is_some_and(is_due) => {
                return self.handle_end(Outcome::TimedOut, grace, now);
            }
            Phase::Running | Phase::Waiting { .. } | Phase::AwaitingCutOff => {}
            Phase::Lingering { .. } if self.waits_for_leftovers() => {
                self.enter(Phase::Waiting { until: now + NEVER }, now)
            }
            // One that has only just been started is busy with that, even if it is a `sleep`.
            Phase::Lingering { activity: None } if census.is_busy && !is_due(self.since + LINGER / 2) => {}
            Phase::Lingering { activity: None } => {
                self.phase = Phase::Lingering { activity: Some(census.activity) }
            }
            Phase::Lingering { activity } if is_due(self.since + LINGER) => {
                let are_working = census.is_busy || activity != Some(census.activity);
                // Their time does not make the task itself time out.
                let until = self.time_limit().into_iter().fold(self.since + grace, Instant::min);
                match are_working && self.has_succeeded() && !self.terms.has_launcher() {
                    true => self.enter(Phase::Waiting { until }, now),
                    false => self.end_leftovers(false, grace, now),
                }
            }
            Phase::Lingering { .. } => {}
            Phase::Ending { kill_at, .. } | Phase::Holding { kill_at }
                if is_due(kill_at) && self.spares_launcher() =>
            {
                self.actions.push_back(Action::Kill(Target::Ranks));
                self.tear_down(now);
            }
            Phase::Ending { kill_at, .. } if is_due(kill_at) => self.enter(Phase::Killing, now),
            Phase::Ending { kill_at, .. }
                if self.spares_launcher() && census.of_ranks == 0 && self.ranks.come == self.ranks.ended =>
            {
                if matches!(self.terms.role, Role::Launcher { is_alone: true, .. }) {
                    self.tear_down(now);
                } else {
                    self.actions.push_back(Action::ReportRanksGone);
                    self.enter(Phase::Holding { kill_at }, now);
                }
            }
            Phase::Ending { kill_at, stragglers_at } => {
                let stragglers_at = stragglers_at.or(Some(now + LINGER)).filter(|_| census.warned == 0);
                if stragglers_at.is_some_and(is_due) {
                    self.actions.push_back(Action::Term(if self.spares_launcher() {
                        Target::Ranks
                    } else {
                        Target::All
                    }));
                }
                self.phase = Phase::Ending { kill_at, stragglers_at };
            }
            Phase::Holding { .. } => {}
            Phase::TearingDown { term_at } if is_due(term_at + TEAR_DOWN) => self.enter(Phase::Killing, now),
            Phase::TearingDown { term_at } if is_due(term_at) => {
                self.actions.push_back(Action::Term(if has_first { Target::First } else { Target::All }));
            }
            Phase::TearingDown { .. } => {}
            Phase::Killing if is_due(self.since + UNKILLABLE) => {
                self.actions.push_back(Action::NameLeftovers { were_working: false });
                return self.finish(now);
            }
            Phase::Killing => {}
        }
        // Again and again, for those that were forked meanwhile.
        if self.phase == Phase::Killing {
            self.actions.push_back(Action::Kill(Target::All));
        }
        self.due = self.next_look(census.memory_bytes, now);
    }

    fn next_look(&self, memory_bytes: u64, now: Instant) -> Option<Instant> {
        let after = |[least, most]: [Duration; 2]| now + ((now - self.since) / 10).clamp(least, most);
        let (poll, timer) = match self.phase {
            Phase::Running => (self.terms.has_launcher().then(|| after(RANK_POLL)), None),
            Phase::Lingering { .. } => (Some(after(POLL)), Some(self.since + LINGER)),
            Phase::Waiting { until } => (Some(after(POLL)), Some(until)),
            Phase::Ending { kill_at, .. } | Phase::Holding { kill_at } => (Some(after(POLL)), Some(kill_at)),
            _ => (Some(after(POLL)), None),
        };
        // The nearer a task is to its limit, the sooner we look again.
        let headroom = self.terms.memory_limit_bytes.map(|limit| limit.saturating_sub(memory_bytes));
        let memory =
            headroom.map(|bytes| now + Duration::from_millis((bytes / GROWTH_BYTES_PER_MS).clamp(10, 1000)));
        let limits = [memory, self.time_limit()].into_iter().filter(|_| self.is_at_work());
        [poll, timer].into_iter().chain(limits).flatten().min()
    }

    fn finish(&mut self, now: Instant) {
        if let Some(until) = self.doubtful_until.filter(|until| now < *until) {
            return (self.phase, self.due) = (Phase::AwaitingCutOff, Some(until));
        }
        let (own, ended) = self.exit.clone().unwrap_or((Outcome::Exited(0), now));
        let outcome = match (self.verdict.take(), self.ranks.failure) {
            (Some(Outcome::Cancelled), Some(code)) => Outcome::Exited(code),
            (Some(verdict), _) => verdict,
            (None, Some(code)) if own.may_hide_a_rank() => Outcome::Exited(code),
            (None, _) => own,
        };
        (self.phase, self.due) = (Phase::Done, None);
        self.actions.push_back(Action::Finish(outcome, ended - self.started));
    }
}
