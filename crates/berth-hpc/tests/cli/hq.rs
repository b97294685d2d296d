//! Berth under the name `hq`, with the commands that each of its callers sends. AiiDA's own code
//! runs in `python/tests/test_engines.py`.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::alloc::made_up_slurm;
use crate::support::*;

/// With `./hq` in it.
pub fn linked() -> Shell {
    let sh = Shell::new();
    sh.out("berth setup hq .");
    sh
}

/// Nextflow merges stderr into stdout, and takes the whole for a number.
fn nextflow_submit(sh: &Shell, folder: &str, directives: &[&str], body: &str) -> u32 {
    let path = sh.path(folder);
    std::fs::create_dir_all(&path).unwrap();
    let (path, more) =
        (path.display(), String::from_iter(directives.iter().map(|line| format!("#HQ {line}\n"))));
    let script = format!(
        "#!/bin/bash\n#HQ --name nf-align_(1)\n#HQ --stream \"{path}/.command.log\"\n#HQ --cwd \"{path}\"\n{more}\
         ### ---\n### name: 'align (1)'\n### ...\nset -e\ntrap 'printf $? > .exitcode' EXIT\ntrap 'exit 143' TERM\n{body}\n"
    );
    sh.write(&format!("{folder}/.command.run"), script);
    let submit = "~/hq --output-mode=quiet submit --directives=file .command.run";
    sh.out(&format!("cd '{folder}' && {submit} 2>&1")).trim().parse().unwrap()
}

fn nextflow_poll(sh: &Shell) -> BTreeMap<u32, String> {
    let text = sh.out("./hq --output-mode=quiet job list --all 2>&1");
    let parse = |line: &str| line.split_once(' ').map(|(id, state)| (id.parse().unwrap(), state.to_owned()));
    text.lines().map(|line| parse(line).unwrap()).collect()
}

#[test]
fn nextflow_submits_polls_and_kills() {
    let sh = linked();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    assert!(nextflow_poll(&sh).is_empty());
    let ids = [
        nextflow_submit(
            &sh,
            "work/a b",
            &["--cpus 2", "--time-limit 600sec"],
            "echo one; echo two >&2; echo $HQ_CPUS",
        ),
        nextflow_submit(&sh, "work/fails", &[], "exit 7"),
        nextflow_submit(&sh, "work/runs", &[], &format!("echo >> ~/started; {GATE}")),
        // Berth's own `submit` would warn of this one.
        nextflow_submit(&sh, "work/waits", &["--cpus 64"], "true"),
    ];
    let states = |names: [&str; 4]| ids.into_iter().zip(names.map(String::from)).collect::<BTreeMap<_, _>>();
    sh.await_lines("started", 1);
    until("each has its state", || {
        nextflow_poll(&sh) == states(["FINISHED", "FAILED", "RUNNING", "WAITING"])
    });
    assert_eq!(sh.lines("work/a b/.command.log"), ["one", "two", "0,1"]);
    assert_eq!(sh.json("berth job info 1 --json")["name"], "nf-align_(1)");

    sh.out("./hq job cancel 2,3,4");
    let last = states(["FINISHED", "FAILED", "CANCELED", "CANCELED"]);
    until("they are cancelled", || nextflow_poll(&sh) == last);
    let codes = ["a b", "fails", "runs"].map(|task| sh.lines(&format!("work/{task}/.exitcode")).concat());
    assert_eq!(codes, ["0", "7", "143"]);

    // An empty list would tell Nextflow that every job is dead.
    server.stop_with(Signal::SIGKILL);
    assert_eq!(sh.run("./hq --output-mode=quiet job list --all").exits(3).stdout, "");
    let _server = sh.server();
    assert_eq!(nextflow_poll(&sh), last);
    assert_eq!(nextflow_submit(&sh, "work/next", &[], "true"), 5);
}

