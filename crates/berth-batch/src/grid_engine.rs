//! Grid Engine. The job's limits, its queue's limits and its start are each in a different place.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::query::{Query, excerpt, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Limit, Reading, clock, duration, hosts, launch};

pub(crate) fn id(variables: &Variables) -> Option<String> {
    // Many other tools set JOB_ID.
    variables.first_of(&["SGE_TASK_ID", "SGE_ROOT"])?;
    let number = variables.get("JOB_ID").filter(|id| id.parse::<u64>().is_ok())?;
    Some(array_task(variables).map_or_else(|| number.into(), |task| format!("{number}.{task}")))
}

fn array_task(variables: &Variables) -> Option<&str> {
    variables.get("SGE_TASK_ID").filter(|&task| task != "undefined")
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let variables = &job.variables;
    let number = variables.get("JOB_ID").unwrap_or_default();
    let details = query.run("qstat", &["-j", number])?;
    if detail(&details, &["job_number"]) != Some(number) {
        return Err(format!("qstat does not list job {number}: it printed {}", excerpt(&details)));
    }
    let mut source = format!("qstat -j {number}");
    let requests = detail(&details, &["hard", "resource_list"]).or(detail(&details, &["hard_resource_list"]));
    let requested = |name: &str| item(requests?, name);
    let wall_requested = lowest(["h_rt", "s_rt"], requested, "qstat")?;

    let mut queue = String::new();
    if let Some(name) = queue_instance(variables) {
        match query.run("qconf", &["-sq", &name]) {
            Ok(output) => (queue, source) = (output, format!("{source}, qconf -sq {name}")),
            // A job is only sent to a queue that allows what it requested.
            Err(_) if wall_requested.is_some() => {}
            Err(error) => return Err(error),
        }
    }
    let configured = |name: &str| setting(&queue, name);
    let lifetime = wall_requested.into_iter().chain(lowest(["h_rt", "s_rt"], configured, "qconf")?).min();
    let cpu_per_slot =
        [lowest(["h_cpu", "s_cpu"], requested, "qstat")?, lowest(["h_cpu", "s_cpu"], configured, "qconf")?];
    let slots = variables.get("NSLOTS").and_then(|slots| slots.parse().ok()).unwrap_or(1u32);
    let cpu_limit = cpu_per_slot.into_iter().flatten().min().map(|limit| limit.saturating_mul(slots));

    let end = match lifetime {
        Some(lifetime) => {
            let start = spool_time(variables).or_else(|| listed_start(variables, query, number));
            if start.is_none() {
                source += " (start unknown; counted from the earliest sign of the job)";
            }
            Limit::Known(job.clock.start(start) + lifetime)
        }
        None if configured("h_rt").is_some() => Limit::Unlimited,
        None => Limit::Unknown,
    };
    let cpu_used = cpu_used(variables, query, &details)?;
    Ok(Reading { end, lifetime, cpu_limit, cpu_used, power: None, source })
}

/// With the host named, `qconf` applies the queue's exceptions for that host.
fn queue_instance(variables: &Variables) -> Option<String> {
    let queue = variables.get("QUEUE")?;
    Some(variables.get("HOSTNAME").map_or_else(|| queue.into(), |host| format!("{queue}@{host}")))
}

/// The value of a `some label:   value` line of `qstat -j`.
fn detail<'a>(output: &'a str, label: &[&str]) -> Option<&'a str> {
    let mut pairs = output.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(words, _)| words.split_whitespace().eq(label.iter().copied())).map(|(_, value)| value.trim())
}

/// The value of a `name   value` line of `qconf`.
fn setting<'a>(output: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = output.lines().filter_map(|line| line.split_once(char::is_whitespace));
    pairs.find(|&(key, _)| key == name).map(|(_, value)| value.trim())
}

/// A value from `a=1,b=2`.
fn item<'a>(list: &'a str, name: &str) -> Option<&'a str> {
    list.split(',').find_map(|item| item.trim().strip_prefix(name)?.strip_prefix('='))
}

