//! Made-up processes under the shipped supervisor, and what must hold of every signal that it sends.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_core::Outcome;
use berth_core::supervisor::{Action, Census, LAST_OUTPUT, Role, Supervisor, TEAR_DOWN, Target, Terms};
use berth_core::worker::Launch;
use fastrand::Rng;

use crate::world::{ms, s};

const NEVER: Duration = Duration::from_secs(1 << 30);
/// What a failing rank exits with, and what its launcher makes of that.
pub const RANK_FAILURE: i32 = 7;
pub const LAUNCHER_FAILURE: i32 = 143;
/// From the end of the grace, or of the last rank: a launcher that sticks, and two looks.
pub const CLEAN_UP: Duration =
    LAST_OUTPUT.saturating_add(TEAR_DOWN).saturating_add(Duration::from_millis(500));

#[derive(Clone, Copy, Debug, PartialEq)]
enum Part {
    Command,
    Launcher,
    Rank,
    Leftover {
        is_busy: bool,
    },
    /// Started by a handler of TERM, which waits for it.
    Checkpoint,
}

#[derive(Clone, Copy, Debug)]
enum OnTerm {
    Dies,
    Ignores,
    /// And then exits with 0.
    Checkpoints(Duration),
}

#[derive(Debug)]
struct Process {
    part: Part,
    ends: Instant,
    code: i32,
    on_term: OnTerm,
    /// Whether it has had any signal.
    is_signalled: bool,
}

/// What a launcher knows and does, on whichever nodes its ranks are.
#[derive(Default)]
pub struct Launcher {
    is_alive: bool,
    ended_ranks: u32,
    /// It has learned of a failure, and kills the other ranks.
    aborts: bool,
    /// By node.
    pub living_ranks: BTreeMap<u64, usize>,
    pub failed_on: Vec<u64>,
}

impl Launcher {
    pub fn summary(&self) -> (bool, u32, bool) {
        (self.is_alive, self.ended_ranks, self.aborts)
    }
}

/// What the worker must hear of.
pub enum Report {
    Started,
    RanksGone,
    Finished(Outcome, Duration),
}

pub struct Attempt {
    pub launch: Launch,
    pub supervisor: Supervisor,
    terms: Terms,
    random: Rng,
    /// Without, everything starts at once, and leaves nothing behind.
    has_quirks: bool,
    time: Duration,
    fails: bool,
    starts_at: Option<Instant>,
    processes: Vec<Process>,
    ranks_to_come: Vec<Instant>,
    is_closed_to_ranks: bool,
    /// Of ranks that the launcher has not heard of: whether each went well, and whether we had ended it.
    held: Vec<(bool, bool)>,
    /// By STOP.
    stopped_since: Option<Instant>,
    truth: Truth,
}

/// What really happened, by which the supervisor is judged.
#[derive(Default)]
struct Truth {
    first_code: Option<i32>,
    first_ended: Option<Instant>,
    time_limit: Option<Instant>,
    paused_since: Option<Instant>,
    was_told_to_end: bool,
    /// It then cannot learn of other nodes' ranks.
    has_lost_server: bool,
    /// When the first grace that was given ends, and by when all must be over.
    grace_ends: Option<Instant>,
    overdue: Option<Instant>,
    has_ended_work: bool,
    has_ended_leftovers: bool,
    has_named_leftovers: bool,
}

impl Truth {
    /// The time limit stands still, unless the attempt is ending already.
    fn pause(&mut self, is_paused: bool, grace: Duration, now: Instant) {
        if is_paused && self.grace_ends.is_none() {
            (self.paused_since, self.overdue) = (Some(now), None);
        } else if let Some(since) = self.paused_since.take() {
            self.time_limit = self.time_limit.map(|limit| limit.max(since) + (now - since));
            self.overdue = self.time_limit.map(|limit| limit + grace + CLEAN_UP);
        }
    }
}

fn lower(known: &mut Option<Instant>, new: Instant) {
    *known = Some(known.map_or(new, |known| known.min(new)));
}

