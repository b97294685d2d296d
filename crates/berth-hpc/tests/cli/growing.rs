//! Running a folder's job again with other entries, commands and steps.

use serde_json::json;

use crate::support::*;

/// Runs in the folder `s`. Gives the words that tasks have added to the file `ran`, sorted, and the run itself.
#[track_caller]
fn again(sh: &Shell, options: &str) -> (String, Ran) {
    sh.write("ran", "");
    let ran = sh.run(&format!("berth run --dir s {FOUR} {options}"));
    let mut words = sh.lines("ran");
    words.sort();
    (words.join(" "), ran)
}

#[track_caller]
fn runs(sh: &Shell, options: &str, expected: &str) -> Ran {
    let (words, ran) = again(sh, options);
    assert_eq!((words.as_str(), ran.code), (expected, 0), "{ran:#?}");
    ran
}

#[test]
fn a_row_is_known_by_its_values_and_keeps_its_number_and_result() {
    let (sh, run) =
        (Shell::new(), "--table t.csv --shell 'echo {task}:{a}{b} >>ran; echo v={a} >$BERTH_RESULT'");
    let numbers = |field| column(&sh.json("berth results --dir s --json"), field);
    runs(sh.write("t.csv", "a,b\n1,x\n2,y\n2,y\n3,\"z,w\"\n"), run, "1:1x 2:2y 3:2y 4:3z,w");
    sh.write("t.csv", "b;a\nz,w;3\ny;2\nq;9\nx;1\n");
    let plan = runs(&sh, &format!("--dry-run {run}"), "");
    assert!((plan.stdout + &plan.stderr).contains("3 kept, 1 new, 1 dropped"));
    assert_eq!(numbers("task"), json!([1, 2, 3, 4]));
    runs(&sh, run, "5:9q").says("3 kept, 1 new, 1 dropped");
    assert_eq!(numbers("task"), json!([1, 2, 4, 5]));
    runs(sh.write("t.csv", "a,b\n2,y\n2,y\n2,y\n"), run, "6:2y");
    assert_eq!(numbers("result"), json!([{"v": 2}, {"v": 2}, {"v": 2}]));
}

#[test]
fn a_sweep_grows_in_any_factor_and_in_any_order() {
    let (sh, command) = (Shell::new(), "--shell 'echo {x}{y} >>ran'");
    runs(&sh, &format!("--sweep x=1,2 --sweep y=3,4 {command}"), "13 14 23 24");
    runs(&sh, &format!("--sweep y=3-5 --sweep x=2,1 {command}"), "15 25");
    runs(&sh, &format!("--sweep y=1,2 --sweep x=3,4 {command}"), "31 32 41 42");
    runs(&sh, &format!("--sweep x=1,2 --sweep y=3,4 {command}"), "")
        .says("task 1 had been dropped and is back as succeeded, and so are 3 more");
}

#[test]
fn columns_in_another_order_are_another_input_for_the_whole_entry() {
    let (sh, run) = (Shell::new(), "--table t.csv --shell 'echo {} >>ran'");
    runs(sh.write("t.csv", "a,b\n1,2\n"), run, "1,2");
    runs(sh.write("t.csv", "b,a\n2,1\n"), run, "2,1");
}

#[test]
fn shell_text_with_the_whole_entry_takes_no_further_tasks_without_one() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.out("berth submit --open --shell 'echo {}'");
    sh.refuses("berth job add 1 --array 1-2", "its tasks need entries");
}

#[test]
fn arrays_files_and_batches_grow() {
    let (sh, command) = (Shell::new(), "--shell 'echo {task} >>ran'");
    runs(&sh, &format!("--array 2-3 {command}"), "2 3");
    runs(&sh, &format!("--array 1-5:2 {command}"), "1 5");

    let (sh, run) = (Shell::new(), "--each-file '*.in' --batch 2 --shell 'echo $(printf %s {:stem}) >>ran'");
    runs(sh.write("b.in", "").write("c.in", "").write("d.in", ""), run, "bc d");
    runs(sh.write("a.in", ""), run, "a");
    sh.out("rm b.in");
    runs(&sh, run, "c");
}

#[test]
fn other_work_needs_rerun_and_an_entry_that_returns_does_the_new_work() {
    let sh = Shell::new();
    let run =
        |values: &str| format!("--sweep x={values} --template in:in.{{x}} --shell 'cat in.{{x}} >>ran'");
    runs(sh.write("in", "old{x}\n"), &run("1-3"), "old1 old2 old3");
    again(sh.write("in", "new{x}\n"), &run("1-3")).1.exits(2).says("another text in --template");
    runs(&sh, &format!("--rerun 2 {}", run("1-2")), "new2");
    runs(&sh, &run("1-3"), "new3");
    runs(&sh, "--rerun all", "new1 new2 new3");
    again(&sh, "--rerun 9").1.exits(2).says("no such step or task");
    again(&sh, &format!("--before true {}", run("1-3"))).1.exits(2).says("another --before");
}

