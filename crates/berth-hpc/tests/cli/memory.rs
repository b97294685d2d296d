//! Peak memory, and `--mem auto`.

use serde_json::{Value, json};

use crate::support::*;

/// Has `./hoard`, whose source says what it does.
fn shell() -> Shell {
    let sh = Shell::new();
    sh.out(&format!("cc -O -o hoard {}", crate_file("tests/data/hoard.c").display()));
    sh
}

fn mib(bytes: &Value) -> f64 {
    bytes.as_f64().unwrap() / f64::from(1 << 20)
}

#[track_caller]
fn assert_peak(sh: &Shell, arguments: &str, expected_mib: std::ops::Range<f64>) {
    sh.out(&format!("berth run {arguments}"));
    let peak_mib = mib(&sh.json("berth task list 1 --last-run --json")[0]["max_rss_bytes"]);
    assert!(expected_mib.contains(&peak_mib), "{peak_mib} MiB for {arguments}");
}

/// One field of each attempt.
fn history(sh: &Shell, task: &str, field: &str) -> Value {
    column(&sh.json(&format!("berth task info {task} --json"))["history"], field)
}

/// What a sample has seen each task of the first worker use.
fn await_use(sh: &Shell, tasks: usize, least_mib: f64) {
    until("a sample shows their memory", || {
        let seen = &sh.json("berth worker info 1 --json")["use"]["tasks"];
        seen.as_array().into_iter().flatten().filter(|task| mib(&task["memory_bytes"]) >= least_mib).count()
            >= tasks
    });
}

/// The most that ran at once, from lines of `+` and `-`.
fn most_at_once(lines: &[String]) -> i32 {
    let counts = lines.iter().scan(0, |count, line| {
        *count += if line == "+" { 1 } else { -1 };
        Some(*count)
    });
    counts.max().unwrap()
}

#[test]
fn a_brief_task_has_its_own_peak_and_not_the_workers() {
    let sh = shell();
    assert_peak(&sh, "-- ./hoard 0 0 0 0", 0.5..2.5);
    assert_peak(&sh, "-- ./hoard 3 0 0 0", 3.0..5.5);
    assert_peak(&sh, "-- ./hoard 50 0 0 0", 50.0..53.0);
    assert_peak(&sh, "-- sh -c 'for _ in $(seq 200); do /bin/true; done'", 0.5..4.0);
}

#[test]
fn a_peak_is_the_sum_of_the_processes_and_counts_shared_pages_once() {
    let sh = shell();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit -- ./hoard 60 4 30 go");
    sh.out("berth submit --mem-limit 1G -- ./hoard 60 4 30 go");
    await_use(&sh, 2, 165.0);
    sh.write("go", "").out("berth job wait 1 2");
    for job in [1, 2] {
        let peak_mib = mib(&sh.tasks(job, "max_rss_bytes")[0]);
        assert!((165.0..190.0).contains(&peak_mib), "{peak_mib} MiB in job {job}");
    }
}

