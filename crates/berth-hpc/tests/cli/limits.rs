//! Outcomes, limits and retries.

use serde_json::{Value, json};

use crate::support::*;

/// Runs one task and gives its record.
fn record(sh: &Shell, arguments: &str, code: i32) -> Value {
    sh.run(&format!("berth run {arguments}")).exits(code);
    sh.json("berth task list 1 --last-run --json")[0].clone()
}

/// Holds this many megabytes until it is killed.
fn hog(megabytes: u32) -> String {
    format!("(head -c {megabytes}M /dev/zero; sleep 1000) | tail")
}

#[test]
fn outcomes_are_typed() {
    let sh = Shell::new();
    sh.out("printf '#!/bin/sh\\r\\ntrue\\r\\n' > dos; chmod +x dos");
    let outcome = |arguments| {
        let task = record(&sh, arguments, 1);
        json!([task["state"], task["outcome"], task["exit_code"], task["signal"]])
    };
    assert_eq!(outcome("--shell 'exit 7'"), json!(["failed", "exited", 7, null]));
    assert_eq!(outcome("--shell 'kill -SEGV $$'"), json!(["failed", "signalled", null, 11]));
    assert_eq!(outcome("--time-limit 50ms -- sleep 1000"), json!(["failed", "timed_out", null, null]));
    assert_eq!(outcome("-- ./dos"), json!(["failed", "could_not_start", null, null]));
    assert!(sh.out("berth why 1 --last-run").contains("Windows line ends"));
}

#[test]
fn usage_counts_the_whole_tree() {
    let task = record(&Shell::new(), "--shell 'head -c 200M /dev/zero | tail | wc -c; sleep 0.2'", 0);
    assert!(task["max_rss_bytes"].as_u64().unwrap() >= 200 << 20, "{task}");
    assert!(task["wall_s"].as_f64().unwrap() >= 0.2 && task["cpu_s"].as_f64().unwrap() > 0.01, "{task}");
}

#[test]
fn a_time_limit_sends_term_once_and_then_kill() {
    let sh = Shell::new();
    let stubborn =
        "--time-limit 2s --grace 1s --shell 'trap \"echo TERM >> heard\" TERM; while :; do sleep 0.05; done'";
    assert!(record(&sh, stubborn, 1)["wall_s"].as_f64().unwrap() >= 3.0);
    assert_eq!(sh.lines("heard"), ["TERM"]);
    let polite =
        record(&sh, "--time-limit 1s --grace 1h --shell 'trap \"exit 0\" TERM; sleep 1000 & wait'", 1);
    assert_eq!(polite["outcome"], "timed_out");
}

#[test]
fn a_memory_limit_holds_for_the_sum_of_a_tasks_processes() {
    let sh = Shell::new();
    let task = record(&sh, &format!("--mem-limit 100M --shell '{0} & {0}'", hog(70)), 1);
    assert_eq!(task["outcome"], "out_of_memory");
    record(&sh, "--mem-limit 100M --shell 'head -c 40M /dev/zero | tail | wc -c'", 0);
}

#[test]
fn retries_count_attempts_and_print_one_result() {
    let sh = Shell::new();
    let flaky = "--array 1-2 --keep-order --shell 'echo {task}.{attempt}; test $BERTH_ATTEMPT = 3'";
    assert_eq!(sh.out(&format!("berth run --dir d --retries 5 {flaky}")), "1.3\n2.3\n");
    assert_eq!(
        column(&sh.json("berth task info 1.2 --dir d --json")["history"], "exit_code"),
        json!([1, 1, 0])
    );
    assert_eq!(sh.out("berth log 1 --dir d; berth log 1.2 --attempt 1 --dir d"), "1.3\n2.3\n2.1\n");
    sh.run(&format!("berth run --retries 1 {flaky}")).exits(1).says("on attempt 2");
}

#[test]
fn max_fails_cancels_the_rest_also_while_it_runs() {
    let sh = Shell::new();
    let job = |most| {
        format!(
            "berth run {FOUR} --json --array 1-1000 --max-fails {most} --shell 'test {{task}} -gt 3 && sleep 1000'"
        )
    };
    let counts = serde_json::from_str::<Value>(&sh.run(&job(2)).exits(1).stdout).unwrap()["counts"].clone();
    assert_eq!((&counts["failed"], &counts["cancelled"]), (&json!(3), &json!(997)));
    sh.run("berth run --array 1-6 --max-fails 2 --shell 'test {task} -gt 2'")
        .exits(1)
        .says("4 succeeded, 2 failed");
}
