//! The variables by which MPI libraries, and scripts that were written for launchers, find their way under `--launcher builtin`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::Environment;
use berth_core::worker::Ranks;
use berth_topo::CpuSet;

use super::slurm;

/// Left to itself, Open MPI 4 takes a server that it does not know for none, and each rank runs alone.
const REQUIRED: [(&str, &str); 5] = [
    ("OMPI_MCA_schizo", "^orte,slurm,flux,alps,jsm"),
    ("OMPI_MCA_ess", "pmi"),
    // What a barrier does not bring cannot be fetched later.
    ("OMPI_MCA_pmix_base_async_modex", "0"),
    ("OMPI_MCA_pmix_base_collect_data", "1"),
    // In a Slurm job, Intel MPI would take the job's layout for the task's.
    ("I_MPI_NODEMAP_ALGORITHM", "pmi_process_mapping"),
];
/// The user's own settings go before these.
const DEFAULTS: [(&str, &str); 6] = [
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("OMPI_MCA_orte_bound_at_launch", "1"),
    ("MV2_ENABLE_AFFINITY", "0"),
    // These need no files in shared memory and no daemon.
    ("PMIX_MCA_gds", "hash"),
    ("PMIX_MCA_psec", "native"),
    ("OMPI_MCA_pmix", "^s1,s2,flux,cray,isolated"),
];

/// Those that would lead a library to another process manager.
pub(crate) fn misleads(name: &[u8]) -> bool {
    matches!(
        name,
        b"PMI_PORT"
            | b"PMI_ID"
            | b"PMI_FD"
            | b"PMI_JOBID"
            | b"PMI_SPAWNED"
            | b"I_MPI_PMI_LIBRARY"
            | b"I_MPI_PMI"
    ) || (name.starts_with(b"PMIX_") && !name.starts_with(b"PMIX_MCA_") && name != b"PMIX_INSTALL_PREFIX")
}

/// For all ranks of a node. `shared` is for the files of their shared memory, which ranks that are killed leave behind.
pub(crate) fn of_node(ranks: &Ranks, inherited: &Environment, shared: Option<&Path>) -> Environment {
    let mut defaults = Environment::from(DEFAULTS.map(|(name, value)| (name.into(), value.into())));
    for (name, folder) in ["vader", "sm"].into_iter().flat_map(|name| Some(name).zip(shared)) {
        defaults.insert(
            format!("OMPI_MCA_btl_{name}_backing_directory").into(),
            folder.as_os_str().as_bytes().into(),
        );
    }
    // Ranks that share a core must not spin on it.
    if CpuSet::from_iter(ranks.placements.iter().flat_map(|rank| Vec::from_iter(rank.cpus().iter()))).len()
        < ranks.placements.len()
    {
        defaults.insert("OMPI_MCA_mpi_oversubscribe".into(), "1".into());
    }
    defaults.retain(|name, _| !inherited.contains_key(name));
    defaults.extend(REQUIRED.map(|(name, value)| (name.into(), value.into())));
    defaults
}

/// As Hydra, Open MPI's launcher and `srun` have them.
pub(crate) fn of_rank(
    Ranks { seat, layout, .. }: &Ranks,
    local: u32,
    inherited: &Environment,
) -> Environment {
    let builtin = layout.lead.builtin.as_ref();
    let (rank, size) = (seat.first_rank + local, layout.rank_count());
    let mut numbers = vec![
        ("PMI_RANK", rank),
        ("PMI_SIZE", size),
        ("MPI_LOCALRANKID", local),
        ("MPI_LOCALNRANKS", seat.ranks),
    ];
    if builtin.is_some_and(|builtin| builtin.pmix.is_some()) {
        numbers.extend([
            ("OMPI_COMM_WORLD_RANK", rank),
            ("OMPI_COMM_WORLD_SIZE", size),
            ("OMPI_COMM_WORLD_LOCAL_RANK", local),
        ]);
        numbers.extend([("OMPI_COMM_WORLD_LOCAL_SIZE", seat.ranks), ("OMPI_COMM_WORLD_NODE_RANK", local)]);
    }
    if slurm::is_in_a_job(inherited) {
        numbers.extend([
            ("SLURM_PROCID", rank),
            ("SLURM_LOCALID", local),
            ("SLURM_NTASKS", size),
            ("SLURM_NPROCS", size),
        ]);
        numbers.push(("SLURM_NODEID", layout.position_of(seat) as u32));
    }
    numbers.into_iter().map(|(name, number)| (name.into(), number.to_string().into())).collect()
}
