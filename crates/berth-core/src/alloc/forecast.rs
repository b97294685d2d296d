//! Which of the ready tasks some nodes will start before their time is up, and which remain.
//!
//! Tasks that are alike are placed together: so many at once, for so many waves. A task of unknown
//! duration keeps its place for good.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_topo::{Amount, Resources, Shape};

use super::records::later;
use crate::protocol::Throttle;
use crate::server::demand::{Need, Supply};
use crate::time::{Budget, Short, TimeNeed};

/// Starting a process takes about this long, so no task is quicker.
const SHORTEST_TASK: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub(super) struct Node {
    pub capacity: Resources,
    budget: Budget,
    /// Whether it has finished no task yet.
    is_fresh: bool,
    /// Whether its deadline is so near that its successor should be requested.
    is_ending: bool,
    /// From now until when so many tasks hold so much each.
    busy: Vec<(Duration, u64, Resources)>,
    /// The places under a `--max-running` that its running tasks will pass on.
    places: BTreeMap<Throttle, u64>,
}

impl Node {
    pub fn empty(capacity: Resources, budget: Budget) -> Self {
        Self { capacity, budget, is_fresh: true, is_ending: false, busy: Vec::new(), places: BTreeMap::new() }
    }

    /// A worker starts its first tasks whatever their learned duration, so there is no margin on it.
    pub fn admit_first(&self, need: &Need, cores: Amount, now_ms: u64) -> Result<(), Short> {
        let learned = need
            .least
            .or(need.guess.map(|guess| guess.wall))
            .filter(|_| need.timing.is_guessed())
            .unwrap_or_default();
        // One that a whole allocation was too short for must not get the next for a few seconds more.
        let retried = match need.has_outrun_its_request() {
            true => need.at_least + self.budget.reserve,
            false => need.at_least,
        };
        let time_need = TimeNeed { at_least: retried.max(learned), guess: None, ..need.time_need(cores) };
        self.budget.admit(&time_need, now_ms).map(drop)
    }

    fn free_at(&self, time: Duration) -> Resources {
        let mut free = self.capacity.clone();
        let holding = self.busy.iter().filter(|(until, ..)| *until > time);
        holding.for_each(|(_, count, each)| free.subtract(each, *count));
        free
    }

    /// Now, and whenever something ends.
    fn openings(&self) -> BTreeSet<Duration> {
        let ends = self.busy.iter().map(|(until, ..)| *until).filter(|until| *until < Duration::MAX);
        ends.chain([Duration::ZERO]).collect()
    }
}

struct Waiting {
    need: Need,
    /// Whether they are running now, and will go on from a checkpoint elsewhere.
    will_resume: bool,
}

pub(super) struct Forecast {
    waiting: Vec<Waiting>,
    /// How many places under each `--max-running` are taken.
    taken: BTreeMap<Throttle, u64>,
    now_ms: u64,
    /// A start later than this is not counted on.
    horizon: Duration,
}

impl Forecast {
    pub fn new(needs: &[Need], horizon: Duration, now_ms: u64) -> Self {
        let waiting = needs.iter().map(|need| Waiting { need: need.clone(), will_resume: false });
        Self { waiting: waiting.collect(), taken: BTreeMap::new(), now_ms, horizon }
    }

    /// Takes note of what a worker runs, and gives its node if it will take more. `lead` is how long
    /// before a deadline its successor is due.
    pub fn enter(&mut self, worker: &Supply, lead: Duration) -> Option<Node> {
        let is_ending = worker.budget.end_ms.is_some_and(|end_ms| end_ms <= later(self.now_ms, lead));
        let empty = Node::empty(worker.capacity.clone(), worker.budget);
        let mut node = Node { is_fresh: !worker.has_finished_any, is_ending, ..empty };
        for load in &worker.loads {
            node.busy.push((load.left.unwrap_or(Duration::MAX), load.tasks.count, load.each.clone()));
            if let Some((throttle, _)) = load.tasks.throttle.filter(|_| !is_ending) {
                *node.places.entry(throttle).or_default() += load.tasks.count;
                *self.taken.entry(throttle).or_default() += load.tasks.count;
            }
            let ends_in_time =
                load.left.is_some_and(|left| Some(later(self.now_ms, left)) < worker.budget.stop_ms());
            if is_ending && load.tasks.timing.checkpoints() && !ends_in_time && load.tasks.count > 0 {
                self.waiting.push(Waiting { need: load.tasks.clone(), will_resume: true });
            }
        }
        worker.takes_work.then_some(node)
    }

    /// What is left, and could run beside the rest.
    pub fn unmet(&self) -> impl Iterator<Item = &Need> {
        let needs = self.waiting.iter().map(|waiting| &waiting.need);
        needs.filter(|need| need.count > 0 && self.spare_places(need) > 0)
    }

