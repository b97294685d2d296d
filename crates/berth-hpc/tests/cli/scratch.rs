//! `--scratch`, `--stage-in` and `--stage-out`.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::isolated::in_namespaces;
use crate::support::*;

const DISK: &str = "BERTH_SCRATCH_ROOT=disk";

fn folders_left(sh: &Shell) -> String {
    sh.out("find disk -name tmp; find . -name '.berth-out-*'")
}

#[test]
fn each_attempt_has_an_empty_folder_that_goes_however_it_ends() {
    let sh = Shell::new();
    let task = r#"[ "$TMPDIR" = "$BERTH_SCRATCH" ] && ls -A $TMPDIR && pwd; mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a"#;
    let ran = sh.run(&format!("{DISK} berth run --scratch --retries 1 --shell '{task}; exit 3'")).exits(1);
    assert_eq!(ran.stdout, sh.out("pwd; pwd"));
    assert_eq!(sh.out("ls -A disk"), "");

    let _server = sh.server();
    let hold =
        "berth submit --scratch --max-requeues 0 --shell 'touch $TMPDIR/x; echo $$ >>pids; exec sleep 1000'";
    let start = |count| {
        let worker = sh.start(&format!("env {DISK} berth worker start {FOUR}")).ready();
        sh.out(hold);
        sh.await_pids("pids", count);
        worker
    };
    let worker = start(1);
    sh.run("berth job cancel 1; berth job wait 1").exits(1);
    assert_eq!(folders_left(&sh), "");
    worker.stop_with(Signal::SIGTERM);
    // Either process of a worker cleans up after the other.
    let worker = start(2);
    signal(worker.inner(), Signal::SIGKILL);
    worker.finish();
    assert_eq!(sh.out("ls -A disk"), "");
    start(3).stop_with(Signal::SIGKILL);
    until("the folder is gone", || sh.out("ls -A disk").is_empty());
    // After both, the next worker does.
    let worker = start(4);
    let inner = worker.inner();
    signal(inner, Signal::SIGSTOP);
    worker.stop_with(Signal::SIGKILL);
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(inner), Signal::SIGKILL);
    until("it has died", || !is_alive(inner));
    sh.out(&format!("{DISK} berth run --scratch -- true"));
    assert_eq!(sh.out("ls -A disk"), "");
}

#[test]
fn shared_inputs_are_copied_once_and_outputs_come_back() {
    let sh = Shell::new();
    sh.out("mkdir -p db/deep in; echo ref >db/deep/a; for x in a b c; do echo $x >in/$x.txt; done");
    sh.write(
        "solve",
        "#!/bin/sh\nmkdir out; cat db/deep/a $1 deck >out/$2.res; echo more >>$1; stat -c %i db/deep/a\n",
    );
    sh.write("deck", "deck {task}\n");
    let inodes = sh.out(&format!(
        "chmod +x solve; {DISK} berth run {FOUR} --each-file 'in/*' --stage-in db --stage-in {{}} --template deck \
         --stage-out 'out/*' --stage-out 'log:logs/{{:stem}}' --then 'echo done >log' -- ./solve {{}} {{:stem}} | sort -u"
    ));
    assert_eq!(inodes.lines().count(), 1);
    assert_ne!(inodes, sh.out("stat -c %i db/deep/a"));
    assert_eq!(
        sh.out("cat out/b.res in/b.txt logs/c/log; ls out | xargs"),
        "ref\nb\ndeck 2\nb\ndone\na.res b.res c.res\n"
    );
    assert_eq!(sh.out("ls -A disk"), "");

    // Only a part of a sweep tells the file, so several tasks have each. A freed inode's number may be used again.
    let sweep = "-j 1 --sweep x=a,b --sweep seed=1-3 --stage-in in/{x}.txt -- stat -c '%n %i %w' in/{x}.txt";
    assert_eq!(sh.out(&format!("{DISK} berth run {sweep} | sort -u | wc -l")), "2\n");
    // A wildcard does not bring inputs back.
    sh.out(&format!("{DISK} berth run --stage-in db --stage-out '*:all' -- touch new"));
    assert_eq!(sh.out("ls all"), "new\n");
}

#[test]
fn a_follower_finds_a_shared_folder_as_its_leader_has_left_it() {
    let sh = Shell::new();
    sh.out("mkdir -p d/deep; echo old >d/deep/1; echo old >d/deep/2");
    sh.write(
        "flow.toml",
        r#"task = [
            { name = "make", array = "1-2", shell = "until [ {task} = 1 -o -e o1 ]; do sleep 0.01; done; echo newer >d/deep/{task}" },
            { name = "use", needs-each = "make", stage-in = "d", stage-out = "o{task}", command = "cp d/deep/{task} o{task}" },
        ]"#,
    );
    sh.out(&format!("{DISK} berth run {FOUR} --workflow flow.toml"));
    assert_eq!(sh.out("cat o1 o2; stat -c %A o1 | cut -c 3"), "newer\nnewer\nw\n");
}

