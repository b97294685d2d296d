//! Machine/Job Features: two folders in which a site publishes one value in each file.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use crate::query::{Query, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Limit, Reading, duration};

const JOB: &str = "JOBFEATURES";
const MACHINE: &str = "MACHINEFEATURES";

/// The id is only a label: not worth a longer wait for a file.
const ID_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn id(variables: &Variables) -> Option<String> {
    variables.first_of(&[JOB, MACHINE])?;
    let query = Query::new(variables, ID_TIMEOUT);
    let text = variables.get(JOB).and_then(|folder| query.file(&Path::new(folder).join("job_id")).ok()?);
    Some(text.as_deref().map(str::trim).filter(|id| !id.is_empty()).unwrap_or("unknown").into())
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let mut folders = Vec::new();
    for variable in [JOB, MACHINE] {
        let Some(folder) = job.variables.get(variable) else { continue };
        if folder.contains("://") {
            return Err(format!("{variable} is a URL, which is unsupported; only a folder can be read"));
        }
        if !Path::new(folder).is_dir() {
            return Err(format!("{variable} names {folder}, which is not a folder"));
        }
        folders.push(folder);
    }
    // Sites write -1, 0 or nothing for a value that does not apply.
    let number = |variable, key| -> Result<Option<f64>, String> {
        let Some(folder) = job.variables.get(variable) else { return Ok(None) };
        match query.file(&Path::new(folder).join(key))?.as_deref().map(str::trim) {
            None | Some("" | "-1") => Ok(None),
            Some(text) => match duration::seconds(text).and(duration::number(text)) {
                Some(number) => Ok(Some(number).filter(|&number| number > 0.0)),
                None => Err(unreadable(folder, key, text)),
            },
        }
    };
    let span = |variable, key| number(variable, key).map(|seconds| seconds.and_then(duration::from_seconds));
    let date = |variable, key| span(variable, key).map(|since| since.map(|since| UNIX_EPOCH + since));

    let (start, wall_limit) = (date(JOB, "jobstart_secs")?, span(JOB, "wall_limit_secs")?);
    let at_limit = start.zip(wall_limit).map(|(start, limit)| start + limit);
    let ends = [at_limit, date(JOB, "shutdowntime_job")?, date(MACHINE, "shutdowntime")?];
    let end = ends.into_iter().flatten().min();
    let lifetime = start.zip(end).and_then(|(start, end)| end.duration_since(start).ok()).or(wall_limit);

    let job_cpus = number(JOB, "allocated_cpu")?.or(number(JOB, "allocated_CPU")?);
    let shares = number(JOB, "hs06_job")?.zip(job_cpus);
    let shares = shares.or(number(MACHINE, "hs06")?.zip(number(MACHINE, "total_cpu")?));
    Ok(Reading {
        end: end.map_or(Limit::Unknown, Limit::Known),
        lifetime,
        cpu_limit: span(JOB, "cpu_limit_secs")?,
        cpu_used: None,
        power: shares.map(|(power, cpus)| power / cpus),
        source: folders.join(", "),
    })
}
