//! HTCondor. It has no standard time limit, so a job whose ad states none has an unknown end.

use std::time::{Duration, SystemTime};

use crate::query::{Query, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Grant, Limit, Reading, clock, duration};

const JOB_AD: &str = "_CONDOR_JOB_AD";

/// The ad is a small local file, and the id is only a label: not worth a longer wait.
const ID_TIMEOUT: Duration = Duration::from_secs(5);

/// Each limit, and the date from which it counts.
const LIMITS: [(&str, &str); 3] = [
    ("MaxRuntime", "JobCurrentStartDate"),
    ("AllowedJobDuration", "JobCurrentStartDate"),
    ("AllowedExecuteDuration", "JobCurrentStartExecutingDate"),
];

pub(crate) fn id(variables: &Variables) -> Option<String> {
    variables.get(JOB_AD)?;
    let ad = Query::new(variables, ID_TIMEOUT).file_named_by(JOB_AD).unwrap_or_default();
    let parts = attribute(&ad, "ClusterId").zip(attribute(&ad, "ProcId"));
    Some(parts.map_or_else(|| "unknown".into(), |(cluster, process)| format!("{cluster}.{process}")))
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let path = job.variables.get(JOB_AD).unwrap_or_default();
    let ad = query.file_named_by(JOB_AD)?;
    if !ad.contains('=') {
        return Err(unreadable(path, "the job ad", &ad));
    }
    let date = |name| match attribute(&ad, name) {
        Some(text) => clock::unix_time(text).map(Some).ok_or_else(|| unreadable(path, name, text)),
        None => Ok(None),
    };
    let mut earliest: Option<(SystemTime, Duration, &str)> = None;
    for (name, counted_from) in LIMITS {
        let Some(limit) = evaluate(query, path, &ad, name)? else { continue };
        // The ad is written before execution begins, so a date for that may be an earlier run's.
        let start = date(counted_from)?.max(date("JobCurrentStartDate")?);
        let start = start.ok_or_else(|| format!("{path} has {name} but no JobCurrentStartDate"))?;
        earliest = earliest.into_iter().chain([(start + limit, limit, name)]).min();
    }
    Ok(match earliest {
        Some((end, limit, name)) => Reading {
            end: Limit::Known(end),
            lifetime: Some(limit),
            source: format!("{name} in {path}"),
            ..Reading::default()
        },
        None => Reading { source: path.into(), ..Reading::default() },
    })
}

/// From the ad of the slot.
pub(crate) fn grant(query: &Query) -> Option<Grant> {
    let ad = query.file_named_by("_CONDOR_MACHINE_AD").ok()?;
    let count = |name| attribute(&ad, name)?.parse().ok();
    Some(Grant { cpus: count("Cpus"), gpus: count("GPUs"), ..Grant::default() })
}

fn attribute<'a>(ad: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = ad.lines().filter_map(|line| line.split_once('='));
    pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
}

/// A number is taken as it is; an expression is left to HTCondor to work out.
fn evaluate(query: &Query, path: &str, ad: &str, name: &str) -> Result<Option<Duration>, String> {
    let is_undefined = |text: &str| text.trim().eq_ignore_ascii_case("undefined");
    let Some(text) = attribute(ad, name).filter(|text| !is_undefined(text)) else { return Ok(None) };
    if let Some(limit) = duration::seconds(text) {
        return Ok(Some(limit));
    }
    let output = query
        .run("condor_status", &["-ads", path, "-af", name])
        .map_err(|error| format!("{name} in {path} is an expression, and {error}"))?;
    if is_undefined(&output) {
        return Ok(None);
    }
    duration::seconds(output.trim()).map(Some).ok_or_else(|| unreadable("condor_status", name, &output))
}
