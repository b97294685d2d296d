//! Job scripts: which text tasks run, and which directives count.

use serde_json::json;

use crate::support::*;

#[test]
fn a_script_that_has_changed_is_named_and_a_snapshot_stays() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write("j.sh", "#!/bin/sh\necho old $1\n").out("berth submit j.sh a; berth submit --snapshot j.sh b");
    sh.write("j.sh", "#!/bin/sh\necho new $1\n").out("berth submit j.sh c");
    sh.write("gone.sh", "#BERTH --snapshot\necho kept\n").out("berth submit gone.sh; rm gone.sh");
    assert_eq!(
        column(&sh.json("berth job info all --json"), "script_changed"),
        json!([true, false, false, false])
    );
    assert!(sh.out("berth job info 1").contains("has changed since submission"));

    let _worker = sh.worker(FOUR);
    sh.run("berth job wait 1").exits(0).says("runs a script that has changed").says("--snapshot");
    assert!(!sh.run("berth job wait 2-4").exits(0).stderr.contains("changed"));
    assert_eq!(sh.out("for job in 1 2 3 4; do berth log $job; done"), "new a\nold b\nnew c\nkept\n");
    sh.refuses("berth submit --snapshot -- sh j.sh", "--snapshot keeps a script");

    sh.out("berth job forget all");
    until("the copies are gone", || {
        sh.out("grep -rl 'echo kept' .berth --exclude='berth.db*' || :").is_empty()
    });
}

#[test]
fn a_script_from_a_pipe_is_stored_and_run() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("text", "#!/bin/bash\n#BERTH --array 4-5\necho $BERTH_TASK $1\n");
    let ways = [
        "cat text | berth @ /dev/stdin x",
        "berth @ /dev/stdin x < text",
        "berth @ - x < text",
        "berth @ <(cat text) x",
        "rm -f pipe; mkfifo pipe; cat text > pipe & berth @ pipe x",
    ];
    for way in ways {
        assert_eq!(sh.out(&(way.replace('@', "run -k") + " 2>&1")), "4 x\n5 x\n", "{way}");
        assert_eq!(sh.out(&(way.replace('@', "submit --wait") + " > id; berth log")), "4 x\n5 x\n", "{way}");
    }
    sh.refuses("true | berth run /dev/stdin", "is empty");
    sh.run("touch empty; berth run empty").exits(0).says("empty is empty, so tasks do nothing");
    sh.run("echo 'echo hi' | berth run -- bash").exits(0).says("write `berth run -`");
}

#[test]
fn a_run_of_a_piped_script_resumes_only_with_the_same_text() {
    let sh = Shell::new();
    sh.run("echo 'cat fixed' | berth run --dir d -").exits(1);
    sh.run("echo 'echo other' | berth run --dir d -").exits(2);
    assert_eq!(sh.out("echo same > fixed; berth run --dir d"), "same\n");
}

#[test]
fn directives_that_are_not_read_are_named() {
    let sh = Shell::new();
    let cases = [
        ("#BERTH --array 7", "-- ./j.sh", "#BERTH lines of ./j.sh are not read"),
        ("#BERTH --array 7", "-- bash j.sh", "#BERTH lines of j.sh are not read"),
        ("#BERTH --array 7", "bash j.sh", "#BERTH lines of j.sh are not read"),
        ("#BERTH --array 7", "-- env A=1 bash -e j.sh", "#BERTH lines of j.sh are not read"),
        ("#BERTH --array 7", "--shell 'true && ./j.sh'", "#BERTH lines of ./j.sh are not read"),
        ("set -e\n#BERTH --array 7", "j.sh", "j.sh line 3 is ignored"),
        ("# BERTH --array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#berth --array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#BERTH: --array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#BERTH--array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#BETRH --array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#BERTH\u{a0}--array 7", "j.sh", "j.sh line 2 is only a comment"),
        ("#HQ --array 7", "j.sh", "#HQ lines of j.sh are not read"),
        ("#HQ --array 7", "-- bash j.sh", "#HQ lines of j.sh are not read"),
    ];
    for (lines, command, words) in cases {
        sh.write("j.sh", format!("#!/bin/sh\n{lines}\necho $BERTH_TASK\n"));
        assert_eq!(sh.run(&format!("chmod +x j.sh; berth run {command}")).exits(0).says(words).stdout, "1\n");
    }
    sh.write("j.sh", "#!/bin/sh\n##BERTH --array 7\n# Berth runs this.\n");
    assert_eq!(sh.run("berth run j.sh").exits(0).stderr, "");
    sh.write("j.sh", "#BERTH --array 7\n");
    assert_eq!(sh.run("berth run -- wc -l j.sh").exits(0).stderr, "");
}

#[test]
fn a_script_means_the_same_however_it_was_typed_and_saved() {
    let sh = Shell::new();
    let body = "[[ $A == 'x y' ]] &&\n  echo $BERTH_TASK \\\n  $A\n";
    let plain = format!("#!/bin/bash\n#BERTH --array 7 --env 'A=x y'\n{body}");
    let continued = |gap: &str| plain.replace("7 ", &format!("7 \\\n{gap}"));
    let scripts = [
        continued("#BERTH "),
        continued("#  "),
        continued("  "),
        continued("#BERTH ").replace('\n', "\r\n"),
        plain.replace('\n', "\r"),
        format!("\n{plain}"),
        format!("\u{feff}{plain}"),
        format!("\r\n{}", plain.replace('\n', "\r\n")),
        plain.replace("#!/bin/bash\n", ""),
        plain.replace("#!/bin/bash", "#! /usr/bin/env bash "),
        plain.replace("#BERTH ", "  #BERTH\t"),
    ];
    for script in scripts {
        assert_eq!(sh.write("j.sh", &script).out("berth run j.sh"), "7 x y\n", "{script:?}");
    }
    sh.write("j.awk", "\n#!/usr/bin/awk -f\nBEGIN { print \"awk\" }\n");
    assert_eq!(sh.out("berth run j.awk"), "awk\n");
}
