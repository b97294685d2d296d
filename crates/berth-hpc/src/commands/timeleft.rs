//! `berth timeleft`

use std::time::{Duration, SystemTime};

use berth_batch::{Limit, Reading};
use berth_core::time::{Allowance, Overrides};
use berth_worker::surroundings::{self, Answer, Surroundings, unix_ms};
use clap::Args;
use serde_json::{Value, json};

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::options::{MachineOptions, TimeOptions};
use crate::show;

#[derive(Args)]
pub struct Timeleft {
    /// Print only the whole seconds left, or `unlimited` or `unknown`
    #[arg(long)]
    seconds: bool,
    #[command(flatten)]
    time: TimeOptions,
    #[command(flatten)]
    machine: MachineOptions,
}

impl Timeleft {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let surroundings = Surroundings::detect();
        let overrides = self.time.overrides().within(surroundings.parent_end_ms);
        let answers = surroundings.ask();
        for Answer { allocation, reading } in &answers {
            reading
                .as_ref()
                .err()
                .into_iter()
                .for_each(|why| show::warning(&format!("{}: {why}", allocation.system.name())));
        }
        let mut allowance = overrides.apply(surroundings.allowance().unwrap_or_default());
        let origins = Origins::new(&allowance, &overrides, &answers);
        if overrides.measure_power {
            allowance.power =
                surroundings::measure_power(&surroundings::benchmark_cpus(&self.machine.machine()?));
        }

        let wall = allowance
            .end_ms
            .map(|end_ms| Duration::from_millis(end_ms.saturating_sub(unix_ms(SystemTime::now()))));
        let limit = if wall.is_some() {
            "known"
        } else if allowance.is_unlimited {
            "unlimited"
        } else {
            "unknown"
        };
        // Of one core: a task never gets the time of cores that it does not hold.
        let work = allowance
            .power
            .zip(wall.into_iter().chain(allowance.cpu_left()).min())
            .map(|(power, time)| power.work_in(time));
        let nodes = answers.first().and_then(|answer| answer.allocation.nodes().ok()).unwrap_or_default();
        if global.json {
            show::print(json!({
                "system": answers.first().map(|answer| answer.allocation.system.name()),
                "id": answers.first().map(|answer| &answer.allocation.id),
                "nodes": nodes,
                "limit": limit,
                "deadline": allowance.end_ms.map(|end_ms| end_ms / 1000),
                "wall_left_s": wall.map(|wall| wall.as_secs_f64().round() as u64),
                "cpu_left_s": allowance.cpu_left().map(|cpu| cpu.as_secs()),
                "power": allowance.power.map(|power| power.0.as_f64()),
                "work_left": work.map(|work| work.0.as_f64().round() as u64),
                "sources": json!({"wall": origins.wall, "cpu": origins.cpu, "power": origins.power}),
                "errors": Value::from_iter(answers.iter().filter_map(|answer| answer.reading.clone().err())),
            }))?;
        } else if self.seconds {
            show::print(wall.map_or(limit.into(), |wall| wall.as_secs().to_string()))?;
        } else {
            let from = |figure: String, origin: &Option<String>| {
                origin
                    .as_ref()
                    .map_or(figure.clone(), |origin| format!("{figure}  (from {})", show::safe(origin)))
            };
            let until = allowance
                .end_ms
                .zip(wall)
                .map(|(end_ms, wall)| format!("{}, until {}", show::duration(wall), show::time(end_ms)));
            show::fields(&[
                ("allocation", surroundings.name().map_or("none found".into(), show::safe)),
                ("nodes", console::truncate_str(&show::safe(nodes.join(",")), 200, "…").into()),
                ("wall time left", from(until.unwrap_or(limit.into()), &origins.wall)),
                (
                    "CPU time left",
                    allowance
                        .cpu_left()
                        .map(|cpu| from(format!("{} for each node", show::duration(cpu)), &origins.cpu))
                        .unwrap_or_default(),
                ),
                (
                    "power",
                    from(
                        allowance.power.map_or("unknown; `--power measure` measures it".into(), |power| {
                            format!("{:.1} for each core", power.0.as_f64())
                        }),
                        &origins.power,
                    ),
                ),
                (
                    "work left",
                    work.map(|work| format!("{} for each core", show::number(work.0.whole())))
                        .unwrap_or_default(),
                ),
            ])?;
        }
        Ok(SUCCESS)
    }
}

/// Where each figure came from.
struct Origins {
    wall: Option<String>,
    cpu: Option<String>,
    power: Option<String>,
}

impl Origins {
    fn new(allowance: &Allowance, overrides: &Overrides, answers: &[Answer]) -> Self {
        let readings: Vec<Reading> = answers
            .iter()
            .filter_map(|answer| answer.reading.clone().ok().or_else(|| answer.allocation.first_guess()))
            .collect();
        let source = |has: &dyn Fn(&Reading) -> bool| {
            readings.iter().find(|reading| has(reading)).map(|reading| reading.source.clone())
        };
        let gave_end = |reading: &Reading| match reading.end {
            Limit::Known(end) => Some(unix_ms(end)) == allowance.end_ms,
            Limit::Unlimited => allowance.end_ms.is_none() && allowance.is_unlimited,
            Limit::Unknown => false,
        };
        let named = |name: &str, applies: bool| applies.then(|| name.to_owned());
        let ends_at = |end_ms: Option<u64>| end_ms.is_some() && end_ms == allowance.end_ms;
        Self {
            wall: named("BERTH_DEADLINE", ends_at(overrides.parent_end_ms))
                .or(named("--lifetime", ends_at(overrides.stated.end_ms)))
                .or(source(&gave_end)),
            cpu: named("--cpu-budget", overrides.stated.cpu_limit.is_some())
                .or(source(&|reading| reading.cpu_limit.is_some())),
            power: named("the built-in benchmark", overrides.measure_power)
                .or(named("--power", overrides.stated.power.is_some()))
                .or(source(&|reading| reading.power.is_some())),
        }
    }
}
