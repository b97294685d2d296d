//! What a Slurm job was granted, and the steps that get all of it.

use berth_batch::Grant;

use crate::site::*;

/// Job 7 on `n[1-2]`, of which `scontrol` has these lines.
fn site(nodes: &str) -> Site {
    let site = Site::new(&[
        ("SLURM_JOB_ID", "7"),
        ("SLURM_JOB_NODELIST", "n[1-2]"),
        ("SLURM_JOB_CPUS_PER_NODE", "72(x2)"),
    ]);
    site.script("srun", "env");
    site.answers("scontrol", &[("-d show job 7", &format!("JobId=7 JobName=a\n   NumNodes=2\n{nodes}"))]);
    site
}

const EVEN: &str =
    "  Nodes=n[1-2] CPU_IDs=0-71 Mem=0 GRES=gpu:a100:2(IDX:0,2),gpu:v100:1(IDX:3),nic:1(IDX:0)";
const UNEVEN: &str = "  Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n  Nodes=n2 CPU_IDs=0 Mem=0 GRES=";

/// Job 7 has `n[1-2]` without GPUs, and its second part has `g1` with four.
fn heterogeneous() -> Site {
    let mut site = site("");
    for (group, id, nodes, cpus) in [(0, "7", "n[1-2]", "72,36"), (1, "8", "g1", "16")] {
        for (name, value) in [("ID", id), ("NODELIST", nodes), ("CPUS_PER_NODE", cpus)] {
            site.set(&format!("SLURM_JOB_{name}_HET_GROUP_{group}"), value);
        }
    }
    site.set("SLURM_HET_SIZE", "2");
    let second = "JobId=8 HetJobId=7\n  Nodes=g1 CPU_IDs=0-15 Mem=0 GRES=gpu:4(IDX:0-3)\n";
    let both = format!("JobId=7 HetJobId=7\n  Nodes=n[1-2] CPU_IDs=0-71 Mem=0 GRES=\n\n{second}");
    site.answers("scontrol", &[("-d show job 7", &both), ("-d show job 8", second)]);
    site
}

/// The options by which the workers' steps differ.
fn steps(site: &Site) -> Vec<String> {
    let is_telling =
        |word: &&str| ["--node", "--g", "--het", "--excl"].iter().any(|start| word.starts_with(start));
    let options = |line: &String| line.split(' ').filter(is_telling).collect::<Vec<_>>().join(" ");
    site.launcher_lines(&["work"]).iter().map(options).collect()
}

fn grant(cpus: u64, gpus: Option<u64>) -> Option<Grant> {
    Some(Grant { cpus: Some(cpus), gpus, ..Grant::default() })
}

#[test]
fn each_node_is_asked_for_its_own_gpus() {
    assert_eq!(steps(&site(EVEN)), ["--nodes=2 --gres=gpu:3"]);
    assert_eq!(
        steps(&site(UNEVEN)),
        ["--nodes=1 --gres=none --exclude=n1", "--nodes=1 --gres=gpu:2 --exclude=n2"]
    );
    for silent in ["  Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=", "", "  Nodes=n[1-2] GRES=gpu:many"] {
        assert_eq!(steps(&site(silent)), ["--nodes=2"]);
    }
}

#[test]
fn nodes_with_as_many_gpus_share_a_step() {
    let mut site = site("  Nodes=n[1,3] GRES=gpu:4(IDX:0-3)\n  Nodes=n2 GRES=gpu:1(IDX:0)");
    site.set("SLURM_JOB_NODELIST", "n[1-3]");
    assert_eq!(
        steps(&site),
        ["--nodes=1 --gres=gpu:1 --exclude=n1,n3", "--nodes=2 --gres=gpu:4 --exclude=n2"]
    );

    // A task's step asks for what all its nodes have.
    site.set("SLURM_GPUS_ON_NODE", "4");
    let options = |nodes: &[&str]| site.job().slurm_step_options(nodes).join(" ");
    assert_eq!(options(&[]), "--gres=gpu:4 --exclude=n2");
    assert_eq!(options(&["n1", "n3"]), "--gres=gpu:4 --exclude=n2");
    assert_eq!(options(&["n1", "n2"]), "--gres=gpu:1");
}

#[test]
fn every_part_of_a_heterogeneous_job_gets_a_step() {
    let mut site = heterogeneous();
    assert_eq!(site.job().nodes().unwrap(), ["n1", "n2", "g1"]);
    assert_eq!(steps(&site), ["--nodes=2 --het-group=0", "--nodes=1 --het-group=1 --gres=gpu:4"]);
    for (node, name, group) in [("n2", "slurm 7", 0), ("g1", "slurm 7+1", 1)] {
        site.set("SLURMD_NODENAME", node);
        assert_eq!(site.job().name(), name);
        assert_eq!(site.job().slurm_step_options(&[]), [format!("--het-group={group}")]);
    }
}

#[test]
fn a_job_submitted_from_a_heterogeneous_one_has_only_its_own_nodes() {
    let mut site = heterogeneous();
    site.set("SLURM_JOB_ID", "9");
    site.set("SLURM_JOB_NODELIST", "n5");
    assert_eq!((site.job().nodes().unwrap(), site.job().name()), (vec!["n5".into()], "slurm 9".into()));
    assert_eq!(steps(&site), ["--nodes=1"]);
}

#[test]
fn the_grant_is_the_sum_over_nodes_and_parts() {
    assert_eq!(site(EVEN).job().grant(), grant(144, Some(6)));
    assert_eq!(site(UNEVEN).job().grant(), grant(144, Some(2)));
    assert_eq!(site("").job().grant(), grant(144, None));
    assert_eq!(heterogeneous().job().grant(), grant(124, Some(4)));
}

#[test]
fn a_node_that_a_steps_tasks_share_has_no_known_grant() {
    let mut site = site("");
    site.set("SLURM_CPUS_ON_NODE", "72");
    site.set("SLURM_GPUS_ON_NODE", "3");
    assert_eq!(site.job().grant_here(), grant(72, Some(3)));
    site.set("SLURM_STEP_ID", "0");
    site.set("SLURM_STEP_NUM_NODES", "2");
    for (tasks, expected) in [("2", grant(72, Some(3))), ("4", None)] {
        site.set("SLURM_STEP_NUM_TASKS", tasks);
        assert_eq!(site.job().grant_here(), expected);
    }
}

#[test]
fn the_workers_step_outlives_an_oom_kill_and_leaves_slingshot_to_tasks() {
    let mut site = site(EVEN);
    site.set("SLURM_OOM_KILL_STEP", "1");
    site.set("SLURM_GPUS", "6");
    let variables = |site: &Site| printed(&mut site.launchers(&["work"]).unwrap()[0]);
    let plain = variables(&site);
    assert!(plain.contains("SLURM_OOM_KILL_STEP=0\n") && !plain.contains("SLURM_GPUS="), "{plain}");
    assert_eq!(plain.contains("SLURM_NETWORK"), std::path::Path::new("/dev/cxi0").exists());
    site.set("SLINGSHOT_VNIS", "1024");
    assert!(variables(&site).contains("SLURM_NETWORK=no_vni\n"));
}
