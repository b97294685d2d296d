use berth_batch::Limit;

use crate::site::*;

fn site(limits: &str) -> Site {
    let mut site = Site::new(&[]);
    site.set_to_file(
        "_CONDOR_JOB_AD",
        &format!("ClusterId = 4711\nProcId = 0\nJobCurrentStartDate = 1790000000\n{limits}\n"),
    );
    site
}

#[test]
fn the_earliest_limit_in_the_ad_holds() {
    for (limits, end) in [
        ("MaxRuntime = 86400", at(1_790_086_400)),
        ("maxruntime = 86400\nAllowedJobDuration = 600", at(1_790_000_600)),
        ("AllowedExecuteDuration = 600\nJobCurrentStartExecutingDate = 1790000030", at(1_790_000_630)),
        ("AllowedExecuteDuration = 600\nJobCurrentStartExecutingDate = 1780000000", at(1_790_000_600)),
        ("MaxRuntime = undefined", Limit::Unknown),
        ("", Limit::Unknown),
    ] {
        assert_eq!(site(limits).read().unwrap().end, end, "{limits}");
    }
}

#[test]
fn htcondor_works_out_an_expression() {
    let site = site("MaxRuntime = ifThenElse(Long =?= true, 24 * 3600, 60)");
    assert_fails(site.read(), "is an expression, and condor_status is not on the PATH");
    let ask = format!("-ads {} -af MaxRuntime", site.variables["_CONDOR_JOB_AD"]);
    site.answers("condor_status", &[(&ask, "86400\n")]);
    assert_eq!(site.read().unwrap().lifetime, seconds(86_400));
    site.answers("condor_status", &[(&ask, "undefined\n")]);
    assert_eq!(site.read().unwrap().end, Limit::Unknown);
    site.answers("condor_status", &[(&ask, "error\n")]);
    assert_fails(site.read(), "MaxRuntime from condor_status");
}

#[test]
fn a_broken_ad_is_an_error() {
    let mut site = Site::new(&[("_CONDOR_JOB_AD", "/no/such/ad")]);
    assert_fails(site.read(), "does not exist");
    site.set_to_file("_CONDOR_JOB_AD", "");
    assert_fails(site.read(), "the job ad");
    site.set_to_file("_CONDOR_JOB_AD", "MaxRuntime = 60");
    assert_fails(site.read(), "no JobCurrentStartDate");
}

#[test]
fn a_job_has_this_node_and_no_launcher() {
    let site = site("");
    assert_eq!((site.job().system.name(), site.job().id.as_str()), ("htcondor", "4711.0"));
    assert_eq!(site.job().nodes().unwrap(), [nix::unistd::gethostname().unwrap().to_string_lossy()]);
    assert_fails(site.launchers(&["work"]), "htcondor has no launcher");
}
