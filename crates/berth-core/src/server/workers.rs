//! Workers coming, talking and going.

use std::time::Instant;

use super::peer::Peer;
use super::records::{Marks, Outgoing, WorkerEnd, WorkerRecord};
use super::{Server, Session};
use crate::WorkerId;
use crate::protocol::{Event, Hello, Leave, Look, Ticket, ToServer, ToWorker};
use crate::watch::{Fault, Findings, Refusal};

impl Server {
    /// Gives an answer that need not wait for the disk, if there is one. So a slow or full disk
    /// ends no worker's lease.
    pub fn handle_message(&mut self, session: Session, message: ToServer, now: Instant) -> Option<ToWorker> {
        if let ToServer::Hello(hello) = message {
            return self.handle_hello(session, *hello, now);
        }
        let worker = *self.sessions.get(&session)?;
        self.peer_mut(worker).last_heard = now;
        match message {
            ToServer::Ping(sent_us) => return Some(ToWorker::Pong(sent_us)),
            ToServer::Report(number, events) => {
                if self.admits_report(session, number, 0) {
                    self.handle_report(worker, number, events, now);
                }
            }
            ToServer::Hello(_) | ToServer::Sight(_) | ToServer::Sample(..) => {}
        }
        None
    }

    fn handle_hello(&mut self, session: Session, hello: Hello, now: Instant) -> Option<ToWorker> {
        let worker = match (self.tokens.get(&hello.profile.token), hello.worker) {
            (Some(worker), _) => *worker,
            (None, Some(_)) => {
                self.pending.messages.push((session, Outgoing::Message(ToWorker::Dismissed)));
                return None;
            }
            (None, None) => {
                self.last_worker.0 += 1;
                let record = WorkerRecord {
                    profile: hello.profile,
                    leaving: None,
                    end: None,
                    budget: Default::default(),
                };
                self.enrol(self.last_worker, record, Marks::default(), now);
                self.changed_workers.insert(self.last_worker);
                self.last_worker
            }
        };
        let peer = self.peers.get_mut(&worker).filter(|peer| peer.connection < hello.connection)?;
        (peer.connection, peer.last_heard, peer.dropped_bytes) = (hello.connection, now, None);
        peer.session.replace(session).and_then(|old| self.sessions.remove(&old));
        self.sessions.insert(session, worker);
        self.changed_marks.insert(worker);
        self.stirred.insert(worker);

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
            }
        }
        self.catch_up_seats(worker, hello.last_loan, &hello.seats, now);
        leaving.into_iter().for_each(|leave| self.send(worker, Outgoing::Message(ToWorker::Leave(leave))));
        self.jobs.propagate();
        // A worker that knows its id is on disk already.
        known.then_some(ToWorker::Welcome(worker))
    }

    pub(super) fn enrol(&mut self, worker: WorkerId, record: WorkerRecord, marks: Marks, now: Instant) {
        self.tokens.insert(record.profile.token, worker);
        self.peers.insert(worker, Peer::new(record, marks, now));
    }

    fn handle_report(&mut self, worker: WorkerId, number: u64, events: Vec<Event>, now: Instant) {
        self.changed_marks.insert(worker);
        self.peer_mut(worker).marks.last_report = number;
        for event in events {
            // An event about a loan that the worker does not hold changes nothing.
            let _ = match event {
                Event::Finished(ticket, outcome, usage) if self.is_seat(worker, ticket) => {
                    self.end_member(worker, ticket.loan, outcome, usage, now)
                }
                Event::Returned(ticket) if self.is_seat(worker, ticket) => {
                    self.lose_seat(worker, ticket.loan, now)
                }
                Event::Declined(ticket) if self.is_seat(worker, ticket) => {
                    self.decline_seat(worker, ticket.loan, now)
                }
                Event::Seated(ticket, placements, lead) => {
                    self.handle_seated(worker, ticket.loan, placements, lead, now)
                }
                Event::Opened(ticket) => self.handle_opened(worker, ticket.loan),
                Event::RanksGone(ticket) => self.handle_ranks_gone(worker, ticket.loan),
                Event::Bound(ticket, host, columns) => self.handle_bound(worker, ticket, *host, columns),
                Event::Findings(findings) => self.handle_findings(worker, findings),
                Event::Started(ticket, start) => self.handle_started(worker, ticket, start, now),
                Event::Output(ticket, stream, bytes) => self.handle_output(worker, ticket, stream, bytes),
                Event::Finished(ticket, outcome, usage) => {
                    self.handle_finished(worker, ticket, outcome, Some(usage))
                }
                Event::Returned(ticket) => self.handle_returned(worker, ticket),
                Event::Declined(ticket) => self.handle_declined(worker, ticket),
                Event::Budget(budget) => self.handle_budget(worker, budget),
                Event::Allowance(allowance) => self.handle_allowance(worker, allowance),
                Event::Leaving(leave) => self.note_leaving(worker, leave),
                Event::Left => self.end_worker(worker, WorkerEnd::Left, now),
            };
        }
        self.jobs.propagate();
    }

    fn handle_findings(&mut self, worker: WorkerId, findings: Findings) -> Option<()> {
        self.pending_bytes += size_of::<Findings>() + size_of_val(&findings.all[..]);
        // Every further task with ranks would fail there too.
        if findings.all.iter().any(|finding| finding.fault == Fault::NotLaunched(Refusal::StepLimit)) {
            let spent = self.peers.get(&worker)?.record.profile.allocation.clone();
            let workers = spent.map_or(vec![worker], |name| self.of_allocation(&name));
            workers.into_iter().for_each(|worker| _ = self.stop_worker(worker, Leave::Drain));
        }
        self.pending.findings.push((worker, findings));
        Some(())
    }

    pub fn worker_of(&self, session: Session) -> Option<WorkerId> {
        self.sessions.get(&session).copied()
    }

    pub fn session_of(&self, worker: WorkerId) -> Option<Session> {
        self.peers.get(&worker)?.session
    }

    /// A closed connection proves nothing: the worker keeps its loans until its lease ends.
    pub fn handle_disconnected(&mut self, session: Session) {
        if let Some(worker) = self.sessions.remove(&session) {
            self.peer_mut(worker).session = None;
        }
    }

    fn note_leaving(&mut self, worker: WorkerId, leave: Leave) -> Option<()> {
        let record = &mut self.peers.get_mut(&worker)?.record;
        record.leaving = record.leaving.max(Some(leave));
        self.changed_workers.insert(worker);
        Some(())
    }

    /// Tells a worker to go, now or when it next connects. `None` if it has ended.
    pub fn stop_worker(&mut self, worker: WorkerId, leave: Leave) -> Option<()> {
        self.note_leaving(worker, leave)?;
        self.send(worker, Outgoing::Message(ToWorker::Leave(leave)));
        Some(())
    }

    /// Hands a worker's tasks out again. The caller vouches that they no longer run.
    pub fn end_worker(&mut self, worker: WorkerId, end: WorkerEnd, now: Instant) -> Option<()> {
        let last_report = self.peers.get(&worker)?.marks.last_report;
        self.void_loans(worker, end != WorkerEnd::Left, now);
        self.void_seats(worker, now);
        let last_word = if end == WorkerEnd::Left { ToWorker::Ack(last_report) } else { ToWorker::Dismissed };
        self.send(worker, Outgoing::Message(last_word));
        let Peer { record, marks, session, .. } = self.peers.remove(&worker)?;
        session.and_then(|session| self.sessions.remove(&session));
        self.tokens.remove(&record.profile.token);
        self.pending.marks.push((worker, marks));
        self.pending.workers.push((worker, WorkerRecord { end: Some(end), ..record }));
        self.jobs.propagate();
        Some(())
    }

    pub fn worker_with_token(&self, token: u64) -> Option<WorkerId> {
        self.tokens.get(&token).copied()
    }

    /// The workers that run any of the tasks in question, with their connections.
    pub fn running(&self, look: &Look) -> Vec<(WorkerId, Option<Session>)> {
        let runs_any = |peer: &Peer| {
            let plain =
                peer.loans.values().flat_map(|loan| loan.running.keys().map(|index| loan.attempt(*index)));
            let seats = peer.seats.values().filter(|seat| seat.started_ms.is_some());
            plain
                .chain(seats.filter_map(|seat| Some(self.gangs.get(&seat.gang)?.attempt())))
                .any(|id| look.includes(id))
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
