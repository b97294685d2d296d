use std::time::{Duration, SystemTime, UNIX_EPOCH};

use berth_batch::{Limit, detect};

use crate::site::*;

const AS_JSON: &str = "-f -F json 7.head";
const AS_TEXT: &str = "-f 7.head";

fn site(answers: &[(&str, &str)]) -> Site {
    let site = Site::new(&[("PBS_JOBID", "7.head"), ("PBS_ENVIRONMENT", "PBS_BATCH"), ("TZ", "AAA-2")]);
    site.answers("qstat", answers);
    site
}

fn json(used: &str) -> String {
    format!(
        r#"{{"pbs_version": "22", "Jobs": {{"7.head.example.org": {{"job_state": "R",
            "resources_used": {{"cput": "43:02:47", "walltime": "{used}", "ncpus": 4}},
            "Resource_List": {{"walltime": "120:00:00", "cput": "200:00:00"}}}}}}}}"#
    )
}

fn text(lines: &[&str]) -> String {
    format!("Job Id: 7.head\n    job_state = R\n    {}\n\n", lines.join("\n    "))
}

/// A start `ago_s` before now, in seconds and as a date in the site's zone.
fn started(ago_s: u64) -> (u64, String) {
    let unix_s = UNIX_EPOCH.elapsed().unwrap().as_secs() - ago_s;
    let local = jiff::Timestamp::from_second(unix_s as i64 + 2 * 3600).unwrap();
    (unix_s, local.strftime("%a %b %e %H:%M:%S %Y").to_string())
}

#[test]
fn json_gives_limits_and_use() {
    let reading = site(&[(AS_JSON, &json("43:22:30"))]).read_with_left(432_000 - 156_150);
    assert_eq!(
        (reading.lifetime, reading.cpu_limit, reading.cpu_used),
        (seconds(432_000), seconds(720_000), seconds(154_967))
    );
}

