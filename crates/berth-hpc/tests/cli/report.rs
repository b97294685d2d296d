//! `berth report` and `task list --csv`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const HOUR_MS: u64 = 3_600_000;

fn hours(of: &Value, part: &str) -> f64 {
    of["core_hours"][part].as_f64().unwrap()
}

fn seconds(of: &Value, part: &str) -> f64 {
    hours(of, part) * 3600.0
}

/// The whole is the workers' cores times their stays, and the parts and the jobs each add up to it.
#[track_caller]
fn report(sh: &Shell, options: &str) -> Value {
    let report = sh.json(&format!("berth report --json {options}"));
    let sum =
        |list: &str, each: &dyn Fn(&Value) -> f64| report[list].as_array().unwrap().iter().map(each).sum();
    let parts = report["core_hours"].as_object().unwrap().keys().filter(|part| *part != "total");
    let apart = seconds(&report, "unassigned") + seconds(&report, "forgotten");
    let sums: [f64; 3] = [
        sum("workers", &|worker| {
            4.0 * (worker["until"].as_f64().unwrap() - worker["from"].as_f64().unwrap())
        }),
        parts.map(|part| seconds(&report, part)).sum(),
        sum("jobs", &|job| seconds(job, "total")) + seconds(&report["other_jobs"], "total") + apart,
    ];
    assert!(sums.iter().all(|sum| (sum - seconds(&report, "total")).abs() < 0.01), "{sums:?} {report:#}");
    report
}

fn await_running_for(sh: &Shell, options: &str, core_s: f64) {
    until("a task has run for a while", || seconds(&report(sh, options), "running") >= core_s);
}

/// A real run of eight tasks, whose times are then set: its worker stays for ten hours, and task N
/// starts after N hours and takes one, with 0.8 cores busy and N × 100 MiB.
fn known_run(sh: &Shell, options: &str) -> rusqlite::Connection {
    sh.out(&format!("berth run --dir .berth --array 1-8 {options} -- true"));
    let db = rusqlite::Connection::open(sh.path(".berth/berth.db")).unwrap();
    db.execute_batch(&format!(
        "UPDATE workers SET started_ms = {HOUR_MS}, ended_ms = 11 * {HOUR_MS};
         UPDATE jobs SET submitted_ms = {HOUR_MS}, finished_ms = 11 * {HOUR_MS};
         UPDATE attempts SET started_ms = (idx + 2) * {HOUR_MS}, wall_us = {HOUR_MS} * 1000, cpu_us = {HOUR_MS} * 800,
             max_rss_bytes = (idx + 1) * 100 << 20"
    ))
    .unwrap();
    db
}

#[test]
fn known_times_give_known_parts_and_the_request_that_fits() {
    let sh = Shell::new();
    let db = known_run(&sh, &format!("{FOUR} --cores 3 --mem 500M --time-request 10m --name fold"));
    db.execute_batch(
        "UPDATE attempts SET exit_code = 1 WHERE idx = 5;
         UPDATE attempts SET outcome = 'cut_off', exit_code = NULL WHERE idx = 6;
         UPDATE attempts SET outcome = 'cancelled', exit_code = NULL, wall_us = wall_us * 2 WHERE idx = 7;
         UPDATE attempts SET max_rss_bytes = 600 << 20 WHERE idx = 4",
    )
    .unwrap();
    drop(db);
    assert_eq!(
        sh.out("TZ=UTC berth report"),
        "38% of the core-time held is finished work (15.00 of 40.00 core-hours)
8 attempts on 1 worker, from 1970-01-01 01:00:00 to 11:00:00 (10h00m)

CORE-HOURS         40.00  100%
used                4.00   10%  ██
held but idle      11.00   28%  ██████
failed              3.00    8%  ██
cut off             3.00    7%  ██
cancelled           6.00   15%  ███
unassigned         13.00   32%  ███████

JOB  NAME  ATTEMPTS  CORE-HOURS  USED
1    fold  8         27.00       15%

job        1 (fold)
duration   1h00m
memory     100 MiB to 600 MiB, median 300 MiB, 95% within 600 MiB
asked for  3 cores, 500 MiB of memory, for 10m00s
would fit  --cores 1 --mem 720M --time-request 72m  (frees 10.00 core-hours)
note       a task used 600 MiB, which is more than it asked for; a task took 1h00m, which is longer than it asked for
"
    );
    let flags = report(&sh, "")["jobs"][0]["fit"]["flags"].as_str().unwrap().to_owned();
    sh.out(&format!("berth run {FOUR} {flags} -- true"));
    // Of chosen jobs, only what they held.
    let narrowed = sh.json("berth report 1 --json");
    assert_eq!([hours(&narrowed, "total"), hours(&narrowed, "unassigned")].map(f64::round), [27.0, 0.0]);
    sh.refuses("berth report 2", "there is no job 2");
}

