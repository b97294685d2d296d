//! Flux. A batch script runs in an instance of its own, and has no job id.

use std::ffi::OsString;
use std::process::Command;
use std::time::SystemTime;

use crate::hosts::Padding;
use crate::query::{Query, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Limit, Reading, duration, hosts, launch};

/// The largest 32-bit number, which is how `flux job timeleft` says that there is no limit.
const NO_LIMIT: &str = "4294967295";

pub(crate) fn id(variables: &Variables) -> Option<String> {
    variables.get("FLUX_URI")?;
    Some(variables.first_of(&["FLUX_JOB_ID", "FLUX_ENCLOSING_ID"]).unwrap_or("instance").into())
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let source = "flux job timeleft";
    let asked = SystemTime::now();
    let end = match query.run("flux", &["job", "timeleft"])?.trim() {
        NO_LIMIT => Limit::Unlimited,
        text => {
            let left = duration::seconds(text).ok_or_else(|| unreadable(source, "the time left", text))?;
            Limit::Known(job.clock.end(asked, left))
        }
    };
    Ok(Reading { end, source: source.into(), ..Reading::default() })
}

pub(crate) fn hosts(job: &Allocation, query: &Query) -> Result<Vec<String>, String> {
    if is_inside_step(&job.variables) {
        // The instance may be the whole machine, of which this job has only a part.
        return hosts::expand(&query.run("flux", &["hostlist", "local"])?, Padding::PerBracket);
    }
    broker_hosts(query)
}

/// The host of each of the instance's brokers, by rank.
fn broker_hosts(query: &Query) -> Result<Vec<String>, String> {
    hosts::expand(&query.run("flux", &["getattr", "hostlist"])?, Padding::PerBracket)
}

pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    variables.get("FLUX_JOB_ID").is_some()
}

pub(crate) fn launchers(
    job: &Allocation,
    query: &Query,
    command: &[OsString],
) -> Result<Vec<Command>, String> {
    if is_inside_step(&job.variables) {
        return Err("flux exec would reach nodes outside this job; use flux batch or flux alloc".into());
    }
    // A host can have several brokers.
    let brokers = broker_hosts(query)?;
    let ranks: Vec<_> = hosts::first_places(&brokers).iter().map(usize::to_string).collect();
    let ranks = if ranks.len() == brokers.len() { "all".into() } else { ranks.join(",") };
    let mut flux = launch::launcher(&job.variables, "flux")?;
    flux.args(["exec", "-r", &ranks]).args(command);
    Ok(vec![flux])
}
