//! Which variables a task gets from its submitter, and which from its worker.
//! `docs/reference.md` has the same lists.

use std::collections::BTreeMap;

use berth_topo::{GPU_MASK_VARIABLES, Share};

use super::submission::Job;

pub type Environment = BTreeMap<Vec<u8>, Vec<u8>>;

/// They describe where a process is, so the submitter's would be wrong on the worker's node.
/// Here and below, a `*` stands for any ending.
const OF_A_PLACE: &str = "SLURM_* SLURMD_* PBS_* LSB_* LSF_* SGE_* _CONDOR_* FLUX_* PMIX_* ALPS_* JSM_* SLINGSHOT_* \
    OMPI_COMM_WORLD_* MPI_LOCAL* \
    PMI_RANK PMI_SIZE PMI_LOCAL_* PMI_UNIVERSE_SIZE PMI_JOBID PMI_ID PMI_FD PMI_PORT PMI_KVSNAME PMI_SPAWNED \
    PMI_SHARED_SECRET PMI_CONTROL_* PMI_HOSTNAME PMI_PROCESS_MAPPING \
    PALS_APID PALS_APINFO PALS_RANKID PALS_NODEID PALS_LOCAL_* PALS_DEPTH PALS_SPOOL_DIR PALS_FD PALS_HOST* \
    HOSTNAME HOST TMPDIR XDG_RUNTIME_DIR KRB5CCNAME JOB_ID NSLOTS NHOSTS NCPUS PE_HOSTFILE MACHINEFEATURES JOBFEATURES \
    CUDA_DEVICE_ORDER ZE_FLAT_DEVICE_HIERARCHY";
/// Settings among the names of places.
const SETTINGS: &str = "PMIX_MCA_*";
/// A task that was not given these gets the worker's: few programs work without the first, and
/// job scripts set the others for their launcher.
const FALLBACKS: &str = "PATH HOME USER LOGNAME BERTH_LISTEN PMI_* PALS_* PMIX_MCA_*";
/// What an enclosing task was told about itself, and must not pass on.
const OF_A_TASK: &str = "BERTH_RANK* BERTH_LOCAL_RANK* BERTH_HOSTFILE* BERTH_JOB* BERTH_TASK* BERTH_ATTEMPT* BERTH_ENTRY* \
    BERTH_CPUS* BERTH_GPUS* BERTH_FIELD_* BERTH_PARAM_* BERTH_RESULT BERTH_RESOURCE_* BERTH_DEADLINE* BERTH_TIME_LEFT* BERTH_POWER* BERTH_WORK_LEFT* \
    BERTH_CONTINUES BERTH_SCRATCH";

/// Set in a task whose own launchers are kept in its place, to the folder that was put first in its
/// `PATH`, if any. The names below are then Berth's, and must not reach another job.
pub const CONFINED: &str = "BERTH_CONFINED";
const OF_CONFINEMENT: &str = "OMPI_MCA_hwloc_base_binding_policy PRTE_MCA_hwloc_default_binding_policy \
    OMPI_MCA_rmaps_base_oversubscribe PRTE_MCA_rmaps_default_mapping_policy OMPI_MCA_ras PRTE_MCA_ras \
    OMPI_MCA_orte_fork_agent PRTE_MCA_odls_base_exec_agent OMPI_MCA_orte_set_default_slots PRTE_MCA_prte_set_default_slots \
    HYDRA_RMK HYDRA_LAUNCHER I_MPI_HYDRA_BOOTSTRAP MV2_ENABLE_AFFINITY";

/// Undoes what a worker has done to keep a task's own launchers in its place.
pub fn leave_confinement(variables: &mut Environment) {
    let Some(folder) = variables.remove(CONFINED.as_bytes()) else { return };
    variables.retain(|name, _| !is_among(OF_CONFINEMENT, name));
    if let Some(path) = variables.get_mut(&b"PATH"[..]).filter(|_| !folder.is_empty()) {
        *path = bstr::join(":", path.split(|byte| *byte == b':').filter(|entry| *entry != folder));
    }
}

/// Whether a variable has OpenMP pin threads to CPUs of its own choosing. Places such as `cores` lie
/// within the mask.
pub fn overrides_binding(name: &[u8], value: &[u8]) -> bool {
    matches!(name, b"GOMP_CPU_AFFINITY" | b"KMP_AFFINITY")
        || (name == b"OMP_PLACES" && !value.first().is_some_and(u8::is_ascii_alphabetic))
}

fn is_among(names: &str, name: &[u8]) -> bool {
    let fits = |known: &str| {
        known.strip_suffix('*').map_or(name == known.as_bytes(), |start| name.starts_with(start.as_bytes()))
    };
    names.split(' ').any(fits)
}

pub fn describes_a_place(name: &[u8]) -> bool {
    (is_among(OF_A_PLACE, name) && !is_among(SETTINGS, name)) || is_gpu_mask(name)
}

pub(super) fn is_gpu_mask(name: &[u8]) -> bool {
    GPU_MASK_VARIABLES.iter().any(|mask| name == mask.as_bytes())
}

pub(super) fn merge(job: &Job, of_worker: &Environment) -> Environment {
    let is_passed = |name: &[u8]| {
        !describes_a_place(name) && !is_among(OF_A_TASK, name) && name != Share::VARIABLE.as_bytes()
    };
    let submitted = job.environment.iter().filter(|(name, _)| is_passed(name));
    let mut environment: Environment =
        submitted.map(|(name, value)| (name.to_vec(), value.to_vec())).collect();
    leave_confinement(&mut environment);
    for (name, value) in
        of_worker.iter().filter(|(name, _)| describes_a_place(name) || is_among(FALLBACKS, name))
    {
        environment.entry(name.clone()).or_insert_with(|| value.clone());
    }
    environment
}