impl Attempt {
    pub fn new(
        launch: Launch,
        time: Duration,
        fails: bool,
        has_quirks: bool,
        mut random: Rng,
        now: Instant,
    ) -> Self {
        let terms = Terms::new(&launch);
        // Its folder may hang for ever, which only a time limit gets it out of.
        let hang = if terms.time_limit.is_some() { NEVER } else { s(8) };
        let delay = random
            .choice([ms(3), ms(400), hang])
            .filter(|_| has_quirks && random.u8(0..8) == 0)
            .unwrap_or_default();
        let ranks =
            if let Role::Launcher { ranks, .. } | Role::RanksOnly { ranks } = terms.role { ranks } else { 0 };
        let ranks_to_come =
            (0..ranks).map(|_| now + ms(if has_quirks { random.u64(0..60) } else { 0 })).collect();
        let time_limit = terms.time_limit.map(|limit| now + limit);
        let overdue = time_limit.map(|limit| limit + terms.grace + CLEAN_UP);
        let truth = Truth { time_limit, overdue, ..Truth::default() };
        let (supervisor, starts_at) = (Supervisor::new(terms, now), Some(now + delay));
        Self {
            launch,
            supervisor,
            terms,
            random,
            has_quirks,
            time,
            fails,
            starts_at,
            processes: Vec::new(),
            ranks_to_come,
            is_closed_to_ranks: false,
            held: Vec::new(),
            stopped_since: None,
            truth,
        }
    }

    fn is_quirky(&mut self, one_in: u8) -> bool {
        self.has_quirks && self.random.u8(0..one_in) == 0
    }

    fn spawn(&mut self, part: Part, ends: Instant, code: i32) {
        let on_term = match self.is_quirky(3) && matches!(part, Part::Command | Part::Rank) {
            true => OnTerm::Checkpoints(ms(self.random.u64(0..7_000))),
            false => self.random.choice([OnTerm::Dies, OnTerm::Ignores]).unwrap(),
        };
        self.processes.push(Process { part, ends, code, on_term, is_signalled: false });
    }

    pub fn next_event(&self, launcher: Option<&Launcher>) -> Option<Instant> {
        let ranks = self
            .ranks_to_come
            .iter()
            .copied()
            .filter(|_| self.starts_at.is_none() && launcher.is_some_and(|launcher| launcher.is_alive));
        self.processes
            .iter()
            .map(|process| process.ends)
            .chain(ranks)
            .filter(|_| self.stopped_since.is_none())
            .chain(self.starts_at)
            .chain(self.supervisor.due())
            .min()
    }

    /// A task that is warned checkpoints and gives up.
    pub fn warn(&mut self, now: Instant) {
        let working =
            self.processes.iter_mut().filter(|process| matches!(process.part, Part::Command | Part::Rank));
        working
            .filter(|process| process.ends > now + ms(10) && !process.is_signalled)
            .for_each(|process| (process.ends, process.code) = (now + ms(10), 1));
    }

    pub fn pause(&mut self, is_paused: bool, now: Instant) {
        self.truth.pause(is_paused, self.terms.grace, now);
        self.supervisor.handle_pause(is_paused, now);
    }

    pub fn end(&mut self, outcome: Outcome, grace: Duration, now: Instant) {
        self.truth.pause(false, self.terms.grace, now);
        self.truth.was_told_to_end = true;
        self.truth.has_lost_server |= outcome == Outcome::Lost;
        lower(&mut self.truth.grace_ends, now + grace);
        lower(&mut self.truth.overdue, now + grace + CLEAN_UP);
        self.supervisor.handle_end(outcome, grace, now);
    }

    pub fn was_told_to_end(&self) -> bool {
        self.truth.was_told_to_end
    }

    fn start(&mut self, launcher: &mut Launcher, now: Instant) -> Option<Report> {
        if self.is_quirky(60) {
            self.supervisor.handle_not_started("no such file".into(), now);
            return None;
        }
        match self.terms.role {
            Role::Plain | Role::Nest => self.spawn(Part::Command, now + self.time, self.fails.into()),
            Role::Launcher { .. } => {
                launcher.is_alive = true;
                self.spawn(Part::Launcher, now + NEVER, LAUNCHER_FAILURE);
            }
            Role::RanksOnly { .. } => {}
        }
        self.supervisor.handle_started(now);
        Some(Report::Started)
    }

