//! The scripts in `tests/scripts`, which need namespaces or a kernel of their own.

use crate::support::*;

/// Everything that the script starts or mounts ends with it, and it has no network but its own.
const NAMESPACES: &str = "unshare --map-root-user --mount --net --pid --mount-proc --kill-child";

pub fn in_namespaces(script: &str) {
    if has(
        "namespaces and iproute2",
        &format!("PATH=$PATH:/sbin {NAMESPACES} ip link add near type veth peer name far"),
    ) {
        let ran = Shell::new()
            .run(&format!("{NAMESPACES} bash {}/{script}", crate_file("tests/scripts").display()))
            .exits(0);
        assert!(ran.stdout.ends_with("passed\n"), "{ran:#?}");
    }
}

#[test]
fn a_partition_shorter_than_the_lease_costs_nothing() {
    in_namespaces("partition.sh short");
}

#[test]
fn in_a_longer_partition_no_task_runs_in_two_places() {
    in_namespaces("partition.sh long");
}

#[test]
fn a_worker_finds_the_one_address_that_it_can_reach() {
    in_namespaces("partition.sh addresses");
}

#[test]
fn a_full_disk_refuses_submissions_and_loses_nothing() {
    in_namespaces("full-disk.sh");
}

#[test]
fn on_a_full_disk_a_run_ends_and_a_server_frees_its_own_folder() {
    in_namespaces("no-room.sh");
}

/// As [`in_namespaces`], for daemons that change their user and so need the real root.
pub fn as_root(what: &str, check: &str, script: &str) {
    let isolate = format!(
        "{} isolate unshare --mount --pid --mount-proc --kill-child",
        crate_file("../../rigs/slurm-cluster").display()
    );
    if has(&format!("root and {what}"), &format!("PATH=$PATH:/usr/sbin:/sbin; {isolate} true && {check}")) {
        let script = format!("{isolate} bash {}/{script}", crate_file("tests/scripts").display());
        let ran = Shell::new().start(&script).finish_within(std::time::Duration::from_secs(600)).exits(0);
        assert!(ran.stdout.ends_with("passed\n"), "{ran:#?}");
    }
}

pub const MPI: &str = "command -v mpicc.openmpi mpicc.mpich && [ $(nproc) -ge 2 ]";

pub fn with_mpi_and_slurm(script: &str) {
    as_root("both MPIs, Slurm and jq", &format!("{MPI} && command -v slurmctld && command -v jq"), script);
}

fn in_slurm(part: &str) {
    as_root(
        "Slurm on two cores",
        "command -v slurmctld slurmd munged && [ $(nproc) -ge 2 ]",
        &format!("slurm.sh {part}"),
    );
}

#[test]
fn in_slurm_a_run_uses_every_node_and_only_its_part_of_each() {
    in_slurm("places");
}

#[test]
fn in_slurm_changed_limits_are_noticed_and_a_second_submission_finishes() {
    in_slurm("limits");
}

#[test]
fn in_slurm_a_sick_node_leaves_no_trace_in_the_output() {
    in_slurm("sick");
}

#[test]
fn in_slurm_a_node_crash_loses_no_task() {
    in_slurm("crash");
}

#[test]
fn hosts_are_reached_over_ssh() {
    let sshd = crate_file("../../rigs/sshd").display().to_string();
    let cache = format!("{}/.cache/berth-sshd", std::env::var("HOME").unwrap());
    as_root("an sshd (rigs/sshd --setup)", &format!("{sshd} --ready"), &format!("ssh.sh {cache}/sshd"));
}

#[test]
fn on_a_numa_kernel_masks_and_memory_policies_are_applied() {
    let rig = crate_file("../../rigs/numa-vm").display().to_string();
    if has(
        "Open MPI and the numa-vm rig (rigs/numa-vm --setup)",
        &format!("{rig} --ready && command -v mpicc.openmpi"),
    ) {
        let cache = std::env::var("NUMA_VM_CACHE")
            .unwrap_or_else(|_| format!("{}/.cache/numa-vm", std::env::var("HOME").unwrap()));
        let script = crate_file("tests/scripts/numa.sh");
        let (sh, data) = (Shell::new(), crate_file("tests/data").display().to_string());
        sh.out(&format!(
            "cc -fopenmp -o openmp {data}/openmp-probe.c && mpicc.openmpi -o openmpi {data}/mpi-probe.c && cc -o hoard {data}/hoard.c"
        ));
        let ran = sh
            .start(&format!("env NUMA_VM_CACHE={cache} {rig} -- bash {}", script.display()))
            .finish_within(std::time::Duration::from_secs(400))
            .exits(0);
        assert!(ran.stdout.ends_with("passed\n"), "{ran:#?}");
    }
}
