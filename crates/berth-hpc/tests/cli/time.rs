//! Time left, with stated limits and with stand-ins for batch systems. Real Slurm is in `isolated`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const IN_SLURM: &str = "env PATH=$PWD:$PATH SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n1 SLURMD_NODENAME=n1";

fn stand_in(sh: &Shell, name: &str, script: &str) {
    sh.write(name, format!("#!/bin/sh\necho >> asked\n{script}\n")).out(&format!("chmod +x {name}"));
}

fn history(sh: &Shell, arguments: &str) -> Value {
    column(&sh.json(&format!("berth task info --json {arguments}"))["history"], "outcome")
}

#[test]
fn known_unlimited_and_unknown_are_three_answers() {
    let sh = Shell::new();
    let left = |answer: &str| {
        stand_in(&sh, "squeue", answer);
        let left = sh.json(&format!("{IN_SLURM} berth timeleft --json"));
        json!([left["system"], left["limit"], left["wall_left_s"].as_u64().map(|left| left.div_ceil(600))])
    };
    assert_eq!(left("echo \"7|$(($(date +%s) + 3500))|1:00:00|58:20\""), json!(["slurm", "known", 6]));
    assert_eq!(left("echo \"7|$(($(date +%s) - 5))|1:00:00|INVALID\""), json!(["slurm", "known", 0]));
    assert_eq!(left("echo '7|NONE|UNLIMITED|UNLIMITED'"), json!(["slurm", "unlimited", null]));
    assert_eq!(left("exit 1"), json!(["slurm", "unknown", null]));
    assert_eq!(sh.out("berth timeleft --seconds"), "unknown\n");
}

#[test]
fn timeleft_takes_the_earliest_deadline_and_names_its_sources() {
    let sh = Shell::new();
    stand_in(&sh, "squeue", "echo '7|NONE|UNLIMITED|UNLIMITED'");
    sh.out("mkdir f; cd f; date +%s > jobstart_secs; echo 7200 > wall_limit_secs; echo 900 > cpu_limit_secs; echo 80 > hs06_job; echo 4 > allocated_cpu");
    let left = sh.json(&format!("{IN_SLURM} JOBFEATURES=$PWD/f berth timeleft --json"));
    assert_eq!(
        json!([left["limit"], left["cpu_left_s"], left["power"], left["work_left"]]),
        json!(["known", 900, 20.0, 18_000])
    );
    assert!(sh.out("berth timeleft --lifetime 1h --power 2").contains("(from --lifetime)"));
    assert!(sh.json("berth timeleft --power measure --json")["power"].as_f64().unwrap() > 0.0);
    sh.run("JOBFEATURES=https://example.invalid/f berth timeleft").exits(0).says("URL");
}

#[test]
fn work_starts_only_where_it_fits() {
    let sh = Shell::new();
    let job = |lifetime, cores| {
        format!(
            "berth run --topology core:24 --power 17.3 --work 18700 --lifetime {lifetime} --cores {cores} -- echo ran"
        )
    };
    assert_eq!(sh.out(&job("110s", 24)), "ran\n");
    for (lifetime, cores) in [("30s", 24), ("600s", 1)] {
        assert_eq!(sh.run(&job(lifetime, cores)).exits(4).says("not enough time left for 1 task").stdout, "");
    }
    assert!(
        sh.out("berth run --lifetime 1h --work 1 -- printenv BERTH_POWER").trim().parse::<f64>().unwrap()
            > 0.0
    );
    sh.out("berth run --lifetime 1h --time-limit 2h -- true");
}

#[test]
fn a_cpu_budget_holds_back_what_would_overdraw_it() {
    for (count, request, at_once) in [(4, "2500s", 4), (2, "8000s", 1)] {
        let sh = Shell::new();
        let script = format!(
            "echo 1 >> log; until [ $(wc -l < log) -ge {at_once} ]; do sleep 0.01; done; echo -1 >> log"
        );
        sh.out(&format!("berth run {FOUR} --lifetime 10000s --cpu-budget 10000s --array 1-{count} --time-request {request} --shell '{script}'"));
        assert_eq!(sh.lines("log").iter().take_while(|step| *step == "1").count(), at_once);
    }
    Shell::new().run("berth run --cpu-budget 1h --time-request 2h -- true").exits(4);
}

#[test]
fn an_unknown_deadline_admits_everything_with_one_warning() {
    let sh = Shell::new();
    let ran = sh.run("berth run --array 1-9 --time-request 9d -- true").exits(0);
    assert_eq!(ran.stderr.matches("no deadline is known").count(), 1);
}

