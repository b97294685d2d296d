//! Drives the [`Allocator`]: shows it the demand, writes its queues, and runs its commands.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_batch::submit::{self, Submitter};
use berth_core::JobId;
use berth_core::alloc::{Activity, Allocator, Answer, Command, Mode, QueueId, Spec};
use berth_wire::alloc::{Request, Response};
use tokio::sync::{Mutex, Notify, oneshot, watch};

use super::Shared;
use crate::{Error, Store, unix_ms};

/// How often the demand is looked at: several times within a worker's shortest stay.
const TICK: Duration = Duration::from_millis(250);
/// With very many workers or classes it is looked at less often, so that this takes a fiftieth of
/// the event loop's time.
const REST_PER_WORK: u32 = 50;
/// How long a stopping server waits for its pending allocations to be cancelled.
const STOP_PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Queues {
    /// Whoever changes it holds this until the change is on disk.
    allocator: Mutex<Allocator>,
    submitter: Submitter,
    has_input: Notify,
    /// Set after a round in which there was nothing to tell or ask the batch system.
    quiet: watch::Sender<bool>,
}

impl Queues {
    pub fn load(store: &Store) -> Result<Self, Error> {
        Ok(Self {
            allocator: Mutex::new(Allocator::new(store.queues()?)),
            submitter: Submitter::here(store.folder())?,
            has_input: Notify::new(),
            quiet: watch::Sender::new(true),
        })
    }
}

/// Batch commands may hang for a minute, so they get none of the store's few threads.
fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> impl Future<Output = Result<T, String>> {
    let (sender, receiver) = oneshot::channel();
    let thread = std::thread::Builder::new().name("batch".into()).spawn(move || _ = sender.send(work()));
    async move {
        thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        receiver.await.map_err(|error| error.to_string())
    }
}

pub(super) async fn run(shared: Arc<Shared>) {
    if shared.config.observer.is_some() {
        return;
    }
    let queues = &shared.queues;
    let (mut under_way, mut answer) = (None, None);
    loop {
        let mut allocator = queues.allocator.lock().await;
        let began = Instant::now();
        answer.take().into_iter().for_each(|answer| allocator.handle_answer(answer, unix_ms()));
        let is_dormant = allocator.is_dormant();
        if !is_dormant {
            let demand = shared.core().demand(began);
            allocator.handle_demand(&demand, unix_ms());
        }
        for order in allocator.poll_orders() {
            shared.tell(|core, now| order.apply(core, now));
        }
        let (command, rest) = (allocator.poll_command(unix_ms()), TICK.max(began.elapsed() * REST_PER_WORK));
        let saved = save(&shared, &mut allocator).await;
        let has_nothing_to_do = is_dormant && saved.is_ok();
        match (command, saved) {
            // A job that is not on disk would be forgotten in a crash.
            (Some(Command::Submit(_)), Err(error)) => {
                allocator.handle_answer(Answer::Refused(error.to_string()), unix_ms())
            }
            (Some(command), _) => {
                let submitter = queues.submitter.clone();
                under_way = Some(Box::pin(on_own_thread(move || execute(&submitter, &command))));
            }
            (None, _) => {}
        }
        queues.quiet.send_replace(under_way.is_none());
        drop(allocator);

        tokio::select! {
            Some(result) = async { Some(under_way.as_mut()?.await) } => {
                (under_way, answer) = (None, Some(result.unwrap_or_else(Answer::Failed)));
            }
            () = tokio::time::sleep(rest), if !has_nothing_to_do => {}
            () = queues.has_input.notified() => {}
        }
    }
}

fn execute(submitter: &Submitter, command: &Command) -> Answer {
    let answer = submitter.execute(command);
    match (command, &answer) {
        (Command::Submit(submission), Answer::Submitted(job)) => {
            tracing::info!("allocation {} is job {job}; nodes: {}", submission.id, submission.nodes)
        }
        (Command::Cancel(_, jobs), Answer::Cancelled) => tracing::info!("cancelled job {}", jobs.join(", ")),
        (_, Answer::Refused(why) | Answer::Failed(why)) => tracing::warn!("{}", why.escape_debug()),
        _ => {}
    }
    answer
}