#[test]
fn text_stands_in_for_broken_or_missing_json() {
    let wrapped = text(&[
        "resources_used.walltime = 20:00.5",
        "Resource_List.wall\n\ttime = 01:0\n        0:00.5",
        "Variable_List = A=1,\n\tResource_List.walltime = 5",
    ]);
    site(&[(AS_TEXT, &wrapped)]).read_with_left(2400);
    site(&[(AS_JSON, r#"{"Jobs": {"7": {"x": "\q"#), (AS_TEXT, &wrapped)]).read_with_left(2400);
}

#[test]
fn broken_output_is_an_error() {
    assert_fails(site(&[(AS_JSON, &json("1:00")[..90])]).read(), "qstat printed broken JSON");
    assert_fails(site(&[(AS_JSON, "{}"), (AS_TEXT, "")]).read(), "does not list the job");
    assert_fails(site(&[(AS_TEXT, "Job Id: 7.head\n    Job_Name = x\n")]).read(), "incomplete");
    assert_fails(site(&[(AS_JSON, &json("soon"))]).read(), "resources_used.walltime");
}

#[test]
fn a_missing_limit_is_no_limit() {
    let reading = site(&[(AS_TEXT, &text(&["resources_used.walltime = 00:20:00"]))]).read().unwrap();
    assert_eq!((reading.end, reading.cpu_limit), (Limit::Unlimited, None));
}

#[test]
fn lagging_use_does_not_move_the_end_but_a_new_limit_does() {
    let site = site(&[(AS_JSON, &json("00:20:00"))]);
    let job = site.job();
    let first = end(&job.read(PATIENCE).unwrap());
    assert_eq!(end(&job.clone().read(PATIENCE).unwrap()), first);
    site.answers("qstat", &[(AS_JSON, &json("00:20:00").replace("120:", "121:"))]);
    assert_eq!(end(&job.read(PATIENCE).unwrap()), first + Duration::from_secs(3600));
}

#[test]
fn the_start_date_corrects_lagging_or_absent_use() {
    let (start_s, date) = started(1300);
    for used in ["resources_used.walltime = 00:20:00", "queue = main"] {
        let output = text(&[used, "Resource_List.walltime = 01:00:00", &format!("stime = {date}")]);
        assert_eq!(site(&[(AS_TEXT, &output)]).read().unwrap().end, at(start_s + 3600));
    }
}

#[test]
fn a_start_date_far_from_the_use_is_ignored() {
    let lines = [
        "resources_used.walltime = 20:00",
        "Resource_List.walltime = 3600",
        "stime = Mon Mar  2 09:15:00 2020",
    ];
    site(&[(AS_TEXT, &text(&lines))]).read_with_left(2400);
}

#[test]
fn torque_gives_the_time_remaining() {
    let limit = "Resource_List.walltime = 01:00:00";
    let mut site = site(&[(
        AS_TEXT,
        &text(&[limit, "resources_used.walltime = 00:01:00", "Walltime.Remaining = 3500"]),
    )]);
    site.set("PBS_NP", "4");
    site.read_with_left(3500);

    let (start_s, _) = started(3700);
    site.answers(
        "qstat",
        &[(AS_TEXT, &text(&[limit, &format!("start_time = {start_s}"), "Walltime.Remaining = -100"]))],
    );
    assert_eq!(site.read().unwrap().end, at(start_s + 3600));
}

#[test]
fn the_first_guess_holds_still() {
    let mut site = site(&[]);
    assert_eq!(site.job().first_guess(), None);
    site.set("PBS_WALLTIME", "600");
    let (before, job) = (SystemTime::now(), site.job());
    let guess = job.first_guess().unwrap();
    assert!((before..=SystemTime::now()).contains(&(end(&guess) - Duration::from_secs(600))));
    assert_eq!(job.first_guess(), Some(guess));
}

#[test]
fn pbsdsh_starts_one_copy_for_each_distinct_host() {
    let mut site = site(&[]);
    assert_fails(site.job().nodes(), "PBS_NODEFILE is not set");
    site.set_to_file("PBS_NODEFILE", "n2\nn2\nn1\nn2\n\n");
    site.script("pbsdsh", "");
    assert_eq!(site.job().nodes().unwrap(), ["n2", "n1"]);
    assert_eq!(site.launcher_lines(&["work", "-x"]), ["pbsdsh -n 0 -- work -x", "pbsdsh -n 2 -- work -x"]);
    site.set("PBS_VERSION", "TORQUE-6.1.3");
    assert_eq!(site.launcher_lines(&["work", "-x"]), ["pbsdsh -u -- work -x"]);
}

#[test]
fn a_task_of_pbsdsh_is_a_step() {
    for (node, task, is_step) in [("0", "1", false), ("0", "0000000A", true), ("1", "1", true)] {
        let site = Site::new(&[("PBS_JOBID", "7"), ("PBS_NODENUM", node), ("PBS_TASKNUM", task)]);
        assert_eq!(site.job().is_inside_step(), is_step);
    }
}

#[test]
fn durations_are_read_back_and_noise_never_panics() {
    let lifetime = |text: String| {
        let variables = [("PBS_JOBID".into(), "7".into()), ("PBS_WALLTIME".into(), text)].into();
        detect(&variables)[0].first_guess().and_then(|guess| guess.lifetime)
    };
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..5000 {
        let total = random.u64(1..10_000_000);
        assert_eq!(lifetime(total.to_string()), seconds(total));
        assert_eq!(lifetime(format!("{}:{:02}", total / 60, total % 60)), seconds(total));
        assert_eq!(
            lifetime(format!("{:02}:{:02}:{:02}", total / 3600, total / 60 % 60, total % 60)),
            seconds(total)
        );

        let letters: Vec<char> = "0199999::.-+eƒ ".chars().collect();
        let noise: String = (0..random.usize(..30)).map(|_| *random.choice(&letters).unwrap()).collect();
        if lifetime(noise.clone()).is_some() {
            assert!(!noise.contains(['-', '+', 'e', 'ƒ', ' ']) && !noise.contains("::"), "{noise}");
        }
    }
}
