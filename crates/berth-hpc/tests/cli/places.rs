//! Tasks run where they were placed, and see only what they were given.

use serde_json::json;

use crate::support::*;

const MASK: &str = "awk '/Cpus_allowed_list/ {print $2}' /proc/self/status";

fn polaris() -> String {
    format!("--topology {}", crate_file("tests/data/polaris.xml").display())
}

#[test]
fn the_kernels_mask_is_the_placement() {
    let sh = Shell::new();
    sh.write("check", format!("test \"$({MASK})\" = \"$(taskset -c $BERTH_CPUS {MASK})\""));
    for options in ["--array 1-20", "--array 1-20 --smt", "--array 1-8 --cores 0.5", "--cores all"] {
        sh.out(&format!("berth run {options} -- sh check"));
    }
    let own = sh.out(MASK);
    assert_eq!(sh.out(&format!("berth run --bind none -- {MASK}")), own);
    assert_eq!(sh.out(&format!("berth run {} -- {MASK}", polaris())), own);
}

#[test]
fn only_the_inherited_cpus_are_used() {
    let sh = Shell::new();
    let last = sh.out(MASK).trim().rsplit([',', '-']).next().unwrap().to_owned();
    for narrowed in [format!("taskset -c {last} berth run"), format!("berth run --use-cpus {last}")] {
        assert_eq!(sh.out(&format!("{narrowed} --array 1-3 -- {MASK}")), format!("{last}\n").repeat(3));
        sh.refuses(&format!("{narrowed} --cores 2 -- true"), "this machine has 1");
    }
}

#[test]
fn on_polaris_each_task_gets_the_gpu_beside_its_cores() {
    let sh = Shell::new();
    let job = format!("berth run {} --array 1-4 --cores 8 --gpus 1", polaris());
    let plan = sh.json(&format!("{job} --dry-run --json -- ./app {{task}}"));
    let mut seen = String::new();
    for (task, gpu) in plan.as_array().unwrap().iter().zip(0..4u64) {
        let first = 8 * (3 - gpu);
        let cpus: Vec<u64> = (first..first + 8).chain(first + 32..first + 40).collect();
        assert_eq!(
            (&task["ranks"][0]["cpus"], &task["ranks"][0]["gpus"]),
            (&json!(cpus), &json!([gpu.to_string()]))
        );
        assert_eq!(task["argv"], json!(["./app", (gpu + 1).to_string()]));
        seen += &format!("{gpu} {} PCI_BUS_ID\n", task["env"]["BERTH_CPUS"].as_str().unwrap());
    }
    let script = "echo >> begun; until [ $(wc -l < begun) = 4 ]; do sleep 0.02; done; echo $CUDA_VISIBLE_DEVICES $BERTH_CPUS $CUDA_DEVICE_ORDER";
    assert_eq!(sh.out(&format!("{job} --keep-order --shell '{script}'")), seen);
}

#[test]
fn the_thread_count_follows_the_placement() {
    let sh = Shell::new();
    let threads = |options| {
        sh.out(&format!(
            "OMP_NUM_THREADS=96 berth run {} {options} -- sh -c 'echo $OMP_NUM_THREADS $OMP_PLACES'",
            polaris()
        ))
    };
    assert_eq!(threads("--cores 4"), "4\n");
    assert_eq!(threads("--cores 0.25"), "1\n");
    assert_eq!(threads("--cores 4 --env OMP_NUM_THREADS=7"), "7\n");
    assert_eq!(threads("--cores 2 --bind threads"), "2 {0,32},{1,33}\n");
    assert_eq!(threads("--cores 2 --bind threads --threads-per-core 2"), "4 {0},{32},{1},{33}\n");
}

#[test]
fn inherited_gpu_tokens_are_handed_out_unchanged() {
    let sh = Shell::new();
    for mask in ["2,3", "GPU-8932f937,GPU-77aa", "MIG-GPU-1a/1/0,MIG-4f5c"] {
        let run = format!("CUDA_VISIBLE_DEVICES={mask} berth run {FOUR}");
        assert_eq!(
            sh.out(&format!("{run} --gpus 2 -- printenv CUDA_VISIBLE_DEVICES BERTH_GPUS")),
            format!("{mask}\n{mask}\n")
        );
        let plan = sh.json(&format!("{run} --array 1-9 --gpus 0.5 --dry-run --json -- true"));
        let (first, second) = mask.split_once(',').unwrap();
        assert_eq!(
            column(&column(&plan, "env"), "CUDA_VISIBLE_DEVICES"),
            json!([first, first, second, second])
        );
    }
}

#[test]
fn a_task_without_a_gpu_sees_none() {
    let sh = Shell::new();
    assert_eq!(
        sh.out(&format!("CUDA_VISIBLE_DEVICES=0,1 berth run {FOUR} -- printenv CUDA_VISIBLE_DEVICES")),
        "\n"
    );
    assert_eq!(
        sh.out(&format!("ROCR_VISIBLE_DEVICES=0,1 berth run {FOUR} -- printenv ROCR_VISIBLE_DEVICES")),
        "\n"
    );
}

#[test]
fn on_amd_only_the_rocr_mask_is_left() {
    let sh = Shell::new();
    let masks = "ROCR_VISIBLE_DEVICES=4,5 HIP_VISIBLE_DEVICES=1 CUDA_VISIBLE_DEVICES=1 GPU_DEVICE_ORDINAL=1";
    assert_eq!(
        sh.out(&format!("{masks} berth run {FOUR} --gpus 1 -- env | grep -E 'VISIBLE|ORDINAL'")),
        "ROCR_VISIBLE_DEVICES=5\n"
    );
}

#[test]
fn no_more_tasks_run_at_once_than_are_allowed() {
    let sh = Shell::new();
    // The first tasks wait for each other, which shows that the limit is also reached.
    let most = |options, limit: usize| {
        let script = format!(
            "echo 1 >> log; until [ $(wc -l < log) -ge {limit} ]; do sleep 0.01; done; echo -1 >> log"
        );
        sh.out(&format!("rm -f log; berth run {FOUR} --array 1-30 {options} --shell '{script}'"));
        let mut running = 0;
        assert_eq!(
            sh.lines("log").iter().map(|step| (running += step.parse::<i32>().unwrap(), running).1).max(),
            Some(limit as i32),
            "{options}"
        );
    };
    most("", 4);
    most("--cores 0.5", 8);
    most("--cores 3", 1);
    most("--mem 400M", 2);
    most("--max-running 3", 3);
    most("--provide seat=5 --resource seat=2", 2);
}
