//! The answers are cut down from those of Grid Engine 8.1.9.

use std::fs::File;
use std::time::{Duration, UNIX_EPOCH};

use berth_batch::Limit;

use crate::site::*;

/// The listing's 12/25/2025 22:11:47, in UTC.
const START_S: u64 = 1_766_700_707;

const LISTING: &str = "\
job-ID  prior   name       user         state submit/start at     queue                          slots ja-task-ID
-----------------------------------------------------------------------------------------------------------------
      1 0.75000 j.sh       ada          r     12/25/2025 20:00:00 all.q@n1                           3
      7 0.25000 j.sh       ada          r     12/25/2025 22:11:47 all.q@n1                           1 1
      7 0.25000 j.sh       ada          r     12/25/2025 22:12:47 all.q@n1                           1 3
";

fn details(requests: &str) -> String {
    format!(
        "==============================================================
job_number:                 7
submission_time:            Thu Dec 25 22:11:46 2025
{requests}
parallel environment:  smp range: 3
usage         1:            cpu=00:00:03, mem=0.00271 GB s, io=0.00166 GB, vmem=5.934M, maxvmem=15.641M
usage    3:                 cpu=1:00:12:30, mem=1.20000 GBs, io=0.10000, vmem=1.1G, maxvmem=1.2G
scheduling info:            There are no messages available
"
    )
}

fn site(requests: &str, [s_rt, h_rt, s_cpu]: [&str; 3]) -> Site {
    let site = Site::new(&[
        ("JOB_ID", "7"),
        ("SGE_TASK_ID", "undefined"),
        ("QUEUE", "all.q"),
        ("HOSTNAME", "n1"),
        ("NSLOTS", "3"),
        ("USER", "ada"),
        ("TZ", "UTC0"),
    ]);
    let requests =
        if requests.is_empty() { String::new() } else { format!("hard resource_list:         {requests}") };
    site.answers("qstat", &[("-j 7", &details(&requests)), ("-s r -u ada", LISTING)]);
    let queue = format!("qname   all.q\ns_rt    {s_rt}\nh_rt    {h_rt}\ns_cpu   {s_cpu}\nh_cpu   INFINITY\n");
    site.answers("qconf", &[("-sq all.q@n1", &queue)]);
    site
}

const OPEN_QUEUE: [&str; 3] = ["INFINITY"; 3];

fn spool(site: &mut Site, folder: &str, written_s: u64) {
    let config = File::options().write(true).open(site.file(&format!("{folder}/config"), "")).unwrap();
    config.set_modified(UNIX_EPOCH + Duration::from_secs(written_s)).unwrap();
    site.set("SGE_JOB_SPOOL_DIR", &site.path(folder).to_string_lossy());
}

#[test]
fn the_lowest_of_the_jobs_and_the_queues_limits_holds() {
    for (requests, queue, wall_s, cpu_limit) in [
        ("h_cpu=50,h_rt=18", OPEN_QUEUE, 18, seconds(150)),
        ("h_rt=16,s_rt=10", OPEN_QUEUE, 10, None),
        ("h_rt=7200,s_cpu=6000,h_vmem=4G", ["1::1", "INFINITY", "9000"], 3601, seconds(18_000)),
        ("", ["INFINITY", "0:0:14", "100"], 14, seconds(300)),
    ] {
        let reading = site(requests, queue).read().unwrap();
        assert_eq!((reading.end, reading.lifetime), (at(START_S + wall_s), seconds(wall_s)));
        assert_eq!((reading.cpu_limit, reading.cpu_used), (cpu_limit, seconds(3)));
    }
    assert_eq!(site("", OPEN_QUEUE).read().unwrap().end, Limit::Unlimited);
}

#[test]
fn an_array_task_has_its_own_start_and_use() {
    let mut site = site("h_rt=3601", OPEN_QUEUE);
    site.set("SGE_TASK_ID", "3");
    let reading = site.read().unwrap();
    assert_eq!((reading.end, reading.cpu_used), (at(START_S + 60 + 3601), seconds(87_150)));
}

#[test]
fn weighted_use_is_turned_back_into_seconds() {
    let site = site("h_rt=18", OPEN_QUEUE);
    site.answers("qconf", &[("-se n1", "load_scaling          NONE\nusage_scaling         cpu=2.000000\n")]);
    assert_eq!(site.read().unwrap().cpu_used, Some(Duration::from_millis(1500)));
}

#[test]
fn the_spool_folder_dates_the_job_but_not_from_inside_a_qrsh_task() {
    let mut site = site("h_rt=18", OPEN_QUEUE);
    spool(&mut site, "active_jobs/7.1", START_S + 1);
    assert_eq!((site.read().unwrap().end, site.job().is_inside_step()), (at(START_S + 19), false));
    spool(&mut site, "active_jobs/7.1/2.n1", START_S + 5);
    assert_eq!((site.read().unwrap().end, site.job().is_inside_step()), (at(START_S + 18), true));
}

#[test]
fn without_a_start_the_end_holds_still_and_the_source_says_so() {
    let site = site("", OPEN_QUEUE);
    site.answers("qstat", &[("-j 7", &details("hard resource_list: h_rt=600"))]);
    assert!(site.read_with_left(600).source.contains("start unknown"));
    let job = site.job();
    assert_eq!(job.read(PATIENCE).unwrap().end, job.read(PATIENCE).unwrap().end);
}

#[test]
fn broken_output_is_an_error() {
    assert_fails(site("h_rt=1:30", OPEN_QUEUE).read(), "h_rt from qstat");
    assert_fails(site("", ["INFINITY", "2:00:00,[n1=0:0:14]", "INFINITY"]).read(), "h_rt from qconf");
    let site = site("", OPEN_QUEUE);
    site.script("qconf", "exit 1");
    assert_fails(site.read(), "qconf failed");
    site.answers("qstat", &[("-j 7", "Following jobs do not exist: \n7\n")]);
    assert_fails(site.read(), "does not list job 7");
}

#[test]
fn the_first_host_runs_its_copy_directly_and_the_others_through_qrsh() {
    let mut site = site("", OPEN_QUEUE);
    assert_eq!(site.launcher_lines(&["work", "-x"]), ["work -x"]);
    site.set_to_file(
        "PE_HOSTFILE",
        "n1 8 all.q@n1 UNDEFINED\nn2 2 all.q@n2 0,0:0,1\nn1 1 big.q@n1 UNDEFINED\n",
    );
    site.script("qrsh", r#"echo "$1 $2 $3 $4"; shift 4; sh -c "$*""#);
    assert_eq!(site.job().nodes().unwrap(), ["n1", "n2"]);
    let mut launchers = site.launchers(&AWKWARD).unwrap();
    assert_eq!((launchers.len(), launchers[0].get_program()), (2, "printf".as_ref()));
    assert_eq!(printed(&mut launchers[1]), format!("-inherit -nostdin -V n2\n{AWKWARD_PRINTED}"));
}
