//! No process outlives its task, however the task or Berth ends.

use nix::sys::signal::Signal;

use crate::support::*;

/// Leaves three processes: a child, a daemon in its own session, and one with no environment either.
const FAMILY: &str = r#"
sleep 1000 & echo $! >> pids
setsid -f sh -c 'echo $$ >> pids; exec sleep 1000'
env -i setsid -f sh -c 'echo $$ >> pids; exec sleep 1000'
until [ $(wc -l < pids) -ge 3 ]; do sleep 0.01; done
"#;

fn family(options: &str, then: &str) -> (Shell, Process, Vec<i32>) {
    let sh = Shell::new();
    sh.write("task", format!("{FAMILY}{then}"));
    let run = sh.start(&format!("berth run {options} -- sh task"));
    let pids = sh.await_pids("pids", 3);
    (sh, run, pids)
}

fn none_alive(pids: &[i32]) -> bool {
    !pids.iter().any(|pid| is_alive(*pid))
}

#[test]
fn when_the_task_ends() {
    let (_sh, run, pids) = family("", "true");
    run.finish().exits(0);
    assert!(none_alive(&pids));
}

#[test]
fn when_it_times_out() {
    let (_sh, run, pids) = family("--time-limit 3s", "wait");
    run.finish().exits(1);
    assert!(none_alive(&pids));
}

#[test]
fn when_berth_is_asked_to_stop() {
    for (signal, code) in [(Signal::SIGINT, 130), (Signal::SIGTERM, 143)] {
        let (_sh, run, pids) = family("", "wait");
        run.stop_with(signal).exits(code).says("berth run --dir");
        assert!(none_alive(&pids));
    }
}

#[test]
fn when_berth_is_killed_with_its_whole_process_group() {
    let (_sh, run, mut pids) = family("--grace 1h", "trap '' TERM; wait");
    pids.push(run.inner());
    signal(-run.pid(), Signal::SIGKILL);
    until("all have ended", || none_alive(&pids));
}

#[test]
fn when_the_worker_is_killed() {
    let (_sh, run, pids) = family("", "wait");
    signal(run.inner(), Signal::SIGKILL);
    run.finish().exits(3).says("the worker died");
    assert!(none_alive(&pids));
}

#[test]
fn a_second_interrupt_does_not_wait_for_the_grace() {
    let sh = Shell::new();
    let run = sh.start("berth run --grace 1h --shell 'trap \"echo >> heard\" TERM; echo >> begun; while :; do sleep 0.05; done'");
    sh.await_lines("begun", 1);
    signal(run.pid(), Signal::SIGINT);
    sh.await_lines("heard", 1);
    run.stop_with(Signal::SIGINT).exits(130);
}

#[test]
fn a_core_is_free_only_when_the_last_process_is_gone() {
    let sh = Shell::new();
    let first = "env -i setsid -f sh -c 'trap \"\" TERM; echo $$ > pid; exec sleep 1000'; until [ -s pid ]; do sleep 0.01; done";
    sh.write("commands", format!("{first}\n! kill -0 $(cat pid)"));
    sh.out("berth run --topology core:1 --grace 200ms --commands commands");
}

#[test]
fn the_end_of_one_task_spares_the_daemon_of_another() {
    let sh = Shell::new();
    let keeper =
        format!("env -i setsid -f sh -c 'echo $$ > pid; exec sleep 1000'; {GATE}; kill -0 $(cat pid)");
    let other = "until [ -s pid ]; do sleep 0.01; done; setsid -f sleep 1000";
    sh.write("commands", format!("{keeper}\n{other}\ntouch go"));
    sh.out("berth run --topology core:2 --commands commands");
}

#[test]
fn a_long_task_survives_thousands_of_launches_beside_it() {
    let sh = Shell::new();
    sh.write("commands", format!("{GATE}\n{}touch go", "true\n".repeat(2000)));
    sh.out("berth run --topology core:2 --commands commands");
}

#[test]
fn a_run_inside_a_task_goes_down_with_it() {
    let sh = Shell::new();
    sh.write("task", format!("{FAMILY}trap '' TERM; wait"));
    let run = sh.start("berth run --grace 0s -- berth run --grace 1h -- sh task");
    let pids = sh.await_pids("pids", 3);
    run.stop_with(Signal::SIGTERM).exits(143);
    assert!(none_alive(&pids));
}

#[test]
fn tasks_start_as_from_a_plain_shell() {
    let sh = Shell::new();
    let probe = "sh -c 'grep -E \"SigBlk|SigIgn\" /proc/self/status; ls /proc/self/fd; ulimit -n; cat'";
    assert_eq!(
        sh.out(&format!("ulimit -Sn 512; echo typed | berth run -- {probe}")),
        "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n0\n1\n2\n3\n512\n"
    );
}
