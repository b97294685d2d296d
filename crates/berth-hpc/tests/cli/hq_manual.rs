//! The commands of HyperQueue's manual that ordinary scripts use.

use serde_json::json;

use crate::hq::linked;
use crate::support::*;

#[test]
fn tasks_are_told_their_resources() {
    let sh = linked();
    let _server = sh.server();
    let offer = "--provide fpga=[a,b] --provide disk=[d] --provide seat=5";
    let _worker =
        sh.start(&format!("env CUDA_VISIBLE_DEVICES=4,7 berth worker start {FOUR} {offer}")).ready();
    let told = |options: &str| {
        let task = "sh -c 'env | grep -E \"^HQ_(RESOURCE|PIN)\" | LC_ALL=C sort'";
        let text =
            sh.out(&format!("HQ_PIN=outer ./hq submit --wait --stdout out {options} {task} >&2; cat out"));
        text.replace("HQ_RESOURCE_", "").lines().collect::<Vec<_>>().join("; ")
    };
    assert_eq!(told(""), "REQUEST_cpus=1 compact; VALUES_cpus=0");
    assert_eq!(told("--pin taskset --cpus all"), "HQ_PIN=taskset; REQUEST_cpus=all; VALUES_cpus=0,1,2,3");
    assert_eq!(
        told("--resource gpus/nvidia=2 --resource fpga=2 --resource disk=1"),
        "REQUEST_cpus=1 compact; REQUEST_disk=1 compact; REQUEST_fpga=2 compact; REQUEST_gpus_nvidia=2 compact; \
         VALUES_cpus=0; VALUES_disk=d; VALUES_fpga=a,b; VALUES_gpus_nvidia=4,7"
    );
}

#[test]
fn a_second_job_adds_to_the_stream_of_the_first() {
    let sh = linked();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.out("for word in first second; do ./hq submit --wait --stream log echo $word; done");
    assert_eq!(sh.lines("log"), ["first", "second"]);
}

#[test]
fn ids_have_underscores_and_steps() {
    let sh = linked();
    let _server = sh.server();
    sh.out("./hq submit --array=1-1_0 --crash-limit=unlimited true");
    assert_eq!(sh.out("./hq job task-ids 1"), "1-10\n");
    sh.out(
        "for n in 2 3 4 5 6; do ./hq submit --crash-limit never-restart true; done; ./hq job cancel 2-6:2",
    );
    let listed =
        |filter: &str| column(&sh.json(&format!("./hq job list --output-mode json --filter {filter}")), "id");
    assert_eq!(
        ["canceled", "waiting,aborted", "aborted"].map(listed),
        [json!([2, 4, 6]), json!([1, 3, 5]), json!([])]
    );
    sh.out("./hq job list --filter aborted");
}

#[test]
fn entries_come_from_lines_or_json_and_an_array_chooses_among_them() {
    let sh = linked();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("lines", "a\nb\nc\nd\n")
        .write("items.json", r#"[{"z": 1, "a": [0.5, null]}, "text", 9007199254740993]"#);
    for (options, expected) in [
        ("--each-line lines --array 1,3", "1 b\n3 d\n"),
        ("--from-json items.json", "0 {\"z\":1,\"a\":[0.5,null]}\n1 \"text\"\n2 9007199254740993\n"),
        ("--from-json items.json --array 1", "1 \"text\"\n"),
    ] {
        sh.out(&format!("./hq submit --wait {options} sh -c 'echo $HQ_TASK_ID \"$HQ_ENTRY\"'"));
        assert_eq!(sh.out("./hq job cat last stdout"), expected, "{options}");
    }
    sh.refuses("./hq submit --from-json lines true", "lines is not a JSON array");
    sh.refuses("./hq submit --each-line lines --array 9 true", "names none of the 4 entries");
}

#[test]
fn failed_tasks_are_found_read_and_submitted_again() {
    let sh = linked();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.write("task.sh", "echo out $HQ_TASK_ID; echo err $HQ_TASK_ID >&2; [ $HQ_TASK_ID = 2 -o -e fixed ]\n");
    sh.run("./hq submit --wait --array 1-4 task.sh").exits(1);
    assert_eq!(sh.out("./hq job task-ids 1 --filter failed"), "1,3-4\n");
    assert_eq!(sh.out("./hq job cat 1 stdout --task-status finished"), "out 2\n");
    assert_eq!(sh.out("./hq job cat --tasks 3 --print-task-header 1 stderr"), "# Job 1, task 3\nerr 3\n");
    let tasks = &sh.json("./hq task list 1 --output-mode json")["1"];
    assert_eq!(column(tasks, "state"), json!(["failed", "finished", "failed", "failed"]));
    for options in ["--task-status failed", "--tasks 1-3"] {
        assert_eq!(sh.out(&format!("./hq task list 1 {options}")).lines().count(), 4, "{options}");
    }
    sh.out("touch fixed; ./hq submit --wait --array $(./hq job task-ids 1 --filter failed) task.sh");
    assert_eq!(sh.out("./hq job cat 2 stdout"), "out 1\nout 3\nout 4\n");
}

#[test]
fn a_server_is_waited_for_and_keeps_its_jobs_without_the_journal() {
    let sh = linked();
    sh.run("./hq server wait --timeout 100ms").exits(3);
    let waiting = sh.start("./hq server wait");
    let server = sh.start("./hq server start --journal j");
    waiting.finish().exits(0);
    sh.out("./hq submit true && ./hq server stop");
    server.finish().exits(0).says("j is neither read nor written");
    let _server = sh.start("./hq server start --journal j");
    assert_eq!(sh.out("./hq server wait && ./hq job list --output-mode quiet"), "1 WAITING\n");
}

#[test]
fn a_name_from_nextflow_may_have_an_apostrophe() {
    let sh = linked();
    let _server = sh.server();
    for name in ["nf-trim_(5'_end)", "nf-a_(it's_Bob's)", r"nf-b_(c:\d)"] {
        sh.write("run", format!("#!/bin/bash\n#HQ --name {name}\n#HQ --cpus 2\ntrue\n"));
        sh.out("./hq submit --directives=file run");
        assert_eq!(sh.json("berth job info last --json")["name"], name);
    }
}

#[test]
fn directives_that_are_not_read_are_named() {
    let sh = linked();
    let _server = sh.server();
    sh.write("job", "#!/bin/sh\n#HQ --cpus 2\n").write("near.sh", "#!/bin/sh\n# HQ --cpus 2\n");
    sh.out("chmod +x job");
    for (command, words) in [
        ("./job", "#HQ lines of ./job are not read"),
        ("bash job", "#HQ lines of job are not read"),
        ("near.sh", "line 2 is only a comment"),
    ] {
        assert_eq!(sh.run(&format!("./hq submit {command}")).exits(0).says(words).stderr.lines().count(), 1);
    }
}