#[test]
fn continued_attempts_are_finished_work_unless_their_task_has_failed() {
    let sh = Shell::new();
    // Each of the first three tasks gets an earlier attempt. Then one has succeeded, one waits and one has failed.
    known_run(&sh, &format!("{FOUR} --cores 2 --resumable --warn USR1@1m"))
        .execute_batch(&format!(
            "UPDATE attempts SET attempt = 2 WHERE idx < 3;
             INSERT INTO attempts (job, idx, attempt, state, worker, started_ms, outcome, wall_us, cpu_us, max_rss_bytes, cores_held, gpus_held, nodes)
                 SELECT job, idx, 1, 'waiting', worker, started_ms - {HOUR_MS}, 'continued', wall_us, cpu_us, 0, 2, 0, 1 FROM attempts WHERE idx < 3;
             UPDATE attempts SET state = 'waiting', outcome = 'cut_off', exit_code = NULL WHERE idx = 1 AND attempt = 2;
             UPDATE attempts SET state = 'failed', outcome = 'continued', exit_code = NULL WHERE idx = 2 AND attempt = 2"
        ))
        .unwrap();
    let report = report(&sh, "--html page.html");
    assert_eq!(report["finished"], json!({"share": 0.4, "core_hours": 16.0, "continued_core_hours": 4.0}));
    assert_eq!([hours(&report, "failed"), hours(&report, "cut_off")], [4.0, 2.0]);
    assert_eq!(report["jobs"][0]["fit"]["time_request_s"], Value::Null);
    assert_eq!(report["jobs"][0]["notes"], json!(["the durations leave out 2 continued attempts"]));
    let rest =
        "of the core-time held is finished work (16.00 of 40.00 core-hours, with 4.00 in continued attempts)";
    assert!(sh.out("berth report").starts_with(&format!("40% {rest}\n")));
    assert!(sh.out("cat page.html").contains(&format!("<big>40%</big> {rest}")));
    assert!(sh.out("berth report 1").starts_with("73% of the core-time that these jobs held"));
}

#[test]
fn guesses_that_went_wrong_are_no_failures() {
    let sh = Shell::new();
    known_run(&sh, &format!("{FOUR} --mem auto"))
        .execute_batch(
            "UPDATE attempts SET outcome = 'cut_off', exit_code = NULL WHERE idx < 3;
             UPDATE attempts SET outcome = 'out_of_memory', exit_code = NULL WHERE idx = 3;
             DELETE FROM guesses;
             INSERT INTO guesses VALUES (1, 0, 1, 1, 0), (1, 1, 1, 1, NULL), (1, 2, 1, 0, 512), (1, 3, 1, 1, 1024)",
        )
        .unwrap();
    let report = report(&sh, "");
    let parts = ["gambled", "cut_off", "outgrown", "failed"].map(|part| hours(&report, part));
    assert_eq!((parts, &report["finished"]["core_hours"]), ([2.0, 1.0, 1.0, 0.0], &json!(4.0)));
    let job = &report["jobs"][0];
    assert_eq!((&job["fit"]["flags"], &job["notes"]), (&json!("--cores 1 --time-request 72m"), &json!([])));
    let text = sh.out("berth report");
    assert!(text.contains("gambles cut off") && text.contains("outgrew memory"), "{text}");
    assert_eq!(sh.tasks(1, "excused"), json!([true, true, false, true, false, false, false, false]));
    assert_eq!(sh.tasks(1, "memory_given_bytes"), json!([null, null, 512, 1024, null, null, null, null]));
}

