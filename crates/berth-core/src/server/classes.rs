//! Steps that ask the same form one class. Scheduling looks at classes, never at waiting tasks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut};
use std::time::Instant;

use berth_topo::{Request, Resources, Shape, Want};

use crate::job::{Limits, Plan};
use crate::protocol::Throttle;
use crate::time::{StepRank, Timing};
use crate::{StepId, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClassId(u64);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClassKey {
    pub priority: i32,
    pub requests: Vec<Request>,
    pub shape: Option<Shape>,
    pub timing: Timing,
    /// With its limit.
    pub throttle: Option<(Throttle, u64)>,
    /// Whether its tasks have leaders. They go first, so that each pipeline is seen through before the next is begun.
    pub follows: bool,
}

impl ClassKey {
    /// `limits` are those of the job.
    pub fn of(plan: &Plan, id: StepId, limits: Limits) -> Self {
        let step = Some(plan.head.unwrap_or(id.position));
        let own = plan.limits.max_running.map(|limit| (Throttle { job: id.job, step }, limit));
        let throttle = own.or(limits.max_running.map(|limit| (Throttle { job: id.job, step: None }, limit)));
        let (requests, follows) = (plan.requests.clone(), !plan.follows.is_empty());
        Self { priority: plan.priority, requests, shape: plan.shape, timing: plan.timing, throttle, follows }
    }
}

/// Of how long tasks take. It follows the last few.
#[derive(Clone, Copy, Default)]
pub(super) struct RunningMean(pub Option<u64>);

impl RunningMean {
    pub fn observe(&mut self, wall_us: u64) {
        self.0 = Some(self.0.map_or(wall_us, |mean| mean - mean / 8 + wall_us / 8));
    }
}

pub(super) struct Class {
    pub key: ClassKey,
    /// Steps that have tasks to lend, oldest first.
    pub ready: BTreeSet<StepId>,
    pub ready_tasks: u64,
    /// How many of its tasks are on loan, by step.
    pub lent: BTreeMap<StepId, u64>,
    /// How many of those run, if they have no ranks.
    pub running: u64,
    /// Workers on which its tasks go first.
    pub dedicated: BTreeSet<WorkerId>,
    /// Workers that hold unstarted tasks of it.
    pub holders: BTreeSet<WorkerId>,
    /// Workers from which tasks of it may be on their way back.
    pub victims: BTreeSet<WorkerId>,
    /// The next search among its holders goes on after this one, so that all are looked at in time.
    pub last_examined: WorkerId,
    pub wall_us: RunningMean,
    /// Whether it has been moved to the front for lack of anything in flight.
    pub had_turn: bool,
    /// How often its tasks were fetched from a stuck queue since one last started.
    pub moves: u32,
    /// When a gang of it was last formed.
    pub last_gang: Option<Instant>,
    steps: u64,
    rank: Option<Rank>,
}

/// Highest priority first, then followers, then by [`Timing::rank`].
pub(super) type Rank = (Reverse<(i32, bool)>, StepRank, ClassId);

impl Class {
    /// What a task would take of a worker, for each request that the worker can ever meet. Tasks
    /// that have ranks are never lent to one worker, so for them there is nothing.
    pub fn needs(&self, capacity: &Resources) -> Vec<Resources> {
        if self.key.shape.is_some() { Vec::new() } else { self.rank_needs(capacity) }
    }

    /// The same for one rank, which a task without ranks counts as.
    pub fn rank_needs(&self, capacity: &Resources) -> Vec<Resources> {
        self.key.requests.iter().filter_map(|request| request.resolve(capacity).ok()).collect()
    }

    /// A quick look, so that a round passes over thousands of classes that cannot fit.
    pub fn may_fit(&self, room: &Resources) -> bool {
        fn within<T: Ord>(want: Want<T>, room: T) -> bool {
            !matches!(want, Want::Exactly(amount) if amount > room)
        }
        let fits = |request: &Request| {
            within(request.cores, room.cores)
                && within(request.gpus, room.gpus)
                && within(request.memory_bytes, room.memory_bytes)
        };
        self.key.shape.is_none() && self.key.requests.iter().any(fits)
    }

    /// What so many ranks take of a worker under one of the requests.
    pub fn need_of(&self, request: u8, ranks: u32, capacity: &Resources) -> Resources {
        let need =
            self.key.requests.get(usize::from(request)).and_then(|request| request.resolve(capacity).ok());
        need.unwrap_or_default().scaled(ranks)
    }

    pub fn rank(&self) -> Option<Rank> {
        self.rank
    }

    pub fn ranks(&self) -> u32 {
        self.key.shape.map_or(1, |shape| shape.ranks)
    }
}

#[derive(Default)]
pub(super) struct Classes {
    by_id: BTreeMap<ClassId, Class>,
    by_key: BTreeMap<ClassKey, ClassId>,
    /// Of those with tasks ready or on loan. Sorting thousands anew would be most of a round.
    ranks: BTreeSet<Rank>,
    /// How many are of MPI tasks.
    shaped: usize,
    made: u64,
}

impl Classes {
    /// Each call is matched by one to [`Self::leave`].
    pub fn join(&mut self, key: ClassKey) -> ClassId {
        let id = *self.by_key.entry(key).or_insert_with_key(|key| {
            self.made += 1;
            self.shaped += usize::from(key.shape.is_some());
            let class = Class {
                key: key.clone(),
                ready: BTreeSet::new(),
                ready_tasks: 0,
                lent: BTreeMap::new(),
                running: 0,
                dedicated: BTreeSet::new(),
                holders: BTreeSet::new(),
                victims: BTreeSet::new(),
                last_examined: WorkerId(0),
                wall_us: RunningMean::default(),
                had_turn: false,
                moves: 0,
                last_gang: None,
                steps: 0,
                rank: None,
            };
            self.by_id.insert(ClassId(self.made), class);
            ClassId(self.made)
        });
        self[id].steps += 1;
        id
    }

    pub fn leave(&mut self, id: ClassId) {
        self[id].steps -= 1;
        if self[id].steps == 0
            && let Some(class) = self.by_id.remove(&id)
        {
            self.by_key.remove(&class.key);
            self.shaped -= usize::from(class.key.shape.is_some());
            class.rank.iter().for_each(|rank| _ = self.ranks.remove(rank));
        }
    }

    pub fn get(&self, id: ClassId) -> Option<&Class> {
        self.by_id.get(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    pub fn has_ready(&self) -> bool {
        self.ranks.iter().any(|(.., id)| !self[*id].ready.is_empty())
    }

    pub fn any_has_shape(&self) -> bool {
        self.shaped > 0
    }

    /// The one way to change which of a class's steps are ready or on loan.
    pub fn change<T>(&mut self, id: ClassId, change: impl FnOnce(&mut Class) -> T) -> T {
        let class = &mut self[id];
        let outcome = change(class);
        let oldest = class.ready.first().into_iter().chain(class.lent.keys().next()).min();
        let rank = oldest.map(|oldest| {
            (Reverse((class.key.priority, class.key.follows)), class.key.timing.rank(*oldest), id)
        });
        let before = std::mem::replace(&mut class.rank, rank);
        if before != rank {
            before.iter().for_each(|before| _ = self.ranks.remove(before));
            self.ranks.extend(rank);
        }
        outcome
    }

    /// The classes with tasks ready or on loan, in the order of their [`Rank`].
    pub fn ranked(&self) -> Vec<ClassId> {
        self.ranks.iter().map(|(.., id)| *id).collect()
    }
}

impl Index<ClassId> for Classes {
    type Output = Class;

    fn index(&self, id: ClassId) -> &Class {
        &self.by_id[&id]
    }
}

impl IndexMut<ClassId> for Classes {
    fn index_mut(&mut self, id: ClassId) -> &mut Class {
        self.by_id.get_mut(&id).expect("a class lives as long as its steps")
    }
}
