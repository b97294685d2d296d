//! Where tasks come from, and what they are told.

use serde_json::json;

use crate::support::*;

#[test]
fn arrays_and_placeholders() {
    let sh = Shell::new();
    assert_eq!(
        sh.out("berth run --keep-order --array 0-4:2,9 -- echo {job}.{task}.{attempt}"),
        "1.0.1\n1.2.1\n1.4.1\n1.9.1\n"
    );
    assert_eq!(sh.out("berth run -- echo {} {x} '${task}' {{task}}"), "{} {x} ${task} {1}\n");
    assert_eq!(sh.out("echo a | berth run --each-line - --no-placeholders -- echo {} {task}"), "{} {task}\n");
}

#[test]
fn an_entry_stays_in_its_argument_and_is_never_run() {
    let sh = Shell::new();
    let entries = b"two words\n$(touch pwned)\n'; touch pwned; '\n\"; touch pwned; \"\n`touch pwned`\n*\n{task}\n\xff\xfe bytes\n";
    sh.write("entries", entries);
    let commands = [
        r"-- printf '%s\n' {}",
        r#"--shell 'printf "%s\n" {}'"#,
        r#"--shell 'printf "%s\n" "{}"'"#,
        r#"--shell "printf '%s\n' '{}'""#,
        r#"-- bash -ec 'printf "%s\n" {}'"#,
        "-- printenv BERTH_ENTRY",
    ];
    for command in commands {
        sh.out(&format!("berth run --keep-order --each-line entries {command} | cmp - entries"));
    }
    sh.write("numbers", "20\na[$(touch pwned)]\n");
    let ran = sh
        .run("berth run --each-line numbers -- bash -c 'echo $(( {} + 1 ))'")
        .exits(1)
        .says("is not a whole number");
    assert_eq!(ran.stdout, "21\n");
    assert!(!sh.path("pwned").exists());
}

#[test]
fn command_files() {
    let sh = Shell::new();
    sh.write("commands", "\u{feff}# set-up\r\necho a | tr a b\r\n\r\necho $BERTH_TASK {x}");
    assert_eq!(sh.out("berth run --keep-order --commands commands"), "b\n2 {x}\n");
}

