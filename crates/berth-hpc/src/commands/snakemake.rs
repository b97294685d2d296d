//! `berth snakemake`: the three commands that Snakemake's `cluster-generic` executor calls. Profiles
//! that users have written with `berth setup snakemake` name them, so they must stay.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use berth_core::{JobId, State};
use bstr::ByteSlice;
use clap::Subcommand;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::submit;
use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::from_words;
use crate::show;
use crate::show::task;
use berth_client::Folder;
use berth_spec::{JobArgs, ScriptFile};

#[derive(Subcommand)]
pub enum Command {
    Submit { script: PathBuf },
    Status { job: u64 },
    Cancel { jobs: Vec<u64> },
}

/// What Snakemake says of a job in a comment of its script.
#[derive(Deserialize)]
struct Properties {
    #[serde(alias = "groupid")]
    rule: String,
    threads: u32,
    resources: Map<String, Value>,
}

impl Properties {
    fn read(script: &Path) -> Result<Self> {
        let unusable = |why: String| Error::Usage(format!("cannot use {}: {why}", script.display()));
        let text = std::fs::read(script).map_err(|error| unusable(error.to_string()))?;
        let line = text.lines().find_map(|line| line.strip_prefix(b"# properties = "));
        let line = line.ok_or_else(|| unusable("it lacks the line `# properties = {properties}`".into()))?;
        // Python writes these bare, as for a rule's `params`, and JSON has no such numbers.
        let line = line.replace("-Infinity", "null").replace("Infinity", "null").replace("NaN", "null");
        serde_json::from_slice(&line).map_err(|error| unusable(error.to_string()))
    }

    /// The first of these resources that the rule has, unless it is zero.
    fn amount(&self, names: &[&str]) -> Result<Option<f64>> {
        let Some((name, value)) = names.iter().find_map(|name| self.resources.get_key_value(*name)) else {
            return Ok(None);
        };
        match value.as_f64().or_else(|| value.as_str()?.parse().ok()) {
            Some(amount) => Ok(Some(amount).filter(|amount| *amount != 0.0)),
            None => refuse!("the resource `{name}` must be a number, not {value}"),
        }
    }

    fn flags(&self) -> Result<Vec<OsString>> {
        let mut flags = vec![format!("--name={}", self.rule), format!("--cores={}", self.threads.max(1))];
        flags.extend(self.amount(&["mem_mb", "mem_mib"])?.map(|size| format!("--mem={size}M")));
        flags.extend(self.amount(&["gpu", "gpus", "nvidia_gpu"])?.map(|count| format!("--gpus={count}")));
        if let Some(minutes) = self.amount(&["runtime"])? {
            flags.extend([format!("--time-request={minutes}m"), format!("--time-limit={minutes}m")]);
        }
        if let Some(extra) = self.resources.get("berth_extra") {
            let Some(words) = extra.as_str().and_then(shlex::split) else {
                refuse!("the resource `berth_extra` must be options as they are typed, not {extra}")
            };
            flags.extend(words);
        }
        Ok(flags.into_iter().chain(["--no-placeholders".into()]).map(OsString::from).collect())
    }
}

fn status(folder: &mut Folder, id: JobId) -> Result<&'static str> {
    // Snakemake would give up the whole workflow on an error, and will run this job again on a failure.
    let Some(job) = folder.find_job(id)? else {
        show::warning(&format!("there is no job {id}"));
        return Ok("failed");
    };
    match job.state() {
        State::Waiting | State::Running => Ok("running"),
        State::Succeeded => Ok("success"),
        State::Failed | State::Cancelled | State::Skipped => {
            // Not the end of its stderr, which is Snakemake's own summary and never the cause.
            let fate = folder.first_tasks(id, State::Failed, 1)?.first().map(task::fate);
            show::say(&format!(
                "job {id} ({}) {}; see `berth log {id} --stderr{}`",
                show::safe(&job.name),
                fate.unwrap_or_else(|| format!("was {}", job.state().name())),
                berth_client::location::flag(&folder.path)
            ));
            Ok("failed")
        }
    }
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        match self {
            Self::Submit { script } => {
                let properties = Properties::read(&script)?;
                let options = properties.flags().and_then(|flags| Ok(from_words(&flags)?));
                let options = options.map_err(|error| error.at(format!("rule {}", properties.rule)))?;
                let draft = JobArgs::new(Some(ScriptFile::read(&script)?), Vec::new(), options)
                    .draft(&show::submitter())?;
                show::print(submit::queue_and_warn(&mut global.connect()?, draft)?)?;
            }
            Self::Status { job } => show::print(status(&mut global.open()?, JobId(job))?)?,
            // Without waiting for the tasks to end: Snakemake allows two seconds.
            Self::Cancel { jobs } => {
                global.connect()?.cancel(jobs.into_iter().map(JobId).collect())?;
            }
        }
        Ok(SUCCESS)
    }
}
