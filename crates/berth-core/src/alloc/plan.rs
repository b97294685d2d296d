//! What a queue should ask for next, and which of its pending allocations it no longer needs.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_topo::{Amount, Resources};

use super::forecast::{Forecast, Node};
use super::records::later;
use super::{Activity, Allocation, Crews, Misfit, Queue, QueueId, Spec};
use crate::server::demand::{Demand, Need};
use crate::time::between;
use crate::time::{Budget, Short};

/// An allocation that has waited for this many polls (ten minutes, as a rule) no longer keeps other
/// queues from asking. Whichever starts first gets the tasks, and the other is cancelled.
const PATIENCE_POLLS: u32 = 20;
/// A node of unknown shape is taken to have this much of everything: more than any has.
const PLENTY: u64 = 1 << 20;

/// An allocation to ask for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Wish {
    pub nodes: u32,
    pub lifetime: Duration,
    pub after: Option<u64>,
}

pub(super) struct Plan {
    pub next: Result<Wish, Activity>,
    /// The numbers of pending allocations that would find nothing to do.
    pub unneeded: Vec<u64>,
}

pub(super) fn plan(
    queue: &Queue,
    queues: &BTreeMap<QueueId, Queue>,
    demand: &Demand,
    crews: &Crews,
    now_ms: u64,
) -> Plan {
    let mut forecast = Forecast::new(&demand.needs, queue.spec.max_wait, now_ms);
    let mut running: BTreeMap<Option<&str>, Vec<Node>> = BTreeMap::new();
    for worker in &demand.workers {
        running.entry(worker.allocation.as_deref()).or_default().extend(forecast.enter(worker, queue.lead()));
    }
    let mut coming = Vec::new();
    for other in queues.values() {
        let is_ours = other.id == queue.id;
        for (id, allocation) in other.open().filter(|(_, allocation)| allocation.cancel.is_none()) {
            let is_stuck = between(allocation.submitted_ms, now_ms) > other.spec.poll * PATIENCE_POLLS;
            let is_vague = other.learned.capacity.is_none() || other.failure.is_some();
            let nodes = other.nodes_to_come(allocation, now_ms);
            match crews.get(&id).and_then(|members| members.first()) {
                Some(first) => {
                    running.entry(demand.workers[*first].allocation.as_deref()).or_default().extend(nodes)
                }
                None if is_ours || !(is_vague || (is_stuck && allocation.is_pending())) => {
                    coming.push((allocation.is_pending(), allocation.submitted_ms, id, nodes));
                }
                None => {}
            }
        }
    }
    running.values_mut().for_each(|nodes| _ = forecast.absorb(nodes));
    // The oldest are likely to start first, and have the most to lose by being cancelled.
    coming.sort_by_key(|(is_pending, submitted_ms, id, _)| (*is_pending, *submitted_ms, *id));
    let mut unneeded = Vec::new();
    for (is_pending, _, id, mut nodes) in coming {
        if !forecast.absorb(&mut nodes) && is_pending && id.queue == queue.id {
            unneeded.push(id.number);
        }
    }
    Plan { next: queue.next(&forecast, demand, now_ms), unneeded }
}

impl Queue {
    /// How long before a deadline a successor is requested: as long as the last allocation waited.
    /// Much earlier, it might start while there is nothing for it to do.
    fn lead(&self) -> Duration {
        (self.learned.wait + self.spec.poll * 2).min(self.spec.lifetime / 4)
    }

    /// One of a new allocation, as its worker joins.
    fn new_node(&self, lifetime: Duration, now_ms: u64) -> Node {
        let plenty = || Resources {
            cores: Amount::units(PLENTY),
            gpus: Amount::units(PLENTY),
            memory_bytes: u64::MAX,
            custom: self.spec.provides.iter().map(|name| (name.clone(), Amount(u64::MAX))).collect(),
        };
        let overrides = &self.spec.overrides;
        let budget = Budget {
            end_ms: Some(later(now_ms, lifetime.saturating_sub(self.learned.startup.unwrap_or_default()))),
            reserve: Budget::reserve_for(lifetime),
            cpu_left: overrides.stated.cpu_limit,
            power: overrides.stated.power.or(self.learned.power),
            margin: overrides.margin,
        };
        Node::empty(self.learned.capacity.clone().unwrap_or_else(plenty), budget)
    }

    /// Those whose workers have yet to join.
    fn nodes_to_come(&self, allocation: &Allocation, now_ms: u64) -> Vec<Node> {
        let count = if allocation.awaits_workers(&self.spec, now_ms) {
            allocation.nodes - allocation.workers
        } else {
            0
        };
        vec![self.new_node(allocation.lifetime, now_ms); count as usize]
    }

