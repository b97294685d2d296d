//! The driver of one worker: its connection, its seatings and its processes.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use berth_core::Outcome;
use berth_core::Usage;
use berth_core::gang::{Lead, Readiness};
use berth_core::job::{Launcher, Stage};
use berth_core::protocol::{Stream, Ticket};
use berth_core::server::Session;
use berth_core::time::Power;
use berth_core::worker::{Action, Backlog, Launch, Worker};

use crate::checks::Checker;
use crate::processes::{Attempt, Report};
use crate::world::{Packet, World, behaviour, ms, words};

pub struct Reports {
    pub queue: VecDeque<Vec<u8>>,
    pub most: usize,
}

impl Backlog for Reports {
    fn push(&mut self, report: Vec<u8>) {
        self.queue.push_back(report);
    }
    fn get(&mut self, position: usize) -> Option<Vec<u8>> {
        self.queue.get(position).cloned()
    }
    fn pop(&mut self) {
        self.queue.pop_front().unwrap();
    }
    fn is_full(&self) -> bool {
        self.queue.len() >= self.most
    }
}

pub struct Node {
    pub machine: Worker<Reports>,
    pub attempts: BTreeMap<Ticket, Attempt>,
    /// When each is ready, or has failed.
    pub seatings: Vec<(Instant, Ticket, Result<Readiness, String>)>,
    pub session: Option<Session>,
    pub redial: Instant,
    /// Until then the network holds everything to and from it.
    pub cut_until: Instant,
    pub allocation: Option<String>,
    /// When it next has something to do by itself. Driving it only then shows a timer that is missing.
    pub due: Option<Instant>,
}

impl Node {
    fn next_event(&self, checker: &Checker) -> Option<Instant> {
        let timers = [
            self.machine.poll_timeout(),
            self.machine.transmit_due(),
            self.session.is_none().then_some(self.redial),
        ];
        let launcher = |launch: &Launch| {
            launch.ranks.as_ref().and_then(|_| checker.launchers.get(&launch.invocation().id))
        };
        let of_attempts =
            self.attempts.values().filter_map(|attempt| attempt.next_event(launcher(&attempt.launch)));
        timers
            .into_iter()
            .flatten()
            .chain(self.seatings.iter().map(|(when, ..)| *when))
            .chain(of_attempts)
            .min()
    }
}

impl World {
    pub fn drive_node(&mut self, token: u64) {
        let (now, session) = (self.now, Session(self.next_serial()));
        let node = self.nodes.get_mut(&token).unwrap();
        if node.session.is_none() && node.redial <= now {
            node.redial = now + ms(300);
            if self.server.is_some() && node.cut_until <= now {
                node.session = Some(session);
                self.sessions.insert(session, (token, now));
                node.machine.handle_connected(berth_core::protocol::VERSION);
            }
        }
        for (_, ticket, ready) in node.seatings.extract_if(.., |(when, ..)| *when <= now) {
            node.machine.handle_seated(ticket, ready, now);
        }
        while self.supervise(token) | self.act(token) {}
        let node = self.nodes.get_mut(&token).unwrap();
        let (session, exit) = (node.session, node.machine.poll_exit());
        let frames: Vec<Vec<u8>> = std::iter::from_fn(|| node.machine.poll_transmit(now)).collect();
        // Past its last call a worker goes anyway, and its driver kills what is still ending.
        assert!(
            exit.is_none() || node.attempts.values().all(Attempt::was_told_to_end),
            "a worker left its processes behind"
        );
        node.due = node.next_event(&self.checker);
        for frame in frames {
            self.post(session.unwrap(), Packet::Up(minicbor::decode(&frame).unwrap()));
        }
        if exit.is_some() {
            self.drop_connection(token);
            self.crash_worker(token, false);
        }
    }

