//! When the machine runs short, or a file hangs. The full disk is in `isolated`.

use std::io::Write;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

const MANY: &str = "--topology 'core:384 pu:1'";

#[test]
fn a_worker_short_of_descriptors_runs_fewer_tasks_at_once() {
    let sh = Shell::new();
    for (job, lines) in [("--array 1-400", 400), ("--array 1-40 --ranks 8 --launcher none", 320)] {
        let ran =
            sh.run(&format!("ulimit -n 200; berth run {MANY} {job} --shell 'sleep 0.2; echo'")).exits(0);
        assert_eq!(ran.says("ulimit -n 200").stdout.lines().count(), lines);
    }
}

/// Root has no limit on processes, and other users' count towards theirs. So the run gets a user of its own.
#[test]
fn a_worker_short_of_processes_runs_fewer_tasks_at_once() {
    let user = format!("setpriv --reuid {0} --regid {0} --clear-groups", 60_000 + std::process::id() % 1000);
    if !has("root and setpriv", &format!("{user} true")) {
        return;
    }
    let home = tempfile::tempdir().unwrap();
    let enter =
        format!("cd {}; chmod 777 .; cp -n $(command -v berth) .; export HOME=$PWD", home.path().display());
    let job = format!("./berth run {MANY} --array 1-200 --shell 'sleep 0.1 | cat; echo {{task}}'");
    let ran = Shell::new().run(&format!("{enter}; ulimit -u 100; {user} {job}")).exits(0);
    assert_eq!(ran.says("ulimit -u 100").stdout.lines().count(), 200);
    let worker = format!("{user} ./berth worker start");
    let script =
        format!("{user} ./berth server start --detach; (ulimit -u 8; {worker}); {user} ./berth server stop");
    Shell::new().run(&format!("{enter}; {script}")).exits(0).says("raise the worker's `ulimit -u 8`");
}

#[test]
fn a_server_short_of_descriptors_says_so_and_still_answers() {
    let sh = Shell::new();
    let server = sh.start("bash -c 'ulimit -n 64; exec berth server start'").ready();
    let _worker = sh.worker(FOUR);
    sh.out(&format!("berth submit --shell '{GATE}' && berth submit --cores 9 -- true"));
    let _waiting: Vec<Process> = (0..40).map(|_| sh.start("berth job wait 2")).collect();
    until("it names the limit", || server.stderr().contains("`ulimit -n` of 64"));
    let late: Vec<Process> = (0..40).map(|_| sh.start("berth job wait 1")).collect();
    assert!(sh.out("berth server status").contains("`ulimit -n` of 64"));
    assert_eq!(sh.out("berth submit --wait -- true && touch go"), "3\n");
    late.into_iter().for_each(|waiting| _ = waiting.finish().exits(0));
    sh.out("berth server stop");
    server.finish().exits(0);
}

#[test]
fn a_limit_on_the_size_of_files_is_named_and_hangs_nothing() {
    let sh = Shell::new();
    let ran = sh.run("ulimit -f 2000; berth run --dir d --array 1-4 --shell 'head -c 20M /dev/zero' | wc -c");
    assert_eq!(ran.exits(0).stdout.trim(), (80 << 20).to_string());
    sh.run("ulimit -f 8; berth run --dir small -- touch started").exits(3).says("`ulimit -f`");
    assert!(!sh.path("started").exists());
}

#[test]
fn a_deleted_state_folder_is_called_that() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("rm -r .berth");
    server.finish().exits(3).says("has been deleted or moved");

    let run = sh.start(&format!("berth run --dir d --shell 'echo >> begun; {GATE}'"));
    sh.await_lines("begun", 1);
    sh.out("mv d elsewhere; touch go");
    assert!(!run.finish().exits(3).says("has been deleted or moved").stderr.contains("to run what has not"));
}

#[test]
fn a_task_whose_file_hangs_times_out_and_the_others_run() {
    let sh = Shell::new();
    sh.out("mkfifo f1 f2");
    sh.run("berth run --dir d --array 1-6 --stdout 'f{task}' --time-limit 3s -- echo hi").exits(1);
    assert_eq!(sh.out("cat f[3-6]"), "hi\n".repeat(4));
    let outcomes = column(&sh.json("berth task list 1 --dir d --state failed --json"), "outcome");
    assert_eq!(outcomes, json!(["timed_out", "timed_out"]));
    sh.out("berth log 1 --dir d && berth why 1 --dir d && berth task info 1.1 --dir d");
}

