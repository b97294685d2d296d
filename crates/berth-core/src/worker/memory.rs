//! What running tasks really use of the worker's memory, and what follows from it under `--mem auto`.
//!
//! The driver asks [`Worker::memory_to_read`] whom to look at, and answers with [`Worker::handle_memory`].
//! Only readings and the ends of tasks open the way for more tasks, so nothing here needs a timer.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::{Backlog, Batch, Running, Worker};
use crate::protocol::Ticket;
use crate::{Outcome, StepId, Usage};

/// So many unsized tasks start on no evidence at all.
const FIRST_WINDOW: usize = 2;
/// A reading at this age makes an unsized task evidence, and lets one more start beside it.
const TELLING_AGE: Duration = Duration::from_millis(200);
/// Unsized tasks that have ended stay evidence this long, by when the server has sized the others.
const REMEMBERED: Duration = Duration::from_secs(2);
/// Enough for short tasks to fill a large node.
const MOST_REMEMBERED: usize = 256;
/// An unsized task that grows is expected to go on so for this long.
const FORESIGHT: Duration = Duration::from_secs(2);
/// What an unsized task is expected to need at least: a script and a few small programs.
const LEAST_BYTES: u64 = 8 << 20;

/// A task is read again when its age has doubled, within these bounds.
const READING_GAP: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(200)];
/// Without `--mem auto`, a task has extra readings at these ages only. After that, samples come often
/// enough for its length.
const YOUTH: std::ops::Range<Duration> = Duration::from_millis(100)..Duration::from_secs(2);

/// What a task's processes on this node use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MemoryReading {
    pub used_bytes: u64,
    /// The most that it is known to have used. With ranks, this is of the largest of them.
    pub peak_bytes: u64,
}

/// Of one running task.
pub(super) struct Use {
    started: Instant,
    read_at: Instant,
    last: MemoryReading,
    /// What it will have added within [`FORESIGHT`], at the pace of its last two readings.
    growth_bytes: u64,
    /// It has been told to end for its memory, which will thus be free.
    is_doomed: bool,
}

impl Use {
    pub fn new(now: Instant) -> Self {
        Self { started: now, read_at: now, last: MemoryReading::default(), growth_bytes: 0, is_doomed: false }
    }

    fn note(&mut self, MemoryReading { used_bytes, peak_bytes }: MemoryReading, now: Instant) {
        let span = now.saturating_duration_since(self.read_at).max(READING_GAP[0]);
        let added_bytes = peak_bytes.saturating_sub(self.last.peak_bytes);
        self.growth_bytes = (added_bytes as f64 * FORESIGHT.div_duration_f64(span)) as u64;
        self.last = MemoryReading { used_bytes, peak_bytes: peak_bytes.max(self.last.peak_bytes) };
        self.read_at = now;
    }

    fn is_telling(&self) -> bool {
        self.read_at >= self.started + TELLING_AGE
    }
}

impl Running {
    fn excess_bytes(&self) -> u64 {
        self.memory.last.used_bytes.saturating_sub(self.grant.need.memory_bytes)
    }
}

/// An unsized task that is over.
struct Ended {
    step: StepId,
    peak_bytes: u64,
    has_succeeded: bool,
    at: Instant,
}

/// What follows from all tasks' use. It stays at its default where no task has `--mem auto`.
#[derive(Default)]
pub(super) struct Memory {
    /// Whether tasks with `--mem auto` run here, or may be waiting to.
    is_active: bool,
    /// How many running tasks have `--mem auto`.
    learners: usize,
    ended: VecDeque<Ended>,
    /// Of the unsized task that started last. The next one is most likely of the same.
    last_step: Option<StepId>,
    /// Whether as many unsized tasks are on trial as the evidence allows.
    is_window_full: bool,
    /// What tasks use, or will soon, beyond their reservations. No task is packed into it.
    withheld_bytes: u64,
    /// What one more unsized task needs of the rest, for itself and for the others to grow into.
    wanted_bytes: u64,
}

/// How many unsized tasks are on trial, and how many have shown what they need.
#[derive(Default)]
struct Window {
    on_trial: usize,
    proven: usize,
}

impl Window {
    fn count(&mut self, is_proven: bool) {
        *(if is_proven { &mut self.proven } else { &mut self.on_trial }) += 1;
    }

    fn is_full(&self) -> bool {
        self.on_trial >= self.proven.max(FIRST_WINDOW)
    }
}

impl<B: Backlog> Worker<B> {
    /// Whether a running task has `--mem auto`, and so is to be read often.
    pub fn learns_memory(&self) -> bool {
        self.memory.learners > 0
    }

    /// The tasks whose memory is worth a reading now, between two samples.
    pub fn memory_to_read(&self, now: Instant) -> Vec<Ticket> {
        let is_due = |Running { batch, memory, .. }: &Running| {
            let gap = (memory.read_at - memory.started).clamp(READING_GAP[0], READING_GAP[1]);
            now >= memory.read_at + gap
                && (batch.step.plan.learns_memory() || YOUTH.contains(&(now - memory.started)))
        };
        self.running.iter().filter(|(_, task)| is_due(task)).map(|(ticket, _)| *ticket).collect()
    }

    pub fn handle_memory(
        &mut self,
        readings: impl IntoIterator<Item = (Ticket, MemoryReading)>,
        now: Instant,
    ) {
        for (ticket, reading) in readings {
            self.running.get_mut(&ticket).into_iter().for_each(|task| task.memory.note(reading, now));
        }
        if self.memory.is_active {
            self.memory.is_active = self.learns_memory() || self.queue.has_unstarted();
            self.end_overgrown(now);
            self.review_memory(now);
        }
    }

