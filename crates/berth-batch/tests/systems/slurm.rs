use berth_batch::Limit;

use crate::site::*;

fn site(output: &str) -> Site {
    let site = Site::new(&[("SLURM_JOB_ID", "7"), ("SLURM_JOB_NODELIST", "n[1-2],gpu7")]);
    site.answers("squeue", &[("-h -j 7 -o %A|%e|%l|%L", output)]);
    site
}

#[test]
fn the_end_time_is_trusted_over_the_time_left() {
    for (limit, limit_s) in [("0:57", 57), ("30:00", 1800), ("1:30:00", 5400), ("4-03:00:00", 356_400)] {
        let reading = site(&format!("7|1790000000|{limit}|0:58\n")).read().unwrap();
        assert_eq!(
            (reading.end, reading.lifetime, reading.cpu_limit),
            (at(1_790_000_000), seconds(limit_s), None)
        );
    }
}

#[test]
fn unlimited_is_not_zero_and_invalid_is_not_unlimited() {
    for (row, end) in [
        ("7|NONE|UNLIMITED|UNLIMITED", Limit::Unlimited),
        ("7|N/A|UNLIMITED|UNLIMITED", Limit::Unlimited),
        ("7|1700000000|1:00|INVALID", at(1_700_000_000)),
        ("7|N/A|1:00|INVALID", Limit::Unknown),
        ("7|Unknown|NOT_SET|NOT_SET", Limit::Unknown),
    ] {
        assert_eq!(site(row).read().unwrap().end, end, "{row}");
    }
}

#[test]
fn without_an_end_in_seconds_the_time_left_counts() {
    site("7|N/A|1-00:00:00|23:54:53").read_with_left(86_093);
    site("7|2026-03-01T14:05:09|10:00|5:00").read_with_left(300);
}

#[test]
fn an_array_task_picks_its_own_line() {
    let reading = site("70|1790000001|5:00|1:00\n7|1790000002|5:00|1:00\n8|N/A|5:00|5:00\n").read();
    assert_eq!(reading.unwrap().end, at(1_790_000_002));
}

#[test]
fn broken_output_is_an_error() {
    for output in ["", "8|1790000000|5:00|1:00", "7|1790000000", "\u{0}\u{fffd}"] {
        assert_fails(site(output).read(), "squeue does not list job 7");
    }
    for output in
        ["7|soon|5:00|1:00", "7|0|5:00|1:00", "7|99999999999999999999|5:00|1:00", "7|1790000000|5|1:00"]
    {
        assert_fails(site(output).read(), "cannot understand");
    }
}

#[test]
fn the_first_guess_comes_from_the_variables() {
    let mut site = site("");
    assert_eq!(site.job().first_guess(), None);
    site.set("SLURM_JOB_START_TIME", "1790000000");
    site.set("SLURM_JOB_END_TIME", "1790000600");
    let guess = site.job().first_guess().unwrap();
    assert_eq!((guess.end, guess.lifetime), (at(1_790_000_600), seconds(600)));
}

#[test]
fn only_a_numbered_step_is_a_step() {
    let mut site = site("");
    assert!(!site.job().is_inside_step());
    for (step, is_step) in
        [("0", true), ("12", true), ("4294967290", false), ("4294967292", false), ("-6", false)]
    {
        site.set("SLURM_STEP_ID", step);
        assert_eq!(site.job().is_inside_step(), is_step, "{step}");
    }
}

#[test]
fn one_srun_gives_each_node_one_whole_copy() {
    let mut site = site("");
    assert_fails(site.launchers(&["work"]), "srun is not on the PATH");
    assert_fails(site.launchers(&[]), "no command");
    site.script("srun", "env");
    let options = "--overlap --whole --nodes=3 --ntasks=3 --ntasks-per-node=1 --cpu-bind=none --no-kill";
    assert_eq!(
        site.launcher_lines(&["work", "-x"]),
        [format!("srun {options} --kill-on-bad-exit=0 --wait=0 --export=ALL work -x")]
    );

    for name in [
        "CPUS_PER_TASK",
        "TRES_PER_TASK",
        "NTASKS",
        "NTASKS_PER_NODE",
        "NPROCS",
        "CPU_BIND_LIST",
        "GPUS_PER_TASK",
    ] {
        site.set(&format!("SLURM_{name}"), "per-task");
    }
    site.set("SRUN_CPUS_PER_TASK", "per-task");
    let environment = printed(&mut site.launchers(&["work"]).unwrap()[0]);
    assert!(environment.contains("SLURM_JOB_ID=7\n") && !environment.contains("=per-task"));
}

#[test]
fn a_lone_colon_is_hidden_from_srun() {
    let site = site("");
    site.script("srun", r#"while [ "${1#--}" != "$1" ]; do shift; done; exec "$@""#);
    let mut srun = site.launchers(&["echo", "a", ":", "b"]).unwrap().remove(0);
    assert!(srun.get_args().all(|word| word != ":"));
    assert_eq!(printed(&mut srun), "a : b\n");
}

#[test]
fn any_printed_duration_is_read_back() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let longest_s = random.choice([3600, 86_400, 365 * 86_400]).unwrap();
        let total = random.u64(..longest_s);
        let text = match (total / 86_400, total / 3600 % 24, total / 60 % 60, total % 60) {
            (0, 0, m, s) => format!("{m}:{s:02}"),
            (0, h, m, s) => format!("{h}:{m:02}:{s:02}"),
            (d, h, m, s) => format!("{d}-{h:02}:{m:02}:{s:02}"),
        };
        assert_eq!(
            site(&format!("7|1790000000|{text}|{text}")).read().unwrap().lifetime,
            seconds(total),
            "{text}"
        );
    }
}
