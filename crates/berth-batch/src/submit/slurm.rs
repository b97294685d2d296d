//! `sbatch` and `squeue`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use berth_core::alloc::{Ending, Script, Sighting, Sought, Stage, Submission};

use crate::duration;
use crate::duration::clock;
use crate::query::{Query, unreadable};

const NODES: &str = "Berth chooses the number of nodes; use --nodes-per-alloc and --max-nodes";
const TIME: &str = "Berth sets the time limit; use --lifetime";
const LOG: &str = "Berth keeps the log; see `berth alloc log`";
const OWN_JOB: &str = "Berth submits one plain job at a time, and must be able to follow it";

/// The options that users may not give: the long name, the letter, and why not.
const RESERVED: [(&str, Option<char>, &str); 21] = [
    ("nodes", Some('N'), NODES),
    ("nodefile", Some('F'), NODES),
    ("ntasks", Some('n'), "it would change the number of nodes; use --ntasks-per-node"),
    ("time", Some('t'), TIME),
    ("time-min", None, TIME),
    ("job-name", Some('J'), "Berth finds its jobs by their names"),
    ("output", Some('o'), LOG),
    ("error", Some('e'), LOG),
    ("open-mode", None, LOG),
    ("requeue", None, "a requeued job would pass the budget, and Berth replaces a preempted one itself"),
    ("dependency", Some('d'), "Berth uses it to line up successors"),
    ("clusters", Some('M'), "set SLURM_CLUSTERS for the server, so that squeue and scancel obey it too"),
    ("wrap", None, "Berth writes the script; use --setup and --teardown"),
    ("quiet", Some('Q'), "sbatch would not print the job's id"),
    ("array", Some('a'), OWN_JOB),
    ("hold", Some('H'), OWN_JOB),
    ("wait", Some('W'), OWN_JOB),
    ("test-only", None, OWN_JOB),
    ("help", Some('h'), OWN_JOB),
    ("usage", None, OWN_JOB),
    ("version", Some('V'), OWN_JOB),
];

/// Other options that take no value from the next argument.
const SWITCHES: [&str; 15] = [
    "contiguous",
    "exclusive",
    "get-user-env",
    "ignore-pbs",
    "nice",
    "no-kill",
    "no-requeue",
    "overcommit",
    "oversubscribe",
    "parsable",
    "propagate",
    "reboot",
    "spread-job",
    "use-min-nodes",
    "verbose",
];
const SWITCH_LETTERS: &str = "kOsv";

/// Starts of the options that say how much of a node a job gets.
const SIZES: [&str; 7] = ["exclusive", "oversubscribe", "cpus-per", "mincpus", "ntasks-per", "gres", "gpus"];
const SIZE_LETTERS: [&str; 3] = ["c", "G", "s"];

/// Starts of the names of variables that would override the script's directives, or filter `scancel`.
const OVERRIDING: [&str; 9] = [
    "SBATCH_TIMELIMIT",
    "SBATCH_JOB_NAME",
    "SBATCH_OUTPUT",
    "SBATCH_ERROR",
    "SBATCH_ARRAY_INX",
    "SBATCH_REQUEUE",
    "SBATCH_CLUSTERS",
    "SBATCH_OPEN_MODE",
    "SCANCEL_",
];
/// Starts of the names of variables that say how to reach Slurm, and not what job this is.
const OF_THE_SITE: [&str; 3] = ["SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS"];

/// Parts of the reasons for which a job waits that time alone will not change.
const HOPELESS: [&str; 8] = [
    "PartitionTimeLimit",
    "PartitionConfig",
    "PerJob",
    "QOSMin",
    "InvalidAccount",
    "InvalidQOS",
    "BadConstraints",
    "NeverSatisfied",
];

/// Id, state, time held, name and reason. Only the last can hold a `|`.
const FORMAT: &str = "--format=%A|%T|%M|%j|%r";

pub(crate) fn is_of_the_site(name: &str) -> bool {
    OF_THE_SITE.iter().any(|start| name.starts_with(start))
}

