//! Whether workers hold what was granted, and all have come. The batch systems are stand-ins.

use crate::support::*;

const IN_SLURM: &str = "SLURM_JOB_ID=7 SLURM_JOB_NODELIST=n1 SLURMD_NODENAME=n1";

#[test]
fn a_worker_that_holds_less_than_was_granted_says_both_figures() {
    let sh = Shell::new();
    let cpu = sh.json("berth topo --json")["cpus"][0].as_u64().unwrap_or(0);
    let bound = |cpus: u32, words: &str| {
        format!("{IN_SLURM} SLURM_CPUS_ON_NODE={cpus} taskset -c {cpu} berth {words}")
    };
    let warning = "slurm 7 has granted 64 CPUs on this node, but the worker holds 1 core;";
    sh.run(&bound(64, "run -- true")).exits(0).says(warning);
    for agreed in [bound(1, "run -- true"), bound(64, &format!("run --use-cpus {cpu} -- true"))] {
        assert!(!sh.run(&agreed).exits(0).stderr.contains("granted"), "{agreed}");
    }
    sh.run(&format!("SLURM_GPUS_ON_NODE=99 {}", bound(1, "run -- true")))
        .exits(0)
        .says("has granted 99 GPUs");
    let _server = sh.server();
    sh.run(&bound(64, "worker start --idle-timeout 0.1s")).exits(0).says(warning);
}

/// As the real one, it passes on no variable, shows no error and always succeeds.
fn with_pbs(sh: &Shell, second_node: &str) -> String {
    let pbsdsh = format!(
        "#!/bin/bash\nnode=$2; shift 3; [ $node = 0 ] || {{ {second_node}; }}\n\
         env -i PBS_JOBID=$PBS_JOBID PBS_NODENUM=$node PBS_TASKNUM=$((node + 2)) TMPDIR=/var/tmp \"$@\" &>/dev/null\nexit 0\n"
    );
    sh.write("pbsdsh", pbsdsh).write("nodes", "n1\nn2\n");
    sh.write("qstat", "#!/bin/sh\nprintf 'Job Id: 5.pbs\\n    Resource_List.walltime = 01:00:00\\n    resources_used.walltime = 00:00:01\\n'\n");
    sh.out("chmod +x pbsdsh qstat");
    "PATH=$PWD:$PATH PBS_JOBID=5.pbs PBS_NODEFILE=$PWD/nodes PBS_ENVIRONMENT=PBS_BATCH".into()
}

#[test]
fn workers_under_pbs_get_the_job_scripts_variables() {
    let sh = Shell::new();
    let pbs = with_pbs(&sh, "true");
    let of_worker = r#"tr "\0" "\n" </proc/$PPID/environ | grep -E "^(MINE|TMPDIR|ZE_AFFINITY_MASK)=" | sort; stat -c %a d/variables-*"#;
    let run = format!(
        "{pbs} MINE=1 TMPDIR=$PWD ZE_AFFINITY_MASK=3 berth run --dir d {FOUR} --nodes 2 --launcher none --shell '{of_worker}'"
    );
    let mut lines = Vec::from_iter(sh.out(&run).lines().map(String::from));
    lines.sort();
    assert_eq!(lines, ["600", "600", "MINE=1", "MINE=1", "TMPDIR=/var/tmp", "TMPDIR=/var/tmp"]);
    assert!(!sh.out("ls d").contains("variables"));
}

#[test]
fn a_worker_that_cannot_start_is_missed_and_its_log_says_why() {
    let sh = Shell::new();
    let pbs = with_pbs(&sh, r#"set -- "${@:1:5}" --use-cpus=4000 "${@:6}""#);
    let run = sh.start(&format!("env {pbs} berth run --dir d {FOUR} --shell '{GATE}'"));
    until("it warns", || run.stderr().contains("only 1 of 2 workers joined"));
    sh.write("go", "");
    run.finish().exits(0).says("d/worker-*.log");
    assert!(sh.out("cat d/worker-*.log").contains("--use-cpus names CPUs 4000"));
}

#[test]
fn a_malformed_address_is_refused_by_every_kind_of_instance() {
    let sh = Shell::new();
    let pbs = with_pbs(&sh, "true");
    sh.refuses("BERTH_LISTEN=127.0.0.1:x berth server start", "127.0.0.1:x");
    sh.refuses(&format!("{pbs} BERTH_LISTEN=127.0.0.1:x berth run {FOUR} -- true"), "BERTH_LISTEN");
    let nested = format!("{pbs} berth run {FOUR} --nodes 2 --nest --env BERTH_LISTEN=127.0.0.1:x -- true");
    sh.run(&nested).exits(1).says("BERTH_LISTEN");
}

#[test]
fn a_signal_ends_a_run_whose_launcher_hangs() {
    let sh = Shell::new();
    let pbs = with_pbs(&sh, "echo $$ >launcher; exec sleep 1000");
    let run = sh.start(&format!("env {pbs} berth run {FOUR} --shell 'echo $$ >task; sleep 1000'"));
    let pids = [sh.await_pids("launcher", 1), sh.await_pids("task", 1)].concat();
    run.stop_with(nix::sys::signal::Signal::SIGINT).exits(130);
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn a_worker_that_comes_after_the_end_has_nothing_to_complain_of() {
    let sh = Shell::new();
    let pbs = with_pbs(&sh, "while [ -e d/access.json ]; do sleep 0.02; done");
    sh.run(&format!("{pbs} berth run --dir d {FOUR} -- true")).exits(0);
    assert!(!sh.out("cat d/worker-*.log").contains("error"));
}
