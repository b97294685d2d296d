//! The drivers around the state machines: a clock, a network, a disk and processes, all made up.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use berth_core::job::{Job, Step};
use berth_core::learn::Survey;
use berth_core::protocol::*;
use berth_core::server::{Commit, Outgoing, Server, Session, WorkerEnd};
use berth_core::time::{Allowance, Epoch, Overrides};
use berth_core::worker::{Setup, Worker};
use berth_core::*;

use crate::checks::Checker;
use crate::disk::Disk;
use crate::natures::Natures;
use crate::node::{Node, Reports};
pub use crate::things::*;

/// How many of a job's tasks have ever been started.
pub fn started(world: &World, job: JobId) -> usize {
    world.checker.runs.range((job, 0)..(job, u64::MAX)).count()
}

pub enum Packet {
    Up(ToServer),
    Down(ToWorker),
    ResetAtServer,
    ResetAtWorker,
}

pub struct World {
    pub random: fastrand::Rng,
    pub now: Instant,
    pub disk: Disk,
    pub checker: Checker,
    pub server: Option<Server>,
    /// The most that a message or a commit takes.
    pub latency_ms: u64,
    /// How far tasks' times spread around their mean.
    pub spread: f64,
    /// Whether starts and seatings hang or fail, and processes misbehave.
    pub has_quirks: bool,
    /// What the batch system says of each allocation, and how often it has been asked.
    pub allocations: BTreeMap<String, (Option<Allowance>, u32)>,
    pub natures: Natures,
    /// With when each is answered.
    surveys: Vec<(Instant, Survey)>,
    /// How many have been written.
    pub commits: u64,
    epoch: Epoch,
    committing: Option<(Instant, Commit)>,
    /// The job of a rerun that has to wait for a commit.
    rerun: Option<JobId>,
    /// By token.
    pub nodes: BTreeMap<u64, Node>,
    /// For each connection of the living server: its node, and when its last packet arrives.
    pub sessions: BTreeMap<Session, (u64, Instant)>,
    packets: BTreeMap<(Instant, u64), (Session, Packet)>,
    serial: u64,
    /// Whether another node has yet to see what a launcher has just done.
    pub has_launcher_news: bool,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (disk, now) = (Disk::default(), Instant::now());
        let epoch = Epoch { instant: now, unix_ms: 1 << 40 };
        Self {
            random: fastrand::Rng::with_seed(seed),
            now,
            server: Some(Server::new(disk.load(), epoch)),
            disk,
            checker: Checker::default(),
            latency_ms: 2,
            spread: 0.2,
            has_quirks: false,
            allocations: BTreeMap::new(),
            natures: Natures::default(),
            surveys: Vec::new(),
            commits: 0,
            epoch,
            committing: None,
            rerun: None,
            nodes: BTreeMap::new(),
            sessions: BTreeMap::new(),
            packets: BTreeMap::new(),
            serial: 0,
            has_launcher_news: false,
        }
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn epoch(&self) -> Epoch {
        Epoch { instant: self.now, unix_ms: self.epoch.unix_ms(self.now) }
    }

    /// One that begins now.
    pub fn allowance(&self, lifetime: Duration) -> Allowance {
        Allowance {
            end_ms: Some(self.epoch.unix_ms(self.now + lifetime)),
            lifetime: Some(lifetime),
            ..Allowance::default()
        }
    }

    pub fn add_worker(&mut self, cores: u64, gpus: u64, lease: Duration) -> u64 {
        self.add_worker_in(None, None, cores, gpus, lease)
    }

    /// As with `--lifetime`.
    pub fn add_worker_for(&mut self, cores: u64, lifetime: Duration, lease: Duration) -> u64 {
        self.add_worker_in(None, Some(lifetime), cores, 0, lease)
    }

    /// Starts an allocation with so many workers, and gives its name.
    pub fn allocate(&mut self, allowance: Allowance, nodes: u64, cores: u64, lease: Duration) -> String {
        let name = self.next_serial().to_string();
        self.allocations.insert(name.clone(), (Some(allowance), 0));
        (0..nodes).for_each(|_| _ = self.add_worker_in(Some(name.clone()), None, cores, 0, lease));
        name
    }

