//! Steps that have all that the job has on their nodes, however the job asked for it.

use std::ffi::OsString;
use std::process::Command;

use super::parts;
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
/// is the same on every node, so nodes with unequal GPUs get a step each.
pub(crate) fn launchers(
    job: &Allocation,
    query: &Query,
    command: &[OsString],
) -> Result<Vec<Command>, String> {
    let mut launchers = Vec::new();
    for part in parts::all(&job.variables)? {
        // If Slurm does not say, its own choice holds, and the check of the grant tells what came of it.
        let gpus = part.gpus(job, query).unwrap_or_default();
        let steps: Vec<(usize, Vec<String>)> = match gpus.iter().min().zip(gpus.iter().max()) {
            None | Some((_, 0)) => vec![(part.nodes.len(), Vec::new())],
            Some((least, most)) if least == most => {
                vec![(part.nodes.len(), vec![format!("--gres=gpu:{most}")])]
            }
            Some(_) => {
                let on_node = |(node, count): (&String, &u64)| {
                    (1, vec![format!("--nodelist={node}"), on_one_node(*count)])
                };
                part.nodes.iter().zip(&gpus).map(on_node).collect()
            }
        };
        for (count, options) in steps {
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

fn on_one_node(gpus: u64) -> String {
    if gpus == 0 { "--gres=none".into() } else { format!("--gpus={gpus}") }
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

pub(crate) fn options(job: &Allocation, query: &Query, is_alone: bool) -> Vec<String> {
    let Some(part) = parts::own(&job.variables) else { return Vec::new() };
    let here = job.variables.get("SLURM_GPUS_ON_NODE").and_then(|count| count.parse().ok());
    let gpus = here.filter(|count| *count > 0).and_then(|here| match is_alone {
        true => Some(on_one_node(here)),
        false => {
            let least = part.gpus(job, query).ok().and_then(|gpus| gpus.into_iter().min()).unwrap_or(here);
            (least > 0).then(|| format!("--gres=gpu:{least}"))
        }
    });
    part.group.map(|group| format!("--het-group={group}")).into_iter().chain(gpus).collect()
}
