//! Tasks that follow single tasks, and tasks that wait for an end whatever it is.

use serde_json::json;

use crate::support::*;

const PIPELINE: &str = r#"
[[task]]
name = "simulate"
sweep = { t = [1, 2, 3] }
shell = "test {t} != 2 -o -e mended"

[[task]]
name = "analyse"
needs-each = "simulate"
shell = "echo {t} >> analysed"

[[task]]
name = "summary"
needs-any = ["analyse"]
shell = "sort analysed | xargs >> summaries"
"#;

#[test]
fn a_task_waits_for_its_own_leader_only_also_across_a_restart() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out(&format!(
        "berth submit --name md --sweep t=slow,bad,fast --shell 'case {{t}} in slow) {GATE};; bad) false;; esac'"
    ));
    sh.out("berth submit --after-each md -- echo {t}; berth submit --after-any 2 -- true");
    sh.await_count(2, "succeeded", 1);
    sh.await_count(2, "skipped", 1);
    let _server = server.killed_and_restarted(&sh);
    assert_eq!(sh.tasks(2, "state"), json!(["waiting", "skipped", "succeeded"]));
    assert_eq!(sh.tasks(3, "state"), json!(["waiting"]));
    assert_eq!(sh.out("touch go; berth job wait 3 && berth log 2"), "slow\nfast\n");
}

#[test]
fn a_cancel_and_its_retry_reach_down_a_chain() {
    let sh = Shell::new();
    let server = sh.server();
    sh.out("berth submit --array 1-3 -- true; for n in 1 2; do berth submit --after-each $n -- true; done");
    sh.out("berth task cancel 1.1-2");
    let server = server.killed_and_restarted(&sh);
    assert_eq!(sh.tasks(3, "state"), json!(["skipped", "skipped", "waiting"]));
    sh.refuses("berth job retry 3", "follow others that have not succeeded");
    sh.out("berth task retry 1.2");
    let _instance = (server.killed_and_restarted(&sh), sh.worker(FOUR));
    sh.run("berth job wait all").exits(1);
    assert_eq!(sh.tasks(3, "state"), json!(["skipped", "succeeded", "succeeded"]));
}

#[test]
fn a_leader_that_has_finished_is_followed_by_ids() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --array 1-4 --wait -- test {task} != 3").exits(1);
    sh.run("berth submit --array 3-4 --after-each 1 --wait -- true").exits(1);
    assert_eq!(sh.tasks(2, "state"), json!(["skipped", "succeeded"]));
    sh.out("berth submit --after-any 1,2 --wait -- true");
}

#[test]
fn a_task_without_a_leader_is_refused() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --array 1-3 -- true; berth submit --open --array 1-3 -- true");
    sh.refuses("berth submit --array 2-4 --after-each 1 -- true", "task 4 would follow task 4 of job 1");
    sh.refuses("berth submit --after-each 2 -- true", "open");
    sh.refuses("berth submit --after-any 9 -- true", "no job 9");
}

#[test]
fn a_retry_in_a_workflow_runs_what_was_skipped_and_counts_what_was_not() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("flow.toml", PIPELINE).run("berth submit --workflow flow.toml --wait").exits(1);
    sh.run("touch mended; berth task retry 1.simulate")
        .exits(0)
        .says("2 tasks passed over")
        .says("retrying 2 tasks");
    assert_eq!(sh.out("berth job wait 1 && cat summaries && sort analysed"), "1 3\n1\n2\n3\n");
}

#[test]
fn a_resumed_run_sums_up_again_what_has_been_mended() {
    let sh = Shell::new();
    let run = &format!("berth run {FOUR} --dir d --workflow flow.toml");
    sh.write("flow.toml", PIPELINE).run(run).exits(1);
    sh.write("mended", "").out(run);
    assert_eq!(sh.lines("summaries"), ["1 3", "1 2 3"]);
}

#[test]
fn what_never_ran_is_not_retried_once_a_leader_that_failed_is_forgotten() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --array 1-2 -- test {task} = 1; berth submit --after-each 1 --shell 'echo {task} >> ran; test -e mended'");
    sh.out("berth submit --after 1 --shell 'echo after >> ran'; berth task cancel 2.2; berth job cancel 3");
    let _worker = sh.worker(FOUR);
    sh.run("berth job wait all").exits(1);
    sh.out("berth job forget 1; touch mended");
    sh.refuses("berth task retry 2.2", "job 1, which has been forgotten");
    sh.refuses("berth job retry 3", "job 1, which has been forgotten");
    sh.run("berth job retry 2 && berth job wait all").exits(1);
    assert_eq!(sh.tasks(2, "state"), json!(["succeeded", "cancelled"]));
    assert_eq!(sh.lines("ran"), ["1", "1"]);
}

#[test]
fn forgetting_a_job_that_succeeded_or_only_had_to_end_hinders_no_retry() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --wait -- true; berth submit --wait -- false").exits(1);
    sh.write("flow.toml", PIPELINE).run("berth submit --workflow flow.toml --after 1 --wait").exits(1);
    sh.out("berth submit --after-each 1 --after-any 2 --cores 9 -- true; berth job cancel 4");
    sh.out("berth job forget 1; berth job forget 2; touch mended");
    sh.out("berth job retry 3 && berth job retry 4 --cores 1 && berth job wait 3 4");
}
