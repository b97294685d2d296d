//! `berth affinity` on processes that Berth did not start. Real launchers are in `scripts/affinity.sh`.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::isolated::as_root;
use crate::support::*;

/// The variables of one rank of an Open MPI launch.
fn open_mpi(launch: &str, rank: u32, size: u32) -> String {
    format!(
        "env PMIX_NAMESPACE={launch} OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_NODE_RANK={rank} OMPI_COMM_WORLD_SIZE={size}"
    )
}

/// The GPU mask marks whose answer it is.
fn each_rank(sh: &Shell, variables: &str, gpu: u32, options: &str) -> Process {
    sh.start(&format!("{variables} CUDA_VISIBLE_DEVICES={gpu} berth affinity --each-rank --json {options}"))
}

fn field_of_ranks(ran: &Ran, field: &str) -> serde_json::Value {
    column(&serde_json::from_str::<serde_json::Value>(&ran.stdout).unwrap()[0]["ranks"], field)
}

#[test]
fn bad_usage_is_refused() {
    let sh = Shell::new();
    sh.refuses("berth affinity --pid 2147483647", "there is no process 2147483647");
    sh.refuses("berth affinity --pid 1 --each-rank", "cannot be used with");
    sh.refuses("berth affinity --pid 1 --columns 19", "20");
    sh.refuses(
        "SLURM_PROCID=0 SLURM_LOCALID=0 berth affinity --each-rank",
        "found no launcher's rank variables",
    );
    sh.refuses("PMI_RANK=0 MPI_LOCALRANKID=0 PMI_SIZE=2 berth affinity --each-rank", "--launch-id");
    sh.write("file", "");
    sh.run(&format!("{} berth affinity --each-rank --dir file", open_mpi("a", 0, 2)))
        .exits(3)
        .says("cannot meet in");
}

#[test]
fn a_tree_without_ranks_has_an_entry_for_each_mask() {
    if !has("CPUs 0 and 1", "taskset -c 0 true && taskset -c 1 true") {
        return;
    }
    let sh = Shell::new();
    sh.write("hold", "echo $$ >> up; exec sleep 1000");
    let tree = sh
        .start("taskset -c 0 sh -c 'sh hold & taskset -c 1 sh hold & CUDA_VISIBLE_DEVICES=5 sh hold & wait'");
    sh.await_lines("up", 3);
    let ran =
        sh.run(&format!("berth affinity --json --pid {}", tree.pid())).exits(0).says("no launcher's ranks");
    assert_eq!(field_of_ranks(&ran, "cpus"), json!([[0], [1], [0]]));
    assert_eq!(field_of_ranks(&ran, "gpus")[2], json!(["5"]));
    assert_eq!(field_of_ranks(&ran, "label")[0], format!("pid {} (sh) and 1 more", tree.pid()));

    let page = sh.out(&format!("berth affinity --columns 30 --pid {}", tree.pid()));
    assert!(page.lines().all(|line| line.len() <= 30), "{page}");
    assert!(page.contains("Threads:\nH0 Lrank 0: 2 threads") && !page.contains("planned"), "{page}");
}

#[test]
fn children_belong_to_their_rank_and_an_outer_launch_gives_way() {
    let sh = Shell::new();
    sh.write("rank", "CUDA_VISIBLE_DEVICES=$1 sh -c 'echo >> up; exec sleep 1000'; :");
    sh.write(
        "launch",
        format!("{} sh rank 7 & {} sh rank 6 & wait", open_mpi("a", 5, 8), open_mpi("a", 4, 8)),
    );
    let step = sh.start("env SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_ID=0 sh launch");
    sh.await_lines("up", 2);
    let ran = sh.run(&format!("berth affinity --json --pid {}", step.pid())).exits(0);
    assert_eq!(field_of_ranks(&ran, "rank"), json!([4, 5]));
    assert_eq!(field_of_ranks(&ran, "gpus"), json!([["6"], ["7"]]));
    assert_eq!(field_of_ranks(&ran, "threads")[0].as_array().unwrap().len(), 2);
}

#[test]
fn launches_at_the_same_time_do_not_mix_and_leave_nothing() {
    let sh = Shell::new();
    let [a0, b1, b0, a1] = [("a", 0, 0), ("b", 1, 3), ("b", 0, 2), ("a", 1, 1)]
        .map(|(launch, rank, gpu)| each_rank(&sh, &open_mpi(launch, rank, 2), gpu, ""))
        .map(|rank| rank.finish().exits(0));
    assert_eq!(field_of_ranks(&a0, "gpus"), json!([["0"], ["1"]]));
    assert_eq!(field_of_ranks(&b0, "gpus"), json!([["2"], ["3"]]));
    assert_eq!(a1.stdout + &b1.stdout + &sh.out("ls .berth"), "");
}

#[test]
fn what_a_killed_launch_left_is_not_read_and_is_removed_a_day_later() {
    let sh = Shell::new();
    let rank = |rank, gpu| each_rank(&sh, &open_mpi("a", rank, 3), gpu, "");
    let killed = [rank(0, 9), rank(1, 9)];
    until("rank 1 has answered", || sh.run("ls .berth/*/1").code == 0);
    killed.into_iter().for_each(|rank| _ = rank.stop_with(Signal::SIGKILL));

    let others = [rank(2, 2), rank(1, 1)];
    until("rank 2 has answered the dead call", || sh.run("ls .berth/*/2").code == 0);
    assert_eq!(field_of_ranks(&rank(0, 0).finish().exits(0), "gpus"), json!([["0"], ["1"], ["2"]]));
    others.into_iter().for_each(|rank| _ = rank.finish().exits(0));

    sh.out("mkdir .berth/affinity-of-mine; touch -d '2 days ago' .berth/*");
    each_rank(&sh, &open_mpi("b", 0, 2), 0, "--timeout 0").finish().exits(3);
    assert_eq!(sh.out("ls .berth"), "affinity-of-mine\n");
}

#[test]
fn missing_ranks_are_named_and_the_rest_are_shown() {
    let sh = Shell::new();
    let elsewhere = each_rank(&sh, &open_mpi("a", 1, 4), 1, "--timeout 0 --dir unshared");
    let first = each_rank(&sh, &open_mpi("a", 0, 4), 0, "--timeout 100ms").finish().exits(3);
    assert_eq!(
        field_of_ranks(&first.says("ranks 1-3 did not answer within 100ms").says("--dir"), "rank"),
        json!([0])
    );
    elsewhere.finish().exits(3).says("did not hear from rank 0");
}

#[test]
fn without_a_number_of_ranks_it_waits_until_no_more_come() {
    let sh = Shell::new();
    let pals =
        |rank| each_rank(&sh, &format!("env PALS_APID=a PALS_RANKID={rank} PALS_LOCAL_RANKID={rank}"), 0, "");
    let [.., first] = [2, 1, 0].map(pals).map(|rank| rank.finish().exits(0));
    assert_eq!(field_of_ranks(&first.says("PALS does not say how many"), "rank"), json!([0, 1, 2]));
}

const LAUNCHERS: &str =
    "command -v mpirun.openmpi && command -v mpiexec.mpich && taskset -c 0 true && taskset -c 1 true";

#[test]
fn under_open_mpi_and_hydra() {
    as_root("Open MPI and MPICH on two cores", LAUNCHERS, "affinity.sh local");
}

#[test]
fn across_two_slurm_nodes() {
    let check = format!("command -v slurmctld && {LAUNCHERS}");
    as_root("Slurm, Open MPI and MPICH on two cores", &check, "affinity.sh slurm");
}
