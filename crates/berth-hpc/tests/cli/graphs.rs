//! Jobs after jobs, and workflows.

use serde_json::json;

use crate::support::*;

const DIAMOND: &str = r#"
retries = 0
env = { WHO = "all" }

[[task]]
name = "report"
needs = ["simulate", "side"]
shell = "cat sim.2 sim.4 side"

[[task]]
name = "prepare"
command = ["touch", "prepared"]

[[task]]
name = "simulate"
needs = "prepare"
array = "2-4:2"
time_limit = "1h"
shell = "test -e prepared && test {task} = 2 -o -e fixed && echo {task} > sim.{task}"

[[task]]
name = "side"
needs = ["prepare"]
cores = 0.5
shell = "echo $WHO >> side"
"#;

#[test]
fn retry_runs_what_failed_and_what_was_skipped_for_it() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("flow.toml", DIAMOND).out("berth submit --workflow flow.toml; berth submit --after 1 -- true; berth submit --after last -- echo end");
    sh.run("berth job wait all").exits(1).says("task simulate[4] exited with code 1");
    assert_eq!(sh.tasks(1, "state"), json!(["skipped", "succeeded", "succeeded", "failed", "succeeded"]));
    assert!(sh.out("berth why 1.report").contains("skipped because `simulate`, which it depends on, failed"));
    assert!(sh.out("berth why 3").contains("job 2, which it comes after, was skipped"));
    sh.refuses("berth job retry 2", "retry that one");

    sh.out("touch fixed; berth job retry 1; berth job wait all");
    assert_eq!(sh.tasks(1, "attempts"), json!([1, 1, 1, 2, 1]));
    assert_eq!(sh.out("berth log 1.report; berth log 3"), "2\n4\nall\nend\n");
    assert_eq!(sh.json("berth task info '1.simulate[4]' --json")["task"], 4);
}

#[test]
fn a_run_takes_a_workflow_and_resumes_it() {
    let sh = Shell::new();
    sh.write("flow.toml", format!("\u{feff}{}", DIAMOND.replace('\n', "\r\n")));
    sh.run("berth run --dir d --workflow flow.toml").exits(1).says("3 succeeded, 1 failed, 1 skipped");
    assert_eq!(sh.out("touch fixed; berth run --dir d --workflow flow.toml --keep-order"), "2\n4\nall\n");
}

#[test]
fn a_task_gets_the_first_alternative_with_room() {
    let sh = Shell::new();
    let script =
        "echo $OMP_NUM_THREADS.$BERTH_GPUS >> got; until [ $(wc -l < got) = 2 ]; do sleep 0.02; done";
    sh.write("flow.toml", format!("[[task]]\nname = 'a'\narray = '1-2'\nshell = '{script}'\ngpus = 1\ncores = 4\n[[task.or]]\ncores = 16\n"));
    assert_eq!(
        sh.out("CUDA_VISIBLE_DEVICES=5 berth run --topology core:20 --workflow flow.toml && sort got"),
        "16.\n4.5\n"
    );
    sh.refuses(&format!("berth run {FOUR} --workflow flow.toml"), "no alternative fits either");
}

#[test]
fn faults_in_a_workflow_are_refused_with_their_line() {
    let sh = Shell::new();
    let task = |name: &str, rest: &str| format!("[[task]]\nname = '{name}'\ncommand = 'true'\n{rest}\n");
    let cases = [
        (
            task("a", "needs = ['b']") + &task("b", "needs = ['a']"),
            "line 4: there is a cycle: a needs b needs a",
        ),
        (task("a", "needs = ['a']"), "line 4: there is a cycle: a needs a"),
        (
            task("prep", "") + &task("b", "needs = [\n'perp']"),
            "line 9: there is no task named `perp`; did you mean `prep`?",
        ),
        (task("a", "cores = 1\ncoers = 2"), "line 5: unknown key `coers`; did you mean `cores`?"),
        (task("a", "[[task.or]]\nretries = 2"), "line 5: unknown key `retries`"),
        (task("a", "time-limit = 30"), "line 4: invalid value '30'"),
        (task("a", "") + &task("a", ""), "line 5: the name `a` is taken by the task on line 1"),
        (task("a", "cores = "), "line 4:"),
        ("[[tasks]]\nname = 'a'".into(), "line 1: unknown key `tasks`"),
        ("[[task]]\nname = 'a'".into(), "line 1: this task has neither"),
        ("[[task]]\nname = 'a'\ncommand = 'ls | wc'".into(), "line 3: `command` runs no shell"),
    ];
    for (text, words) in cases {
        sh.write("flow.toml", text).refuses("berth run --workflow flow.toml", &format!("flow.toml {words}"));
    }
}

