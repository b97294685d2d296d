//! Tasks that go on from a checkpoint, and job scripts that submit themselves again.

use serde_json::json;

use crate::isolated::with_mpi_and_slurm;
use crate::support::*;

/// Prints a part each time. Until it has been continued `times` times, it waits for a signal and answers so.
fn simulation(times: u32, answer: &str) -> String {
    format!(
        "'trap \"{answer}\" USR1 TERM; echo part $BERTH_CONTINUES; \
         while [ $BERTH_CONTINUES -lt {times} ]; do sleep 0.02; done'"
    )
}

/// Asks to be continued twice.
const THREE_PARTS: &str = "'echo {task}:$BERTH_CONTINUES; [ $BERTH_CONTINUES = 2 ] || exit 85'";

/// How many attempts the first task has had, and how the last has ended.
fn attempts(sh: &Shell) -> serde_json::Value {
    let task = &sh.json("berth task list 1 --dir d --json")[0];
    json!([task["attempts"], task["outcome"]])
}

#[test]
fn a_task_that_exits_with_its_code_goes_on_and_no_part_of_its_output_is_lost() {
    let sh = Shell::new();
    let run = format!("berth run {FOUR} --dir d --array 1-2 -k --continue-code 85 --max-fails 0");
    let (ran, all) = (
        sh.run(&format!("{run} --then 'echo {{task}} >> then' --shell {THREE_PARTS}")).exits(0),
        "1:0\n1:1\n1:2\n2:0\n2:1\n2:2\n",
    );
    assert_eq!((&*ran.stdout, &*ran.stderr), (all, ""));
    assert_eq!(sh.lines("then").len(), 2);
    assert_eq!(sh.out("berth log 1 --dir d"), all);
    assert_eq!(sh.out("berth log 1.2 --attempt 2 --dir d"), "2:1\n");
    // A task that has succeeded begins anew.
    assert_eq!(sh.out("berth run --dir d -k --rerun all"), all);
    assert_eq!(sh.out("berth log 1 --dir d"), all);

    sh.write("file", "of an earlier job\n");
    sh.out(&format!("berth run --continue-code 85 --stdout file --shell {THREE_PARTS}"));
    assert_eq!(sh.lines("file"), ["1:0", "1:1", "1:2"]);
}

#[test]
fn the_number_of_continues_is_bounded_also_across_runs() {
    let sh = Shell::new();
    let run = "berth run --dir d --continue-code 85 --shell 'echo $BERTH_CONTINUES; [ $BERTH_CONTINUES = 6 ] || exit 85'";
    let cause = "more often than --max-continues 2 allows";
    assert_eq!(sh.run(&format!("{run} --max-continues 2")).exits(1).says(cause).stdout, "0\n1\n2\n");
    assert_eq!(sh.run("berth run --dir d").exits(1).says(cause).stdout, "3\n");
    assert_eq!(sh.out(&format!("{run} --max-continues 6")), "4\n5\n6\n");
}

#[test]
fn however_a_resumable_task_ends_after_its_warning_nothing_comes_after_it() {
    let ways = [
        ("--resumable --warn USR1@2s", "exit 0"),
        ("--resumable --warn USR1@2s", "exit 3"),
        ("--resumable", "exit 0"),
        ("--resumable --ranks 2 --launcher none --warn USR1@2s", "exit 0"),
        ("--resumable --nest", "exit 0"),
        ("--continue-code 85", "exit 85"),
    ];
    let runs = ways.map(|(options, answer)| {
        let (sh, command) = (Shell::new(), simulation(1, answer));
        sh.write(
            "flow.toml",
            format!(
                "[[task]]\nname = 'a'\nshell = ''{command}''\nthen = 'touch then'\n\
                     [[task]]\nname = 'b'\nneeds = 'a'\nshell = 'touch after'"
            ),
        );
        let run = format!("berth run {FOUR} --dir d --workflow flow.toml --max-requeues 0 {options}");
        (sh.start(&format!("{run} --lifetime 8s")), sh, run)
    });
    for (process, sh, run) in runs {
        let ran = process.finish().exits(4).says("1 task will go on from a checkpoint");
        assert!(ran.stdout.starts_with("part 0\n") && !ran.stderr.contains("failed"), "{run}: {ran:#?}");
        assert!(!sh.path("then").exists() && !sh.path("after").exists(), "{run}");
        assert_eq!(attempts(&sh), json!([1, "continued"]), "{run}");
        assert!(sh.out(&run).starts_with("part 1\n"), "{run}");
        assert!(sh.path("then").exists() && sh.path("after").exists(), "{run}");
    }
}

