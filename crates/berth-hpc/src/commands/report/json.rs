//! The report for programs.

use serde_json::{Value, json};

use super::account::{Sums, WorkerSums};
use super::fit::{self, Fit};
use super::parts::{Part, Parts};
use super::spread::Spread;
use super::steps::StepSums;

fn hours(parts: &Parts) -> Value {
    let each = Part::ALL.map(|part| (part.key(), parts[part]));
    [("total", parts.total())].into_iter().chain(each).map(|(key, seconds)| (key, seconds / 3600.0)).collect()
}

fn marks(spread: &Spread, value: fn(f64) -> Value) -> Option<Value> {
    Some(["min", "median", "p95", "max"].into_iter().zip(spread.marks()?.map(value)).collect())
}

fn step(step: &StepSums) -> Value {
    let fit = Fit::of(step);
    json!({
        "job": step.sheet.job.0,
        "name": step.sheet.job_name,
        "step": step.sheet.step_name,
        "attempts": step.attempts,
        "core_hours": hours(&step.time.cores),
        "gpu_hours": hours(&step.time.gpus),
        "wall_s": marks(&step.wall_s, Value::from),
        "max_rss_bytes": marks(&step.max_rss_bytes, |bytes| (bytes as u64).into()),
        "request": fit::asked(step),
        "fit": {
            "cores": fit.cores.map(|cores| cores.as_f64()),
            "memory_bytes": fit.memory_bytes,
            "time_request_s": fit.time.map(|time| time.as_secs()),
            "flags": fit.flags().join(" "),
        },
        "notes": fit::cautions(step),
    })
}

pub fn object(sums: &Sums) -> Value {
    let workers = sums.involved().map(|(WorkerSums { stay, time, .. }, unix_s)| {
        json!({
            "worker": stay.worker.0,
            "host": stay.host,
            "from": unix_s.start,
            "until": unix_s.end,
            "core_hours": hours(&time.cores),
            "gpu_hours": hours(&time.gpus),
        })
    });
    let others = &sums.steps.others;
    json!({
        "finished": {
            "share": sums.finished_share(),
            "core_hours": sums.finished.core_s / 3600.0,
            "continued_core_hours": sums.finished.continued_core_s / 3600.0,
        },
        "from": sums.unix_s().map(|unix_s| unix_s.start),
        "until": sums.unix_s().map(|unix_s| unix_s.end),
        "attempts": sums.steps.attempts(),
        "core_hours": hours(&sums.whole.cores),
        "gpu_hours": hours(&sums.whole.gpus),
        "jobs": Value::from_iter(sums.steps.kept.iter().map(step)),
        "other_jobs": {
            "count": others.count,
            "attempts": others.attempts,
            "core_hours": hours(&others.time.cores),
            "gpu_hours": hours(&others.time.gpus),
        },
        "workers": Value::from_iter(workers),
    })
}