#[test]
fn successes_with_other_variables_or_another_folder_are_pointed_out() {
    let (sh, run) = (Shell::new(), "--sweep x=1,2 --shell 'echo {x}$T >>~/ran'");
    runs(&sh, &format!("--env T=a {run}"), "1a 2a");
    assert!(!runs(&sh, &format!("--env T=a {run}"), "").stderr.contains("warning"));
    runs(&sh, &format!("--env T=b {run}"), "").says("succeeded with another --env are kept");
    runs(&sh, &format!("--env T=b --cwd runs/{{x}} {run}"), "").says("another --cwd");
    assert!(!runs(&sh, &format!("--env T=c --rerun all {run}"), "1c 2c").stderr.contains("warning"));
}

#[test]
fn a_repeated_stream_passes_over_entries_wherever_its_batches_end() {
    let (sh, run) =
        (Shell::new(), "--stream --batch 2 --sweep x=+ --shell 'printf \"%s\\n\" {} >>ran' <lines");
    runs(sh.write("lines", "b\nc\nd\n"), run, "b c d");
    runs(sh.write("lines", "a\nb\nc\nd\ne\nd\n"), run, "a d e");
}

#[test]
fn a_repeated_stream_takes_a_new_command_but_no_other_factors() {
    let sh = Shell::new();
    let run = |sweeps: &str, word: &str| {
        format!(
            "--stream --cores {{}} {sweeps} --shell 'echo {word}{{x}}{{y}}:$OMP_NUM_THREADS >>ran' <lines"
        )
    };
    runs(sh.write("lines", "2\n"), &run("--sweep x=1 --sweep y=2", "old"), "old12:2");
    again(&sh, &run("--sweep y=1 --sweep x=2", "old")).1.exits(2).says("in the same order");
    runs(&sh, &format!("--rerun all {}", run("--sweep x=1 --sweep y=2", "new")), "new12:2");
}

/// Simulations, an analysis after each, a summary of those, and a clean-up.
fn campaign<'a>(sh: &'a Shell, values: &str, [prepare, summarise]: [&str; 2]) -> &'a Shell {
    let task = |name: &str, word: &str, more: &str| {
        format!("[[task]]\nname = '{name}'\nshell = 'echo {word} >>ran; [ ! -e bad-{word} ]'\n{more}\n")
    };
    let tasks = [
        task("prepare", prepare, ""),
        task("sim", "s{t}", &format!("needs = 'prepare'\nsweep = {{ t = [{values}] }}")),
        task("analyse", "a{t}", "needs-each = 'sim'"),
        task("summarise", summarise, "needs = 'analyse'"),
        task("clean", "clean", "needs-any = 'sim'"),
    ];
    sh.write("flow.toml", tasks.concat())
}

const FLOW: &str = "--workflow flow.toml";

#[test]
fn a_workflow_runs_what_has_changed_and_what_depends_on_that() {
    let sh = Shell::new();
    runs(campaign(&sh, "1, 2", ["p", "typo"]), FLOW, "a1 a2 clean p s1 s2 typo");
    runs(campaign(&sh, "1, 2", ["p", "sum"]), FLOW, "sum");
    runs(campaign(&sh, "3, 2, 1", ["p", "sum"]), FLOW, "a3 clean s3 sum");
    runs(campaign(&sh, "2, 3", ["p", "sum"]), FLOW, "clean sum");
    runs(campaign(&sh, "2, 3", ["q", "sum"]), FLOW, "a2 a3 clean q s2 s3 sum");
    // It was made from what the first step did before.
    runs(campaign(&sh, "1, 2, 3", ["q", "sum"]), FLOW, "a1 clean s1 sum");
    runs(&sh, FLOW, "");
}

#[test]
fn what_follows_a_forced_task_stays_due_until_it_has_run() {
    let sh = Shell::new();
    runs(campaign(&sh, "1, 2", ["p", "sum"]), FLOW, "a1 a2 clean p s1 s2 sum");
    runs(&sh, "--rerun analyse", "a1 a2 sum");
    let (words, ran) = again(sh.write("bad-s2", ""), "--rerun 'sim[2]'");
    assert_eq!((words.as_str(), ran.code), ("clean s2", 1));
    sh.out("rm bad-s2");
    runs(&sh, FLOW, "a2 clean s2 sum");
}

