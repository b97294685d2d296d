use berth_batch::Limit;

use crate::site::*;

fn site(files: &[(&str, &str)]) -> Site {
    let mut site = Site::new(&[]);
    for (variable, folder) in [("JOBFEATURES", "job"), ("MACHINEFEATURES", "machine")] {
        std::fs::create_dir(site.path(folder)).unwrap();
        site.set(variable, &site.path(folder).to_string_lossy());
    }
    for (name, value) in files {
        site.file(name, &format!("{value}\n"));
    }
    site
}

#[test]
fn the_earliest_end_holds_and_may_appear_during_the_job() {
    let site = site(&[
        ("job/job_id", "4711.site"),
        ("job/jobstart_secs", "1790000000"),
        ("job/wall_limit_secs", "3600"),
        ("job/cpu_limit_secs", "7200"),
        ("machine/shutdowntime", "-1"),
    ]);
    let job = site.job();
    let reading = job.read(PATIENCE).unwrap();
    assert_eq!(job.id, "4711.site");
    assert_eq!(
        (reading.end, reading.lifetime, reading.cpu_limit),
        (at(1_790_003_600), seconds(3600), seconds(7200))
    );
    site.file("job/shutdowntime_job", "1790002000.0");
    assert_eq!(job.read(PATIENCE).unwrap().end, at(1_790_002_000));
    site.file("machine/shutdowntime", "1790001000");
    assert_eq!(job.read(PATIENCE).unwrap().end, at(1_790_001_000));
}

#[test]
fn power_is_per_core_and_the_jobs_comes_first() {
    let power = |files: &[_]| site(files).read().unwrap().power;
    let machine = [("machine/hs06", "640"), ("machine/total_cpu", "64")];
    assert_eq!(power(&machine), Some(10.0));
    assert_eq!(
        power(&[machine[0], machine[1], ("job/hs06_job", "100"), ("job/allocated_cpu", "8")]),
        Some(12.5)
    );
    assert_eq!(power(&[("job/hs06_job", "100"), ("job/allocated_CPU", "4")]), Some(25.0));
    assert_eq!(power(&[("job/hs06_job", "100"), ("job/allocated_cpu", "0")]), None);
}

#[test]
fn empty_folders_say_nothing() {
    assert_eq!(site(&[]).read().unwrap().end, Limit::Unknown);
}

#[test]
fn urls_missing_folders_and_broken_values_are_errors() {
    assert_fails(
        Site::new(&[("JOBFEATURES", "https://features.invalid/job")]).read(),
        "a URL, which is unsupported",
    );
    assert_fails(Site::new(&[("MACHINEFEATURES", "/no/such/folder")]).read(), "not a folder");
    assert_fails(site(&[("job/wall_limit_secs", "a day")]).read(), "wall_limit_secs");
    assert_fails(site(&[]).launchers(&["work"]), "mjf has no launcher");
}
