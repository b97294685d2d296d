//! Jobs that get their tasks after they were submitted: by `job add`, or from a stream.

use std::fs::File;
use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

/// Starts a command whose standard input the test writes.
fn fed(sh: &Shell, command: &str) -> (Process, File) {
    sh.out("mkfifo pipe");
    (sh.start(&format!("{command} < pipe")), File::options().write(true).open(sh.path("pipe")).unwrap())
}

#[test]
fn additions_and_the_close_outlive_the_server() {
    let sh = Shell::new();
    let (mut server, _worker) = (sh.server(), sh.worker(FOUR));
    for (command, printed) in [
        ("berth submit --open --name search -- echo {task} {}", "1\n"),
        ("berth job add search -- a 'b c'", "1-2\n"),
        ("echo d | berth job add search --each-line -", "3\n"),
        ("berth job close search", ""),
    ] {
        assert_eq!(sh.out(command), printed);
        server = server.killed_and_restarted(&sh);
    }
    sh.refuses("berth job add search -- e", "is not open");
    assert_eq!(sh.out("berth job wait search && berth log search"), "1 a\n2 b c\n3 d\n");
}

#[test]
fn what_is_added_must_suit_the_job() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --open --sweep x=1,2 -- echo {x}; berth submit --open --array 5 -- echo {task}");
    sh.refuses("berth job add 1 --sweep y=3,4", "have {x}, which these lack");
    sh.refuses("berth job add 2 --array 5-6", "must be higher");
    assert_eq!(
        sh.json("berth job add 1 --sweep x=7,8 --json"),
        json!({"job": 1, "tasks": "3-4", "count": 2})
    );
    sh.out("berth submit --open --array 1 -- true; berth job add 3 --sweep late=a,");
    assert!(sh.out("berth task list 3").contains("late=a"));
    sh.out("berth job add 2 --array 10-11 && berth job close all && berth job wait all");
    assert_eq!(sh.out("(berth log 1; berth log 2) | xargs"), "1 2 7 8 5 10 11\n");
}

#[test]
fn an_open_job_is_unfinished_until_it_is_closed_and_has_not_succeeded_if_cancelled() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out("for n in 1 2; do berth submit --open --array 1 -- true; done");
    sh.out("for n in 1 2; do berth submit --after $n -- true; done");
    [1, 2].into_iter().for_each(|job| sh.await_count(job, "succeeded", 1));
    assert_eq!(column(&sh.json("berth job list --json"), "state"), json!(vec!["waiting"; 4]));
    sh.run("berth job close 1; berth job cancel 2; berth job wait all")
        .exits(1)
        .says("had not got all its tasks");
    assert_eq!(
        column(&sh.json("berth job list --json"), "state"),
        json!(["succeeded", "cancelled", "succeeded", "skipped"])
    );
}

#[test]
fn added_tasks_are_under_the_jobs_hold_and_amendments() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out(
        "berth submit --open -- echo {}; berth job set 1 --cores 3; berth job hold 1; berth job add 1 -- a",
    );
    sh.out("berth job close 1; berth submit --wait --cores all --priority -1 -- true");
    assert_eq!(sh.tasks(1, "state"), json!(["waiting"]));
    sh.out("berth job release 1 && berth job wait 1");
    assert_eq!(sh.tasks(1, "cpus"), json!([[0, 1, 2]]));
}

#[test]
fn a_stream_runs_each_line_once_as_it_comes_though_the_server_dies() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    let (submit, mut input) = fed(&sh, "berth submit --stream --wait --shell 'echo {} >> ran'");
    writeln!(input, "a").unwrap();
    sh.await_lines("ran", 1);
    server.stop_with(Signal::SIGKILL);
    writeln!(input, "b").unwrap();
    let _server = sh.server();
    sh.await_lines("ran", 2);
    write!(input, "c").unwrap();
    drop(input);
    assert_eq!(submit.finish().exits(0).stdout, "1\n");
    assert_eq!(sh.lines("ran"), ["a", "b", "c"]);
}

#[test]
fn a_stream_that_is_empty_or_cancelled_does_not_succeed() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --stream -- echo {}").exits(2).says("has no entries");
    sh.run("berth job wait 1").exits(1);

    let (submit, mut input) = fed(&sh, "berth submit --stream --wait --shell 'echo {} >> ran'");
    writeln!(input, "a").unwrap();
    sh.await_lines("ran", 1);
    sh.out("berth job cancel 2");
    writeln!(input, "b").unwrap();
    submit.finish().exits(1).says("is not read");
    assert_eq!(sh.lines("ran"), ["a"]);
}

#[test]
fn an_open_run_takes_tasks_from_another_terminal_and_after_a_resume() {
    let sh = Shell::new();
    let command = &format!("berth run {FOUR} --dir .berth --open --sweep x=a, --shell 'echo {{x}} >> ran'");
    let run = sh.start(command);
    sh.await_lines("ran", 1);
    sh.await_count(1, "succeeded", 1);
    sh.out("berth job hold 1 && berth job add 1 --sweep x=b,");
    signal(run.inner(), Signal::SIGKILL);
    run.finish();

    let run = sh.start(command);
    until("it takes changes", || sh.run("berth job release 1").code == 0);
    sh.out("berth job add 1 --sweep x=c, && berth job close 1");
    run.finish().exits(0);
    assert_eq!(sh.out("sort ran"), "a\nb\nc\n");
}

#[test]
fn an_addition_beyond_the_highest_id_is_refused() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("berth submit --open --array 9223372036854775806 -- true");
    sh.refuses("berth job add 1 -- a b", "no ids left");
    assert_eq!(sh.out("berth job add 1 -- a"), "9223372036854775807\n");
    server.killed_and_restarted(&sh);
}
