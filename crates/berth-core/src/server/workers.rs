//! Workers coming, talking and going.

use std::time::Instant;

use super::peer::Peer;
use super::records::{Marks, Outgoing, WorkerEnd, WorkerRecord};
use super::{Server, Session};
use crate::gang::Readiness;
use crate::protocol::{BindingQuery, Event, Hello, Leave, Ticket, ToServer, ToWorker};
use crate::watch::{Fault, Findings, Refusal};
use crate::{Outcome, WorkerId};

impl Server {
    /// Gives an answer that need not wait for the disk, if there is one. So a slow or full disk
    /// ends no worker's lease.
    pub fn handle_message(&mut self, session: Session, message: ToServer, now: Instant) -> Option<ToWorker> {
        if let ToServer::Hello(hello) = message {
            return self.handle_hello(session, *hello, now);
        }
        let worker = self.peers.on_session(session)?;
        self.peers[&worker].last_heard = now;
        match message {
            ToServer::Ping(sent_us) => return Some(ToWorker::Pong(sent_us)),
            ToServer::Report(number, events) => {
                if self.admits_report(session, number, 0) {
                    self.handle_report(worker, number, events, now);
                }
            }
            ToServer::Hello(_) | ToServer::Paused | ToServer::Bindings(_) | ToServer::Sample(..) => {}
        }
        None
    }

    fn handle_hello(&mut self, session: Session, hello: Hello, now: Instant) -> Option<ToWorker> {
        let worker = match (self.peers.with_token(hello.profile.token), hello.worker) {
            (Some(worker), _) => worker,
            (None, Some(_)) => {
                self.next_commit.send(session, Outgoing::Message(ToWorker::Dismissed));
                return None;
            }
            (None, None) => {
                let record = WorkerRecord {
                    profile: hello.profile,
                    leaving: None,
                    end: None,
                    sickness: None,
                    budget: Default::default(),
                };
                self.peers.enrol(Peer::new(record, Marks::default(), now))
            }
        };
        // An older connection's greeting has come late.
        if self.peers[&worker].connection >= hello.connection {
            return None;
        }
        self.peers.connect(worker, session);
        self.rounds.revisit(worker);
        let peer = &mut self.peers[&worker];
        (peer.connection, peer.last_heard, peer.dropped_bytes) = (hello.connection, now, None);

        // Whatever was sent on the last connection may have been lost with it.
        peer.loans.values_mut().for_each(|loan| loan.recall = None);
        let (leaving, loans) = (
            peer.record.leaving,
            peer.loans.iter().map(|(id, loan)| (*id, loan.record.step)).collect::<Vec<_>>(),
        );
        let known = hello.worker.is_some();
        if !known {
            self.send(worker, Outgoing::Message(ToWorker::Welcome(worker)));
        }
        self.join_allocation(worker);
        for (loan, step) in loans {
            if loan > hello.last_loan {
                self.handle_returned(worker, Ticket { loan, index: 0 });
            } else if self.jobs[step].closed().is_some() {
                self.jobs.closed_on_loan.insert(step);
            } else if self.jobs.job(step.job).standing.revision > 0 || self.jobs[step].blockers > 0 {
                self.jobs.revised.insert(step.job);
            }
        }
        if self.peers[&worker].record.sickness.is_some() {
            self.recall_all(worker);
        }
        if self.is_paused {
            self.tell_of_pause(worker);
        }
        self.catch_up_seats(worker, hello.last_loan, &hello.seats, now);
        leaving.into_iter().for_each(|leave| self.send(worker, Outgoing::Message(ToWorker::Leave(leave))));
        self.jobs.propagate();
        // A worker that knows its id is on disk already.
        known.then_some(ToWorker::Welcome(worker))
    }

    fn handle_report(&mut self, worker: WorkerId, number: u64, events: Vec<Event>, now: Instant) {
        let peer = self.peers.with_new_marks(worker);
        let is_routine =
            |event: &Event| matches!(event, Event::Started(..) | Event::Finished(_, Outcome::Exited(0), _));
        peer.marks.last_report = number;
        peer.unacknowledged =
            peer.unacknowledged.filter(|_| events.iter().all(is_routine)).map(|count| count + events.len());
        // An event about a loan that the worker does not hold changes nothing.
        for event in events {
            match event {
                Event::Finished(ticket, outcome, usage) if self.is_seat(worker, ticket) => {
                    self.end_member(worker, ticket.loan, outcome, usage, now)
                }
                Event::Returned(ticket) if self.is_seat(worker, ticket) => {
                    self.lose_seat(worker, ticket.loan, now)
                }
                Event::Declined(ticket) if self.is_seat(worker, ticket) => {
                    self.decline_seat(worker, ticket.loan, now)
                }
                Event::Seated(ticket, placements, lead, addresses) => {
                    let readiness = Readiness { lead, addresses: addresses.unwrap_or_default() };
                    self.handle_seated(worker, ticket.loan, placements, readiness, now)
                }
                Event::Result(ticket, bytes) => self.handle_result(worker, ticket, bytes),
                Event::AwaitsOthers(ticket) => self.handle_awaits_others(worker, ticket.loan),
                Event::Opened(ticket) => self.handle_opened(worker, ticket.loan),
                Event::RanksGone(ticket) => self.handle_ranks_gone(worker, ticket.loan),
                Event::Bound(ticket, host, columns) => self.handle_bound(worker, ticket, *host, columns),
                Event::Findings(findings) => self.handle_findings(worker, findings),
                Event::Started(ticket, start) => self.handle_started(worker, ticket, start, now),
                Event::Output(ticket, stream, bytes) => self.handle_output(worker, ticket, stream, bytes),
                Event::Finished(ticket, outcome, usage) => {
                    self.handle_finished(worker, ticket, outcome, Some(usage))
                }
                Event::Answered(ticket, outcome, usage, answer) => {
                    self.handle_answered(worker, ticket, (outcome, usage), answer)
                }
                Event::Returned(ticket) => self.handle_returned(worker, ticket),
                Event::Declined(ticket) => self.handle_declined(worker, ticket),
                Event::Budget(budget) => self.handle_budget(worker, budget),
                Event::Allowance(allowance) => self.handle_allowance(worker, allowance),
                Event::Leaving(leave) => self.note_leaving(worker, leave),
                Event::Left => return self.end_worker(worker, WorkerEnd::Left, now),
            }
        }
        self.jobs.propagate();
    }