/// A workflow of steps with their further keys. Each task notes its step, its id and, if it has one, its `x`.
fn flow<'a>(sh: &'a Shell, steps: &[(&str, &str)]) -> &'a Shell {
    let task = |(name, more): &(&str, &str)| {
        format!("[[task]]\nname = '{name}'\nshell = 'echo {name}{{task}}$BERTH_PARAM_X >>ran'\n{more}\n")
    };
    sh.write("flow.toml", String::from_iter(steps.iter().map(task)))
}

const EACH: &str = "needs-each = 'sim'";

#[test]
fn a_follower_is_not_taken_for_one_with_a_similar_entry() {
    let sh = Shell::new();
    flow(&sh, &[("sim", "table = 't.csv'"), ("post", EACH)]);
    runs(sh.write("t.csv", "x,y\n1.0,1\n2.0,2\n"), FLOW, "post11.0 post22.0 sim11.0 sim22.0");
    runs(sh.write("t.csv", "x,y\n2.0,2\n"), FLOW, "");
    runs(&sh, "--rerun post", "post22.0");
}

#[test]
fn an_array_follows_the_ids_that_its_leaders_have_kept() {
    let (sh, post) = (Shell::new(), ("post", "needs-each = 'sim'\narray = '1-2'"));
    runs(flow(&sh, &[("sim", "sweep = 'x=a,b'"), post]), FLOW, "post1 post2 sim1a sim2b");
    runs(flow(&sh, &[("sim", "sweep = 'x=b,a'"), post]), FLOW, "");
    runs(&sh, "--rerun 'sim[1]'", "post1 sim1a");
    again(flow(&sh, &[("sim", "sweep = 'x=b,c'"), post]), FLOW).1.exits(2).says("follow task 1 of `sim`");
    runs(flow(&sh, &[("sim", "sweep = 'x=b,c'"), ("post", EACH)]), FLOW, "post2b post3c sim3c");
}

#[test]
fn a_follower_with_its_own_entries_has_its_leaders_ids() {
    let (sh, post) = (Shell::new(), ("post", "needs-each = 'sim'\nsweep = 'x=c,a,b'"));
    runs(flow(&sh, &[("sim", "sweep = 'x=a,b'")]), FLOW, "sim1a sim2b");
    runs(flow(&sh, &[("sim", "sweep = 'x=c,a,b'"), post]), FLOW, "post1a post2b post3c sim3c");
    runs(&sh, FLOW, "");

    let (sh, post) = (Shell::new(), ("post", "needs-each = 'sim'\nsweep = 'x=p,q'"));
    runs(flow(&sh, &[("sim", "sweep = 'x=a,b'"), post]), FLOW, "post1p post2q sim1a sim2b");
    runs(flow(&sh, &[("sim", "sweep = 'x=b,a'"), post]), FLOW, "post1q post2p");
    flow(&sh, &[("sim", "sweep = 'x=b,a'"), ("post", "sweep = 'x=p,q,p'")]);
    again(&sh, FLOW).1.exits(2).says("two entries of `post` have had the id");
}

#[test]
fn a_single_follower_takes_the_id_of_a_new_leader() {
    let sh = Shell::new();
    runs(flow(&sh, &[("old", ""), ("post", "needs-each = 'old'")]), FLOW, "old1 post1");
    runs(flow(&sh, &[("sim", ""), ("post", EACH)]), FLOW, "post3 sim3");
}

#[test]
fn two_leaders_must_agree_on_their_ids() {
    let (sh, both) = (Shell::new(), ("cmp", "needs-each = ['sim', 'ref']"));
    let (first, grown) = ("sweep = 'x=a,b'", "sweep = 'x=c,b,a'");
    runs(flow(&sh, &[("sim", first), ("ref", first), both]), FLOW, "cmp1a cmp2b ref1a ref2b sim1a sim2b");
    flow(&sh, &[("sim", "sweep = 'x=b,a'"), ("ref", first), both]);
    again(&sh, FLOW).1.exits(2).says("task 2 of `sim` and task 1 of `ref`");
    runs(flow(&sh, &[("sim", grown), ("ref", grown), both]), FLOW, "cmp3c ref3c sim3c");
}

#[test]
fn a_job_follows_one_that_has_grown_by_id() {
    let sh = Shell::new();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --open --sweep x=b,a --shell 'echo {x} >out.{task}'");
    sh.out("berth job add 1 --sweep x=c, && berth job close 1");
    sh.out("berth submit --after-each 1 --shell 'echo {task}{x}$(cat out.{task}) >>ran'");
    let mut words = sh.await_lines("ran", 3);
    words.sort();
    assert_eq!(words, ["1bb", "2aa", "3cc"]);
    sh.refuses("berth submit --after-each 1 --array 3-4 -- true", "task 4 of job 1");
}