    /// The nodes of a new allocation in which such a task could run.
    fn nodes_for(&self, need: &Need, lifetime: Duration, now_ms: u64) -> Result<u32, Misfit> {
        let node = self.new_node(lifetime, now_ms);
        let verdicts = need.requests.iter().map(|request| {
            let each = request
                .resolve(&node.capacity)
                .map_err(|short| Misfit::TooLarge(short.wanted(), short.offered()))?;
            let room = u32::try_from(node.capacity.times(&each)).unwrap_or(u32::MAX);
            let nodes = need.shape.map_or(Some(1), |shape| shape.nodes_needed(room)).ok_or_else(|| {
                let most = need.shape.and_then(|shape| shape.fixed_split()?.first().copied()).unwrap_or(1);
                Misfit::TooLarge(format!("{most} ranks on a node"), format!("room for {room}"))
            })?;
            match node.admit_first(need, need.cores_at_work(&each), now_ms) {
                Err(Short::Wall(time))
                    if need.has_outrun_its_request()
                        && time <= need.at_least + Budget::reserve_for(lifetime) =>
                {
                    Err(Misfit::CutOff(need.at_least))
                }
                Err(Short::Wall(time)) => Err(Misfit::TooLong(time, false)),
                Err(Short::Cpu(time)) => Err(Misfit::TooLong(time, true)),
                Ok(()) if nodes > self.spec.max_nodes => Err(Misfit::TooWide(nodes)),
                Ok(()) => Ok(nodes.max(self.spec.nodes_per_alloc)),
            }
        });
        let none = || Err(Misfit::TooLarge("nothing".into(), "nothing".into()));
        verdicts
            .reduce(|first, other| if first.is_err() && other.is_ok() { other } else { first })
            .unwrap_or_else(none)
    }

    /// The longest allocation of so many nodes that the budget allows. It is cut short only when
    /// no open allocation can still give back a part of what is reserved for it.
    fn affordable(&self, nodes: u32) -> Option<Duration> {
        let each = self.budget_left().map_or(Duration::MAX, |left| left / nodes);
        if each >= self.spec.lifetime {
            return Some(self.spec.lifetime);
        }
        let unit_s = Spec::LIFETIME_UNIT.as_secs();
        Some(Duration::from_secs(each.as_secs() / unit_s * unit_s))
            .filter(|lifetime| !lifetime.is_zero() && self.open().next().is_none())
    }

    /// What it does about one task, which may not fit although others do.
    pub fn activity_for(&self, need: &Need, now_ms: u64) -> Activity {
        match (self.nodes_for(need, self.spec.lifetime, now_ms), &self.activity) {
            (Err(misfit), _) => Activity::NothingFits(misfit),
            // The task has come since the last look at the demand.
            (Ok(_), Activity::NoWork | Activity::NothingFits(_)) => Activity::Asking,
            (Ok(_), activity) => activity.clone(),
        }
    }

    fn next(&self, forecast: &Forecast, demand: &Demand, now_ms: u64) -> Result<Wish, Activity> {
        let size = |need| self.nodes_for(need, self.spec.lifetime, now_ms);
        let mut fitting = forecast.unmet().filter_map(|need| Some((need, size(need).ok()?))).peekable();
        if fitting.peek().is_none() {
            return Err(match demand.needs.iter().map(size).reduce(|first, other| other.or(first)) {
                None => Activity::NoWork,
                Some(Ok(_)) => Activity::Covered,
                Some(Err(misfit)) => Activity::NothingFits(misfit),
            });
        }
        // The first in rank decides the size, so narrow tasks do not keep a wide one from its nodes.
        let affordable = |(need, nodes)| {
            let lifetime = self.affordable(nodes)?;
            self.nodes_for(need, lifetime, now_ms).ok().map(|nodes| Wish { nodes, lifetime, after: None })
        };
        let wish = fitting.find_map(affordable).ok_or(Activity::Budget)?;

        let open = self.open().map(|(_, allocation)| allocation);
        if self.failure.as_ref().is_some_and(|failure| now_ms < failure.retry_ms) {
            Err(Activity::BackingOff)
        } else if self.status_error.is_some() {
            Err(Activity::NoStatus)
        } else if self.failure.is_some() && open.clone().any(|allocation| !allocation.ran_tasks) {
            Err(Activity::OnTrial)
        } else if self.learned.capacity.is_none() && open.clone().next().is_some() {
            Err(Activity::Probing)
        } else {
            let is_full = self.nodes_claimed() + wish.nodes > self.spec.max_nodes;
            let after = is_full
                .then(|| self.predecessor(wish.nodes, now_ms).ok_or(Activity::MaxNodes))
                .transpose()?;
            let pending = open.filter(|allocation| allocation.is_pending()).count();
            if pending < self.spec.backlog as usize {
                Ok(Wish { after, ..wish })
            } else {
                Err(Activity::Backlog)
            }
        }
    }

    /// An allocation that is about to end, and whose nodes nothing has been promised.
    fn predecessor(&self, nodes: u32, now_ms: u64) -> Option<u64> {
        let is_due = |one: &Allocation| {
            one.is_running() && one.cancel.is_none() && one.held(now_ms) + self.lead() >= one.lifetime
        };
        let has_successor = |number| self.open().any(|(_, other)| other.after == Some(number));
        let mut due = self.open().filter(|(_, one)| one.nodes >= nodes && is_due(one));
        due.find(|(id, _)| !has_successor(id.number)).map(|(id, _)| id.number)
    }
}

impl Allocation {
    /// Whether some of its workers have not joined, and still may.
    pub(super) fn awaits_workers(&self, spec: &Spec, now_ms: u64) -> bool {
        self.workers < self.nodes && between(self.started_ms.unwrap_or(now_ms), now_ms) < spec.start_timeout
    }
}
