//! Saying a sweep: factors, files, batches, filters, templates, hooks and streams.

use serde_json::json;

use crate::isolated::{MPI, as_root};
use crate::support::*;

/// The lines that a run prints, sorted.
#[track_caller]
fn printed(sh: &Shell, options: &str) -> Vec<String> {
    sh.out(&format!("berth run {FOUR} {options} | LC_ALL=C sort")).lines().map(String::from).collect()
}

#[test]
fn factors_multiply_with_the_last_varying_fastest() {
    let sh = Shell::new();
    sh.write("names", "x\r\ny z\r\n");
    assert_eq!(
        printed(&sh, r"--sweep 'v=1.0,a\,b' --sweep n=@names --sweep s=09-11:2 -- echo {task} {v} {n} {s}"),
        [
            "1 1.0 x 09",
            "2 1.0 x 11",
            "3 1.0 y z 09",
            "4 1.0 y z 11",
            "5 a,b x 09",
            "6 a,b x 11",
            "7 a,b y z 09",
            "8 a,b y z 11"
        ]
    );
    assert_eq!(
        printed(&sh, "--each-line names --sweep s=1,2 -- echo {} {s}"),
        ["x 1", "x 2", "y z 1", "y z 2"]
    );
    assert_eq!(
        printed(&sh, "--array 7 --sweep s=a,b --shell 'echo {task} $BERTH_TASK {s}'"),
        ["7 7 a", "7 7 b"]
    );
    sh.refuses("berth run --sweep s=1 --sweep s=2 -- echo {s}", "there is a {s} already");
    sh.refuses("berth run --sweep s=5-1 -- echo {s}", "ends before it starts");
    sh.refuses("berth run --sweep s= -- echo {s}", "has no values");
    sh.run("berth run --sweep s=1-3,7 -- echo {s}").exits(0).says("\"1-3\" is one value");
}

