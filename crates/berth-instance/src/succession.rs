//! Taking a state folder over from a run that may not have ended in good order.

use std::path::Path;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use berth_core::protocol::Profile;
use berth_server::{Claim, Kind, Owner};
use berth_spec::{Remark, Tell, words};

use crate::error::{Error, Result};

/// The worker of a run that was killed a moment ago is still killing its tasks.
const SWEEP_TIME: Duration = Duration::from_secs(10);

/// A run on another node that was killed with its allocation cannot say so. Rather than fail a job
/// script for that, this waits until its lease has either been renewed or run out.
pub fn claim(folder: &Path, claim: Claim, tell: Tell) -> Result<Owner> {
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
            let left = words::duration(Owner::LEASE.saturating_sub(holder.silent_for));
            tell(&Remark::Note(format!(
                "{holder} may still use this folder; waiting up to {left} to see (--take-over does not wait)"
            )));
        }
        std::thread::sleep(Owner::RENEWAL * 2);
    }
}

/// Returns when a worker of the last run can have no task running any more.
pub fn await_end(worker: &Profile, allocation: &Option<String>, tell: Tell) -> Result<()> {
    // All workers lost the run at the same moment, so one wait serves for all.
    static SINCE: OnceLock<Instant> = OnceLock::new();
    let since = SINCE.get_or_init(Instant::now);
    while berth_host::tag::ensure_gone(worker) == Some(false) {
        if since.elapsed() > SWEEP_TIME {
            let pid = worker.processes.last().map_or(0, |process| process.pid);
            return Err(Error::TasksLeft(pid));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    // One in another allocation has ended with that.
    let may_go_on = berth_host::tag::ensure_gone(worker).is_none()
        && (worker.allocation.is_none() || is_one_job(&worker.allocation, allocation));
    if let Some(wait) = worker
        .lease
        .filter(|_| may_go_on)
        .and_then(|lease| (lease + 2 * Profile::LEASE_GRACE).checked_sub(since.elapsed()))
    {
        tell(&Remark::Note(format!(
            "the last run's worker on {} may still be running tasks; waiting {} for its lease to end",
            worker.host,
            words::duration(wait)
        )));
        std::thread::sleep(wait);
    }
    Ok(())
}

/// Whether two allocations' names are equal, apart from the part of a heterogeneous job, as in `slurm 5+1`.
pub fn is_one_job(one: &Option<String>, other: &Option<String>) -> bool {
    let [one, other] = [one, other].map(|name| name.as_ref().and_then(|name| name.split('+').next()));
    one == other
}
