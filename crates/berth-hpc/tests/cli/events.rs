//! Events, and the commands that wait on them.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn parsed(lines: &str) -> Vec<Value> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn logging_server(sh: &Shell) -> Process {
    sh.start("env BERTH_LOG=debug berth server start").ready()
}

#[test]
fn a_job_leaves_its_story_also_without_a_server() {
    let sh = Shell::new();
    sh.run(&format!("berth run --dir d {FOUR} --array 1-3 --shell 'echo hi; [ {{task}} != 2 ]'")).exits(1);
    let events = parsed(&sh.out("berth events 1 --dir d"));
    assert!(events.is_sorted_by(|a, b| a["cursor"].as_u64() < b["cursor"].as_u64()));
    assert!(events.iter().all(|event| event["job"] == 1 && event["time"].as_f64().unwrap() > 1e9));
    let (first, last) = (&events[0], events.last().unwrap());
    assert_eq!((&first["kind"], &first["counts"]["waiting"]), (&json!("submitted"), &json!(3)));
    assert_eq!((&last["kind"], &last["counts"]["succeeded"]), (&json!("finished"), &json!(2)));
    assert_eq!(
        Vec::from_iter(
            events.iter().filter(|event| event["state"] == "failed").map(|event| &event["indexes"])
        ),
        ["1"]
    );

    let after = &events[1]["cursor"];
    assert_eq!(parsed(&sh.out(&format!("berth events 1 --dir d --follow --after {after}"))), events[2..]);
    assert!(sh.out("berth events --dir d --follow").contains(r#""kind":"worker-joined","worker":1"#));
    sh.refuses("berth events --dir d --after 99999", "not of this state folder");
    sh.refuses("berth events 2 --dir d", "there is no job 2");
}

#[test]
fn a_follower_misses_nothing_across_a_crash() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --array 1-40 --shell '[ {{task}} -lt 20 ] || {GATE}'"));
    let follower = sh.start("berth events --follow 1");
    until("it follows", || follower.stdout().contains("running"));
    server.stop_with(Signal::SIGKILL);
    until("it has noticed", || follower.stderr().contains("lost the server"));
    // So that all the rest happens while it is away.
    signal(follower.pid(), Signal::SIGSTOP);
    let _server = sh.server();
    sh.write("go", "").out("berth job wait 1");
    signal(follower.pid(), Signal::SIGCONT);
    assert_eq!(follower.finish().exits(0).stdout, sh.out("berth events 1"));
}

#[test]
fn a_follower_that_has_fallen_far_behind_reads_from_the_store() {
    let sh = Shell::new();
    let server = sh.server();
    let follower = sh.start("berth events --follow");
    sh.out("berth submit -- true");
    until("it follows", || follower.stdout().contains("submitted"));
    signal(follower.pid(), Signal::SIGSTOP);
    // More events than the server has in memory.
    sh.out("seq 600 | xargs -P 4 -I N berth submit -- true && berth job cancel all");
    signal(follower.pid(), Signal::SIGCONT);
    sh.out("berth server stop");
    server.finish().exits(0);
    let events = parsed(&follower.finish().exits(0).stdout);
    assert_eq!(events.iter().filter(|event| event["kind"] == "finished").count(), 601);
    assert_eq!(events, parsed(&sh.out("berth events")));
}

#[test]
fn those_who_wait_ask_nothing_while_nothing_of_theirs_happens() {
    let sh = Shell::new();
    let (server, _worker) = (logging_server(&sh), sh.worker(FOUR));
    sh.out(&format!("berth submit --shell '{GATE}'"));
    sh.await_count(1, "running", 1);
    let waiters = ["job wait 1", "log --follow 1", "events --follow 1"]
        .map(|words| sh.start(&format!("env BERTH_LOG=debug berth {words}")));
    let waits = format!("wait_ms: {}", u64::MAX);
    // The follower of events first gets those that are stored.
    until("all wait", || {
        waiters.iter().all(|waiter| waiter.stderr().contains(&waits))
            && waiters[2].stderr().matches(&waits).count() > 1
    });
    let questions = || waiters.iter().map(|waiter| waiter.stderr().matches("asking").count()).sum::<usize>();
    let before = questions();
    sh.out("for n in 1 2 3 4 5 6 7 8; do berth submit --wait -- echo other; done");
    let asked = questions() - before;
    assert!(asked <= server.stderr().matches("has waited in vain").count(), "{asked} questions");
    sh.write("go", "");
    waiters.into_iter().for_each(|waiter| _ = waiter.finish().exits(0));
}

#[test]
fn waiting_never_misses_an_end() {
    let sh = Shell::new();
    let (server, _worker) = (logging_server(&sh), sh.worker(FOUR));
    sh.out("seq 60 | xargs -P 6 -I N berth submit --wait -- true && berth job wait all");
    // One that is not woken ends only when the server's answer is overdue.
    assert!(server.stderr().contains("asks Read(Events") && !server.stderr().contains("has waited in vain"));
}

#[test]
fn the_debug_log_names_job_task_and_worker_but_no_variable() {
    let sh = Shell::new();
    let log = sh
        .run(&format!("BERTH_LOG=debug SECRET=sesame berth run {FOUR} --array 1-2 -- true"))
        .exits(0)
        .stderr;
    assert!(log.contains("task{job=1 index=1 attempt=1 worker=1}: stored state=\"succeeded\""), "{log}");
    assert!(!log.contains("sesame"));
    assert_eq!(sh.run(&format!("berth run {FOUR} -- true")).exits(0).stderr, "");
}
