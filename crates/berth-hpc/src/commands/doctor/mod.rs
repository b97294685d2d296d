//! `berth doctor`

mod folders;
mod node;
mod trials;

use std::path::Path;
use std::sync::mpsc::channel;
use std::time::{Duration, Instant};

use clap::Args;
use console::style;
use serde_json::{Value, json};

use crate::error::{Error, Result, SUCCESS};
use crate::global::Global;
use crate::show;

/// For all checks, which run side by side.
const PATIENCE: Duration = Duration::from_secs(55);
/// Variables that bear on Berth, by the start of their names.
const OF_INTEREST: [&str; 12] = [
    "BERTH_",
    "SLURM_",
    "PBS_",
    "LSB_",
    "FLUX_",
    "OMPI_",
    "PMI",
    "I_MPI_",
    "CUDA_VISIBLE",
    "ROCR_",
    "APPTAINER",
    "TMPDIR",
];

#[derive(Args)]
pub struct Doctor {}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Ok,
    Advice,
    Failed,
}

struct Check {
    verdict: Verdict,
    /// It goes into the block for bug reports, so it has no path, address or variable's value.
    fact: String,
    advice: String,
}

impl Check {
    fn ok(fact: impl Into<String>) -> Self {
        Self { verdict: Verdict::Ok, fact: fact.into(), advice: String::new() }
    }

    fn advise(fact: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Advice, advice: advice.into(), ..Self::ok(fact) }
    }

    fn fail(fact: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { verdict: Verdict::Failed, ..Self::advise(fact, advice) }
    }

    fn word(&self) -> &'static str {
        ["ok", "advice", "failed"][self.verdict as usize]
    }
}

/// Each gets the state folder.
type Checker = fn(&Path) -> Check;
const CHECKS: [(&str, Checker); 10] = [
    ("state folder", folders::state),
    ("scratch", folders::scratch),
    ("batch system", node::batch_system),
    ("tasks", trials::tasks),
    ("server", trials::server),
    ("MPI", trials::mpi),
    ("hardware", node::hardware),
    ("cgroups", node::cgroups),
    ("containers", node::containers),
    ("defaults", node::defaults),
];

/// A check that hangs, as on a file system, is left behind.
fn check_all(folder: &Path) -> Result<Vec<(&'static str, Check)>> {
    let (end, mut answers) = (Instant::now() + PATIENCE, Vec::new());
    for (name, check) in CHECKS {
        let ((sender, answer), folder) = (channel(), folder.to_owned());
        std::thread::Builder::new().spawn(move || sender.send(check(&folder)).is_ok())?;
        answers.push((name, answer));
    }
    let silent = |_| Check::fail("no answer in time", "A file system or a command hangs here.");
    let left = || end.saturating_duration_since(Instant::now());
    Ok(answers
        .into_iter()
        .map(|(name, answer)| (name, answer.recv_timeout(left()).unwrap_or_else(silent)))
        .collect())
}

fn report(checks: &[(&str, Check)]) -> String {
    let system = nix::sys::utsname::uname()
        .map(|name| format!("Linux {} on {}", name.release().display(), name.machine().display()));
    let mut names = Vec::from_iter(std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()));
    names.retain(|name| OF_INTEREST.iter().any(|start| name.starts_with(start)));
    names.sort();
    let head = format!("berth {}, {}", env!("CARGO_PKG_VERSION"), system.unwrap_or_default());
    let facts = checks.iter().map(|(name, check)| format!("{name}: {}: {}", check.word(), check.fact));
    let lines =
        [head].into_iter().chain(facts).chain([format!("variables that are set: {}", names.join(" "))]);
    Vec::from_iter(lines.map(show::safe)).join("\n")
}

impl Doctor {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let checks = check_all(&global.path()?)?;
        if global.json {
            let object = |(name, check): &(&str, Check)| {
                let advice = Some(&check.advice).filter(|advice| !advice.is_empty());
                json!({"check": name, "verdict": check.word(), "fact": check.fact, "advice": advice})
            };
            show::print(
                json!({"checks": Value::from_iter(checks.iter().map(object)), "report": report(&checks)}),
            )?;
        } else {
            for (name, check) in &checks {
                let word = style(format!("{:6}", check.word()));
                let word = [word.clone().green(), word.clone().yellow(), word.red()][check.verdict as usize]
                    .to_string();
                show::print(format_args!("{word}  {name:12}  {}", show::safe(&check.fact)))?;
                (!check.advice.is_empty())
                    .then(|| show::print(format_args!("{:22}{}", "", show::safe(&check.advice))))
                    .transpose()?;
            }
            show::print(format_args!(
                "\nFor a bug report; it has no paths, keys or values of variables:\n\n```\n{}\n```",
                report(&checks)
            ))?;
        }
        match checks.iter().filter(|(_, check)| check.verdict == Verdict::Failed).count() {
            0 => Ok(SUCCESS),
            count => Err(Error::System(format!("{} failed", show::count(count as u64, "check")))),
        }
    }
}
