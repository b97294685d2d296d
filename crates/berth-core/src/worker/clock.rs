//! A worker's time: its allocation's limits as last heard, and what its tasks have spent or reserved.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_topo::Amount;

use super::Action;
use crate::protocol::Ticket;
use crate::time::{Allowance, Budget, Epoch, Overrides, Power, Short, TimeNeed, on_cores};

/// How long the first tasks wait for the batch system's first answer. A slow one blocks no launch
/// for longer.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
/// The batch system is asked again after a tenth of the time left, within these bounds. A cut is
/// noticed within a minute, and a last-minute extension before tasks are stopped.
const REFRESH: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(60)];

pub(super) enum Verdict {
    /// With the CPU time to reserve.
    Fits(Duration),
    /// Perhaps, once something is known or given back.
    Later,
    Never,
}

#[derive(Clone, Copy, PartialEq)]
enum Measuring {
    NotNeeded,
    Wanted,
    Begun,
}

struct Account {
    started: Instant,
    cores: Amount,
    reserved: Duration,
}

pub(super) struct Clock {
    pub epoch: Epoch,
    overrides: Overrides,
    /// The last that was detected, and when it arrived.
    detected: (Allowance, Instant),
    measured: Option<Power>,
    measuring: Measuring,
    /// Until then, no task starts without an answer from the batch system.
    pub held_until: Option<Instant>,
    /// Whether this worker asks the batch system on behalf of its allocation.
    pub keeps_time: bool,
    /// `None` while it is asking.
    next_reading: Option<Instant>,
    running: BTreeMap<Ticket, Account>,
    /// By finished tasks, and not yet in the batch system's own count.
    spent: Duration,
}

impl Clock {
    /// `first_guess` is there if the worker is in an allocation.
    pub fn new(epoch: Epoch, overrides: Overrides, first_guess: Option<Allowance>) -> Self {
        Self {
            epoch,
            overrides,
            detected: (first_guess.unwrap_or_default(), epoch.instant),
            measured: None,
            measuring: if overrides.measure_power { Measuring::Wanted } else { Measuring::NotNeeded },
            held_until: first_guess.map(|_| epoch.instant + FIRST_ANSWER),
            keeps_time: false,
            next_reading: Some(epoch.instant),
            running: BTreeMap::new(),
            spent: Duration::ZERO,
        }
    }

    pub fn allowance(&self) -> Allowance {
        self.overrides.apply(self.detected.0)
    }

    /// Without regard to running tasks.
    pub fn budget(&self) -> Budget {
        let allowance = self.allowance();
        let since_start =
            Duration::from_millis(allowance.end_ms.unwrap_or(0).saturating_sub(self.epoch.unix_ms));
        Budget {
            end_ms: allowance.end_ms,
            reserve: Budget::reserve_for(allowance.lifetime.unwrap_or(since_start)),
            cpu_left: allowance.cpu_left().map(|left| left.saturating_sub(self.spent)),
            power: allowance.power.or(self.measured),
            margin: self.overrides.margin,
        }
    }

    /// What running tasks leave. One without a reservation, or past it, is taken to keep its cores busy.
    pub fn unreserved(&self, now: Instant) -> Budget {
        let budget = self.budget();
        let claimed = |account: &Account| {
            account
                .reserved
                .max(on_cores(now - account.started, account.cores))
                .saturating_sub(self.counted(account))
        };
        Budget {
            cpu_left: budget
                .cpu_left
                .map(|left| self.running.values().map(claimed).fold(left, Duration::saturating_sub)),
            ..budget
        }
    }

    /// The part of a task's CPU time that the batch system's last figure has in it.
    fn counted(&self, account: &Account) -> Duration {
        let counted_until = self.allowance().cpu_used.map_or(account.started, |_| self.detected.1);
        on_cores(counted_until.saturating_duration_since(account.started), account.cores)
    }

    pub fn stop_at(&self) -> Option<Instant> {
        self.budget().stop_ms().map(|stop_ms| self.epoch.instant(stop_ms))
    }

    pub fn judge(&mut self, time_need: &TimeNeed, now: Instant) -> Verdict {
        let (budget, now_ms) = (self.unreserved(now), self.epoch.unix_ms(now));
        if self.held_until.is_some() {
            return Verdict::Later;
        }
        if budget.power.is_none() && time_need.timing.work.is_some() && self.measuring == Measuring::NotNeeded
        {
            self.measuring = Measuring::Wanted;
        }
        match budget.admit(time_need, now_ms) {
            // Running tasks would disturb the benchmark.
            _ if self.measuring != Measuring::NotNeeded => Verdict::Later,
            Ok(reserved) => Verdict::Fits(reserved),
            Err(Short::Cpu(_)) if self.budget().admit(time_need, now_ms).is_ok() => Verdict::Later,
            Err(_) => Verdict::Never,
        }
    }

    pub fn start(&mut self, ticket: Ticket, cores: Amount, reserved: Duration, now: Instant) {
        self.running.insert(ticket, Account { started: now, cores, reserved });
    }

    /// What the task did not use is free again.
    pub fn finish(&mut self, ticket: Ticket, cpu: Duration) {
        if let Some(account) = self.running.remove(&ticket) {
            self.spent += cpu.saturating_sub(self.counted(&account));
        }
    }

    /// `None` is a failed query, which keeps the last deadline.
    pub fn hear(&mut self, detected: Option<Allowance>, now: Instant) {
        self.detected = detected.map_or(self.detected, |detected| (detected, now));
        if detected.is_some() && self.allowance().cpu_used.is_some() {
            self.spent = Duration::ZERO;
        }
        let left = self.stop_at().map_or(Duration::MAX, |stop| stop.saturating_duration_since(now));
        (self.held_until, self.next_reading) = (None, Some(now + (left / 10).clamp(REFRESH[0], REFRESH[1])));
    }

    pub fn hear_power(&mut self, power: Power) {
        (self.measured, self.measuring) = (Some(power), Measuring::NotNeeded);
    }

    pub fn reading_due(&self) -> Option<Instant> {
        self.next_reading.filter(|_| self.keeps_time)
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        if self.measuring == Measuring::Wanted {
            self.measuring = Measuring::Begun;
            return Some(Action::MeasurePower);
        }
        self.reading_due().filter(|due| *due <= now)?;
        self.next_reading = None;
        Some(Action::ReadAllowance)
    }
}
