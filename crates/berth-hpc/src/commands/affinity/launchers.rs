//! Telling from a process and its parent whether a launcher started it as a rank.
//!
//! Rank variables are inherited: under `mpirun` in a Slurm step, `SLURM_PROCID` describes the step. So
//! having them means nothing. A rank begins where a launcher's daemon is the parent, or where they change.

use berth_worker::observe::Process;

pub struct Launcher {
    pub name: &'static str,
    /// How the names of its ranks' parents start.
    daemons: &'static [&'static str],
    rank: &'static str,
    /// Tells it from others that set the same rank variable, and from scripts that copy it.
    sign: &'static str,
    size: Option<&'static str>,
    /// Together they are the same for all ranks of a launch, and for no other launch at that time.
    identity: &'static [&'static str],
}

/// Where several could have started a process, the first did: MPI's launchers run inside steps.
const LAUNCHERS: [Launcher; 6] = [
    Launcher {
        name: "Open MPI",
        daemons: &["orted", "orterun", "prte", "mpirun", "mpiexec"],
        rank: "OMPI_COMM_WORLD_RANK",
        sign: "OMPI_COMM_WORLD_NODE_RANK",
        size: Some("OMPI_COMM_WORLD_SIZE"),
        // Version 4's namespace has only 16 bits of its own. The other is a random key.
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"],
    },
    Launcher {
        name: "PALS",
        daemons: &["palsd"],
        rank: "PALS_RANKID",
        sign: "PALS_LOCAL_RANKID",
        // Not set where PALS speaks PMIx.
        size: Some("PMI_SIZE"),
        identity: &["PALS_APID"],
    },
    Launcher {
        name: "Hydra",
        daemons: &["hydra_pmi_proxy", "pmi_proxy"],
        rank: "PMI_RANK",
        sign: "MPI_LOCALRANKID",
        size: Some("PMI_SIZE"),
        // Only the proxy's arguments name the launch.
        identity: &[],
    },
    Launcher {
        name: "Flux",
        daemons: &["flux-shell"],
        rank: "FLUX_TASK_RANK",
        sign: "FLUX_TASK_LOCAL_ID",
        size: Some("FLUX_JOB_SIZE"),
        identity: &["FLUX_JOB_ID"],
    },
    Launcher {
        name: "Berth",
        daemons: &[],
        rank: "BERTH_RANK",
        sign: "BERTH_LOCAL_RANK",
        size: None,
        identity: &["BERTH_DIR", "BERTH_JOB", "BERTH_TASK", "BERTH_ATTEMPT"],
    },
    Launcher {
        name: "srun",
        daemons: &["slurmstepd"],
        rank: "SLURM_PROCID",
        // A batch script has `SLURM_PROCID` too, but is no step of srun's.
        sign: "SLURM_STEP_NUM_TASKS",
        size: Some("SLURM_STEP_NUM_TASKS"),
        identity: &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// What launchers start in order to reach other nodes. These may have an outer launcher's variables.
const HELPERS: [&str; 7] =
    ["orted", "prted", "hydra_pmi_proxy", "hydra_bstrap_pr", "pmi_proxy", "srun", "ssh"];

/// The start of a rank.
pub struct Launched {
    pub launcher: &'static Launcher,
    pub rank: u32,
    pub size: Option<u32>,
    pub launch_id: Option<String>,
}

/// `None` unless `process` is the first of a rank. A parent outside our container cannot be seen.
pub fn launched(process: &Process, parent: Option<&Process>) -> Option<Launched> {
    if HELPERS.contains(&process.name.as_str()) {
        return None;
    }
    let number = |name| process.variable(name)?.parse::<u32>().ok();
    let mut possible = LAUNCHERS
        .iter()
        .filter(|launcher| number(launcher.rank).is_some() && number(launcher.sign).is_some());
    let is_parent = |launcher: &&Launcher| {
        parent.is_some_and(|parent| launcher.daemons.iter().any(|daemon| parent.name.starts_with(daemon)))
    };
    let is_new = |launcher: &&Launcher| {
        let mut names = launcher.identity.iter().chain([&launcher.rank]);
        parent.is_none_or(|parent| names.any(|name| parent.variable(name) != process.variable(name)))
    };
    let launcher = possible.clone().find(is_parent).or_else(|| possible.find(is_new))?;
    let values: Vec<&str> = launcher.identity.iter().filter_map(|name| process.variable(name)).collect();
    Some(Launched {
        launcher,
        rank: number(launcher.rank)?,
        size: launcher.size.and_then(number),
        launch_id: if values.is_empty() { parent.and_then(control_port) } else { Some(values.join(" ")) },
    })
}

/// The `HOST:PORT` at which a Hydra proxy reaches its `mpiexec`.
fn control_port(proxy: &Process) -> Option<String> {
    proxy.arguments().into_iter().skip_while(|word| word != "--control-port").nth(1)
}
