//! Hearing of changes without asking again and again.

use std::time::Duration;

use berth_wire::api::{Query, Response};
use berth_wire::events::{self, Cursor, Event, Filter};

use crate::error::{Error, Result, answer};
use crate::folder::Folder;

/// How often a server of protocol 1, which has no events, is looked at.
const POLL: Duration = Duration::from_millis(100);

/// A place in a state folder's events. It holds nothing on the server, and outlasts any connection.
pub struct Subscription {
    filter: Filter,
    /// None until a server that has events has told us where they end.
    cursor: Option<Cursor>,
}

impl Subscription {
    /// To all events after this one. [`Folder::subscribe`] starts at the present.
    pub fn after(cursor: Cursor, filter: Filter) -> Self {
        Self::new(Some(cursor), filter)
    }

    fn new(cursor: Option<Cursor>, mut filter: Filter) -> Self {
        filter.jobs.sort();
        Self { filter, cursor }
    }
}

#[derive(Default)]
pub struct Update {
    pub events: Vec<Event>,
    /// Whether more of them are stored already.
    pub has_more: bool,
    /// Whether things may have changed that no event tells of: the server is an older Berth, or it
    /// has been away, and a damaged store may have been salvaged meanwhile.
    pub may_be_incomplete: bool,
}

impl Update {
    /// Whether it is worth looking again.
    pub fn has_news(&self) -> bool {
        !self.events.is_empty() || self.may_be_incomplete
    }
}

impl Folder {
    /// To what happens from now on.
    pub fn subscribe(&mut self, filter: Filter) -> Result<Subscription> {
        let mut subscription = Subscription::new(None, filter);
        self.stored_events(&mut subscription)?;
        Ok(subscription)
    }

    /// The next page of events, without waiting.
    pub fn stored_events(&mut self, subscription: &mut Subscription) -> Result<Update> {
        self.events(subscription, Duration::ZERO)
    }

    /// Returns as soon as there are events, after `most`, or after some seconds in which there were none.
    /// If no server runs and none is to be expected, that is an [`Error::NoServer`].
    pub fn await_events(&mut self, subscription: &mut Subscription, most: Duration) -> Result<Update> {
        let update = self.events(subscription, most)?;
        if self.protocol() == Some(1) {
            std::thread::sleep(POLL.min(most));
        } else if !(self.is_live() || update.has_news() || update.has_more) {
            self.reconnect()?;
            let update = self.stored_events(subscription)?;
            return match self.is_live() || update.has_news() || update.has_more {
                true => Ok(Update { may_be_incomplete: true, ..update }),
                false => Err(Error::NoServer(self.path.clone())),
            };
        }
        Ok(update)
    }

    fn events(
        &mut self,
        Subscription { filter, cursor }: &mut Subscription,
        most: Duration,
    ) -> Result<Update> {
        let (after, outages) = (*cursor, self.outages);
        let wait_ms = after.map_or(0, |_| most.as_millis().try_into().unwrap_or(u64::MAX));
        let query = Query::Events(events::Query { after, filter: filter.clone(), wait_ms });
        let Some(response) = self.read_if_understood(query)? else {
            return Ok(Update { may_be_incomplete: true, ..Update::default() });
        };
        let page = answer!(response, Response::Events(page) => page);
        *cursor = Some(page.cursor);
        let may_be_incomplete = after.is_none() || self.outages != outages;
        Ok(Update { events: page.events, has_more: page.has_more, may_be_incomplete })
    }
}