async fn save(shared: &Shared, allocator: &mut Allocator) -> Result<(), Error> {
    let changes = allocator.changes();
    if changes.is_empty() {
        return Ok(());
    }
    let saved = shared.with_store(move |store| store.save_queues(&changes).map(|()| changes)).await?;
    let (files, to_tidy) = (shared.queues.submitter.files(), allocator.handle_saved(saved));
    if !to_tidy.is_empty() {
        // Nothing waits for it.
        drop(on_own_thread(move || to_tidy.iter().for_each(|queue| files.tidy(queue))));
    }
    Ok(())
}

pub(super) async fn answer(shared: &Shared, request: Request) -> Result<Response, Error> {
    let response = match request {
        Request::Why(job, index) => return Ok(Response::Why(why(shared, job, index).await)),
        _ if shared.config.observer.is_some() => {
            Err(Error::Refused("this folder belongs to a `berth run`, which has no allocation queues".into()))
        }
        Request::Add(spec) => add(shared, *spec).await,
        Request::SetMode(ids, mode) => set_mode(shared, &ids, mode).await.map(|()| Response::Done),
    };
    shared.queues.has_input.notify_one();
    response
}

async fn why(shared: &Shared, job: JobId, index: Option<u64>) -> Vec<(QueueId, Activity)> {
    let need = shared.core().need_of(job, index);
    let Some(need) = need.filter(|_| shared.config.observer.is_none()) else { return Vec::new() };
    let mut allocator = shared.queues.allocator.lock().await;
    // `submit` asks too, and an `alloc list` right after it must not say that no task waits.
    if allocator.queues().any(|queue| queue.activity == Activity::NoWork && queue.open().next().is_none()) {
        let demand = shared.core().demand(Instant::now());
        allocator.handle_demand(&demand, unix_ms());
        // The next round tries again.
        let _ = save(shared, &mut allocator).await;
    }
    let queues = allocator.queues().filter(|queue| queue.mode != Mode::Removed);
    queues.map(|queue| (queue.id, queue.activity_for(&need, unix_ms()))).collect()
}

async fn add(shared: &Shared, spec: Spec) -> Result<Response, Error> {
    spec.check().and_then(|()| submit::check_arguments(&spec)).map_err(Error::Refused)?;
    let (submitter, tested) = (shared.queues.submitter.clone(), spec.clone());
    let verdict = on_own_thread(move || submitter.test(&tested)).await.flatten();
    let warning = verdict
        .map_err(|why| Error::System(std::io::Error::other(format!("the queue was not added: {why}"))))?;

    let mut allocator = shared.queues.allocator.lock().await;
    let queue = allocator.draft(spec);
    let queue = shared
        .with_store(move |store| store.save_queues(std::slice::from_ref(&queue)).map(|()| queue))
        .await?;
    let id = queue.id;
    allocator.add(queue);
    Ok(Response::Added(id, warning))
}

async fn set_mode(shared: &Shared, ids: &[QueueId], mode: Mode) -> Result<(), Error> {
    let mut allocator = shared.queues.allocator.lock().await;
    let exists =
        |id: &&QueueId| allocator.queues().any(|queue| queue.id == **id && queue.mode != Mode::Removed);
    if let Some(id) = ids.iter().find(|id| !exists(id)) {
        return Err(Error::Refused(format!("there is no queue {id}")));
    }
    ids.iter().for_each(|id| allocator.set_mode(*id, mode));
    save(shared, &mut allocator).await
}

/// Cancels the allocations that have no worker yet. The others end with their workers.
pub(super) async fn stop(shared: &Shared) {
    let queues = &shared.queues;
    let closing = async {
        let mut allocator = queues.allocator.lock().await;
        allocator.close();
        queues.quiet.send_replace(allocator.is_dormant() || shared.config.observer.is_some());
        drop(allocator);
        queues.has_input.notify_one();
        let _ = queues.quiet.subscribe().wait_for(|quiet| *quiet).await;
    };
    if tokio::time::timeout(STOP_PATIENCE, closing).await.is_err() {
        tracing::warn!("the batch system is slow to answer, so some allocations may still be pending");
    }
}
