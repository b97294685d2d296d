//! A batch system that makes jobs wait, preempts them, forgets them, and fails to answer.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use berth_core::alloc::{Answer, Command, Ending, Sighting, Stage, Submission, System};
use berth_core::protocol::Leave;

use crate::world::{World, s};

/// From TERM to KILL.
const KILL_WAIT: Duration = Duration::from_secs(5);
/// Longer than any test waits for a lost worker's tasks.
pub const LEASE: Duration = Duration::from_secs(900);

pub struct BatchJob {
    pub submission: Submission,
    pub started: Option<Instant>,
    pub ended: Option<(Instant, Ending)>,
    /// What the world calls it, once it has workers.
    pub allocation: Option<String>,
    pub tokens: Vec<u64>,
    eligible: Instant,
    /// When it will be killed, and why.
    doom: Option<(Instant, Ending)>,
    is_broken: bool,
}

impl BatchJob {
    pub fn is_running(&self) -> bool {
        self.started.is_some() && self.ended.is_none()
    }

    pub fn held(&self, now: Instant) -> Duration {
        self.started.map_or(Duration::ZERO, |started| self.ended.map_or(now, |(ended, _)| ended) - started)
    }
}

pub struct Batch {
    /// A job's id is its position.
    pub jobs: Vec<BatchJob>,
    pub wait_s: RangeInclusive<u64>,
    pub startup: Duration,
    /// For how long an ended job is still listed.
    pub memory: Duration,
    /// The chances that a command fails, and that a job's script does.
    pub errors: f64,
    pub broken_scripts: f64,
    /// Whether it accepts a cancellation and does nothing.
    pub is_deaf: bool,
    /// It refuses more than so many open jobs.
    pub most_jobs: usize,
    pub listings: u64,
    pub attempts: u64,
}

impl Default for Batch {
    fn default() -> Self {
        let (jobs, wait_s) = (Vec::new(), 0..=0);
        Self {
            jobs,
            wait_s,
            startup: s(1),
            memory: s(300),
            errors: 0.0,
            broken_scripts: 0.0,
            is_deaf: false,
            most_jobs: usize::MAX,
            listings: 0,
            attempts: 0,
        }
    }
}

impl Batch {
    pub fn open(&self) -> impl Iterator<Item = &BatchJob> {
        self.jobs.iter().filter(|job| job.ended.is_none())
    }

    pub fn waits_for_another(&self, job: &BatchJob) -> bool {
        job.submission
            .after
            .as_ref()
            .is_some_and(|id| self.jobs[id.parse::<usize>().unwrap()].ended.is_none())
    }

    pub fn execute(&mut self, command: Command, world: &mut World) -> Answer {
        let (fails, has_effect) = (world.random.f64() < self.errors, world.random.bool());
        self.attempts += u64::from(matches!(command, Command::Submit(_)));
        self.listings += u64::from(matches!(command, Command::List(..)));
        let answer = match command {
            Command::Submit(_)
                if self.open().count() >= self.most_jobs || (fails && !has_effect && world.random.bool()) =>
            {
                return Answer::Refused("no".into());
            }
            _ if fails && !has_effect => Answer::Cancelled,
            Command::Submit(submission) => Answer::Submitted(self.accept(*submission, world).to_string()),
            Command::List(system, sought) => {
                let is_sought =
                    |sighting: &Sighting| sought.iter().any(|sought| sought.name == sighting.name);
                Answer::Listed(
                    (0..self.jobs.len())
                        .filter_map(|id| self.sight(id, system, world.now))
                        .filter(is_sought)
                        .collect(),
                )
            }
            Command::Cancel(..) if self.is_deaf => Answer::Cancelled,
            Command::Cancel(_, ids) => {
                ids.iter().for_each(|id| self.end(id.parse().unwrap(), Ending::Cancelled, world));
                Answer::Cancelled
            }
        };
        if fails { Answer::Failed("timed out".into()) } else { answer }
    }

    fn accept(&mut self, submission: Submission, world: &mut World) -> usize {
        assert!(self.jobs.iter().all(|job| job.submission.name != submission.name), "it is submitted twice");
        self.jobs.push(BatchJob {
            submission,
            started: None,
            ended: None,
            allocation: None,
            tokens: Vec::new(),
            eligible: world.now + s(world.random.u64(self.wait_s.clone())),
            doom: None,
            is_broken: world.random.f64() < self.broken_scripts,
        });
        self.jobs.len() - 1
    }

    /// PBS has no history here, and does not say for how long a job has run.
    fn sight(&self, id: usize, system: System, now: Instant) -> Option<Sighting> {
        let job = &self.jobs[id];
        let stage = match job.ended {
            Some((ended, _)) if system == System::Pbs || ended + self.memory <= now => return None,
            Some((_, how)) => Stage::Ended(how),
            None if job.started.is_some() => Stage::Running,
            None => Stage::Pending,
        };
        let held = (system == System::Slurm).then(|| job.held(now));
        Some(Sighting {
            name: job.submission.name.clone(),
            job: id.to_string(),
            stage,
            held,
            note: String::new(),
        })
    }

    pub fn end(&mut self, id: usize, how: Ending, world: &mut World) {
        let job = &mut self.jobs[id];
        job.doom
            .get_or_insert((world.now + if job.started.is_some() { KILL_WAIT } else { Duration::ZERO }, how));
        let alive = world.tokens().into_iter().filter(|token| job.tokens.contains(token));
        alive.for_each(|token| world.signal_worker(token, Leave::CutOff));
    }

    /// A queue's tag is the number of cores that its nodes have.
    pub fn advance(&mut self, world: &mut World) {
        let now = world.now;
        for id in 0..self.jobs.len() {
            let may_start = !self.waits_for_another(&self.jobs[id]);
            let Some(job) = Some(&mut self.jobs[id]).filter(|job| job.ended.is_none()) else { continue };
            let Submission { nodes, lifetime, ref spec, .. } = job.submission;
            let alive: Vec<u64> =
                world.tokens().into_iter().filter(|token| job.tokens.contains(token)).collect();
            let ending = match job.doom {
                Some((when, how)) if when <= now || alive.is_empty() => Some(how),
                _ if job.held(now) >= lifetime => Some(Ending::TimeLimit),
                _ if job.allocation.is_some() && alive.is_empty() => Some(Ending::Completed),
                _ if job.is_broken && job.started.is_some() => Some(Ending::Failed),
                _ => None,
            };
            if let Some(how) = ending {
                alive.into_iter().for_each(|token| world.crash_worker(token, false));
                job.ended = Some((now, how));
            } else if job.started.is_none() {
                job.started = (may_start && job.eligible <= now).then_some(now);
            } else if job.allocation.is_none() && job.held(now) >= self.startup {
                let (before, mut allowance) = (world.tokens(), world.allowance(lifetime - job.held(now)));
                allowance.lifetime = Some(lifetime);
                job.allocation = Some(world.allocate(allowance, nodes.into(), spec.tag.into(), LEASE));
                job.tokens = world.tokens().into_iter().filter(|token| !before.contains(token)).collect();
            }
        }
    }
}
