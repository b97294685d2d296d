//! Holding a subscriber's question until there is news for it.

use std::time::Duration;

use berth_core::JobId;
use berth_wire::api::{Query, Response};
use berth_wire::events::{self, Filter, Topic};
use tokio::time::{Instant, timeout_at};

use super::Shared;
use crate::Error;

/// An empty answer after this shows both sides that the other is there.
const LONGEST_WAIT: Duration = Duration::from_secs(20);

pub(super) async fn next(shared: &Shared, mut query: events::Query) -> Result<Response, Error> {
    let (mut recent, deadline) =
        (shared.events.clone(), Instant::now() + Duration::from_millis(query.wait_ms).min(LONGEST_WAIT));
    loop {
        let page = {
            let recent = recent.borrow_and_update();
            recent.page(*query.after.get_or_insert(recent.latest()), &query.filter)
        };
        let Some(page) = page else {
            return shared.with_store(|store| store.answer(Query::Events(query))).await;
        };
        if !page.events.is_empty() || query.wait_ms == 0 {
            return Ok(Response::Events(page));
        } else if !matches!(timeout_at(deadline, recent.changed()).await, Ok(Ok(()))) {
            tracing::debug!("has waited in vain");
            return Ok(Response::Events(page));
        }
        query.after = Some(page.cursor);
    }
}

/// For clients of protocol 1. It takes the cursor before it looks, so an end in between is not missed.
pub(super) async fn wait(shared: &Shared, job: JobId, wait_ms: u64) -> Result<Response, Error> {
    let (after, summary) =
        (Some(shared.events.borrow().latest()), || shared.with_store(move |store| store.summary(job)));
    if !summary().await?.is_finished() {
        next(
            shared,
            events::Query { after, filter: Filter { jobs: vec![job], topics: vec![Topic::Ends] }, wait_ms },
        )
        .await?;
    }
    Ok(Response::Jobs(vec![summary().await?]))
}