#[test]
fn tables() {
    let sh = Shell::new();
    sh.write(
        "params.csv",
        "\u{feff}Runs of March;;\r\n\r\nsample;growth rate;job\r\n\"a;b\";0.5;x\r\nit's;2;y",
    );
    let expected = "a;b|0.5|x\nit's|2|y\n";
    assert_eq!(
        sh.out("berth run --keep-order --table params.csv -- echo '{sample}|{growth rate}|{job}'"),
        expected
    );
    assert_eq!(sh.out(r#"berth run --keep-order --table - --shell "echo {sample}'|{growth rate}|'\"{job}\"" < params.csv"#), expected);
    let ran = sh.run("berth run --table params.csv --dry-run --json -- echo {job} {sampel} {print}").exits(0);
    assert!(ran.stdout.contains("{sampel}") && !ran.stderr.contains("{print}"));
    ran.says("{sampel} is not a placeholder and stays as it is; did you mean {sample}?");
    sh.write("short.csv", "a,b\n1,2\n3\n");
    sh.refuses(
        "berth run --table short.csv -- echo {a}",
        "short.csv line 3 has 1 field but the header has 2",
    );
}

#[test]
fn a_long_input_reaches_every_task_in_its_place() {
    let sh = Shell::new();
    sh.out("for n in $(seq 300); do printf '%s %020000d\\n' $n $n; done > lines");
    sh.out("berth run --keep-order --each-line lines -- echo {} | cmp - lines");
}

#[test]
fn a_million_lines_stay_out_of_memory() {
    let sh = Shell::new();
    sh.out("seq -f %0120.0f 1000000 > lines");
    let run = sh.start(&format!("berth run --each-line lines --shell 'echo >> begun; {GATE}'"));
    sh.await_lines("begun", 1);
    assert!(peak_mib(run.pid()) + peak_mib(run.inner()) < 100);
}

#[test]
fn the_environment() {
    let sh = Shell::new();
    let show = "-- sh -c 'echo $MINE.$OTHER.$SET.$BERTH_ENTRY.${PATH:+path}'";
    let with = |options| sh.out(&format!("MINE=a OTHER=b BERTH_ENTRY=outer berth run {options} {show}"));
    assert_eq!(with("--env SET={task}"), "a.b.1..path\n");
    assert_eq!(with("--export MINE"), "a....path\n");
    assert_eq!(with("--export none"), "....path\n");
    assert_eq!(
        sh.out("BERTH_DIR=/elsewhere berth run --dir d -- printenv BERTH_DIR").trim(),
        sh.path("d").to_str().unwrap()
    );
    let plan = sh.json("berth run --dry-run --json --provide port=[80,81] --provide seat=3 --resource port=1 --resource seat=2 -- true");
    assert_eq!(
        (&plan[0]["env"]["BERTH_RESOURCE_PORT"], &plan[0]["env"]["BERTH_RESOURCE_SEAT"]),
        (&json!("80"), &json!("2"))
    );
}

#[test]
fn bad_input_is_refused_by_name_before_anything_starts() {
    let sh = Shell::new();
    sh.write("data", "x").write("empty", "\n\n");
    let cases = [
        ("--cores 100000 -- true", "tasks ask for 100000 cores, but this machine has"),
        ("--topology core:2 --gpus 1 -- true", "tasks ask for 1 GPU, but this machine has none"),
        ("--mem 900T -- true", "900 TiB of memory"),
        ("--resource seat=1 -- true", "--provide seat=N"),
        ("-- no-such-program", "`no-such-program` was not found in PATH"),
        ("-- 'echo hi'", "use --shell"),
        ("-- ./data", "is not executable"),
        ("--cwd nowhere -- true", "there is no folder"),
        ("--coers 2 -- true", "'--cores'"),
        ("--time-limit 30 -- true", "ambiguous"),
        ("--mem 4000 -- true", "needs a unit"),
        ("--use-cpus 60000 -- true", "may be used here"),
        ("--each-line missing -- true", "cannot read missing: No such file"),
        ("--table . -- true", "Is a directory"),
        ("--each-line empty -- true", "nothing to run"),
        ("--each-line /dev/zero -- true", "NUL byte"),
        ("--array 1-3 --stdout one.txt -- true", "put {task} in its name"),
        ("--array 1-3 --each-line data -- true", "cannot be used with"),
        ("--array 1-3", "there is no command"),
    ];
    cases.iter().for_each(|(arguments, words)| sh.refuses(&format!("berth run {arguments}"), words));
    assert!(!sh.path(".berth").exists());
}

#[test]
fn habits_from_other_tools_are_pointed_out() {
    let sh = Shell::new();
    sh.write("t.csv", "a,b\n1,x\n1,y\n").write("s.sh", "#!/bin/sh\n#SBATCH -n 2\n").write("w.toml", "");
    let warnings = [
        ("-- echo {} ::: a", "`:::` means nothing"),
        ("--array 1-2 -- echo {}", "this job has no entries"),
        ("--each-line t.csv -- gzip", "only in BERTH_ENTRY"),
        ("--array 1-2 -- echo {.}", "{.} is not a placeholder"),
        ("--table t.csv -- echo {a} {temperature}", "{temperature} is not a placeholder"),
        ("s.sh", "#SBATCH lines"),
    ];
    warnings.iter().for_each(|(arguments, words)| {
        _ = sh.run(&format!("berth run --dry-run {arguments}")).exits(0).says(words)
    });
    sh.refuses("berth run w.toml", "use --workflow w.toml");
    sh.refuses("berth run --table t.csv --stdout out/{a} -- echo {b}", "would overwrite one output file");
    sh.refuses("berth run --each-line t.csv --shell 'sh -c \"echo {}\"'", "put that code in single quotes");
}
