//! The workers that have not ended, and their connections.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Index, IndexMut};

use super::peer::Peer;
use super::records::{Commit, Outgoing, Session};
use crate::WorkerId;
use crate::protocol::ToWorker;

/// Sending an acknowledgement costs a server more than a result does. So a worker that has only started and finished
/// tasks, and can wait, gets one for so many events.
const EVENTS_PER_ACKNOWLEDGEMENT: usize = 64;

/// It reads as a map. Indexing is for a worker that must be there.
pub(super) struct Roster {
    peers: BTreeMap<WorkerId, Peer>,
    sessions: BTreeMap<Session, WorkerId>,
    tokens: BTreeMap<u64, WorkerId>,
    last_id: WorkerId,
    changed_records: BTreeSet<WorkerId>,
    changed_marks: BTreeSet<WorkerId>,
}

impl Deref for Roster {
    type Target = BTreeMap<WorkerId, Peer>;

    fn deref(&self) -> &Self::Target {
        &self.peers
    }
}

impl Index<&WorkerId> for Roster {
    type Output = Peer;

    fn index(&self, worker: &WorkerId) -> &Peer {
        &self.peers[worker]
    }
}

impl IndexMut<&WorkerId> for Roster {
    fn index_mut(&mut self, worker: &WorkerId) -> &mut Peer {
        self.peers.get_mut(worker).expect("only workers that have not ended are referred to")
    }
}

impl Roster {
    pub fn new(last_id: WorkerId) -> Self {
        let (changed_records, changed_marks) = Default::default();
        Self {
            peers: BTreeMap::new(),
            sessions: BTreeMap::new(),
            tokens: BTreeMap::new(),
            last_id,
            changed_records,
            changed_marks,
        }
    }

    pub fn restore(&mut self, worker: WorkerId, peer: Peer) {
        self.tokens.insert(peer.record.profile.token, worker);
        self.peers.insert(worker, peer);
    }

    pub fn enrol(&mut self, peer: Peer) -> WorkerId {
        self.last_id.0 += 1;
        self.restore(self.last_id, peer);
        self.changed_records.insert(self.last_id);
        self.last_id
    }

    pub fn remove(&mut self, worker: WorkerId) -> Peer {
        let peer = self.peers.remove(&worker).expect("a worker ends once");
        peer.session.and_then(|session| self.sessions.remove(&session));
        self.tokens.remove(&peer.record.profile.token);
        peer
    }

    pub fn get_mut(&mut self, worker: &WorkerId) -> Option<&mut Peer> {
        self.peers.get_mut(worker)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.peers.values_mut()
    }

    /// The new connection replaces any earlier one.
    pub fn connect(&mut self, worker: WorkerId, session: Session) {
        self[&worker].session.replace(session).and_then(|old| self.sessions.remove(&old));
        self.sessions.insert(session, worker);
        self.with_new_marks(worker).unacknowledged = None;
    }

    pub fn disconnect(&mut self, session: Session) {
        if let Some(worker) = self.sessions.remove(&session) {
            self[&worker].session = None;
        }
    }

    pub fn connected(&self) -> usize {
        self.sessions.len()
    }

    pub fn on_session(&self, session: Session) -> Option<WorkerId> {
        self.sessions.get(&session).copied()
    }

    pub fn with_token(&self, token: u64) -> Option<WorkerId> {
        self.tokens.get(&token).copied()
    }

    /// For changing its record, which then goes into the next commit.
    pub fn with_new_record(&mut self, worker: WorkerId) -> &mut Peer {
        self.changed_records.insert(worker);
        &mut self[&worker]
    }

    /// The same for its marks. The commit also acknowledges its last report, if that is due.
    pub fn with_new_marks(&mut self, worker: WorkerId) -> &mut Peer {
        self.changed_marks.insert(worker);
        &mut self[&worker]
    }

    pub fn has_changes(&self) -> bool {
        !self.changed_records.is_empty() || !self.changed_marks.is_empty()
    }

    /// Those that have ended meanwhile are in the commit already.
    pub fn add_changes_to(&mut self, commit: &mut Commit) {
        for worker in std::mem::take(&mut self.changed_records) {
            commit.workers.extend(self.peers.get(&worker).map(|peer| (worker, peer.record.clone())));
        }
        for worker in std::mem::take(&mut self.changed_marks) {
            let Some(peer) = self.peers.get_mut(&worker) else { continue };
            commit.marks.push((worker, peer.marks));
            if peer.unacknowledged.is_some_and(|events| events < EVENTS_PER_ACKNOWLEDGEMENT) {
                continue;
            }
            peer.unacknowledged = Some(0);
            let ack = Outgoing::Message(ToWorker::Ack(peer.marks.last_report));
            commit.messages.extend(peer.session.map(|session| (session, ack)));
        }
    }
}
