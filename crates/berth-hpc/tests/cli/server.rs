//! A standing server with workers, on a good day.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn without_a_server_the_message_says_how_to_start_one() {
    let sh = Shell::new();
    for command in [
        "submit -- true",
        "worker start",
        "worker start --detach",
        "server status",
        "job list",
        "job cancel 1",
    ] {
        sh.run(&format!("berth {command}")).exits(3).says("start one with `berth server start --detach`");
    }
}

#[test]
fn a_whole_visit_in_the_background() {
    let sh = Shell::new();
    let visit = "set -e; trap 'berth server stop 2> /dev/null || true' EXIT
        berth server start --detach | cat > /dev/null
        berth worker start --detach --json 2>&1 | cat > worker
        berth worker wait 1
        berth submit --array 1-3 -- echo hello {task}
        berth job wait last
        berth server stop
        berth log 1";
    assert_eq!(sh.out(visit), "1\nhello 1\nhello 2\nhello 3\n");
    let pid = sh.json("cat worker")["pid"].as_i64().unwrap();
    until("the worker has gone with its server", || !is_alive(pid as i32));
    assert_eq!(column(&sh.json("berth worker list --all --json"), "state"), json!(["stopped"]));
}

#[test]
fn status_and_lists_as_json() {
    let sh = Shell::new();
    let (server, worker) = (sh.server(), sh.worker(FOUR));
    let status = sh.json("berth server status --json");
    assert!(
        status["pid"] == server.pid() && status["addresses"][0].as_str().unwrap().starts_with("127.0.0.1:")
    );
    let listed = &sh.json("berth worker list --json")[0];
    assert_eq!(
        json!([listed["worker"], listed["pid"], listed["state"]]),
        json!([1, worker.pid(), "running"])
    );
    assert_eq!(sh.json("berth submit --json --wait -- true"), json!({"job": 1}));
    sh.run("berth submit --wait --shell 'echo why >&2; exit 3'")
        .exits(1)
        .says("task 1 exited with code 3\n    why");
    sh.out("berth submit -- true; berth submit -- true; berth job wait 3 4");
    assert_eq!(column(&sh.json("berth job list 1,3-9 last --json"), "job"), json!([1, 3, 4]));
    assert_eq!(column(&sh.json("berth job list --state failed --json"), "job"), json!([2]));
    sh.run("berth job wait all").exits(1);
    sh.refuses("berth job wait 1,7", "there is no job 7");
}

#[test]
fn scripts_carry_options_and_the_command_line_wins() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("job.sh", "#!/usr/bin/env bash\n#BERTH --name 'my job' --cores 3\n\n#BERTH --array 1-2 # two\necho $OMP_NUM_THREADS $1 ${BASH_VERSION:+bash}\n#BERTH --cores 9\n");
    sh.run("berth submit --wait job.sh arg{task}").exits(0).says("line 6 is ignored");
    assert_eq!(
        sh.out("berth submit --wait --cores 2 --array 7 job.sh 2> /dev/null; berth log 1; berth log 2"),
        "2\n3 arg1 bash\n3 arg2 bash\n2 bash\n"
    );
    assert_eq!(sh.json("berth job info 1 --json")["name"], "my job");
    sh.write("bad.sh", "#!/bin/sh\n#BERTH --coers 2\n")
        .refuses("berth submit bad.sh", "bad.sh line 2: unexpected argument '--coers'");
    sh.write("dos.sh", "#!/bin/sh\r\ntrue\r\n")
        .run("berth submit --wait dos.sh")
        .exits(0)
        .says("Windows line ends");
    sh.refuses("berth submit missing.sh", "cannot read missing.sh");
}

#[test]
fn variables_that_describe_a_place_come_from_the_worker() {
    let sh = Shell::new();
    let _instance = (
        sh.server(),
        sh.start(&format!("env SLURM_JOB_ID=7 CUDA_VISIBLE_DEVICES=2,3 THEIRS=1 berth worker start {FOUR}"))
            .ready(),
    );
    let submitter = "SLURM_JOB_ID=1 PBS_JOBID=1 CUDA_VISIBLE_DEVICES=-1 MINE=1";
    let show = "echo $SLURM_JOB_ID.$PBS_JOBID.$CUDA_VISIBLE_DEVICES.$MINE.$THEIRS";
    assert_eq!(
        sh.out(&format!("{submitter} berth submit --wait --gpus 1 --shell '{show}' && berth log 1")),
        "1\n7..2.1.\n"
    );
}

#[test]
fn a_request_that_no_worker_can_meet_is_flagged_and_explained() {
    let sh = Shell::new();
    let _server = sh.server();
    assert!(sh.out("berth submit --cores 6 -- true; berth why 1").contains("waits for a worker; start one"));
    let _small = sh.worker(FOUR);
    sh.run("berth submit --cores 8 -- true")
        .exits(0)
        .says("tasks ask for 8 cores, but the largest worker has 4");
    sh.run("berth submit --gpus 1 -- true").exits(0).says("1 GPU, but no worker has any");
    assert!(sh.out("berth why 2.1").contains("8 cores, but the largest worker has 4"));
    let _large = sh.worker("--topology core:8");
    sh.out("berth job wait 1 2");
}