#[test]
fn requests_are_those_of_the_same_berth_options() {
    let sh = linked();
    let _server = sh.server();
    let request = |submit: &str| {
        sh.out(&format!("{submit} -- true"));
        sh.out("berth job info last | grep -E '^(request|time|priority)'")
    };
    let pairs = [
        ("--cpus 4 --resource mem=8192 --time-limit 60sec", "--cores 4 --mem 8G --time-limit 1m"),
        (
            "--resource mem=500MiB --time-request=90s --priority=-3",
            "--mem 500M --time-request 90s --priority=-3",
        ),
        ("--resource gpus=2", "--gpus 2"),
        ("--resource gpus/nvidia=2", "--gpus 2"),
        ("--resource gpus/amd=0.5", "--gpus 0.5"),
        ("--resource licence=2 --cpus all", "--resource licence=2 --cores all"),
        ("--cpus '4 scatter'", "--cores 4 --place spread"),
        ("--cpus '4 compact!'", "--cores 4 --place numa"),
    ];
    let plain = request("./hq submit");
    for (theirs, ours) in pairs {
        let translated = request(&format!("./hq submit {theirs}"));
        assert_eq!(translated, request(&format!("berth submit {ours}")), "{theirs}");
        assert_ne!(translated, plain, "{theirs}");
    }
}

#[test]
fn the_command_line_wins_over_the_leading_directives() {
    let sh = linked();
    let _processes = (sh.server(), sh.worker(FOUR));
    sh.write(
        "job.sh",
        "#!/bin/sh\n#HQ --name=\"a b\" --cpus=3\n\n#HQ --env A=1\necho $HQ_CPUS $A $B $1\n#HQ --cpus=4\n",
    );
    let ran = sh.run("./hq submit --wait --output-mode=json --cpus 2 --env B=2 job.sh --name").exits(0);
    assert_eq!(ran.says("line 6 is ignored").stdout, "{\"id\":1}\n");
    assert_eq!(sh.lines("job-1/0.stdout"), ["0,1 1 2 --name"]);
    let stats = json!({"waiting": 0, "running": 0, "finished": 1, "failed": 0, "canceled": 0});
    let job = json!({"id": 1, "name": "a b", "task_count": 1, "is_open": false, "task_stats": stats});
    assert_eq!(sh.json("./hq job list --filter finished --output-mode=json"), json!([job]));
    assert_eq!(sh.json("./hq job info 1 --output-mode json")[0]["info"], job);
    assert_eq!(sh.json("HQ_OUTPUT_MODE=json ./hq job list"), json!([]));

    sh.out("chmod +x job.sh; ./hq submit --wait --directives off ./job.sh");
    assert_eq!(sh.lines("job-2/0.stdout"), ["0"]);
}

#[test]
fn batchtools_finds_the_id_and_gets_no_files() {
    let sh = linked();
    let _processes = (sh.server(), sh.worker(FOUR));
    let options = "--name=job1 --stdout=none --stderr=none --cpus=1 --resource mem=10MiB --time-limit=3600s";
    let said = sh.out(&format!("./hq submit {options} -- sh -c 'echo noise; echo {{}} {{task}} > ran'"));
    assert!(said.ends_with("job ID: 1\n"), "{said}");
    sh.out("./hq job wait 1");
    assert_eq!(sh.out("ls; cat ran; berth log 1"), "hq\nran\n{} {task}\n");
}

