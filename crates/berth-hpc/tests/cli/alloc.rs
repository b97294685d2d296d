//! Allocation queues. The scenarios are in `tests/scripts/alloc.sh`; the policy's own tests are in
//! the simulation.

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::isolated::as_root;
use crate::support::*;

fn in_slurm(part: &str) {
    as_root("Slurm", "command -v slurmctld slurmd munged", &format!("alloc.sh slurm {part}"));
}

fn in_pbs(part: &str) {
    let ran =
        Shell::new().run(&format!("bash {} pbs {part}", crate_file("tests/scripts/alloc.sh").display()));
    assert!(ran.exits(0).stdout.ends_with("passed\n"));
}

#[test]
fn in_slurm_tasks_that_fit_bring_nodes_and_release_them() {
    in_slurm("work");
}

#[test]
fn in_pbs_tasks_that_fit_bring_nodes_and_release_them() {
    in_pbs("work");
}

#[test]
fn in_slurm_an_mpi_task_gets_its_nodes_in_one_allocation() {
    in_slurm("ranks");
}

#[test]
fn in_pbs_an_mpi_task_gets_its_nodes_in_one_allocation() {
    in_pbs("ranks");
}

#[test]
fn in_slurm_crashes_and_cancels_lose_and_duplicate_nothing() {
    in_slurm("faults");
}

#[test]
fn in_pbs_crashes_and_cancels_lose_and_duplicate_nothing() {
    in_pbs("faults");
}