    fn handle_findings(&mut self, worker: WorkerId, findings: Findings) {
        // Every further task with ranks would fail there too.
        if findings.all.iter().any(|finding| finding.fault == Fault::NotLaunched(Refusal::StepLimit)) {
            let spent = self.peers[&worker].record.profile.allocation.clone();
            let workers = spent.map_or(vec![worker], |name| self.of_allocation(&name));
            workers.into_iter().for_each(|worker| self.stop_worker(worker, Leave::Drain));
        }
        self.next_commit.add_findings(worker, findings);
    }

    /// Stops all tasks, or lets them go on. In between the server itself may be stopped, so no lease ends. Gives the
    /// workers that are told.
    pub fn pause(&mut self, is_paused: bool, now: Instant) -> usize {
        self.is_paused = is_paused;
        self.peers.values_mut().for_each(|peer| peer.last_heard = now);
        Vec::from_iter(self.peers.keys().copied())
            .into_iter()
            .filter(|worker| self.tell_of_pause(*worker))
            .count()
    }

    fn tell_of_pause(&mut self, worker: WorkerId) -> bool {
        let peer = &self.peers[&worker];
        let listens = peer.session.is_some() && peer.record.profile.protocol >= Some(3);
        listens.then(|| self.send(worker, Outgoing::Message(ToWorker::Pause(self.is_paused)))).is_some()
    }

    pub fn worker_of(&self, session: Session) -> Option<WorkerId> {
        self.peers.on_session(session)
    }

    pub fn session_of(&self, worker: WorkerId) -> Option<Session> {
        self.peers.get(&worker)?.session
    }

    /// A closed connection proves nothing: the worker keeps its loans until its lease ends.
    pub fn handle_disconnected(&mut self, session: Session) {
        self.peers.disconnect(session);
    }

    fn note_leaving(&mut self, worker: WorkerId, leave: Leave) {
        let record = &mut self.peers.with_new_record(worker).record;
        record.leaving = record.leaving.max(Some(leave));
    }

    /// Tells a worker to go, now or when it next connects. One that has ended is passed over.
    pub fn stop_worker(&mut self, worker: WorkerId, leave: Leave) {
        if self.peers.contains_key(&worker) {
            self.note_leaving(worker, leave);
            self.send(worker, Outgoing::Message(ToWorker::Leave(leave)));
        }
    }

    /// Hands a worker's tasks out again, unless it has ended already. The caller vouches that they no longer run.
    pub fn end_worker(&mut self, worker: WorkerId, end: WorkerEnd, now: Instant) {
        let Some(last_report) = self.peers.get(&worker).map(|peer| peer.marks.last_report) else { return };
        self.void_loans(worker, end != WorkerEnd::Left, now);
        self.void_seats(worker, now);
        self.end_dedication(worker);
        let last_word = if end == WorkerEnd::Left { ToWorker::Ack(last_report) } else { ToWorker::Dismissed };
        self.send(worker, Outgoing::Message(last_word));
        let Peer { record, marks, .. } = self.peers.remove(worker);
        self.next_commit.add_ended_worker(worker, WorkerRecord { end: Some(end), ..record }, marks);
        self.jobs.propagate();
    }

    pub fn worker_with_token(&self, token: u64) -> Option<WorkerId> {
        self.peers.with_token(token)
    }

    /// The workers that run any of the tasks in question, with their connections.
    pub fn running(&self, query: &BindingQuery) -> Vec<(WorkerId, Option<Session>)> {
        let runs_any = |peer: &Peer| {
            let plain =
                peer.loans.values().flat_map(|loan| loan.running.keys().map(|index| loan.attempt(*index)));
            let seats = peer.seats.values().filter(|seat| seat.started_ms.is_some());
            plain
                .chain(seats.filter_map(|seat| Some(self.gangs.get(&seat.gang)?.attempt())))
                .any(|id| query.includes(id))
        };
        self.peers
            .iter()
            .filter(|(_, peer)| runs_any(peer))
            .map(|(worker, peer)| (*worker, peer.session))
            .collect()
    }

    /// The workers that have not ended.
    pub fn workers(&self) -> impl Iterator<Item = WorkerStatus<'_>> {
        self.peers.iter().map(|(id, peer)| WorkerStatus { id: *id, record: &peer.record, peer })
    }
}

pub struct WorkerStatus<'a> {
    pub id: WorkerId,
    pub record: &'a WorkerRecord,
    peer: &'a Peer,
}

impl WorkerStatus<'_> {
    pub fn is_connected(&self) -> bool {
        self.peer.session.is_some()
    }

    pub fn running(&self) -> u64 {
        let seats = self.peer.seated_for().filter(|(.., started)| started.is_some()).count() as u64;
        seats + self.peer.holdings.values().map(|holding| holding.running_count()).sum::<u64>()
    }

    pub fn unstarted(&self) -> u64 {
        let seats = self.peer.seated_for().filter(|(.., started)| started.is_none()).count() as u64;
        seats + self.peer.holdings.values().map(|holding| holding.unstarted).sum::<u64>()
    }
}
