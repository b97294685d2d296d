//! A running server: one thread of events around the state machine, and the store beside it.

mod alloc;
mod bindings;
mod changes;
mod clients;
mod committer;
mod events;
mod finishes;
mod inputs;
mod listen;
mod peer;
mod samples;
mod sightings;
mod surveys;
mod workers;

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_core::job::Addition;
use berth_core::protocol::Leave;
use berth_core::server::{AttemptRecord, Output, Server, Session, Verdict, WorkerEnd, WorkerRecord};
use berth_core::time::Epoch;
use berth_core::{Counts, JobId, WorkerId};
use berth_wire::Access;
pub use berth_wire::listen::Listen;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{Notify, OwnedMutexGuard, watch};

use self::peer::Peer;
use self::workers::Outbox;
use crate::store::Recent;
use crate::{Error, Kind, Owner, Store, unix_ms};

/// How long a stopping server waits for its workers: a task's default grace, and a little.
const WORKERS_PATIENCE: Duration = Duration::from_secs(15);
/// How long it waits for its last commit, which a full disk would hold up for ever.
const LAST_COMMIT_PATIENCE: Duration = Duration::from_secs(2);
const SETTLE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Config {
    /// Without it, only clients on this host can connect, and no TCP port is opened.
    pub listen: Option<Listen>,
    /// The socket pair of a `run`'s own worker.
    pub worker: Option<UnixStream>,
    /// Whether output goes only to the observer, and not to the log.
    pub discard_output: bool,
    pub admission: Admission,
    pub observer: Option<Box<dyn Fn(Notice) + Send + Sync>>,
}

/// Which further jobs a server takes.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Admission {
    #[default]
    All,
    /// No more workers will come, so a job that none can hold would wait for ever. With what users call the instance.
    OnlyWhatFits(&'static str),
    None,
}

/// What an observer is told. It must not block.
pub enum Notice {
    Committed(Committed),
    /// The store cannot be written, and the server keeps trying.
    Trouble {
        why: String,
        /// Whether no task runs, or tasks are held up in writing their output.
        is_stalled: bool,
    },
    /// For the user.
    Warning(String),
    Stopped,
}

/// What has just reached the disk. The workers get their acknowledgements when this is dropped,
/// so a slow observer slows them down and nothing piles up.
pub struct Committed {
    pub jobs: Vec<(JobId, Counts)>,
    /// Those of them that have finished.
    pub ended: Vec<JobId>,
    pub additions: Vec<Addition>,
    pub verdicts: Vec<(JobId, Verdict)>,
    pub workers: Vec<(WorkerId, WorkerRecord)>,
    pub attempts: Vec<AttemptRecord>,
    pub output: Vec<Output>,
    pub announcements: Vec<Output>,
    _acknowledgements: workers::Deferred,
}

enum Stop {
    KeepingWorkers,
    WithWorkers,
    Failed(Error),
}

struct Shared {
    core: Mutex<Server>,
    /// Whoever works on the store holds this until the state machine has heard of the result, so
    /// the two see changes in the same order.
    store: Arc<tokio::sync::Mutex<Store>>,
    /// Held by a change that builds on what the store says, until it is in the store itself.
    changing: tokio::sync::Mutex<Option<changes::Tail>>,
    /// How many workers have said that their tasks are stopped.
    paused: (Mutex<usize>, Condvar),
    outboxes: Mutex<HashMap<Session, Outbox>>,
    binding_queries: bindings::OpenQueries,
    samples: samples::Samples,
    surveys: surveys::Surveys,
    finishes: finishes::Due,
    /// Tells the committer that the state machine has had input.
    has_input: Notify,
    /// How many commits have been begun, and how many have ended.
    commits: watch::Sender<(u64, u64)>,
    events: watch::Receiver<Recent>,
    expendable: Mutex<committer::Expendable>,
    connections: listen::Connections,
    /// Why the last commit failed, until one succeeds.
    trouble: watch::Sender<Option<String>>,
    stop: tokio::sync::mpsc::UnboundedSender<Stop>,
    queues: alloc::Queues,
    access: Access,
    started_ms: u64,
    config: Config,
}

