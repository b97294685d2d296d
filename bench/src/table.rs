//! The results, printed as Markdown while they come in.

use crate::Result;
use crate::measure::Spread;

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

pub struct Row {
    what: String,
    unit: &'static str,
    target: Target,
    value: Spread,
    tenth: Option<f64>,
}

impl Row {
    pub fn new(what: impl Into<String>, value: impl Into<Spread>, unit: &'static str) -> Self {
        Self { what: what.into(), unit, target: Target::None, value: value.into(), tenth: None }
    }

    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// The same figure at a tenth of the size, which shows how the cost grows.
    pub fn tenth(self, value: f64) -> Self {
        Self { tenth: Some(value), ..self }
    }
}

pub struct Table {
    /// Whether the last headings were those of [`Row`]s.
    takes_rows: bool,
}

impl Table {
    pub fn start() -> Result<Self> {
        let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
        let model = cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(": ")?.1));
        println!("{} CPUs, {}", std::thread::available_parallelism()?, model.unwrap_or("model unknown"));
        Ok(Self { takes_rows: false })
    }

    /// For figures with columns of their own, which the caller then prints.
    pub fn begin(&mut self, headings: &[&str]) {
        println!("\n| {} |\n|{}", headings.join(" | "), "---|".repeat(headings.len()));
        self.takes_rows = false;
    }

    pub fn note(&mut self, text: &str) {
        println!("\n{text}");
        self.takes_rows = false;
    }

    pub fn add(&mut self, Row { what, unit, target, value, tenth }: Row) {
        if !self.takes_rows {
            self.begin(&["Measure", "Target", "Measured", "At a tenth of the size"]);
            self.takes_rows = true;
        }
        let with_unit = |number: String| format!("{number} {unit}").trim_end().to_owned();
        let (target, missed) = match target {
            Target::AtMost(most) => (with_unit(format!("≤ {most}")), value.median > most),
            Target::AtLeast(least) => (with_unit(format!("≥ {least}")), value.median < least),
            Target::None => (String::new(), false),
        };
        let range = (value.least < value.most)
            .then(|| format!(" ({}–{})", rounded(value.least), rounded(value.most)));
        println!(
            "| {what} | {target} | {}{}{} | {} |",
            with_unit(rounded(value.median)),
            range.unwrap_or_default(),
            if missed { ", **missed**" } else { "" },
            tenth.map(|tenth| with_unit(rounded(tenth))).unwrap_or_default(),
        );
    }
}

/// To about three digits.
fn rounded(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}

/// As in 10,000.
pub fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}
