//! Time, power and work, and the test of whether a task fits into what is left.
//!
//! *Power* is the speed of one core. *Work* is CPU seconds times power, and so the same on every
//! machine. The server and the worker use the same test, but the worker's, at the moment of launch,
//! is the one that counts.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use berth_topo::Amount;
use minicbor::{Decode, Encode};

use crate::{JobId, StepId};

/// Tasks that start this soon after a worker's first count as first too, and no guess holds them back.
pub(crate) const FIRST_WAVE: Duration = Duration::from_secs(2);

/// In the units of the DB12 benchmark, which are meant to be those of HS06. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Power(#[n(0)] pub Amount);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Work(#[n(0)] pub Amount);

pub(crate) fn seconds(count: f64) -> Duration {
    Duration::try_from_secs_f64(count).unwrap_or(Duration::MAX)
}

impl Power {
    pub fn new(score: f64) -> Option<Self> {
        Some(Self(Amount((score * Amount::PARTS as f64) as u64))).filter(|power| power.0 > Amount::ZERO)
    }

    pub fn work_in(self, cpu_time: Duration) -> Work {
        Work(Amount((cpu_time.as_secs_f64() * self.0.0 as f64) as u64))
    }
}

impl Work {
    pub fn cpu_time_at(self, power: Power) -> Duration {
        seconds(self.0.0 as f64 / power.0.0 as f64)
    }
}

/// The CPU time that so many cores give in a wall time.
pub fn on_cores(wall: Duration, cores: Amount) -> Duration {
    seconds(wall.as_secs_f64() * cores.as_f64())
}

/// Ties the monotonic clock to Unix time, in which deadlines travel between hosts.
#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    pub instant: Instant,
    pub unix_ms: u64,
}

impl Epoch {
    pub fn unix_ms(&self, now: Instant) -> u64 {
        self.unix_ms + now.saturating_duration_since(self.instant).as_millis() as u64
    }

    /// A time before the epoch reads as the epoch, which is just as past.
    pub fn instant(&self, unix_ms: u64) -> Instant {
        self.instant + Duration::from_millis(unix_ms.saturating_sub(self.unix_ms))
    }
}

/// What a user says about a task's duration.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Timing {
    #[n(0)]
    pub request: Option<Duration>,
    #[n(1)]
    pub work: Option<Work>,
    /// A signal, and how long before its end the task gets it. Such a task is taken to checkpoint.
    #[n(2)]
    pub warning: Option<(i32, Duration)>,
    /// It is ended after this long.
    #[n(3)]
    pub limit: Option<Duration>,
    /// Whether it is continued later if it ends after its warning.
    #[n(4)]
    #[cbor(default)]
    pub is_resumable: bool,
    /// Whether it must not start on a chance.
    #[n(5)]
    #[cbor(default)]
    pub is_strict: bool,
    /// Whether its step's tasks start by their numbers, whatever is predicted of them.
    #[n(6)]
    #[cbor(default)]
    pub keeps_order: bool,
}

pub type StepRank = (JobId, Reverse<(Option<Duration>, Option<Work>)>, StepId);

impl Timing {
    /// Such a task makes progress in any time.
    pub fn checkpoints(&self) -> bool {
        self.warning.is_some() || self.is_resumable
    }

    /// Whether only a guess can say that it does not fit.
    pub fn is_guessed(&self) -> bool {
        !self.has_estimate() && !self.checkpoints()
    }

    /// Orders steps of one priority: the oldest job first, and in it those that ask for the most time.
    pub fn rank(&self, step: StepId) -> StepRank {
        (step.job, Reverse(if self.keeps_order { (None, None) } else { (self.request, self.work) }), step)
    }

    pub fn has_estimate(&self) -> bool {
        self.request.is_some() || self.work.is_some()
    }

    /// As it applies to `part` of a task's `all` ranks, which divide the work among them.
    pub fn of_ranks(self, part: u32, all: u32) -> Self {
        let share = |work: Work| Work(Amount((work.0.0 as f64 * f64::from(part) / f64::from(all)) as u64));
        Self { work: self.work.map(share), ..self }
    }
}

/// How long a task takes at most, as a rule, judging by those that have succeeded.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Guess {
    #[n(0)]
    pub wall: Duration,
    /// Wall time times power, if all ran where the power was known.
    #[n(1)]
    pub scaled: Option<Work>,
}

