//! Submitting, listing and cancelling, on what the real commands are documented to print.

use std::time::Duration;

use berth_batch::submit::{self, Submitter};
use berth_core::alloc::{Answer, Command, Ending, Script, Sought, Spec, Stage, System};

use crate::site::*;

fn spec(system: System, arguments: &str) -> Spec {
    let hour = Duration::from_secs(3600);
    Spec {
        system,
        tag: 7,
        lifetime: hour,
        max_nodes: 2,
        nodes_per_alloc: 1,
        backlog: 1,
        budget: None,
        max_wait: hour,
        idle_timeout: hour,
        start_timeout: hour,
        poll: hour,
        overrides: Default::default(),
        provides: Vec::new(),
        script: Script {
            arguments: arguments.split_whitespace().map(String::from).collect(),
            ..Script::default()
        },
    }
}

fn submitter(site: &Site) -> Submitter {
    Submitter::new(site.variables.clone(), site.path("berth"), site.path(""))
}

fn submit(site: &Site, spec: &Spec) -> Answer {
    submitter(site).execute(&Command::Submit(Box::new(submit::sample(spec))))
}

/// Each job is a name and, unless it was lost, an id.
fn list(site: &Site, system: System, jobs: &[(&str, &str)]) -> Result<Vec<(String, Stage, String)>, String> {
    let sought = |(name, job): &(&str, &str)| Sought {
        name: name.to_string(),
        job: Some(job.to_string()).filter(|job| !job.is_empty()),
    };
    match submitter(site).execute(&Command::List(system, jobs.iter().map(sought).collect())) {
        Answer::Listed(sightings) => {
            Ok(sightings.into_iter().map(|one| (one.job, one.stage, one.note)).collect())
        }
        other => Err(format!("{other:?}")),
    }
}

#[test]
fn arguments_that_conflict_are_refused_in_every_spelling() {
    let slurm = [
        "-N2",
        "-vN 2",
        "--nodes 2",
        "--job=x",
        "--time-m=5",
        "-t 5",
        "-n 4",
        "-Mother",
        "-vQ",
        "--quiet",
        "job.sh",
        "--exclusive job.sh",
        "-p a : -p b",
        "-p",
        "--",
    ];
    let pbs = [
        "-N x",
        "-Vh",
        "-lselect=2",
        "-l mem=1gb,walltime=5",
        "-W depend=afterok:1",
        "-l place=pack",
        "-q a@b",
        "job.sh",
        "-- ls",
        "-q",
    ];
    for (system, refused) in [(System::Slurm, &slurm[..]), (System::Pbs, &pbs[..])] {
        refused
            .iter()
            .for_each(|words| assert!(submit::check_arguments(&spec(system, words)).is_err(), "{words}"));
    }
    for (system, words) in [
        (
            System::Slurm,
            "-ptest -A Nodes --qos normal --ntasks-per-node=4 --wait-all-nodes=1 --exclusive --no-kill -vv --mem 0",
        ),
        (System::Pbs, "-V -qNorth -A proj -l filesystems=home:eagle,place=scatter:excl -W group_list=x"),
    ] {
        assert_eq!(submit::check_arguments(&spec(system, words)), Ok(()));
    }
    for chunk in ["ncpus=2+3:ncpus=1", "4:ncpus=2", "ncpus=2\n#PBS -h", ""] {
        let mut spec = spec(System::Pbs, "");
        spec.script.chunk = Some(chunk.into());
        assert_fails(submit::check_arguments(&spec), "--chunk");
    }
}

