//! How much time a worker has, and how long it stays.

use std::time::{Duration, SystemTime};

use berth_core::time::{Allowance, Overrides, Power};
use berth_topo::Amount;
use berth_worker::surroundings::unix_ms;
use clap::Args;

use berth_spec::options::duration;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Time")]
pub struct TimeOptions {
    /// The wall time that there is from now on [default: what the batch system says]
    #[arg(long, value_name = "D", value_parser = duration)]
    lifetime: Option<Duration>,
    /// The CPU time that a worker's tasks may use [default: what the batch system says]
    #[arg(long, value_name = "D", value_parser = duration)]
    cpu_budget: Option<Duration>,
    /// The speed of one core, in DB12 units [default: Machine/Job Features, or measured when --work needs it]
    #[arg(long, value_name = "P|measure", value_parser = power)]
    power: Option<PowerSource>,
    /// The part of the time left that is kept back for --work and learned durations being wrong [default: 0.2]
    #[arg(long, value_name = "F", value_parser = margin)]
    margin: Option<f64>,
    /// An absolute end, in Unix milliseconds, for workers that are started later and elsewhere.
    #[arg(long, hide = true)]
    ends_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum PowerSource {
    Stated(Power),
    Measured,
}

fn power(text: &str) -> Result<PowerSource, String> {
    match text {
        "measure" => Ok(PowerSource::Measured),
        _ => Some(text.parse()?)
            .filter(|power| *power > Amount::ZERO)
            .map(|power| PowerSource::Stated(Power(power)))
            .ok_or("it must be above 0".into()),
    }
}

fn margin(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|margin| (0.0..1.0).contains(margin))
        .ok_or("expected a number from 0 to below 1".into())
}

impl TimeOptions {
    /// Makes the lifetime count from this moment, or else the end that is given.
    pub fn fix_end(&mut self, otherwise_ms: Option<u64>) {
        self.ends_at = self
            .ends_at
            .or(self.lifetime.map(|lifetime| unix_ms(SystemTime::now() + lifetime)))
            .or(otherwise_ms);
    }

    pub fn overrides(&self) -> Overrides {
        let mut fixed = self.clone();
        fixed.fix_end(None);
        let power = if let Some(PowerSource::Stated(power)) = self.power { Some(power) } else { None };
        Overrides {
            stated: Allowance {
                end_ms: fixed.ends_at,
                lifetime: self.lifetime,
                cpu_limit: self.cpu_budget,
                power,
                ..Allowance::default()
            },
            parent_end_ms: None,
            margin: self.margin.unwrap_or(Overrides::default().margin),
            measure_power: self.power == Some(PowerSource::Measured),
        }
    }

    /// The flags that say the same again.
    pub fn flags(&self) -> Vec<String> {
        let Self { lifetime, cpu_budget, power, margin, ends_at } = self;
        let flags = [
            lifetime.map(|time| format!("--lifetime={}s", time.as_secs_f64())),
            cpu_budget.map(|time| format!("--cpu-budget={}s", time.as_secs_f64())),
            power.map(|power| {
                if let PowerSource::Stated(power) = power {
                    format!("--power={}", power.0)
                } else {
                    "--power=measure".into()
                }
            }),
            margin.map(|margin| format!("--margin={margin}")),
            ends_at.map(|end| format!("--ends-at={end}")),
        ];
        flags.into_iter().flatten().collect()
    }
}

#[derive(Args, Default)]
#[command(next_help_heading = "Time")]
pub struct LeavingOptions {
    /// A worker exits after this long with no task [default: never]
    #[arg(long, value_name = "D", value_parser = duration)]
    pub idle_timeout: Option<Duration>,
    /// How long a worker goes on without its server; its tasks do not run elsewhere before that
    /// [default: 15m; for `run`, 1m]
    #[arg(long, value_name = "D", value_parser = lease)]
    reconnect: Option<Duration>,
}

fn lease(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|lease| lease.as_secs() >= 1).ok_or("it must be at least 1s".into())
}

impl LeavingOptions {
    /// The server of a `run` never comes back, and a crashed node's tasks wait out the lease.
    pub fn lease(&self, of_run: bool) -> Duration {
        self.reconnect.unwrap_or(Duration::from_secs(if of_run { 60 } else { 15 * 60 }))
    }

    pub fn flags(&self) -> Vec<String> {
        let flags = [("idle-timeout", self.idle_timeout), ("reconnect", self.reconnect)];
        flags
            .into_iter()
            .filter_map(|(flag, time)| Some(format!("--{flag}={}s", time?.as_secs_f64())))
            .collect()
    }
}
