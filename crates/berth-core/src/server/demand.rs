//! What ready tasks ask for and what workers offer, for the allocation queues. Like scheduling, it
//! looks at classes and loans, never at waiting tasks.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_topo::{Amount, Request, Resources, Shape};

use super::Server;
use super::choice::REAL_CHANCE;
use super::classes::ClassId;
use super::peer::Peer;
use super::records::Progress;
use crate::protocol::{Leave, Throttle};
use crate::time::between;
use crate::time::{Budget, Guess, Power, TimeNeed, Timing};
use crate::{JobId, State, StepId, Tries, WorkerId};

/// As many of a class's ready steps as the scheduler tries. The others are taken to be like them.
const STEPS_EXAMINED: usize = 256;
/// A silent worker is counted on for this long, which covers a reconnection or a server's restart.
const EXPECTED_BACK: Duration = Duration::from_secs(60);
/// A task that has run for twice its expected time and this much more may run for any time. The
/// addition keeps the delay of reports from making brief tasks look overdue.
const OVERDUE: Duration = Duration::from_secs(10);
/// So many tasks of a step that were cut off speak for the rest, until one succeeds. Otherwise each
/// task of an array that is too long would have to prove it in an allocation.
const CUT_OFF_WITNESSES: u64 = 3;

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
    /// The least time in which one has a real chance, if they may start on that.
    pub least: Option<Duration>,
    /// What is predicted of them on average.
    pub learned: Option<Duration>,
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

    /// Whether it was cut off after more time than it asked for, if it asked for any.
    pub fn has_outrun_its_request(&self) -> bool {
        self.at_least > self.timing.request.unwrap_or_default()
    }

    pub fn time_need(&self, cores: Amount) -> TimeNeed {
        TimeNeed { timing: self.timing, cores, at_least: self.at_least, guess: self.guess }
    }

    /// How long one will probably take. What was measured goes before what was requested.
    pub fn expected(&self, cores: Amount, power: Option<Power>) -> Option<Duration> {
        let of_work = self.timing.work.zip(power).and_then(|(work, power)| {
            Duration::try_from_secs_f64(work.cpu_time_at(power).as_secs_f64() / cores.as_f64()).ok()
        });
        let wall = self.learned.or(self.timing.request).or(of_work).or(self.typical);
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
        // A gang that has only reserved its room moves to any allocation that has it free.
        let mut forming: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for gang in self.gangs.values().map(|gang| &gang.record).filter(|gang| gang.started_ms.is_none()) {
            forming
                .entry(self.jobs.class(gang.step, gang.tries))
                .or_default()
                .push((gang.step, gang.tries, 1));
        }
        let mut needs = Vec::new();
        for id in self.jobs.classes.ranked() {
            let class = &self.jobs.classes[id];
            let unlent = class.ready.iter().take(STEPS_EXAMINED).flat_map(|step| {
                let unlent = self.jobs[*step].progress().unlent.clone();
                let own = unlent.into_iter().filter(|(tries, _)| self.jobs.class(*step, *tries) == id);
                own.map(|(tries, indexes)| (*step, tries, indexes.len()))
            });
            let unexamined = class.ready_tasks.saturating_sub(unlent.clone().map(|(.., count)| count).sum());
            // Tasks in a worker's queue are taken back for any other that has room.
            let holders =
                class.holders.iter().map(|holder| &self.peers[holder]).filter(|peer| is_there(peer));
            let queued = holders
                .flat_map(|peer| peer.loans.values())
                .filter(|loan| loan.class == id && !loan.record.is_ahead)
                .map(|loan| {
                    (
                        loan.record.step,
                        loan.record.tries,
                        loan.record.unstarted.end - loan.record.unstarted.start,
                    )
                });

            let (mut alike, mut witnessed) = (BTreeMap::<_, Need>::new(), BTreeMap::new());
            for (step, tries, count) in unlent.chain(queued).chain(forming.remove(&id).unwrap_or_default()) {
                let progress = &self.jobs[step].progress();
                if count > 0 && progress.closed.is_none() {
                    let at_least = tries
                        .at_least()
                        .max(*witnessed.entry(step).or_insert_with(|| witnessed_time(progress)));
                    let past = (
                        at_least,
                        self.jobs
                            .study(step)
                            .and_then(|study| study.estimate(None))
                            .map(|estimate| estimate.high()),
                    );
                    alike.entry(past).or_insert_with(|| self.need(step, id, at_least, 0)).count += count;
                }
            }
            alike.values_mut().take(1).for_each(|need| need.count += unexamined);
            needs.extend(alike.into_values());
        }
        let now_ms = self.epoch.unix_ms(now);
        let supply = |(worker, peer): (&WorkerId, &Peer)| Supply {
            worker: *worker,
            allocation: peer.record.profile.allocation.clone(),
            capacity: peer.capacity().clone(),
            budget: peer.record.budget,
            is_connected: peer.session.is_some(),
            takes_work: is_there(peer) && peer.record.leaving.is_none() && peer.record.sickness.is_none(),
            leaving: peer.record.leaving,
            has_finished_any: peer.has_finished_any,
            last_start_ms: peer.last_start.map(|(when, _)| self.epoch.unix_ms(when)).max(peer.last_gang_ms),
            loads: self.loads(peer, now_ms).chain(self.seated_loads(peer, now_ms)).collect(),
        };
        Demand { needs, workers: self.peers.iter().map(supply).collect() }
    }

    /// That of a ready task; without an index, of the job's first.
    pub fn need_of(&self, job: JobId, index: Option<u64>) -> Option<Need> {
        let (step, position) = self.jobs.get(job)?.steps.iter().zip(0..).find(|(step, _)| {
            step.blockers == 0
                && step.counts()[State::Waiting] > 0
                && index.is_none_or(|index| step.indexes.contains(&index))
        })?;
        let progress = step.progress();
        let past =
            progress.unlent.iter().find(|(_, indexes)| index.is_none_or(|index| indexes.contains(index)));
        // One that is parked is not ready, and so asks for nothing yet.
        let is_parked =
            progress.parked.iter().any(|(_, indexes)| index.is_none_or(|index| indexes.contains(index)));
        let (id, tries) =
            (StepId { job, position }, past.map(|(tries, _)| *tries).or((!is_parked).then(Tries::default))?);
        Some(self.need(id, self.jobs.class(id, tries), tries.at_least().max(witnessed_time(&progress)), 1))
    }

    fn need(&self, step: StepId, class: ClassId, at_least: Duration, count: u64) -> Need {
        let (study, class) = (self.jobs.study(step), &self.jobs.classes[class]);
        // An earlier job of the same command says how many nodes are worth asking for, but rules out no queue.
        let estimate = study.and_then(|study| study.estimate(None)).map(|estimate| estimate.beyond(at_least));
        let guess = estimate.filter(|estimate| !estimate.is_borrowed);
        Need {
            count,
            requests: class.key.requests.clone(),
            shape: class.key.shape,
            timing: class.key.timing,
            at_least,
            guess: guess.map(|estimate| estimate.guess()),
            least: guess
                .filter(|_| !class.key.timing.is_strict)
                .map(|estimate| estimate.quantile(REAL_CHANCE)),
            learned: study.filter(|_| estimate.is_some()).and_then(|study| study.mean_of_surveyed()),
            typical: class.wall_us.0.map(Duration::from_micros),
            throttle: class.key.throttle,
        }
    }

    fn loads(&self, peer: &Peer, now_ms: u64) -> impl Iterator<Item = Load> {
        // How many run, and when the last started.
        let mut running: BTreeMap<(StepId, ClassId, u8), (u64, u64)> = BTreeMap::new();
        for loan in peer.loans.values() {
            for start in loan.running.values() {
                let (count, last_ms) =
                    running.entry((loan.record.step, loan.class, start.request)).or_default();
                (*count, *last_ms) = (*count + 1, start.started_ms.max(*last_ms));
            }
        }
        running.into_iter().filter_map(move |((step, class, request), (count, started_ms))| {
            self.load(
                peer,
                self.need(step, class, Duration::ZERO, count),
                request,
                between(started_ms, now_ms),
            )
        })
    }

    /// The worker's parts in running tasks that have ranks.
    fn seated_loads(&self, peer: &Peer, now_ms: u64) -> impl Iterator<Item = Load> {
        peer.seats.values().filter_map(move |seat| {
            let (gang, so_far) = (&self.gangs.get(&seat.gang)?.record, between(seat.started_ms?, now_ms));
            let mut task =
                self.need(gang.step, self.jobs.class(gang.step, gang.tries), gang.tries.at_least(), 1);
            // Under `--max-running`, and as something to resume, the task counts once.
            if seat.position > 0 {
                (task.throttle, task.timing.warning, task.timing.is_resumable) = (None, None, false);
            }
            Some(Load { each: seat.need.clone(), ..self.load(peer, task, gang.request, so_far)? })
        })
    }

    fn load(&self, peer: &Peer, tasks: Need, request: u8, so_far: Duration) -> Option<Load> {
        let each = tasks.requests.get(usize::from(request))?.resolve(peer.capacity()).ok()?;
        let left = tasks
            .expected(tasks.cores_at_work(&each), peer.record.budget.power)
            .filter(|wall| so_far <= wall.saturating_mul(2).saturating_add(OVERDUE))
            .map(|wall| wall.saturating_sub(so_far));
        Some(Load { tasks, each, left })
    }
}

/// How long all of a step's tasks are taken to run at least, judging by those that were cut off.
fn witnessed_time(progress: &Progress) -> Duration {
    let unlent = progress.unlent.iter().take_while(|_| progress.counts[State::Succeeded] == 0);
    let mut pasts: Vec<_> = unlent.map(|(tries, indexes)| (tries.at_least(), indexes.len())).collect();
    pasts.sort_unstable();
    let mut witnesses = 0;
    let shared = pasts.into_iter().rfind(|(_, count)| {
        witnesses += count;
        witnesses >= CUT_OFF_WITNESSES
    });
    shared.unwrap_or_default().0
}
