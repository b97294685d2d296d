//! The request that would have fitted a step's tasks, judging by those that succeeded.

use std::time::Duration;

use berth_topo::{Amount, Request, Size, Want};

use super::parts::Part;
use super::steps::StepSums;
use super::words::Scale;
use crate::show;

/// The next run will have a larger task than this one had.
const HEADROOM: f64 = 1.2;
/// A peak below the worker's own size is only an estimate, and may be far too low.
const LEAST_MEMORY_BYTES: f64 = (16 << 20) as f64;
/// Cores are sized for all but the few busiest tasks, which then only take longer.
const CORES_QUANTILE: f64 = 0.95;
/// A helper thread or the kernel's work for a task does not call for another core.
const CORES_SLACK: f64 = 0.1;
/// The steps in which a share of a core is named, to a task that asked for one.
const SHARE_STEP: f64 = 0.25;

#[derive(Debug, Default, PartialEq)]
pub struct Fit {
    pub cores: Option<Amount>,
    /// As it asked, since nothing says that it needs fewer.
    gpus: Option<Amount>,
    pub memory_bytes: Option<u64>,
    pub time: Option<Duration>,
    /// What those cores would have left to other tasks.
    pub freed_core_s: f64,
}

/// Rounds up to two digits.
fn rounded_up(value: f64) -> u64 {
    let step = 10u64.pow((value.max(1.0) as u64).ilog10().saturating_sub(1));
    (value.max(1.0).ceil() as u64).div_ceil(step) * step
}

/// In the largest unit of which there are at least two.
fn in_units(value: f64, units: &[u64]) -> u64 {
    let unit = units.iter().rfind(|unit| value >= 2.0 * **unit as f64).unwrap_or(&units[0]);
    rounded_up(value / *unit as f64) * unit
}

impl Fit {
    pub fn of(step: &StepSums) -> Self {
        if step.sheet.is_amended {
            return Self::default();
        }
        let asked_for_share = step
            .sheet
            .plan
            .requests
            .iter()
            .all(|request| matches!(request.cores, Want::Exactly(cores) if cores < Amount::ONE));
        // The tasks that ran long enough to tell must speak for the step.
        let cores = (step.busy_cores.count * 2 > step.wall_s.count).then(|| {
            let busy = step.busy_cores.quantile(CORES_QUANTILE);
            let unit = if asked_for_share && busy < 1.0 { SHARE_STEP } else { 1.0 };
            (busy / unit - CORES_SLACK).ceil().max(1.0) * unit
        });
        let held_s = step.time.cores[Part::Used] + step.time.cores[Part::Idle];
        let has_checkpoints = step.sheet.plan.timing.warning.is_some() || step.continued > 0;
        let freed_core_s = cores.map_or(0.0, |cores| held_s - cores * step.rank_s);
        // Of a task that was killed at a limit, nobody knows how much more it needed.
        let is_known = |killed: u64| step.wall_s.count > 0 && killed == 0;
        Self {
            cores: cores.map(|cores| Amount((cores * Amount::PARTS as f64) as u64)),
            gpus: match step.sheet.plan.requests[..] {
                [Request { gpus: Want::Exactly(gpus), .. }]
                    if gpus > Amount::ZERO && step.wall_s.count > 0 =>
                {
                    Some(gpus)
                }
                _ => None,
            },
            memory_bytes: (is_known(step.out_of_memory) && !step.sheet.plan.learns_memory()).then(|| {
                in_units((step.max_rss_bytes.most * HEADROOM).max(LEAST_MEMORY_BYTES), &[1 << 20, 1 << 30])
            }),
            // The attempt that succeeded is only the last piece of a task that was continued.
            time: (is_known(step.timed_out) && step.continued == 0)
                .then(|| Duration::from_secs(in_units(step.wall_s.most * HEADROOM, &[1, 60, 3600]))),
            // Less is rounding. Attempts that were checkpointed are in what was held, but not in `rank_s`.
            freed_core_s: Some(freed_core_s)
                .filter(|freed| *freed > held_s / 100.0 && !has_checkpoints)
                .unwrap_or(0.0),
        }
    }

    pub fn flags(&self) -> Vec<String> {
        let with_unit = |value: u64, units: &[(u64, &str)]| {
            let (unit, name) =
                units.iter().rfind(|(unit, _)| value.is_multiple_of(*unit)).unwrap_or(&units[0]);
            format!("{}{name}", value / unit)
        };
        let memory = |bytes| with_unit(bytes, &[(1 << 20, "M"), (1 << 30, "G")]);
        let time = |time: Duration| with_unit(time.as_secs(), &[(1, "s"), (60, "m"), (3600, "h")]);
        let flags = [
            self.cores.map(|cores| format!("--cores {cores}")),
            self.gpus.map(|gpus| format!("--gpus {gpus}")),
            self.memory_bytes.map(|bytes| format!("--mem {}", memory(bytes))),
            self.time.map(|request| format!("--time-request {}", time(request))),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// What the step asked for.
pub fn asked(step: &StepSums) -> String {
    let plan = &step.sheet.plan;
    let time = plan.timing.request.map(|time| format!(", for {}", show::duration(time)));
    let when = if step.sheet.is_amended { ", at first" } else { "" };
    crate::show::requests(plan) + &time.unwrap_or_default() + when
}

/// What no request can be named for, and what was too small.
pub fn cautions(step: &StepSums) -> Vec<String> {
    let (plan, attempts) = (&step.sheet.plan, |count| show::count(count, "attempt"));
    let (mut cautions, peak) = (Vec::new(), step.max_rss_bytes.most as u64);
    if step.timed_out > 0 {
        let limit = plan.timing.limit.filter(|_| !step.sheet.is_amended);
        let what = limit.map_or("timed out".into(), |limit| {
            format!("needed more than --time-limit {}", show::duration(limit))
        });
        cautions.push(format!("{} {what}", attempts(step.timed_out)));
    }
    if step.out_of_memory > 0 {
        cautions.push(format!("{} ran out of memory", attempts(step.out_of_memory)));
    }
    if step.continued > 0 && step.wall_s.count > 0 {
        cautions
            .push(format!("the durations leave out {}", show::count(step.continued, "continued attempt")));
    }
    if step.sheet.is_amended {
        cautions.push("its requests were changed later, so none is suggested".into());
        return cautions;
    }
    let is_too_little = |want| matches!(want, Want::Exactly(bytes) if bytes > 0 && bytes < peak);
    if plan.requests.iter().all(|request| is_too_little(request.memory_bytes)) {
        cautions.push(format!("a task used {}, which is more than it asked for", Size(peak)));
    }
    if plan.timing.request.is_some_and(|time| time.as_secs_f64() < step.wall_s.most) {
        let longest = super::words::seconds(step.wall_s.most);
        cautions.push(format!("a task took {longest}, which is longer than it asked for"));
    }
    cautions
}

pub fn freed(fit: &Fit, scale: &Scale) -> Option<String> {
    (scale.steps(fit.freed_core_s) > 0)
        .then(|| format!("frees {} {}", scale.amount(fit.freed_core_s), scale.name()))
}
