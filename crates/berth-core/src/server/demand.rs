//! What ready tasks ask for and what workers offer, for the allocation queues. Like scheduling, it
//! looks at classes and loans, never at waiting tasks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_topo::{Amount, Request, Resources, Shape};

use super::Server;
use super::peer::Peer;
use crate::protocol::{Leave, Throttle};
use crate::time::{Budget, Claim, Guess, Power, Timing};
use crate::{JobId, State, StepId, Tries, WorkerId};

/// As many of a class's ready steps as the scheduler tries. The others are taken to be like them.
const STEPS_EXAMINED: usize = 256;
/// A silent worker is counted on for this long, which covers a reconnection or a server's restart.
const EXPECTED_BACK: Duration = Duration::from_secs(60);
/// A task that has run for twice its expected time and this much more may run for any time. The
/// addition keeps the delay of reports from making brief tasks look overdue.
const OVERDUE: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Demand {
    /// In the order in which the scheduler serves them.
    pub needs: Vec<Need>,
    pub workers: Vec<Supply>,
}

/// Ready tasks that are alike, and have not started.
#[derive(Clone, Debug, Default)]
pub struct Need {
    pub count: u64,
    pub requests: Vec<Request>,
    pub shape: Option<Shape>,
    pub timing: Timing,
    pub at_least: Duration,
    pub guess: Option<Guess>,
    /// How long tasks with the same request have taken, in any job.
    pub typical: Option<Duration>,
    /// With its limit.
    pub throttle: Option<(Throttle, u64)>,
}

impl Need {
    /// The cores that share a task's `--work`, if it or each of its ranks holds so much.
    pub fn cores_at_work(&self, each: &Resources) -> Amount {
        Amount(each.cores.0.saturating_mul(self.shape.map_or(1, |shape| shape.ranks.into())))
    }

    pub fn claim(&self, cores: Amount) -> Claim {
        Claim { timing: self.timing, cores, at_least: self.at_least, guess: self.guess }
    }

    /// How long one will probably take. What was measured goes before what was requested.
    pub fn expected(&self, cores: Amount, power: Option<Power>) -> Option<Duration> {
        let of_work = self.timing.work.zip(power).and_then(|(work, power)| {
            Duration::try_from_secs_f64(work.cpu_time_at(power).as_secs_f64() / cores.as_f64()).ok()
        });
        let wall = self.guess.map(|guess| guess.wall).or(self.timing.request).or(of_work).or(self.typical);
        wall.map(|wall| wall.max(self.at_least))
    }
}

#[derive(Clone, Debug, Default)]
pub struct Supply {
    pub worker: WorkerId,
    pub allocation: Option<String>,
    pub capacity: Resources,
    pub budget: Budget,
    pub is_connected: bool,
    /// Whether it can be counted on for more tasks.
    pub takes_work: bool,
    pub leaving: Option<Leave>,
    pub has_finished_any: bool,
    pub last_start_ms: Option<u64>,
    pub loads: Vec<Load>,
}

/// Running tasks that are alike.
#[derive(Clone, Debug)]
pub struct Load {
    pub tasks: Need,
    /// What each holds of this worker.
    pub each: Resources,
    /// Until the last of them ends, if that can be said.
    pub left: Option<Duration>,
}

