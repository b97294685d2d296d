//! A worker as the server knows it, and the sums by which it judges the worker's room.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Session;
use super::classes::{ClassId, Classes};
use super::records::{GangId, LoanRecord, Marks, Running, WorkerRecord};
use crate::protocol::{Profile, Throttle, Window};
use crate::time::Guess;
use crate::{LoanId, StepId, Tries};

/// Added to a lease and its grace before the worker's tasks go elsewhere: time for killed
/// processes to die, and for two clocks to run at slightly different speeds.
const LEASE_MARGIN: Duration = Duration::from_secs(2);

pub(super) struct Peer {
    pub record: WorkerRecord,
    pub marks: Marks,
    pub session: Option<Session>,
    /// The highest [`crate::protocol::Hello::connection`] seen.
    pub connection: u64,
    pub last_heard: Instant,
    pub loans: BTreeMap<LoanId, HeldLoan>,
    pub holdings: BTreeMap<ClassId, Holding>,
    pub seats: BTreeMap<LoanId, HeldSeat>,
    /// When it last started a task, and that task's priority.
    pub last_start: Option<(Instant, i32)>,
    /// When a task of which it has ranks last started.
    pub last_gang_ms: Option<u64>,
    /// Until then it gets only tasks that start at once, lest those taken from it come back.
    pub barred_until: Option<Instant>,
    /// Set while it waits for its turn to send reports again, which were dropped for lack of room.
    pub dropped_bytes: Option<usize>,
    /// How many events it has reported since its last acknowledgement. None if it may be waiting for the next.
    pub unacknowledged: Option<usize>,
    pub has_finished_any: bool,
    pub first_start: Option<Instant>,
    /// Tasks for which it has said that it lacks the time: with a guess of this length, or with 0 whatever the guess.
    pub declined: BTreeMap<(StepId, Tries), Duration>,
    /// The last that it was told, unless a task has started since.
    pub window: Option<Window>,
    /// The class whose tasks go first here.
    pub dedicated_to: Option<ClassId>,
    /// As seen at ticks, and only if it has a deadline.
    pub most_busy_cores: f64,
    /// Since when it has been idle only for lack of time.
    pub exhausted_since: Option<Instant>,
}

pub(super) struct HeldLoan {
    pub record: LoanRecord,
    /// By index.
    pub running: BTreeMap<u64, Running>,
    pub class: ClassId,
    /// When tasks were recalled, and from which index on.
    pub recall: Option<(Instant, u64)>,
    /// The last that the worker was told.
    pub guess: Option<Guess>,
    /// See [`crate::protocol::Loan::predicted`].
    pub predicted: Option<Duration>,
    /// The tasks that it has been told to cut off.
    pub cut: Vec<u64>,
    /// That of its job when it was lent, as far as we know.
    pub revision: u32,
}

/// A worker's part in a gang.
pub(super) struct HeldSeat {
    pub gang: GangId,
    /// Among the members.
    pub position: usize,
    pub step: StepId,
    /// Of all its ranks here.
    pub need: Resources,
    /// Set while the room is only reserved.
    pub backfill_until_ms: Option<u64>,
    /// Set once the gang has gone.
    pub started_ms: Option<u64>,
}

/// A worker's tasks of one class.
pub(super) struct Holding {
    pub unstarted: u64,
    /// Those that still wait for another, and are in no other sum.
    pub ahead: u64,
    /// By the request that they got.
    pub running: Vec<u64>,
    /// When a task last started, or the first was lent.
    pub moved: Instant,
}

impl Holding {
    pub fn waiting_like(&mut self, loan: &LoanRecord) -> &mut u64 {
        if loan.is_ahead { &mut self.ahead } else { &mut self.unstarted }
    }

    pub fn running_count(&self) -> u64 {
        self.running.iter().sum()
    }

    pub fn count(&self) -> u64 {
        self.unstarted + self.running_count()
    }
}

impl Peer {
    pub fn seat_mut(&mut self, loan: LoanId) -> &mut HeldSeat {
        self.seats.get_mut(&loan).expect("a gang and its members agree on their seats")
    }

    pub fn new(record: WorkerRecord, marks: Marks, now: Instant) -> Self {
        Self {
            record,
            marks,
            session: None,
            connection: 0,
            last_heard: now,
            loans: BTreeMap::new(),
            holdings: BTreeMap::new(),
            seats: BTreeMap::new(),
            last_start: None,
            last_gang_ms: None,
            barred_until: None,
            dropped_bytes: None,
            unacknowledged: None,
            has_finished_any: false,
            first_start: None,
            declined: BTreeMap::new(),
            window: None,
            dedicated_to: None,
            most_busy_cores: 0.0,
            exhausted_since: None,
        }
    }

    pub fn capacity(&self) -> &Resources {
        &self.record.profile.capacity
    }

    /// Whether the tasks that it starts now are its first, as far as we know.
    pub fn is_fresh(&self, now: Instant) -> bool {
        !self.has_finished_any && self.first_start.is_none_or(|first| now < first + crate::time::FIRST_WAVE)
    }

    pub fn decline(&mut self, step: StepId, tries: Tries, guess: Duration) {
        self.declined.entry((step, tries)).and_modify(|least| *least = guess.min(*least)).or_insert(guess);
    }

    pub fn takes_work(&self) -> bool {
        self.session.is_some() && self.record.leaving.is_none() && self.record.sickness.is_none()
    }

    /// When it is sure to have stopped its tasks, if it stays silent.
    pub fn presumed_dead(&self) -> Option<Instant> {
        self.record.profile.lease.map(|lease| self.last_heard + lease + Profile::LEASE_GRACE + LEASE_MARGIN)
    }

    pub fn held(&self, class: ClassId) -> u64 {
        self.holdings.get(&class).map_or(0, Holding::count)
    }

    pub fn unstarted(&self, class: ClassId) -> u64 {
        self.holdings.get(&class).map_or(0, |holding| holding.unstarted)
    }

    pub fn held_under(&self, throttle: Throttle, classes: &Classes) -> u64 {
        let applies =
            |class: ClassId| classes[class].key.throttle.is_some_and(|(other, _)| other == throttle);
        self.holdings.iter().filter(|(class, _)| applies(**class)).map(|(_, holding)| holding.count()).sum()
    }

    /// What tasks that have ranks hold or have reserved here, with when they started.
    pub fn seated_for(&self) -> impl Iterator<Item = (StepId, &Resources, Option<u64>)> {
        self.seats.values().map(|seat| (seat.step, &seat.need, seat.started_ms))
    }

    /// Until when tasks may use the room that is reserved here.
    pub fn backfill_until_ms(&self) -> Option<u64> {
        let waiting = self.seats.values().filter(|seat| seat.started_ms.is_none());
        waiting.map(|seat| seat.backfill_until_ms).min().flatten()
    }

    /// What its running tasks and its seats leave.
    pub fn free(&self, classes: &Classes) -> Resources {
        self.free_but_for(classes, |_| true)
    }

    /// What its running tasks and some of its seats leave.
    pub fn free_but_for(&self, classes: &Classes, counts: impl Fn(&HeldSeat) -> bool) -> Resources {
        let mut free = self.capacity().clone();
        self.seats.values().filter(|seat| counts(seat)).for_each(|seat| free.subtract(&seat.need, 1));
        for (class, holding) in &self.holdings {
            for (request, count) in classes[*class].key.requests.iter().zip(&holding.running) {
                request.resolve(self.capacity()).iter().for_each(|need| free.subtract(need, *count));
            }
        }
        free
    }
}
