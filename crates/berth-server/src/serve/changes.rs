//! Users' changes to living jobs. They are made one at a time, each with the store's word on the job at hand.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_core::job::{Addition, Amendment, Entries, Plan, Step};
use berth_core::server::{Change, Server, Unchanged};
use berth_core::{IndexSet, JobId, WorkerId};
use berth_wire::api::Response;

use super::{Admission, Shared, off_loop};
use crate::{Error, Store};

/// How long an answer waits for workers to give back what a change has overtaken. One that is there takes milliseconds.
const HEEDING_TIME: Duration = Duration::from_secs(10);

fn refused(job: JobId, why: Unchanged) -> Error {
    Error::Refused(format!("job {job} {why}"))
}

/// Gives the state machine what the store has read, while nothing is written in between.
pub(super) async fn with_stored<R: Send + 'static, T>(
    shared: &Shared,
    read: impl FnOnce(&mut Store) -> Result<R, Error> + Send + 'static,
    apply: impl FnOnce(&mut Server, R) -> T,
) -> Result<T, Error> {
    let store = shared.lock_store().await;
    if shared.core().is_committing() {
        return Err(Error::Unwritable(shared.trouble.borrow().clone().unwrap_or_default()));
    }
    let (_store, stored) = off_loop(store, read).await?;
    stored.map(|stored| shared.tell(|core, _| apply(core, stored)))
}

/// For a change that the state machine has taken, and so will not give up if the store fails.
async fn await_stored(shared: &Shared) -> Result<(), Error> {
    shared.settle().await.map_err(|why| {
        Error::Unwritable(format!(
            "{why}; the server has taken the change, and it takes effect once there is room, so do not repeat it"
        ))
    })
}

/// Returns when the change is on disk, with the workers that still have not heard of it.
async fn await_effect(shared: &Shared, job: JobId) -> Result<Vec<WorkerId>, Error> {
    let mut commits = shared.commits.subscribe();
    await_stored(shared).await?;
    let heeded =
        async { while !shared.core().unheeded_by(job).is_empty() && commits.changed().await.is_ok() {} };
    let _ = tokio::time::timeout(HEEDING_TIME, heeded).await;
    Ok(shared.core().unheeded_by(job).into_iter().collect())
}

pub(super) async fn change(shared: &Shared, job: JobId, change: Change) -> Result<Response, Error> {
    let too_large = match &change {
        Change::Set(amendment) => check_amendment(shared, job, (0..u64::MAX).into(), amendment).await?,
        _ => None,
    };
    let count = shared.tell(|core, _| core.change_job(job, &change)).map_err(|why| refused(job, why))?;
    match change {
        Change::Close(_) | Change::Release(_) => {
            await_stored(shared).await.map(|()| Response::Changed(count, Vec::new(), None))
        }
        _ => Ok(Response::Changed(count, await_effect(shared, job).await?, too_large)),
    }
}

/// Those that workers hold are held and so recalled, and what comes back unstarted is cancelled too.
pub(super) async fn withdraw(shared: &Shared, job: JobId, tasks: IndexSet) -> Result<Response, Error> {
    let (mut withdrawn, others) = shared.tell(|core, _| core.withdraw(job, &tasks));
    let hold = Change::Hold(Some(others.clone()));
    if !others.is_empty() && shared.tell(|core, _| core.change_job(job, &hold)).is_ok() {
        let heeded = await_effect(shared, job).await;
        shared.tell(|core, _| {
            withdrawn = withdrawn.union(&core.withdraw(job, &others).0);
            // The job may have finished.
            let _ = core.change_job(job, &Change::Release(Some(others)));
        });
        heeded?;
    }
    await_stored(shared).await.map(|()| Response::Selected(withdrawn))
}

pub(super) async fn retry(
    shared: &Shared,
    job: JobId,
    tasks: IndexSet,
    amendment: &Amendment,
) -> Result<Response, Error> {
    let _turn = shared.changing.lock().await;
    let too_large = check_amendment(shared, job, tasks.clone(), amendment).await?;
    loop {
        let retry = |core: &mut Server, histories| match shared.config.admission {
            // The run is stopping.
            Admission::None if !core.has_job(job) => Err(Unchanged::Finished),
            _ => core.retry(&tasks, amendment, histories),
        };
        let chosen = tasks.clone();
        let retried = with_stored(shared, move |store| store.histories(job, &chosen), retry).await?;
        match retried {
            Ok(1..) => await_stored(shared).await?,
            _ => shared.settle().await?,
        }
        if retried != Err(Unchanged::Unsettled) {
            return retried
                .map(|count| Response::Changed(count, Vec::new(), too_large.filter(|_| count > 0)))
                .map_err(|why| refused(job, why));
        }
    }
}