impl Server {
    pub fn demand(&self, now: Instant) -> Demand {
        let is_there = |peer: &Peer| peer.session.is_some() || now < peer.last_heard + EXPECTED_BACK;
        let mut needs = Vec::new();
        for id in self.jobs.classes.ranked() {
            let class = &self.jobs.classes[id];
            let unlent = class.ready.iter().take(STEPS_EXAMINED).flat_map(|step| {
                self.jobs[*step].progress.unlent.iter().map(|(tries, indexes)| (*step, *tries, indexes.len()))
            });
            let unexamined = class.ready_tasks.saturating_sub(unlent.clone().map(|(.., count)| count).sum());
            // Tasks in a worker's queue are taken back for any other that has room.
            let holders =
                class.holders.iter().map(|holder| &self.peers[holder]).filter(|peer| is_there(peer));
            let queued =
                holders.flat_map(|peer| peer.loans.values()).filter(|loan| loan.class == id).map(|loan| {
                    (
                        loan.record.step,
                        loan.record.tries,
                        loan.record.unstarted.end - loan.record.unstarted.start,
                    )
                });

            let mut alike: BTreeMap<_, Need> = BTreeMap::new();
            for (step, tries, count) in unlent.chain(queued) {
                let progress = &self.jobs[step].progress;
                if count > 0 && progress.closed.is_none() {
                    let past = (tries.at_least_s, progress.durations.guess().map(|guess| guess.wall));
                    alike.entry(past).or_insert_with(|| self.need(step, tries, 0)).count += count;
                }
            }
            alike.values_mut().take(1).for_each(|need| need.count += unexamined);
            needs.extend(alike.into_values());
        }
        let supply = |(worker, peer): (&WorkerId, &Peer)| Supply {
            worker: *worker,
            allocation: peer.record.profile.allocation.clone(),
            capacity: peer.capacity().clone(),
            budget: peer.record.budget,
            is_connected: peer.session.is_some(),
            takes_work: is_there(peer) && peer.record.leaving.is_none(),
            leaving: peer.record.leaving,
            has_finished_any: peer.has_finished_any,
            last_start_ms: peer.last_start.map(|(when, _)| self.epoch.unix_ms(when)),
            loads: self.loads(peer, self.epoch.unix_ms(now)),
        };
        Demand { needs, workers: self.peers.iter().map(supply).collect() }
    }

    /// That of a ready task; without an index, of the job's first.
    pub fn need_of(&self, job: JobId, index: Option<u64>) -> Option<Need> {
        let (step, position) = self.jobs.get(job)?.steps.iter().zip(0..).find(|(step, _)| {
            step.blockers == 0
                && step.progress.counts[State::Waiting] > 0
                && index.is_none_or(|index| step.plan.indexes.contains(&index))
        })?;
        let past = step
            .progress
            .unlent
            .iter()
            .find(|(_, indexes)| index.is_none_or(|index| indexes.contains(index)));
        Some(self.need(StepId { job, position }, past.map(|(tries, _)| *tries).unwrap_or_default(), 1))
    }

    fn need(&self, step: StepId, tries: Tries, count: u64) -> Need {
        let step = &self.jobs[step];
        let class = &self.jobs.classes[step.class];
        Need {
            count,
            requests: class.key.requests.clone(),
            shape: class.key.shape,
            timing: class.key.timing,
            at_least: tries.at_least(),
            guess: step.progress.durations.guess(),
            typical: class.wall_us.map(Duration::from_micros),
            throttle: class.key.throttle,
        }
    }

    fn loads(&self, peer: &Peer, now_ms: u64) -> Vec<Load> {
        // How many run, and when the last started.
        let mut running: BTreeMap<(StepId, u8), (u64, u64)> = BTreeMap::new();
        for loan in peer.loans.values() {
            for start in loan.record.running.values() {
                let (count, last_ms) = running.entry((loan.record.step, start.request)).or_default();
                (*count, *last_ms) = (*count + 1, start.unix_ms.max(*last_ms));
            }
        }
        let load = |((step, request), (count, started_ms)): ((StepId, u8), (u64, u64))| {
            let tasks = self.need(step, Tries::default(), count);
            let each = tasks.requests.get(usize::from(request))?.resolve(peer.capacity()).ok()?;
            let so_far = Duration::from_millis(now_ms.saturating_sub(started_ms));
            let expected = tasks.expected(each.cores, peer.record.budget.power);
            let left = expected
                .filter(|wall| so_far <= wall.saturating_mul(2).saturating_add(OVERDUE))
                .map(|wall| wall.saturating_sub(so_far));
            Some(Load { tasks, each, left })
        };
        running.into_iter().filter_map(load).collect()
    }
}
