//! IBM Spectrum LSF. Its limits are stated for a reference host, and shrink on a faster one.

use std::ffi::OsString;
use std::process::Command;
use std::time::{Duration, SystemTime};

use serde_json::Value;

use crate::query::{Query, excerpt, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Grant, Limit, Reading, duration, hosts, launch};

const FIELDS: &str = "jobid stat run_time runtimelimit cpu_used";

/// Words in the names of hosts that only run job scripts.
const LAUNCH_NODE_WORDS: [&str; 3] = ["batch", "launch", "login"];

/// A limit as LSF prints it.
struct Stated {
    time: Duration,
    /// The host or host model on which it would last that long.
    reference: Option<String>,
}

pub(crate) fn id(variables: &Variables) -> Option<String> {
    match (variables.get("LSB_JOBID"), variables.get("LSB_JOBINDEX")) {
        (Some(id), None | Some("0")) => Some(id.into()),
        (Some(id), Some(index)) => Some(format!("{id}[{index}]")),
        (None, _) => variables.get("LSB_BATCH_JID").map(String::from),
    }
}

pub(crate) fn read(job: &Allocation, query: &Query) -> Result<Reading, String> {
    let asked = SystemTime::now();
    let record = ask(job, query)?;
    let field = |name: &str| match record[name].as_str().map(str::trim) {
        Some("" | "-") => Ok(None),
        Some(text) => Ok(Some(text)),
        None => Err(format!("bjobs gives no {name} for job {}", job.id)),
    };
    let usage = |name| {
        let parse = |text: &str| {
            duration::colons(text.trim_end_matches(" second(s)"))
                .ok_or_else(|| unreadable("bjobs", name, text))
        };
        field(name)?.map(parse).transpose()
    };
    let start = job.clock.start(usage("RUN_TIME")?.map(|used| asked - used));
    let cpu_used = usage("CPU_USED")?;
    let own_limit = field("RUNTIMELIMIT")?.map(parse_job_limit).transpose()?;

    let mut source = format!("bjobs {}", job.id);
    let mut queue = String::new();
    if let Some(name) = job.variables.get("LSB_QUEUE") {
        match query.run("bqueues", &["-l", name]) {
            Ok(output) => (queue, source) = (output, format!("{source}, bqueues -l {name}")),
            // The job's own limit is worth having without the queue's CPU limit.
            Err(_) if own_limit.is_some() => {}
            Err(error) => return Err(error),
        }
    }
    let run_limit = if own_limit.is_some() { own_limit } else { queue_limit(&queue, "RUNLIMIT")? };
    let lifetime = match run_limit {
        Some(limit) if limit.reference.is_some() && has_absolute_run_limits(query) => Some(limit.time),
        Some(limit) => Some(on_this_host(job, query, limit)?),
        None => None,
    };
    let end = match lifetime {
        Some(lifetime) => Limit::Known(start + lifetime),
        None if queue.contains("QUEUE:") => Limit::Unlimited,
        None => Limit::Unknown,
    };
    let cpu_limit =
        queue_limit(&queue, "CPULIMIT")?.map(|limit| on_this_host(job, query, limit)).transpose()?;
    Ok(Reading { end, lifetime, cpu_limit, cpu_used, power: None, source })
}

fn ask(job: &Allocation, query: &Query) -> Result<Value, String> {
    let output = query.run("bjobs", &["-json", "-o", FIELDS, &job.id])?;
    let answer: Value =
        serde_json::from_str(&output).map_err(|error| format!("bjobs printed broken JSON ({error})"))?;
    match answer["RECORDS"].as_array().map(Vec::as_slice) {
        Some([record]) => match record["ERROR"].as_str() {
            Some(error) => Err(format!("bjobs failed: {}", excerpt(error))),
            None => Ok(record.clone()),
        },
        _ => Err(format!("bjobs does not list job {}: it printed {}", job.id, excerpt(&output))),
    }
}

/// Minutes, or `hh:mm:ss` where the site has chosen that, and then perhaps `/host`.
fn parse_job_limit(text: &str) -> Result<Stated, String> {
    let (time, reference) =
        text.split_once('/').map_or((text, None), |(time, host)| (time, Some(host.into())));
    let time = if time.matches(':').count() == 2 { duration::colons(time) } else { duration::minutes(time) };
    Ok(Stated { time: time.ok_or_else(|| unreadable("bjobs", "RUNTIMELIMIT", text))?, reference })
}

/// Finds `720.0 min [of MODEL]` under its heading. A queue's default limits come before its maxima,
/// and are the ones that apply to a job that asked for none.
fn queue_limit(output: &str, name: &str) -> Result<Option<Stated>, String> {
    let is_headings = |line: &str| line.split_whitespace().all(|word| word.ends_with("LIMIT"));
    let mut lines = output.lines();
    let column = lines.find_map(|line| {
        let mut times = line.split_whitespace().filter(|word| ["CPULIMIT", "RUNLIMIT"].contains(word));
        times.position(|word| word == name).filter(|_| is_headings(line))
    });
    let Some(column) = column else { return Ok(None) };
    let line = lines.next().unwrap_or_default();
    let words: Vec<_> = line.split_whitespace().collect();
    let unit = (1..words.len()).filter(|&place| words[place] == "min").nth(column);
    let stated = unit.and_then(|unit| {
        let reference = if let ["of", model, ..] = words[unit + 1..] { Some(model.into()) } else { None };
        Some(Stated { time: duration::minutes(words[unit - 1])?, reference })
    });
    stated.map(Some).ok_or_else(|| unreadable("bqueues", name, line))
}

