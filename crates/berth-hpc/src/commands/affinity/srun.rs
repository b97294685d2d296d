//! The tasks of an `srun`, which descend from `slurmstepd` and not from it.
//!
//! It learns its step's number only after it has started, so its variables do not have that. But its
//! tasks are told the port on which it listens.

use berth_host::procfs;
use berth_worker::observe::Process;
use nix::unistd::Pid;

/// The first process of each of its tasks on this host. Any other program has none.
pub fn local_tasks(srun: &Process) -> Vec<Pid> {
    if srun.name != "srun" {
        return Vec::new();
    }
    let ports = procfs::listening_ports(srun.pid);
    let is_task = |process: &Process| {
        let port = process.variable("SLURM_SRUN_COMM_PORT").and_then(|port| port.parse().ok());
        // An srun on another host may have drawn the same port.
        let same_job =
            srun.variable("SLURM_JOB_ID").is_none_or(|job| process.variable("SLURM_JOB_ID") == Some(job));
        port.is_some_and(|port| ports.contains(&port))
            && same_job
            && Process::read(process.parent).is_some_and(|parent| parent.name.starts_with("slurmstepd"))
    };
    procfs::all().filter_map(Process::read).filter(is_task).map(|process| process.pid).collect()
}