impl Shared {
    fn core(&self) -> MutexGuard<'_, Server> {
        self.core.lock()
    }

    /// Gives the state machine input.
    fn tell<T>(&self, input: impl FnOnce(&mut Server, Instant) -> T) -> T {
        self.has_input.notify_one();
        input(&mut self.core(), Instant::now())
    }

    async fn lock_store(&self) -> OwnedMutexGuard<Store> {
        self.store.clone().lock_owned().await
    }

    /// Works on the store off the event loop, which must go on answering pings.
    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        off_loop(self.lock_store().await, work).await?.1
    }

    /// Returns when all that the state machine has been told so far is on disk. A store that cannot
    /// be written gets a few more tries, since room may just have been made.
    async fn settle(&self) -> Result<(), Error> {
        let (next, mut commits, mut trouble) =
            (self.commits.borrow().0 + 1, self.commits.subscribe(), self.trouble.subscribe());
        self.tell(|core, _| core.hurry());
        tokio::select! {
            _ = commits.wait_for(|(_, ended)| *ended >= next) => Ok(()),
            Ok(why) = async {
                let why = trouble.wait_for(Option::is_some).await.map(|why| why.clone());
                tokio::time::sleep(SETTLE_PATIENCE).await;
                why
            } => Err(Error::Unwritable(why.unwrap_or_default())),
        }
    }

    /// Tells every worker to go that has not been told so already.
    fn send_off(&self, leave: Leave) {
        self.tell(|core, _| {
            let workers: Vec<_> = core
                .workers()
                .filter(|worker| worker.record.leaving < Some(leave))
                .map(|worker| worker.id)
                .collect();
            workers.into_iter().for_each(|worker| core.stop_worker(worker, leave));
        });
    }

    fn notify(&self, notice: Notice) {
        if let Some(observer) = &self.config.observer {
            observer(notice);
        }
    }

    fn stop(&self, stop: Stop) {
        // If nobody listens, the server has stopped already.
        let _ = self.stop.send(stop);
    }
}

/// Gives the lock back with the result.
async fn off_loop<T: Send + 'static>(
    mut store: OwnedMutexGuard<Store>,
    work: impl FnOnce(&mut Store) -> T + Send + 'static,
) -> Result<(OwnedMutexGuard<Store>, T), Error> {
    let working = tokio::task::spawn_blocking(move || {
        let result = work(&mut store);
        (store, result)
    });
    working.await.map_err(|error| Error::System(error.into()))
}

pub struct Service {
    shared: Arc<Shared>,
    thread: JoinHandle<Result<(), Error>>,
}

/// Reaches a running server from another thread of its process.
#[derive(Clone)]
pub struct Handle(std::sync::Weak<Shared>);

impl Handle {
    /// Without its workers, they go on and wait for the next server.
    pub fn stop(&self, with_workers: bool) {
        self.0.upgrade().iter().for_each(|shared| {
            shared.stop(if with_workers { Stop::WithWorkers } else { Stop::KeepingWorkers })
        });
    }

    pub fn send_off(&self, leave: Leave) {
        self.0.upgrade().iter().for_each(|shared| shared.send_off(leave));
    }

    /// Stops all tasks, and returns when the workers have heard that. Or else lets them go on.
    pub fn pause(&self, is_paused: bool) {
        let Some(shared) = self.0.upgrade() else { return };
        let (mut heard, news) = (shared.paused.0.lock(), &shared.paused.1);
        let told = shared.tell(|core, now| core.pause(is_paused, now));
        *heard = 0;
        news.wait_while_for(&mut heard, |heard| is_paused && *heard < told, SETTLE_PATIENCE);
    }

    pub fn time_to_finish(&self, job: JobId) -> Option<Duration> {
        self.0.upgrade()?.core().time_to_finish(job, Instant::now())
    }

    /// From now on, output for which the log has no room goes only to the observer.
    pub fn let_output_go(&self) {
        self.0.upgrade().iter().for_each(|shared| shared.expendable.lock().is_all = true);
    }

    /// The caller vouches that nothing runs on the worker with this token any more.
    pub fn worker_died(&self, token: u64) {
        self.0.upgrade().iter().for_each(|shared| shared.worker_died(token));
    }
}

impl Service {
    /// Clients can connect when it returns.
    pub fn start(mut store: Store, mut config: Config) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(2)
            .thread_name("store")
            .build()?;
        let mut core = Server::new(store.load()?, Epoch { instant: Instant::now(), unix_ms: unix_ms() });
        // The worker of a `run` has ended with it.
        let of_a_run: Vec<_> = core
            .workers()
            .filter(|worker| worker.record.profile.lease.is_none())
            .map(|worker| worker.id)
            .collect();
        of_a_run.into_iter().for_each(|worker| core.end_worker(worker, WorkerEnd::Died, Instant::now()));