    fn add_worker_in(
        &mut self,
        allocation: Option<String>,
        lifetime: Option<Duration>,
        cores: u64,
        gpus: u64,
        lease: Duration,
    ) -> u64 {
        let (machine, token) = (machine(cores, gpus), self.next_serial());
        let profile = Profile { allocation: allocation.clone(), ..profile(&machine, token, lease) };
        let backlog = Reports { queue: VecDeque::new(), most: self.random.usize(8..200) };
        let first_guess = allocation.as_ref().map(|_| Allowance::default());
        let setup = Setup {
            machine: &machine,
            profile,
            idle_timeout: None,
            epoch: self.epoch(),
            overrides: Overrides {
                stated: lifetime.map(|time| self.allowance(time)).unwrap_or_default(),
                ..Overrides::default()
            },
            first_guess,
        };
        let machine = Worker::new(setup, backlog);
        self.nodes.insert(
            token,
            Node {
                machine,
                attempts: BTreeMap::new(),
                seatings: Vec::new(),
                session: None,
                redial: self.now,
                cut_until: self.now,
                due: None,
                allocation,
            },
        );
        token
    }

    pub fn tokens(&self) -> Vec<u64> {
        self.nodes.keys().copied().collect()
    }

    /// The store does one thing at a time, so a commit that is under way ends first.
    pub fn submit(&mut self, job: Job, steps: Vec<Step>) -> JobId {
        self.finish_commit();
        let id = self.disk.insert(job, steps);
        self.server.iter_mut().for_each(|server| server.add_job(&self.disk.open_job(id)));
        id
    }

    pub fn crash_server(&mut self) {
        self.rerun = None;
        if let Some((_, commit)) = self.committing.take().filter(|_| self.random.bool()) {
            self.write(&commit);
        }
        self.server = None;
        self.surveys.clear();
        self.checker.promises.server_crashed();
        self.sessions.keys().copied().collect::<Vec<_>>().into_iter().for_each(|session| self.reset(session));
        self.sessions.clear();
    }

    pub fn restart_server(&mut self) {
        self.disk.load().check().unwrap();
        let epoch = self.epoch();
        self.server.get_or_insert_with(|| Server::new(self.disk.load(), epoch));
    }

    /// Its processes die with it. If `noticed`, its guardian gets to tell the server.
    pub fn crash_worker(&mut self, token: u64, noticed: bool) {
        let node = self.nodes.remove(&token).unwrap();
        node.attempts.values().for_each(|attempt| self.checker.ended(token, &attempt.launch, None, self.now));
        self.checker.worker_lost(token);
        if let Some(server) = self.server.as_mut().filter(|_| noticed) {
            server
                .worker_with_token(token)
                .into_iter()
                .for_each(|worker| server.end_worker(worker, WorkerEnd::Died, self.now));
        }
    }

    pub fn signal_worker(&mut self, token: u64, leave: Leave) {
        self.nodes.get_mut(&token).unwrap().machine.handle_leave(leave, self.now);
    }

    pub fn cut(&mut self, token: u64, time: Duration) {
        self.nodes.get_mut(&token).unwrap().cut_until = self.now + time;
    }

    /// Breaks the connection. Each end notices in its own time, and what is under way may be lost.
    pub fn drop_connection(&mut self, token: u64) {
        self.nodes[&token].session.into_iter().for_each(|session| self.reset(session));
    }

    fn reset(&mut self, session: Session) {
        for packet in [Packet::ResetAtServer, Packet::ResetAtWorker] {
            let key = (self.now + ms(self.random.u64(0..=4 * self.latency_ms)), self.next_serial());
            self.packets.insert(key, (session, packet));
        }
    }

    /// A connection keeps its packets in order.
    pub fn post(&mut self, session: Session, packet: Packet) {
        let (delay, serial) = (ms(self.random.u64(0..=self.latency_ms)), self.next_serial());
        let Some((token, last)) = self.sessions.get_mut(&session) else { return };
        *last =
            (*last).max(self.nodes.get(token).map_or(self.now, |node| node.cut_until).max(self.now) + delay);
        self.packets.insert((*last, serial), (session, packet));
    }

    fn write(&mut self, commit: &Commit) {
        self.disk.apply(commit);
        self.commits += 1;
        self.checker.committed(&self.disk, commit, self.now);
    }

