//! Which of a class's ready tasks a worker gets next, and what chance that has of finishing there.

use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::classes::ClassId;
use super::peer::Peer;
use super::ranking::{Ranked, Ranking};
use super::records::GangRecord;
use crate::learn::Estimate;
use crate::time::{Short, TimeNeed};
use crate::{StepId, Tries};

/// How many of a class's ready steps are looked at for a task that fits.
const STEPS_TRIED: usize = 256;
/// More classes than this keep the order of their ranks, since each round would sort them.
const CLASSES_ORDERED: usize = 256;
/// The least chance of finishing on which a task is started.
pub(super) const REAL_CHANCE: f64 = 0.05;
/// With this chance a task keeps its turn. With less, it waits until no likelier one wants the place.
const LIKELY: f64 = 0.9;
/// An estimate from earlier jobs alone leaves any task this chance.
const BORROWED_CHANCE: f64 = 0.5;

/// The parts of the time left that are tried in turn, when the best task for all of it is refused.
const BRIEFER: [f64; 5] = [0.75, 0.6, 0.4, 0.2, 0.0];

/// A ready task. Unless it is ranked, it stands for those with the same past that follow it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Task {
    pub step: StepId,
    pub tries: Tries,
    pub index: u64,
    pub is_ranked: bool,
}

impl From<Ranked> for Task {
    fn from(Ranked { step, tries, index }: Ranked) -> Self {
        Self { step, tries, index, is_ranked: true }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Odds {
    /// It passes the strict test.
    Safe,
    /// It does not, but no guess holds back a worker's first tasks.
    First(f64),
    Gamble(f64),
}

impl Odds {
    pub fn chance(self) -> f64 {
        match self {
            Self::Safe => 1.0,
            Self::First(chance) | Self::Gamble(chance) => chance,
        }
    }

    pub fn is_gamble(self) -> bool {
        matches!(self, Self::Gamble(_))
    }
}

/// What a task is wanted for, which decides the odds that will do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    /// To wait in a queue, or for reserved room.
    Later,
    /// For a free place, in the order of the classes.
    Now,
    /// For a place that is still free after that.
    LastResort,
}

impl Purpose {
    pub fn accepts(self, odds: Odds) -> bool {
        match self {
            Self::Later => odds == Odds::Safe,
            Self::Now => odds.chance() >= LIKELY,
            Self::LastResort => true,
        }
    }
}

impl Server {
    /// What is known of a task's duration; without an index, of any with this past.
    pub(super) fn estimate(&self, step: StepId, tries: Tries, index: Option<u64>) -> Option<Estimate<'_>> {
        Some(
            self.jobs.study(step).filter(|_| tries.continues == 0)?.estimate(index)?.beyond(tries.at_least()),
        )
    }

