//! Steps that have all that the job has on their nodes, however the job asked for it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::Command;

use super::parts::{self, Part};
use crate::query::Query;
use crate::{Allocation, launch};

/// Starts of the names of variables that describe the job's own tasks. `srun` reads them as
/// options, and would give a node's only copy the share of one task.
const PER_TASK_VARIABLES: [&str; 21] = [
    "SLURM_CPUS_PER_",
    "SRUN_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_TRES_PER_TASK",
    "SLURM_GPUS_PER_",
    "SLURM_GRES",
    "SLURM_MEM_PER_GPU",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_HINT",
    "SLURM_THREADS_PER_CORE",
    "SLURM_CPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_GPU_BIND",
    "SLURM_TRES_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_DIST_PLANESIZE",
    "SLURM_HOSTFILE",
    "SLURM_EXACT",
    "SLURM_EXCLUSIVE",
    "SLURM_GPUS_HET_",
];

pub fn describes_slurm_tasks(variable: &[u8]) -> bool {
    variable == b"SLURM_GPUS" || PER_TASK_VARIABLES.iter().any(|start| variable.starts_with(start.as_bytes()))
}

/// One step for each part of the job. `--gpus` would spread a total as Slurm likes, and `--gres`
/// is the same on every node, so there is a step for each number of GPUs that some node has.
pub(crate) fn launchers(
    job: &Allocation,
    query: &Query,
    command: &[OsString],
) -> Result<Vec<Command>, String> {
    let mut launchers = Vec::new();
    for part in parts::all(&job.variables)? {
        // If Slurm does not say, its own choice holds, and the check of the grant tells what came of it.
        let gpus = part.gpus(job, query).unwrap_or_else(|_| vec![0; part.nodes.len()]);
        let counts = BTreeSet::from_iter(gpus.iter().copied());
        for &each in &counts {
            let count = gpus.iter().filter(|other| **other == each).count();
            let gres = match each {
                0 => (counts.len() > 1).then(|| "--gres=none".into()),
                _ => Some(format!("--gres=gpu:{each}")),
            };
            let options = gres.into_iter().chain(exclude(&part, &gpus, |other| other != each));
            let mut srun = srun(job, count)?;
            srun.args(part.group.map(|group| format!("--het-group={group}"))).args(options);
            // Anywhere on its command line, srun takes a lone colon for the start of another component.
            if command.iter().any(|word| word == ":") {
                srun.args(["/bin/sh", "-c"]).arg(launch::shell_line(command));
            } else {
                srun.args(command);
            }
            launchers.push(srun);
        }
    }
    Ok(launchers)
}

/// Slurm refuses or holds a step for the GPUs that other nodes lack, even one that names its own.
fn exclude(part: &Part, gpus: &[u64], is_unfit: impl Fn(u64) -> bool) -> Option<String> {
    let unfit = part.nodes.iter().zip(gpus).filter(|(_, count)| is_unfit(**count));
    let unfit: Vec<&str> = unfit.map(|(node, _)| node.as_str()).collect();
    (!unfit.is_empty()).then(|| format!("--exclude={}", unfit.join(",")))
}

fn srun(job: &Allocation, nodes: usize) -> Result<Command, String> {
    let mut srun = launch::launcher(&job.variables, "srun")?;
    for name in job.variables.0.keys().filter(|name| describes_slurm_tasks(name.as_bytes())) {
        srun.env_remove(name);
    }
    // One task that runs out of memory must not end the step.
    srun.env("SLURM_OOM_KILL_STEP", "0");
    // Few steps at once can have Slingshot, and workers do not need it.
    if job.variables.0.keys().any(|name| name.starts_with("SLINGSHOT_"))
        || std::path::Path::new("/dev/cxi0").exists()
    {
        srun.env("SLURM_NETWORK", "no_vni");
    }
    srun.args(["--overlap", "--whole", &format!("--nodes={nodes}"), &format!("--ntasks={nodes}")]);
    srun.args(["--ntasks-per-node=1", "--cpu-bind=none"]);
    // Whatever the site's defaults, a copy outlives another's lost node, failure or early exit.
    srun.args(["--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]);
    Ok(srun)
}

pub(crate) fn options(job: &Allocation, query: &Query, nodes: &[&str]) -> Vec<String> {
    let Some(part) = parts::own(&job.variables) else { return Vec::new() };
    let mut options = Vec::from_iter(part.group.map(|group| format!("--het-group={group}")));
    let here = job.variables.get("SLURM_GPUS_ON_NODE").and_then(|count| count.parse().ok());
    let Some(here) = here.filter(|count| *count > 0) else { return options };
    let gpus = (part.nodes.len() > 1).then(|| part.gpus(job, query).ok()).flatten().unwrap_or_default();
    let ours = part.nodes.iter().zip(&gpus).filter(|(node, _)| nodes.contains(&node.as_str()));
    let least = ours.map(|(_, count)| *count).fold(here, u64::min);
    if least > 0 {
        options.push(format!("--gres=gpu:{least}"));
        options.extend(exclude(&part, &gpus, |other| other < least));
    }
    options
}
