use berth_batch::Limit;

use crate::site::*;

const ASK: &str = "-json -o jobid stat run_time runtimelimit cpu_used 7";
const HOST_HEADINGS: &str = "HOST_NAME type model cpuf ncpus maxmem maxswp server RESOURCES";

fn site(run_time: &str, limit: &str, cpu_used: &str) -> Site {
    let site = Site::new(&[("LSB_JOBID", "7"), ("LSB_QUEUE", "normal"), ("LSB_MCPU_HOSTS", "n1 16 n2 16 ")]);
    let record = format!(
        r#""JOBID":"7","STAT":"RUN","RUN_TIME":"{run_time}","RUNTIMELIMIT":"{limit}","CPU_USED":"{cpu_used}""#
    );
    site.answers("bjobs", &[(ASK, &format!(r#"{{"COMMAND":"bjobs","JOBS":1,"RECORDS":[{{{record}}}]}}"#))]);
    let row = |host, factor| format!("{HOST_HEADINGS}\n{host} X86_64 Fast {factor} 16 64G 2G Yes (mg)\n");
    site.answers("lshosts", &[("-w n1", &row("n1.example.org", "2.5")), ("-w hostA", &row("hostA", "5.0"))]);
    site.answers("lsinfo", &[("-m", "MODEL_NAME CPU_FACTOR ARCHITECTURE\nFast 2.50 x6\nRef 1.00\n")]);
    site
}

fn queue(site: &Site, limits: &str) {
    site.answers(
        "bqueues",
        &[("-l normal", &format!("QUEUE: normal\n  -- No RUNLIMIT to speak of\n\n{limits}\n"))],
    );
}

#[test]
fn the_jobs_limit_is_in_minutes_or_on_a_clock() {
    for (run_time, limit, cpu_used) in [
        ("900 second(s)", "120.0", "75.0 second(s)"),
        ("00:15:00", "02:00:00", "00:01:15"),
        ("900 second(s)", "120.0/n1", "0:1:15.00"),
    ] {
        let reading = site(run_time, limit, cpu_used).read_with_left(6300);
        assert_eq!((reading.lifetime, reading.cpu_used), (seconds(7200), seconds(75)));
    }
}

#[test]
fn a_limit_for_another_host_is_scaled_unless_limits_are_absolute() {
    let site = site("0 second(s)", "120.0/hostA", "-");
    site.read_with_left(14_400);
    site.answers("bparams", &[("-a", "\tMBD_SLEEP_TIME = 10\n\tABS_RUNLIMIT = Y\n")]);
    site.read_with_left(7200);
}

#[test]
fn the_queue_gives_the_limits_that_the_job_lacks() {
    let site = site("-", "", "");
    for limits in [
        " CPULIMIT\n 10080.0 min of Ref\n\n RUNLIMIT\n 30240.0 min of Ref",
        " CPULIMIT             RUNLIMIT\n 10080.0 min of Ref   30240.0 min of Ref",
        "DEFAULT LIMITS:\n RUNLIMIT\n 12096.0 min\n\nMAXIMUM LIMITS:\n CPULIMIT\n 4032.0 min\n RUNLIMIT\n 99999.0 min",
    ] {
        queue(&site, limits);
        let reading = site.read_with_left(725_760);
        assert_eq!((reading.cpu_limit, reading.cpu_used), (seconds(241_920), None));
    }
    queue(&site, "");
    assert_eq!(site.read().unwrap().end, Limit::Unlimited);
}

#[test]
fn a_second_reading_gives_the_same_end() {
    let job_site = site("900 second(s)", "120.0", "-");
    let job = job_site.job();
    assert_eq!(job.read(PATIENCE).unwrap().end, job.read(PATIENCE).unwrap().end);
}

#[test]
fn broken_output_is_an_error() {
    assert_fails(site("-", "-", "-").read(), "bqueues is not on the PATH");
    assert_fails(site("-", "long", "-").read(), "RUNTIMELIMIT");
    assert_fails(site("-", "10.0/Other", "-").read(), "no CPU factor for Other");
    let site = site("-", "-", "-");
    queue(&site, " RUNLIMIT\n long");
    assert_fails(site.read(), "RUNLIMIT from bqueues");
    for (output, words) in [
        (r#"{"RECORDS":[{"#, "broken JSON"),
        (r#"{"RECORDS":[]}"#, "does not list job 7"),
        (r#"{"RECORDS":[3]}"#, "gives no RUN_TIME"),
        (r#"{"RECORDS":[{"JOBID":"7","ERROR":"Job <7> is not found"}]}"#, "is not found"),
    ] {
        site.answers("bjobs", &[(ASK, output)]);
        assert_fails(site.read(), words);
    }
}

#[test]
fn a_launch_node_is_left_out_and_an_ordinary_single_slot_is_not() {
    let nodes = |variables: &[_]| Site::new(&[&[("LSB_JOBID", "7")], variables].concat()).job().nodes();
    assert_eq!(nodes(&[("LSB_MCPU_HOSTS", "batch3 1 n1 42 n2 42")]).unwrap(), ["n1", "n2"]);
    assert_eq!(nodes(&[("LSB_MCPU_HOSTS", "n0 1 n1 40"), ("CSM_ALLOCATION_ID", "5")]).unwrap(), ["n1"]);
    assert_eq!(nodes(&[("LSB_MCPU_HOSTS", "n0 1 n1 8")]).unwrap(), ["n0", "n1"]);
    assert_eq!(nodes(&[("LSB_MCPU_HOSTS", "batch1 1 batch2 1")]).unwrap(), ["batch1", "batch2"]);
    assert_eq!(nodes(&[("LSB_HOSTS", "login1 n1 n1 n2 n1")]).unwrap(), ["n1", "n2"]);
    assert_fails(nodes(&[("LSB_MCPU_HOSTS", "n1 n2")]), "cannot understand the hosts");

    let mut site = Site::new(&[("LSB_JOBID", "7")]);
    site.set_to_file("LSB_DJOB_HOSTFILE", "n1\nn1\nn2\n");
    assert_eq!(site.job().nodes().unwrap(), ["n1", "n2"]);
}

#[test]
fn words_survive_the_shell_of_blaunch() {
    let site = site("-", "-", "-");
    site.script("blaunch", r#"echo "$1 $2"; shift 2; sh -c "$*""#);
    let outputs: Vec<_> = site.launchers(&AWKWARD).unwrap().iter_mut().map(printed).collect();
    assert_eq!(outputs, [format!("-z n1 n2\n{AWKWARD_PRINTED}")]);
}