/// The same for tasks that a worker may have failed by its own fault.
pub(super) async fn rerun(shared: Arc<Shared>, job: JobId) {
    let _turn = shared.changing.lock().await;
    let read = move |store: &mut Store| Ok(store.histories(job, &IndexSet::default()).ok());
    while !matches!(with_stored(&shared, read, |core, histories| core.rerun(histories)).await, Ok(Some(_))) {
        // On a full disk, this takes a few seconds and fails.
        let _ = shared.settle().await;
    }
}

/// The end of the job that was last added to. A stream of additions then reads nothing from the store.
pub(super) struct Tail {
    job: JobId,
    /// With its position.
    last: Option<(u32, Step)>,
    highest_id: Option<u64>,
}

pub(super) async fn add(
    shared: &Shared,
    job: JobId,
    tasks: (Vec<Step>, Vec<Entries>, bool),
) -> Result<Response, Error> {
    let mut turn = shared.changing.lock().await;
    let too_large = check_fit(shared, tasks.0.iter().map(|step| &step.plan))?;
    let read = move |store: &mut Store| {
        let pattern = store.summary(job).and_then(|_| store.job(job))?.pattern;
        let highest_id = pattern.and_then(|pattern| pattern.step.array.last());
        Ok(Tail { job, last: store.last_step(job)?, highest_id })
    };
    let Tail { last, highest_id, .. } = match turn.take().filter(|tail| tail.job == job) {
        Some(tail) => tail,
        None => with_stored(shared, read, |_, tail| tail).await?,
    };
    let highest_id = highest_id.max(last.as_ref().and_then(|(_, step)| step.array.last()));
    let addition = Addition::new(job, last, highest_id, tasks).map_err(Error::Refused)?;
    let (numbers, last) = (addition.numbers.clone(), addition.steps.iter().zip(addition.position..).last());
    let tail = Tail { job, last: last.map(|(step, position)| (position, step.clone())), highest_id };
    let counts = shared.tell(|core, _| core.add_tasks(addition)).map_err(|why| refused(job, why))?;
    *turn = Some(tail);
    await_stored(shared).await.map(|()| Response::Added(numbers, counts, too_large))
}

pub(super) async fn forget(shared: &Shared, jobs: Vec<JobId>) -> Result<(), Error> {
    let turn = shared.changing.lock().await;
    // A job that is retried lives again a commit before the store knows.
    if let Some(job) = jobs.iter().find(|job| shared.core().has_job(**job)) {
        return Err(Error::unfinished(*job));
    }
    shared.with_store(move |store| store.with_reserve(|store| store.forget(&jobs))).await?;
    drop(turn);
    while shared.with_store(|store| store.with_reserve(Store::sweep)).await? {}
    Ok(())
}

/// As [`check_fit`], of what these tasks would ask for with one more amendment.
async fn check_amendment(
    shared: &Shared,
    job: JobId,
    tasks: IndexSet,
    amendment: &Amendment,
) -> Result<Option<String>, Error> {
    let Amendment { cores, gpus, memory_bytes, custom, place, shape, .. } = amendment;
    if (cores, gpus, memory_bytes, place, shape) == (&None, &None, &None, &None, &None) && custom.is_empty() {
        return Ok(None);
    }
    let amendment = amendment.clone();
    let read = move |store: &mut Store| store.amended_plans(job, &tasks, &amendment);
    let plans = shared.with_store(read).await?;
    match plans.iter().find_map(Plan::conflict) {
        Some(conflict) => Err(Error::Refused(conflict.into())),
        None => check_fit(shared, plans.iter()),
    }
}

/// As [`too_large`]. Where no more workers will come, the tasks would wait for ever, so they are refused.
fn check_fit<'a>(shared: &Shared, plans: impl Iterator<Item = &'a Plan>) -> Result<Option<String>, Error> {
    match too_large(shared, plans) {
        Some(what) if shared.config.admission != Admission::All => {
            Err(Error::Refused(format!("tasks would ask for {what}, and no more workers will come")))
        }
        what => Ok(what),
    }
}

/// What is short, if no worker could ever hold some of these tasks.
pub(super) fn too_large<'a>(shared: &Shared, plans: impl Iterator<Item = &'a Plan>) -> Option<String> {
    let requests: BTreeSet<_> = plans.map(|plan| (&plan.requests, plan.shape)).collect();
    requests.into_iter().find_map(|(requests, shape)| shared.core().too_large(requests, shape))
}