#[test]
fn no_request_is_named_for_what_was_killed_at_its_limit() {
    let sh = Shell::new();
    let db = known_run(&sh, &format!("{FOUR} --time-limit 1h"));
    db.execute_batch(
        "UPDATE attempts SET outcome = 'timed_out' WHERE idx < 2; UPDATE attempts SET outcome = 'out_of_memory' WHERE idx = 2",
    )
    .unwrap();
    drop(db);
    let job = &report(&sh, "")["jobs"][0];
    assert_eq!(job["fit"]["flags"], "--cores 1");
    assert_eq!(
        job["notes"],
        json!(["2 attempts needed more than --time-limit 1h00m", "1 attempt ran out of memory"])
    );
}

#[test]
fn gpus_that_were_never_sampled_are_neither_used_nor_idle() {
    let sh = Shell::new();
    drop(known_run(
        &sh,
        &format!("--topology {} --gpus 0.5", crate_file("tests/data/polaris.xml").display()),
    ));
    let gpus = &sh.json("berth report --json")["gpu_hours"];
    assert_eq!([&gpus["unmeasured"], &gpus["used"], &gpus["idle"]], [4.0, 0.0, 0.0]);
    let text = sh.out("berth report");
    assert!(text.contains("held, use unknown") && text.contains("--cores 1 --gpus 0.5 --mem"), "{text}");
}

#[test]
fn gpu_hours_are_divided_by_the_sampled_load() {
    let sh = Shell::new();
    sh.out(&format!("cc -shared -fPIC -o libnvidia-ml.so.1 {}", crate_file("tests/data/nvml.c").display()));
    let _server = sh.server();
    // The first is 93 % busy, and the second idle.
    let _worker = sh.start("env LD_LIBRARY_PATH=$PWD CUDA_VISIBLE_DEVICES=0,1 berth worker start");
    let requests =
        [("--gpus 2", 0.465), ("--gpus 0.25", 0.93), ("--gpus 0.5 --ranks 3 --launcher none", 0.62)];
    for (job, (request, share)) in (1..).zip(requests) {
        sh.out(&format!("rm -f go; berth submit --cores 0.25 {request} --shell '{GATE}'"));
        until("a sample has measured it", || {
            let worker = sh.run("berth worker info 1 --json").stdout;
            let task = &serde_json::from_str::<Value>(&worker).unwrap_or_default()["use"]["tasks"][0];
            task["job"] == job && task["threads"].as_u64() > Some(0)
        });
        sh.out(&format!("touch go; berth job wait {job}"));
        let gpus = &sh.json(&format!("berth report {job} --json"))["gpu_hours"];
        let [used, idle] =
            ["used", "idle"].map(|part| gpus[part].as_f64().unwrap() / gpus["total"].as_f64().unwrap());
        assert!((used - share).abs() < 0.01 && (used + idle - 1.0).abs() < 0.01, "{request}: {gpus}");
    }
}

#[test]
fn measured_use_is_that_of_the_task_list() {
    let sh = Shell::new();
    let burn = "i=0; while [ $i -lt 50000 ]; do i=$((i+1)); done; sleep 1; [ {task} != 3 ]";
    sh.run(&format!("berth run --dir .berth {FOUR} --cores 2 --array 1-3 --shell '{burn}'")).exits(1);
    let (report, [wall, cpu]) = (report(&sh, ""), ["wall_s", "cpu_s"].map(|field| sh.tasks(1, field)));
    let of = |column: &Value, task: usize| column[task].as_f64().unwrap();
    let (used, held) = (of(&cpu, 0) + of(&cpu, 1), 2.0 * (of(&wall, 0) + of(&wall, 1)));
    for (part, expected) in [("used", used), ("idle", held - used), ("failed", 2.0 * of(&wall, 2))] {
        assert!(expected > 0.0 && (seconds(&report, part) - expected).abs() < 1e-6, "{part} {report:#}");
    }
    assert_eq!(report["jobs"][0]["fit"]["cores"], 1.0);
}