impl Guess {
    fn at(self, power: Option<Power>) -> Duration {
        self.scaled.zip(power).map_or(self.wall, |(work, power)| work.cpu_time_at(power))
    }
}

/// What an allocation grants one of its nodes, as a batch system or the user states it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Allowance {
    #[n(0)]
    pub end_ms: Option<u64>,
    /// Without an end: whether that is because there is none, and not because it is unknown.
    #[n(1)]
    pub is_unlimited: bool,
    #[n(2)]
    pub lifetime: Option<Duration>,
    #[n(3)]
    pub cpu_limit: Option<Duration>,
    #[n(4)]
    pub cpu_used: Option<Duration>,
    #[n(5)]
    pub power: Option<Power>,
}

impl Allowance {
    pub fn cpu_left(&self) -> Option<Duration> {
        self.cpu_limit.map(|limit| limit.saturating_sub(self.cpu_used.unwrap_or_default()))
    }

    /// Where one allocation lies inside another, the tighter of each limit holds.
    pub fn within(self, outer: Self) -> Self {
        let first_to_end =
            [self, outer].into_iter().filter(|one| one.end_ms.is_some()).min_by_key(|one| one.end_ms);
        let least_cpu =
            [self, outer].into_iter().filter(|one| one.cpu_limit.is_some()).min_by_key(Self::cpu_left);
        Self {
            end_ms: first_to_end.and_then(|one| one.end_ms),
            is_unlimited: self.is_unlimited && outer.is_unlimited,
            lifetime: first_to_end.and_then(|one| one.lifetime),
            cpu_limit: least_cpu.and_then(|one| one.cpu_limit),
            cpu_used: least_cpu.and_then(|one| one.cpu_used),
            power: self.power.or(outer.power),
        }
    }
}

/// What a user, or an enclosing task, says about a worker's time.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Overrides {
    /// What is set here replaces what is detected.
    #[n(0)]
    pub stated: Allowance,
    /// The deadline of the task that we run in, which nothing can extend.
    #[n(1)]
    pub parent_end_ms: Option<u64>,
    /// The part of the wall time left that is kept back for estimates being wrong.
    #[n(2)]
    pub margin: f64,
    /// Whether to measure the power before any task asks for it.
    #[n(3)]
    pub measure_power: bool,
}

impl Default for Overrides {
    fn default() -> Self {
        Self { stated: Allowance::default(), parent_end_ms: None, margin: 0.2, measure_power: false }
    }
}

impl Overrides {
    /// With one more deadline that nothing can extend.
    pub fn within(self, end_ms: Option<u64>) -> Self {
        Self { parent_end_ms: self.parent_end_ms.into_iter().chain(end_ms).min(), ..self }
    }

    pub fn apply(&self, mut detected: Allowance) -> Allowance {
        let stated = self.stated;
        if stated.end_ms.is_some() {
            (detected.end_ms, detected.lifetime) = (stated.end_ms, stated.lifetime);
        }
        if stated.cpu_limit.is_some() {
            (detected.cpu_limit, detected.cpu_used) = (stated.cpu_limit, None);
        }
        let parent = Allowance { end_ms: self.parent_end_ms, is_unlimited: true, ..Allowance::default() };
        Allowance { power: stated.power.or(detected.power), ..detected }.within(parent)
    }
}

/// What a worker has to offer in time. It holds a deadline, never a stored "time left".
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Budget {
    #[n(0)]
    pub end_ms: Option<u64>,
    /// So long before the end, tasks are stopped.
    #[n(1)]
    pub reserve: Duration,
    #[n(2)]
    pub cpu_left: Option<Duration>,
    #[n(3)]
    pub power: Option<Power>,
    #[n(4)]
    pub margin: f64,
}

/// All that is known of how long one task will take.
#[derive(Clone, Copy, Debug, Default)]
pub struct TimeNeed {
    pub timing: Timing,
    pub cores: Amount,
    /// How long it had run when an allocation ended under it.
    pub at_least: Duration,
    pub guess: Option<Guess>,
}

impl TimeNeed {
    /// How long the task will run, if anything says so.
    pub fn expected(&self, power: Option<Power>) -> Option<Duration> {
        let of_work = self.timing.work.zip(power).map(|(work, power)| self.wall_for(work.cpu_time_at(power)));
        let estimate = self.timing.request.max(of_work).or(self.guess.map(|guess| guess.at(power)));
        estimate.into_iter().chain(self.timing.limit).min()
    }