#[test]
fn a_site_script_runs_from_server_start_to_server_stop() {
    let sh = linked();
    sh.write("lines", "a b\n$(touch no)\n").write(
        "task.sh",
        "#!/bin/sh\necho \"$HQ_JOB_ID $HQ_TASK_ID $HQ_INSTANCE_ID ${HQ_ENTRY-none} $HQ_CPUS\"; echo $HQ_SUBMIT_DIR >&2",
    );
    sh.out(
        r#"set -e; PATH=$PWD:$PATH; export HQ_SERVER_DIR=$PWD/server
        hq server start & server=$!
        until hq job list &> /dev/null; do sleep 0.02; done
        hq worker start --manager slurm --idle-timeout 5m --on-server-lost finish-running --cpus=1 \
            --resource "mem=sum(300)" --resource 'fpga=range(1-2)' & worker=$!
        hq worker wait 1
        hq server info; hq worker list
        berth worker list --json --dir server > workers
        hq submit --array=1-20 task.sh
        hq submit --each-line lines --resource fpga=1 task.sh
        hq submit --array 7 --cwd 'in-%{JOB_ID}' --stdout '%{CWD}/%{TASK_ID}.%{INSTANCE_ID}' --stderr err pwd
        hq job wait all
        hq worker stop all; wait $worker
        hq server stop; wait $server"#,
    );
    sh.run("./hq --server-dir server server info").exits(3);
    let (worker, home) = (&sh.json("cat workers")[0], sh.path("").canonicalize().unwrap());
    assert_eq!((&worker["cores"], &worker["memory_bytes"]), (&json!(1), &json!(300 << 20)));
    let cpus = worker["cpus"].to_string().replace(['[', ']'], "");
    for task in 1..=20 {
        assert_eq!(sh.lines(&format!("job-1/{task}.stdout")), [format!("1 {task} 0 none {cpus}")]);
    }
    assert_eq!(sh.out("cat job-2/{0,1}.stdout"), format!("2 0 0 a b {cpus}\n2 1 0 $(touch no) {cpus}\n"));
    assert_eq!(sh.out("cat job-2/1.stderr in-3/7.0 err"), format!("{0}\n{0}/in-3\n", home.display()));
    assert!(!sh.path(".berth").exists() && !sh.path("no").exists());
}

#[test]
fn waiting_reports_failure_and_a_stream_of_many_tasks_goes_to_the_log() {
    let sh = linked();
    let _processes = (sh.server(), sh.worker(FOUR));
    let submit = "./hq submit --wait --array 1-2 --stream out sh -c 'echo $HQ_TASK_ID; [ $HQ_TASK_ID = 1 ]'";
    sh.run(submit).exits(1).says("`berth log 1`");
    sh.run("./hq job wait last").exits(1);
    assert_eq!(sh.out("berth log 1.2"), "2\n");
}

#[test]
fn tasks_are_bound_only_with_pin() {
    let sh = linked();
    let _processes = (sh.server(), sh.worker(""));
    let place = |options: &str| {
        let task = "sh -c 'grep Cpus_allowed_list /proc/self/status; echo ${OMP_PLACES+omp}'";
        sh.out(&format!("./hq submit --wait --stdout out {options} {task} >&2 && cat out"))
    };
    let bound = sh.out("berth run -- sh -c 'grep Cpus_allowed_list /proc/self/status'");
    assert_eq!(place(""), sh.out("grep Cpus_allowed_list /proc/self/status; echo"));
    assert_eq!([place("--pin taskset"), place("--pin omp")], [format!("{bound}\n"), format!("{bound}omp\n")]);
}

#[test]
fn failures_and_crashes_are_counted_as_asked() {
    let sh = linked();
    let (_server, worker) = (sh.server(), sh.worker(FOUR));
    sh.run("./hq submit --wait --array 1-1000 --max-fails 1 false").exits(1);
    assert!(sh.tasks(1, "state").as_array().unwrap().contains(&json!("cancelled")));

    sh.out(&format!("./hq submit --crash-limit 2 sh -c 'echo $HQ_INSTANCE_ID >> started; {GATE}'"));
    sh.await_lines("started", 1);
    signal(worker.inner(), Signal::SIGKILL);
    let worker = sh.worker(FOUR);
    assert_eq!(sh.await_lines("started", 2), ["0", "1"]);
    signal(worker.inner(), Signal::SIGKILL);
    sh.await_count(2, "failed", 1);
}

#[test]
fn a_job_that_is_gone_does_not_save_the_others_from_a_cancel() {
    let sh = linked();
    let _server = sh.server();
    sh.out("./hq submit true; ./hq submit true; ./hq job cancel 1; ./hq job forget 1");
    sh.refuses("./hq job cancel 1,2", "there is no job 1");
    assert_eq!(sh.out("./hq job list --all --output-mode quiet"), "2 CANCELED\n");
}