#[test]
fn running_lost_cancelled_and_forgotten_attempts_keep_their_time() {
    let sh = Shell::new();
    let (server, worker) = (sh.server(), sh.worker(FOUR));
    assert_eq!(report(&sh, "")["jobs"], json!([]));
    sh.out(&format!("berth submit --cores 2 --shell '{GATE}'"));
    await_running_for(&sh, "", 6.0);
    signal(worker.inner(), Signal::SIGKILL);
    sh.await_count(1, "waiting", 1);
    until("the lost attempt has its time", || seconds(&report(&sh, ""), "cut_off") > 1.0);

    let _worker = sh.worker(FOUR);
    await_running_for(&sh, "", 0.5);
    sh.out("berth job cancel 1 && berth job wait 1; berth worker stop all");
    let before = report(&sh, "");
    assert!(seconds(&before, "cancelled") > 0.0 && seconds(&before, "running") == 0.0, "{before:#}");
    sh.out("berth job forget 1");
    server.stop_with(Signal::SIGTERM).exits(0);
    sh.out("berth server salvage");
    let after = report(&sh, "");
    assert_eq!(after["jobs"], json!([]));
    assert!(sh.out("berth report").contains("without the work of forgotten jobs"));
    assert!((seconds(&after, "forgotten") - seconds(&before["jobs"][0], "total")).abs() < 1e-6);
    assert!((seconds(&after, "unassigned") - seconds(&before, "unassigned")).abs() < 0.01);
}

#[test]
fn the_time_after_a_kill_is_not_counted() {
    let sh = Shell::new();
    let run = sh.start(&format!("berth run --dir .berth {FOUR} --shell 'echo >> started; {GATE}'"));
    sh.await_lines("started", 1);
    await_running_for(&sh, "", 3.0);
    run.stop_with(Signal::SIGKILL);
    let killed = report(&sh, "");
    assert!(seconds(&killed, "cut_off") > 0.0 && seconds(&killed, "running") == 0.0, "{killed:#}");

    sh.write("go", "").out(&format!("berth run --dir .berth {FOUR}"));
    let resumed = report(&sh, "");
    assert_eq!(resumed["workers"][0], killed["workers"][0]);
    assert_eq!(resumed["attempts"], 2);
}

#[test]
fn a_killed_server_leaves_what_it_knew() {
    let sh = Shell::new();
    let (server, _worker) = (sh.server(), sh.worker(FOUR));
    sh.out(&format!("berth submit --shell '{GATE}'"));
    await_running_for(&sh, "", 3.0);
    server.stop_with(Signal::SIGKILL);
    let known = report(&sh, "");
    assert!(seconds(&known, "running") > 0.0);
    assert_eq!(report(&sh, ""), known);
}

#[test]
fn a_task_with_ranks_is_divided_among_its_workers() {
    let sh = Shell::new();
    let _processes = (sh.server(), sh.worker(FOUR), sh.worker(FOUR));
    sh.out("berth submit --wait --launcher none --ranks 5 --ranks-per-node 4 -- sleep 0.2");
    report(&sh, "");
    let (workers, wall_s) =
        (&sh.json("berth report 1 --json")["workers"], sh.tasks(1, "wall_s")[0].as_f64().unwrap());
    let mut cores = [0, 1].map(|worker| (seconds(&workers[worker], "total") / wall_s * 100.0).round() as u64);
    cores.sort();
    assert_eq!(cores, [100, 400]);
}

#[test]
fn many_attempts_and_workers_make_a_small_page() {
    let sh = Shell::new();
    known_run(&sh, FOUR)
        .execute_batch(&format!(
            "CREATE TEMP TABLE n AS WITH RECURSIVE n(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM n LIMIT 30000) SELECT n FROM n;
             INSERT INTO workers SELECT n, host, started_ms, ended_ms, record FROM workers, n WHERE n <= 1500;
             INSERT INTO attempts (job, idx, attempt, state, worker, started_ms, outcome, exit_code, wall_us, cpu_us, cores_held, gpus_held, nodes)
                 SELECT 1, n % 8, n, 'waiting', 2 + n % 1499, {HOUR_MS} + n * 1000, 'exited', n % 2, 360e6, 36e6, 1, 0, 1 FROM n"
        ))
        .unwrap();
    let report = report(&sh, "--html page.html");
    assert_eq!((&report["attempts"], hours(&report, "failed").round()), (&json!(30_008), 1500.0));
    let page = sh.out("cat page.html");
    assert!(page.len() < 500_000 && page.contains("1489–1500"), "{}", page.len());
}