#[test]
fn a_batch_system_that_breaks_or_hangs_keeps_the_last_deadline_and_blocks_nothing() {
    let sh = Shell::new();
    stand_in(
        &sh,
        "squeue",
        "[ $(wc -l < asked) = 1 ] && exec echo \"7|$(($(date +%s) + 9))|0:09|0:09\"; echo '{broken'",
    );
    let ran = sh.run(&format!("{IN_SLURM} berth run -- sleep 1000")).exits(4);
    assert_eq!(
        (ran.stderr.matches("the last deadline holds").count(), sh.lines("asked").len() > 2),
        (1, true)
    );

    stand_in(&sh, "qstat", "echo $$ >> pid; exec sleep 1000");
    assert_eq!(sh.out("PATH=$PWD:$PATH PBS_JOBID=1.x PBS_ENVIRONMENT=PBS_BATCH berth run --local --shell 'kill -0 $(cat pid) && echo ran'"), "ran\n");
    assert!(!is_alive(sh.await_pids("pid", 1)[0]));
}

#[test]
fn the_end_signal_costs_no_retry_even_when_it_reaches_the_task_first() {
    let systems = [
        (IN_SLURM, Signal::SIGTERM),
        ("env LSB_JOBID=1", Signal::SIGUSR2),
        ("env FLUX_URI=local://x", Signal::SIGALRM),
    ];
    for (system, end) in systems {
        let sh = Shell::new();
        let run =
            sh.start(&format!("{system} berth run --local --dir d --shell 'echo $$ > pid; exec sleep 1000'"));
        [sh.await_pids("pid", 1)[0], run.inner(), run.pid()].into_iter().for_each(|pid| signal(pid, end));
        run.finish().exits(4);
        assert_eq!(history(&sh, "1 --dir d"), json!(["cut_off"]));
    }
}

#[test]
fn a_task_that_was_cut_off_needs_a_longer_allocation() {
    let sh = Shell::new();
    let run = |lifetime| {
        sh.run(&format!(
            "berth run --dir d --lifetime {lifetime} --shell 'test {{attempt}} = 2 || sleep 1000'"
        ))
    };
    run("4s").exits(4).says("starts again only with more time");
    run("1s").exits(4);
    run("1h").exits(0);
    assert_eq!(history(&sh, "1 --dir d"), json!(["cut_off", "exited"]));
}

#[test]
fn a_warned_task_checkpoints_and_max_requeues_ends_it() {
    let sh = Shell::new();
    // The signal must reach the inner shell, which catches it, and spare the outer one.
    sh.write("app", "trap 'echo $BERTH_ATTEMPT >> saved; exit 9' USR1; sleep 1000 & wait");
    let job = "berth run --dir d --lifetime 1h --warn USR1@3566s --max-requeues 1 --shell 'sh app; exit $?'";
    sh.run(job).exits(4);
    sh.run(job).exits(1).says("more often than --max-requeues 1 allows");
    assert_eq!(sh.lines("saved"), ["1", "2"]);
    // A warning of its own time limit excuses nothing.
    sh.run("berth run --lifetime 1h --time-limit 1m --warn USR1@58s -- sh app")
        .exits(1)
        .says("exited with code 9");
    sh.refuses("berth run --warn USR9@1m -- true", "not a signal");
}

#[test]
fn tasks_are_told_their_time_and_a_nested_run_keeps_to_it() {
    let sh = Shell::new();
    let show =
        "sh -c 'echo [$BERTH_TIME_LEFT, $BERTH_WORK_LEFT, $BERTH_POWER, $((BERTH_DEADLINE - $(date +%s)))]'";
    let told = sh.json(&format!("berth run {FOUR} --cores 2 --lifetime 1h --power 10 -- {show}"));
    let within =
        |position: usize, most: u64| (most * 9 / 10..=most).contains(&told[position].as_u64().unwrap());
    assert!(within(0, 3570) && within(1, 71_400) && told[2] == 10 && within(3, 3570), "{told}");
    let deadlines = sh.out("berth run --lifetime 1h --shell 'echo $BERTH_DEADLINE; berth run --lifetime 9h -- printenv BERTH_DEADLINE'");
    assert!(
        deadlines.lines().map(|line| line.parse::<u64>().unwrap()).rev().is_sorted()
            && deadlines.lines().count() == 2
    );
}

#[test]
fn a_standing_worker_runs_what_fits_and_then_gives_its_node_back() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out(&format!(
        "berth submit --time-request 2h -- true; berth submit --time-request 10s --shell '{GATE}'"
    ));
    let worker = sh.worker("--lifetime 90s");
    sh.await_count(2, "running", 1);
    assert!(sh.out("berth why 1").contains("more time left: it needs about 2h00m"));
    sh.write("go", "");
    worker.finish().exits(0).says("too short for the tasks that wait");
    assert_eq!(column(&sh.json("berth job list --json"), "state"), json!(["waiting", "succeeded"]));
}
