//! The tasks of an `srun`, which descend from `slurmstepd` and not from it.
//!
//! It learns its step's number only after it has started, so its variables do not have that. But its
//! tasks are told the port on which it listens.

use std::fs;

use berth_worker::observe::Process;
use nix::unistd::Pid;

/// The state of a listening socket in `/proc/net/tcp`.
const LISTENING: &str = "0A";

/// The first process of each of its tasks on this host. Any other program has none.
pub fn local_tasks(srun: &Process) -> Vec<Pid> {
    if srun.name != "srun" {
        return Vec::new();
    }
    let ports = listening_ports(srun.pid);
    let is_task = |process: &Process| {
        let port = process.variable("SLURM_SRUN_COMM_PORT").and_then(|port| port.parse().ok());
        // An srun on another host may have drawn the same port.
        let same_job =
            srun.variable("SLURM_JOB_ID").is_none_or(|job| process.variable("SLURM_JOB_ID") == Some(job));
        port.is_some_and(|port| ports.contains(&port))
            && same_job
            && Process::read(process.parent).is_some_and(|parent| parent.name.starts_with("slurmstepd"))
    };
    let names = fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter_map(Process::read).filter(is_task).map(|process| process.pid).collect()
}

fn listening_ports(pid: Pid) -> Vec<u16> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let open: Vec<_> = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok()).collect();
    let port = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, LISTENING, _, _, _, _, _, inode, ..]
            if open.contains(&format!("socket:[{inode}]").into()) =>
        {
            u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok()
        }
        _ => None,
    };
    let tables = ["tcp", "tcp6"]
        .map(|table| fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(port).collect()
}
