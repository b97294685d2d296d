//! A worker is as a rule a Slurm step itself, and its variables say so. Left as they are, they would
//! make `srun` and `mpirun` inside a task wait for the worker's step, or copy its shape.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_batch::System;
use berth_core::job::Environment;
use berth_core::watch::Refusal;
use bstr::ByteSlice;

/// For a step that does nothing, on a busy controller.
const PROBE_TIME: Duration = Duration::from_secs(20);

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

pub fn is_in_a_job(variables: &Environment) -> bool {
    variables.get(&b"SLURM_JOB_ID"[..]).is_some_and(|id| !id.is_empty())
}

/// Makes a worker's variables those of a job script whose steps may overlap.
pub fn leave_step(variables: &mut Environment) {
    if !is_in_a_job(variables) {
        return;
    }
    variables.insert("SLURM_OVERLAP".into(), "1".into());
    // It has kept the workers' step off the fast network.
    variables.retain(|name, value| name != b"SLURM_NETWORK" || value != b"no_vni");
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
        // `srun` has copied that of the job script's node, and bash does not correct it.
        variables.entry("HOSTNAME".into()).and_modify(|name| *name = berth_host::identity::host().into());
    }
}

/// This node's position and name in its job.
pub fn this_node() -> Option<(u32, String)> {
    let name = std::env::var("SLURMD_NODENAME").ok()?;
    let nodes = berth_batch::expand_hosts(&std::env::var("SLURM_JOB_NODELIST").ok()?).ok()?;
    Some((nodes.iter().position(|node| *node == name)? as u32, name))
}

pub fn as_text(variables: &Environment) -> BTreeMap<String, String> {
    variables.iter().map(|(name, value)| (name.to_str_lossy().into(), value.to_str_lossy().into())).collect()
}

/// For a step on this node and these others.
pub fn step_options(variables: &Environment, nodes: &[&str]) -> Vec<String> {
    let job = berth_batch::detect(&as_text(variables)).into_iter().find(|job| job.system == System::Slurm);
    job.map(|job| job.slurm_step_options(nodes)).unwrap_or_default()
}

/// Why a launcher has started no rank, if Slurm is the cause. Its errors may have gone to a file, so
/// we also try a step of our own.
pub fn refusal(errors: &[u8], variables: &Environment) -> Option<Refusal> {
    let read = |text: &[u8]| {
        let known = [
            ("Step limit reached", Refusal::StepLimit),
            ("Error configuring interconnect", Refusal::Interconnect),
        ];
        known.into_iter().find(|(words, _)| text.contains_str(words)).map(|(_, refusal)| refusal)
    };
    read(errors).or_else(|| {
        let (mut variables, options) = (as_text(variables), step_options(variables, &[]));
        variables.retain(|name, _| !berth_batch::describes_slurm_tasks(name.as_bytes()));
        let part = options.iter().map(String::as_str).filter(|option| option.starts_with("--het-group"));
        let words: Vec<&str> =
            ["srun", "--nodes=1", "--ntasks=1"].into_iter().chain(part).chain(["true"]).collect();
        read(berth_batch::words_of(&words, variables, PROBE_TIME).ok()?.as_bytes())
    })
}