    pub fn finish_commit(&mut self) {
        let Some((_, commit)) = self.committing.take() else { return };
        self.write(&commit);
        self.server.as_mut().unwrap().handle_committed();
        for (session, outgoing) in commit.messages {
            let message = match outgoing {
                Outgoing::Loan(loan) => ToWorker::Lend(Box::new(self.disk.lend(loan))),
                Outgoing::Message(message) => message,
            };
            self.post(session, Packet::Down(message));
        }
    }

    fn deliver(&mut self, session: Session, packet: Packet) {
        let now = self.now;
        let mut node = self.nodes.iter_mut().find(|(_, node)| node.session == Some(session));
        if let (Packet::Down(_) | Packet::ResetAtWorker, Some((_, node))) = (&packet, &mut node) {
            node.due = Some(now);
        }
        match (packet, self.server.as_mut(), node) {
            (Packet::Up(message), Some(server), _) if self.sessions.contains_key(&session) => {
                server
                    .handle_message(session, message, now)
                    .into_iter()
                    .for_each(|answer| self.post(session, Packet::Down(answer)));
            }
            (Packet::ResetAtServer, Some(server), _) => {
                self.sessions.remove(&session);
                server.handle_disconnected(session);
            }
            (Packet::Down(message), _, Some((token, node))) => {
                self.checker.told(&self.disk, *token, &message);
                node.machine.handle_message(message, now);
            }
            (Packet::ResetAtWorker, _, Some((_, node))) => {
                node.session = None;
                node.machine.handle_disconnected();
            }
            _ => {}
        }
    }

    fn drive_server(&mut self) {
        if self.committing.as_ref().is_some_and(|(done, _)| *done <= self.now) {
            self.finish_commit();
        }
        for (_, survey) in Vec::from_iter(self.surveys.extract_if(.., |(due, _)| *due <= self.now)) {
            let surveyed = self.answer(&survey);
            self.server.as_mut().unwrap().handle_survey(survey.subject, surveyed, self.now);
        }
        let Some(server) = &mut self.server else { return };
        self.checker.promises.acknowledge(&self.disk, server);
        server.handle_timeout(self.now);
        if self.committing.is_none()
            && let Some(job) = self.rerun.take().or_else(|| server.poll_rerun())
        {
            match server.rerun(self.disk.histories(job)) {
                Some(tasks) => self.checker.promises.retried(&self.disk, job, &tasks, &Default::default()),
                None => self.rerun = Some(job),
            }
            server.hurry();
        }
        if let Some(commit) = server.poll_commit(self.now) {
            self.checker.promises.commit_begun();
            self.committing = Some((self.now + ms(self.random.u64(1..=self.latency_ms)), commit));
        }
        while let Some(survey) = server.poll_survey() {
            self.surveys.push((self.now + ms(self.random.u64(1..=5 * self.latency_ms)), survey));
        }
    }

    /// Runs until `done` holds or `most` has passed, and tells which.
    pub fn run_until(&mut self, most: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + most;
        self.nodes.values_mut().for_each(|node| node.due = Some(self.now));
        for _ in 0..5_000_000 {
            while let Some(entry) = self.packets.first_entry().filter(|entry| entry.key().0 <= self.now) {
                let (session, packet) = entry.remove();
                self.deliver(session, packet);
            }
            self.drive_server();
            let are_all_due = std::mem::take(&mut self.has_launcher_news);
            let due = self
                .nodes
                .iter()
                .filter(|(_, node)| are_all_due || node.due.is_some_and(|due| due <= self.now));
            Vec::from_iter(due.map(|(token, _)| *token)).into_iter().for_each(|token| self.drive_node(token));
            if done(self) || self.now >= end {
                return done(self);
            }
            let of_nodes = self.nodes.values().filter_map(|node| node.due);
            let others = [
                self.server.as_ref().and_then(Server::poll_timeout),
                self.committing.as_ref().map(|(done, _)| *done),
                self.packets.keys().next().map(|(when, _)| *when),
                self.surveys.iter().map(|(due, _)| *due).min(),
                self.has_launcher_news.then_some(self.now),
            ];
            self.now = of_nodes.chain(others.into_iter().flatten()).fold(end, Instant::min).max(self.now);
        }
        panic!("time stands still");
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    pub fn run_to_the_end(&mut self) {
        let finished = self.run_until(Duration::from_secs(7200), |world| world.disk.unfinished().is_empty());
        assert!(finished, "jobs {:?} never finish", self.disk.unfinished());
        self.checker.audit(&self.disk);
    }
}
