//! The life of an allocation, as the batch system and its workers tell it.

use std::time::Duration;

use super::records::later;
use super::{Activity, Cancel, End, Ending, Failure, Mode, Queue, Sighting, Stage};
use crate::WorkerId;
use crate::server::demand::Supply;
use crate::time::between;

/// A submission without a clear answer may still arrive: `sbatch` tries a busy controller for two
/// minutes, and outlives a server that crashes.
const DOUBT: Duration = Duration::from_secs(180);
/// The delay after a failure doubles up to this many polls: an hour, as a rule.
const LONGEST_BACKOFF_POLLS: u32 = 120;
/// How many ended allocations a queue keeps, with their logs: a screenful.
const ENDED_KEPT: usize = 20;
/// What seems unneeded is kept for this many polls, since demand comes and goes with a workflow's
/// stages and a place in line is hard to get back.
const GRACE_POLLS: u32 = 2;

/// What is known of an open allocation, and not worth keeping across a restart.
#[derive(Default)]
pub(super) struct Watch {
    /// Whether this server knew it before it started, and so can tell how long its workers took.
    pub was_pending: bool,
    pub members: Vec<WorkerId>,
    /// When to tell the batch system again to cancel it.
    pub cancel_due_ms: u64,
    joined_ms: Option<u64>,
    idle_since_ms: Option<u64>,
    deserted_since_ms: Option<u64>,
    unneeded_since_ms: Option<u64>,
}

/// For how long a condition has held without a break.
fn lasted(since_ms: &mut Option<u64>, holds: bool, now_ms: u64) -> Option<Duration> {
    *since_ms = holds.then(|| since_ms.unwrap_or(now_ms));
    since_ms.map(|since_ms| between(since_ms, now_ms))
}

impl Queue {
    /// Making it active also ends its back-off. A removed one stays so.
    pub fn set_mode(&mut self, mode: Mode) {
        match mode {
            _ if self.mode == Mode::Removed => {}
            Mode::Active => (self.mode, self.failure) = (mode, None),
            Mode::Paused | Mode::Removed => (self.mode, self.activity) = (mode, Activity::Stopped),
        }
    }

    /// Learns from an allocation's workers, and tells if they should go.
    pub(super) fn observe(
        &mut self,
        number: u64,
        members: &[&Supply],
        watch: &mut Watch,
        now_ms: u64,
    ) -> bool {
        if !members.is_empty() {
            self.note_start(number, now_ms);
        }
        let Some(allocation) = self.allocations.get_mut(&number) else { return false };
        if let Some(first) = members.first() {
            if allocation.workers == 0 {
                self.learned.capacity = Some(first.capacity.clone());
            }
            self.learned.power = self.learned.power.or(members.iter().find_map(|worker| worker.budget.power));
            let joined_ms = *watch.joined_ms.get_or_insert(now_ms);
            if let Some(end_ms) = first.budget.end_ms.filter(|_| std::mem::take(&mut watch.was_pending)) {
                let startup = allocation.lifetime.saturating_sub(between(joined_ms, end_ms));
                self.learned.startup = Some(self.learned.startup.unwrap_or(startup).min(startup));
            }
        }
        allocation.workers = allocation.workers.max(members.len() as u32);
        watch.members = members.iter().map(|worker| worker.worker).collect();
        let is_busy = members.iter().any(|worker| !worker.loads.is_empty());
        if !allocation.ran_tasks && (is_busy || members.iter().any(|worker| worker.has_finished_any)) {
            (allocation.ran_tasks, self.failure) = (true, None);
        }

        let deserted =
            lasted(&mut watch.deserted_since_ms, allocation.is_running() && members.is_empty(), now_ms);
        if deserted >= Some(self.spec.start_timeout) {
            allocation.cancel.get_or_insert(Cancel::NoWorker);
        }
        // Tasks may be too brief ever to be seen running.
        let last_start_ms = members.iter().map(|worker| worker.last_start_ms).max().flatten();
        let is_idle = !members.is_empty() && !is_busy && !allocation.awaits_workers(&self.spec, now_ms);
        let idle = lasted(&mut watch.idle_since_ms, is_idle, now_ms)
            .map(|idle| idle.min(between(last_start_ms.unwrap_or(0), now_ms)));
        let is_in_the_way = self.activity == Activity::MaxNodes && idle >= Some(self.spec.poll * GRACE_POLLS);
        self.mode == Mode::Removed || is_in_the_way || idle >= Some(self.spec.idle_timeout)
    }

    /// Cancels an allocation that has no worker yet once it is clear that none is wanted.
    pub(super) fn review(
        &mut self,
        number: u64,
        is_unneeded: bool,
        is_stopped: bool,
        watch: &mut Watch,
        now_ms: u64,
    ) {
        let Some(allocation) = self.allocations.get_mut(&number).filter(|one| one.workers == 0) else {
            return;
        };
        let unneeded = lasted(&mut watch.unneeded_since_ms, is_unneeded, now_ms);
        if is_stopped || unneeded >= Some(self.spec.poll * GRACE_POLLS) {
            allocation.cancel.get_or_insert(Cancel::Unneeded);
        }
    }

