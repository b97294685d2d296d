//! The worker's end of the conversation: nothing reported is lost, and the lease is kept.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::protocol::{Event, Hello, Profile, ToServer};
use crate::{LoanId, WorkerId, encode};

/// Short tasks share a report, so that each costs the server no wake-up of its own. With the
/// server's pause between commits, this keeps a result's way to the disk under 100 ms.
const REPORT_INTERVAL: Duration = Duration::from_millis(25);
/// A report is closed at this size, which keeps it far below the limit of a frame.
const REPORT_BYTES: usize = 256 << 10;
/// Unacknowledged bytes on the wire: enough to keep a disk busy across one commit.
const WINDOW_BYTES: usize = 2 << 20;
/// What an event adds to a report besides output, roughly.
const EVENT_BYTES: usize = 64;

/// Of messages that may be lost, the oldest is dropped when more than this many wait.
const MOST_ASIDES: usize = 16;

/// Keeps encoded reports until they are acknowledged.
pub trait Backlog {
    fn push(&mut self, report: Vec<u8>);
    /// The report at this distance from the oldest.
    fn get(&mut self, position: usize) -> Option<Vec<u8>>;
    fn pop(&mut self);
    /// While it is full, no task starts and no output is read.
    fn is_full(&self) -> bool;
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Down,
    Connected,
    HelloSent,
    Welcomed,
}

pub(super) struct Link<B> {
    pub profile: Profile,
    pub worker: Option<WorkerId>,
    pub last_loan: LoanId,
    /// For the next hello.
    pub seats: Vec<LoanId>,
    pub backlog: B,
    phase: Phase,
    connections: u64,

    events: Vec<Event>,
    event_bytes: usize,
    /// When the open report must be closed.
    report_due: Option<Instant>,
    last_report: Instant,
    reports: u64,
    acknowledged: u64,
    /// The sizes of the reports on the wire, which are the oldest of the backlog.
    sent: VecDeque<usize>,

    /// Messages that are not worth sending twice.
    asides: VecDeque<Vec<u8>>,

    /// Pings carry the time since then.
    epoch: Instant,
    last_ping: Instant,
    /// When we sent the last message that the server is known to have received. The server counts
    /// the lease from its receiving one, which is later, so our lease always ends first.
    confirmed: Instant,
}

impl<B: Backlog> Link<B> {
    pub fn new(profile: Profile, backlog: B, now: Instant) -> Self {
        Self {
            profile,
            worker: None,
            last_loan: LoanId(0),
            seats: Vec::new(),
            backlog,
            phase: Phase::Down,
            connections: 0,
            events: Vec::new(),
            event_bytes: 0,
            report_due: None,
            last_report: now,
            reports: 0,
            acknowledged: 0,
            sent: VecDeque::new(),
            asides: VecDeque::new(),
            epoch: now,
            last_ping: now,
            confirmed: now,
        }
    }

    pub fn set_connected(&mut self, connected: bool) {
        self.phase = if connected { Phase::Connected } else { Phase::Down };
        self.asides.clear();
        self.rewind();
    }

    pub fn welcomed(&mut self, worker: WorkerId) {
        self.worker = Some(worker);
        self.phase = Phase::Welcomed;
        self.confirmed = self.last_ping;
    }

    pub fn pong(&mut self, sent_us: u64) {
        self.confirmed = self.confirmed.max(self.epoch + Duration::from_micros(sent_us));
    }

    pub fn acknowledge(&mut self, report: u64) {
        while self.acknowledged < report.min(self.reports) {
            self.acknowledged += 1;
            self.backlog.pop();
            self.sent.pop_front();
        }
    }

    pub fn rewind(&mut self) {
        self.sent.clear();
    }

    pub fn lease_end(&self) -> Option<Instant> {
        self.profile.lease.map(|lease| self.confirmed + lease)
    }

    /// The number of the report that has the last event, or will have it.
    pub fn newest_report(&self) -> u64 {
        self.reports + u64::from(!self.events.is_empty())
    }

    pub fn is_acknowledged(&self, report: u64) -> bool {
        self.acknowledged >= report
    }

    pub fn is_settled(&self) -> bool {
        self.events.is_empty() && self.acknowledged == self.reports
    }

    pub fn record(&mut self, event: Event, now: Instant) {
        self.event_bytes += EVENT_BYTES
            + if let Event::Output(.., bytes) | Event::Result(_, bytes) | Event::Answered(.., bytes) = &event
            {
                bytes.len()
            } else {
                0
            };
        self.events.push(event);
        self.report_due.get_or_insert(self.last_report + REPORT_INTERVAL);
        if self.event_bytes >= REPORT_BYTES {
            self.close_report(now);
        }
    }

    pub fn send_aside(&mut self, message: &ToServer) {
        self.asides.push_back(encode(message));
        self.asides.drain(..self.asides.len().saturating_sub(MOST_ASIDES));
    }

    /// Has what is recorded go out at once.
    pub fn hurry(&mut self) {
        self.report_due = self.report_due.map(|_| self.last_report);
    }

    fn close_report(&mut self, now: Instant) {
        self.reports += 1;
        self.backlog.push(encode(&ToServer::Report(self.reports, std::mem::take(&mut self.events))));
        (self.event_bytes, self.report_due, self.last_report) = (0, None, now);
    }

    fn may_send_report(&self) -> bool {
        self.acknowledged + (self.sent.len() as u64) < self.reports
            && self.sent.iter().sum::<usize>() < WINDOW_BYTES
    }

    fn ping_due(&self) -> Option<Instant> {
        self.profile.ping_interval().map(|interval| self.last_ping + interval)
    }

    /// When [`Self::poll_transmit`] next has something.
    pub fn transmit_due(&self) -> Option<Instant> {
        match self.phase {
            Phase::Down | Phase::HelloSent => None,
            Phase::Connected => Some(self.epoch),
            Phase::Welcomed if self.may_send_report() || !self.asides.is_empty() => Some(self.epoch),
            Phase::Welcomed => self.report_due.into_iter().chain(self.ping_due()).min(),
        }
    }

    pub fn poll_transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        if self.transmit_due()? > now {
            return None;
        }
        if self.phase == Phase::Connected {
            (self.phase, self.last_ping) = (Phase::HelloSent, now);
            self.connections += 1;
            let hello = Hello {
                profile: self.profile.clone(),
                worker: self.worker,
                connection: self.connections,
                last_loan: self.last_loan,
                seats: std::mem::take(&mut self.seats),
            };
            return Some(encode(&ToServer::Hello(Box::new(hello))));
        }
        if self.ping_due().is_some_and(|due| due <= now) {
            self.last_ping = now;
            return Some(encode(&ToServer::Ping((now - self.epoch).as_micros() as u64)));
        }
        if let Some(aside) = self.asides.pop_front() {
            return Some(aside);
        }
        if self.report_due.is_some_and(|due| due <= now) {
            self.close_report(now);
        }
        let report = self.may_send_report().then(|| self.backlog.get(self.sent.len()))??;
        self.sent.push_back(report.len());
        Some(report)
    }
}