#[test]
fn a_conflict_is_found_among_any_other_arguments_and_no_words_cause_a_panic() {
    let slurm = (
        System::Slurm,
        &["-p time", "-pN", "--account=--nodes", "--qos N", "--exclusive", "-vk", "-vA é", "--nice=5"][..],
        &["-N2", "-kt 5", "--time 5", "--dep=singleton", "--wrap=ls", "job.sh"][..],
    );
    let pbs = (
        System::Pbs,
        &["-q N", "-qh", "-V", "-VA é", "-l mem=1gb,ncpus=2", "-W group_list=select", "-v walltime=5"][..],
        &["-N x", "-Vh", "-l a=1,Select=2", "-Wdepend=afterok:1", "-joe", "job.sh"][..],
    );
    let random = &mut fastrand::Rng::with_seed(1);
    for (system, harmless, conflicting) in [slurm, pbs] {
        for _ in 0..1_000 {
            let mut words: Vec<_> = (0..random.u8(..6)).map(|_| *random.choice(harmless).unwrap()).collect();
            assert_eq!(submit::check_arguments(&spec(system, &words.join(" "))), Ok(()), "{words:?}");
            words.insert(random.usize(..=words.len()), random.choice(conflicting).unwrap());
            let line = words.join(" ");
            assert!(submit::check_arguments(&spec(system, &line)).is_err(), "{line}");
            let garbled: String = line.chars().filter(|_| random.u8(..4) > 0).collect();
            let _ = submit::check_arguments(&spec(system, &garbled));
        }
    }
}

#[test]
fn whole_nodes_are_asked_for_unless_the_user_gives_a_size() {
    let site = Site::new(&[]);
    for (words, is_whole) in [("-p gpu", true), ("-pGc", true), ("-c4", false), ("--gres=gpu:1", false)] {
        let script = submitter(&site).script(&submit::sample(&spec(System::Slurm, words))).unwrap();
        assert_eq!(String::from_utf8(script).unwrap().contains("--exclusive"), is_whole, "{words}");
    }
}