#[test]
fn a_dropped_success_does_not_outlive_its_script_or_a_rerun_of_all() {
    let sh = Shell::new();
    let script = |word: &str| sh.write("j.sh", format!("#!/bin/sh\necho {word}$BERTH_PARAM_X >>ran\n"));
    runs(script("old"), "--sweep x=1,2 j.sh", "old1 old2");
    runs(script("new"), "--sweep x=1, j.sh", "");
    runs(&sh, "--sweep x=1,2 j.sh", "new2");
    runs(&sh, "--sweep x=1, --rerun all j.sh", "new1");
    runs(&sh, "--sweep x=1,2 j.sh", "new2");

    let sh = Shell::new();
    runs(flow(&sh, &[("sim", "sweep = 'x=a,b'")]), FLOW, "sim1a sim2b");
    runs(flow(&sh, &[("sim", "sweep = 'x=a,'")]), FLOW, "");
    runs(&sh, "--rerun sim", "sim1a");
    runs(flow(&sh, &[("sim", "sweep = 'x=a,b'")]), FLOW, "sim2b");
}

#[test]
fn all_tasks_that_return_are_named() {
    let (sh, command) = (Shell::new(), "--shell 'echo {task} >>ran'");
    runs(&sh, &format!("--array 1-5 {command}"), "1 2 3 4 5");
    runs(&sh, &format!("--array 4 {command}"), "");
    runs(&sh, &format!("--array 1-5 {command}"), "").says("--rerun 1-3,5");
}

#[test]
fn steps_that_return_run_again_before_what_reads_their_files() {
    let sh = Shell::new();
    let first = [("sim", "array = '1-2'"), ("post", EACH), ("aside", ""), ("sum", "needs = 'post'")];
    runs(flow(&sh, &first), FLOW, "aside5 post1 post2 sim1 sim2 sum6");
    runs(flow(&sh, &[("other", ""), ("sum", "needs = 'other'")]), FLOW, "other7 sum6");
    runs(flow(&sh, &first), FLOW, "post1 post2 sim1 sim2 sum6").says("--rerun 5");
}

/// Starts a run whose tasks wait for the file `go`, makes a change meanwhile, and lets it end.
fn changed_while_running(sh: &Shell, options: &str, change: &str) -> Ran {
    let run = sh.start(&format!("berth run --dir s {FOUR} {options}"));
    sh.await_lines("begun", 1);
    sh.out(&format!("berth {change} --dir s && touch go"));
    run.finish()
}

const GATE: &str = "echo >>begun; until [ -e go ]; do sleep 0.05; done";

#[test]
fn requests_given_anew_hold_though_no_task_is_kept() {
    let sh = Shell::new();
    let run = |options: &str| format!("{options} --shell '{GATE}; echo $OMP_NUM_THREADS >>ran'");
    changed_while_running(&sh, &run("--array 1"), "job set 1 --cores 2").exits(0);
    runs(&sh, &run("--array 2"), "2");
    runs(&sh, &run("--array 3 --cores 3"), "3").says("given anew");
}

#[test]
fn what_a_cancelled_task_holds_back_makes_nothing_run_again() {
    let sh = Shell::new();
    let sim = ("sim", "array = '1-2'\nneeds = 'gate'");
    flow(&sh, &[sim, ("post", EACH), ("all", "needs = 'post'"), ("sum", "needs-any = ['post', 'all']")]);
    let steps = sh.lines("flow.toml").join("\n");
    sh.write("flow.toml", format!("{steps}\n[[task]]\nname = 'gate'\nshell = '{GATE}'\n"));
    changed_while_running(&sh, FLOW, "task cancel 1.2");
    assert_eq!(sh.lines("ran"), ["sim1", "post1", "sum6"]);
    runs(&sh, &format!("--dry-run {FLOW}"), "").says("no task would run");
    assert_eq!(again(&sh, FLOW).0, "");
    runs(&sh, "--rerun 2", "all5 post2 sim2 sum6");
}

#[test]
fn batches_grow_beside_other_steps_that_follow() {
    let sh = Shell::new();
    flow(&sh, &[("sim", "array = '1'"), ("post", EACH), ("pack", "each-line = 'lines'\nbatch = 2")]);
    runs(sh.write("lines", "b\nc\nd\ne\n"), FLOW, "pack1 pack2 post1 sim1");
    runs(sh.write("lines", "a\nb\nc\nd\ne\n"), FLOW, "pack3");
}