/// The lower of a hard and a soft limit: the soft one's signal ends the job as well.
fn lowest<'a>(
    names: [&str; 2],
    value_of: impl Fn(&str) -> Option<&'a str>,
    source: &str,
) -> Result<Option<Duration>, String> {
    let mut limits = Vec::new();
    for name in names {
        if let Some(text) = value_of(name).filter(|text| !text.eq_ignore_ascii_case("INFINITY")) {
            limits.push(duration::grid_engine(text).ok_or_else(|| unreadable(source, name, text))?);
        }
    }
    Ok(limits.into_iter().min())
}

/// The execution daemon writes this file once, as it starts the job.
fn spool_time(variables: &Variables) -> Option<SystemTime> {
    // A task of `qrsh` has a file of its own, which is younger than the job.
    if is_inside_step(variables) {
        return None;
    }
    Path::new(variables.get("SGE_JOB_SPOOL_DIR")?).join("config").metadata().ok()?.modified().ok()
}

/// The start in the list of running jobs, where an array has a row for each task.
fn listed_start(variables: &Variables, query: &Query, number: &str) -> Option<SystemTime> {
    let user = variables.first_of(&["USER", "LOGNAME"]).unwrap_or("*");
    let output = query.run("qstat", &["-s", "r", "-u", user]).ok()?;
    let mut rows = output.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let row = rows.find(|row| {
        row.first() == Some(&number) && array_task(variables).is_none_or(|task| row.last() == Some(&task))
    })?;
    row.windows(2).find_map(|date| clock::local_time(variables, "%m/%d/%Y %H:%M:%S", &date.join(" ")))
}

fn cpu_used(variables: &Variables, query: &Query, details: &str) -> Result<Option<Duration>, String> {
    let usage = detail(details, &["usage", array_task(variables).unwrap_or("1")]);
    let Some(text) = usage.and_then(|usage| item(usage, "cpu")).filter(|&text| text != "N/A") else {
        return Ok(None);
    };
    let reported =
        duration::grid_engine(text).ok_or_else(|| unreadable("qstat", "the CPU time used", text))?;
    // A host may weight the use that it reports, but limits apply to the real seconds.
    let host = variables.get("HOSTNAME").and_then(|host| query.run("qconf", &["-se", host]).ok());
    let weight = host.and_then(|host| duration::number(item(setting(&host, "usage_scaling")?, "cpu")?));
    Ok(duration::from_seconds(reported.as_secs_f64() / weight.unwrap_or(1.0)))
}

pub(crate) fn hosts(job: &Allocation, query: &Query) -> Result<Vec<String>, String> {
    match job.variables.get("PE_HOSTFILE") {
        Some(_) => Ok(hosts::first_column(&query.file_named_by("PE_HOSTFILE")?)),
        None => Ok(vec![hosts::this_host()?]),
    }
}

/// A task of `qrsh -inherit` has its spool folder inside the job's: `active_jobs/7.1/1.n2`.
pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    let above_job =
        variables.get("SGE_JOB_SPOOL_DIR").and_then(|folder| Path::new(folder).ancestors().nth(2));
    above_job.is_some_and(|folder| folder.ends_with("active_jobs"))
}

pub(crate) fn launchers(job: &Allocation, command: &[OsString]) -> Result<Vec<Command>, String> {
    let mut launchers = Vec::new();
    // The first host is this one. The job script may hold its only slot, and qrsh would be refused.
    if let [program, arguments @ ..] = command {
        let mut here = Command::new(program);
        here.args(arguments).envs(&job.variables.0);
        launchers.push(here);
    }
    for host in job.nodes()?.iter().skip(1) {
        let mut qrsh = launch::launcher(&job.variables, "qrsh")?;
        qrsh.args(["-inherit", "-nostdin", "-V", host]).arg(launch::shell_line(command));
        launchers.push(qrsh);
    }
    Ok(launchers)
}