    pub(super) fn estimate_of(&self, task: Task) -> Option<Estimate<'_>> {
        self.estimate(task.step, task.tries, Some(task.index))
    }

    /// The test of all but guesses, or with one the strict test, under any of the task's requests.
    fn admit(&self, peer: &Peer, task: Task, estimate: Option<Estimate>, now: Instant) -> Result<(), Short> {
        let class = &self.jobs.classes[self.jobs.class(task.step, task.tries)];
        let (timing, guess) =
            (class.key.timing.of_ranks(1, class.ranks()), estimate.map(|estimate| estimate.guess()));
        let verdicts = class.rank_needs(peer.capacity()).into_iter().map(|need| {
            let time_need = TimeNeed { timing, cores: need.cores, at_least: task.tries.at_least(), guess };
            peer.record.budget.admit(&time_need, self.epoch.unix_ms(now)).map(drop)
        });
        verdicts.reduce(|first, other| first.or(other)).unwrap_or(Ok(()))
    }

    /// How a task stands on a worker, if it may start there at all.
    pub(super) fn odds(&self, peer: &Peer, task: Task, now: Instant) -> Result<Odds, Short> {
        let (budget, terms) = (&peer.record.budget, self.jobs.terms(task.step, task.tries));
        if terms.least_protocol.max(terms.learns_memory().then_some(4)) > peer.record.profile.protocol
            || self.case_against(peer, task).is_some()
        {
            return Err(Short::Wall(Duration::ZERO));
        } else if !budget.is_limited() {
            return Ok(Odds::Safe);
        }
        self.admit(peer, task, None, now)?;
        let declined = peer.declined.get(&(task.step, task.tries)).copied().unwrap_or(Duration::MAX);
        if declined.is_zero() {
            return Err(Short::Wall(task.tries.at_least()));
        }
        let estimate = self.estimate_of(task).filter(|_| terms.timing.is_guessed());
        let Some((estimate, left)) = estimate.zip(budget.time_left(self.epoch.unix_ms(now))) else {
            return Ok(Odds::Safe);
        };
        let (high, chance) = (estimate.high(), estimate.at(budget.power).chance_within(left));
        let chance = if estimate.is_borrowed { chance.max(BORROWED_CHANCE) } else { chance };
        match self.admit(peer, task, Some(estimate), now) {
            Ok(()) if high < declined => Ok(Odds::Safe),
            _ if peer.is_fresh(now) && high < declined => Ok(Odds::First(chance)),
            _ if chance >= REAL_CHANCE && !terms.timing.is_strict => Ok(Odds::Gamble(chance)),
            _ if terms.timing.is_strict => Err(Short::Wall(high)),
            _ => Err(Short::Wall(estimate.at(budget.power).quantile(REAL_CHANCE))),
        }
    }

    /// How long a task runs on a worker at most, as a rule, if anything says so. `need` is that of so many ranks.
    pub(super) fn expected(&self, peer: &Peer, task: Task, need: &Resources, ranks: u32) -> Option<Duration> {
        let class = &self.jobs.classes[self.jobs.class(task.step, task.tries)];
        let (timing, guess) = (
            class.key.timing.of_ranks(ranks, class.ranks()),
            self.estimate_of(task).map(|estimate| estimate.guess()),
        );
        TimeNeed { timing, cores: need.cores, guess, ..TimeNeed::default() }
            .expected(peer.record.budget.power)
    }

    /// By their rank; but of one job's, that with the longest task goes first.
    pub(super) fn ranked_classes(&self) -> Vec<ClassId> {
        let (classes, mut ranked) = (&self.jobs.classes, self.jobs.classes.ranked());
        if (2..=CLASSES_ORDERED).contains(&ranked.len()) {
            let group = |id: &ClassId| classes[*id].rank().map(|(urgency, (job, ..), _)| (urgency, job));
            let longest = |id: &ClassId| {
                let ranking = self.jobs.course(*classes[*id].ready.first()?)?.ranking.as_ref()?;
                ranking.longest(*id, f64::MAX).map(|(length, _)| length.to_bits())
            };
            for of_one_job in ranked.chunk_by_mut(|a, b| group(a) == group(b)) {
                // Tasks of which nothing is predicted may be the longest of all, and keep their places.
                of_one_job.sort_by_cached_key(|id| longest(id).map(std::cmp::Reverse));
            }
        }
        ranked
    }

    /// How many of the class's tasks run at once, if all workers are like this one.
    fn slots_in_all(&self, peer: &Peer, class: ClassId) -> f64 {
        let (class, capacity) = (&self.jobs.classes[class], peer.capacity());
        let here =
            capacity.clone().fill(&class.rank_needs(capacity), u64::MAX) as f64 / f64::from(class.ranks());
        let all = here * (self.learning.cores / capacity.cores.as_f64()).max(1.0);
        class.key.throttle.map_or(all, |(_, limit)| all.min(limit as f64)).max(1.0)
    }

    /// The step's ranking, and the worker's time left in its lengths.
    fn ranking_for(&self, peer: &Peer, step: StepId, now: Instant) -> Option<(&Ranking, Option<f64>)> {
        let (course, budget) = (self.jobs.course(step)?, &peer.record.budget);
        let left =
            budget.time_left(self.epoch.unix_ms(now)).filter(|_| !self.jobs[step].terms.timing.checkpoints());
        Some((course.ranking.as_ref()?, left.map(|left| course.study.as_length(left, budget.power))))
    }

    /// Where the class's next tasks are ranked: whether they are best chosen only when a place is free.
    pub(super) fn is_near_the_end(&self, peer: &Peer, class: ClassId, now: Instant) -> Option<bool> {
        let first = self.jobs.classes[class]
            .ready
            .first()
            .filter(|step| self.jobs.study(**step).is_some_and(|study| study.tells_apart()))?;
        let (ranking, left) =
            self.ranking_for(peer, *first, now).filter(|(ranking, _)| !ranking.is_empty())?;
        Some(ranking.is_near_the_end(class, left.unwrap_or(f64::MAX), self.slots_in_all(peer, class)))
    }

    /// A ranking's probes, and then its best task that may start on the worker.
    fn ranked_tasks(
        &self,
        peer: &Peer,
        class: ClassId,
        ranking: &Ranking,
        left: Option<f64>,
        now: Instant,
    ) -> Vec<Task> {
        let may = |task: Ranked| {
            self.jobs.classes[class].ready.contains(&task.step)
                && peer.declined.get(&(task.step, task.tries)) != Some(&Duration::ZERO)
                && (task.tries.at_least_s == 0 || self.admit(peer, task.into(), None, now).is_ok())
        };
        let best = ranking.choose(class, left, self.slots_in_all(peer, class), may);
        // The strict test wants more room than the best choice leaves.
        let bounds = left.into_iter().flat_map(|left| BRIEFER.map(|share| left * share));
        let briefer = bounds.filter_map(|left| ranking.choose(class, Some(left), f64::MAX, may));
        let is_possible = |task: &Task| self.odds(peer, *task, now).is_ok();
        let best = best.into_iter().chain(briefer).map(Task::from).find(is_possible);
        ranking
            .probes(class)
            .map(Task::from)
            .filter(|task| self.jobs.classes[class].ready.contains(&task.step))
            .chain(best)
            .collect()
    }

    /// The class's ready tasks, in the order in which they should start on a worker like this. Where time is short, those
    /// that have failed before go last, or they might eat every allocation.
    pub(super) fn ready_tasks<'a>(
        &'a self,
        peer: &'a Peer,
        class: ClassId,
        now: Instant,
    ) -> impl Iterator<Item = Task> + 'a {
        let is_held = |step: &StepId| {
            !self.learning.held.is_empty() && self.learning.held.contains(&self.jobs.subject(*step))
        };
        let steps =
            self.jobs.classes[class].ready.iter().take(STEPS_TRIED).take_while(move |step| !is_held(step));
        let (is_short, mut last_subject, mut has_best) = (peer.record.budget.is_limited(), None, false);
        steps.flat_map(move |&step| {
            let (ranking, subject) = (self.ranking_for(peer, step, now), self.jobs.subject(step));
            let mut tasks = Vec::new();
            if let Some((ranking, left)) = ranking.filter(|_| last_subject.replace(subject) != Some(subject))
            {
                tasks = self.ranked_tasks(peer, class, ranking, left, now);
                has_best = tasks.last().is_some_and(|task| !ranking.is_probe(task.index));
            }
            let (progress, ranked) = (self.jobs[step].progress(), tasks.len());
            for (tries, set) in
                progress.unlent.iter().filter(|(tries, _)| self.jobs.class(step, *tries) == class)
            {
                // Those beyond a ranking wait for their survey, unless nothing in it will do.
                let course =
                    self.jobs.course(step).filter(|course| ranking.is_some() && course.study.tells_apart());
                let is_all_ranked = |first| ranking.is_some_and(|(ranking, _)| ranking.has(first));
                let from = course
                    .filter(|_| !has_best && set.first().is_some_and(is_all_ranked))
                    .map_or(0, |course| course.surveyed_to);
                let mut indexes =
                    set.within(from..u64::MAX).flatten().take(if has_best { 1 } else { usize::MAX });
                let first = indexes.find(|index| ranking.is_none_or(|(ranking, _)| !ranking.has(*index)));
                tasks.extend(first.map(|index| Task { step, tries: *tries, index, is_ranked: false }));
            }
            // Lowest first, so that a retry does not wait for the rest of its array.
            tasks[ranked..].sort_by_key(|task| {
                (is_short && task.tries.is_reopened(self.jobs.terms(step, task.tries)), task.index)
            });
            tasks
        })
    }

    /// The class's first ready task whose odds will do; as a last resort, the likeliest. Passing over the others lets
    /// brief tasks fill the end.
    pub(super) fn next_task(
        &self,
        peer: &Peer,
        class: ClassId,
        purpose: Purpose,
        now: Instant,
    ) -> Option<(Task, Odds)> {
        let mut possible = self
            .ready_tasks(peer, class, now)
            .filter_map(|task| Some((task, self.odds(peer, task, now).ok()?)));
        match purpose {
            Purpose::LastResort => {
                possible.reduce(|best, other| if other.1.chance() > best.1.chance() { other } else { best })
            }
            _ => possible.find(|(_, odds)| purpose.accepts(*odds)),
        }
    }
}

impl GangRecord {
    pub(super) fn task(&self) -> Task {
        Task { step: self.step, tries: self.tries, index: self.index, is_ranked: false }
    }
}
