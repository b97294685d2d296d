//! `qsub`, `qselect` and `qstat` of PBS Pro and OpenPBS.

use berth_core::alloc::{Ending, Script, Sighting, Sought, Stage, Submission, job_number};

use crate::duration::clock;
use crate::pbs::parse_text;
use crate::query::{Query, unreadable};

const NODES: &str = "Berth chooses the number of nodes; use --nodes-per-alloc, and --chunk for what each has";
const TIME: &str = "Berth sets the time limit; use --lifetime";
const LOG: &str = "Berth keeps the log; see `berth alloc log`";
const OWN_JOB: &str = "Berth submits one plain job at a time, and must be able to follow it";

/// The options that users may not give, and why not.
const RESERVED: [(&str, &str); 5] = [
    ("N", "Berth finds its jobs by their names"),
    ("oej", LOG),
    ("r", "a rerun job would pass the budget, and Berth replaces a preempted one itself"),
    ("CS", "Berth writes the script; use --setup and --teardown"),
    ("hIJz", OWN_JOB),
];
/// The same for what `-l` and `-W` set.
const RESERVED_KEYS: [(&str, &str); 7] = [
    ("select", NODES),
    ("nodes", NODES),
    ("walltime", TIME),
    ("min_walltime", TIME),
    ("max_walltime", TIME),
    ("depend", "Berth uses it to line up successors"),
    ("block", OWN_JOB),
];
/// The options that take no value.
const SWITCHES: &str = "fGhIVXz";

/// What `qstat` says of a job that has ended, with or without a history.
const GONE: [&str; 2] = ["Unknown Job Id", "Job has finished"];

/// A server may itself run in a job, which a new job's worker must not take for its own.
pub(super) fn describes_a_job(name: &str) -> bool {
    ["PBS_JOBID", "PBS_NODEFILE", "PBS_NODENUM", "PBS_TASKNUM", "PBS_DPREFIX"].contains(&name)
}

/// Each option's letter and value, as `qsub` reads them.
fn options(arguments: &[String]) -> Result<Vec<(char, &str)>, String> {
    let (mut words, mut options) = (arguments.iter(), Vec::new());
    while let Some(word) = words.next() {
        let Some(letters) = word.strip_prefix('-').filter(|rest| rest.starts_with(char::is_alphabetic))
        else {
            return Err(format!(
                "`{word}` cannot be passed to qsub: it is not an option, and Berth writes the script"
            ));
        };
        let mut letters = letters.chars();
        while let Some(letter) = letters.next() {
            if SWITCHES.contains(letter) {
                options.push((letter, ""));
                continue;
            }
            let value = Some(letters.as_str())
                .filter(|rest| !rest.is_empty())
                .or_else(|| words.next().map(String::as_str));
            options.push((letter, value.ok_or_else(|| format!("`{word}` needs a value, as in -q workq"))?));
            break;
        }
    }
    Ok(options)
}

/// The `KEY=VALUE` pairs of every `-l` and `-W`.
fn settings<'a>(options: &[(char, &'a str)]) -> Vec<(&'a str, &'a str)> {
    let lists = options.iter().filter(|(letter, _)| "lW".contains(*letter));
    lists
        .flat_map(|(_, list)| list.split(','))
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (key.trim(), value))
        .collect()
}

pub(super) fn check_arguments(script: &Script) -> Result<(), String> {
    let conflict = |what: String, why| Err(format!("`{what}` cannot be passed to qsub: {why}"));
    let options = options(&script.arguments)?;
    for (letter, value) in &options {
        if let Some((_, why)) = RESERVED.iter().find(|(letters, _)| letters.contains(*letter)) {
            return conflict(format!("-{letter}"), *why);
        }
        if *letter == 'q' && value.contains('@') {
            return conflict(
                format!("-q {value}"),
                "set PBS_DEFAULT for the server, so that qselect obeys it too",
            );
        }
    }
    for (key, value) in settings(&options) {
        if let Some((_, why)) = RESERVED_KEYS.iter().find(|(reserved, _)| key.eq_ignore_ascii_case(reserved))
        {
            return conflict(format!("{key}={value}"), *why);
        }
        if key == "place" && !value.split(':').any(|part| part == "scatter") {
            return conflict(format!("{key}={value}"), "each chunk needs a host of its own; add scatter");
        }
    }
    // It goes into a directive, where nothing can be quoted; and a `+` would add nodes.
    let is_resource = |pair: &str| {
        pair.contains('=')
            && pair.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"=_-./^".contains(&byte))
    };
    match &script.chunk {
        Some(chunk) if !chunk.split(':').all(is_resource) => {
            Err("--chunk takes what one node is to have, such as ncpus=64:ngpus=4".into())
        }
        _ => Ok(()),
    }
}