/// If `bparams` does not say, LSF's own default holds, which is to scale.
fn has_absolute_run_limits(query: &Query) -> bool {
    let output = query.run("bparams", &["-a"]).unwrap_or_default();
    let mut settings = output.lines().filter_map(|line| line.split_once('='));
    settings.any(|(name, value)| name.trim() == "ABS_RUNLIMIT" && value.trim().starts_with(['Y', 'y']))
}

fn on_this_host(job: &Allocation, query: &Query, limit: Stated) -> Result<Duration, String> {
    let Some(reference) = limit.reference else { return Ok(limit.time) };
    let listed = job.variables.first_of(&["LSB_MCPU_HOSTS", "LSB_HOSTS"]);
    let here = match listed.and_then(|list| list.split_whitespace().next()) {
        Some(host) => host.into(),
        None => hosts::this_host()?,
    };
    if reference == here {
        return Ok(limit.time);
    }
    let theirs = host_factor(query, &reference)
        .or_else(|error| model_factor(query, &reference).map_err(|other| format!("{error}; {other}")))?;
    duration::from_seconds(limit.time.as_secs_f64() * theirs / host_factor(query, &here)?)
        .ok_or_else(|| format!("the CPU factors of {reference} and {here} give an impossible limit"))
}

fn host_factor(query: &Query, host: &str) -> Result<f64, String> {
    let output = query.run("lshosts", &["-w", host])?;
    // The only row may have the name in a longer or shorter form.
    factor(&output, "cpuf", |_| true).ok_or_else(|| format!("lshosts gives no CPU factor for {host}"))
}

fn model_factor(query: &Query, model: &str) -> Result<f64, String> {
    let output = query.run("lsinfo", &["-m"])?;
    factor(&output, "CPU_FACTOR", |name| name == model)
        .ok_or_else(|| format!("lsinfo gives no CPU factor for {model}"))
}

fn factor(table: &str, heading: &str, is_wanted: impl Fn(&str) -> bool) -> Option<f64> {
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let column = rows.find_map(|row| row.iter().position(|&word| word == heading))?;
    let row = rows.find(|row| row.first().is_some_and(|name| is_wanted(name)))?;
    duration::number(row.get(column)?).filter(|&factor| factor > 0.0)
}

pub(crate) fn hosts(job: &Allocation, query: &Query) -> Result<Vec<String>, String> {
    Ok(slots(job, query)?.into_iter().map(|(host, _)| host).collect())
}

pub(crate) fn grant(job: &Allocation, query: &Query) -> Option<Grant> {
    let cpus = slots(job, query).ok()?.iter().map(|(_, count)| u64::from(*count)).sum();
    Some(Grant { cpus: Some(cpus), ..Grant::default() })
}

fn slots(job: &Allocation, query: &Query) -> Result<Vec<(String, u32)>, String> {
    let mut slots: Vec<(String, u32)> = Vec::new();
    if let Some(list) = job.variables.get("LSB_MCPU_HOSTS") {
        let mut words = list.split_whitespace();
        while let Some(host) = words.next() {
            let count = words.next().and_then(|count| count.parse().ok());
            slots.push((host.into(), count.ok_or_else(|| unreadable("LSB_MCPU_HOSTS", "the hosts", list))?));
        }
    } else {
        let list = match job.variables.get("LSB_HOSTS") {
            Some(list) => list.into(),
            None => query.file_named_by("LSB_DJOB_HOSTFILE")?,
        };
        for host in list.split_whitespace() {
            match slots.last_mut() {
                Some((last, count)) if last == host => *count += 1,
                _ => slots.push((host.into(), 1)),
            }
        }
    }
    // An ordinary job can get a single slot on its first host too, so that alone is not enough.
    // IBM's Cluster System Management always puts a launch node first.
    let is_launch_node = |host: &str| {
        job.variables.get("CSM_ALLOCATION_ID").is_some()
            || LAUNCH_NODE_WORDS.iter().any(|word| host.contains(word))
    };
    let skip = matches!(&slots[..], [(first, 1), (_, 2..), ..] if is_launch_node(first));
    Ok(slots.into_iter().skip(skip.into()).collect())
}

/// `blaunch` numbers the tasks that it starts.
pub(crate) fn is_inside_step(variables: &Variables) -> bool {
    variables.get("LSF_PM_TASKID").is_some()
}

pub(crate) fn launchers(job: &Allocation, command: &[OsString]) -> Result<Vec<Command>, String> {
    let mut blaunch = launch::launcher(&job.variables, "blaunch")?;
    blaunch.arg("-z").arg(job.nodes()?.join(" ")).arg(launch::shell_line(command));
    Ok(vec![blaunch])
}
