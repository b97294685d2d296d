//! The tasks of a trial, and the files and options by which Berth is told of them.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use fastrand::Rng;

use super::{Trial, Variant};
use crate::Result;

/// A task finds its duration by its id, so its command line tells no more than its workload means it to.
const SLEEP: &str = r#"read seconds < "durations/$BERTH_TASK" && exec sleep "$seconds""#;

/// Stated durations are rounded up to one of so many parts of the lifetime. The server looks at each different
/// request four times a second, and with thousands a simulated hour would take minutes.
const STATED_STEPS: u128 = 400;
/// A real task takes up to this much longer than it sleeps, and a true request says so.
const START_UP: Duration = Duration::from_millis(100);

pub struct Workload {
    pub name: &'static str,
    /// Whether a parameter or the size of the input tells a task's duration.
    pub is_told: bool,
    pub tasks_per_core: u64,
    /// Given how many there are to be.
    pub make: fn(&mut Rng, u64) -> Tasks,
}

impl Workload {
    pub fn draw(&self, seed: u64, cores: u64, stretch: f64) -> Tasks {
        let mut tasks = (self.make)(&mut Rng::with_seed(seed), self.tasks_per_core * cores);
        tasks.seconds.iter_mut().for_each(|seconds| *seconds *= stretch);
        tasks
    }
}

pub struct Tasks {
    pub source: Source,
    /// By index.
    pub seconds: Vec<f64>,
}

pub enum Source {
    Array,
    /// The header and the rows, with commas.
    Table(&'static str, Vec<String>),
    /// Each factor's name and values. The last changes fastest.
    Sweep(Vec<(&'static str, Vec<f64>)>),
    /// Their sizes in bytes.
    Files(Vec<u64>),
}

impl Tasks {
    pub fn array(count: u64, mut seconds: impl FnMut() -> f64) -> Self {
        Self { source: Source::Array, seconds: (0..count).map(|_| seconds()).collect() }
    }

    pub fn table(header: &'static str, rows: impl IntoIterator<Item = (String, f64)>) -> Self {
        let (rows, seconds) = rows.into_iter().unzip();
        Self { source: Source::Table(header, rows), seconds }
    }

    pub fn files(files: impl Iterator<Item = (u64, f64)>) -> Self {
        let (sizes, seconds) = files.unzip();
        Self { source: Source::Files(sizes), seconds }
    }

    /// With a last factor, `replica`, of so many values that there are at least `count` tasks.
    pub fn sweep(
        count: u64,
        mut factors: Vec<(&'static str, Vec<f64>)>,
        mut seconds: impl FnMut(&[f64]) -> f64,
    ) -> Self {
        let points: u64 = factors.iter().map(|(_, values)| values.len() as u64).product();
        factors.push(("replica", (1..=count.div_ceil(points)).map(|replica| replica as f64).collect()));
        let combinations = factors.iter().fold(vec![Vec::new()], |so_far, (_, values)| {
            so_far.iter().flat_map(|first| values.iter().map(|last| [first, &[*last][..]].concat())).collect()
        });
        let seconds = combinations.iter().map(|values| seconds(values)).collect();
        Self { source: Source::Sweep(factors), seconds }
    }

    /// In whole milliseconds, as they are written.
    pub fn durations(&self) -> impl Iterator<Item = Duration> {
        self.seconds.iter().map(|seconds| Duration::from_millis((seconds * 1e3).ceil() as u64))
    }

    pub fn input_bytes(&self) -> &[u64] {
        if let Source::Files(sizes) = &self.source { sizes } else { &[] }
    }

    /// What real tasks read, in the folder in which they run. All have one size, or Berth would learn from that.
    pub fn write_durations(&self, folder: &Path) -> Result<()> {
        fs::create_dir(folder.join("durations"))?;
        self.durations().zip(1..).try_for_each(|(duration, id)| {
            Ok(fs::write(
                folder.join(format!("durations/{id}")),
                format!("{:010.3}\n", duration.as_secs_f64()),
            )?)
        })
    }
}

impl Source {
    /// Writes its files. Gives its options, and the placeholders that a command would have.
    fn set_up(&self, count: usize, folder: &Path) -> Result<(Vec<String>, Vec<String>)> {
        let placeholder = |name: &str| format!("{{{name}}}");
        Ok(match self {
            Self::Array => (vec![format!("--array=1-{count}")], vec![placeholder("task")]),
            Self::Table(header, rows) => {
                let file = folder.join("tasks.csv");
                fs::write(&file, format!("{header}\n{}\n", rows.join("\n")))?;
                (vec![format!("--table={}", file.display())], header.split(',').map(placeholder).collect())
            }
            Self::Sweep(factors) => {
                let listed =
                    |values: &[f64]| String::from_iter(values.iter().map(|value| format!("{value},")));
                let each = |(name, values): &(&str, Vec<f64>)| {
                    (format!("--sweep={name}={}", listed(values)), placeholder(name))
                };
                factors.iter().map(each).unzip()
            }
            Self::Files(sizes) => {
                for (index, size) in sizes.iter().enumerate() {
                    File::create(folder.join(format!("sample-{index:05}.dat")))?.set_len(*size)?;
                }
                (vec![format!("--each-file={}/*.dat", folder.display())], vec![placeholder("")])
            }
        })
    }
}

impl Trial {
    /// The end of a `berth run` line: all that describes the job. Its input files are written to `folder`.
    pub fn job_words(&self, folder: &Path) -> Result<Vec<String>> {
        let count = self.tasks.seconds.len();
        let (mut words, placeholders) = match self.variant {
            Variant::KnownDurations => {
                let step_ms = self.setting.lifetime.as_millis() / STATED_STEPS;
                let start_up = if self.setting.is_real { START_UP } else { Duration::ZERO };
                let stated = |duration: Duration| {
                    (duration + start_up).as_millis().next_multiple_of(step_ms).to_string()
                };
                let rows = self.tasks.durations().map(stated);
                Source::Table("ms", rows.collect()).set_up(count, folder)?
            }
            _ => self.tasks.source.set_up(count, folder)?,
        };
        words.extend(match self.variant {
            Variant::Berth | Variant::NoDeadline => None,
            Variant::IgnoringDeadline | Variant::NoDeadlineGivenOrder => Some("--order=given".into()),
            Variant::KnownDurations => Some("--time-request={ms}ms".into()),
        });
        words.extend(["--", "sh", "-c", SLEEP, "sh"].map(String::from).into_iter().chain(placeholders));
        Ok(words)
    }
}
