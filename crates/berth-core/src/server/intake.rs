//! Keeping reports within the room that a commit has.
//!
//! A connection is always read, or its pings would wait too. So a report that finds no room is dropped,
//! with all that its worker sends after it. Such workers are asked to send again in turn, as many at a
//! time as one commit takes. Were all asked at once, nearly all would be dropped again.

use super::{Server, Session};

/// What may wait in memory for the next commit.
const MAX_PENDING_BYTES: usize = 4 << 20;
/// Events take about this many times their size on the wire once they are in memory.
const SWELLING: usize = 4;

impl Server {
    /// Of the reports that wait for the next commit.
    pub fn pending_bytes(&self) -> usize {
        self.next_commit.bytes()
    }

    /// Whether a report of this size would be taken. If not, the driver need neither decode it nor hand it in.
    pub fn admits_report(&mut self, session: Session, number: u64, bytes: usize) -> bool {
        let Some(worker) = self.peers.on_session(session) else { return false };
        let peer = &mut self.peers[&worker];
        let next = peer.marks.last_report + 1;
        if number == next && self.next_commit.bytes() <= MAX_PENDING_BYTES {
            return true;
        }
        if number < next {
            // It has missed an acknowledgement.
            self.peers.with_new_marks(worker).unacknowledged = None;
        } else if let Some(dropped) = &mut peer.dropped_bytes {
            *dropped += bytes;
        } else if number == next {
            peer.dropped_bytes = Some(bytes);
            self.next_commit.turned_away.push_back(worker);
        }
        false
    }

    /// The connections on which reports may come again, now that a commit has made room.
    pub(super) fn invite_turned_away(&mut self) -> Vec<Session> {
        let (mut invited, mut expected_bytes) = (Vec::new(), 0);
        while let Some(worker) =
            self.next_commit.turned_away.pop_front_if(|_| expected_bytes < MAX_PENDING_BYTES)
        {
            let Some(peer) = self.peers.get_mut(&worker) else { continue };
            let Some(dropped) = peer.dropped_bytes.take() else { continue };
            expected_bytes += dropped * SWELLING;
            invited.extend(peer.session);
        }
        invited
    }
}
