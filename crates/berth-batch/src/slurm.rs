//! Slurm. It limits wall time only.

use std::ffi::OsString;
use std::process::Command;
use std::time::SystemTime;

use crate::query::{Query, excerpt, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Limit, Reading, clock, duration, expand_hosts, launch};

/// Job id, end, limit and time left. `%A` differs between an array's tasks, as `SLURM_JOB_ID` does.
const FORMAT: &str = "%A|%e|%l|%L";

/// What `squeue` prints for a time that it cannot give. `INVALID` is mostly a job past its limit.
const NO_FIGURE: [&str; 6] = ["N/A", "Unknown", "None", "NOT_SET", "Partition_Limit", "INVALID"];

/// Step ids from here up stand for the batch script and the extern and interactive steps.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// Starts of the names of variables that describe the job's own tasks. `srun` reads them as
/// options, and would give a node's only copy the share of one task.
pub const PER_TASK_VARIABLES: [&str; 17] = [
    "SLURM_CPUS_PER_TASK",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_TRES_PER_TASK",
    "SLURM_GPUS_PER_TASK",
    "SLURM_CPUS_PER_GPU",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_CPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_DIST_PLANESIZE",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
];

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

pub(crate) fn hosts(job: &Allocation) -> Result<Vec<String>, String> {
    let list = job.variables.first_of(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
    expand_hosts(list.ok_or("SLURM_JOB_NODELIST is not set")?)
}

pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    let step = variables.first_of(&["SLURM_STEP_ID", "SLURM_STEPID"]).and_then(|id| id.parse::<u32>().ok());
    step.is_some_and(|step| step < FIRST_SPECIAL_STEP)
}

pub(crate) fn launchers(job: &Allocation, command: &[OsString]) -> Result<Vec<Command>, String> {
    let count = job.nodes()?.len();
    let mut srun = launch::launcher(&job.variables, "srun")?;
    for name in job.variables.0.keys() {
        if PER_TASK_VARIABLES.iter().any(|start| name.starts_with(start)) {
            srun.env_remove(name);
        }
    }
    srun.args(["--overlap", "--whole", &format!("--nodes={count}"), &format!("--ntasks={count}")]);
    srun.arg("--ntasks-per-node=1");
    // Whatever the site's defaults, a copy outlives another's lost node, failure or early exit.
    srun.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]);
    // Anywhere on its command line, srun takes a lone colon for the start of another component.
    if command.iter().any(|word| word == ":") {
        srun.args(["/bin/sh", "-c"]).arg(launch::shell_line(command));
    } else {
        srun.args(command);
    }
    Ok(vec![srun])
}