#[test]
fn steps_beyond_the_largest_are_added_up() {
    let sh = Shell::new();
    let table = |step| format!("[[task]]\nname = 's{step}'\ncommand = ['true']\n");
    sh.write("flow.toml", (0..2100).map(table).collect::<String>());
    sh.out(&format!("berth run --dir .berth {FOUR} --workflow flow.toml"));
    let report = report(&sh, "");
    assert_eq!(
        (report["jobs"].as_array().unwrap().len(), &report["other_jobs"]["count"]),
        (1000, &json!(1100))
    );
    assert!(sh.out("berth report").contains("2,088 smaller"));
}

#[test]
fn names_stay_text_on_the_page_and_in_the_terminal() {
    let sh = Shell::new();
    sh.out(&format!(r#"berth run --dir '<u>"' {FOUR} --name $'<script>&"\e[2J' -- true"#));
    let page = sh.out(r#"berth report --dir '<u>"' --html page.html && cat page.html"#);
    assert!(page.contains(r"&lt;script&gt;&amp;&quot;\u{1b}[2J") && page.contains("&lt;u&gt;&quot;"));
    for foreign in ["<script", "<u>", "\x1b", "src=", "href=", "url(", "NaN"] {
        assert!(!page.contains(foreign), "{foreign}");
    }
    assert!(sh.out(r#"berth report --dir '<u>"'"#).contains(r#"<script>&"\u{1b}[2J"#));
    sh.refuses(r#"berth report --dir '<u>"' --html no/page.html"#, "cannot write no/page.html");
}

#[test]
fn csv_has_the_fields_of_json_and_no_formulas() {
    let sh = Shell::new();
    sh.out(&format!("berth run --dir .berth {FOUR} --cores 2 --array 1-5 -- true"));
    let hostile = ["=1+1", "+1", " -1", "@A1", "a,\"b\"\n\x1b[2J"];
    let db = rusqlite::Connection::open(sh.path(".berth/berth.db")).unwrap();
    for (text, index) in hostile.iter().zip(0..) {
        let sql = "UPDATE attempts SET outcome = 'could_not_start', error = ?, cpus = '0-1' WHERE idx = ?";
        db.execute(sql, (text, index)).unwrap();
    }
    drop(db);
    let text = sh.out("berth task list --csv");
    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let header: Vec<String> = reader.headers().unwrap().iter().map(String::from).collect();
    assert!(header.iter().eq(sh.json("berth task list --json")[0].as_object().unwrap().keys()));
    let rows: Vec<_> = reader.records().map(Result::unwrap).collect();
    let field = |name: &str| {
        let column = header.iter().position(|known| known == name).unwrap();
        rows.iter().map(|row| &row[column]).collect::<Vec<_>>()
    };
    assert_eq!(field("error"), ["'=1+1", "'+1", "' -1", "'@A1", r#"a,"b"\n\u{1b}[2J"#]);
    assert_eq!(
        (field("task"), field("cpus")[0], field("signal")[0]),
        (vec!["1", "2", "3", "4", "5"], "0 1", "")
    );
    assert_eq!(sh.out("berth task list --csv --state running"), header.join(",") + "\n");
    sh.refuses("berth task list --csv --json", "only one of --csv and --json");
}

#[test]
fn requests_that_were_changed_are_not_judged() {
    let sh = Shell::new();
    let _instance = (sh.server(), sh.worker(FOUR));
    sh.run(&format!("berth submit --time-limit 200ms --wait --shell '{GATE}'")).exits(1);
    assert!(sh.out("berth report").contains("needed more than --time-limit"));
    sh.out("touch go; berth job retry 1 --time-limit 10m --cores 2 && berth job wait 1");
    let text = sh.out("berth report");
    assert!(text.contains("1 attempt timed out; its requests were changed later"), "{text}");
    assert!(!text.contains("--time-limit") && !text.contains("would fit"), "{text}");
}

#[test]
fn points_that_were_added_share_their_jobs_row_and_tiny_peaks_give_no_tiny_request() {
    let sh = Shell::new();
    sh.out(&format!(
        "for a in 1 1,2 1,2,3; do berth run {FOUR} --dir .berth --sweep a=$a -- true {{a}}; done"
    ));
    assert_eq!(column(&report(&sh, "")["jobs"], "attempts"), json!([3]));
    assert!(sh.out("berth report").contains("--mem 16M"));
}