    /// What running tasks have neither reserved nor taken.
    pub fn unused_memory_bytes(&self) -> u64 {
        let needs =
            self.running.values().map(|task| task.memory.last.used_bytes.max(task.grant.need.memory_bytes));
        self.where_memory_is_known(needs.fold(self.queue.pool.capacity().memory_bytes, u64::saturating_sub))
    }

    /// A machine whose description names no memory has enough.
    pub(super) fn where_memory_is_known(&self, bytes: u64) -> u64 {
        if self.queue.pool.capacity().memory_bytes == 0 { u64::MAX } else { bytes }
    }

    /// While the tasks need more than there is, ends the one that has most outgrown a guess.
    fn end_overgrown(&mut self, now: Instant) {
        // A machine whose description names no memory.
        let capacity_bytes @ 1.. = self.queue.pool.capacity().memory_bytes else { return };
        loop {
            let staying = || self.running.iter().filter(|(_, task)| !task.memory.is_doomed);
            let needs =
                staying().map(|(_, task)| task.memory.last.used_bytes.max(task.grant.need.memory_bytes));
            if needs.fold(0, u64::saturating_add) <= capacity_bytes {
                return;
            }
            let overgrown =
                staying().filter(|(_, task)| task.batch.step.plan.learns_memory() && task.excess_bytes() > 0);
            let Some((&worst, _)) = overgrown.max_by_key(|(_, task)| task.excess_bytes()) else { return };
            self.running.get_mut(&worst).into_iter().for_each(|task| task.memory.is_doomed = true);
            self.end_running(|ticket| ticket == worst, &Outcome::OutOfMemory, Duration::ZERO, now);
        }
    }

    pub(super) fn note_memory_borrowed(&mut self, batch: &Batch, now: Instant) {
        if batch.step.plan.learns_memory() && !std::mem::replace(&mut self.memory.is_active, true) {
            self.review_memory(now);
        }
    }

    /// For a task that has been entered as running.
    pub(super) fn note_memory_begun(&mut self, batch: &Batch, now: Instant) {
        self.memory.learners += usize::from(batch.step.plan.learns_memory());
        if batch.is_unsized() {
            self.memory.last_step = Some(batch.loan.step);
            self.review_memory(now);
        }
    }

    /// For a task that is no longer entered as running. Gives its usage, with the peak that was seen.
    pub(super) fn note_memory_ended(
        &mut self,
        running @ Running { batch, memory, .. }: &Running,
        outcome: &Outcome,
        usage: Usage,
        now: Instant,
    ) -> Usage {
        let peak_bytes = usage.max_rss_bytes.max(memory.last.peak_bytes);
        self.memory.learners -= usize::from(batch.step.plan.learns_memory());
        if batch.is_unsized() {
            let (ended, has_succeeded) = (&mut self.memory.ended, *outcome == Outcome::Exited(0));
            ended.truncate(MOST_REMEMBERED - 1);
            ended.push_front(Ended { step: batch.loan.step, peak_bytes, has_succeeded, at: now });
        }
        if batch.is_unsized() || (self.memory.is_active && running.excess_bytes() > 0) {
            self.review_memory(now);
        }
        Usage { max_rss_bytes: peak_bytes, ..usage }
    }

    fn review_memory(&mut self, now: Instant) {
        let (memory, running) = (&mut self.memory, &self.running);
        memory.ended.retain(|ended| now < ended.at + REMEMBERED);
        let unsized_tasks = || running.values().filter(|task| task.batch.is_unsized());

        // What tasks of one step have shown does not let a crowd of another step in.
        let (mut of_all, mut of_step) = (Window::default(), Window::default());
        let successes =
            memory.ended.iter().filter(|ended| ended.has_succeeded).map(|ended| (ended.step, true));
        for (step, is_proven) in
            unsized_tasks().map(|task| (task.batch.loan.step, task.memory.is_telling())).chain(successes)
        {
            of_all.count(is_proven);
            (Some(step) == memory.last_step).then(|| of_step.count(is_proven));
        }
        memory.is_window_full = of_all.is_full() || of_step.is_full();

        let peaks = unsized_tasks().map(|task| task.memory.last.peak_bytes);
        let largest_bytes = peaks.chain(memory.ended.iter().map(|ended| ended.peak_bytes)).max().unwrap_or(0);
        let claim_bytes = |task: &Running| match task.batch.is_unsized() && !task.memory.is_telling() {
            true => largest_bytes.max(task.excess_bytes()),
            false => task.excess_bytes(),
        };
        let claims = running.values().filter(|_| memory.is_active).map(claim_bytes);
        memory.withheld_bytes = claims.fold(0, u64::saturating_add);

        // Every program grows as it starts, so only growth after that counts.
        let telling = unsized_tasks().map(|task| &task.memory).filter(|task| task.is_telling());
        let foreseen = telling.map(|task| task.last.peak_bytes.saturating_add(task.growth_bytes));
        let each_bytes = foreseen.fold(largest_bytes, u64::max);
        let each_bytes = each_bytes.saturating_add(each_bytes / 4);
        let room_to_grow = unsized_tasks().map(|task| each_bytes.saturating_sub(claim_bytes(task)));
        memory.wanted_bytes = room_to_grow.fold(each_bytes, u64::saturating_add);
    }

    /// Keeps from the pool what is in use without a reservation, and tells whether unsized tasks must wait.
    pub(super) fn withhold_memory(&mut self) -> bool {
        let (memory, pool) = (&self.memory, &mut self.queue.pool);
        pool.withhold_memory(memory.withheld_bytes);
        let wanted_bytes = memory.wanted_bytes.max(LEAST_BYTES);
        let lacks_room = pool.free().memory_bytes < wanted_bytes && pool.capacity().memory_bytes > 0;
        !self.running.is_empty() && (memory.is_window_full || lacks_room)
    }
}
