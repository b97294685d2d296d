//! Slurm. It limits wall time only.

pub(crate) mod parts;
pub(crate) mod steps;

use std::time::SystemTime;

use crate::query::{Query, excerpt, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Limit, Reading, clock, duration};

/// Job id, end, limit and time left. `%A` differs between an array's tasks, as `SLURM_JOB_ID` does.
const FORMAT: &str = "%A|%e|%l|%L";

/// What `squeue` prints for a time that it cannot give. `INVALID` is mostly a job past its limit.
const NO_FIGURE: [&str; 6] = ["N/A", "Unknown", "None", "NOT_SET", "Partition_Limit", "INVALID"];

/// Step ids from here up stand for the batch script and the extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

pub(crate) fn id(variables: &Variables) -> Option<String> {
    variables.first_of(&["SLURM_JOB_ID", "SLURM_JOBID"]).map(String::from)
}

pub(crate) fn first_guess(job: &Allocation) -> Option<Reading> {
    let time = |name| clock::unix_time(job.variables.get(name)?);
    let end = time("SLURM_JOB_END_TIME")?;
    Some(Reading {
        end: Limit::Known(end),
        lifetime: time("SLURM_JOB_START_TIME").and_then(|start| end.duration_since(start).ok()),
        source: "SLURM_JOB_END_TIME".into(),
        ..Reading::default()
    })
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let asked = SystemTime::now();
    let output =
        query.run_with("squeue", &["-h", "-j", &job.id, "-o", FORMAT], &[("SLURM_TIME_FORMAT", "%s")])?;
    // One task of an array has the array's own id, and asking for that lists them all.
    let mut rows = output.lines().map(|line| line.split('|').map(str::trim).collect::<Vec<_>>());
    let row = rows.find(|row| row.first() == Some(&job.id.as_str()));
    let Some(&[_, end, limit, left]) = row.as_deref() else {
        return Err(format!("squeue does not list job {}: it printed {}", job.id, excerpt(&output)));
    };
    let span = |what, text| match text {
        "UNLIMITED" => Ok(Limit::Unlimited),
        _ if NO_FIGURE.contains(&text) => Ok(Limit::Unknown),
        _ => duration::slurm(text).map(Limit::Known).ok_or_else(|| unreadable("squeue", what, text)),
    };
    let (limit, left) = (span("the time limit", limit)?, span("the time left", left)?);
    // The end comes first: the time left misses a changed `EndTime` and depends on this host's clock.
    let end = match (clock::unix_time(end), left) {
        (Some(end), _) => Limit::Known(end),
        _ if end == "NONE" => Limit::Unlimited,
        // A date means that a wrapper dropped the time format; its zone is anyone's guess.
        _ if !NO_FIGURE.contains(&end) && end.parse::<jiff::civil::DateTime>().is_err() => {
            return Err(unreadable("squeue", "the end time", end));
        }
        (None, Limit::Known(left)) => Limit::Known(job.clock.end(asked, left)),
        (None, Limit::Unlimited) => Limit::Unlimited,
        (None, Limit::Unknown) => Limit::Unknown,
    };
    let lifetime = if let Limit::Known(limit) = limit { Some(limit) } else { None };
    Ok(Reading { end, lifetime, source: format!("squeue -j {}", job.id), ..Reading::default() })
}

pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    let step = variables.first_of(&["SLURM_STEP_ID", "SLURM_STEPID"]).and_then(|id| id.parse::<u32>().ok());
    step.is_some_and(|step| step < FIRST_SPECIAL_STEP)
}