/// A server may itself run in a job, whose variables must not shape the jobs that it submits.
pub(super) fn may_inherit(name: &str, is_in_a_job: bool) -> bool {
    let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_of_the_job = is_in_a_job && starts(&["SLURM_", "SLURMD_", "SRUN_"]) && !is_of_the_site(name);
    !(is_of_the_job || starts(&OVERRIDING) || name == "SBATCH_WAIT")
}

/// The long names and the letters of the options among the arguments, as `sbatch` reads them.
fn options(arguments: &[String]) -> Result<Vec<String>, String> {
    let (mut words, mut names) = (arguments.iter(), Vec::new());
    while let Some(word) = words.next() {
        let conflict = |why| format!("`{word}` cannot be passed to sbatch: {why}");
        let takes_next = if let Some(long) = word.strip_prefix("--").filter(|long| !long.is_empty()) {
            // Any start of a name stands for the whole.
            let name = long.split('=').next().unwrap_or(long);
            if let Some((.., why)) = RESERVED.iter().find(|(reserved, ..)| reserved.starts_with(name)) {
                return Err(conflict(why));
            }
            names.push(name.to_owned());
            name == long && !SWITCHES.iter().any(|switch| switch.starts_with(name))
        } else if let Some(letters) = word.strip_prefix('-').filter(|letters| !["", "-"].contains(letters)) {
            let switches = letters.chars().take_while(|letter| SWITCH_LETTERS.contains(*letter)).count();
            let valued = letters.chars().nth(switches);
            if let Some((.., why)) =
                RESERVED.iter().find(|(_, letter, _)| letter.is_some() && *letter == valued)
            {
                return Err(conflict(why));
            }
            names.extend(letters.chars().take(switches + 1).map(String::from));
            letters.chars().count() == switches + 1
        } else {
            return Err(conflict(&"it is not an option, and Berth writes the script"));
        };
        if takes_next && words.next().is_none_or(|value| value.starts_with('-')) {
            return Err(format!("`{word}` needs a value, as in --partition=gpu"));
        }
    }
    Ok(names)
}

pub(super) fn check_arguments(script: &Script) -> Result<(), String> {
    match script.chunk {
        Some(_) => Err("--chunk is for PBS; give sbatch's own options after --".into()),
        None => options(&script.arguments).map(drop),
    }
}

pub(super) fn directives(submission: &Submission) -> Vec<String> {
    let is_size = |name: &String| {
        SIZE_LETTERS.contains(&name.as_str()) || SIZES.iter().any(|size| name.starts_with(size))
    };
    let is_sized = options(&submission.spec.script.arguments).unwrap_or_default().iter().any(is_size);
    let directives = [
        Some(format!("--job-name={}", submission.name)),
        Some(format!("--nodes={}", submission.nodes)),
        Some(format!("--time={}", clock(submission.lifetime))),
        Some("--no-requeue".into()),
        // The other nodes' workers go on when one crashes.
        (submission.nodes > 1).then(|| "--no-kill".into()),
        // Where nodes are shared, Slurm would give one core.
        (!is_sized).then(|| "--exclusive".into()),
        submission.after.as_ref().map(|job| format!("--dependency=afterany:{job}")),
    ];
    directives.into_iter().flatten().collect()
}

/// A path is not safe in a directive.
pub(super) fn arguments(log: &Path) -> Vec<OsString> {
    // Slurm replaces `%j` and the like, except in a path that has a backslash. There it drops those.
    let path = log.as_os_str().as_bytes();
    let special = if path.contains(&b'\\') { b'\\' } else { b'%' };
    let escaped = path.iter().flat_map(|byte| std::iter::repeat_n(*byte, 1 + usize::from(*byte == special)));
    vec!["--parsable".into(), OsString::from_vec(b"--output=".iter().copied().chain(escaped).collect())]
}

