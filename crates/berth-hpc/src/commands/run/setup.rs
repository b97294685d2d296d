//! Getting a run's folder, and its job into the store: new, or resumed.

use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_core::job::{Outline, Step};
use berth_core::protocol::Profile;
use berth_server::{Claim, Kind, Owner, Store, Upload};

use super::checks::Checks;
use super::unprinted;
use crate::error::{Error, Result, refuse};
use crate::show;
use berth_spec::Draft;

/// The worker of a run that was killed a moment ago is still killing its tasks.
const SWEEP_TIME: Duration = Duration::from_secs(10);

/// A run on another node that was killed with its allocation cannot say so. Rather than fail a job
/// script for that, this waits until its lease has either been renewed or run out.
pub fn claim(folder: &Path, claim: Claim) -> Result<Owner> {
    let mut last_silence = None;
    loop {
        let error = match Owner::claim(folder, Kind::Run, claim) {
            Ok(owner) => return Ok(owner),
            Err(error) => error,
        };
        let berth_server::Error::Owned { holder, .. } = &error else { return Err(error.into()) };
        if holder.is_alive().is_some()
            || last_silence.is_some_and(|last| holder.silent_for < last + Owner::RENEWAL)
        {
            return Err(error.into());
        }
        if last_silence.replace(holder.silent_for).is_none() {
            let left = show::duration(Owner::LEASE.saturating_sub(holder.silent_for));
            show::note(&format!(
                "{holder} may still use this folder; waiting up to {left} to see (--take-over does not wait)"
            ));
        }
        std::thread::sleep(Owner::RENEWAL * 2);
    }
}

/// Without a draft, the folder's job goes on as it was. `allocation` is the one that we are in.
pub fn install(
    store: &Store,
    draft: Option<Draft>,
    checks: &Checks,
    allocation: Option<String>,
) -> Result<JobId> {
    let folder = store.folder().display();
    match (store.job_of_run()?, draft) {
        (None, None) => refuse!("{folder} holds no run to resume; give a command after --"),
        (None, Some(draft)) => {
            let (upload, fingerprint) = (Upload::new()?, draft.fingerprint());
            draft.entries.drain(|chunks| Result::Ok(store.stage(upload, 0, &[], &chunks)?))?;
            let outline = Outline::of(&draft.steps).map_err(Error::Usage)?;
            Ok(store.insert(&draft.job, outline, &draft.steps, upload, Some(&fingerprint))?.id)
        }
        (Some((id, fingerprint)), Some(draft)) if fingerprint != draft.fingerprint() => {
            let commands = |steps: &[Step]| steps.iter().map(show::command).collect::<Vec<_>>();
            let other = if commands(&store.steps(id)?) == commands(&draft.steps) {
                "other entries or ids"
            } else {
                "another command"
            };
            refuse!(
                "{folder} holds a different job, with {other}; `berth run --dir {folder}` resumes that, and a new job needs another --dir"
            )
        }
        (Some((id, _)), draft) => {
            let (job, void) = (store.job(id)?, unprinted::read(store.folder()));
            if let Some(script) = job.script.as_ref().filter(|script| berth_host::script::has_changed(script))
            {
                show::note(&format!(
                    "{} has changed, so the tasks that are left run another text than those before",
                    show::safe(&script.path[..])
                ));
            }
            match &draft {
                None if !store.summary(id)?.counts.all_succeeded() => checks.run(&job, &store.steps(id)?)?,
                Some(draft) if draft.job.folder != job.folder => {
                    show::note(&format!(
                        "the earlier tasks ran in {}; the rest run here",
                        show::safe(&job.folder[..])
                    ));
                }
                _ => {}
            }
            store
                .unended_workers()?
                .iter()
                .try_for_each(|(_, worker)| await_end(&worker.profile, &allocation))?;
            store.resume(id, draft.as_ref().map(|draft| (&draft.job, &draft.steps[..])), &void)?;
            unprinted::clear(store.folder());
            Ok(id)
        }
    }
}

/// Returns when a worker of the last run can have no task running any more.
pub fn await_end(worker: &Profile, allocation: &Option<String>) -> Result<()> {
    // All workers lost the run at the same moment, so one wait serves for all.
    static SINCE: OnceLock<Instant> = OnceLock::new();
    let since = SINCE.get_or_init(Instant::now);
    while berth_host::tag::ensure_gone(worker) == Some(false) {
        if since.elapsed() > SWEEP_TIME {
            let pid = worker.processes.last().map_or(0, |process| process.pid);
            return Err(Error::System(format!(
                "tasks of the last run may still be running under process {pid}; end it first"
            )));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // One in another allocation has ended with that.
    let may_go_on = berth_host::tag::ensure_gone(worker).is_none()
        && (worker.allocation.is_none() || worker.allocation == *allocation);
    if let Some(wait) = worker
        .lease
        .filter(|_| may_go_on)
        .and_then(|lease| (lease + 2 * Profile::LEASE_GRACE).checked_sub(since.elapsed()))
    {
        show::note(&format!(
            "the last run's worker on {} may still be running tasks; waiting {} for its lease to end",
            worker.host,
            show::duration(wait)
        ));
        std::thread::sleep(wait);
    }
    Ok(())
}
