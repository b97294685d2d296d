//! The tasks that a worker holds, and which of them starts next.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_topo::{Amount, Demand, Grant, Pool, Request, Resources};

use super::Batch;
use super::clock::Verdict;
use crate::protocol::{Throttle, Ticket};
use crate::time::{Guess, Power, TimeNeed, Timing};
use crate::{JobId, LoanId};

/// Loans whose tasks ask the same, oldest job first. If the first cannot start, none can.
struct Line {
    priority: i32,
    requests: Vec<Request>,
    throttle: Option<Throttle>,
    timing: Timing,
    /// For each request that this machine can ever meet: its position, and its demand.
    demands: Vec<(u8, Demand)>,
    /// How many such tasks the idle machine holds at once.
    slots: u64,
    running: u64,
    loans: VecDeque<Unstarted>,
}

struct Unstarted {
    batch: Arc<Batch>,
    indexes: std::ops::Range<u64>,
    guess: Option<Guess>,
}

impl Line {
    fn takes(&self, batch: &Batch) -> bool {
        let plan = &batch.step.plan;
        (self.priority, self.throttle, self.timing, &self.requests)
            == (plan.priority, batch.throttle(), plan.timing, &plan.requests)
    }
}

/// What is known of a job while any of its tasks is here.
#[derive(Default)]
struct JobState {
    /// Unstarted loans and running tasks.
    holds: u64,
    /// Negative once the server is sure to cancel the job.
    fails_left: Option<i64>,
    revision: u32,
    /// For each `--max-running`: the quota, and how much of it is in use.
    quotas: BTreeMap<Throttle, (u64, u64)>,
}

pub(super) struct Started {
    pub ticket: Ticket,
    pub batch: Arc<Batch>,
    pub request: u8,
    pub grant: Grant,
    pub reserved_cpu: Duration,
}

/// This task and the rest of its loan can never finish here.
pub(super) struct TooLong(pub Ticket);

/// Room that is kept for a gang.
pub(super) struct Reserved {
    /// What any task may still have.
    pub left: Resources,
    /// A task that takes no longer than this may have the rest too.
    pub window: Duration,
}

/// What the choice of the next task goes by, besides the queue itself.
pub(super) struct Moment {
    pub now: Instant,
    pub reserved: Option<Reserved>,
    pub has_deadline: bool,
    pub power: Option<Power>,
    /// Whether tasks of whose memory nothing is known have to wait.
    pub holds_unsized: bool,
}

pub(super) struct Queue {
    pub pool: Pool,
    /// See [`crate::protocol::Window`].
    pub window: Option<(Instant, Resources)>,
    lines: Vec<Line>,
    jobs: BTreeMap<JobId, JobState>,
}

impl Queue {
    pub fn new(pool: Pool) -> Self {
        Self { pool, window: None, lines: Vec::new(), jobs: BTreeMap::new() }
    }

    pub fn has_unstarted(&self) -> bool {
        self.lines.iter().any(|line| !line.loans.is_empty())
    }

    pub fn loans(&self) -> Vec<LoanId> {
        self.lines.iter().flat_map(|line| &line.loans).map(|loan| loan.batch.loan.id).collect()
    }