/// A server whose `sbatch` passes every test and otherwise does as told, as does its `squeue`.
pub fn made_up_slurm(shell: &Shell, sbatch: &str, squeue: &str) -> Process {
    let sbatch = format!("case \"$*\" in *--test-only*) exit;; esac\necho >> submissions\n{sbatch}");
    shell.write("sbatch.sh", sbatch).write("squeue.sh", format!("echo >> queries\n{squeue}"));
    shell.out(
        r#"mkdir bin; for name in sbatch squeue scancel; do
        printf '#!/bin/bash\ncd ~; source %s.sh\n' $name > bin/$name; touch $name.sh; done; chmod +x bin/*"#,
    );
    shell.start("env PATH=$PWD/bin:$PATH berth server start").ready()
}

fn await_queue(shell: &Shell, what: &str, condition: impl Fn(&Value) -> bool) {
    until(what, || condition(&shell.json("berth alloc info --json")));
}

#[test]
fn failing_submissions_back_off_and_leave_few_files() {
    let shell = Shell::new();
    let _server =
        made_up_slurm(&shell, r"printf 'sbatch: error: \033[2JQOSMaxSubmitJobPerUserLimit' >&2; exit 1", "");
    shell.out("berth alloc add slurm --lifetime 1h --poll 100ms; berth submit -- true");
    await_queue(&shell, "it backs off", |queue| {
        queue["failures"].as_u64() >= Some(4) && queue["reason"] == "backing_off"
    });
    let why = shell.out("berth why");
    assert!(
        why.contains(r"could not be submitted: sbatch: error: \u{1b}[2JQOSMaxSubmitJobPerUserLimit"),
        "{why}"
    );

    until("many have failed", || shell.out("berth alloc resume 1; cat submissions").len() > 25);
    shell.out("berth alloc pause 1");
    let files = || std::fs::read_dir(shell.path(".berth/allocations")).unwrap().flatten();
    until("only the last 20 scripts and logs are left", || files().count() == 40);
    assert!(files().all(|file| file.metadata().unwrap().permissions().mode() & 0o077 == 0));
    assert_eq!(shell.json("berth alloc info --json")["used_node_hours"], 0.0);
}

#[test]
fn a_controller_error_ends_nothing_and_a_forgotten_job_has_ended() {
    let shell = Shell::new();
    let squeue =
        "[ -e well ] || { echo 'slurm_load_jobs error: Unable to contact slurm controller' >&2; exit 1; }";
    let server = made_up_slurm(&shell, "wc -l < submissions", squeue);
    shell.out("berth alloc add slurm --lifetime 1h --poll 100ms; berth submit -- true");
    shell.await_lines("queries", 3);
    assert_eq!(shell.lines("submissions").len(), 1);
    assert!(shell.out("berth why").contains("Unable to contact slurm controller"));
    shell.write("well", "");
    shell.await_lines("submissions", 2);

    server.stop_with(nix::sys::signal::Signal::SIGKILL);
    assert_eq!(shell.json("berth alloc list --json")[0]["allocations"][0]["state"], "ended");
    assert!(shell.out("berth alloc info").contains("no server is running"));
}

#[test]
fn a_hanging_batch_command_holds_up_nothing_else() {
    let shell = Shell::new();
    let _server = made_up_slurm(&shell, &format!("{GATE}; echo 7"), "");
    shell.out("berth alloc add slurm --lifetime 1h; berth submit -- true");
    shell.await_lines("submissions", 1);
    assert!(shell.out("berth why").contains("has not yet confirmed allocation 1.1"));
    let _worker = shell.worker(FOUR);
    shell.out("berth job wait 1 && berth alloc add slurm --lifetime 2h && berth alloc remove 1");
    assert_eq!(shell.json("berth alloc info 1 --json")["allocations"][0]["state"], "submitting");
    // The job that it then turns out to have made is not forgotten.
    shell.write("scancel.sh", "echo $@ >> cancelled").write("go", "");
    assert_eq!(shell.await_lines("cancelled", 1), ["7"]);
}

#[test]
fn a_failing_set_up_is_explained_by_its_log() {
    let shell = Shell::new();
    let sbatch = r#"bash "${@: -1}" &> "${2#--output=}"; wc -l < submissions"#;
    let _server = made_up_slurm(&shell, sbatch, "");
    shell.out("berth alloc add slurm --lifetime 1h --poll 1s --setup 'echo no such module; (exit 5)' --teardown 'touch down'");
    shell.out("berth submit -- true");
    until("it says why", || {
        shell
            .out("berth why")
            .contains("ended before it had a worker (\"the set-up command failed with code 5\"")
    });
    assert!(shell.out("berth alloc log 1.1").starts_with("no such module\n") && shell.path("down").exists());
    shell.refuses("berth alloc log 1.99", "has no allocation 99");
}

#[test]
fn submit_warns_if_no_worker_can_run_a_job_and_no_queue_will_ask() {
    let shell = Shell::new();
    let _server = made_up_slurm(&shell, "exit 1", "");
    let submit = |time| shell.run(&format!("berth submit --time-request {time} --shell '{GATE}'")).exits(0);
    shell.out("berth alloc add slurm --lifetime 30m");
    submit("1h").says("no queue asks for nodes for job 1. Queue 1 cannot run it: it needs about 1h00m");
    assert_eq!(shell.json("berth alloc info --json")["reason"], "nothing_fits");
    shell.out("berth alloc add slurm --time 2h");
    assert_eq!(submit("1h").stderr, "");
    shell.out("berth alloc pause 2");
    submit("1h").says("Queue 2 is paused until `berth alloc resume 2`");
    let _worker = shell.worker(FOUR);
    assert_eq!(submit("3h").stderr, "");
}

#[test]
fn a_spent_budget_stops_a_queue_also_after_a_restart() {
    let shell = Shell::new();
    let squeue = "seq -f '%g|TIMEOUT|1:00:00|name|None' $(wc -l < submissions)";
    let server = made_up_slurm(&shell, "wc -l < submissions", squeue);
    shell.out("berth alloc add slurm --lifetime 1h --budget 2 --poll 100ms; berth submit -- true");
    until("it says so", || shell.out("berth why").contains("has spent 2 of 2 node-hours"));
    server.stop_with(nix::sys::signal::Signal::SIGKILL);
    let _server = shell.start("env PATH=$PWD/bin:$PATH berth server start").ready();
    shell.run("berth submit -- true").exits(0).says("add another queue to go on");
    assert_eq!(shell.lines("submissions").len(), 2);
}

#[test]
fn a_salvage_keeps_the_queues_that_can_be_read_and_pauses_them() {
    let shell = Shell::new();
    let server = made_up_slurm(&shell, "", "");
    shell
        .out("for hours in 1 2 3; do berth alloc add slurm --lifetime ${hours}h; done; berth alloc remove 3");
    server.stop_with(nix::sys::signal::Signal::SIGTERM);
    let database = rusqlite::Connection::open(shell.path(".berth/berth.db")).unwrap();
    database.execute("UPDATE queues SET record = x'ff' WHERE queue = 1", ()).unwrap();
    drop(database);
    shell.run("berth server start").exits(3).says("is damaged");
    assert_eq!(shell.json("berth server salvage --json")["paused_queues"], json!([2]));
    let _server = shell.server();
    let queues = shell.json("berth alloc list --all --json");
    assert_eq!(column(&queues, "state"), json!(["paused", "removed"]));
    assert_eq!(column(&queues, "lifetime_s"), json!([7200, 10800]));
    assert_eq!(shell.json("berth alloc info all --json"), json!([queues[0]]));
    shell.refuses("berth alloc resume 3", "queue 3 was removed");
}

#[test]
fn a_dry_run_prints_the_script_and_needs_no_server() {
    let shell = Shell::new();
    let script =
        shell.out("berth alloc add slurm --lifetime 90s --nodes-per-alloc 2 --provide a=[x,y] --dry-run");
    for words in
        ["#SBATCH --nodes=2\n", "#SBATCH --time=0:02:00\n", "#SBATCH --exclusive\n", " '--provide=a=[x,y]'\n"]
    {
        assert!(script.contains(words), "{words} is not in {script}");
    }
    let script =
        shell.out("berth alloc add pbs --lifetime 100h --chunk ncpus=8:mem=4gb --dry-run -- -q workq");
    for words in ["#PBS -l select=1:ncpus=8:mem=4gb\n", "#PBS -l walltime=100:00:00\n", "--idle-timeout=300s"]
    {
        assert!(script.contains(words), "{words} is not in {script}");
    }
    assert!(!shell.path(".berth").exists());
}

#[test]
fn bad_requests_are_refused() {
    let shell = Shell::new();
    let _server = shell.server();
    for (arguments, words) in [
        ("slurm", "--lifetime"),
        ("slurm --lifetime 0s", "--lifetime must be"),
        ("slurm --lifetime 1h --backlog 0", "--backlog must be"),
        ("slurm --lifetime 1h --budget 0", "--budget is too small"),
        ("slurm --lifetime 1h --budget nan", "node-hours"),
        ("slurm --lifetime 1h --nodes-per-alloc 3 --max-nodes 2", "more than --max-nodes 2"),
        ("slurm --lifetime 1h -- -p gpu --time=5", "`--time=5` cannot be passed to sbatch"),
        ("pbs --lifetime 1h -- -l select=2:ncpus=4", "--chunk"),
    ] {
        shell.refuses(&format!("berth alloc add {arguments}"), words);
    }
    shell.refuses("berth alloc pause 3", "there is no queue 3");
    shell.refuses("berth alloc info", "there is no queue yet");
}