    /// Has the nodes of one allocation take what they can, and tells whether that is anything.
    pub fn absorb(&mut self, nodes: &mut [Node]) -> bool {
        let (mut all, mut took_any) = (std::mem::take(&mut self.waiting), false);
        let is_ending = nodes.iter().any(|node| node.is_ending);
        for Waiting { need, .. } in all.iter_mut().filter(|waiting| !(waiting.will_resume && is_ending)) {
            let before = need.count;
            match need.shape {
                Some(shape) => self.seat(need, shape, nodes),
                None => nodes.iter_mut().for_each(|node| self.fill(need, node)),
            }
            took_any |= need.count < before;
        }
        all.retain(|waiting| waiting.need.count > 0);
        self.waiting = all;
        took_any
    }

    fn spare_places(&self, need: &Need) -> u64 {
        need.throttle.map_or(u64::MAX, |(throttle, limit)| {
            limit.saturating_sub(*self.taken.get(&throttle).unwrap_or(&0))
        })
    }

    /// Gives up to `wanted` places under the tasks' `--max-running`, from a time on.
    fn take_places(&mut self, need: &Need, node: &mut Node, from: Duration, wanted: u64) -> u64 {
        let spare = self.spare_places(need);
        let Some((throttle, _)) = need.throttle.filter(|_| !node.is_ending) else { return wanted.min(spare) };
        let own = node.places.entry(throttle).or_default();
        let passed_on = if from.is_zero() { 0 } else { wanted.min(*own) };
        let new = (wanted - passed_on).min(spare);
        *own -= passed_on;
        *self.taken.entry(throttle).or_default() += new;
        passed_on + new
    }

    /// How many tasks can follow each other in one place from a time on, and how long each takes.
    fn waves(&self, need: &Need, cores: Amount, node: &Node, from: Duration) -> (u64, Duration) {
        let wall = need.expected(cores, node.budget.power).unwrap_or(Duration::MAX).max(SHORTEST_TASK);
        let can_start = |wave: u32| match from.saturating_add(wall.saturating_mul(wave)) {
            Duration::ZERO if node.is_fresh => node.admit_first(need, cores, self.now_ms).is_ok(),
            start => {
                start <= self.horizon
                    && node.budget.admit(&need.time_need(cores), later(self.now_ms, start)).is_ok()
            }
        };
        let (mut fewest, mut most) = (0, u32::try_from(need.count).unwrap_or(u32::MAX));
        while fewest < most {
            let middle = fewest + (most - fewest) / 2;
            (fewest, most) = if can_start(middle) { (middle + 1, most) } else { (fewest, middle) };
        }
        (fewest.into(), wall)
    }

    fn fill(&mut self, need: &mut Need, node: &mut Node) {
        if need.count == 0 {
            return;
        }
        let sizes: Vec<_> = need.requests.iter().filter_map(|one| one.resolve(&node.capacity).ok()).collect();
        for from in node.openings() {
            for each in &sizes {
                let room = node.free_at(from).times(each).min(need.count);
                let (waves, wall) =
                    if room > 0 { self.waves(need, each.cores, node, from) } else { continue };
                let at_once = if waves > 0 { self.take_places(need, node, from, room) } else { 0 };
                if at_once > 0 {
                    let count = need.count.min(at_once.saturating_mul(waves));
                    need.count -= count;
                    node.busy.push((end_of(count.div_ceil(at_once), wall, from), at_once, each.clone()));
                }
            }
        }
    }

    /// For MPI tasks, whose ranks all start together.
    fn seat(&mut self, need: &mut Need, shape: Shape, nodes: &mut [Node]) {
        for from in nodes.iter().flat_map(Node::openings).collect::<BTreeSet<_>>() {
            for request in need.requests.clone() {
                while need.count > 0 {
                    let room = |(position, node): (usize, &Node)| {
                        let each = request.resolve(&node.capacity).ok()?;
                        Some((
                            u32::try_from(node.free_at(from).times(&each)).unwrap_or(u32::MAX),
                            position,
                            each,
                        ))
                    };
                    let mut rooms: Vec<_> = nodes.iter().enumerate().filter_map(room).collect();
                    rooms.sort_by_key(|(room, ..)| std::cmp::Reverse(*room));
                    let Some(split) = shape.split(&Vec::from_iter(rooms.iter().map(|(room, ..)| *room)))
                    else {
                        break;
                    };
                    let (_, first, each) = &rooms[0];
                    let (waves, wall) = self.waves(need, need.cores_at_work(each), &nodes[*first], from);
                    if waves == 0 || self.take_places(need, &mut nodes[*first], from, 1) == 0 {
                        break;
                    }
                    need.count -= waves;
                    for (ranks, (_, position, each)) in split.into_iter().zip(rooms) {
                        nodes[position].busy.push((end_of(waves, wall, from), ranks.into(), each));
                    }
                }
            }
        }
    }
}

fn end_of(waves: u64, wall: Duration, from: Duration) -> Duration {
    from.saturating_add(wall.saturating_mul(u32::try_from(waves).unwrap_or(u32::MAX)))
}
