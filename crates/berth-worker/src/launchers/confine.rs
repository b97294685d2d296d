//! Keeping a task in its place when it runs `mpirun` or `srun` itself.
//!
//! Left alone, a launcher takes the whole allocation for its own, and binds from core 0. `mpirun`
//! can be told otherwise by variables, which outlast a `module load`. `srun` cannot be kept to one
//! node in that way, so in a Slurm job a task finds [`super::own_srun`] first in its `PATH`.
//!
//! [`berth_core::job::leave_confinement`] undoes all this, and must know every name.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::{CONFINED, Environment};
use berth_host::find_program;
use berth_topo::Placement;
use parking_lot::Mutex;
use tempfile::TempDir;

use super::{own_srun, slurm};

/// Where two names stand together, they are those of Open MPI 4 and 5.
const EVERYWHERE: [(&str, &str); 5] = [
    ("OMPI_MCA_hwloc_base_binding_policy", "none"),
    ("PRTE_MCA_hwloc_default_binding_policy", "none"),
    // More ranks than cores are slow, but no reason to fail: a finding tells of it.
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ("MV2_ENABLE_AFFINITY", "0"),
];
const IN_AN_ALLOCATION: [(&str, &str); 5] = [
    ("OMPI_MCA_ras", "^slurm,tm,lsf,gridengine"),
    ("PRTE_MCA_ras", "^slurm,pbs,lsf,gridengine"),
    ("HYDRA_RMK", "user"),
    ("HYDRA_LAUNCHER", "fork"),
    ("I_MPI_HYDRA_BOOTSTRAP", "fork"),
];

pub struct Confinement {
    is_in_an_allocation: bool,
    has_taskset: bool,
    links: Mutex<Option<TempDir>>,
}

impl Confinement {
    /// From the worker's variables, and the path of this program.
    pub fn new(variables: &Environment, berth: &Path) -> Self {
        let link = || -> std::io::Result<TempDir> {
            let folder = TempDir::with_prefix("berth-bin-")?;
            own_srun::NAMES
                .iter()
                .try_for_each(|name| std::os::unix::fs::symlink(berth, folder.path().join(name)))?;
            Ok(folder)
        };
        let links = slurm::is_in_a_job(variables).then(link).and_then(|links| {
            links
                .inspect_err(|error| {
                    tracing::warn!("cannot use TMPDIR ({error}), so a task's own srun may leave its place")
                })
                .ok()
        });
        Self {
            is_in_an_allocation: !berth_batch::detect(&slurm::as_text(variables)).is_empty(),
            has_taskset: find_program(b"taskset", None, b"/").is_ok(),
            links: Mutex::new(links),
        }
    }

    pub fn add_for_job(&self, variables: &mut Environment) {
        let settings = EVERYWHERE.iter().chain(IN_AN_ALLOCATION.iter().filter(|_| self.is_in_an_allocation));
        variables.extend(settings.map(|(name, value)| (name.as_bytes().into(), value.as_bytes().into())));
        let folder = self.links.lock().as_ref().map(|links| links.path().as_os_str().as_bytes().to_vec());
        if let Some((folder, path)) = folder.as_ref().zip(variables.get_mut(&b"PATH"[..])) {
            *path = [folder, &b":"[..], path].concat();
        }
        variables.insert(CONFINED.into(), folder.unwrap_or_default());
    }

    /// What `--env` has set stays.
    pub fn add_for_task(&self, variables: &mut Environment, placement: &Placement) {
        let mut set = |names: [&str; 2], value: String| {
            names
                .into_iter()
                .for_each(|name| _ = variables.entry(name.into()).or_insert_with(|| value.clone().into()))
        };
        set(
            ["OMPI_MCA_orte_set_default_slots", "PRTE_MCA_prte_set_default_slots"],
            placement.cores.len().to_string(),
        );
        // It runs after the script's own `--bind-to core` has been applied.
        if self.has_taskset {
            set(
                ["OMPI_MCA_orte_fork_agent", "PRTE_MCA_odls_base_exec_agent"],
                format!("taskset -c {}", placement.cpus()),
            );
        }
    }

    /// When the worker ends.
    pub fn remove_links(&self) {
        self.links.lock().take();
    }
}
