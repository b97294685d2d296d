//! What the server does for tasks that are calls: it passes their answers on, and has their interpreters ended.

use super::Server;
use super::records::{Commit, Outgoing};
use crate::job::Calls;
use crate::protocol::{Ticket, ToWorker};
use crate::{Bytes, Outcome, Usage, WorkerId};

impl Server {
    /// Only the answer of a task's last attempt is kept.
    pub(super) fn handle_answered(
        &mut self,
        worker: WorkerId,
        ticket: Ticket,
        (outcome, usage): (Outcome, Usage),
        answer: Bytes,
    ) {
        let before = self.next_commit.attempts().len();
        self.handle_finished(worker, ticket, outcome, Some(usage));
        if let Some(record) = self.next_commit.attempts().get(before).filter(|record| record.state.is_final())
        {
            self.next_commit.add_answer(record.id, answer);
        }
    }

    /// After a restart it is not known which workers have some, so all are told.
    pub(super) fn dismiss_interpreters(&mut self, commit: &mut Commit) {
        for job in commit.ended.iter().filter(|job| self.with_calls.remove(job)) {
            let able =
                self.peers.values().filter(|peer| peer.record.profile.protocol >= Some(Calls::PROTOCOL));
            let message = |session| (session, Outgoing::Message(ToWorker::JobOver(*job)));
            commit.messages.extend(able.filter_map(|peer| peer.session).map(message));
        }
    }
}
