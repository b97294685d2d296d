//! What finished tasks teach: which tasks start first, and what users are told to expect.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{FOUR, GATE, Shell, column, until};

const TASKS: usize = 84;

/// The last task is one of them.
fn is_long(task: usize) -> bool {
    task.is_multiple_of(6)
}

fn seconds(task: usize) -> &'static str {
    if is_long(task) { "1" } else { "0.12" }
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (1..=count).map(|task| line(task) + "\n").collect()
}

/// `{seed}` tells nothing.
fn write_table(sh: &Shell, count: usize) {
    let rows = lines(count, |task| format!("{},{}", task * 37 % 101, seconds(task)));
    sh.write("t.csv", format!("seed,size\n{rows}"));
}

/// The tasks of a job in the order of their last starts.
fn starts(sh: &Shell, job: &str) -> Vec<usize> {
    let times = column(&sh.json(&format!("berth task list {job} --json")), "started_at");
    let mut tasks =
        Vec::from_iter((1..).zip(times.as_array().unwrap().iter().map(|time| time.as_f64().unwrap())));
    tasks.sort_by(|one, other| one.1.total_cmp(&other.1));
    tasks.into_iter().map(|(task, _)| task).collect()
}

fn starts_of_run(sh: &Shell, options: &str) -> Vec<usize> {
    sh.out(&format!("berth run {FOUR} --dir state {options}"));
    starts(sh, "1 --dir state")
}

/// In the given order, only those that start together with the last long task can come after it.
#[track_caller]
fn assert_long_first(starts: &[usize]) {
    assert!(starts.iter().rev().take(8).all(|task| !is_long(*task)), "{starts:?}");
}

/// Four may start at once.
#[track_caller]
fn assert_as_given(starts: &[usize]) {
    assert!(starts.iter().zip(1..).all(|(task, turn)| task.abs_diff(turn) < 8), "{starts:?}");
}

#[test]
fn a_column_puts_long_tasks_first() {
    let sh = Shell::new();
    write_table(&sh, TASKS);
    assert_long_first(&starts_of_run(&sh, "--table t.csv -- sleep {size}"));
}

#[test]
fn a_line_of_commands_puts_long_tasks_first() {
    let sh = Shell::new();
    sh.write("commands", lines(TASKS, |task| format!("echo {task} && sleep {}", seconds(task))));
    assert_long_first(&starts_of_run(&sh, "--commands commands"));
}

#[test]
fn the_size_of_an_input_puts_long_tasks_first_whatever_they_write() {
    let sh = Shell::new();
    for task in 1..=TASKS {
        let padding = " ".repeat(task * 37 % 101 + if is_long(task) { 5000 } else { 500 });
        sh.write(&format!("{task}.dat"), padding + seconds(task));
    }
    // Were outputs counted, a waiting long task would look smaller than any that has run.
    let work = "truncate -s 1M {task}.out; sleep $(cat {task}.dat)";
    assert_long_first(&starts_of_run(&sh, &format!("--array 1-{TASKS} --shell '{work}'")));
}

#[test]
fn the_given_order_is_kept_on_request() {
    for options in ["--order given", "--keep-order"] {
        let sh = Shell::new();
        write_table(&sh, TASKS);
        assert_as_given(&starts_of_run(&sh, &format!("{options} --table t.csv -- sleep {{size}}")));
    }
}

#[test]
fn one_at_a_time_keeps_the_given_order() {
    let sh = Shell::new();
    write_table(&sh, 36);
    assert_eq!(starts_of_run(&sh, "-j 1 --table t.csv -- sleep {size}"), Vec::from_iter(1..=36));
}

#[test]
fn a_second_job_of_the_same_command_starts_with_its_longest_tasks() {
    let sh = Shell::new();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    write_table(&sh, 48);
    sh.out("berth submit --wait --table t.csv -- sleep {size}");
    write_table(&sh, 24);
    sh.out("berth submit --wait --table t.csv -- sleep {size}");
    let second = starts(&sh, "2");
    assert!(second[..4].iter().all(|task| is_long(*task)), "{second:?}");

    sh.out("berth submit --wait --table t.csv -- sleep {size} 0");
    let of_another_command = starts(&sh, "3");
    assert!(!of_another_command[..4].iter().all(|task| is_long(*task)), "{of_another_command:?}");
}

#[test]
fn a_resumed_run_starts_with_its_longest_tasks() {
    let sh = Shell::new();
    write_table(&sh, 72);
    let work = format!("if [ {{task}} -gt 48 ]; then echo >> gated; {GATE}; fi; sleep {{size}}");
    let command = |options| format!("berth run {FOUR} --dir state {options} --table t.csv --shell '{work}'");
    let first = sh.start(&command("--order given"));
    sh.await_lines("gated", 4);
    first.stop_with(Signal::SIGINT);
    sh.write("go", "").out(&command(""));
    let resumed = starts(&sh, "1 --dir state").split_off(48);
    assert!(resumed[..4].iter().all(|task| is_long(*task)), "{resumed:?}");
}

#[test]
fn why_gives_the_prediction_and_names_the_column() {
    let sh = Shell::new();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    write_table(&sh, 72);
    let work = format!("if [ {{task}} -gt 48 ]; then echo >> gated; {GATE}; fi; sleep {{size}}");
    let submit = format!("berth submit --order given --table t.csv --shell '{work}'");
    sh.out(&submit);
    sh.await_lines("gated", 4);
    sh.await_count(1, "succeeded", 48);
    let prediction = |task: &str| sh.json(&format!("berth why {task} --json"))["prediction"].clone();
    until("the column is found", || prediction("1.72")["judged_by"] == json!(["{size}"]));
    until("all have been taken in", || sh.out("berth why 1.72").contains("in 48 finished tasks"));
    let wall_s = |task| prediction(task)["wall_s"].as_f64().unwrap();
    assert!(wall_s("1.71") < wall_s("1.72"));
    for what in ["1", "1.49", "1.72"] {
        let why = sh.out(&format!("berth why {what}"));
        assert!(
            why.contains("It should take about ")
                && why.contains("judging by {size} in 48 finished tasks of this job."),
            "{why}"
        );
    }
    assert_eq!(prediction("1.1"), Value::Null);
    assert!(sh.json("berth job info 1 --json")["time_left_s"].as_f64().unwrap() > 0.0);
    assert!(sh.out("berth job info 1").contains("time left"));

    sh.out(&submit);
    until("the next job has inherited", || prediction("2.72")["earlier_tasks"] == 48);
    let why = sh.out("berth why 2.72");
    assert!(why.contains("{size} in 48 finished tasks of earlier jobs with the same command"), "{why}");
    sh.out("berth job cancel 1-2; berth job wait 1-2 || true");
    assert_eq!(sh.json("berth job info 1 --json")["time_left_s"], Value::Null);
}
