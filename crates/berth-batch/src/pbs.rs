//! PBS Pro, OpenPBS and Torque.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::query::{Query, excerpt, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Grant, Limit, Reading, clock, duration, hosts, launch};

/// Time used is sampled as seldom as every two minutes. A start date further than this from what
/// it implies is in another zone, or the job was suspended; either way the time used is nearer.
const LONGEST_LAG: Duration = Duration::from_secs(600);

/// A job's attributes by their full names, such as `Resource_List.walltime`.
type Attributes = BTreeMap<String, String>;

pub(crate) fn id(variables: &Variables) -> Option<String> {
    variables.get("PBS_JOBID").map(String::from)
}

fn is_torque(variables: &Variables) -> bool {
    variables.get("PBS_NP").is_some()
        || variables.get("PBS_VERSION").is_some_and(|name| name.starts_with("TORQUE"))
}

pub(crate) fn first_guess(job: &Allocation) -> Option<Reading> {
    let lifetime = duration::colons(job.variables.get("PBS_WALLTIME")?).filter(|limit| !limit.is_zero())?;
    Some(Reading {
        end: Limit::Known(job.clock.start(None) + lifetime),
        lifetime: Some(lifetime),
        source: "PBS_WALLTIME".into(),
        ..Reading::default()
    })
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let asked = SystemTime::now();
    let attributes = ask(job, query)?;
    if !attributes.contains_key("job_state") {
        return Err(format!("qstat gives no state for job {}, so its answer is incomplete", job.id));
    }
    let span = |name: &str| {
        let parse = |text: &String| duration::colons(text).ok_or_else(|| unreadable("qstat", name, text));
        attributes.get(name).map(parse).transpose()
    };
    let lifetime = span("Resource_List.walltime")?;
    // Torque's server works this out when asked, so it does not lag. It is negative past the limit.
    let remaining = attributes.get("Walltime.Remaining").and_then(|text| duration::seconds(text));
    let used = lifetime.zip(remaining).map(|(lifetime, remaining)| lifetime.saturating_sub(remaining));
    let implied = used.max(span("resources_used.walltime")?).map(|used| asked - used);
    let stated = attributes.get("stime").or(attributes.get("start_time")).and_then(|text| {
        let date = text.split_whitespace().collect::<Vec<_>>().join(" ");
        clock::unix_time(text).or_else(|| clock::local_time(&job.variables, "%a %b %d %H:%M:%S %Y", &date))
    });
    let stated = stated.filter(|&stated| implied.is_none_or(|implied| implied <= stated + LONGEST_LAG));
    let start = job.clock.start(stated.into_iter().chain(implied).min());
    Ok(Reading {
        end: lifetime.map_or(Limit::Unlimited, |lifetime| Limit::Known(start + lifetime)),
        lifetime,
        cpu_limit: span("Resource_List.cput")?,
        cpu_used: span("resources_used.cput")?,
        power: None,
        source: format!("qstat -f {}", job.id),
    })
}

pub(crate) fn grant(job: &Allocation, query: &Query) -> Option<Grant> {
    if is_torque(&job.variables) {
        return Some(Grant { cpus: job.variables.get("PBS_NP")?.parse().ok(), ..Grant::default() });
    }
    let attributes = ask(job, query).ok()?;
    let asked = |name| attributes.get(&format!("Resource_List.{name}"));
    Some(Grant {
        cpus: asked("ncpus").and_then(|count| count.parse().ok()),
        gpus: asked("ngpus").and_then(|count| count.parse().ok()),
        is_exclusive: asked("place").is_some_and(|place| place.contains("excl")),
    })
}

fn ask(job: &Allocation, query: &Query) -> Result<Attributes, String> {
    let as_text = || parse_text(&query.run("qstat", &["-f", &job.id])?);
    if is_torque(&job.variables) {
        return as_text();
    }
    // Old versions have no JSON, and newer ones break it over odd values in a job's environment.
    match query.run("qstat", &["-f", "-F", "json", &job.id]).and_then(|output| parse_json(&output)) {
        Err(first) if !query.is_over() => as_text()
            .map_err(|second| if second == first { first } else { format!("{first}; then {second}") }),
        answer => answer,
    }
}

fn parse_json(output: &str) -> Result<Attributes, String> {
    let answer: Value =
        serde_json::from_str(output).map_err(|error| format!("qstat printed broken JSON ({error})"))?;
    // The key is not compared with our id, because servers spell their own name in several ways.
    let jobs = answer["Jobs"].as_object().filter(|jobs| jobs.len() == 1);
    let job = jobs.and_then(|jobs| jobs.values().next()?.as_object());
    let job = job.ok_or_else(|| format!("qstat does not list the job: it printed {}", excerpt(output)))?;
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let mut attributes = Attributes::new();
    for (name, value) in job {
        match value.as_object() {
            Some(group) => {
                attributes.extend(group.iter().map(|(key, value)| (format!("{name}.{key}"), text(value))))
            }
            None => attributes.extend([(name.clone(), text(value))]),
        }
    }
    Ok(attributes)
}

pub(crate) fn parse_text(output: &str) -> Result<Attributes, String> {
    let mut lines = output.lines().skip_while(|line| !line.starts_with("Job Id:"));
    if lines.next().is_none() {
        return Err(format!("qstat does not list the job: it printed {}", excerpt(output)));
    }
    let mut whole_lines: Vec<String> = Vec::new();
    for line in lines {
        // An attribute is indented by four spaces, and the rest of a long value by more, or by a tab.
        let is_rest = line.starts_with('\t') || line.starts_with("     ");
        match whole_lines.last_mut() {
            Some(last) if is_rest => last.push_str(line.trim_start()),
            _ => whole_lines.push(line.into()),
        }
    }
    let pairs = whole_lines.iter().filter_map(|line| line.split_once('='));
    Ok(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
}

/// One entry for each of the job's process slots.
pub(crate) fn hosts(query: &Query) -> Result<Vec<String>, String> {
    Ok(hosts::first_column(&query.file_named_by("PBS_NODEFILE")?))
}

/// The job script is task 1 on node 0. PBS Pro writes task numbers in hexadecimal.
pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    let number = |name| variables.get(name).and_then(|text| u64::from_str_radix(text, 16).ok());
    number("PBS_NODENUM") > Some(0) || number("PBS_TASKNUM") > Some(1)
}

pub(crate) fn launchers(
    job: &Allocation,
    query: &Query,
    command: &[OsString],
) -> Result<Vec<Command>, String> {
    let pbsdsh = |options: &[&str]| {
        let mut pbsdsh = launch::launcher(&job.variables, "pbsdsh")?;
        pbsdsh.args(options).arg("--").args(command);
        Ok(pbsdsh)
    };
    if is_torque(&job.variables) {
        return Ok(vec![pbsdsh(&["-u"])?]);
    }
    // Left to itself pbsdsh starts a copy for each line of the node file, and it has no -u here.
    let places = hosts::first_places(&hosts(query)?);
    if places.is_empty() {
        return Err("the file in PBS_NODEFILE lists no node".into());
    }
    places.iter().map(|place| pbsdsh(&["-n", &place.to_string()])).collect()
}