    pub fn add(&mut self, batch: Arc<Batch>) {
        let job = self.jobs.entry(batch.loan.step.job).or_default();
        job.holds += 1;
        let fails_left = batch.loan.fails_left.map(|left| i64::try_from(left).unwrap_or(i64::MAX));
        let is_revised = std::mem::replace(&mut job.revision, batch.loan.revision) != batch.loan.revision;
        job.fails_left = job.fails_left.filter(|_| !is_revised).into_iter().chain(fails_left).min();
        if let Some((throttle, quota)) = batch.loan.quota {
            job.quotas.entry(throttle).or_default().0 = quota;
        }

        let position = self.lines.iter().position(|line| line.takes(&batch)).unwrap_or_else(|| {
            let plan = &batch.step.plan;
            let possible = plan
                .requests
                .iter()
                .zip(0..)
                .filter_map(|(request, n)| Some((n, self.pool.demand(request).ok()?)));
            let demands: Vec<(u8, Demand)> = possible.collect();
            let slots =
                self.pool.capacity().clone().fill(demands.iter().map(|(_, demand)| &demand.need), u64::MAX);
            let (priority, requests, throttle) = (plan.priority, plan.requests.clone(), batch.throttle());
            self.lines.push(Line {
                priority,
                requests,
                throttle,
                timing: plan.timing,
                demands,
                slots,
                running: 0,
                loans: VecDeque::new(),
            });
            self.lines.len() - 1
        });
        let loans = &mut self.lines[position].loans;
        let order = |Batch { loan, .. }: &Batch| {
            (!loan.has_turn, loan.step.job, Reverse(loan.predicted), loan.step, loan.indexes.start)
        };
        let place = loans.partition_point(|other| order(&other.batch) <= order(&batch));
        loans
            .insert(place, Unstarted { indexes: batch.loan.indexes.clone(), guess: batch.loan.guess, batch });
    }

    pub fn set_guess(&mut self, id: LoanId, guess: Guess) {
        let loans = self.lines.iter_mut().flat_map(|line| &mut line.loans);
        loans.filter(|loan| loan.batch.loan.id == id).for_each(|loan| loan.guess = Some(guess));
    }

    /// Drops the loan's unstarted tasks from `ticket` on, and tells the first of them.
    pub fn give_back(&mut self, ticket: Ticket) -> Option<Ticket> {
        let (line, position) = self.lines.iter_mut().find_map(|line| {
            let position = line.loans.iter().position(|loan| loan.batch.loan.id == ticket.loan)?;
            Some((line, position))
        })?;
        let indexes = &mut line.loans[position].indexes;
        indexes.end = ticket.index.clamp(indexes.start, indexes.end);
        let first = Ticket { index: indexes.end, ..ticket };
        if indexes.is_empty() {
            let job = line.loans.remove(position)?.batch.loan.step.job;
            self.let_go(job);
        }
        Some(first)
    }