#[test]
fn no_task_replaces_the_output_of_another() {
    let sh = Shell::new();
    let run =
        |text: &str| sh.run(&format!("{DISK} berth run --array 1-3 --stage-out '*.bam' --shell '{text}'"));
    run("echo {task} >out.bam").exits(1).says("another task has brought back").says("1 succeeded, 2 failed");
    // Nothing is lost if they are the same, and an earlier job's file is replaced.
    run("echo same >out.bam; echo {task} >{task}.bam").exits(0);
    assert_eq!(sh.out("cat *.bam | xargs"), "1 2 3 same\n");
}

#[test]
fn names_stay_text() {
    let sh = Shell::new();
    let names = ["a b", "$(touch pwned)", "-rf", "[x]*", "x", "q'\"", "c:d"];
    names.iter().for_each(|name| _ = sh.write(name, name));
    sh.write("names", names.join("\n"));
    sh.out(&format!(
        "{DISK} berth run --each-line names --stage-in {{}} --stage-out '{{}}.out:res' --shell 'cat ./{{}} >./{{}}.out; touch xy.out'"
    ));
    names.iter().for_each(|name| assert_eq!(sh.lines(&format!("res/{name}.out")), [*name]));
    assert_eq!(sh.out("ls res | wc -l; ls pwned 2>/dev/null || true"), "7\n");
}

#[test]
fn a_task_has_succeeded_only_when_its_outputs_are_back() {
    let sh = Shell::new();
    let fails = |words: &str, cause: &str| sh.run(&format!("{DISK} berth run {words}")).exits(1).says(cause);
    sh.write("shared", "1").write("blocked", "");
    fails("--stage-in nothing -- touch ran", "nothing: No such file");
    fails("--stage-out a --stage-out b -- touch a", "no file that matches --stage-out b");
    fails("--stage-out a --stage-out b:blocked/x -- touch a b", "blocked/x/b: Not a directory");
    fails("--stage-out a --shell 'touch a; exit 4'", "code 4");
    fails(
        "--stage-in shared --stage-out a --shell 'chmod +w shared; echo >>shared; touch a'",
        "tasks share it",
    );
    fails("--sweep x=../a --stage-out {x} -- touch a", "not inside its scratch folder");
    assert_eq!((sh.out("ls").as_str(), folders_left(&sh).as_str()), ("blocked\ndisk\nshared\n", ""));
    sh.refuses("berth run --array 1-2 --stage-out a -- touch a", "overwrite the one file of --stage-out");
    sh.refuses("berth run --stage-out /a -- true", "inside the scratch folder");
}

#[test]
fn an_end_during_stage_out_leaves_no_part() {
    let sh = Shell::new();
    let _server = sh.server();
    let worker = sh.start(&format!("env {DISK} berth worker start {FOUR}")).ready();
    sh.out("mkdir res; echo old >res/a");
    // It has no blocks to read, and takes long enough to write.
    let begin = || {
        sh.out("berth submit --max-requeues 0 --stage-out '*:res' --shell 'echo new >a; truncate -s 20G b'");
        until("it copies", || !sh.out("find res -name b").is_empty());
    };
    begin();
    sh.run("berth job cancel 1; berth job wait 1").exits(1);
    assert_eq!(sh.out("ls -A res; cat res/a"), "a\nold\n");
    begin();
    signal(worker.inner(), Signal::SIGKILL);
    worker.finish();
    sh.run("berth job wait 2").exits(1);
    assert_eq!(sh.out("ls -A res; cat res/a; ls -A disk"), "a\nold\n");
    assert_eq!((sh.tasks(1, "outcome"), sh.tasks(2, "outcome")), (json!(["cancelled"]), json!(["lost"])));
}

#[test]
fn every_node_of_a_task_stages_and_none_before_all_ranks_have_succeeded() {
    let sh = Shell::new();
    let _server = sh.server();
    let _workers = ["disk", "other"]
        .map(|disk| sh.start(&format!("env BERTH_SCRATCH_ROOT={disk} berth worker start {FOUR}")).ready());
    sh.write("input", "x\n");
    let submit = "berth submit --wait --nodes 2 --stage-in input";
    sh.out(&format!(
        "{submit} --stage-out 'rank*:good' --then 'touch rank.all' --shell 'cp input rank$RANK; pwd'"
    ));
    assert_eq!(sh.out("ls good | xargs; berth log 1 | sort -u | wc -l"), "rank.all rank0 rank1\n2\n");
    for rank in 0..2 {
        let task = format!("touch rank$RANK; [ $RANK != {rank} ] || {{ sleep 0.2; exit 5; }}");
        sh.run(&format!("{submit} --stage-out 'rank*:bad' --shell '{task}'")).exits(1);
    }
    assert!(!sh.path("bad").exists());
    sh.run(&format!("{submit} --stage-out '*.typo' -- touch a.out")).exits(1).says("no file that matches");
    sh.out(&format!("{submit} --stage-out who --shell 'echo $RANK >who'"));
    assert_eq!(sh.lines("who"), ["0"]);
    assert_eq!(sh.out("find disk other -name tmp"), "");
}

#[test]
fn a_full_disk_is_named_and_nothing_is_left() {
    in_namespaces("full-scratch.sh");
}
