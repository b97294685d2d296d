//! Child instances, a `berth run` inside a task, id maps and resource sets.

use serde_json::json;

use crate::isolated::as_root;
use crate::support::*;

/// Prints the map of GPUs 0 and 1, and then what the child's tasks see.
const CHILD: &str = r#"echo $(berth ids 0 gpu 0) $(berth ids 0 gpu 1)
berth submit --wait --gpus 2 --shell 'echo $CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES$HIP_VISIBLE_DEVICES' >/dev/null
berth log"#;

fn polaris() -> String {
    format!("--topology {}", crate_file("tests/data/polaris.xml").display())
}

fn child_has_the_upper_or_lower_gpus(machine: &str, cores: u32, [low, high]: [&str; 2]) {
    for (prefer, gpus) in [("low", low), ("high", high)] {
        let (sh, expected) = (Shell::new(), format!("{}\n{gpus}\n", gpus.replace(',', " ")));
        let nest = format!("--nest --cores {cores} --gpus 2 -- sh child");
        sh.write("child", CHILD);
        assert_eq!(sh.out(&format!("berth run {machine} --prefer {prefer} {nest}")), expected);
        let (_server, _worker) = (sh.server(), sh.worker(&format!("{machine} --prefer {prefer}")));
        for mask in ["0,1,2,3", "-1"] {
            let submit =
                format!("CUDA_VISIBLE_DEVICES={mask} berth submit --wait {nest} >/dev/null; berth log");
            assert_eq!(sh.out(&submit), expected);
        }
    }
}

#[test]
fn a_child_has_the_gpus_that_it_was_given() {
    child_has_the_upper_or_lower_gpus(&polaris(), 16, ["0,1", "2,3"]);
}

#[test]
fn so_it_has_on_sierra() {
    let sierra = crate_file("../../../shared/machines/sierra.xml");
    match sierra.exists() {
        true => {
            child_has_the_upper_or_lower_gpus(&format!("--topology {}", sierra.display()), 22, ["0,1", "2,3"])
        }
        false => say_skipped("the topologies of real machines are not beside this checkout"),
    }
}

#[test]
fn three_levels_deep_every_kind_of_token_is_the_outermost() {
    let sh = Shell::new();
    sh.write("child", CHILD);
    sh.write("down", "berth submit --wait --nest --gpus $1 -- sh $2 >/dev/null && berth log");
    sh.write("second", "sh down 2 child").write("first", "sh down 3 second");
    let masks = [
        ("CUDA_VISIBLE_DEVICES=1,2,4,6,7", "6,7"),
        ("CUDA_VISIBLE_DEVICES=GPU-a,GPU-b,GPU-c,GPU-d,GPU-e", "GPU-d,GPU-e"),
        ("CUDA_VISIBLE_DEVICES=MIG-a,MIG-b,MIG-c,MIG-GPU-d/1/0,MIG-GPU-d/2/0", "MIG-GPU-d/1/0,MIG-GPU-d/2/0"),
        ("ROCR_VISIBLE_DEVICES=2,3,4,5,6,7 HIP_VISIBLE_DEVICES=0,1,2,3,4", "5,6"),
    ];
    for (mask, gpus) in masks {
        let run = format!("{mask} berth run {FOUR} --prefer high --nest --cores 2 --gpus 4 -- sh first");
        assert_eq!(sh.out(&run), format!("{}\n{gpus}\n", gpus.replace(',', " ")));
    }
}

#[test]
fn a_run_inside_a_task_stays_within_it() {
    let sh = Shell::new();
    let outer = format!(
        "berth run {} --prefer high --bind none --cores 2 --gpus 1 --mem 3G --time-limit 1h",
        polaris()
    );
    let says = "echo $BERTH_CPUS $CUDA_VISIBLE_DEVICES $((BERTH_TIME_LEFT / 1000))";
    sh.write(
        "inner",
        format!(
            "unset CUDA_VISIBLE_DEVICES; berth run --cores all --gpus all --lifetime 9h --shell '{says}'"
        ),
    );
    assert_eq!(sh.out(&format!("{outer} -- sh inner")), sh.out(&format!("{outer} --shell '{says}'")));
    for (request, words) in [("--cores 3", "has 2"), ("--gpus 2", "has 1"), ("--mem 4G", "has 3 GiB")] {
        sh.run(&format!("{outer} -- berth run {request} -- true")).exits(1).says(words);
    }
    sh.run(&format!("{outer} -- berth run --time-request 2h -- true")).exits(1).says("not enough time");

    if has("two CPUs", "taskset -c 0,1 true && [ $(nproc) -ge 2 ]") {
        let mask = "berth run --cores all -- grep Cpus_allowed_list /proc/self/status";
        assert_eq!(
            sh.out(&format!("berth run --use-cpus 0-1 --smt --prefer high --bind none -- {mask}")),
            "Cpus_allowed_list:\t1\n"
        );
    }
}

