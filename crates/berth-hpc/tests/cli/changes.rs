//! Cancelling, holding, retrying and amending tasks while their job lives.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const ONE: &str = "--topology 'core:1 pu:1'";

/// Tasks that note their start, and then wait for the file `go`.
fn gated(ids: &str) -> String {
    format!("--array {ids} --shell 'echo {{task}} >> started; {GATE}'")
}

fn started(sh: &Shell) -> String {
    sh.out("sort -n started | xargs").trim().to_owned()
}

fn is_stopped(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

#[test]
fn each_change_is_on_disk_when_it_is_acknowledged() {
    let sh = Shell::new();
    let mut server = sh.server();
    sh.out("berth submit --name scan --array 1-6 --cores 9 --shell 'echo {task} >> started'");
    for change in [
        "task cancel scan.1-2",
        "task hold scan.3-4",
        "task release scan.4",
        "task retry scan.2",
        "job set scan --cores 1 --priority 7",
        "job hold scan",
    ] {
        sh.out(&format!("berth {change}"));
        server = server.killed_and_restarted(&sh);
    }
    let _worker = sh.worker(FOUR);
    // It would have had to wait its turn behind the higher priority.
    sh.out("berth submit --cores all --wait -- true");
    assert_eq!(sh.lines("started"), [""; 0]);
    assert!(sh.out("berth why scan").contains("berth job release 1"));

    sh.out("berth job release scan");
    let _server = server.killed_and_restarted(&sh);
    sh.await_count(1, "succeeded", 4);
    assert_eq!(started(&sh), "2 4 5 6");
    assert_eq!(sh.tasks(1, "held"), json!([false, false, true, false, false, false]));
    sh.run("berth task release scan.3; berth job wait scan").exits(1).says("5 succeeded, 1 cancelled");
}

#[test]
fn tasks_in_a_workers_stock_do_not_start_after_a_cancel_or_hold() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(ONE));
    // Short tasks come first, so that the worker is lent many at a time.
    sh.out(&format!(
        "berth submit --array 1-60 --shell 'test {{task}} -lt 50 || {{ echo {{task}} >> started; {GATE}; }}'"
    ));
    sh.await_lines("started", 1);
    assert_eq!(sh.json("berth task cancel 1.51,55 --json"), json!({"tasks": 2}));
    sh.run("berth task hold 1.52-54").exits(0).says("holding 3 tasks");
    // With no server to ask, the worker goes on with what it has.
    server.stop_with(Signal::SIGKILL);
    sh.write("go", "");
    let _server = sh.server();
    sh.await_count(1, "succeeded", 55);
    assert_eq!(started(&sh), "50 56 57 58 59 60");
}

#[test]
fn a_hold_that_a_worker_has_not_heard_of_is_not_acknowledged() {
    let sh = Shell::new();
    let (_server, worker) = (sh.server(), sh.worker(ONE));
    sh.out(&format!("berth submit {}", gated("1-3")));
    sh.await_lines("started", 1);
    signal(worker.inner(), Signal::SIGSTOP);
    let unheard = sh.run("berth job hold 1");
    signal(worker.inner(), Signal::SIGCONT);
    unheard.exits(3).says("worker 1");
    sh.out("berth job hold 1 && touch go && berth submit --wait --priority -1 -- true");
    assert_eq!(sh.tasks(1, "state"), json!(["succeeded", "waiting", "waiting"]));
}

#[test]
fn cancelling_a_running_task_ends_it_and_no_other() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --retries 3 --sweep t=a,b --shell 'echo $$ > pid.{{t}}; {GATE}'"));
    let [a, b] = ["pid.a", "pid.b"].map(|file| sh.await_pids(file, 1)[0]);
    sh.out("berth task cancel 1 --where t=a");
    until("it has ended", || !is_alive(a));
    assert!(is_alive(b));
    sh.run("touch go; berth job wait 1").exits(1);
    assert_eq!(sh.tasks(1, "state"), json!(["cancelled", "succeeded"]));
    assert_eq!(sh.tasks(1, "attempts"), json!([1, 1]));
}

#[test]
fn failures_of_one_kind_are_retried_with_more_memory() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    let hog = format!("x=$(head -c 60M /dev/zero | tr \"\\\\0\" x); {GATE}; true");
    sh.out(&format!(
        "berth submit --array 1-3 --mem-limit 40M --shell 'case {{task}} in 1) exit 3;; 2) {hog};; esac'"
    ));
    sh.run("berth submit --after-each 1 --wait -- true").exits(1);
    sh.out("touch go; berth job retry 1 --outcome out_of_memory --mem 500M");
    let _server = server.killed_and_restarted(&sh);
    sh.run("berth job wait 1 2").exits(1);
    assert_eq!(sh.tasks(1, "attempts"), json!([1, 2, 1]));
    assert_eq!(sh.tasks(2, "state"), json!(["skipped", "succeeded", "succeeded"]));
    assert!(sh.out("berth task info 1.2").contains("500 MiB of memory"));
    assert!(!sh.out("berth task info 1.1").contains("500 MiB of memory"));
}