#[test]
fn users_words_arrive_unchanged_and_an_enclosing_job_s_variables_do_not() {
    let site = Site::new(&[
        ("SLURM_JOB_ID", "1"),
        ("SLURM_CONF", "c"),
        ("SBATCH_TIMELIMIT", "5"),
        ("SBATCH_ACCOUNT", "a"),
    ]);
    site.script("sbatch", r#"env | grep -E '^S(LURM|BATCH)_|^LC_ALL' | sort >variables; shift 2
        printf '<%s>' "$@" >arguments; for last; do :; done; bash "$last" >&2; echo 'Note: hello'; echo '42;cluster'"#);
    site.script("berth", r#"[ "$1" = server ] || { shift 5; printf '<%s>' "$@" >flags; }"#);
    let mut spec = spec(System::Slurm, "");
    let awkward: Vec<String> = AWKWARD[2..].iter().map(|word| word.to_string()).collect();
    (spec.script.arguments, spec.script.worker_flags) = (awkward.clone(), awkward);
    spec.script.setup = Some("echo \"it's\" >order\n#SBATCH --nodes=9".into());
    spec.script.teardown = Some("echo 'down' >>order # and".into());
    assert!(matches!(submit(&site, &spec), Answer::Submitted(job) if job == "42"));
    let read = |name| std::fs::read_to_string(site.path(name)).unwrap();
    assert!(read("arguments").starts_with(AWKWARD_PRINTED) && read("flags").starts_with(AWKWARD_PRINTED));
    assert_eq!(
        (read("order"), read("variables")),
        ("it's\ndown\n".into(), "SBATCH_ACCOUNT=a\nSLURM_CONF=c\n".into())
    );
}

#[test]
fn only_a_clear_refusal_rules_out_that_the_job_exists() {
    let site = Site::new(&[]);
    for (body, is_clear) in [
        ("echo 'sbatch: error: Invalid account' >&2; exit 1", true),
        ("echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1", false),
        ("echo Thank you", false),
        ("kill -KILL $$", false),
    ] {
        site.script("sbatch", body);
        let answer = submit(&site, &spec(System::Slurm, ""));
        assert!(
            matches!((&answer, is_clear), (Answer::Refused(_), true) | (Answer::Failed(_), false)),
            "{answer:?}"
        );
    }
}

#[test]
fn squeue_is_read_by_id_or_name_and_nonsense_is_not_an_empty_list() {
    let site = Site::new(&[]);
    let jobs = [("a", "1"), ("b", ""), ("c", "3"), ("d", "4"), ("gone", "5")];
    site.script(
        "squeue",
        "printf '%s\\n' 'CLUSTER: x' '1|PENDING|0:00|a|Priority' '2|COMPLETING|1:02|b|None' \
        '3|PREEMPTED|1-00:00:00|c|None' '4|NEW_STATE|0:01|renamed|None' '6|RUNNING|0:01|5|not ours|None'",
    );
    let expected = [
        ("1", Stage::Pending, "Priority"),
        ("2", Stage::Running, "COMPLETING"),
        ("3", Stage::Ended(Ending::Preempted), "PREEMPTED"),
        ("4", Stage::Running, "NEW_STATE"),
    ];
    assert_eq!(
        list(&site, System::Slurm, &jobs).unwrap(),
        expected.map(|(job, stage, note)| (job.into(), stage, note.into()))
    );
    for body in ["echo 'Down for maintenance'", "echo 'squeue: error: no controller' >&2", "exit 1"] {
        site.script("squeue", body);
        assert_fails(list(&site, System::Slurm, &jobs), "squeue");
    }
}

#[test]
fn qstat_must_account_for_every_job() {
    let site = Site::new(&[]);
    let jobs = [("a", "1.pbs"), ("b", ""), ("c", "3.pbs"), ("d", "4.pbs"), ("e", "")];
    site.answers("qselect", &[("-N b", "2.pbs\n"), ("-N e", "")]);
    let records = "printf 'Job Id: 1.pbs.example\\n    job_state = Q\\n    comment = Not Running: Insuffi\\n\\tcient\\n\\n\
        Job Id: 2.pbs\\n    job_state = E\\n'; echo 'qstat: Unknown Job Id 3.pbs' >&2";
    site.script(
        "qstat",
        &format!("{records}; echo 'qstat: 4.pbs Job has finished, use -x or -H' >&2; exit 35"),
    );
    let expected = [("1.pbs", Stage::Pending, "Not Running: Insufficient"), ("2.pbs", Stage::Running, "")];
    assert_eq!(
        list(&site, System::Pbs, &jobs).unwrap(),
        expected.map(|(job, stage, note)| (job.into(), stage, note.into()))
    );
    site.script("qstat", &format!("{records}; echo 'qstat: cannot connect to server pbs' >&2; exit 255"));
    assert_fails(list(&site, System::Pbs, &jobs), "cannot connect");
}

/// A job that is wrongly taken for ended would be replaced while it still holds its nodes.
#[test]
fn a_listing_that_breaks_off_anywhere_ends_no_job() {
    let site = Site::new(&[]);
    let squeue = "1|RUNNING|1:02|é|None\n2|PENDING|0:00|b|Priority\n";
    let qstat = "Job Id: 1.pbs\n    job_state = R\n\nJob Id: 2.pbs\n    comment = é\n    job_state = Q\n";
    let random = &mut fastrand::Rng::with_seed(1);
    for (system, program, whole) in [(System::Slurm, "squeue", squeue), (System::Pbs, "qstat", qstat)] {
        let file = site.file("listing", whole);
        for bytes in (0..30).map(|_| random.usize(..whole.len())).chain([whole.len()]) {
            let is_whole = bytes == whole.len();
            site.script(program, &format!("head -c {bytes} '{file}'; exit {}", u8::from(!is_whole)));
            match list(&site, system, &[("a", "1"), ("b", "2")]) {
                Ok(jobs) => {
                    let stages: Vec<_> = jobs.into_iter().map(|(_, stage, _)| stage).collect();
                    assert_eq!(stages, [Stage::Running, Stage::Pending], "{bytes} bytes of {program}");
                }
                Err(why) => assert!(!is_whole, "{why}"),
            }
        }
    }
}
