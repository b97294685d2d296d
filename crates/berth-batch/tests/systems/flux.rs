use std::time::SystemTime;

use berth_batch::Limit;

use crate::site::*;

fn site(arguments: &str, output: &str) -> Site {
    let site = Site::new(&[("FLUX_URI", "local:///run/flux")]);
    site.answers("flux", &[(arguments, output)]);
    site
}

#[test]
fn the_time_left_is_seconds_or_the_largest_number() {
    site("job timeleft", "1799\n").read_with_left(1799);
    site("job timeleft", "0\n").read_with_left(0);
    assert_eq!(site("job timeleft", "4294967295\n").read().unwrap().end, Limit::Unlimited);
    for output in ["", "-5", "inf", "30m"] {
        assert_fails(site("job timeleft", output).read(), "cannot understand the time left");
    }
}

#[test]
fn only_a_changed_limit_moves_the_end() {
    let site = site("", "");
    let job = site.job();
    let end_with = |left| {
        site.answers("flux", &[("job timeleft", left)]);
        end(&job.read(PATIENCE).unwrap())
    };
    let first = end_with("600");
    assert_eq!(end_with("601"), first);
    assert!(end_with("1200").duration_since(first).unwrap().as_secs() >= 600);
    let expired = end_with("0");
    assert!(expired <= SystemTime::now());
    assert_eq!(end_with("0"), expired);
}

#[test]
fn flux_exec_reaches_one_broker_on_each_host() {
    let padded = site("getattr hostlist", "n[005,4,11-12]\n");
    assert_eq!(padded.job().nodes().unwrap(), ["n005", "n004", "n011", "n012"]);
    assert_eq!(padded.launcher_lines(&["work", "-x"]), ["flux exec -r all work -x"]);
    assert_eq!(site("getattr hostlist", "n[10,10,9,9]").job().nodes().unwrap(), ["n10", "n9"]);
    assert_eq!(site("getattr hostlist", "n[1,1,2,2]").launcher_lines(&["work"]), ["flux exec -r 0,2 work"]);
}

#[test]
fn a_task_of_flux_run_has_only_its_jobs_nodes() {
    let mut site = site("hostlist local", "n[3-4]\n");
    assert!(!site.job().is_inside_step());
    site.set("FLUX_JOB_ID", "ƒD2e73NP");
    assert!(site.job().is_inside_step());
    assert_eq!(site.job().nodes().unwrap(), ["n3", "n4"]);
    assert_fails(site.launchers(&["work"]), "outside this job");
}
