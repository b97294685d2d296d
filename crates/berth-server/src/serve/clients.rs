//! A client's connection. A change is confirmed only when it is on disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use berth_core::job::{Amendment, Job, Launcher, Outline, Step};
use berth_core::server::{Obstacle, Server, WorkerEnd};
use berth_core::{State, WorkerId, encode};
use berth_host::identity;
use berth_wire::alloc;
use berth_wire::api::{Brief, JobSummary, Query, Request, Response, Status};
use tracing::{Instrument, debug, debug_span};

use super::peer::Peer;
use super::{Admission, Shared, Stop, changes, events};
use crate::{Error, Store, Upload};

/// So that the connections of clients on hosts that have died do not add up over weeks.
const IDLE_TIME: Duration = Duration::from_secs(24 * 3600);

/// The job that a client is in the middle of submitting.
#[derive(Default)]
struct Draft {
    outline: Outline,
    upload: Option<Upload>,
    /// The last batch, which is stored while the client sends the next.
    staging: Option<tokio::task::JoinHandle<Result<(), Error>>>,
}

impl Draft {
    fn add(&mut self, steps: &[Step]) -> Result<(), Error> {
        steps.iter().try_for_each(|step| self.outline.push(step)).map_err(Error::Refused)
    }

    async fn settle(&mut self) -> Result<(), Error> {
        let Some(staging) = self.staging.take() else { return Ok(()) };
        staging.await.map_err(|error| Error::System(error.into()))?
    }

    async fn discard(mut self, shared: &Shared) {
        let _ = self.settle().await;
        if let Some(upload) = self.upload {
            // If it fails, the next server to open the store sees to it.
            let _ = shared.with_store(move |store| store.discard(upload)).await;
        }
    }
}

/// A client that may not wait here for news is answered at once, and has to connect again.
pub(super) async fn converse(shared: Arc<Shared>, peer: Peer, may_wait: bool) {
    static CLIENTS: AtomicU64 = AtomicU64::new(1);
    let span = debug_span!("client", number = CLIENTS.fetch_add(1, Ordering::Relaxed));
    let Peer { mut reader, mut writer, protocol } = peer;
    let (mut draft, mut is_last) = (Draft::default(), false);
    while !is_last {
        let response = match tokio::time::timeout(IDLE_TIME, reader.receive()).await {
            Ok(Ok(mut request)) => {
                span.in_scope(|| debug!("asks {}", Brief(&request)));
                is_last = !may_wait && cancel_wait(&mut request);
                let answer = answer(&shared, request, &mut draft).instrument(span.clone()).await;
                // What was staged of a job that is refused must not become part of the next.
                if let Err(error) = &answer {
                    span.in_scope(|| debug!("is refused: {error}"));
                    std::mem::take(&mut draft).discard(&shared).await;
                }
                answer.map_or_else(Response::from, |response| for_protocol(protocol, response))
            }
            Ok(Err(error @ berth_wire::Error::Malformed(_))) => {
                Response::Failed(format!("the server says: {error}"))
            }
            _ => break,
        };
        if writer.send(&[encode(&response)]).await.is_err() {
            break;
        }
    }
    draft.discard(&shared).await;
}

/// Tells whether it had one.
fn cancel_wait(request: &mut Request) -> bool {
    match request {
        Request::Wait(_, wait_ms) => std::mem::take(wait_ms) > 0,
        Request::Read(Query::Events(query)) => std::mem::take(&mut query.wait_ms) > 0,
        _ => false,
    }
}

/// An older client could not read a message with a finding, a launcher or an obstacle that it does not know.
fn for_protocol(protocol: u16, mut response: Response) -> Response {
    match &mut response {
        Response::Task(task) => {
            task.findings.retain(|found| found.finding.kind().protocol() <= protocol);
            let launchers = task.layout.iter_mut().map(|layout| &mut layout.lead.launcher);
            launchers
                .filter(|launcher| !launcher.is_foreign() && protocol < Launcher::BUILTIN_PROTOCOL)
                .for_each(|launcher| *launcher = Launcher::None);
        }
        Response::Findings(tallies) => {
            tallies.retain(|tally| tally.example.finding.kind().protocol() <= protocol)
        }
        Response::Why(Some(obstacle @ Obstacle::Suspect(_))) if protocol < 5 => *obstacle = Obstacle::Queued,
        Response::Why(Some(obstacle @ (Obstacle::Held(_) | Obstacle::Leader(..)))) if protocol < 3 => {
            *obstacle = Obstacle::Queued
        }
        _ => {}
    }
    response
}

