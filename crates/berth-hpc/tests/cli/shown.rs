//! What Berth shows of a job, and what it keeps.

use serde_json::json;

use crate::support::*;

#[test]
fn job_info_shows_the_command_as_it_was_typed_and_its_limits() {
    let sh = Shell::new();
    let _server = sh.server();
    sh.write("t.csv", "n,mode\n1,fast\n");
    for (command, shown) in [
        ("-- echo {mode} x{n} {task} {}", "echo {mode} x{n} {task} {}"),
        ("--shell 'echo {mode} $(({n} + 1))'", "echo {mode} $(({n} + 1))"),
        ("-- env -i sh -c 'echo {mode}'", "env -i sh -c echo {mode}"),
    ] {
        sh.out(&format!("berth submit --table t.csv --mem-limit 2G --stdout o/{{mode}} {command}"));
        let text = sh.out("berth job info last").replace('\'', "");
        for words in [shown, "2 GiB", "--stdout=o/{mode}"] {
            assert!(text.contains(words), "{words} is not in {text}");
        }
    }
    let step = &sh.json("berth job info 1 --json")["steps"][0];
    assert_eq!(step["command"], json!(["echo", "{mode}", "x{n}", "{task}", "{}"]));
    assert_eq!(step["options"], json!(["--mem-limit=2GiB", "--stdout=o/{mode}"]));
}

#[test]
fn output_that_went_to_files_is_shown_and_the_files_are_named() {
    let sh = Shell::new();
    let job = "--array 1-2 --retries 1 --cwd w --stdout {task}.{attempt}.out --stderr {task}.err";
    let task = "echo out {task}.{attempt}; echo broken {task} >&2; [ {task} = 1 ]";
    sh.run(&format!("mkdir w; berth run --dir d {job} --shell '{task}'")).exits(1).says("broken 2");
    let berth = |command: &str| sh.run(&format!("cd /; berth {command} --dir ~/d")).exits(0);
    assert_eq!(berth("log 1").says("w/1.1.out").stdout, "out 1.1\nout 2.2\n");
    assert_eq!(berth("log 1.2 --attempt 1").says("w/2.1.out").stdout, "out 2.1\n");
    assert_eq!(berth("log 1.2 --stderr").says("w/2.err").stdout, "broken 2\n");
    for command in ["why 1", "why 1.2", "task info 1.2"] {
        let text = berth(command).stdout;
        assert!(["w/2.2.out", "w/2.err", "broken 2"].iter().all(|words| text.contains(words)), "{text}");
    }
    let file = sh.json("berth task info 1.2 --dir d --json")["stdout_file"].clone();
    assert_eq!(sh.out(&format!("cat {file}; rm {file}")), "out 2.2\n");
    assert_eq!(berth("log 1").says("cannot read").stdout, "out 1.1\n");
}

#[test]
fn forgetting_gives_the_room_back() {
    // A database of format 1 was made without the means to shrink.
    for start in [":".into(), format!("cp -r {} .berth", crate_file("tests/data/format-1").display())] {
        let sh = Shell::new();
        sh.out(&start);
        let _server = sh.server();
        let kib = || sh.out("du -sk .berth --exclude berth.reserve | cut -f1").trim().parse::<u64>().unwrap();
        sh.out("berth submit --name kept -- true; seq -f %0200.0f 100000 | berth submit --each-line - -- echo {}");
        assert!(kib() > 20_000);
        sh.out("berth job cancel last; berth job wait last; berth job forget last");
        until("the room is given back", || kib() < 1_000);
        assert_eq!(sh.json("berth job info last --json")["name"], "kept");
    }
}

#[test]
fn clean_lists_unsuccessful_runs_and_removes_them_only_when_told() {
    let sh = Shell::new();
    assert_eq!(sh.json("berth clean --json"), json!([]));
    sh.out("berth run --name old -- false; touch -d '10 days ago' .berth/runs/*/*");
    sh.out("berth run --name new -- false; berth run --dir own -- false; berth run --name good -- true");
    let live = sh.start(&format!("berth run --shell 'echo >> begun; {GATE}'"));
    sh.await_lines("begun", 1);
    let names = |options: &str| column(&sh.json(&format!("berth clean --json {options}")), "name");
    assert!(sh.run("berth clean").exits(0).says("add --yes").stdout.contains("1 failed"));
    assert_eq!([names(""), names("--older-than 7d")], [json!(["old", "new"]), json!(["old"])]);
    assert_eq!([names("--older-than 7d --yes"), names("")], [json!(["old"]), json!(["new"])]);
    sh.run("berth clean --yes").exits(0).says("removed 1 run");
    assert_eq!(sh.out("ls -d .berth/runs/* own | wc -l; touch go"), "3\n");
    live.finish().exits(0);
}

#[test]
fn old_runs_that_have_grown_large_are_pointed_out_and_kept() {
    let sh = Shell::new();
    assert!(!sh.run("berth run -- false").exits(1).stderr.contains("berth clean"));
    sh.out("cd .berth/runs/*; truncate -s 600M large");
    sh.run("berth run -- false").exits(1).says("2 unsuccessful runs with 60").says("`berth clean`");
    sh.out("ls .berth/runs/*/large");
}
