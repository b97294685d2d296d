//! The phrases and figures that the text and the page share.

use std::time::Duration;

use super::account::Sums;
use super::parts::{Part, Parts};
use super::steps::Others;
use crate::show;

/// The unit and the precision in which the parts of one whole are written.
#[derive(Clone, Copy)]
pub struct Scale {
    of: &'static str,
    unit: (f64, &'static str),
    decimals: usize,
}

impl Scale {
    /// Hours, unless that would make a short run a row of zeros.
    pub fn new(of: &'static str, whole: &Parts) -> Self {
        let larger = [(3600.0, "hours"), (60.0, "minutes")];
        let unit =
            larger.into_iter().find(|(unit_s, _)| whole.total() >= 2.0 * unit_s).unwrap_or((1.0, "seconds"));
        let digits = ((whole.total() / unit.0) as u64).max(1).ilog10() as usize + 1;
        Self { of, unit, decimals: 4usize.saturating_sub(digits).min(2) }
    }

    /// As in "core-hours".
    pub fn name(&self) -> String {
        format!("{}-{}", self.of, self.unit.1)
    }

    pub fn steps(&self, seconds: f64) -> u64 {
        (seconds / self.unit.0 * 10f64.powi(self.decimals as i32)).round() as u64
    }

    fn written(&self, steps: u64) -> String {
        match self.decimals {
            0 => show::number(steps),
            decimals => format!("{:.decimals$}", steps as f64 / 10f64.powi(decimals as i32)),
        }
    }

    pub fn amount(&self, seconds: f64) -> String {
        self.written(self.steps(seconds))
    }

    /// A part's amount and percentage, unless it is nothing. Both add up as they are written.
    pub fn figures(&self, whole: &Parts, part: Part) -> Option<[String; 2]> {
        let [amount, percent] =
            [self.steps(whole.total()), 100].map(|units| whole.apportion(units)[part as usize]);
        (whole[part] > 0.0).then(|| [self.written(amount), format!("{percent}%")])
    }
}

/// The cores, and the GPUs if there were any.
pub fn wholes(sums: &Sums) -> Vec<(Scale, Parts)> {
    let gpus = sums.has_gpus().then_some(("GPU", sums.whole.gpus));
    let all = [("core", sums.whole.cores)].into_iter().chain(gpus);
    all.map(|(of, whole)| (Scale::new(of, &whole), whole)).collect()
}

/// What share was used, leaving out the time of which that is not known.
pub fn used(time: &Parts) -> String {
    let unknown: f64 = [Part::Unmeasured, Part::Running, Part::Forgotten].map(|part| time[part]).iter().sum();
    match time[Part::Used] + time[Part::Idle] > 0.0 {
        true => format!("{:.0}%", 100.0 * time[Part::Used] / (time.total() - unknown)),
        false => String::new(),
    }
}

pub fn seconds(seconds: f64) -> String {
    show::duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

pub fn size(bytes: f64) -> String {
    berth_topo::Size(bytes as u64).to_string()
}

/// As in "38%" and "of the core-time held is finished work (15.00 of 40.00 core-hours)".
pub fn headline(sums: &Sums) -> Option<(String, String)> {
    let (whole, finished) = (&sums.whole.cores, &sums.finished);
    let scale = Scale::new("core", whole);
    let mut rest = format!(
        "of the core-time {} is finished work ({} of {} {}",
        if sums.is_narrowed { "that these jobs held" } else { "held" },
        scale.amount(finished.core_s),
        scale.amount(whole.total()),
        scale.name(),
    );
    if finished.continued_core_s > 0.0 {
        rest += &format!(", with {} in continued attempts", scale.amount(finished.continued_core_s));
    }
    if whole[Part::Forgotten] > 0.0 {
        rest += ", without the work of forgotten jobs";
    }
    Some((format!("{:.0}%", 100.0 * sums.finished_share()?), rest + ")"))
}

/// As in "1,200 attempts on 4 workers, from … to …".
pub fn scope(sums: &Sums) -> String {
    let Some(unix_s) = sums.unix_s() else { return "nothing has run yet".into() };
    let [from, until] = [unix_s.start, unix_s.end].map(|unix_s| show::time((unix_s * 1e3) as u64));
    let day = from.split_inclusive(' ').next().unwrap_or_default();
    format!(
        "{} on {}, from {from} to {} ({})",
        show::count(sums.steps.attempts(), "attempt"),
        show::count(sums.involved().count() as u64, "worker"),
        until.strip_prefix(day).unwrap_or(&until),
        seconds(unix_s.end - unix_s.start)
    )
}

pub fn others(others: &Others) -> String {
    format!("{} smaller", show::number(others.count))
}
