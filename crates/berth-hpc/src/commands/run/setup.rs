//! Getting a run's folder, and its job into the store: new, or resumed.

use std::path::Path;
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_server::{Claim, Kind, Owner, Store, Upload};
use berth_topo::Machine;
use berth_wire::identity;

use super::plan;
use crate::error::{Error, Result, refuse};
use crate::job::Draft;
use crate::show;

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

/// Without a draft, the folder's job goes on as it was.
pub fn install(store: &Store, draft: Option<Draft>, machine: &Machine) -> Result<JobId> {
    let folder = store.folder().display();
    match (store.job_of_run()?, draft) {
        (None, None) => refuse!("{folder} holds no run to resume; give a command after --"),
        (None, Some(draft)) => {
            let (upload, fingerprint) = (Upload::new()?, draft.fingerprint());
            draft.entries.drain(|chunks| Ok(store.stage(upload, &chunks)?))?;
            Ok(store.insert(&draft.job, &draft.steps, upload, Some(&fingerprint))?.id)
        }
        (Some((id, fingerprint)), Some(draft)) if fingerprint != draft.fingerprint() => refuse!(
            "{folder} holds a different job ({}); to resume it, give the same command and entries or none, and for a new job use another --dir",
            store.steps(id)?.first().map(|step| show::shell_line(&show::command(step))).unwrap_or_default()
        ),
        (Some((id, _)), draft) => {
            if draft.is_none() && !store.summary(id)?.counts.all_succeeded() {
                let steps = store.steps(id)?;
                plan::check_fit(&steps, machine)
                    .and_then(|()| plan::check_programs(&store.job(id)?, &steps, machine))?;
            }
            await_last_worker(store)?;
            store.resume(id, draft.as_ref().map(|draft| (&draft.job, &draft.steps[..])))?;
            Ok(id)
        }
    }
}

fn await_last_worker(store: &Store) -> Result<()> {
    let start = Instant::now();
    for process in store.unended_workers()?.into_iter().flat_map(|(_, worker)| worker.profile.processes) {
        while identity::is_alive(&process) == Some(true) {
            if start.elapsed() > SWEEP_TIME {
                return Err(Error::System(format!(
                    "tasks of the last run may still be running under process {}; end it first",
                    process.pid
                )));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    Ok(())
}
