//! Workers that fail what others finish.

use serde_json::{Value, json};

use crate::support::*;

/// It is worker 1 that lacks the mount. A task learns of that as it would of a real one: from its node.
const NEEDS_MOUNT: &str = r#"--shell-program /bin/sh --shell '[ -e "$TMPDIR/mount" ]'"#;

fn cluster(sh: &Shell, sick: usize) -> Vec<Process> {
    sh.out("mkdir sick sound; touch sound/mount");
    let worker =
        |node| sh.start(&format!("env TMPDIR={} berth worker start {FOUR}", sh.path(node).display())).ready();
    [sh.server()]
        .into_iter()
        .chain((0..4).map(|node| worker(if node < sick { "sick" } else { "sound" })))
        .collect()
}

fn states(sh: &Shell) -> Value {
    column(&sh.json("berth worker list --json"), "state")
}

fn attempts(sh: &Shell, job: u64) -> u64 {
    sh.tasks(job, "attempts").as_array().unwrap().iter().map(|count| count.as_u64().unwrap()).sum()
}

#[test]
fn one_sick_worker_among_four_costs_no_task() {
    let sh = Shell::new();
    let mut processes = cluster(&sh, 1);
    sh.out(&format!("berth submit --array 1-10000 {NEEDS_MOUNT}; berth submit --after 1 -- true"));
    sh.run("berth job wait 1 2").exits(0).says("worker 1 on");
    let extra = attempts(&sh, 1) - 10_000;
    assert!((8..200).contains(&extra), "it has had {extra}");
    sh.run("berth worker list").exits(0).says("berth worker resume 1");

    let _server = processes.remove(0).killed_and_restarted(&sh);
    until("all are back", || states(&sh) == json!(["sick", "running", "running", "running"]));
    sh.out("berth worker stop 2-4; berth submit -- true");
    assert!(sh.out("berth why 3").contains("not sick"));
    assert_eq!(sh.json("berth worker resume all --json"), json!({"workers": [1]}));
    sh.out("berth job wait 3");
}

#[test]
fn tasks_that_it_fails_before_any_other_has_ended_run_again_too() {
    let sh = Shell::new();
    let _processes = cluster(&sh, 2);
    let task = format!(r#"[ -e "$TMPDIR/mount" ] || exit 1; {GATE}"#);
    sh.out(&format!("berth submit --array 1-300 --shell '{task}'; berth submit --after-each 1 -- true"));
    sh.await_count(1, "failed", 16);
    sh.await_count(1, "running", 8);
    sh.out("touch go; berth job wait 1 2");
    assert_eq!(states(&sh), json!(["sick", "sick", "running", "running"]));
}

#[test]
fn a_job_that_fails_everywhere_or_by_its_own_fault_blames_no_node() {
    let sh = Shell::new();
    let _processes = cluster(&sh, 0);
    sh.run("berth submit --wait --array 1-1000 -- false").exits(1);
    assert_eq!(attempts(&sh, 1), 1000);
    // A stretch of bad tasks, and failures by chance.
    for (job, test) in [(2, "{task} -lt 300 -o {task} -gt 400"), (3, "$RANDOM -lt 10000")] {
        sh.run(&format!("berth submit --wait --array 1-1000 --shell '[ {test} ]'")).exits(1);
        assert!(attempts(&sh, job) < 1100);
    }
    assert_eq!(sh.json("berth job info 2 --json")["counts"]["failed"], 101);
    assert_eq!(states(&sh), json!(["running", "running", "running", "running"]));
}

#[test]
fn a_cancel_ends_the_inquiry() {
    let sh = Shell::new();
    let _processes = cluster(&sh, 1);
    sh.out(&format!(r#"berth submit --array 1-300 --shell '[ -e "$TMPDIR/mount" ] || exit 1; {GATE}'"#));
    sh.await_count(1, "failed", 8);
    sh.run("berth job cancel 1; berth job wait 1").exits(1);
    sh.out("berth submit --wait --nodes 4 -- true");
}

#[test]
fn a_task_that_passes_only_a_second_time_stays_failed_and_blames_no_node() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    let task = format!(
        "[ -e o.{{task}} ] && exit; touch o.{{task}}; [ {{task}} != 1 ] || {{ {GATE}; }}; [ {{task}} -le 2 ]"
    );
    sh.out(&format!("berth submit --order given --array 1-10 --cores 4 --shell '{task}'"));
    sh.await_count(1, "failed", 8);
    sh.run("touch go; berth job wait 1").exits(1).says("its first failure stands");
    assert_eq!((&sh.json("berth job info 1 --json")["counts"]["failed"], attempts(&sh, 1)), (&json!(8), 11));
    assert_eq!(states(&sh), json!(["running", "running"]));
    sh.out("berth job retry 1; berth job wait 1");
}

#[test]
fn its_successes_in_another_step_do_not_hide_it() {
    let sh = Shell::new();
    let _processes = cluster(&sh, 1);
    sh.write(
        "flow.toml",
        r#"task = [
            { name = "pre", array = "1-400", command = "sleep 0.03" },
            { name = "sim", needs-each = "pre", shell = '[ -e "$TMPDIR/mount" ]' },
        ]"#,
    );
    sh.run("berth submit --wait --workflow flow.toml").exits(0).says("worker 1 on");
}

#[test]
fn a_suspect_goes_on_with_other_jobs() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    sh.out("berth submit --cores 4 -- sleep 1000");
    sh.await_count(1, "running", 1);
    sh.out("berth submit --array 1-1000 -- false");
    until("it is suspected", || sh.out("berth why 2").contains("is sick"));
    sh.out("berth submit --wait -- true");
    assert!(attempts(&sh, 2) < 1000);
}