    /// Only the task's own cores work for it.
    fn wall_for(&self, cpu_time: Duration) -> Duration {
        seconds(cpu_time.as_secs_f64() / self.cores.as_f64())
    }
}

/// What there is too little of, and how much of it the task needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Short {
    Wall(Duration),
    Cpu(Duration),
}

impl Budget {
    /// For shutting down: 2 % of the lifetime, and at most 30 s.
    pub fn reserve_for(lifetime: Duration) -> Duration {
        (lifetime / 50).min(Duration::from_secs(30))
    }

    pub fn is_limited(&self) -> bool {
        self.end_ms.is_some() || self.cpu_left.is_some()
    }

    /// When tasks are stopped.
    pub fn stop_ms(&self) -> Option<u64> {
        self.end_ms.map(|end| end.saturating_sub(self.reserve.as_millis() as u64))
    }

    /// Until then.
    pub fn time_left(&self, now_ms: u64) -> Option<Duration> {
        self.stop_ms().map(|stop_ms| between(now_ms, stop_ms))
    }

    /// Gives the CPU time to reserve for a task that fits. Wall time and CPU time are two separate
    /// tests, so more of either never turns a fit into a refusal. Work passes while the power is
    /// unknown; a worker measures it first.
    pub fn admit(&self, time_need: &TimeNeed, now_ms: u64) -> Result<Duration, Short> {
        let TimeNeed { timing, cores, at_least, guess } = *time_need;
        let for_work = timing.work.zip(self.power).map(|(work, power)| work.cpu_time_at(power));
        if let Some(end_ms) = self.end_ms {
            let left = Duration::from_millis(end_ms.saturating_sub(now_ms));
            // One that would be warned as it starts could not even set up its handler.
            let warned = timing.warning.map(|(_, ahead)| ahead + Duration::from_secs(1));
            let certain = [timing.request, warned].into_iter().flatten().fold(at_least, Duration::max);
            let guessed = guess.filter(|_| timing.is_guessed()).map(|guess| guess.at(self.power));
            let estimated = for_work.map(|cpu| time_need.wall_for(cpu)).or(guessed).unwrap_or_default();
            // Batch systems count in whole seconds, and so does the margin.
            let with_margin = seconds(left.as_secs_f64().ceil() * (1.0 - self.margin));
            let needed = certain.max(estimated);
            if left <= self.reserve || needed > left - self.reserve || estimated > with_margin {
                return Err(Short::Wall(needed));
            }
        }
        let cpu = for_work.or(timing.request.map(|wall| on_cores(wall, cores))).unwrap_or_default();
        match self.cpu_left {
            Some(left) if left.is_zero() || cpu > left => Err(Short::Cpu(cpu)),
            _ => Ok(cpu),
        }
    }
}

/// What a task is told of its time as it starts, so that it can size itself.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Outlook {
    /// When it will be stopped, and how long that is from now.
    pub deadline: Option<(u64, Duration)>,
    pub power: Option<Power>,
    pub work_left: Option<Work>,
}

impl Outlook {
    /// For each of so many ranks that hold the cores together.
    pub fn of_one_of(self, ranks: u32) -> Self {
        Self {
            work_left: self.work_left.map(|work| Work(Amount(work.0.0 / u64::from(ranks.max(1))))),
            ..self
        }
    }
}

impl Budget {
    pub fn outlook(&self, time_limit: Option<Duration>, cores: Amount, now_ms: u64) -> Outlook {
        let own_end_ms = time_limit.map(|limit| now_ms + limit.as_millis() as u64);
        let end_ms = self.stop_ms().into_iter().chain(own_end_ms).min();
        let deadline = end_ms.map(|end_ms| (end_ms, Duration::from_millis(end_ms.saturating_sub(now_ms))));
        let cpu_left = deadline.map(|(_, left)| on_cores(left, cores)).into_iter().chain(self.cpu_left).min();
        Outlook {
            deadline,
            power: self.power,
            work_left: self.power.zip(cpu_left).map(|(power, cpu)| power.work_in(cpu)),
        }
    }
}

pub(crate) fn between(from_ms: u64, to_ms: u64) -> Duration {
    Duration::from_millis(to_ms.saturating_sub(from_ms))
}
