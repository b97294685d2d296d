//! Processes that outlast their task's first.

use serde_json::json;

use crate::support::*;

#[test]
fn what_is_ended_is_named_on_the_attempt_and_at_the_end() {
    let sh = Shell::new();
    let job = "--array 1-2 --shell 'sleep 1000 & echo $! >> pids'";
    sh.run(&format!("berth run --dir d {job}"))
        .exits(0)
        .says("leaves a process behind (sleep), which Berth has ended")
        .says("So does 1 more task")
        .says("--leftovers wait");
    assert!(!sh.await_pids("pids", 2).into_iter().any(is_alive));
    assert_eq!(
        column(&sh.json("berth task info 1.2 --dir d --json")["findings"], "kind"),
        json!(["leftovers"])
    );
    for command in ["task info 1.2", "why 1.2", "why 1", "job info 1"] {
        assert!(sh.out(&format!("berth {command} --dir d")).contains("behind (sleep)"), "{command}");
    }

    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run(&format!("berth submit --wait {job}")).exits(0).says("behind (sleep)");
}

#[test]
fn one_that_is_still_working_gets_the_grace() {
    let sh = Shell::new();
    // It works for longer than an idle one is spared.
    let slow = "end=$((SECONDS + 3)); while ((SECONDS < end)); do :; done; cat > out";
    let ran = sh.run(&format!("berth run --grace 1h --shell 'echo whole > >({slow})'")).exits(0);
    assert_eq!((sh.lines("out"), ran.stderr), (vec!["whole".into()], String::new()));
    sh.run("berth run --grace 1s --shell 'while :; do :; done &'").exits(0).says("in the middle of work");
}

#[test]
fn one_that_only_starts_and_then_sleeps_does_not() {
    let sh = Shell::new();
    // Its start takes long enough to be seen.
    let ran = sh.run("berth run --grace 1h --shell 'for n in {1..5000}; do :; done && exec sleep 1000 &'");
    ran.exits(0).says("(sleep), which Berth has ended.");
}

#[test]
fn on_request_they_are_waited_for() {
    let sh = Shell::new();
    // The task beside it shows when an idle leftover would have been ended.
    sh.write(
        "flow.toml",
        "[[task]]\nname = 'waits'\nleftovers = 'wait'\nshell = 'mkfifo pipe; setsid -f cat pipe; touch begun'\n\
         [[task]]\nname = 'ends'\nshell = 'until [ -e begun ]; do sleep 0.02; done; sleep 1000 &'\n\
         [[task]]\nname = 'feeds'\nneeds = 'ends'\nshell = 'echo late > pipe'\n",
    );
    let ran = sh.run(&format!("berth run {FOUR} --workflow flow.toml")).exits(0);
    assert_eq!(ran.stdout, "late\n");
    assert!(!ran.says("(sleep)").stderr.contains("cat"));
}

#[test]
fn waiting_keeps_the_exit_code_and_the_time_limit() {
    let sh = Shell::new();
    sh.run("berth run --leftovers wait --shell 'true & exit 4'").exits(1).says("exited with code 4");
    sh.run("berth run --dir d --leftovers wait --time-limit 1s --shell 'sleep 1000 &'").exits(1);
    assert_eq!(column(&sh.json("berth task list 1 --dir d --json"), "outcome"), json!(["timed_out"]));
}
