//! Ctrl-Z on a run. Its server is stopped too, so the lease does not run: stopped tasks do no harm, and they
//! go on only under a lease that holds.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Exit, Worker};
use crate::protocol::{Leave, ToServer};

/// After this, the run is taken to have been killed.
const LONGEST: Duration = Duration::from_secs(7 * 86_400);

pub(super) struct Pause {
    since: Instant,
    pub is_over: bool,
}

impl<B: Backlog> Worker<B> {
    pub(super) fn handle_pause(&mut self, is_paused: bool, now: Instant) {
        self.handle_timeout(now);
        match &mut self.pause {
            Some(pause) => pause.is_over = !is_paused,
            None if is_paused && self.leaving < Some(Leave::Stop) && self.abandoned.is_none() => {
                self.pause = Some(Pause { since: now, is_over: false });
                self.actions.extend(self.running.keys().map(|ticket| Action::Pause(*ticket, true)));
            }
            None => {}
        }
        is_paused.then(|| self.link.send_aside(&ToServer::Paused));
    }

    pub(super) fn lease_end(&self) -> Option<Instant> {
        self.link.lease_end().map(|end| self.pause.as_ref().map_or(end, |pause| pause.since + LONGEST))
    }

    fn has_lease(&self, now: Instant) -> bool {
        self.link.lease_end().is_none_or(|end| now < end)
    }

    pub(super) fn go_on_if_due(&mut self, now: Instant) {
        if self.pause.as_ref().is_some_and(|pause| pause.is_over) && self.has_lease(now) {
            self.go_on(now);
        }
    }

    /// Without a lease the tasks may be running elsewhere by now, so they get no grace.
    pub(super) fn end_pause_to_stop(&mut self, now: Instant) {
        match self.pause {
            Some(_) if !self.has_lease(now) => self.abandon(Exit::Unreachable, Duration::ZERO, now),
            _ => self.go_on(now),
        }
    }

    fn go_on(&mut self, now: Instant) {
        let Some(Pause { since, .. }) = self.pause.take() else { return };
        self.warnings
            .values_mut()
            .for_each(|warning| warning.time_limit = warning.time_limit.map(|limit| limit + (now - since)));
        self.actions.extend(self.running.keys().map(|ticket| Action::Pause(*ticket, false)));
    }
}
