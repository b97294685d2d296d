//! `berth events`

use std::collections::BTreeSet;
use std::time::Duration;

use berth_client::events::{Cursor, Filter, Topic};
use berth_client::{Error, Subscription, json};
use berth_core::JobId;
use clap::Args;

use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::Selection;
use crate::show;

#[derive(Args)]
pub struct Events {
    /// Only those of these jobs: an id, a range or `last` [default: all, and those of workers]
    job: Option<Selection>,
    /// Go on as they happen, until the jobs have finished or the server has stopped
    #[arg(long, short)]
    follow: bool,
    /// Only those after the one with this cursor
    #[arg(long, value_name = "CURSOR", default_value_t = 0, hide_default_value = true)]
    after: u64,
}

impl Events {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let mut folder = global.open()?;
        if folder.protocol() == Some(1) {
            refuse!(
                "the server is an older Berth, which records no events; restart it with `berth server stop --keep-workers` and `berth server start`"
            );
        }
        let jobs = folder.jobs(&Vec::from_iter(self.job.filter(|job| *job != Selection::All)))?;
        let ids: Vec<JobId> = jobs.iter().map(|job| job.id).collect();
        let filter = Filter { jobs: ids.clone(), topics: Vec::new() };
        let mut subscription = Subscription::after(Cursor(self.after), filter);
        // A job may be retried after an end, so the store and not an event says whether it is over.
        let mut unfinished =
            BTreeSet::from_iter(jobs.iter().filter(|job| !job.is_finished()).map(|job| job.id));
        loop {
            let waits = self.follow && (ids.is_empty() || !unfinished.is_empty());
            let update = match waits {
                true => folder.await_events(&mut subscription, Duration::MAX),
                false => folder.stored_events(&mut subscription),
            };
            let update = match update {
                Err(Error::NoServer(_)) if ids.is_empty() => return Ok(SUCCESS),
                update => update?,
            };
            update.events.iter().try_for_each(|event| show::json(json::Event::from(event)))?;
            let ends = update
                .events
                .iter()
                .filter(|event| event.news.topic() == Topic::Ends)
                .filter_map(|event| event.job);
            let doubtful = if update.may_be_incomplete { unfinished.clone() } else { ends.collect() };
            for id in doubtful {
                if unfinished.contains(&id) && folder.find_job(id)?.is_none_or(|job| job.is_finished()) {
                    unfinished.remove(&id);
                }
            }
            if !(waits || update.has_more) {
                return Ok(SUCCESS);
            }
        }
    }
}