/// From `4711` or `4711;cluster`, or from the sentence of a wrapper that drops `--parsable`.
pub(crate) fn job_id(line: &str) -> Option<&str> {
    let id = match line.strip_prefix("Submitted batch job ") {
        Some(rest) => rest.split(' ').next()?,
        None => line.split(';').next()?,
    };
    Some(id).filter(|id| !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit()))
}

/// A test passes a job that is too long for its partition, and the job then waits for ever. That is
/// no certain error, since a QOS can lift the limit. `verdict` is what `sbatch --test-only` said.
pub(super) fn doubt(query: &Query, verdict: &str, lifetime: Duration) -> Option<String> {
    let partition = verdict.rsplit_once(" in partition ")?.1.split_whitespace().next()?;
    let arguments = ["--noheader", &format!("--partition={partition}"), "--format=%l"];
    let limit =
        duration::slurm(super::run(query, "sinfo", &arguments).ok()?.output.split_whitespace().next()?)?;
    (limit < lifetime).then(|| {
        format!(
            "--lifetime is more than the {} that partition {partition} allows, so Slurm will start no \
             allocation unless your QOS lifts that limit",
            clock(limit)
        )
    })
}

/// Asks for all the user's jobs, since `squeue` fails on an id that it has forgotten.
pub(super) fn list(query: &Query, sought: &[Sought]) -> Result<Vec<Sighting>, String> {
    let user = format!("--user={}", nix::unistd::getuid());
    let said = super::run(query, "squeue", &["--noheader", "--all", "--states=all", &user, FORMAT])?;
    // With several clusters, or in some releases, an error leaves the exit code 0.
    if said.output.trim().is_empty() && said.errors.contains("error") {
        return Err(said.message);
    }
    // The id goes first: a job that the user or the site has renamed still holds its nodes.
    let names: BTreeMap<&str, &str> =
        sought.iter().map(|Sought { name, job }| (job.as_deref().unwrap_or(name), name.as_str())).collect();
    let (output, mut sightings, mut has_rows) = (said.output()?, Vec::new(), false);
    let lines = || output.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("CLUSTER: "));
    for line in lines() {
        let &[job, state, held, name, reason] = &line.splitn(5, '|').map(str::trim).collect::<Vec<_>>()[..]
        else {
            continue;
        };
        has_rows = true;
        if let Some(&name) = names.get(job).or(names.get(name).filter(|ours| **ours == name)) {
            let stage = stage(state);
            let note = match (state, reason) {
                ("RUNNING", _) | ("PENDING", "None") => String::new(),
                ("PENDING", reason) if HOPELESS.iter().any(|part| reason.contains(part)) => {
                    format!("{reason}: Slurm will not start it as it was requested")
                }
                ("PENDING", reason) => reason.to_owned(),
                _ => state.to_owned(),
            };
            sightings.push(Sighting {
                name: name.into(),
                job: job.into(),
                stage,
                held: duration::slurm(held),
                note,
            });
        }
    }
    // Taking nonsense for an empty list would end every allocation.
    if !has_rows && lines().next().is_some() {
        return Err(unreadable("squeue", "the list of jobs", &output));
    }
    Ok(sightings)
}

fn stage(state: &str) -> Stage {
    match state {
        "PENDING" | "CONFIGURING" | "REQUEUED" | "REQUEUE_HOLD" | "REQUEUE_FED" | "RESV_DEL_HOLD"
        | "SPECIAL_EXIT" => Stage::Pending,
        "COMPLETED" => Stage::Ended(Ending::Completed),
        "TIMEOUT" | "DEADLINE" => Stage::Ended(Ending::TimeLimit),
        "PREEMPTED" => Stage::Ended(Ending::Preempted),
        "CANCELLED" | "REVOKED" => Stage::Ended(Ending::Cancelled),
        "FAILED" | "OUT_OF_MEMORY" | "BOOT_FAIL" | "LAUNCH_FAILED" => Stage::Ended(Ending::Failed),
        "NODE_FAIL" => Stage::Ended(Ending::NodeLost),
        // Also a state that is new to us: the job counts until Slurm forgets it.
        _ => Stage::Running,
    }
}
