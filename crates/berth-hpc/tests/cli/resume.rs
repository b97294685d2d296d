//! A run's folder: going on from it, and reading it.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn a_killed_run_finishes_the_rest() {
    let sh = Shell::new();
    sh.out("for n in $(seq 40); do seq $n 9000 > \"file $n\"; echo \"file $n\"; done > files.txt");
    let job = format!(
        "berth run --dir d --each-line files.txt --shell 'test {{task}} -le 20 || {GATE}; gzip -kf {{}}; echo {{task}} >> ran'"
    );
    let run = sh.start(&job);
    sh.await_lines("ran", 20);
    until("the results are stored", || {
        sh.json("berth job list --dir d --json")[0]["counts"]["succeeded"] == 20
    });
    sh.run(&job).exits(3).says("is in use by `berth run`");
    run.stop_with(Signal::SIGKILL);
    assert_eq!(sh.json("berth job list --dir d --json")[0]["counts"]["waiting"], 20);

    sh.out("until ! grep -qsa \"BERTH_DIR=$PWD/d\" /proc/[0-9]*/environ; do sleep 0.02; done; touch go");
    sh.run(&job).exits(0).says("resuming: 20 of 40");
    sh.out("sort -n ran | cmp - <(seq 40) && for n in $(seq 40); do zcat \"file $n.gz\" | cmp - \"file $n\" || exit; done");
    sh.run("berth run --dir d").exits(0).says("nothing to do");
    assert_eq!(sh.lines("ran").len(), 40);
}

#[test]
fn the_same_job_takes_new_options_and_another_is_refused() {
    let sh = Shell::new();
    let job =
        "--dir d --array 1-3 --keep-order --shell 'test {task} = 2 -o -n \"$FIX\" && echo {task}.{attempt}'";
    assert_eq!(sh.run(&format!("berth run {job}")).exits(1).stdout, "2.1\n");
    sh.run("berth run --dir d").exits(1);
    sh.refuses("berth run --dir d --array 1-3 -- true", "holds a different job");
    assert_eq!(sh.out(&format!("berth run --env FIX=1 {job}")), "1.3\n3.3\n");
    sh.out("echo a | berth run --dir e --each-line - -- true");
    sh.run("echo b | berth run --dir e --each-line - -- true").exits(0).says("0 kept, 1 new, 1 dropped");
    sh.refuses("berth run --dir nowhere", "holds no run to resume");
}

#[test]
fn a_finished_runs_folder_can_be_read_and_is_not_changed_by_that() {
    let sh = Shell::new();
    sh.run("berth run --dir d --name demo --array 5,7 --shell 'echo out{task}; echo err{task} >&2; test {task} = 5'").exits(1);
    let before = sh.out("ls -lR --full-time d");
    let job = &sh.json("berth --dir d --json job list")[0];
    assert_eq!(
        json!([job["job"], job["name"], job["state"], job["counts"]["failed"]]),
        json!([1, "demo", "failed", 1])
    );
    assert_eq!(column(&sh.json("berth task list 1 --state failed --dir d --json"), "task"), json!([7]));
    assert_eq!(sh.out("export BERTH_DIR=d; berth log 1; berth log last.7 --stderr"), "out5\nout7\nerr7\n");
    assert!(sh.out("berth task info 1.7 --dir d").contains("exited with code 1"));
    assert!(sh.out("berth task list 1 --dir d").lines().nth(2).unwrap().starts_with("1.7   failed"));
    sh.refuses("berth task info 1.6 --dir d", "job 1 has no task 6");
    sh.refuses("berth log 2 --dir d", "there is no job 2");
    assert_eq!(sh.out("ls -lR --full-time d"), before);
}

#[test]
fn without_a_dir_only_failures_output_and_twenty_good_runs_are_kept() {
    let sh = Shell::new();
    sh.run("berth run --array 1-2 --shell 'echo out{task}; test {task} = 1'").exits(1);
    assert_eq!(sh.out("berth log 1 --last-run"), "out2\n");
    sh.out("for n in $(seq 23); do berth run --name run$n -- true; done");
    assert_eq!(sh.out("ls .berth/runs | wc -l"), "21\n");
    assert_eq!(sh.json("berth job list --last-run --json")[0]["name"], "run23");
    assert_eq!(sh.out("berth log 1 --dir .berth/runs/$(ls .berth/runs | head -n 1)"), "out2\n");
}

#[test]
fn output_that_was_neither_printed_nor_logged_is_made_again() {
    let sh = Shell::new();
    let run = sh.start(&format!(
        "berth run {FOUR} --keep-order --array 1-9 --shell 'test {{task}} != 3 || {GATE}; echo {{task}}'"
    ));
    until("all but one have succeeded", || {
        sh.run("berth job list --last-run").stdout.contains("8 succeeded")
    });
    // The list of what is unprinted follows the printing.
    let unprinted = || {
        minicbor::decode::<berth_core::IndexSet>(
            &std::fs::read(sh.path(sh.out("ls .berth/runs/*/unprinted").trim())).unwrap(),
        )
        .unwrap()
    };
    until("two are printed", || unprinted().first() == Some(2));
    assert_eq!(run.stop_with(Signal::SIGKILL).stdout, "1\n2\n");
    assert_eq!(sh.out("touch go; berth run --last-run --keep-order"), "3\n4\n5\n6\n7\n8\n9\n");

    sh.run("berth run --array 1-2 -- echo hi > /dev/full").exits(3).says("berth run --dir");
    assert_eq!(sh.out("berth run --last-run"), "hi\nhi\n");
}
