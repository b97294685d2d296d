//! Commands that hang, fail, flood or are missing.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::{Pid, mkfifo};

use crate::site::*;

fn slurm() -> Site {
    Site::new(&[("SLURM_JOB_ID", "7")])
}

fn is_running(pid: &str) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_hung_command_is_killed_with_its_children_though_term_is_blocked() {
    SigSet::from(Signal::SIGTERM).thread_block().unwrap();
    let site = slurm();
    site.script("squeue", r#"trap '' TERM; sleep 600 & echo $$ $! >"$0.new"; mv "$0.new" "$0.pids"; wait"#);
    // On a busy machine the script may be killed before it has noted its processes.
    let mut timeout = Duration::from_millis(100);
    while !site.path("squeue.pids").exists() {
        assert!(timeout < PATIENCE);
        assert_fails(site.job().read(timeout), "squeue gave no answer within");
        timeout *= 2;
    }
    let pids = fs::read_to_string(site.path("squeue.pids")).unwrap();
    let began = Instant::now();
    while pids.split_whitespace().any(is_running) {
        assert!(began.elapsed() < PATIENCE, "{pids} still run");
        std::thread::yield_now();
    }
}

#[test]
fn a_grandchild_that_keeps_the_pipe_does_not_hold_up_the_answer() {
    let site = slurm();
    site.script("squeue", r#"sleep 600 & echo $! >"$0.pid"; echo '7|1790000000|5:00|1:00'"#);
    let reading = site.read();
    let pid = fs::read_to_string(site.path("squeue.pid")).unwrap();
    kill(Pid::from_raw(pid.trim().parse().unwrap()), Signal::SIGKILL).unwrap();
    assert_eq!(reading.unwrap().end, at(1_790_000_000));
}

#[test]
fn a_command_that_closes_its_output_and_hangs_times_out() {
    let site = slurm();
    site.script("squeue", "exec sleep 600 >&- 2>&-");
    assert_fails(site.job().read(Duration::from_millis(100)), "gave no answer within 0.1 s");
}

#[test]
fn a_file_that_never_answers_times_out() {
    let mut site = Site::new(&[]);
    site.set("MACHINEFEATURES", &site.path("").to_string_lossy());
    mkfifo(&site.path("shutdowntime"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_fails(site.job().read(Duration::from_millis(100)), "gave no answer");
}

#[test]
fn endless_output_is_cut_off() {
    let site = slurm();
    site.script("squeue", "exec yes");
    assert_fails(site.read(), "more than 64 MiB");
}

#[test]
fn a_pipe_full_of_warnings_does_not_block_the_answer() {
    let site = slurm();
    site.script("squeue", "head -c 300000 /dev/zero >&2; echo '7|1790000000|5:00|1:00'");
    assert_eq!(site.job().read(Duration::MAX).unwrap().end, at(1_790_000_000));
}

#[test]
fn failures_are_explained() {
    let site = slurm();
    assert_fails(site.read(), "squeue is not on the PATH");
    site.script("squeue", "echo 'slurm_load_jobs error: Invalid job id specified' >&2; exit 1");
    assert_fails(site.read(), "squeue failed (exit status: 1): \"slurm_load_jobs error: Invalid job id");
}

#[test]
fn commands_get_the_jobs_variables_less_those_that_change_their_output() {
    let mut site = slurm();
    for name in ["SLURM_CONF", "SQUEUE_STATES", "SLURM_TIME_FORMAT", "LSB_HMS_TIME_FORMAT"] {
        site.set(name, "mine");
    }
    site.script(
        "squeue",
        "echo $SLURM_CONF,$SQUEUE_STATES,$SLURM_TIME_FORMAT,$LSB_HMS_TIME_FORMAT,$HOME.; exit 1",
    );
    assert_fails(site.read(), "mine,,%s,,.");
}