#[test]
fn aiida_adds_lists_and_removes_a_queue() {
    let sh = linked();
    let _server = made_up_slurm(
        &sh,
        r#"cp "${@: -1}" script; echo "$*" >> arguments; echo 7"#,
        "echo '7|PENDING|0:00|name|None'",
    );
    let add = "./hq alloc add slurm --backlog 1 --time-limit 30m --name ahq";
    sh.run(&format!("{add} --no-hyper-threading --workers-per-alloc 3 -- -A mr0 -C mc"))
        .exits(0)
        .says("`ahq` is not kept");
    let queue = sh.json("berth alloc info --json");
    assert_eq!(
        json!(["backlog", "lifetime_s", "nodes_per_alloc", "arguments"].map(|field| &queue[field])),
        json!([1, 1800, 3, ["-A", "mr0", "-C", "mc"]])
    );
    assert!(sh.out("./hq alloc list").contains("slurm"));
    sh.out("./hq alloc remove 1");
    assert_eq!(sh.json("berth alloc list --json"), json!([]));

    let more = "--max-worker-count 5 --worker-start-cmd 'echo up' --worker-stop-cmd 'echo down' --resource 'a=sum(2)'";
    sh.out(&format!("{add} {more} --idle-timeout 7m --on-server-lost stop -- -p gpu && ./hq submit true"));
    assert!(sh.await_lines("arguments", 1)[0].contains("-p gpu"));
    assert_eq!(sh.json("berth alloc info --json")["max_nodes"], 5);
    let script = sh.out("cat script");
    for words in ["echo up", "echo down", "--smt", "--provide=a=2", "--idle-timeout=420s", "--reconnect=30"] {
        assert!(script.contains(words), "{words} is not in {script}");
    }
}

#[test]
fn each_submit_to_an_open_job_brings_its_own_command_folder_and_requests() {
    let sh = linked();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    assert_eq!(sh.out("./hq job open --name loop"), "Job 1 is open.\n");
    assert_eq!(sh.out("./hq --output-mode quiet job list"), "1 OPENED\n");
    sh.out("./hq submit --job 1 -- sh -c 'echo first $HQ_TASK_ID'");
    sh.await_count(1, "succeeded", 1);
    sh.out("mkdir sub");
    sh.write("lines", "a\nb\n")
        .write("sub/job.sh", "#!/bin/sh\n#HQ --cpus 2\necho $HQ_CPUS ${PWD##*/} $HQ_TASK_ID\n");
    sh.run("./hq submit --job 1 --name other --each-line lines -- sh -c 'echo $HQ_ENTRY'")
        .exits(0)
        .says("ignored");
    sh.await_count(1, "succeeded", 3);

    server.stop_with(Signal::SIGKILL);
    let _server = sh.server();
    assert_eq!(sh.json("cd sub; ../hq --output-mode json submit --job 1 job.sh"), json!({"id": 1}));
    sh.await_count(1, "succeeded", 4);
    sh.out("./hq submit --job 1 --array 10-12:2 -- sh -c 'echo $HQ_TASK_ID ${HQ_ENTRY-none}'");
    sh.refuses("./hq submit --job 1 --array 12-13 true", "must be higher");
    sh.await_count(1, "succeeded", 6);
    let job = &sh.json("./hq --output-mode json job list --filter opened")[0];
    assert_eq!(
        [&job["name"], &job["is_open"], &job["task_count"]],
        [&json!("loop"), &json!(true), &json!(6)]
    );
    assert!(sh.out("./hq job list").contains("loop") && sh.out("./hq job info 1").contains("loop"));

    sh.out("./hq job close loop && ./hq job wait 1");
    assert_eq!(sh.out("./hq job task-ids 1"), "0-3,10,12\n");
    assert_eq!(sh.out("./hq job cat 1 stdout"), "first 0\na\nb\n0,1 sub 3\n10 none\n12 none\n");
    assert_eq!(sh.lines("sub/job-1/3.stdout"), ["0,1 sub 3"]);
    assert_eq!(sh.json("./hq --output-mode json job info 1")[0]["info"]["is_open"], false);
    sh.refuses("./hq submit --job 1 true", "job 1 is not open");
}

