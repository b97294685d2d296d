//! Servers and workers being killed.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::support::*;

#[test]
fn the_server_is_killed_three_times_and_every_task_runs_exactly_once() {
    let sh = Shell::new();
    let (mut server, _workers) = (sh.server(), [sh.worker(FOUR), sh.worker(FOUR)]);
    // Tasks pass in rounds of 50, each of which the test opens.
    let script = "echo a{task}; echo {task} >> begun; until [ -e round$((({task} - 1) / 50)) ]; do sleep 0.02; done; echo b{task}; echo {task} >> ended";
    sh.out(&format!("berth submit --array 1-200 --shell '{script}'"));
    let waiter = sh.start("berth job wait 1");
    let follower = sh.start("berth log 1 --follow");
    for (round, listen) in ["127.0.0.1", "127.0.0.1:0", "127.0.0.2:0"].into_iter().enumerate() {
        sh.await_lines("begun", 50 * round + 1);
        // `ls` fails if a descriptor is closed while it lists them.
        until("both clients are connected", || {
            [&waiter, &follower]
                .iter()
                .all(|client| sh.run(&format!("ls -l /proc/{}/fd", client.pid())).stdout.contains("socket"))
        });
        server.stop_with(Signal::SIGKILL);
        // Workers go on with no server.
        let ended = sh.lines("ended").len();
        sh.write(&format!("round{round}"), "").await_lines("ended", ended + 1);
        server = sh.start(&format!("berth server start --listen {listen}")).ready();
        sh.await_lines("ended", 50 * round + 20);
    }
    sh.write("round3", "");
    waiter.finish().exits(0);
    sh.out("sort -n begun | cmp - <(seq 200) && berth log 1 | cmp - <(seq 200 | sed 's/.*/a&\\nb&/')");
    assert_eq!(sh.tasks(1, "attempts"), json!(vec![1; 200]));
    assert_eq!(follower.finish().exits(0).stdout.lines().count(), 400);
}

#[test]
fn a_worker_keeps_launching_and_spills_output_while_the_server_is_away() {
    let sh = Shell::new();
    let (server, worker) = (sh.server(), sh.worker("--topology core:1"));
    sh.out(&format!("berth submit --array 1-3 --shell '{GATE}; yes {{task}} | head -c 40M; echo >> ended'"));
    until("the worker holds them all", || sh.json("berth worker info 1 --json")["queued"] == 2);
    sh.out("berth server stop --keep-workers");
    server.finish().exits(0);
    sh.write("go", "").await_lines("ended", 3);
    assert!(peak_mib(worker.inner()) < 40);
    let _server = sh.server();
    assert_eq!(sh.out("berth job wait 1 && berth log 1 | uniq -c"), "20971520 1\n20971520 2\n20971520 3\n");
}

#[test]
fn a_killed_worker_loses_no_task_and_leaves_no_process() {
    let sh = Shell::new();
    let _server = sh.server();
    let script = "test {attempt} = 4 && exit; setsid sleep 1000 & echo $! >> pids; wait";
    sh.out(&format!("berth submit --array 1-4 --shell '{script}'"));
    let victims: [fn(&Process) -> i32; 3] = [Process::pid, Process::inner, |worker| -worker.pid()];
    for (round, victim) in victims.into_iter().enumerate() {
        let worker = sh.worker(FOUR);
        let pids = sh.await_pids("pids", 4 * (round + 1));
        signal(victim(&worker), Signal::SIGKILL);
        until("its processes are gone", || !pids.iter().any(|pid| is_alive(*pid)));
    }
    let _worker = sh.worker(FOUR);
    sh.out("berth job wait 1");
}

#[test]
fn a_worker_on_the_servers_host_is_known_to_be_dead_without_a_word() {
    let sh = Shell::new();
    let (_server, worker) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --shell 'test {attempt} = 2 && exit; setsid sleep 1000 & echo $! > pid; wait'");
    let (task, both) = (sh.await_pids("pid", 1)[0], [worker.pid(), worker.inner()]);
    [Signal::SIGSTOP, Signal::SIGKILL].iter().for_each(|how| both.iter().for_each(|pid| signal(*pid, *how)));
    let _next = sh.worker(FOUR);
    sh.out("berth job wait 1");
    assert!(!is_alive(task));
}

#[test]
fn a_task_that_kills_workers_is_ended_by_max_requeues() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --retries 9 --max-requeues 2 --shell 'kill -KILL $PPID'");
    for _ in 0..3 {
        sh.run("berth worker start").exits(3).says("the worker died");
    }
    sh.run("berth job wait 1").exits(1).says("lost its worker, more often than --max-requeues 2 allows");
}

#[test]
fn a_stale_workers_results_are_fenced_off() {
    let sh = Shell::new();
    let (_server, stale) = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --shell 'test {{attempt}} = 2 && exec echo fresh; {GATE}; echo stale; echo >> ended; exit 9'"));
    sh.await_count(1, "running", 1);
    signal(stale.inner(), Signal::SIGSTOP);
    sh.out("berth worker stop --lost 1; touch go");
    sh.await_lines("ended", 1);
    let _fresh = sh.worker(FOUR);
    sh.out("berth job wait 1");
    signal(stale.inner(), Signal::SIGCONT);
    stale.finish().exits(3).says("given this worker up");
    assert_eq!(
        column(&sh.json("berth task info 1.1 --json")["history"], "outcome"),
        json!(["lost", "exited"])
    );
    assert_eq!(sh.out("berth log 1; berth log 1 --attempt 1"), "fresh\n");
}

#[test]
fn a_worker_stops_its_tasks_when_its_lease_ends() {
    let sh = Shell::new();
    let (server, worker) = (sh.server(), sh.worker("--reconnect 4s"));
    sh.out("berth submit --grace 1h --shell 'trap \"\" TERM; echo $$ > pid; sleep 1000'");
    let task = sh.await_pids("pid", 1)[0];
    server.stop_with(Signal::SIGKILL);
    worker.finish().exits(3).says("could not reach the server");
    assert!(!is_alive(task));
}

#[test]
fn a_launch_that_hangs_does_not_keep_tasks_alive_past_the_lease() {
    let sh = Shell::new();
    let (server, worker) =
        (sh.server(), sh.worker("--reconnect 4s --use-cpus $(berth run -- printenv BERTH_CPUS)"));
    sh.out("berth submit --cores 0.5 --shell 'echo $$ > pid; exec sleep 1000'");
    let task = sh.await_pids("pid", 1)[0];
    // Opening it blocks, as on a file system that hangs.
    sh.out("mkfifo stuck; berth submit --cores 0.5 --stdout stuck -- true");
    sh.await_count(2, "running", 1);
    server.stop_with(Signal::SIGKILL);
    worker.finish().exits(3);
    assert!(!is_alive(task));
}