    fn note_start(&mut self, number: u64, started_ms: u64) {
        if let Some(allocation) = self.allocations.get_mut(&number).filter(|one| one.started_ms.is_none()) {
            allocation.started_ms = Some(started_ms.max(allocation.submitted_ms));
            if allocation.after.is_none() {
                self.learned.wait = between(allocation.submitted_ms, started_ms);
            }
        }
    }

    /// Takes in what the batch system, asked at `asked_ms`, says of an allocation. Gives its end if it
    /// has ended.
    pub(super) fn hear(
        &mut self,
        number: u64,
        sighting: Option<Sighting>,
        watch: &mut Watch,
        asked_ms: u64,
        now_ms: u64,
    ) -> Option<Ending> {
        let allocation = self.allocations.get_mut(&number)?;
        let (how, held) = match sighting {
            None if allocation.job.is_some() => (Ending::Vanished, None),
            None if allocation.was_refused => (Ending::NotSubmitted, Some(Duration::ZERO)),
            None if between(allocation.submitted_ms, asked_ms) >= DOUBT => (Ending::NotSubmitted, None),
            None => return None,
            Some(Sighting { job, stage, held, note, .. }) => {
                allocation.note = note;
                allocation.job.get_or_insert(job);
                match stage {
                    Stage::Pending
                        if allocation.started_ms.is_some_and(|started_ms| started_ms < asked_ms) =>
                    {
                        allocation.cancel = Some(Cancel::Requeued);
                        return None;
                    }
                    Stage::Pending => {
                        (allocation.not_before_ms, watch.was_pending) = (asked_ms, true);
                        return None;
                    }
                    Stage::Running => {
                        let held_ms = held.unwrap_or_default().as_millis() as u64;
                        self.note_start(number, now_ms.saturating_sub(held_ms));
                        return None;
                    }
                    // The batch system's count begins anew with a requeue.
                    Stage::Ended(how) => (how, held.filter(|_| allocation.cancel != Some(Cancel::Requeued))),
                }
            }
        };
        let held = held.unwrap_or(between(allocation.not_before_ms, now_ms).min(allocation.lifetime));
        self.conclude(number, End { at_ms: now_ms, how, held });
        Some(how)
    }

    fn conclude(&mut self, number: u64, end: End) {
        let Some(allocation) = self.allocations.get_mut(&number) else { return };
        allocation.end = Some(end);
        if end.how == Ending::Vanished {
            allocation.note.clear();
        }
        self.spent = self.spent.saturating_add(end.held.saturating_mul(allocation.nodes));
        // Sites limit how many jobs a user may have, so a submission that was refused may pass now.
        if let Some(failure) = self.failure.as_mut().filter(|_| allocation.ran_tasks) {
            failure.retry_ms = failure.retry_ms.min(end.at_ms);
        }
        let is_excused = allocation.ran_tasks
            || matches!(end.how, Ending::Preempted | Ending::NotSubmitted)
            || allocation.cancel == Some(Cancel::Unneeded);
        // If the tasks that it came for still wait, the next allocation may well fare the same.
        let is_still_wanted = !matches!(
            self.activity,
            Activity::NoWork | Activity::Covered | Activity::NothingFits(_) | Activity::Stopped
        );
        let failure = match (allocation.workers, allocation.cancel) {
            _ if is_excused => None,
            (0, Some(Cancel::NoWorker)) => Some("had no worker within --start-timeout"),
            (0, None) if end.how == Ending::Cancelled => Some("was cancelled before it had a worker"),
            (0, _) => Some("ended before it had a worker"),
            _ => (is_still_wanted && !allocation.is_probe).then_some("ran none of the tasks that wait"),
        };
        failure.into_iter().for_each(|what| self.fail(number, what.into(), end.at_ms));

        let ended = self.allocations.iter().filter_map(|(number, one)| Some((one.end?.at_ms, *number)));
        let mut ended: Vec<_> = ended.collect();
        ended.sort_unstable();
        ended.iter().rev().skip(ENDED_KEPT).for_each(|(_, number)| _ = self.allocations.remove(number));
    }

    pub(super) fn fail(&mut self, number: u64, what: String, now_ms: u64) {
        let before = self.failure.as_ref().map_or(0, |failure| failure.in_a_row);
        let delay = self.spec.poll * 2u32.saturating_pow(before).min(LONGEST_BACKOFF_POLLS);
        let (in_a_row, retry_ms) = (before.saturating_add(1), later(now_ms, delay));
        self.failure = Some(Failure { in_a_row, retry_ms, number, what });
    }
}