pub(super) fn directives(submission: &Submission) -> Vec<String> {
    let script = &submission.spec.script;
    let is_placed =
        settings(&options(&script.arguments).unwrap_or_default()).iter().any(|(key, _)| *key == "place");
    let chunk = script.chunk.as_ref().map(|chunk| format!(":{chunk}"));
    let directives = [
        Some(format!("-N {}", submission.name)),
        Some(format!("-l select={}{}", submission.nodes, chunk.as_deref().unwrap_or_default())),
        (!is_placed).then(|| format!("-l place=scatter{}", if chunk.is_some() { "" } else { ":excl" })),
        Some(format!("-l walltime={}", clock(submission.lifetime))),
        Some("-r n".into()),
        Some("-S /bin/bash".into()),
        Some("-j oe".into()),
        Some("-o /dev/null".into()),
        submission.after.as_ref().map(|job| format!("-W depend=afterany:{job}")),
    ];
    directives.into_iter().flatten().collect()
}

/// Such as `4711.pbs01`.
pub(super) fn job_id(line: &str) -> Option<&str> {
    let is_plain = line.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_@".contains(&byte));
    Some(line).filter(|_| is_plain && job_number(line).parse::<u64>().is_ok())
}

/// One `qstat` for all, after a `qselect` for each job whose id was lost. The text form is read,
/// since odd variables in any one job break the JSON of all.
pub(super) fn list(query: &Query, sought: &[Sought]) -> Result<Vec<Sighting>, String> {
    let mut jobs = Vec::new();
    for Sought { name, job } in sought {
        let found = match job {
            Some(job) => job.clone(),
            None => super::run(query, "qselect", &["-N", name])?.output()?,
        };
        match found.split_whitespace().next() {
            Some(job) if job_id(job).is_some() => jobs.push((name, job.to_owned())),
            Some(_) => return Err(unreadable("qselect", "the job's id", &found)),
            None => {}
        }
    }
    if jobs.is_empty() {
        return Ok(Vec::new());
    }
    let arguments: Vec<&str> = ["-f"].into_iter().chain(jobs.iter().map(|(_, job)| job.as_str())).collect();
    // It fails if any one job has ended, and still lists the others.
    let said = super::run(query, "qstat", &arguments)?;
    let output = format!("\n{}", said.output);
    let mut sightings = Vec::new();
    for (name, job) in jobs {
        let is_ours = |word: &str| job_number(word) == job_number(&job);
        let record = output
            .split("\nJob Id:")
            .skip(1)
            .find(|record| record.split_whitespace().next().is_some_and(is_ours));
        let Some(record) = record else {
            let says_gone = |line: &str| {
                GONE.iter().any(|words| line.contains(words)) && line.split_whitespace().any(is_ours)
            };
            match said.errors.lines().any(says_gone) {
                true => continue,
                false if said.status.success() => return Err(format!("qstat says nothing of job {job}")),
                false => return Err(said.message),
            }
        };
        let attributes = parse_text(&format!("Job Id:{record}"))?;
        let state =
            attributes.get("job_state").ok_or_else(|| format!("qstat gives no state for job {job}"))?;
        let comment = || super::one_line(attributes.get("comment").map_or("", String::as_str));
        let (stage, note) = match state.as_str() {
            "H" => (
                Stage::Pending,
                Some(comment()).filter(|comment| !comment.is_empty()).unwrap_or("held".into()),
            ),
            "Q" | "W" | "T" | "M" => (Stage::Pending, comment()),
            "F" | "C" | "X" => (Stage::Ended(Ending::Vanished), String::new()),
            "S" | "U" => (Stage::Running, "suspended".into()),
            _ => (Stage::Running, String::new()),
        };
        // Its count of the time used lags by minutes, so the budget goes by our own clock.
        sightings.push(Sighting { name: name.clone(), job, stage, held: None, note });
    }
    Ok(sightings)
}