#[test]
fn a_child_ends_with_its_command_and_its_jobs_and_fails_with_them() {
    let sh = Shell::new();
    let nest = |code: &str| sh.run(&format!("berth run {FOUR} --nest --cores 2 --shell \"{code}\""));
    // The command has ended before the task does, which then submits another.
    nest("echo \\$\\$ > pid; berth submit --shell 'while kill -0 \\$(cat pid); do sleep 0.02; done; berth submit -- touch late'").exits(0);
    assert!(sh.path("late").exists());
    nest("berth submit -- false").exits(1).says("nested job 1 has failed");
    nest("exit 7").exits(1).says("exited with code 7");
    nest("berth submit --cores 3 -- true").exits(1).says("a nested instance gets no more");
    sh.refuses("berth run --nest --cores 0.5 -- true", "whole cores");
    sh.refuses("berth run --nest --ranks 1 --launcher srun -- true", "takes no launcher");
}

#[test]
fn a_child_that_lacks_the_time_waits_for_a_longer_allocation() {
    let sh = Shell::new();
    let run = |lifetime| {
        format!(
            "berth run {FOUR} --dir d --lifetime {lifetime} --nest -- berth submit --wait --time-request 2h -- true"
        )
    };
    sh.run(&run("1h")).exits(4);
    assert_eq!(column(&sh.json("berth task list --dir d --json"), "attempts"), json!([1]));
    sh.run(&run("3h")).exits(0);
}

#[test]
fn the_child_is_reached_from_outside_and_a_cancel_takes_down_the_tree() {
    let sh = Shell::new();
    let (_server, _first, _second) = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    sh.write("leaf", "trap '' TERM; setsid sleep 1000 & echo $! >> pids; echo $$ >> pids; wait");
    sh.write("middle", "echo $$ >> pids; berth submit --wait --array 1-2 -- sh leaf");
    sh.out("berth submit --nest --nodes 2 --cores 2 --grace 1s -- berth submit --wait --array 1-2 --nest --cores 2 -- sh middle");
    let pids = sh.await_pids("pids", 10);
    let child = sh.json("berth task info 1.1 --json")["child_dir"].as_str().unwrap().to_owned();
    assert_eq!(column(&sh.json(&format!("berth worker list --json --dir {child}")), "cores"), json!([2, 2]));
    assert_eq!(
        sh.out(&format!("export BERTH_DIR={child}; berth ids 1 core 1; berth ids 0 rank 1")),
        "1\n1\n"
    );
    assert_eq!(sh.json(&format!("berth ids --json --dir {child}")).as_array().unwrap().len(), 2);
    for (query, words) in [("2 core 0", "no rank 2"), ("0 core 2", "no core 2"), ("0 gpu 0", "no gpu 0")] {
        assert_eq!(sh.run(&format!("berth ids {query} --dir {child}")).exits(1).says(words).stdout, "");
    }
    sh.run("berth ids 0 core 0").exits(1).says("not nested");

    sh.run("berth job cancel 1; berth job wait 1").exits(1);
    assert!(!pids.into_iter().any(is_alive));
    sh.out(&format!("berth job forget 1 && ! test -e {child}"));
}

#[test]
fn over_two_slurm_nodes_a_child_has_other_gpus_on_each() {
    as_root("Slurm on two cores", "command -v slurmctld && [ $(nproc) -ge 2 ]", "slurm.sh nest");
}

#[test]
fn a_placement_written_as_r_is_the_same_hardware_when_read() {
    let (sh, says) = (Shell::new(), "--shell 'echo $BERTH_CPUS $CUDA_VISIBLE_DEVICES'");
    let held = sh.out(&format!("berth run {} --dir d --prefer high --cores 3 --gpus 1 {says}", polaris()));
    let set = sh.json("berth task info 1.1 --dir d --format R | tee R.json");
    assert_eq!(set["execution"]["R_lite"], json!([{"rank": "0", "children": {"core": "5-7", "gpu": "3"}}]));
    assert_eq!(held, "5,6,7,37,38,39 3\n");
    let limited = format!("berth run {} --resource-set R.json --cores all --gpus all", polaris());
    assert_eq!(sh.out(&format!("{limited} {says}")), held);
    assert_eq!(sh.out(&format!("{limited} --shell 'berth ids 0 core 0; berth ids 0 gpu 0'")), "5\n3\n");
    // As an editor on Windows saves it.
    sh.out(r"(printf '\xef\xbb\xbf'; sed 's/,\x22/,\r\n\x22/g' R.json) > saved; mv saved R.json");
    assert_eq!(sh.out(&format!("{limited} {says}")), held);
}

#[test]
fn a_resource_set_that_is_wrong_or_has_expired_starts_nothing() {
    let sh = Shell::new();
    let run = |machine: &str, cores: &str, more: &str| {
        let lite = format!(r#""R_lite": [{{"rank": "0", "children": {{"core": "{cores}"}}}}]"#);
        sh.write(
            "R.json",
            format!(r#"{{"version": 1, "execution": {{{lite}, "nodelist": ["elsewhere"]{more}}}}}"#),
        );
        sh.run(&format!("berth run {machine} --resource-set R.json -- touch ran"))
    };
    run(FOUR, "0-99999999999", "").exits(2).says("R_lite[0].children.core");
    run(FOUR, "3,1", "").exits(2).says("character 3");
    run(FOUR, "0", ",").exits(2).says("line 1");
    run(FOUR, "4", "").exits(2).says("names core 4, but this machine has 4 cores");
    run("", "0", "").exits(2).says("whose first is elsewhere");
    run(FOUR, "0", r#", "expiration": 1000"#).exits(4);
    assert!(!sh.path("ran").exists());
}
