//! The life of a gang (see [`crate::gang`]): it forms, goes, and ends when its last member has.
//!
//! Until it goes, nothing has started, and it can be disbanded without waiting for any member.
//! [`forming`] chooses the members, and [`reserving`] sees to it that a wide task gets its turn.

mod forming;
mod gang;
mod reserving;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use berth_topo::{Placement, Resources};

use self::gang::Gang;
pub(super) use self::gang::Gangs;
use super::Server;
use super::peer::HeldSeat;
use super::records::{AttemptRecord, GangId, GangRecord, Outgoing};
use crate::gang::{Go, Readiness};
use crate::job::Plan;
use crate::protocol::{Ticket, ToWorker};
use crate::{JobId, LoanId, Outcome, StepId, Usage, WorkerId};

/// Gangs draw on a `--max-running` as if they were one more worker, which no real one is.
const ALL_GANGS: WorkerId = WorkerId(0);

/// When one member ends, the others fail because of it. The gravest outcome is the cause.
fn gravity(outcome: &Outcome, plan: &Plan) -> u8 {
    match outcome {
        _ if plan.is_continue_code(outcome) => 7,
        Outcome::Exited(0) | Outcome::Cancelled => 0,
        Outcome::Continued => 1,
        Outcome::Exited(_) | Outcome::Signalled(_) => 2,
        Outcome::TimedOut | Outcome::CouldNotStart(_) => 3,
        Outcome::OutOfMemory => 4,
        Outcome::Interrupted | Outcome::Lost => 5,
        Outcome::CutOff => 6,
    }
}

impl Server {
    /// Enters a gang, new or restored, into its members' sums.
    pub(super) fn enrol_gang(
        &mut self,
        id: GangId,
        record: GangRecord,
        backfill_until_ms: Option<u64>,
        now: Instant,
    ) {
        let (class, mut held) = (self.jobs.class(record.step, record.tries), Resources::default());
        let members = &record.layout.members;
        for (position, member) in members.iter().enumerate() {
            let Some(peer) = self.peers.get_mut(&member.worker) else { continue };
            let need = self.jobs.classes[class].need_of(record.request, member.ranks, peer.capacity());
            held.add(&need);
            let (step, started_ms) = (record.step, record.started_ms);
            let seat = HeldSeat { gang: id, position, step, need, backfill_until_ms, started_ms };
            peer.seats.extend(record.loans[position].map(|loan| (loan, seat)));
        }
        if let Some((throttle, _)) = self.jobs.classes[class].key.throttle {
            self.quotas.raise(throttle, ALL_GANGS, self.quotas.of(throttle, ALL_GANGS) + 1);
        }
        let unseated = members.iter().filter(|member| member.placements.is_empty()).count();
        let (unended, hosts) = (record.seats().count(), BTreeMap::new());
        self.gangs.insert(
            id,
            Gang {
                record,
                formed: now,
                held,
                unseated,
                unended,
                backfill_until_ms,
                hosts,
                holding: BTreeSet::new(),
            },
        );
    }