    /// Lets happen what is due, up to the first thing that has to be reported.
    pub fn advance(&mut self, node: u64, launcher: &mut Launcher, now: Instant) -> Option<Report> {
        assert!(
            self.truth.overdue.is_none_or(|overdue| now <= overdue),
            "an attempt outlasts its grace: {:?}",
            self.processes
        );
        loop {
            while let Some(action) = self.supervisor.poll_action() {
                if let Some(report) = self.carry_out(action, launcher, now) {
                    return Some(report);
                }
            }
            if self.starts_at.take_if(|when| *when <= now).is_some() {
                match self.start(launcher, now) {
                    None => continue,
                    started => return started,
                }
            }
            let is_going = self.stopped_since.is_none();
            if is_going {
                self.follow(launcher, now);
            }
            if let Some(position) = self.processes.iter().position(|process| is_going && process.ends <= now)
            {
                let process = self.processes.remove(position);
                self.bury(process, node, launcher, now);
            } else if self.supervisor.due().is_some_and(|due| due <= now) {
                self.supervisor.handle_census(self.census(now), now);
            } else {
                return None;
            }
            launcher
                .living_ranks
                .insert(node, self.processes.iter().filter(|process| process.part == Part::Rank).count());
        }
    }

    /// What the launcher does on this node.
    fn follow(&mut self, launcher: &mut Launcher, now: Instant) {
        let may_come = self.starts_at.is_none() && launcher.is_alive;
        for _ in 0..self.ranks_to_come.extract_if(.., |when| may_come && *when <= now).count() {
            if self.is_closed_to_ranks || launcher.aborts {
                launcher.ended_ranks += 1;
                continue;
            }
            let time =
                if self.has_quirks { self.time.mul_f64(0.8 + 0.2 * self.random.f64()) } else { self.time };
            let code = if std::mem::take(&mut self.fails) { RANK_FAILURE } else { 0 };
            self.spawn(Part::Rank, now + time, code);
            self.supervisor.handle_rank_came();
        }
        let is_over =
            self.launch.ranks.as_ref().is_some_and(|ranks| launcher.ended_ranks == ranks.layout.rank_count());
        // One that has been hurt may stick.
        let sticks =
            self.has_quirks && self.truth.was_told_to_end && self.launch.ticket.index.is_multiple_of(3);
        for process in &mut self.processes {
            match process.part {
                Part::Rank | Part::Checkpoint if launcher.aborts && process.ends > now => {
                    (process.ends, process.code, process.is_signalled) = (now, 1, true)
                }
                Part::Launcher if (is_over || launcher.aborts) && !sticks && !process.is_signalled => {
                    (process.ends, process.code) = (now, if launcher.aborts { LAUNCHER_FAILURE } else { 0 });
                }
                _ => {}
            }
        }
    }

    fn bury(
        &mut self,
        Process { part, code, is_signalled, .. }: Process,
        node: u64,
        launcher: &mut Launcher,
        now: Instant,
    ) {
        if part == Part::Command && self.is_quirky(10) {
            let (is_busy, time) = (self.random.bool(), self.random.choice([ms(100), s(2), s(20)]).unwrap());
            self.spawn(Part::Leftover { is_busy }, now + time, 0);
        }
        match part {
            Part::Command | Part::Launcher => {
                launcher.is_alive = false;
                (self.truth.first_code, self.truth.first_ended) = (Some(code), Some(now));
                self.supervisor.handle_exit(Outcome::Exited(code), None, now);
            }
            Part::Rank => {
                let failure = Some(code).filter(|code| *code != 0 && !is_signalled);
                launcher.failed_on.extend(failure.filter(|_| !self.truth.was_told_to_end).map(|_| node));
                self.held.push((code == 0, is_signalled && !launcher.aborts));
                self.supervisor.handle_rank_ended(failure, now);
            }
            Part::Leftover { .. } | Part::Checkpoint => {}
        }
    }

    fn census(&self, now: Instant) -> Census {
        let count =
            |test: fn(&Process) -> bool| self.processes.iter().filter(|process| test(process)).count();
        // Half of those that work are asleep just when we look.
        let is_working = count(|process| process.part == Part::Leftover { is_busy: true }) > 0;
        let activity =
            self.truth.first_ended.filter(|_| is_working).map_or(0, |since| (now - since).as_millis() as u64);
        Census {
            processes: self.processes.len(),
            of_ranks: count(|process| matches!(process.part, Part::Rank | Part::Checkpoint)),
            warned: count(|process| process.is_signalled),
            memory_bytes: 0,
            activity,
            is_busy: is_working && self.launch.ticket.index.is_multiple_of(2),
        }
    }