#[test]
fn a_mangled_workflow_is_read_or_refused_and_never_crashes() {
    let (sh, mut random) = (Shell::new(), fastrand::Rng::with_seed(1));
    for _ in 0..100 {
        let mut text = DIAMOND.as_bytes().to_vec();
        let (from, to) = (random.usize(..text.len() - 12), random.usize(..text.len() - 12));
        text.splice(to..to + random.usize(..12), text[from..from + random.usize(..12)].to_vec());
        let ran =
            sh.write("flow.toml", text).run(&format!("berth run {FOUR} --dry-run --workflow flow.toml"));
        assert!(ran.code == 0 || (ran.code == 2 && ran.stderr.contains("error: ")), "{ran:?}");
    }
}

#[test]
fn a_failure_runs_down_a_long_chain() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    let links =
        (1..30_000).map(|n| format!("[[task]]\nname = 't{n}'\nneeds = 't{}'\ncommand = ['true']\n", n - 1));
    sh.write(
        "flow.toml",
        "[[task]]\nname = 't0'\ncommand = ['false']\n".to_owned() + &links.collect::<String>(),
    );
    sh.run("berth submit --wait --workflow flow.toml").exits(1).says("1 failed, 29,999 skipped");
    assert!(sh.out("berth why 1.t29999").contains("`t0`"));
}

#[test]
fn running_tasks_may_submit_more() {
    let sh = Shell::new();
    let _instance = (sh.start("berth server start --dir d").ready(), sh.worker(&format!("{FOUR} --dir d")));
    sh.out("berth submit --dir d --wait --shell 'berth submit --after $BERTH_JOB --array 1-2 -- echo child'");
    assert_eq!(sh.out("berth job wait 2 --dir d; berth log 2 --dir d"), "child\nchild\n");
}

#[test]
fn a_large_workflow_reads_the_same_wherever_it_is_cut() {
    let sh = Shell::new();
    let many: String = (0..4000)
        .map(|n| {
            format!("[[task]]\nname = 't{n}'\nshell = 'echo {n}'\nneeds = 'last'\ncores = {}\n", 1 + n % 2)
        })
        .collect();
    let lookalikes = format!(
        "[[task]]\nname = 'doc'\nneeds = 'last'\nshell = '''\n{}'''\n",
        format!("[[task]]\n{}\n", "#".repeat(200)).repeat(300)
    );
    let last = "[[task]]\nname = 'last'\nshell = 'echo $WHO'\n";
    let _server = sh.server();
    for (text, job, count) in [
        (format!("env = {{ WHO = 'me' }}\n{many}{last}"), 1, 4001),
        (format!("{many}{last}[env]\nWHO = 'me'\n"), 2, 4001),
        (
            format!(
                "env = {{ WHO = 'me' }}\n{}{lookalikes}{last}",
                &many[..many.find("[[task]]\nname = 't1500'").unwrap()]
            ),
            3,
            1502,
        ),
    ] {
        std::fs::write(sh.path("flow.toml"), text).unwrap();
        sh.out("berth submit --workflow flow.toml");
        assert_eq!(sh.json("berth job list --json")[job - 1]["counts"]["waiting"], count);
        assert!(sh.out(&format!("berth task info {job}.t1499")).contains("echo 1499"));
        assert!(sh.out(&format!("berth why {job}.t1499")).contains("last"));
        let plan = sh.json(&format!("berth submit --dry-run --json {FOUR} --workflow flow.toml"));
        assert_eq!(plan[0]["env"]["WHO"], "me");
    }
    for (fault, complaint) in [
        (
            "[[task]]\nname = 't7'\nshell = 'true'\n",
            "line 20004: the name `t7` is taken by the task on line 36",
        ),
        (
            "[[task]]\nname = 'x'\nshell = 'true'\nneeds = 'lasd'\n",
            "line 20007: there is no task named `lasd`",
        ),
        ("[[task]]\nname = 'x'\nshell = 'true'\ncores = -1\n", "line 20007"),
        ("[[task]]\nname = \n", "line 20005"),
    ] {
        std::fs::write(sh.path("flow.toml"), format!("{many}{last}{fault}")).unwrap();
        sh.run("berth submit --workflow flow.toml").exits(2).says(complaint);
    }
}

#[test]
fn a_retry_warns_of_a_summary_that_it_outdates() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    let sum = "[[task]]\nname = 'sum'\nneeds-any = 'a'\ncommand = ['true']";
    sh.write("flow.toml", format!("[[task]]\nname = 'a'\ncommand = ['false']\n{sum}"));
    sh.run("berth submit --wait --workflow flow.toml").exits(1);
    sh.run("berth job retry 1").exits(0).says("`sum` has needs-any and has started already");
}