        let (listeners, access) = listen::open(store.folder(), config.listen.as_ref())?;
        let queues = alloc::Queues::load(&store)?;
        let (owner, worker, events) = (store.owner(), config.worker.take(), store.recent_events());
        // A short run is spared the time that it takes.
        let is_standing = owner.as_ref().is_some_and(|owner| owner.kind == Kind::Server);
        if is_standing {
            store.reserve.make();
        }
        let (stop, mut stops) = tokio::sync::mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            core: Mutex::new(core),
            store: Arc::new(tokio::sync::Mutex::new(store)),
            changing: tokio::sync::Mutex::default(),
            paused: Default::default(),
            outboxes: Mutex::default(),
            binding_queries: bindings::OpenQueries::default(),
            samples: samples::Samples::default(),
            surveys: surveys::Surveys::new(),
            finishes: finishes::Due::new(true),
            has_input: Notify::new(),
            commits: watch::Sender::new((0, 0)),
            events,
            expendable: Mutex::default(),
            connections: listen::Connections::new(),
            trouble: watch::Sender::new(None),
            stop,
            queues,
            access,
            started_ms: unix_ms(),
            config,
        });
        let ours = shared.clone();
        let serve = async move {
            listeners.serve(&ours)?;
            if let Some(worker) = worker {
                tokio::spawn(workers::converse(ours.clone(), Peer::trusted(worker)?));
            }
            tokio::spawn(sightings::keep(ours.clone()));
            tokio::spawn(committer::run(ours.clone()));
            tokio::spawn(finishes::run(ours.clone()));
            tokio::spawn(samples::keep(ours.clone()));
            tokio::spawn(keep_house(ours.clone(), owner));
            tokio::spawn(alloc::run(ours.clone()));
            match stops.recv().await {
                Some(Stop::Failed(error)) => return Err(error),
                Some(Stop::WithWorkers) => {
                    alloc::stop(&ours).await;
                    _ = tokio::time::timeout(WORKERS_PATIENCE, stop_workers(&ours)).await;
                    _ = tokio::time::timeout(LAST_COMMIT_PATIENCE, see_workers_off(&ours)).await
                }
                Some(Stop::KeepingWorkers) | None => {}
            }
            let _ = tokio::time::timeout(LAST_COMMIT_PATIENCE, ours.settle()).await;
            // A standing server leaves the rest to its successor.
            let (patience, mut due) =
                (if is_standing { SETTLE_PATIENCE } else { finishes::TIME_LIMIT }, ours.finishes.subscribe());
            let _ = tokio::time::timeout(patience, due.wait_for(|is_due| !is_due)).await;
            let _ = tokio::time::timeout(LAST_COMMIT_PATIENCE, samples::save(&ours, None)).await;
            // Lets the last messages go out.
            tokio::task::yield_now().await;
            Ok(())
        };
        let ours = shared.clone();
        let thread = std::thread::Builder::new().name("server".into()).spawn(move || {
            let result = runtime.block_on(serve);
            ours.notify(Notice::Stopped);
            result
        })?;
        Ok(Self { shared, thread })
    }

    pub fn handle(&self) -> Handle {
        Handle(Arc::downgrade(&self.shared))
    }

    /// Over all unfinished jobs.
    pub fn counts(&self) -> Counts {
        self.shared.core().counts()
    }

    pub fn addresses(&self) -> &[String] {
        &self.shared.access.addresses
    }

    /// For what needs no word with the state machine.
    pub fn with_store<T>(&self, work: impl FnOnce(&mut Store) -> T) -> T {
        work(&mut self.shared.store.blocking_lock())
    }

    /// Waits until the server has stopped, then takes a last look at the store and closes it.
    pub fn finish<T>(self, last_look: impl FnOnce(&mut Store) -> Result<T, Error>) -> Result<T, Error> {
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        last_look(&mut self.shared.store.blocking_lock())
    }
}

async fn stop_workers(shared: &Shared) {
    shared.send_off(Leave::Stop);
    let mut commits = shared.commits.subscribe();
    while shared.core().workers().any(|worker| worker.is_connected()) && commits.changed().await.is_ok() {}
}

/// A worker hangs up once its last word is acknowledged, which waits for the observer. Over the
/// network, it would take our going before that for a lost server.
async fn see_workers_off(shared: &Shared) {
    while shared.config.listen.is_some() && !shared.outboxes.lock().is_empty() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

/// Renews our hold on the folder, and looks after silent workers on this host: if both their
/// processes are gone, there is no need to wait for their lease.
async fn keep_house(shared: Arc<Shared>, owner: Option<Arc<Owner>>) {
    loop {
        tokio::time::sleep(Owner::RENEWAL).await;
        let silent: Vec<_> = shared
            .core()
            .workers()
            .filter(|worker| !worker.is_connected())
            .map(|worker| worker.record.profile.clone())
            .collect();
        let gone = move || {
            silent
                .into_iter()
                .filter(|profile| berth_host::tag::ensure_gone(profile) == Some(true))
                .collect::<Vec<_>>()
        };
        tokio::task::spawn_blocking(gone)
            .await
            .unwrap_or_default()
            .iter()
            .for_each(|profile| shared.worker_died(profile.token));

        let owner = owner.clone();
        if let Ok(Some(Err(error))) =
            tokio::task::spawn_blocking(move || owner.map(|owner| owner.renew())).await
            && error.is_fatal()
        {
            return shared.stop(Stop::Failed(error));
        }
        // Not by waiting for the store, which could make the next renewal late.
        if let Ok(store) = shared.store.clone().try_lock_owned() {
            tokio::spawn(off_loop(store, |store| store.reserve.make()));
        }
    }
}