#[test]
fn a_retry_can_lift_the_limit_on_failures() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(ONE));
    sh.run("berth submit --array 1-20 --max-fails 1 --wait -- test {task} -gt 10").exits(1).says("cancelled");
    sh.run("berth job retry 1 --max-fails 10; berth job wait 1").exits(1).says("10 succeeded, 10 failed");
}

#[test]
fn a_retry_says_so_if_the_job_is_still_held() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --array 1-2 -- true; berth job hold 1; berth job cancel 1");
    for retry in ["berth task retry 1.1", "berth job retry 1"] {
        sh.run(retry).exits(0).says("until `berth job release 1`");
    }
}

#[test]
fn requests_that_no_worker_can_meet_are_warned_of() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --cores 2 --wait -- test -e mended").exits(1);
    sh.run("berth job retry 1 --gpus 1").exits(0).says("warning: tasks ask for 1 GPU");
    sh.run("berth job set 1 --cores 5 --gpus 0").exits(0).says("warning: tasks ask for 5 cores");
    assert_eq!(sh.run("touch mended; berth job set 1 --cores 4").exits(0).stderr, "changed job 1\n");
    sh.out("berth job wait 1");
}

#[test]
fn a_name_stands_for_the_unfinished_job_or_else_the_newest() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("for n in 1 2; do berth submit --name md.v2 --array 1-2 -- true; done");
    sh.refuses("berth task hold md.v2.1", "1-2 are all named `md.v2`");
    sh.refuses("berth job hold md", "no job named `md`");
    sh.out("berth job cancel 2; berth task hold md.v2.1");
    assert_eq!(sh.tasks(1, "held"), json!([true, false]));
    assert_eq!(sh.json("berth job cancel md.v2 --json"), json!({"jobs": [1]}));
    assert_eq!(sh.json("berth job info md.v2 --json")["job"], 2);
}

#[test]
fn a_change_that_is_unclear_is_refused_whole() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --sweep t=1,2 -- echo {t}");
    sh.refuses("berth task cancel 1", "for all, use `berth job cancel 1`");
    sh.refuses("berth task cancel 1.1 1.9", "no task 9");
    sh.refuses("berth task cancel 1.", "");
    sh.refuses("berth task cancel 1 --where temp=1", "these tasks have only t");
    sh.refuses("berth job set 1", "give what is to change");
    sh.refuses("berth job set 1 --cores {t}", "give a value");
    assert_eq!(sh.tasks(1, "state"), json!(["waiting", "waiting"]));
}

#[test]
fn a_run_is_changed_from_another_terminal_and_resumed_as_it_was_left() {
    let sh = Shell::new();
    let run = sh.start(&format!("berth run {ONE} --dir .berth --name scan {}", gated("1-5")));
    sh.await_lines("started", 1);
    sh.refuses("berth job set scan --cores 2", "2 cores, but the largest worker has 1");
    sh.out("berth task cancel scan.2-3 && berth task hold scan.4 && berth task retry scan.3");
    signal(run.inner(), Signal::SIGKILL);
    run.finish();

    let run = sh.write("go", "").start(&format!("berth run {ONE} --dir .berth"));
    sh.await_count(1, "succeeded", 3);
    assert_eq!(started(&sh), "1 1 3 5");
    sh.out("berth task release scan.4");
    run.finish().exits(1).says("4 succeeded, 1 cancelled");
}

#[test]
fn ctrl_z_stops_a_runs_tasks_until_it_goes_on() {
    let sh = Shell::new();
    let run = sh.start(&format!(
        "berth run {FOUR} --array 1-2 --shell 'mkfifo gate{{task}}; cat gate{{task}} & printf \"%s\\n\" $$ $! >> pids; wait'"
    ));
    let pids = [sh.await_pids("pids", 4), vec![run.pid()]].concat();
    for (sent, are_stopped) in [(Signal::SIGTSTP, true), (Signal::SIGCONT, false)].repeat(2) {
        signal(-run.pid(), sent);
        until(&format!("all have heeded {sent}"), || pids.iter().all(|pid| is_stopped(*pid) == are_stopped));
    }
    sh.out("echo on > gate1; echo on > gate2");
    assert_eq!(run.finish().exits(0).stdout, "on\non\n");
}