#[test]
fn a_task_whose_file_hangs_does_not_keep_a_run_from_stopping() {
    let sh = Shell::new();
    sh.out("mkfifo f1 f2");
    let run = sh.start(&format!("berth run {FOUR} --grace 1h --array 1-3 --stdout 'f{{task}}' -- echo hi"));
    sh.await_lines("f3", 1);
    run.stop_with(Signal::SIGTERM).exits(143);
}

#[test]
fn a_task_whose_file_hangs_delays_no_other_task_and_no_cancel() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker("--topology core:40"));
    // More than there are lanes, so that each lane has one.
    sh.out(
        "mkfifo $(seq -f f%g 36); berth submit --array 1-36 --grace 1h --stdout 'f{task}' -- touch started",
    );
    sh.await_count(1, "running", 36);
    sh.out(&format!("berth submit --wait --array 1-50 -- true && berth submit --shell '{GATE}'"));
    sh.await_count(3, "running", 1);
    for job in [3, 1] {
        sh.run(&format!("berth job cancel {job} && berth job wait {job}")).exits(1);
    }
    // Their cores are free again, and a start that comes through after all starts nothing.
    assert_eq!(sh.out("cat f?*; berth submit --wait --cores all -- true"), "4\n");
    assert!(!sh.path("started").exists());
}

/// To the server, a limit of one byte is a full disk.
fn limit_files(sh: &Shell, server: &Process, bytes: &str) {
    sh.out(&format!("prlimit --pid {} --fsize={bytes}:unlimited", server.pid()));
}

#[test]
fn a_change_that_waits_for_room_says_so_and_its_job_is_not_forgotten() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("berth submit --open -- echo {}; berth submit -- true; berth job cancel 2");
    limit_files(&sh, &server, "1");
    sh.run("berth job retry 2").exits(3).says("do not repeat it");
    sh.refuses("berth job forget 2", "has not finished");
    sh.run("berth job close 1").exits(3).says("do not repeat it");
    // This one is not taken.
    assert!(!sh.run("berth job add 1 -- a").exits(3).stderr.contains("do not repeat it"));
    limit_files(&sh, &server, "unlimited");
    let _worker = sh.worker(FOUR);
    sh.await_count(2, "succeeded", 1);
}

#[test]
fn a_stream_outlasts_a_full_disk() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("mkfifo pipe");
    let stream = sh.start("berth submit --stream -- echo {} < pipe");
    let mut pipe = std::fs::File::options().write(true).open(sh.path("pipe")).unwrap();
    let through_shortage = |number: usize, act: Box<dyn FnOnce() + '_>| {
        limit_files(&sh, &server, "1");
        act();
        until("the stream waits", || stream.stderr().matches("the input waits").count() == number);
        limit_files(&sh, &server, "unlimited");
    };
    writeln!(pipe, "a").unwrap();
    until("there is a job", || sh.run("berth job info 1").code == 0);
    sh.await_count(1, "waiting", 1);
    through_shortage(1, Box::new(|| writeln!(pipe, "b").unwrap()));
    writeln!(pipe, "c").unwrap();
    sh.await_count(1, "waiting", 3);
    through_shortage(2, Box::new(|| drop(pipe)));
    stream.finish().exits(0);
    let _worker = sh.worker(FOUR);
    assert_eq!(sh.out("berth job wait 1 && berth log 1"), "a\nb\nc\n");
}

#[test]
fn an_addition_on_a_full_disk_says_how_much_of_it_is_taken() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("berth submit --open -- echo {}; seq -f %0500g 40000 > lines");
    limit_files(&sh, &server, "1");
    let ran =
        sh.run("berth job add 1 --each-line lines").exits(3).says("do not repeat it").says("never sent");
    let unsent: u64 =
        ran.stderr.split("the last ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    limit_files(&sh, &server, "unlimited");
    sh.await_count(1, "waiting", 1);
    assert_eq!(sh.json("berth job info 1 --json")["counts"]["waiting"], 40_000 - unsent);
}
