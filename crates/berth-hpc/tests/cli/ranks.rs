//! Tasks that have ranks.

use serde_json::json;

use crate::isolated::{MPI, as_root, with_mpi_and_slurm};
use crate::support::*;

#[test]
fn real_programs_run_as_placed_under_open_mpi_and_mpich() {
    as_root("both MPIs", MPI, "mpi.sh local");
}

#[test]
fn real_programs_run_as_placed_across_slurm_nodes() {
    with_mpi_and_slurm("mpi.sh slurm");
}

#[test]
fn a_node_crash_ends_the_other_ranks_and_requeues_the_task() {
    with_mpi_and_slurm("mpi.sh crash");
}

fn on_polaris(options: &str) -> String {
    format!("berth run --dry-run --topology {} {options}", crate_file("tests/data/polaris.xml").display())
}

fn pals_command(sh: &Shell, options: &str) -> String {
    let plan = sh.json(&on_polaris(&format!(
        "--json --launcher pals --nodes 2 --ranks 8 --cores 4 --gpus 1 {options} -- ./app"
    )));
    let words: Vec<&str> =
        plan[0]["argv"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
    words[1..words.iter().position(|word| *word == "__rank").unwrap() - 1].join(" ")
}

#[test]
fn on_polaris_each_rank_is_by_its_gpu_and_pals_is_told_so() {
    let sh = Shell::new();
    let ranks = &sh
        .json(&on_polaris("--json --launcher pals --nodes 2 --ranks 8 --cores 4 --gpus 1 -- ./app"))[0]["ranks"];
    assert_eq!(ranks.as_array().unwrap().len(), 8);
    for (number, rank) in ranks.as_array().unwrap().iter().enumerate() {
        let first = 8 * (number % 4);
        let cpus: Vec<usize> = (first..first + 4).chain(first + 32..first + 36).collect();
        assert_eq!(
            [&rank["host"], &rank["gpus"], &rank["cpus"]],
            [&json!(format!("node{}", number / 4)), &json!([(3 - number % 4).to_string()]), &json!(cpus)]
        );
    }
    let start = "-n 8 --ppn 4 --hosts node0,node1";
    assert_eq!(
        pals_command(&sh, ""),
        format!("{start} --cpu-bind list:0-3,32-35:8-11,40-43:16-19,48-51:24-27,56-59")
    );
    for (mode, depth) in [("core", 4), ("depth", 8), ("numa", 8)] {
        let options = format!("--threads-per-core 2 --launcher-arg '--cpu-bind {mode}'");
        assert_eq!(pals_command(&sh, &options), format!("{start} -d {depth} --cpu-bind {mode}"));
    }
}

#[test]
fn ranks_share_gpus_and_stay_beside_them() {
    let plan =
        Shell::new().json(&on_polaris("--json --launcher none --ranks 16 --cores 2 --gpus 0.25 -- ./app"));
    let mut sharers = [0; 4];
    for rank in plan[0]["ranks"].as_array().unwrap() {
        let gpu: usize = rank["gpus"][0].as_str().unwrap().parse().unwrap();
        assert_eq!(rank["numa"], json!([3 - gpu]));
        sharers[gpu] += 1;
    }
    assert_eq!(sharers, [4; 4]);
}

#[test]
fn what_cannot_be_laid_out_is_refused_with_the_reason() {
    let sh = Shell::new();
    sh.refuses(&on_polaris("--ranks 2 --nodes 2 --cores 33 -- true"), "33 cores");
    sh.refuses(&on_polaris("--ranks 10 --nodes 2 --gpus 1 -- true"), "GPU");
    sh.refuses(&format!("berth run {FOUR} --ranks 2 --nodes 2 -- true"), "2 nodes");
    sh.refuses(&format!("berth run {FOUR} --ranks 5 -- true"), "5 ranks");
    sh.refuses("berth run --ranks 2 --nodes 3 -- true", "--nodes 3");
}

#[test]
fn without_a_launcher_the_workers_start_the_ranks() {
    let sh = Shell::new();
    let (_server, _first, _second) = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    let say = "echo $RANK/$WORLD_SIZE $BERTH_RANK $BERTH_LOCAL_RANK $BERTH_CPUS $(wc -l < $BERTH_HOSTFILE) ${MASTER_PORT:+port}";
    sh.out(&format!("berth submit --wait --launcher none --ranks 4 --cores 2 --shell '{say}'"));
    assert_eq!(
        sh.out("berth log 1 | sort"),
        "0/4 0 0 0,1 4 port\n1/4 1 1 2,3 4 port\n2/4 2 0 0,1 4 port\n3/4 3 1 2,3 4 port\n"
    );

    // One rank's failure is the task's, and ends the others.
    let job = "echo $$ >> pids; [ $RANK = 7 ] || exec sleep 1000; until [ $(wc -l < pids) = 8 ]; do sleep 0.02; done; exit 9";
    sh.run(&format!("berth submit --wait --launcher none --ranks 8 --shell '{job}'")).exits(1);
    assert_eq!(sh.tasks(2, "exit_code"), json!([9]));
    assert!(!sh.await_pids("pids", 8).into_iter().any(is_alive));
}

#[test]
fn the_map_is_shown_at_launch_and_differences_from_the_plan_later() {
    if !has("two CPUs", "taskset -c 0,1 true && [ $(nproc) -ge 2 ]") {
        return;
    }
    let sh = Shell::new();
    let job = format!("[ $RANK = 0 ] || taskset -pc 0 $$; echo >> up; {GATE}");
    let run = sh.start(&format!("berth run --use-cpus 0-1 --smt --show-affinity --columns 9999 --launcher none --ranks 2 --shell '{job}'"));
    sh.await_lines("up", 2);
    until("the map is shown", || run.stderr().contains("Lranks 0-1"));
    // With no server in the usual folder, it finds the run.
    let ranks = &sh.json("berth affinity 1.1 --json")[0]["ranks"];
    assert_eq!(column(ranks, "cpus"), json!([[0], [0]]));
    assert_eq!(ranks[0]["differences"], json!([]));
    assert_ne!(ranks[1]["differences"], json!([]));
    sh.write("go", "");
    run.finish().exits(0);
}

#[test]
fn ranks_that_end_at_once_have_their_map_shown() {
    let ranks = format!("{FOUR} --ranks 2 --launcher none --show-affinity");
    let ran = Shell::new().run(&format!("berth run {ranks} --array 1-100 -- true")).exits(0);
    assert_eq!(ran.stderr.matches("Affinity per host").count(), 100);
}

#[test]
fn a_launcher_without_ranks_is_pointed_out() {
    let sh = Shell::new();
    for option in ["--launcher openmpi", "--launcher-arg=-v", "--launcher-command mpiexec"] {
        sh.run(&format!("berth run {option} -- true")).exits(0).says("no launcher is used");
    }
    let task = |name: &str| format!("[[task]]\nname = '{name}'\ncommand = 'true'\n");
    sh.write("mixed.toml", format!("launcher = 'none'\n{}{}ranks = 1\n", task("plain"), task("ranked")));
    for options in ["--workflow mixed.toml", "--nest -- true", "--launcher auto -- true"] {
        let ran = sh.run(&format!("berth run {options}")).exits(0);
        assert!(!ran.stderr.contains("no launcher is used"), "{options}");
    }
}