#[test]
fn an_open_job_numbers_simultaneous_submits_and_refuses_what_it_cannot_run() {
    let sh = linked();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    assert_eq!(sh.out("./hq --output-mode quiet job open --max-fails 0"), "1\n");
    sh.out("for i in 1 2 3 4; do ./hq submit --job 1 echo $i & done; wait");
    sh.await_count(1, "succeeded", 4);
    assert_eq!(sh.out("./hq job task-ids 1; ./hq job cat 1 stdout | sort"), "0-3\n1\n2\n3\n4\n");

    sh.write("dos.sh", "#!/bin/sh\r\ntrue\r\n").out("berth submit --open -- echo {}");
    sh.refuses("./hq submit --job 1 dos.sh", "piped or needs mending");
    sh.refuses("berth job add 1 -- a", "no command of its own");
    sh.refuses("./hq submit --job 2 true", "berth job add 2");
    sh.refuses("./hq submit --job 3 true", "no job 3");

    sh.out("./hq submit --job 1 false");
    sh.run("./hq job wait 1").exits(1);
    sh.out("./hq job open && ./hq job close 3 && ./hq job wait 3");
}

#[test]
fn everything_else_is_refused_by_name() {
    let sh = linked();
    let _server = sh.server();
    sh.write("nodes.sh", "#!/bin/sh\n#HQ --cpus 2\n#HQ --nodes 2\n");
    let refusals = [
        ("dashboard", "does not support `dashboard`"),
        ("job summary", "does not support `summary`"),
        ("submit --job 1 --wait true", "does not support --wait or --progress with --job"),
        ("submit --nodes 2 true", "does not support `--nodes`"),
        ("submit nodes.sh", "nodes.sh line 3: this `hq` is Berth, which does not support `--nodes`"),
        ("submit --stdout '%{SERVER_UID}' true", "does not support %{SERVER_UID}"),
        ("submit --stdout out:rm-if-finished true", "does not support `:rm-if-finished`"),
        ("submit --array 1-2 --stdout 'o%{INSTANCE_ID}' true", "put %{TASK_ID} into the path"),
        ("submit --cpus '2 tight' true", "the strategy `tight`"),
        ("submit --resource mem=8589934592 true", "a bare number is MiB"),
        ("submit --time-limit soon true", "expected a duration"),
        ("worker start --group a", "does not support `--group`"),
        ("worker start --cpus 2x4", "anything but a number"),
        ("worker start --cpus 100000", "more than the"),
        ("worker start --resource 'gpus/nvidia=[0,1]'", "it finds GPUs itself"),
        ("worker list --output-mode json", "--output-mode=json for this command"),
    ];
    refusals.iter().for_each(|(command, words)| sh.refuses(&format!("./hq {command}"), words));
    assert_eq!(sh.json("berth job list --json"), json!([]));
}

#[test]
fn the_link_replaces_nothing() {
    let sh = Shell::new();
    sh.run("berth setup hq bin").exits(0).says("not on your PATH");
    assert_eq!(sh.run("PATH=$PWD/bin:$PATH berth setup hq bin").exits(0).stderr, "");
    assert!(sh.out("bin/hq --version").contains("Berth"));
    sh.write("hq", "#!/bin/sh\n").refuses("berth setup hq .", "is not a link to this berth");
    assert_eq!(sh.lines("hq"), ["#!/bin/sh"]);
    sh.run("chmod +x hq; PATH=$PWD:$PWD/bin:$PATH berth setup hq bin")
        .exits(0)
        .says("comes first on your PATH");
}

#[test]
fn paths_that_no_shell_has_seen_are_expanded() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("job.sh", "#!/bin/sh\n#HQ --stdout ~/out.%{TASK_ID}\necho one; echo two >&2\n");
    sh.out(
        "ln -s $(command -v berth) hq; mkdir sub; cd sub; ../hq submit --wait --stderr '$HOME/err' ../job.sh",
    );
    assert_eq!(sh.out("cat out.0 err; ls sub"), "one\ntwo\n");
}