#[test]
fn a_value_arrives_as_it_is_everywhere() {
    let (sh, value) = (Shell::new(), r#"$(touch hit) `x` 'a' "b" {task} * \n ;&"#);
    sh.write("values", value).write("in", "{v} ${v} {print $1}\n");
    let say = r#"'printf "%s\n" {v}'"#;
    let all = format!(
        r#"--sweep v=@values --template in:out --stdin out --before {say} --then {say} --shell 'printenv BERTH_PARAM_V; cat'"#
    );
    assert_eq!(
        sh.out(&format!("berth run {all}")),
        format!("{value}\n{value}\n{value} ${{v}} {{print $1}}\n{value}\n")
    );
    assert!(!sh.path("hit").exists());
}

#[test]
fn files_are_found_as_a_shell_finds_them() {
    let sh = Shell::new();
    sh.out(r"mkdir -p d/e d/.git; touch d/{a,.b,'c [1]',$'\xff',$'n\nl',e/f,.git/g}.txt d/h.dat; ln -s .. d/e/up");
    let each = |pattern: &str| {
        printed(
            &sh,
            &format!(
                r#"--each-file '{pattern}' --shell 'test -e {{}} && LC_ALL=C printf "%s %q\n" {{task}} {{}}'"#
            ),
        )
    };
    assert_eq!(
        each("d/**/*.txt"),
        ["1 d/a.txt", r"2 d/c\ \[1\].txt", "3 d/e/f.txt", r"4 $'d/n\nl.txt'", r"5 $'d/\377.txt'"]
    );
    assert_eq!(each("./*/*/"), ["1 ./d/e"]);
    assert_eq!(each("d/e/**"), ["1 d/e/f.txt", "2 d/e/up"]);
    assert_eq!(each("d/*/f.txt"), ["1 d/e/f.txt"]);
    sh.refuses("berth run --each-file 'd/*.csv' -- echo {}", "matches no file");
    sh.refuses("berth run --each-file d/*.txt -- echo {}", "put that in quotes");
}

#[test]
fn a_batch_has_an_argument_for_each_entry_and_filters_apply_to_each() {
    let sh = Shell::new();
    sh.write("names", "a/b c.tar.gz\0d\ne.x\0f\0");
    for command in ["-- printf '<%s>' {:stem} {task:pad3}", "--shell 'printf \"<%s>\" {:stem} {task:pad3}'"] {
        assert_eq!(
            sh.out(&format!("berth run --max-running 1 --null --batch 2 {command} <names")),
            "<b c.tar><d\ne><001><f><002>"
        );
    }
    sh.refuses("berth run --null --batch 2 -- echo in={} <names", "an argument of its own");
}

#[test]
fn each_row_makes_its_own_requests_and_a_bad_one_stops_all() {
    let sh = Shell::new();
    let run = "--table t.csv --cores {cores} --time-limit {minutes}m --shell 'echo {cores} $OMP_NUM_THREADS'";
    sh.write("t.csv", "cores,minutes\n1,5\n3,5\n");
    assert_eq!(printed(&sh, run), ["1 1", "3 3"]);
    sh.write("t.csv", "cores,minutes\n1,5\n3,soon\n");
    sh.refuses(&format!("berth run {FOUR} {run}"), "t.csv row 2 (3,soon)");
}

#[test]
fn no_copy_of_a_template_replaces_its_source_or_another_copy() {
    let sh = Shell::new();
    sh.write("in", "T={t}\n").write("other", "U={t}\n");
    let refuses = |options: &str, words| sh.refuses(&format!("berth run {options} -- cat in"), words);
    refuses("--sweep t=1 --template in", "would replace that file itself");
    refuses("--sweep t=x,. --cwd {t} --template in", "for `.`, the copy of --template in would replace");
    refuses("--sweep t=out,in --template in:{t}", "for `in`, the copy of --template in would replace");
    refuses("--sweep t=1,2 --cwd {t} --template in --template other:in", "two copies");
    refuses("--sweep t=1,2 --sweep s=1,2 --cwd {t} --template in", "differ only in {s}");
    assert_eq!(printed(&sh, "--sweep t=1,2 --cwd runs/{t} --template in -- cat in"), ["T=1", "T=2"]);
    assert_eq!([sh.lines("in"), sh.lines("runs/2/in")], [["T={t}"], ["T=2"]]);
}

#[test]
fn a_task_ends_at_its_first_stage_that_fails() {
    let sh = Shell::new();
    let stage =
        |name: &str, code: u8| format!("'echo {name} >>{{bad}}; [ {{bad}} != {name} ] || exit {code}'");
    let (before, command, then) = (stage("a", 3), stage("b", 4), stage("c", 5));
    sh.run(&format!(
        "berth run --dir s --sweep bad=a,b,c,none --before {before} --shell {command} --then {then}"
    ))
    .exits(1);
    assert_eq!(["a", "b", "c", "none"].map(|name| sh.lines(name).concat()), ["a", "ab", "abc", "abc"]);
    assert_eq!(column(&sh.json("berth task list 1 --dir s --json"), "exit_code"), json!([3, 4, 5, 0]));
}

#[test]
fn before_and_then_run_once_around_real_mpi_ranks() {
    as_root("both MPIs", MPI, "hooks.sh");
}

#[test]
fn a_stream_runs_a_line_before_the_next_has_come() {
    let sh = Shell::new();
    let lines = "{ echo a; until [ -e a ]; do sleep 0.02; done; echo b; }";
    assert_eq!(
        sh.out(&format!("{lines} | berth run --stream --tag --shell 'echo ok; touch {{}}' | sort")),
        "a\tok\nb\tok\n"
    );
    sh.refuses("berth run --stream -- echo {}", "has no entries");
}

#[test]
fn directives_and_workflows_say_the_same_as_flags() {
    let sh = Shell::new();
    sh.write("in", "{:stem} {n}\n").write("a.dat", "").write("names", "p\0q\0");
    sh.write(
        "job.sh",
        "#!/bin/sh\n#BERTH --each-file '*.dat' --sweep n=1,9 --cores {n} --cwd 'runs/{n}' --template in --stdin in\n\
         #BERTH --before 'echo before {n}' --then 'echo then {n}'\necho $(cat) $OMP_NUM_THREADS\n",
    );
    sh.write(
        "flow.toml",
        r#"[[task]]
        name = "one"
        each-file = "*.dat"
        sweep = { n = [1, 2] }
        cores = "{n}"
        cwd = "runs/{n}"
        template = "in"
        stdin = "in"
        before = "echo before {n}"
        then = "echo then {n}"
        shell = "echo $(cat) $OMP_NUM_THREADS"
        [[task]]
        name = "two"
        each-line = "names"
        null = true
        batch = 2
        command = ["echo", "{}"]
        "#,
    );
    let expected = ["a 1 1", "a 2 2", "before 1", "before 2", "then 1", "then 2"];
    assert_eq!(printed(&sh, "--sweep n=1,2 job.sh"), expected);
    assert_eq!(printed(&sh, "--workflow flow.toml"), [&expected[..4], &["p q"], &expected[4..]].concat());
}

#[test]
fn output_that_a_stream_has_not_printed_is_made_again() {
    let sh = Shell::new();
    let code = "--shell 'echo out-{}; test {} != a || test -e again || head -c 200000 /dev/zero'";
    let feed = "(echo a; until test -e reading; do sleep 0.02; done; echo b)";
    // The reader takes one byte, so the printer is stuck in the first task's output when the second is added.
    let reader = "(head -c 1 >/dev/null; touch reading; until test -e again; do sleep 0.02; done)";
    sh.write("pipeline", format!("{feed} | berth run --stream {code} | {reader}"));
    let run = sh.start("bash pipeline");
    until("both tasks have succeeded", || {
        sh.run("berth task list --last-run --state succeeded").stdout.lines().count() == 3
    });
    sh.write("again", "");
    run.finish();
    let said =
        sh.out(&format!("printf 'a\\nb\\n' | berth run --dir ~/.berth/runs/* --stream --keep-order {code}"));
    assert_eq!(said, "out-a\nout-b\n");
}

#[test]
fn a_resume_refuses_changed_requests_that_do_not_fit() {
    let sh = Shell::new();
    let job = "--dir d --array 1-2 -- false";
    sh.run(&format!("berth run {FOUR} {job}")).exits(1);
    sh.run(&format!("berth run {FOUR} --dir d --cores 4")).exits(1);
    sh.refuses(&format!("berth run --topology 'core:2 pu:1' {job}"), "tasks ask for 4 cores");
}