async fn answer(shared: &Shared, request: Request, draft: &mut Draft) -> Result<Response, Error> {
    let adds_work = matches!(
        request,
        Request::Stage(..)
            | Request::Submit(..)
            | Request::Retry(_)
            | Request::RetryTasks(..)
            | Request::Add(..)
            | Request::Alloc(alloc::Request::Add(_))
    );
    if let Some(why) = shared.trouble.borrow().clone().filter(|_| adds_work) {
        return Err(Error::Unwritable(format!("{why}; `berth job forget` makes room")));
    }
    match request {
        Request::Status => return Ok(Response::Status(status(shared))),
        Request::Wait(job, most_ms) => return events::wait(shared, job, most_ms).await,
        Request::Read(Query::Events(query)) => return events::next(shared, query).await,
        Request::Why(job, index) => {
            return Ok(Response::Why(shared.core().obstacle(job, index, Instant::now())));
        }
        Request::Prediction(job, index) => {
            return Ok(Response::Prediction(shared.core().prediction(job, index, Instant::now())));
        }
        Request::BindingQuery(tasks, from) => {
            return Ok(Response::Bindings(super::bindings::at(shared, tasks, from).await));
        }
        Request::Read(Query::History(query)) => {
            return Ok(Response::History(Box::new(super::samples::history(shared, query).await?)));
        }
        Request::Read(query) => return read(shared, query).await,
        Request::Alloc(request) => return super::alloc::answer(shared, request).await.map(Response::Alloc),
        Request::Submit(job, steps) => return submit(shared, *job, steps, draft).await,
        Request::Stop(with_workers) => {
            shared.stop(if with_workers { Stop::WithWorkers } else { Stop::KeepingWorkers })
        }
        Request::Stage(steps, entries) => {
            let (first, upload) = (draft.outline.step_count(), *draft.upload.get_or_insert(Upload::new()?));
            draft.add(&steps)?;
            draft.settle().await?;
            let store = shared.lock_store().await;
            draft.staging =
                Some(tokio::task::spawn_blocking(move || store.stage(upload, first, &steps, &entries)));
        }
        Request::Cancel(jobs) => {
            let open =
                shared.tell(|core, _| Vec::from_iter(jobs.into_iter().filter(|job| core.cancel_job(*job))));
            shared.expendable.lock().jobs.extend(open);
            shared.settle().await.map_err(|why| Error::Unwritable(format!("{why}; it is cancelled once there is room, or once the other jobs that write output are cancelled too")))?;
        }
        Request::Retry(job) => {
            _ = changes::retry(shared, job, (0..u64::MAX).into(), &Amendment::default()).await?
        }
        Request::RetryTasks(job, tasks, amendment) => {
            return changes::retry(shared, job, tasks.ranges().collect(), &amendment).await;
        }
        Request::Withdraw(job, tasks) => {
            return changes::withdraw(shared, job, tasks.ranges().collect()).await;
        }
        Request::Change(job, change) => return changes::change(shared, job, change).await,
        Request::Add(job, steps, entries, has_own_ids) => {
            return changes::add(shared, job, (steps, entries, has_own_ids)).await;
        }
        Request::Forget(jobs) => changes::forget(shared, jobs).await?,
        Request::StopWorkers(workers, leave) => {
            on_workers(shared, workers, |core, worker, _| core.stop_worker(worker, leave)).await?
        }
        Request::GiveUpWorkers(workers) => {
            on_workers(shared, workers, |core, worker, now| core.end_worker(worker, WorkerEnd::GivenUp, now))
                .await?
        }
        Request::ResumeWorkers(workers) => {
            on_workers(shared, workers, |core, worker, _| core.resume_worker(worker)).await?
        }
        Request::WorkerDied(token) => shared.worker_died(token),
    }
    Ok(Response::Done)
}

async fn on_workers(
    shared: &Shared,
    workers: Vec<WorkerId>,
    act: impl Fn(&mut Server, WorkerId, Instant),
) -> Result<(), Error> {
    shared.tell(|core, now| workers.into_iter().for_each(|worker| act(core, worker, now)));
    shared.settle().await
}

fn status(shared: &Shared) -> Status {
    let core = shared.core();
    Status {
        host: identity::host(),
        pid: std::process::id(),
        addresses: shared.access.addresses.clone(),
        version: env!("CARGO_PKG_VERSION").into(),
        started_ms: shared.started_ms,
        workers: core
            .workers()
            .filter(|worker| worker.is_connected() && worker.record.leaving.is_none())
            .count() as u64,
        counts: core.counts(),
        trouble: shared.trouble.borrow().clone().or_else(|| shared.connections.trouble()),
    }
}

async fn submit(
    shared: &Shared,
    job: Job,
    last_steps: Vec<Step>,
    draft: &mut Draft,
) -> Result<Response, Error> {
    draft.add(&last_steps)?;
    draft.settle().await?;
    let outline = std::mem::take(&mut draft.outline);
    if shared.config.admission == Admission::None {
        return Err(Error::Refused(
            "this folder belongs to a `berth run`, which takes no further jobs".into(),
        ));
    }
    let warning = changes::too_large(shared, outline.terms().iter());
    if let (Some(what), Admission::OnlyWhatFits(instance)) = (&warning, shared.config.admission) {
        return Err(Error::Refused(format!("tasks ask for {what}, and {instance} gets no more")));
    }
    let upload = draft.upload.map_or_else(Upload::new, Ok)?;
    let insert = move |store: &mut Store| store.insert(&job, outline, &last_steps, upload, false);
    let id = changes::with_stored(shared, insert, |core, job| {
        core.add_job(&job);
        job.id
    })
    .await?;
    draft.upload = None;
    Ok(Response::Submitted(id, warning))
}

async fn read(shared: &Shared, query: Query) -> Result<Response, Error> {
    let mut response = shared.with_store(move |store| store.answer(query)).await?;
    if let Response::Jobs(jobs) = &mut response {
        let running = jobs.iter_mut().filter(|job| job.counts[State::Running] > 0);
        for job in running.take(JobSummary::MOST_ESTIMATED) {
            job.time_to_finish = shared.core().time_to_finish(job.id, Instant::now());
        }
    }
    if let Response::Stays(stays) = &mut response {
        super::sightings::bring_up_to_date(shared, stays);
    }
    if let Response::Workers(workers) = &mut response {
        let core = shared.core();
        let live: BTreeMap<WorkerId, _> = core.workers().map(|worker| (worker.id, worker)).collect();
        for (summary, live) in
            workers.iter_mut().filter_map(|summary| live.get(&summary.id).map(|live| (summary, live)))
        {
            (summary.connected, summary.running, summary.queued) =
                (live.is_connected(), live.running(), live.unstarted());
            summary.totals = shared.samples.totals(summary.id).filter(|_| summary.connected);
        }
    }
    Ok(response)
}