    /// Goes through the lines by rank. One that has to wait keeps what it needs from the lines
    /// behind it, so that narrow tasks cannot starve a wide one; they may still use the rest.
    pub fn start_next(
        &mut self,
        Moment { now, reserved, has_deadline, power, holds_unsized }: Moment,
        mut judge: impl FnMut(TimeNeed) -> Verdict,
    ) -> Option<Result<Started, TooLong>> {
        // With no core free, only a deadline can decide anything.
        if self.lines.len() > 1 && self.pool.free().cores == Amount::ZERO && !has_deadline {
            return None;
        }
        self.lines.sort_by_key(|line| {
            let head = line.loans.front().map(|loan| &loan.batch.loan).map(|loan| {
                (!loan.has_turn, loan.step.job, loan.predicted.map(Reverse), line.timing.rank(loan.step))
            });
            (Reverse(line.priority), head)
        });
        let mut time_to_fill = reserved.as_ref().map(|reserved| reserved.window).unwrap_or_default();
        let mut unreserved: Option<Resources> = reserved.map(|reserved| reserved.left);
        let mut is_passing = false;
        for line in &mut self.lines {
            let Some(head) = line.loans.front_mut() else { continue };
            let job = self.jobs.get_mut(&head.batch.loan.step.job)?;
            let quota = line.throttle.and_then(|throttle| job.quotas.get_mut(&throttle));
            if job.fails_left.is_some_and(|left| left < 0)
                || (holds_unsized && head.batch.is_unsized())
                || quota.as_ref().is_some_and(|(quota, used)| used >= quota)
            {
                continue;
            }
            let time_need = TimeNeed {
                timing: line.timing,
                at_least: head.batch.loan.tries.at_least(),
                guess: head.guess,
                ..TimeNeed::default()
            };
            let (mut in_time, mut may_fit_later) = (Vec::new(), line.demands.is_empty());
            for (request, demand) in &line.demands {
                match judge(TimeNeed { cores: demand.need.cores, ..time_need }) {
                    Verdict::Fits(reserved_cpu) => in_time.push((*request, demand, reserved_cpu)),
                    Verdict::Later => may_fit_later = true,
                    Verdict::Never => {}
                }
            }
            if in_time.is_empty() && !may_fit_later {
                return Some(Err(TooLong(Ticket { loan: head.batch.loan.id, index: head.indexes.start })));
            }
            // With whether it takes of what the window has to spare.
            let mut allowed = in_time.iter().filter_map(|(request, demand, cpu)| {
                let expected = || TimeNeed { cores: demand.need.cores, ..time_need }.expected(power);
                let is_in_nobodys_way =
                    unreserved.as_ref().is_none_or(|left| left.lacks(&demand.need).is_none())
                        || expected().is_some_and(|time| time < time_to_fill);
                let is_spare = || {
                    is_passing
                        && self.window.as_ref().is_some_and(|(_, spare)| spare.lacks(&demand.need).is_none())
                };
                (is_in_nobodys_way || is_spare()).then_some((*request, demand, *cpu, !is_in_nobodys_way))
            });
            let Some((request, grant, reserved_cpu, takes_spare)) =
                allowed.find_map(|(request, demand, cpu, takes_spare)| {
                    Some((request, self.pool.place(demand)?, cpu, takes_spare))
                })
            else {
                // With as many running as ever fit, only the end of one of its own can help it.
                if let Some((_, demand, _)) = in_time.first().filter(|_| line.running < line.slots) {
                    if unreserved.is_none() {
                        time_to_fill = self
                            .window
                            .as_ref()
                            .map(|(end, _)| end.saturating_duration_since(now))
                            .unwrap_or_default();
                        is_passing = true;
                    }
                    let left = unreserved.get_or_insert_with(|| self.pool.free().clone());
                    // Enough in sum but in the wrong places: only draining the machine is sure to help.
                    let count = if self.pool.free().lacks(&demand.need).is_none() { u64::MAX } else { 1 };
                    left.subtract(&demand.need, count);
                }
                continue;
            };
            let ticket = Ticket { loan: head.batch.loan.id, index: head.indexes.next()? };
            let batch = head.batch.clone();
            match head.indexes.is_empty() {
                true => drop(line.loans.pop_front()),
                false => job.holds += 1,
            }
            quota.into_iter().for_each(|(_, used)| *used += 1);
            line.running += 1;
            // The window was that of the task at the front.
            self.window.take_if(|_| !is_passing);
            self.window.iter_mut().for_each(|(_, spare)| spare.subtract(&grant.need, takes_spare.into()));
            return Some(Ok(Started { ticket, batch, request, grant, reserved_cpu }));
        }
        None
    }

    pub fn finish(&mut self, batch: &Batch, grant: Grant, failed: bool) {
        self.pool.release(grant);
        if batch.loan.seat.is_some() {
            return;
        }
        self.lines.iter_mut().filter(|line| line.takes(batch)).for_each(|line| line.running -= 1);
        if let Some(job) = self.jobs.get_mut(&batch.loan.step.job) {
            job.fails_left = job.fails_left.map(|left| left - i64::from(failed));
            batch
                .throttle()
                .and_then(|throttle| job.quotas.get_mut(&throttle))
                .into_iter()
                .for_each(|(_, used)| *used -= 1);
        }
        self.let_go(batch.loan.step.job);
    }

    fn let_go(&mut self, job: JobId) {
        if let Some(state) = self.jobs.get_mut(&job) {
            state.holds -= 1;
            if state.holds == 0 {
                self.jobs.remove(&job);
            }
        }
        self.lines.retain(|line| line.running > 0 || !line.loans.is_empty());
    }
}