    /// Says whether the worker has been told anything.
    fn supervise(&mut self, token: u64) -> bool {
        let (now, node, mut has_news) = (self.now, self.nodes.get_mut(&token).unwrap(), false);
        for ticket in Vec::from_iter(node.attempts.keys().copied()) {
            let (attempt, unused) = (node.attempts.get_mut(&ticket).unwrap(), &mut Default::default());
            let (id, lead) = (
                attempt.launch.invocation().id,
                attempt.launch.ranks.as_ref().map(|ranks| (ranks.seat, &ranks.layout.lead)),
            );
            let goes_first = lead.is_some_and(|(seat, lead)| seat.leads() && lead.goes_first);
            let launcher =
                if lead.is_some() { self.checker.launchers.entry(id).or_default() } else { unused };
            let known = launcher.summary();
            let report = attempt.advance(token, launcher, now);
            self.has_launcher_news |= launcher.summary() != known;
            has_news |= report.is_some();
            match report {
                Some(Report::Started) if goes_first => node.machine.handle_opened(ticket, now),
                Some(Report::RanksGone) => node.machine.handle_ranks_gone(ticket, now),
                Some(Report::Finished(outcome, wall)) => {
                    let (launch, max_rss_bytes) = (
                        node.attempts.remove(&ticket).unwrap().launch,
                        self.natures.of(id, self.has_quirks).peak_bytes,
                    );
                    let has_outgrown = (1..max_rss_bytes).contains(&launch.batch.loan.tries.memory_bytes);
                    let outcome = if has_outgrown && outcome == Outcome::Exited(0) {
                        Outcome::OutOfMemory
                    } else {
                        outcome
                    };
                    self.checker.ended(token, &launch, Some(&outcome), now);
                    node.machine.handle_output(ticket, Stream::Stdout, words(id), now);
                    // The state machines do not ask whether a task that answers is a call.
                    if launch.batch.loan.seat.is_none() {
                        node.machine.handle_answer(ticket, words(id));
                    }
                    let wall_us = wall.as_micros() as u64;
                    node.machine.handle_end(
                        ticket,
                        outcome,
                        Usage { wall_us, cpu_us: wall_us, max_rss_bytes, ..Usage::default() },
                        now,
                    );
                }
                Some(Report::Started) | None => {}
            }
        }
        has_news
    }

    /// Carries out what the worker wants, and says whether there was anything.
    fn act(&mut self, token: u64) -> bool {
        let (now, node, mut has_acted) = (self.now, self.nodes.get_mut(&token).unwrap(), false);
        while let Some(action) = node.machine.poll_action(now) {
            has_acted = true;
            match action {
                Action::Launch(launch) => {
                    self.checker.launched(&self.disk, token, &launch);
                    let (time, fail_percent) = behaviour(&launch.batch.step);
                    let share = if launch.stage == Stage::Command { 1.0 } else { 0.2 };
                    let share = share * self.natures.of(launch.invocation().id, self.has_quirks).share;
                    let time = time.mul_f64(share * (1.0 + self.spread * (2.0 * self.random.f64() - 1.0)));
                    let fails = self.random.u8(0..100) < fail_percent;
                    node.machine.handle_output(
                        launch.ticket,
                        Stream::Stdout,
                        words(launch.invocation().id),
                        now,
                    );
                    node.attempts.insert(
                        launch.ticket,
                        Attempt::new(launch, time, fails, self.has_quirks, self.random.fork(), now),
                    );
                }
                Action::Seat(batch) => {
                    let launcher = batch.step.program.launcher.kind.unwrap_or(Launcher::None);
                    let goes_first = batch.step.program.before.is_some()
                        || (self.has_quirks && launcher == Launcher::None && self.random.bool());
                    let lead = batch.loan.seat.unwrap().leads().then(|| Lead {
                        launcher,
                        goes_first,
                        ..Lead::default()
                    });
                    match if self.has_quirks { self.random.u8(0..60) } else { u8::MAX } {
                        0 => {
                            node.seatings.push((now + ms(5), batch.first_ticket(), Err("no launcher".into())))
                        }
                        // It hangs.
                        1 => {}
                        2..10 => node.seatings.push((
                            now + ms(self.random.u64(0..2_000)),
                            batch.first_ticket(),
                            Ok(Readiness { lead, addresses: Vec::new() }),
                        )),
                        _ => assert!(node.machine.handle_seated(
                            batch.first_ticket(),
                            Ok(Readiness { lead, addresses: Vec::new() }),
                            now
                        )),
                    }
                }
                Action::Unseat(_) | Action::TellOfShortage(..) => {}
                Action::Clear(ticket, _) => node.machine.handle_cleared(ticket, now),
                Action::ReadAllowance => {
                    let (allowance, asked) =
                        self.allocations.get_mut(node.allocation.as_ref().unwrap()).unwrap();
                    *asked += 1;
                    node.machine.handle_allowance(*allowance, now);
                }
                Action::MeasurePower => node.machine.handle_power(Power::new(10.0).unwrap(), now),
                // Between two stages it has no process.
                Action::Warn { ticket, .. } => {
                    node.attempts.get_mut(&ticket).into_iter().for_each(|attempt| attempt.warn(now))
                }
                Action::Pause(ticket, is_paused) => {
                    if let Some(attempt) = node.attempts.get_mut(&ticket) {
                        self.checker.paused(&self.disk, token, &attempt.launch, is_paused);
                        attempt.pause(is_paused, now);
                    }
                }
                Action::End { ticket, outcome, grace } => {
                    node.attempts.get_mut(&ticket).unwrap().end(outcome, grace, now)
                }
                // It may have finished by itself in this same moment.
                Action::AllRanksGone(ticket) => node
                    .attempts
                    .get_mut(&ticket)
                    .into_iter()
                    .for_each(|attempt| attempt.supervisor.handle_all_ranks_gone(now)),
            }
        }
        has_acted
    }
}
