//! What reaches the terminal, the pipe and the files.

use crate::support::*;

#[test]
fn output_is_never_interleaved() {
    let sh = Shell::new();
    let blocks = sh.out(&format!(
        "berth run {FOUR} --array 1-8 --shell 'yes {{task}} | head -n 200000' | uniq -c | sort -k2"
    ));
    assert_eq!(blocks, (1..=8).map(|task| format!(" 200000 {task}\n")).collect::<String>());
}

#[test]
fn keep_order_holds_back_tasks_that_end_early() {
    let sh = Shell::new();
    let script = format!(
        "if [ {{task}} = 1 ]; then {GATE}; fi; seq -f {{task}}.%.0f 30000; if [ {{task}} = 9 ]; then touch go; fi"
    );
    sh.out(&format!("berth run {FOUR} --keep-order --array 1-9 --shell '{script}' | cmp - <(for n in $(seq 9); do seq -f $n.%.0f 30000; done)"));
}

#[test]
fn a_single_task_is_live() {
    let sh = Shell::new();
    let run = sh.start(&format!("berth run --shell 'printf out; printf err >&2; {GATE}'"));
    until("its output shows", || (run.stdout(), run.stderr()) == ("out".into(), "err".into()));
    sh.write("go", "");
    run.finish().exits(0);
}

#[test]
fn paths_take_placeholders_and_folders_are_made() {
    let sh = Shell::new();
    let both = "--shell 'echo out {task}; echo err >&2'";
    let ran =
        sh.run(&format!("berth run --array 1-2 --stdout logs/{{task}}.txt --stderr none {both}")).exits(0);
    assert_eq!((ran.stdout + &ran.stderr, sh.lines("logs/2.txt")), (String::new(), vec!["out 2".into()]));
    for _ in 0..2 {
        sh.out(&format!("berth run --array 1-2 --cwd work/{{task}} --stdout log --stderr log {both}"));
        assert_eq!(sh.lines("work/1/log"), ["out 1", "err"]);
    }
}

#[test]
fn a_flood_of_output_grows_no_process() {
    for options in ["", "--array 1-2 --keep-order", "--dir d"] {
        let sh = Shell::new();
        sh.out("mkfifo pipe");
        let reader = sh.start("wc -c pipe");
        let run = sh.start(&format!(
            "berth run {FOUR} {options} --shell 'head -c 300M /dev/zero; echo >> written; {GATE}' > pipe"
        ));
        let tasks = if options.contains("array") { 2 } else { 1 };
        sh.await_lines("written", tasks);
        assert!(peak_mib(run.pid()) < 60 && peak_mib(run.inner()) < 40, "{options}");
        sh.write("go", "");
        run.finish().exits(0);
        assert_eq!(reader.finish().stdout, format!("{} pipe\n", tasks * (300 << 20)));
    }
}

#[test]
fn a_closed_pipe_ends_the_run_quietly() {
    let sh = Shell::new();
    for job in ["--array 1-100000000 -- echo y", "-- yes"] {
        let ran = sh.run(&format!("berth run {job} | head -n 1")).exits(141);
        assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("y\n", ""));
    }
    sh.run("berth run -- echo y > /dev/full").exits(3).says("No space left");
}

#[test]
fn a_reader_that_takes_nothing_does_not_keep_a_stopped_run_alive() {
    let sh = Shell::new();
    sh.out("mkfifo pipe");
    let _reader = sh.start("sleep 1000 < pipe");
    let run = sh.start("berth run --shell 'head -c 1M /dev/zero; echo $$ > pid; exec yes' > pipe");
    let task = sh.await_pids("pid", 1)[0];
    run.stop_with(nix::sys::signal::Signal::SIGTERM).exits(143);
    assert!(!is_alive(task));
}

#[test]
fn the_last_lines_name_failures_and_the_way_on() {
    let sh = Shell::new();
    sh.write("entries", "good\nbad\x1b[31m\n")
        .write("task", "test $1 = good || test -e fixed || { seq 9 >&2; exit 4; }");
    let stderr = sh.run(&format!("berth run {FOUR} --each-line entries -- sh task {{}}")).exits(1).stderr;
    let last: Vec<&str> = stderr.lines().skip(9).collect();
    assert_eq!(last[..4], ["failed: task 2 (bad\\u{1b}[31m) exited with code 4", "    7", "    8", "    9"]);
    assert!(last[4].starts_with("1 succeeded, 1 failed"));
    sh.write("fixed", "").run(last[5].split_once(": ").unwrap().1).exits(0).says("resuming: 1 of 2");
}

#[test]
fn a_terminal_gets_a_progress_bar() {
    if !has("tmux", "command -v tmux") {
        return;
    }
    let sh = Shell::new();
    sh.write("job", format!("berth run {FOUR} --array 1-6 --shell 'test {{task}} -le 4 || {GATE}; printf done{{task}}'; sleep 1000"));
    let _tmux = sh.start("tmux -D -S socket -f /dev/null");
    until("tmux is up", || sh.path("socket").exists());
    sh.out("tmux -S socket new-session -d -x 80 -y 24 'sh job'");
    let screen = || sh.out("tmux -S socket capture-pane -p");
    until("the bar shows", || screen().contains("4/6  2 running") && screen().contains(" left"));
    sh.write("go", "");
    until("the run ends", || screen().contains("6 tasks succeeded in"));
    assert!(
        !screen().contains("running")
            && screen().lines().filter(|line| line.starts_with("done")).count() == 6,
        "{}",
        screen()
    );
    sh.out("tmux -S socket kill-server");
}
