//! The loop that takes the state machine's commits to disk and then sends their messages.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use berth_core::State;
use berth_core::protocol::ToWorker;
use berth_core::server::{Commit, Outgoing, Session};

use super::workers::{Deferred, Parcel};
use super::{Committed, Notice, Shared, Stop, off_loop};
use crate::{Error, Store};

/// Between tries to write to a disk that is full or gone.
const RETRY: Duration = Duration::from_millis(500);

pub(super) async fn run(shared: Arc<Shared>) {
    let Err(error) = commit_for_ever(&shared).await;
    shared.stop(Stop::Failed(error));
}

async fn commit_for_ever(shared: &Arc<Shared>) -> Result<std::convert::Infallible, Error> {
    loop {
        let store = shared.lock_store().await;
        let (commit, alarm) = {
            let (mut core, now) = (shared.core(), Instant::now());
            core.handle_timeout(now);
            (core.poll_commit(now), core.poll_timeout())
        };
        let Some(mut commit) = commit else {
            drop(store);
            match alarm {
                Some(alarm) => _ = tokio::time::timeout_at(alarm.into(), shared.stirred.notified()).await,
                None => shared.stirred.notified().await,
            }
            continue;
        };
        shared.commits.send_modify(|(begun, _)| *begun += 1);

        let (mut store, keep_output) = (store, !shared.config.discard_output);
        let parcels = loop {
            let (lock, (same, written)) = off_loop(store, move |store| {
                let written = write(store, &mut commit, keep_output);
                (commit, written)
            })
            .await?;
            commit = same;
            match written? {
                Ok(parcels) => {
                    shared.core().handle_committed();
                    break parcels;
                }
                Err(trouble) => report(shared, &trouble),
            }
            // Clients can read meanwhile.
            drop(lock);
            tokio::time::sleep(RETRY).await;
            store = shared.lock_store().await;
        };
        if shared.trouble.send_if_modified(|trouble| trouble.take().is_some()) {
            tracing::info!("the state folder can be written again");
        }
        announce(shared, commit, parcels);
    }
}

/// The outer error is fatal. After the inner one, the commit can be tried again.
fn write(
    store: &mut Store,
    commit: &mut Commit,
    keep_output: bool,
) -> Result<Result<Vec<(Session, Parcel)>, Error>, Error> {
    let output = commit.announcements.iter().chain(&commit.output).filter(|_| keep_output);
    match store.commit(commit, &output.collect::<Vec<_>>()) {
        Err(fatal @ (Error::Replaced | Error::Damaged(_))) => return Err(fatal),
        Err(trouble) => return Ok(Err(trouble)),
        Ok(()) => {}
    }
    let parcels = commit.messages.drain(..).map(|(session, outgoing)| match outgoing {
        Outgoing::Loan(loan) => {
            store.complete(loan).map(|(lend, job)| (session, Parcel::Lend(Box::new(lend), job)))
        }
        Outgoing::Message(message) => Ok((session, Parcel::Message(message))),
    });
    parcels.collect::<Result<_, _>>().map(Ok)
}

fn report(shared: &Shared, trouble: &Error) {
    if shared.trouble.send_replace(Some(trouble.to_string())).is_none() {
        tracing::warn!("{trouble}; results are kept in memory until it can be written again");
    }
    let running = shared.core().counts()[State::Running];
    shared.notify(Notice::Trouble(trouble.to_string(), running));
}

fn announce(
    shared: &Shared,
    Commit { jobs, workers, attempts, output, announcements, .. }: Commit,
    parcels: Vec<(Session, Parcel)>,
) {
    let mut acknowledgements = Deferred::default();
    for (session, parcel) in parcels {
        let Some(outbox) = shared.outbox(session) else { continue };
        match parcel {
            // `Resend` stays behind its `Ack`, or the worker would send again what is acknowledged.
            Parcel::Message(ToWorker::Ack(_) | ToWorker::Resend) => acknowledgements.0.push((outbox, parcel)),
            _ => outbox.post(parcel),
        }
    }
    let ended = attempts.iter().filter(|attempt| attempt.state.is_final()).count();
    shared.samples.ended.fetch_add(ended as u64, Ordering::Relaxed);
    for (job, _) in jobs.iter().filter(|(_, counts)| counts.unfinished() == 0) {
        // It fails when nobody waits.
        let _ = shared.ended_jobs.send(*job);
    }
    shared.notify(Notice::Committed(Committed {
        jobs,
        workers,
        attempts,
        output,
        announcements,
        _acknowledgements: acknowledgements,
    }));
    shared.commits.send_modify(|(_, ended)| *ended += 1);
}
