//! The loop that takes the state machine's commits to disk and then sends their messages.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use berth_core::protocol::ToWorker;
use berth_core::server::{AttemptRecord, Commit, Outgoing, Output, Session, WorkerRecord};
use berth_core::watch::{Fault, Findings};
use berth_core::{Counts, JobId, State, WorkerId};
use tracing::{Level, debug, debug_span};

use super::workers::{Deferred, Parcel};
use super::{Committed, Notice, Shared, Stop, changes, off_loop, surveys};
use crate::{Error, Store};

/// Between tries to write to a disk that is full or gone.
const RETRY: Duration = Duration::from_millis(500);

/// With so much output unacknowledged, workers stop taking more from their tasks.
const HELD_UP_BYTES: usize = 1 << 20;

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
            let commit = core.poll_commit(now);
            std::iter::from_fn(|| core.poll_survey()).for_each(|survey| surveys::begin(shared, survey));
            core.poll_rerun().map(|job| tokio::spawn(changes::rerun(shared.clone(), job)));
            (commit, core.poll_timeout())
        };
        let Some(mut commit) = commit else {
            drop(store);
            match alarm {
                Some(alarm) => _ = tokio::time::timeout_at(alarm.into(), shared.has_input.notified()).await,
                None => shared.has_input.notified().await,
            }
            continue;
        };
        shared.commits.send_modify(|(begun, _)| *begun += 1);

        let mut store = store;
        let parcels = loop {
            let ours = shared.clone();
            let (lock, (same, written)) = off_loop(store, move |store| {
                let written = write(store, &mut commit, &ours).map(|()| parcels(store, &mut commit));
                (commit, written)
            })
            .await?;
            commit = same;
            match written {
                Ok(parcels) => {
                    shared.core().handle_committed();
                    lock.has_new_finish.take().then(|| shared.finishes.send_replace(true));
                    break parcels?;
                }
                Err(fatal) if fatal.is_fatal() => return Err(fatal),
                Err(trouble) => report(shared, &trouble, &commit),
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

/// Output that may be dropped when there is no room for it, so that its tasks can end.
#[derive(Default)]
pub(super) struct Expendable {
    pub is_all: bool,
    /// Those that are being cancelled.
    pub jobs: BTreeSet<JobId>,
}

fn write(store: &mut Store, commit: &mut Commit, shared: &Shared) -> Result<(), Error> {
    let mut output: Vec<&Output> =
        commit.announcements.iter().chain(&commit.output).filter(|_| !shared.config.discard_output).collect();
    let Err(error) = store.commit(commit, &output) else { return Ok(()) };
    let expendable = shared.expendable.lock();
    if !matches!(error, Error::Full(_)) || (!expendable.is_all && expendable.jobs.is_empty()) {
        return Err(error);
    }
    let dropped = output.extract_if(.., |piece| expendable.is_all || expendable.jobs.contains(&piece.id.job));
    let lost = BTreeSet::from_iter(dropped.map(|piece| (piece.id.job, piece.id.index, piece.id.attempt)));
    drop(expendable);
    // Under no worker's name, so that no worker's next word on the attempt replaces it.
    let finding = |(job, index, attempt)| {
        (WorkerId(0), Findings { job, index, attempt, all: vec![Fault::OutputLost.into()] })
    };
    let count = commit.findings.len();
    commit.findings.extend(lost.into_iter().map(finding));
    store.reserve.spend();
    store.commit(commit, &output).inspect_err(|_| commit.findings.truncate(count))
}

fn parcels(store: &Store, commit: &mut Commit) -> Result<Vec<(Session, Parcel)>, Error> {
    let parcels = commit.messages.drain(..).map(|(session, outgoing)| match outgoing {
        Outgoing::Loan(loan) => {
            store.complete(loan).map(|(lend, job)| (session, Parcel::Lend(Box::new(lend), job)))
        }
        Outgoing::Message(message) => Ok((session, Parcel::Message(message))),
    });
    parcels.collect()
}

fn report(shared: &Shared, trouble: &Error, commit: &Commit) {
    if shared.trouble.send_replace(Some(trouble.to_string())).is_none() {
        tracing::warn!("{trouble}; results are kept in memory until it can be written again");
    }
    let (running, waiting_bytes) = {
        let core = shared.core();
        (core.counts()[State::Running], core.pending_bytes())
    };
    let is_held_up =
        waiting_bytes + commit.output.iter().map(|piece| piece.bytes.len()).sum::<usize>() >= HELD_UP_BYTES;
    shared.notify(Notice::Trouble { why: trouble.to_string(), is_stalled: running == 0 || is_held_up });
}

fn log(jobs: &[(JobId, Counts)], workers: &[(WorkerId, WorkerRecord)], attempts: &[AttemptRecord]) {
    for (worker, WorkerRecord { profile, leaving, end, .. }) in workers {
        let _span = debug_span!("worker", id = worker.0).entered();
        debug!(host = profile.host, cpus = %profile.cpus, ?leaving, ?end, "stored");
    }
    for AttemptRecord { id, worker, state, outcome, .. } in attempts {
        let _span =
            debug_span!("task", job = id.job.0, index = id.index, attempt = id.attempt, worker = worker.0)
                .entered();
        debug!(state = state.name(), ?outcome, "stored");
    }
    for (job, counts) in jobs {
        debug_span!("job", id = job.0).in_scope(|| debug!(unfinished = counts.unfinished(), "stored"));
    }
}

fn announce(
    shared: &Shared,
    Commit { jobs, ended, additions, verdicts, workers, attempts, output, announcements, .. }: Commit,
    parcels: Vec<(Session, Parcel)>,
) {
    if tracing::enabled!(Level::DEBUG) {
        log(&jobs, &workers, &attempts);
    }
    for (worker, record) in
        workers.iter().filter(|(_, record)| record.leaving.is_none() && record.end.is_none())
    {
        record
            .sickness
            .iter()
            .for_each(|sickness| tracing::warn!("worker {worker} on {} {sickness}", record.profile.host));
    }
    let mut acknowledgements = Deferred::default();
    for (session, parcel) in parcels {
        let Some(outbox) = shared.outbox(session) else { continue };
        if let Parcel::Lend(lend, _) = &parcel {
            debug!(job = lend.loan.step.job.0, indexes = ?lend.loan.indexes, worker = shared.core().worker_of(session).map(|id| id.0), "lent");
        }
        match parcel {
            // `Resend` stays behind its `Ack`, or the worker would send again what is acknowledged.
            Parcel::Message(ToWorker::Ack(_) | ToWorker::Resend) => acknowledgements.0.push((outbox, parcel)),
            _ => outbox.post(parcel),
        }
    }
    let finished = attempts.iter().filter(|attempt| attempt.state.is_final()).count();
    shared.samples.ended.fetch_add(finished as u64, Ordering::Relaxed);
    ended.iter().for_each(|job| _ = shared.expendable.lock().jobs.remove(job));
    ended.iter().for_each(|job| shared.surveys.forget(*job));
    shared.notify(Notice::Committed(Committed {
        jobs,
        ended,
        additions,
        verdicts,
        workers,
        attempts,
        output,
        announcements,
        _acknowledgements: acknowledgements,
    }));
    shared.commits.send_modify(|(_, ended)| *ended += 1);
}
