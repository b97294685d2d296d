//! `--setup` and `--container`.

use crate::isolated::{MPI, as_root};
use crate::support::*;

#[test]
fn it_runs_once_for_a_job_on_each_node_and_its_time_is_not_the_tasks() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    sh.out("mkdir bin; ln -s /usr/bin/printenv bin/show");
    let setup = r#"echo >>ran; sleep 1.2; PATH=$PWD/bin:$PATH; export X="a
\$(b) {task}" OMP_NUM_THREADS=9; unset GONE"#;
    sh.out(&format!(
        "GONE=1 berth submit --wait --array 1-100 --time-limit 1s --setup '{setup}' -- show X OMP_NUM_THREADS"
    ));
    assert_eq!((sh.out("berth log 1.77").as_str(), sh.lines("ran").len()), ("a\n$(b) {task}\n1\n", 2));
    sh.out("GONE=1 berth submit --wait --nodes 2 --setup 'unset GONE; export X=$$' --shell 'echo $GONE$X'");
    assert_eq!(sh.out("berth log 2 | sort -u | wc -l"), "2\n");
}

#[test]
fn its_first_failure_is_the_cause_and_a_retry_tries_again() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run("berth submit --wait --array 1-50 --setup 'echo >>ran; cat mount; echo later' -- true").exits(1);
    let why = sh.out("berth why 1");
    assert!(
        why.contains("--setup has failed") && why.contains("mount: No such file") && !why.contains("later"),
        "{why}"
    );
    assert_eq!(sh.lines("ran").len(), 1);
    sh.out("touch mount; berth job retry 1; berth job wait 1");

    // A script that is sourced sees to its own failures.
    sh.write("env.sh", "false\nexport X=1\n");
    assert_eq!(sh.out("berth run --setup '. ./env.sh' -- printenv X"), "1\n");
    sh.run("berth run --setup 'cd nowhere && X=1; Y=2' -- true")
        .says("even if the start of `cd nowhere && X=1` fails");
    sh.run("berth run --setup 'exec true' -- true").exits(1).says("has left no variables");

    sh.out("berth submit --setup 'echo $$ >pid; exec sleep 1000' -- true");
    sh.await_pids("pid", 1);
    sh.run("berth job cancel 2; berth job wait 2").exits(1);
}

#[test]
fn real_lmod_and_conda_work_without_a_login_shell() {
    let environment = crate_file("../../target/apptainer");
    if !has(
        "Lmod, micromamba and Apptainer",
        &format!("[ -e /usr/share/lmod ] && command -v micromamba && [ -d {} ]", environment.display()),
    ) {
        return;
    }
    let sh = Shell::new();
    sh.out("mkdir -p modules/solver");
    sh.write("modules/solver/2.lua", r#"setenv("SOLVER", "two words")"#);
    let run = |name| {
        format!(
            "berth run --array 1-2 --setup 'module use modules; module load {name}; true' -- printenv SOLVER"
        )
    };
    assert_eq!(sh.out(&run("solver")), "two words\ntwo words\n");
    sh.run(&run("solvr")).exits(1).says(r#"unknown: "solvr""#);
    let version = sh.out(&format!(
        "berth run --setup 'micromamba activate {}' -- apptainer --version",
        environment.display()
    ));
    assert!(version.starts_with("apptainer version"));
}

#[test]
fn real_apptainer_runs_tasks_and_ranks_in_their_places() {
    let programs = crate_file("../../target/apptainer/bin").display().to_string();
    as_root(
        "Apptainer, MPICH, Slurm and jq",
        &format!(
            "{MPI} && command -v slurmctld && command -v jq && [ -x {programs}/apptainer ] && [ -e /dev/fuse ]"
        ),
        &format!("container.sh {programs}"),
    );
}