    fn signal(&mut self, target: Target, is_kill: bool, now: Instant) {
        assert!(self.stopped_since.is_none(), "a process that is stopped cannot use its grace");
        let (truth, grace) = (&mut self.truth, self.terms.grace);
        let is_forced = truth.was_told_to_end || truth.time_limit.is_some_and(|limit| limit <= now);
        if !is_kill {
            lower(&mut truth.grace_ends, now + grace);
            lower(&mut truth.overdue, now + grace + CLEAN_UP);
        }
        let mut checkpoints = Vec::new();
        for process in &mut self.processes {
            let is_first = matches!(process.part, Part::Command | Part::Launcher);
            let is_meant = target == Target::All || (target == Target::First) == is_first;
            // As the driver does, we send nobody a second TERM.
            if !is_meant || (process.is_signalled && !is_kill) {
                continue;
            }
            match process.part {
                Part::Launcher => {}
                _ if is_kill => assert!(
                    truth.grace_ends.is_some_and(|end| end <= now),
                    "{process:?} is killed within its grace"
                ),
                Part::Checkpoint => panic!("a checkpoint command gets TERM"),
                Part::Leftover { is_busy: true } if !is_forced && truth.first_code == Some(0) => {
                    assert!(truth.first_ended.unwrap() + grace <= now, "a leftover that works gets no grace");
                }
                _ => {}
            }
            truth.has_ended_leftovers |= matches!(process.part, Part::Leftover { .. });
            truth.has_ended_work |= is_first;
            process.is_signalled = true;
            match process.on_term {
                OnTerm::Checkpoints(time) if !is_kill => {
                    (process.ends, process.code) = (now + time, 0);
                    checkpoints.push(Process {
                        part: Part::Checkpoint,
                        ends: now + time,
                        code: 0,
                        on_term: OnTerm::Dies,
                        is_signalled: false,
                    });
                }
                OnTerm::Ignores if !is_kill => {}
                _ => (process.ends, process.code) = (now, 137),
            }
        }
        self.processes.append(&mut checkpoints);
    }

    fn carry_out(&mut self, action: Action, launcher: &mut Launcher, now: Instant) -> Option<Report> {
        match action {
            // It may have gone through just now.
            Action::Abandon if self.is_quirky(4) => self.starts_at = Some(now),
            Action::Abandon => {
                self.starts_at = None;
                self.supervisor.handle_not_started(String::new(), now);
            }
            Action::Term(target) => self.signal(target, false, now),
            Action::Kill(target) => self.signal(target, true, now),
            Action::Pause(true) => self.stopped_since = Some(now),
            Action::Pause(false) => {
                let time = now - self.stopped_since.take().unwrap();
                self.processes.iter_mut().for_each(|process| process.ends += time);
                self.truth.first_ended.iter_mut().for_each(|when| *when += time);
            }
            Action::CloseToRanks => self.is_closed_to_ranks = true,
            Action::ReleaseRanks => {
                for (went_well, was_ended) in self.held.drain(..) {
                    let has_grace =
                        self.truth.grace_ends.is_some_and(|end| now < end) && !self.truth.has_lost_server;
                    let are_others_left = launcher.living_ranks.values().sum::<usize>() > 0;
                    assert!(
                        !(was_ended && has_grace && are_others_left && launcher.is_alive && !launcher.aborts),
                        "a launcher cuts the grace of other ranks short"
                    );
                    launcher.ended_ranks += 1;
                    launcher.aborts |= !went_well;
                }
            }
            Action::ReportRanksGone => return Some(Report::RanksGone),
            Action::NameLeftovers { .. } => self.truth.has_named_leftovers = true,
            Action::Finish(outcome, wall) => {
                self.judge(&outcome);
                let is_overtime = self.truth.time_limit.is_some_and(|limit| limit <= now);
                assert!(outcome != Outcome::TimedOut || is_overtime, "a pause counts against a time limit");
                // What waits for us learns that we have gone.
                launcher.aborts |=
                    self.held.iter().any(|(went_well, _)| !went_well) || !self.ranks_to_come.is_empty();
                launcher.ended_ranks += self.held.len() as u32;
                return Some(Report::Finished(outcome, wall));
            }
        }
        None
    }

    fn judge(&self, outcome: &Outcome) {
        assert!(self.processes.is_empty(), "{:?} outlast their attempt", self.processes);
        let Truth { first_code, has_ended_work, has_ended_leftovers, has_named_leftovers, .. } = self.truth;
        if *outcome == Outcome::Exited(0) {
            assert!(
                !has_ended_work && first_code.is_none_or(|code| code == 0),
                "work that was ended passes for a success"
            );
            assert!(
                !has_ended_leftovers || (has_named_leftovers && !self.terms.waits_for_leftovers),
                "leftovers are ended in silence"
            );
        }
    }
}