#[test]
fn a_resumable_task_goes_on_at_once_after_its_own_time_limit() {
    for warning in ["", "--warn USR1@1s"] {
        let run =
            format!("berth run --resumable --time-limit 3s {warning} --shell {}", simulation(1, "exit 0"));
        assert_eq!(Shell::new().out(&run), "part 0\npart 1\n");
    }
}

#[test]
fn a_resumable_task_that_stops_by_the_clock_has_not_succeeded() {
    let sh = Shell::new();
    let watch = "until [ $(date +%s) -ge $((BERTH_DEADLINE - 1)) ]; do sleep 0.02; done";
    sh.run(&format!("berth run --dir d --resumable --lifetime 7s --shell '{watch}'")).exits(4);
    assert_eq!(attempts(&sh), json!([1, "continued"]));
}

#[test]
fn a_task_that_finds_the_time_too_short_waits_for_another_allocation() {
    let sh = Shell::new();
    sh.run("berth run --dir d --continue-code 85 --lifetime 1h --shell 'exit 85'").exits(4);
    assert_eq!(attempts(&sh), json!([3, "continued"]));
}

#[test]
fn a_cancel_and_a_failure_stay_what_they_are() {
    let sh = Shell::new();
    sh.run("berth run --resumable --continue-code 85 --lifetime 1h -- false").exits(1);
    let _all = (sh.server(), sh.worker(FOUR));
    sh.out(&format!(
        "berth submit --resumable --continue-code 85 --stdout out --shell {}",
        simulation(1, "exit 85")
    ));
    sh.await_lines("out", 1);
    sh.out("berth job cancel 1");
    sh.await_count(1, "cancelled", 1);
    assert_eq!(sh.tasks(1, "outcome"), json!(["cancelled"]));
}

#[test]
fn nonsense_is_refused() {
    let sh = Shell::new();
    sh.refuses("berth run --max-continues 3 -- true", "add --resumable or --continue-code");
    sh.refuses("berth run --nest --continue-code 4 -- true", "give a higher --continue-code");
    sh.refuses("berth run --resubmit 3 -- true", "--resubmit needs --dir");
    sh.run("berth run --dir d --resubmit 3 -- true").exits(0).says("this run is not in a job script");

    let conflict = "--mem auto is only for tasks without ranks";
    sh.run(&format!("berth run {FOUR} --dir r --ranks 2 --launcher none -- false")).exits(1);
    sh.refuses(&format!("berth run {FOUR} --dir r --mem auto"), conflict);
    let _server = sh.server();
    sh.out("berth submit --ranks 2 -- true; berth submit --mem auto -- true; berth job cancel 2");
    sh.refuses("berth job set 1 --mem auto", conflict);
    sh.refuses("berth job retry 2 --ranks 2", conflict);
}

#[test]
fn one_at_a_time_or_printed_in_order_tasks_start_in_order() {
    let sh = Shell::new();
    sh.write("rows.csv", "time\n1s\n3s\n2s\n");
    let started = |options: &str| {
        sh.out(&format!(
            "berth run --topology 'core:1 pu:1' --table rows.csv --time-request {{time}} {options} \
             --shell 'echo {{time}} >> order'; paste -sd, order; rm order"
        ))
    };
    assert_eq!(started(""), "3s,2s,1s\n");
    assert_eq!(started("-j 1"), "1s,3s,2s\n");
    assert_eq!(started("--keep-order"), "1s,3s,2s\n");
    assert_eq!(started("-j 1 --order best --dir d"), "3s,2s,1s\n");
    assert_eq!(started("--order given --dir d --rerun all"), "1s,3s,2s\n");
}

#[test]
fn in_slurm_ranks_on_two_nodes_are_continued_under_each_launcher() {
    with_mpi_and_slurm("continuing.sh ranks");
}

#[test]
fn in_slurm_a_job_script_is_submitted_again_as_it_was() {
    with_mpi_and_slurm("continuing.sh resubmit");
}
