//! A worker is as a rule a Slurm step itself, and its variables say so. Left as they are, they would
//! make `srun` and `mpirun` inside a task wait for the worker's step, or copy its shape.

use berth_core::job::Environment;

/// Starts of the names of variables that describe one step, or one task of it.
const OF_A_STEP: [&str; 16] = [
    "SLURM_STEP",
    "SLURM_CPU_BIND",
    "SLURM_MEM_BIND",
    "SLURM_DISTRIBUTION",
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_PROCID",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_TASK_PID",
    "SLURM_SRUN_",
    "SLURM_LAUNCH_NODE",
    "SLURM_PMI",
    "SRUN_DEBUG",
    "PMI_",
    "PMIX_",
];

pub(super) fn is_in_a_job(variables: &Environment) -> bool {
    variables.get(&b"SLURM_JOB_ID"[..]).is_some_and(|id| !id.is_empty())
}

/// Makes a worker's variables those of a job script whose steps may overlap.
pub fn leave_step(variables: &mut Environment) {
    if !is_in_a_job(variables) {
        return;
    }
    variables.insert("SLURM_OVERLAP".into(), "1".into());
    if variables.contains_key(&b"SLURM_STEP_ID"[..]) {
        let is_setting = |name: &[u8]| name.starts_with(b"PMIX_MCA_");
        variables.retain(|name, _| {
            is_setting(name) || !OF_A_STEP.iter().any(|start| name.starts_with(start.as_bytes()))
        });
        for (name, of_job) in
            [("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), ("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE")]
        {
            let value = variables.get(of_job.as_bytes()).cloned();
            variables.extend(value.map(|value| (name.into(), value)));
        }
    }
}

/// This node's position and name in its job.
pub fn this_node() -> Option<(u32, String)> {
    let name = std::env::var("SLURMD_NODENAME").ok()?;
    let nodes = berth_batch::expand_hosts(&std::env::var("SLURM_JOB_NODELIST").ok()?).ok()?;
    Some((nodes.iter().position(|node| *node == name)? as u32, name))
}