    /// Tells the members that have not ended to do so, and forgets them.
    fn remove_gang(&mut self, id: GangId) -> Gang {
        self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan]));
        let gang = self.gangs.remove(id);
        gang.record.seats().for_each(|(_, worker, loan)| _ = self.peers[&worker].seats.remove(&loan));
        if let Some((throttle, _)) =
            self.jobs.classes[self.jobs.class(gang.record.step, gang.record.tries)].key.throttle
        {
            self.quotas.shrink(throttle, ALL_GANGS, self.quotas.of(throttle, ALL_GANGS).saturating_sub(1));
        }
        self.jobs.has_new_work = true;
        gang
    }

    fn disband(&mut self, id: GangId) {
        let GangRecord { step, tries, index, .. } = self.remove_gang(id).record;
        self.jobs.take_back(step, tries, index..index + 1);
    }

    fn tell_members(&mut self, id: GangId, message: impl Fn(usize, LoanId) -> ToWorker) {
        let seats: Vec<_> = self.gangs[&id].record.seats().collect();
        for (position, worker, loan) in seats {
            self.send(worker, Outgoing::Message(message(position, loan)));
        }
    }

    pub(super) fn is_seat(&self, worker: WorkerId, ticket: Ticket) -> bool {
        self.seat(worker, ticket.loan).is_some()
    }

    fn seat(&self, worker: WorkerId, loan: LoanId) -> Option<(GangId, usize)> {
        self.peers[&worker].seats.get(&loan).map(|seat| (seat.gang, seat.position))
    }

    pub(super) fn handle_seated(
        &mut self,
        worker: WorkerId,
        loan: LoanId,
        placements: Vec<Placement>,
        Readiness { lead, addresses }: Readiness,
        now: Instant,
    ) {
        let Some((id, position)) = self.seat(worker, loan) else { return };
        let gang = self.gangs.with_new_record(id);
        let layout = &mut gang.record.layout;
        let member = &mut layout.members[position];
        if !member.placements.is_empty() || placements.len() != member.ranks as usize {
            return;
        }
        (member.placements, member.addresses) = (placements, addresses);
        lead.into_iter().for_each(|lead| layout.lead = lead);
        gang.unseated -= 1;
        let unseated = gang.unseated;
        match unseated {
            0 if self.can_still_go(&self.gangs[&id].record, now) => self.go(id, now),
            0 => self.disband(id),
            _ => {}
        }
    }

    fn is_barred(&self, record: &GangRecord) -> bool {
        !self.jobs.barred(record.step, record.tries, record.index..record.index + 1).is_empty()
    }

    fn is_cancelled(&self, record: &GangRecord) -> bool {
        self.jobs[record.step].closed().is_some()
            || self.jobs.job(record.step.job).standing.cancelled.contains(record.index)
    }

    fn can_still_go(&self, record: &GangRecord, now: Instant) -> bool {
        let mut peers = record.seats().map(|(_, worker, _)| &self.peers[&worker]);
        self.jobs[record.step].closed().is_none()
            && !self.is_barred(record)
            && peers.all(|peer| {
                peer.takes_work()
                    && self
                        .odds(peer, record.task(), now)
                        .is_ok_and(|odds| record.is_gamble || !odds.is_gamble())
            })
    }

    fn go(&mut self, id: GangId, now: Instant) {
        let (gang, started_ms) = (self.gangs.with_new_record(id), Some(self.epoch.unix_ms(now)));
        gang.record.started_ms = started_ms;
        for (_, worker, loan) in gang.record.seats() {
            self.peers[&worker].last_gang_ms = started_ms;
            self.peers[&worker].first_start.get_or_insert(now);
            let seat = self.peers[&worker].seat_mut(loan);
            (seat.started_ms, seat.backfill_until_ms) = (started_ms, None);
        }
        self.jobs.start(gang.record.step, gang.record.index);
        self.next_commit.add_attempt(gang.attempt_record());
        let record = &mut gang.record;
        record.awaits_leader = record.layout.lead.goes_first;
        let (last, task) = (if record.awaits_leader { 0 } else { usize::MAX }, record.task());
        self.note_start(task.step, task.tries, task.index, self.epoch.unix_ms(now));
        self.send_go(id, 0..=last);
    }

    fn send_go(&mut self, id: GangId, positions: std::ops::RangeInclusive<usize>) {
        let record = &self.gangs[&id].record;
        let [for_leader, for_others] = [0, 1].map(|position| self.go_for(record, position));
        let seats = record.seats().filter(|(position, ..)| positions.contains(position));
        let with_go = |(position, worker, loan)| {
            let go = Go {
                parent: record.layout.parent_of(position),
                ..Go::clone(if position == 0 { &for_leader } else { &for_others })
            };
            (worker, ToWorker::Go(loan, Box::new(go)))
        };
        for (worker, go) in Vec::from_iter(seats.map(with_go)) {
            self.send(worker, Outgoing::Message(go));
        }
    }

    pub(super) fn handle_opened(&mut self, worker: WorkerId, loan: LoanId) {
        let Some((id, _)) = self.seat(worker, loan) else { return };
        let record = &mut self.gangs.with_new_record(id).record;
        if std::mem::take(&mut record.awaits_leader) && record.verdict.is_none() {
            self.send_go(id, 1..=usize::MAX);
        }
    }

    /// The attempt is over, whether the others know it or not.
    pub(super) fn handle_ranks_gone(&mut self, worker: WorkerId, loan: LoanId) {
        let Some((id, position)) = self.seat(worker, loan) else { return };
        let gang = self.gangs.with_new_record(id);
        gang.holding.insert(position);
        if gang.record.verdict.is_none() {
            // The lightest verdict, which that member's own will replace.
            gang.record.verdict = Some(Outcome::Cancelled);
            self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan]));
        }
        self.release_if_all_hold(id);
    }

    fn release_if_all_hold(&mut self, id: GangId) {
        if self.gangs[&id].holding.len() == self.gangs[&id].unended {
            self.tell_members(id, |_, loan| ToWorker::AllRanksGone(loan));
        }
    }

    fn go_for(&self, record: &GangRecord, position: usize) -> Box<Go> {
        let stop_ms =
            record.seats().filter_map(|(_, worker, _)| self.peers[&worker].record.budget.stop_ms()).min();
        let layout = if position == 0 { record.layout.clone() } else { record.layout.without_placements() };
        Box::new(Go { layout, stop_ms, parent: record.layout.parent_of(position) })
    }

    /// A member has no process of the task any more, or never had one.
    pub(super) fn end_member(
        &mut self,
        worker: WorkerId,
        loan: LoanId,
        outcome: Outcome,
        usage: Usage,
        now: Instant,
    ) {
        let (id, position) = self.seat(worker, loan).expect("it is a member");
        let (peer, gang) = (&mut self.peers[&worker], self.gangs.with_new_record(id));
        // If so, the others have been told to go on, or are being ended.
        let had_waited = gang.record.is_between_stages();
        peer.seats.remove(&loan);
        gang.record.loans[position] = None;
        gang.unended -= 1;
        self.rounds.revisit(worker);
        if gang.is_forming() {
            // It would fail in the same way each time it formed.
            if !matches!(outcome, Outcome::CouldNotStart(_)) {
                return self.disband(id);
            }
            gang.record.verdict = Some(outcome);
            self.jobs.start(gang.record.step, gang.record.index);
            return self.end_gang(id, now);
        }
        peer.has_finished_any = true;
        let record = &mut gang.record;
        record.usage = record.usage.combined(usage);
        // Once all have been through their ranks, the launcher no longer speaks for them.
        let has_launcher = record.layout.lead.launcher.is_foreign() && !record.leader_waits;
        let plan = self.jobs.terms(record.step, record.tries);
        let was_over = record.verdict.as_ref().is_some_and(|verdict| *verdict != Outcome::Continued);
        // Ranks that have stopped at a checkpoint leave the others to finish writing it.
        let spares_others = match outcome {
            _ if position == 0 && (has_launcher || record.awaits_leader) => false,
            Outcome::Exited(code) => code == 0 || has_launcher,
            _ => outcome == Outcome::Continued,
        };
        match (&outcome, &record.verdict) {
            // The launcher ends the other ranks, and knows best which was the first to fail.
            (Outcome::Exited(code), _) if has_launcher && position > 0 => {
                record.rank_failure = record.rank_failure.or(Some(*code).filter(|code| *code != 0));
            }
            (Outcome::Exited(0), None) if !has_launcher => {}
            (_, Some(verdict)) if gravity(&outcome, plan) <= gravity(verdict, plan) => {}
            _ => record.verdict = Some(outcome),
        }
        gang.holding.remove(&position);
        if gang.unended == 0 {
            return self.end_gang(id, now);
        } else if record.verdict.is_some() && !was_over && !spares_others {
            self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan]));
        }
        self.release_if_all_hold(id);
        if !had_waited {
            self.tell_waiting_members(id);
        }
    }

    pub(super) fn handle_awaits_others(&mut self, worker: WorkerId, loan: LoanId) {
        let Some((id, position)) = self.seat(worker, loan) else { return };
        let record = &mut self.gangs.with_new_record(id).record;
        match position as u64 {
            0 => record.leader_waits = true,
            position => record.waiting.insert(position..position + 1),
        }
        if let Some(code) = record.rank_failure.filter(|_| record.leader_waits && record.verdict.is_none()) {
            record.verdict = Some(Outcome::Exited(code));
            return self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan]));
        }
        self.tell_waiting_members(id);
    }

    fn tell_waiting_members(&mut self, id: GangId) {
        let gang @ Gang { record, .. } = &self.gangs[&id];
        if self.is_time_for_then(gang) {
            self.tell_members(id, |_, loan| ToWorker::Then(loan));
        } else if record.verdict == Some(Outcome::Continued) && record.is_between_stages() {
            self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan]));
        }
    }

    fn is_time_for_then(&self, Gang { record, .. }: &Gang) -> bool {
        record.leader_waits
            && record.verdict.is_none()
            && record.is_between_stages()
            && !self.is_cancelled(record)
    }

    fn end_gang(&mut self, id: GangId, now: Instant) {
        let gang = self.remove_gang(id);
        let GangRecord { step, tries, started_ms, usage, .. } = gang.record;
        let verdict = gang.record.verdict.clone().unwrap_or(Outcome::Exited(0));
        let outcome =
            gang.record.rank_failure.filter(|_| verdict.may_hide_a_rank()).map_or(verdict, Outcome::Exited);
        let outcome = self.jobs.terms(step, tries).continued_or(outcome);
        // Lost members have reported nothing, so their time is known only from ours.
        let since_start_us = started_ms.map_or(0, |ms| self.epoch.unix_ms(now).saturating_sub(ms) * 1000);
        let usage = if usage.wall_us == 0 { Usage { wall_us: since_start_us, ..usage } } else { usage };
        self.conclude(
            step,
            tries,
            gang.record.is_gamble,
            AttemptRecord { outcome: Some(outcome), usage: Some(usage), ..gang.attempt_record() },
        )
    }

    /// A member has given its seat back, or never got it.
    pub(super) fn lose_seat(&mut self, worker: WorkerId, loan: LoanId, now: Instant) {
        let record = &self.gangs[&self.peers[&worker].seats[&loan].gang].record;
        let was_asked_to = record.verdict.is_some() || self.is_cancelled(record);
        let outcome = if was_asked_to { Outcome::Cancelled } else { Outcome::Interrupted };
        self.end_member(worker, loan, outcome, Usage::default(), now)
    }

    pub(super) fn decline_seat(&mut self, worker: WorkerId, loan: LoanId, now: Instant) {
        let GangRecord { step, tries, .. } = self.gangs[&self.peers[&worker].seats[&loan].gang].record;
        self.peers[&worker].decline(step, tries, std::time::Duration::ZERO);
        self.lose_seat(worker, loan, now)
    }

    /// For a worker on which nothing runs any more.
    pub(super) fn void_seats(&mut self, worker: WorkerId, now: Instant) {
        for loan in self.peers[&worker].seats.keys().copied().collect::<Vec<_>>() {
            self.end_member(worker, loan, Outcome::Lost, Usage::default(), now);
        }
    }

    pub(super) fn cancel_gangs(&mut self, closed: &BTreeSet<StepId>) {
        self.stop_gangs(|_, gang| closed.contains(&gang.record.step));
    }

    pub(super) fn revise_gangs(&mut self, jobs: &BTreeSet<JobId>) {
        self.stop_gangs(|server, gang @ Gang { record, .. }| {
            jobs.contains(&record.step.job)
                && if gang.is_forming() { server.is_barred(record) } else { server.is_cancelled(record) }
        });
    }

    fn stop_gangs(&mut self, is_doomed: impl Fn(&Self, &Gang) -> bool) {
        let doomed = self.gangs.iter().filter(|(_, gang)| is_doomed(self, gang));
        for (id, is_forming) in doomed.map(|(id, gang)| (*id, gang.is_forming())).collect::<Vec<_>>() {
            match is_forming {
                true => self.disband(id),
                false => self.tell_members(id, |_, loan| ToWorker::Cancel(vec![loan])),
            }
        }
        self.jobs.propagate();
    }

    /// Repeats to a worker that has connected anew what it may have missed. It has had the loans up
    /// to `last_loan`, and `unstarted` are the seats that it still holds.
    pub(super) fn catch_up_seats(
        &mut self,
        worker: WorkerId,
        last_loan: LoanId,
        unstarted: &[LoanId],
        now: Instant,
    ) {
        let seats = &self.peers[&worker].seats;
        let disbanded: Vec<LoanId> =
            unstarted.iter().copied().filter(|loan| !seats.contains_key(loan)).collect();
        for (loan, id, position) in
            seats.iter().map(|(loan, seat)| (*loan, seat.gang, seat.position)).collect::<Vec<_>>()
        {
            let Some(gang @ Gang { record, .. }) = self.gangs.get(&id) else { continue };
            let message = match () {
                () if loan > last_loan => {
                    self.lose_seat(worker, loan, now);
                    continue;
                }
                () if gang.is_forming() => ToWorker::Backfill(loan, gang.backfill_until_ms),
                () if record.verdict.is_some() || self.is_cancelled(record) => ToWorker::Cancel(vec![loan]),
                () if self.is_time_for_then(gang) => ToWorker::Then(loan),
                () if record.awaits_leader && position > 0 => continue,
                () => ToWorker::Go(loan, self.go_for(record, position)),
            };
            self.send(worker, Outgoing::Message(message));
        }
        if !disbanded.is_empty() {
            self.send(worker, Outgoing::Message(ToWorker::Cancel(disbanded)));
        }
    }
}
