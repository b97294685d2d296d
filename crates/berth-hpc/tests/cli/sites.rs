//! What real sites do otherwise than a test machine: their allocations, kernels and variables.

use serde_json::json;

use crate::isolated::{MPI, as_root, with_mpi_and_slurm};
use crate::support::*;

#[test]
fn every_shape_of_slurm_job_is_covered_exactly() {
    with_mpi_and_slurm("shapes.sh");
}

#[test]
fn at_slurms_limit_of_steps_tasks_wait_for_the_next_job() {
    with_mpi_and_slurm("rank-ends.sh steps");
}

#[test]
fn a_tasks_own_mpirun_stays_in_its_place() {
    as_root("both MPIs", MPI, "own-launchers.sh local");
}

#[test]
fn in_slurm_a_tasks_own_mpirun_and_srun_stay_in_its_place() {
    with_mpi_and_slurm("own-launchers.sh slurm");
}

#[test]
fn inherited_openmp_settings_do_not_move_threads() {
    if !has("two CPUs", "taskset -c 0,1 true && [ $(nproc) -ge 2 ]") {
        return;
    }
    let sh = Shell::new();
    sh.out(&format!("cc -fopenmp -o openmp {}", crate_file("tests/data/openmp-probe.c").display()));
    for ranks in ["", "--ranks 1 --launcher none"] {
        for (name, value) in
            [("GOMP_CPU_AFFINITY", "0"), ("OMP_PLACES", "{0}"), ("KMP_AFFINITY", "norespect,compact")]
        {
            let task = format!("./openmp; echo ${{{name}-unset}}");
            let run = format!("{name}='{value}' berth run --use-cpus 1 {ranks} --no-placeholders");
            let ran = sh.run(&format!("{run} --shell '{task}'")).exits(0);
            assert_eq!(ran.says(&format!("do not get your {name}")).stdout, "1\nunset\n");
            for way in ["--bind none".into(), format!("--env '{name}={value}'")] {
                assert_eq!(sh.out(&format!("{run} {way} -- printenv {name}")), format!("{value}\n"));
            }
        }
    }
    // Such places lie within the mask.
    let task = "--shell './openmp; echo $OMP_PLACES'";
    assert_eq!(sh.out(&format!("OMP_PLACES=threads berth run --use-cpus 1 {task}")), "1\nthreads\n");
}

#[test]
fn with_all_the_tasks_gpus_visible_the_local_rank_finds_its_own() {
    let sh = Shell::new();
    let _server = sh.server();
    let _workers = ["4,5,6,7", "0,1,2,3"]
        .map(|gpus| sh.start(&format!("env CUDA_VISIBLE_DEVICES={gpus} berth worker start {FOUR}")).ready());
    // What `set_device(LOCAL_RANK)` gets, of how many.
    sh.write(
        "train",
        "IFS=, read -ra seen <<<$CUDA_VISIBLE_DEVICES; echo ${seen[LOCAL_RANK]:-none}/${#seen[@]}",
    );
    let devices = |options: &str| {
        sh.out(&format!("berth submit --wait --launcher none --nodes 2 --ranks 4 {options} -- bash train"));
        sh.out("berth log last | sort | xargs")
    };
    assert_eq!(devices("--gpus 1"), "0/1 4/1 none/1 none/1\n");
    assert_eq!(devices("--gpus 1 --visible-gpus task"), "0/2 1/2 4/2 5/2\n");
    assert_eq!(devices("--gpus 2 --visible-gpus task"), "0/4 2/4 4/4 6/4\n");
    sh.refuses("berth submit --ranks 2 --gpus 0.5 --visible-gpus task -- true", "needs whole GPUs");
}

#[test]
fn settings_of_pals_reach_a_task_and_the_submitters_place_does_not() {
    let sh = Shell::new();
    let _server = sh.server();
    let _worker = sh.start("env SLINGSHOT_VNIS=7 berth worker start").ready();
    let submitted = "PALS_PMI=pmix PMI_MAX_KVS_ENTRIES=9 PALS_RANKID=3 PMI_RANK=3 SLINGSHOT_VNIS=1";
    sh.out(&format!("{submitted} berth submit --wait -- env"));
    assert_eq!(
        sh.out("berth log | grep -E '^(PALS|PMI|SLINGSHOT)_' | sort | xargs"),
        "PALS_PMI=pmix PMI_MAX_KVS_ENTRIES=9 SLINGSHOT_VNIS=7\n"
    );
}

#[test]
fn slurms_deadline_is_seen_from_a_flux_instance_that_has_none() {
    let sh = Shell::new();
    sh.out(
        r#"printf '#!/bin/sh\necho "7|4000000000|5:00|1:00"' > squeue
        printf '#!/bin/sh\n[ $1 = job ] && echo 4294967295 || echo n1' > flux; chmod +x squeue flux"#,
    );
    // The shell stands for the broker, which keeps Slurm's variables to itself.
    let inner = "env -u SLURM_JOB_ID FLUX_URI=local:///none berth timeleft --json; :";
    let left = sh.json(&format!("PATH=$PWD:$PATH SLURM_JOB_ID=7 sh -c '{inner}'"));
    assert_eq!([&left["system"], &left["deadline"]], [&json!("flux"), &json!(4_000_000_000u64)]);
}

#[test]
fn tasks_end_where_process_descriptors_cannot_be_polled() {
    let sh = Shell::new();
    sh.out(&format!("cc -shared -fPIC -o old.so {}", crate_file("tests/data/no-pidfd-polls.c").display()));
    let run = format!("LD_PRELOAD=$PWD/old.so berth run {FOUR}");
    // Without pipes, only the signal tells of an end.
    sh.out(&format!("{run} --array 1-300 --stdout none --stderr none --shell 'echo >> ran'"));
    assert!(sh.path("poll-refused").exists());
    assert_eq!(sh.lines("ran").len(), 300);
    sh.run(&format!("{run} --time-limit 0.1s -- sleep 1000")).exits(1).says("time");
}
