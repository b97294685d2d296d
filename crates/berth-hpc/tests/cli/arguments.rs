//! Whose argument is it: Berth's, or the program's?

use crate::support::*;

#[test]
fn a_short_option_after_a_program_is_refused() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write("keep.txt", "data").out("cp $(command -v gzip) own-gzip");
    let commands = [
        "run gzip -k keep.txt",
        "run gzip keep.txt -k",
        "run ./own-gzip -k keep.txt",
        "run $(command -v gzip) -k keep.txt",
        "run gunzip -k keep.txt",
        "run --array 1-2 make -j4",
        "submit make -j 4",
        "run ls -h",
    ];
    for command in commands {
        sh.refuses(&format!("berth {command}"), "would be taken as Berth's option; to pass it on, write");
    }
    assert_eq!(sh.out("berth run -k -- gzip -k keep.txt; ls keep*"), "keep.txt\nkeep.txt.gz\n");
    assert_eq!(sh.run("berth run -k echo a").exits(0).stderr, "");
}

#[test]
fn an_option_after_a_script_is_berths_unless_it_follows_the_separator() {
    let sh = Shell::new();
    sh.write("j.sh", "#!/bin/sh\n#BERTH --env FROM=directive\necho $FROM \"$@\"\n");
    let ran = sh.run("berth run --dir d j.sh in.dat --name s7").exits(0);
    assert_eq!(ran.says("Berth has taken --name for itself").says("j.sh -- …").stdout, "directive in.dat\n");
    assert_eq!(sh.json("berth job info 1 --dir d --json")["name"], "s7");

    for (arguments, passed) in [
        ("j.sh -- in.dat --name s7 -k -h -- x", "in.dat --name s7 -k -h -- x"),
        ("--name mine j.sh in.dat -- --name {task}", "in.dat --name 1"),
        ("j.sh --", ""),
    ] {
        let ran = sh.run(&format!("berth run {arguments}")).exits(0);
        assert_eq!((ran.stdout.trim(), &*ran.stderr), (format!("directive {passed}").trim(), ""));
    }
    sh.run("berth run j.sh -k").exits(0).says("Berth has taken -k for itself");
    assert!(!sh.run("berth run j.sh -x").exits(2).says("'-- -x'").stderr.contains("has taken"));
    assert_eq!(sh.run("berth run echo a --name=b").exits(0).says("has taken --name").stdout, "a\n");
}

#[test]
fn a_source_that_replaces_another_is_pointed_out() {
    let sh = Shell::new();
    sh.write("a", "x\n1\n").write("b", "x\n2\n");
    sh.write("twice.sh", "#BERTH --array 1\n#BERTH --array 2\necho $BERTH_TASK\n");
    for (arguments, output) in [
        ("-k --each-line a --each-line=b -- echo {}", "x\n2\n"),
        ("--table a --table b -- echo {x}", "2\n"),
        ("--array 1 --array 2 -- echo {task}", "2\n"),
        ("--shell 'echo 1' --shell 'echo 2'", "2\n"),
        ("twice.sh", "2\n"),
    ] {
        let ran = sh.run(&format!("berth run {arguments}")).exits(0);
        assert_eq!(ran.says("is given more than once, and only the last counts").stdout, output);
    }
}