#[test]
fn the_peak_of_a_task_with_ranks_is_that_of_its_largest_rank() {
    let sh = shell();
    let (_server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out("berth submit --ranks 3 --launcher none -- ./hoard 0 2 30 go");
    await_use(&sh, 1, 175.0);
    sh.write("go", "").out("berth job wait 1");
    let peak_mib = mib(&sh.tasks(1, "max_rss_bytes")[0]);
    assert!((57.0..80.0).contains(&peak_mib), "{peak_mib} MiB");
}

#[test]
fn small_tasks_fill_all_cores_before_any_has_ended() {
    let sh = shell();
    let _run = sh.start("berth run --topology 'core:16 pu:1' --use-mem 1G --mem auto --array 1-16 --shell 'echo >>started; exec ./hoard 5 0 0 go'");
    sh.await_lines("started", 16);
}

#[test]
fn tasks_are_packed_by_what_they_use() {
    let sh = shell();
    let task = "echo + >>log; ./hoard 100 0 0 1000; echo - >>log";
    sh.out(&format!(
        "berth run --topology 'core:8 pu:1' --use-mem 480M --mem auto --array 1-14 --shell '{task}'"
    ));
    assert!((3..=4).contains(&most_at_once(&sh.lines("log"))), "{:?}", sh.lines("log"));
    let tasks = sh.json("berth task list 1 --last-run --json");
    assert_eq!(column(&tasks, "attempts"), json!([1; 14].to_vec()));
    let given_mib = mib(&history(&sh, "1.14 --last-run", "memory_given_bytes")[0]);
    assert!((100.0..160.0).contains(&given_mib), "{given_mib} MiB");
}

#[test]
fn a_stated_request_waits_for_memory_that_an_unsized_task_uses() {
    let sh = shell();
    let (_server, _worker) = (sh.server(), sh.worker(&format!("{FOUR} --use-mem 200M")));
    sh.out("berth submit --mem auto -- ./hoard 120 0 0 go");
    await_use(&sh, 1, 120.0);
    sh.out("berth submit --mem 100M -- test -e go");
    // A later job that fits shows that the worker has had its chance to start the earlier one.
    sh.out("berth submit --wait -- true");
    sh.write("go", "").out("berth job wait 1 2");
    assert_eq!(history(&sh, "1.1", "outcome"), json!(["exited"]));
}

#[test]
fn a_task_that_outgrows_the_guess_is_left_alone_while_there_is_room() {
    let sh = shell();
    let task = "./hoard $(( {task} == 6 ? 150 : 10 )) 0 0 $(( {task} == 6 ? 2500 : 300 ))";
    let ran = sh
        .run(&format!("berth run {FOUR} --use-mem 1G -j 1 --mem auto --array 1-6 --shell '{task}'"))
        .exits(0);
    assert!(!ran.stderr.contains("request"), "{ran:?}");
    let task = sh.json("berth task info 1.6 --last-run --json");
    assert_eq!((&task["attempts"], &task["findings"]), (&json!(1), &json!([])));
    assert!(mib(&task["history"][0]["memory_given_bytes"]) < 150.0, "{task}");
    assert!(!sh.out("berth report --last-run").contains("--mem 1"));
}

#[test]
fn only_a_guess_gives_way_and_it_spends_no_retry() {
    let sh = shell();
    let (_server, _worker) = (sh.server(), sh.worker(&format!("{FOUR} --use-mem 300M")));
    sh.out("berth submit --mem 50M -- ./hoard 220 0 0 go");
    await_use(&sh, 1, 220.0);
    sh.out("berth submit --mem auto --retries 0 -- ./hoard 100 0 0 go");
    until("it has been ended", || history(&sh, "2.1", "outcome")[0] == "out_of_memory");
    sh.write("go", "").out("berth job wait 1 2");
    assert_eq!(history(&sh, "1.1", "outcome"), json!(["exited"]));
    assert_eq!(history(&sh, "2.1", "outcome"), json!(["out_of_memory", "exited"]));
    let [excused, peaks, given] =
        ["excused", "max_rss_bytes", "memory_given_bytes"].map(|field| history(&sh, "2.1", field));
    assert!(
        excused[0] == true && mib(&peaks[0]) > 75.0 && mib(&given[1]) > 1.2 * mib(&peaks[0]),
        "{excused} {peaks} {given}"
    );
    let shown = sh.out("berth task info 2.1");
    assert!(shown.contains("GIVEN") && shown.contains("excused"), "{shown}");
    assert!(!sh.out("berth task info 1.1").contains("GIVEN"));
}

#[test]
fn a_task_larger_than_the_node_or_its_limit_fails_soon_and_says_so() {
    let sh = shell();
    for (options, cause) in
        [("--use-mem 100M", "largest worker"), ("--mem-limit 100M", "--mem-limit is 100 MiB")]
    {
        sh.run(&format!("berth run {FOUR} {options} --mem auto -- ./hoard 150 0 0 never"))
            .exits(1)
            .says(cause);
        let outcomes = history(&sh, "1.1 --last-run", "outcome");
        let outcomes = outcomes.as_array().unwrap();
        assert!(outcomes.len() <= 3 && outcomes.iter().all(|one| one == "out_of_memory"), "{outcomes:?}");
    }
}

#[test]
fn a_resumed_run_knows_what_its_tasks_use() {
    let sh = shell();
    let task = "./hoard 40 0 0 100; [ {task} -lt 6 -o -e mended ]";
    let run = format!("berth run --dir state {FOUR} --mem auto --array 1-6 --shell '{task}'");
    sh.run(&run).exits(1);
    sh.write("mended", "").out(&run);
    let given_mib = mib(&history(&sh, "1.6 --dir state", "memory_given_bytes")[1]);
    assert!((40.0..100.0).contains(&given_mib), "{given_mib} MiB");
}

#[test]
fn a_waiting_job_can_be_set_to_learn() {
    let sh = shell();
    let _server = sh.server();
    sh.out("berth submit --mem 10G -j 1 --array 1-6 -- ./hoard 40 0 0 200; berth job set 1 --mem auto");
    let _worker = sh.worker(&format!("{FOUR} --use-mem 300M"));
    sh.out("berth job wait 1");
    let given_mib = mib(&history(&sh, "1.6", "memory_given_bytes")[0]);
    assert!((40.0..100.0).contains(&given_mib), "{given_mib} MiB");
}
