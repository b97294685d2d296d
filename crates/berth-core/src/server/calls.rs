//! What the server does for tasks that are calls: it passes their answers on, and has their interpreters ended.

use std::collections::{BTreeMap, BTreeSet};

use super::Server;
use super::records::{Commit, Outgoing};
use crate::protocol::{Ticket, ToWorker};
use crate::{Bytes, JobId, Outcome, Usage, WorkerId};

/// The workers that have held calls of each unfinished job.
pub(super) type Hosts = BTreeMap<JobId, BTreeSet<WorkerId>>;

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

    pub(super) fn dismiss_interpreters(&mut self, commit: &mut Commit) {
        for job in &commit.ended {
            let hosts = self.hosts.remove(job).into_iter().flatten();
            let sessions = hosts.filter_map(|worker| self.peers.get(&worker)?.session);
            commit
                .messages
                .extend(sessions.map(|session| (session, Outgoing::Message(ToWorker::JobOver(*job)))));
        }
    }
}