#[test]
fn why_names_what_is_waited_for() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(&format!("{FOUR} --provide seat=1")));
    sh.out(&format!("berth submit --array 1-2 --resource seat=1 --shell '{GATE}'; berth submit --array 1-2 --max-running 1 --shell '{GATE}'"));
    (1..=2).for_each(|job| sh.await_count(job, "running", 1));
    assert!(sh.out("berth why 1.1").contains("is running on"));
    assert!(sh.out("berth why 1.2").contains("waits for `seat`"));
    assert!(sh.out("berth why 2").contains("--max-running 1"));
    assert!(sh.out("berth submit --cores 4 -- true; berth why 3").contains("waits for cores"));
    assert!(sh.out("berth submit --after 2 -- true; berth why 4").contains("waits for job 2"));
}

#[test]
fn higher_priority_goes_first() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker("--topology core:1"));
    sh.out(&format!("berth submit --shell '{GATE}'"));
    sh.await_count(1, "running", 1);
    sh.out("for p in -1 0 5; do berth submit --array 1-2 --priority $p --shell \"echo $p >> order\"; done");
    until("the worker holds the urgent tasks", || {
        sh.json("berth worker info 1 --json")["queued"].as_u64() >= Some(2)
    });
    sh.out("touch go; berth job wait all");
    assert_eq!(sh.lines("order"), ["5", "5", "0", "0", "-1", "-1"]);
}

#[test]
fn a_late_worker_takes_over_queued_tasks() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker("--topology core:1"));
    sh.out(&format!("berth submit --array 1-5 --shell '{GATE}'"));
    until("the first worker holds them all", || sh.json("berth worker info 1 --json")["queued"] == 4);
    let _late = sh.worker(FOUR);
    sh.await_count(1, "running", 5);
}

#[test]
fn cancelling_ends_whole_trees_and_forgetting_frees_the_output() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --array 1-100000000 --shell 'echo out; setsid sleep 1000 & echo $! >> pids; wait'");
    let pids = sh.await_pids("pids", 4);
    sh.refuses("berth job forget 1", "has not finished");
    sh.run("berth job cancel 1 && berth job wait 1").exits(1).says("100,000,000 cancelled");
    assert!(!pids.into_iter().any(is_alive));
    assert_eq!(sh.out("berth log 1"), "out\n".repeat(4));
    assert_eq!(sh.out("berth job forget all; ls .berth/berth.output; berth job list --json"), "[]\n");
    assert_eq!(sh.out("berth submit --wait -- echo again; berth log last"), "2\nagain\n");
}

#[test]
fn follow_prints_whole_lines_as_they_come() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --array 1-2 --shell 'printf \"first\\nhalf\"; {GATE}; echo way'"));
    let follower = sh.start("berth log 1 --follow");
    until("the first lines show", || follower.stdout() == "first\nfirst\n");
    sh.write("go", "");
    assert_eq!(follower.finish().exits(0).stdout, "first\nfirst\nhalfway\nhalfway\n");
}

#[test]
fn a_draining_worker_finishes_what_runs_and_takes_no_more() {
    let sh = Shell::new();
    let (_server, worker) = (sh.server(), sh.worker("--topology core:1"));
    sh.out(&format!("berth submit --array 1-3 --shell '{GATE}'"));
    sh.await_count(1, "running", 1);
    sh.out("berth worker stop 1 --drain");
    until("it has given back its queue", || sh.json("berth worker info 1 --json")["queued"] == 0);
    sh.write("go", "");
    worker.finish().exits(0);
    assert_eq!(sh.tasks(1, "state"), json!(["succeeded", "waiting", "waiting"]));
    sh.start("berth worker start --idle-timeout 2s").finish().exits(0);
    sh.out("berth job wait 1");
}

#[test]
fn a_stopped_workers_tasks_run_again_without_a_retry() {
    let sh = Shell::new();
    let (_server, first) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --shell 'echo >> begun; test {attempt} = 3 || sleep 1000'");
    sh.await_lines("begun", 1);
    sh.out("berth worker stop all");
    first.finish().exits(0);
    let second = sh.worker(FOUR);
    sh.await_lines("begun", 2);
    second.stop_with(Signal::SIGTERM).exits(143);
    let _third = sh.worker(FOUR);
    sh.out("berth job wait 1");
    assert_eq!(
        column(&sh.json("berth task info 1.1 --json")["history"], "outcome"),
        json!(["interrupted", "interrupted", "exited"])
    );
}

#[test]
fn follow_finds_output_after_the_newest_was_forgotten() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --wait -- seq 9; berth submit --shell '{GATE}; echo late; until [ -e end ]; do sleep 0.02; done'; berth job forget 1"));
    server.stop_with(Signal::SIGTERM).exits(0);
    let (_server, follower) = (sh.server(), sh.start("berth log 2 --follow"));
    sh.write("go", "");
    until("the line shows", || follower.stdout() == "late\n");
}
