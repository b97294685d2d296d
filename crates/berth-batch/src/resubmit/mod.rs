//! Submitting the job script that this process runs in once more, to start when this job has ended.

mod request;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::query::{Query, excerpt};
use crate::variables::Variables;
use crate::{Allocation, System, slurm, submit};

/// A controller under load takes tens of seconds.
const TIMEOUT: Duration = Duration::from_secs(60);
/// How the path ends under which Slurm runs its copy of the script.
const SPOOLED: &str = "/slurm_script";
/// Variables that Slurm sets beside those which describe a place.
const OF_THE_JOB: [&str; 3] = ["ENVIRONMENT", "GPU_DEVICE_ORDINAL", "SHLVL"];
/// The only ones of Berth's that are settings, and say nothing of a task.
const SETTINGS: [&str; 3] = ["BERTH_DIR", "BERTH_LISTEN", "BERTH_LOG"];

/// A process as it was started.
pub struct Ancestor {
    pub arguments: Vec<String>,
    pub variables: BTreeMap<String, String>,
}

/// All that the next job is made from. It is gathered early, since there is little time at the end.
pub struct Resubmission {
    job: Allocation,
    name: String,
    options: Vec<String>,
    /// Slurm removes its copy when the script's shell ends, which TERM may bring about before our end.
    text: Vec<u8>,
    arguments: Vec<String>,
    /// Those that the script began with, less this job's.
    variables: BTreeMap<String, String>,
    folder: Option<PathBuf>,
}

pub enum Successor {
    Submitted(String),
    /// As by an earlier command of the same script.
    Waiting(String),
}

fn is_passed_on(name: &str) -> bool {
    match name {
        _ if name.starts_with("BERTH_") => SETTINGS.contains(&name),
        _ if name.starts_with("SLURM") => submit::is_of_slurm_site(name),
        _ => {
            !(berth_core::job::describes_a_place(name.as_bytes())
                || OF_THE_JOB.contains(&name)
                || name.starts_with("SRUN_")
                || name == "SBATCH_WAIT")
        }
    }
}

impl Resubmission {
    /// `ancestors` are this process's, the nearest first. An error says why it cannot be done.
    pub fn prepare(job: &Allocation, ancestors: impl Iterator<Item = Ancestor>) -> Result<Self, String> {
        if job.system != System::Slurm {
            return Err(format!("it works only with Slurm, and this is a job of {}", job.system.name()));
        } else if slurm::is_inside_step(&job.variables) {
            return Err("this run was started by srun, and not by the job script itself".into());
        }
        let shown = Query::new(&job.variables, TIMEOUT).run("scontrol", &["show", "job", &job.id])?;
        let shown = request::Shown::of(&shown, &job.id)?;
        let with_script = |Ancestor { arguments, variables }| {
            let position = arguments.iter().position(|word: &String| word.ends_with(SPOOLED))?;
            Some((arguments[position..].to_vec(), Variables(variables)))
        };
        let Some((script, original)) = ancestors.filter_map(with_script).last() else {
            return Err(
                "the job script and its arguments are not in sight, as after `exec` or in a container".into(),
            );
        };
        if script.iter().any(|word| word.contains(char::REPLACEMENT_CHARACTER)) {
            return Err("an argument of the job script is not UTF-8".into());
        }
        job.variables.find_program("sbatch")?;
        let mut options = vec!["--parsable".into(), format!("--dependency=afterany:{}", job.id)];
        options.extend(shown.options(&original));
        options.extend(shown.files(job));
        let (path, arguments) = (&script[0], script[1..].to_vec());
        let text = std::fs::read(path).map_err(|error| format!("cannot read {path}: {error}"))?;
        let folder = original.get("SLURM_SUBMIT_DIR").map(PathBuf::from).filter(|folder| folder.is_dir());
        let Variables(mut variables) = original;
        variables.retain(|name, value| is_passed_on(name) && !value.contains(char::REPLACEMENT_CHARACTER));
        Ok(Self { job: job.clone(), name: shown.name().into(), options, text, arguments, variables, folder })
    }

    /// Slurm ends a job in the same way whether its time is up or its user has cancelled it, so it has
    /// to be asked. Gives a successor that there is already.
    fn look(&self, query: &Query, signal: Option<Signal>) -> Result<Option<String>, String> {
        let user = format!("--user={}", nix::unistd::getuid());
        let listed = query.run("squeue", &["-h", "--all", "--states=all", &user, "--format=%A|%T|%r|%E|%j"]);
        let listed = match listed {
            Ok(listed) => listed,
            Err(_) if signal.is_none() => return Ok(None),
            Err(why) => return Err(format!("it may have been cancelled, and {why}")),
        };
        let rows = Vec::from_iter(listed.lines().map(|line| Vec::from_iter(line.splitn(5, '|'))));
        let dependency = format!("afterany:{}", self.job.id);
        let successor = rows.iter().find(|row| {
            matches!(row[..], [_, "PENDING", _, after, name]
                if name == self.name && after.split('(').next() == Some(&dependency))
        });
        match rows.iter().find(|row| row[0] == self.job.id).map(Vec::as_slice) {
            Some([_, "TIMEOUT", ..] | [_, _, "TimeLimit", ..]) => {}
            Some([_, "RUNNING", ..]) if signal != Some(Signal::SIGTERM) => {}
            None if signal.is_none() => {}
            _ => return Err("the job was cancelled or preempted before its time was up".into()),
        }
        Ok(successor.map(|row| row[0].into()))
    }

    /// `signal` is the one that has stopped the run. The script is written to `copy`, an absolute path.
    /// `note` is called just before `sbatch`, and may veto it.
    pub fn submit(
        &self,
        signal: Option<Signal>,
        copy: &Path,
        note: impl FnOnce() -> Result<(), String>,
    ) -> Result<Successor, String> {
        // The question must leave time for the submission.
        if let Some(id) = self.look(&Query::new(&self.job.variables, TIMEOUT / 12), signal)? {
            return Ok(Successor::Waiting(id));
        }
        let query = Query::new(&self.job.variables, TIMEOUT);
        let mut command = query.command("sbatch")?;
        std::fs::write(copy, &self.text)
            .map_err(|error| format!("cannot write {}: {error}", copy.display()))?;
        command.env_clear().envs(&self.variables).args(&self.options).arg(copy).args(&self.arguments);
        self.folder.iter().for_each(|folder| _ = command.current_dir(folder));
        note()?;
        let output = submit::output_of(&query, "sbatch", &mut command)?;
        let id = output.lines().rev().map(str::trim).find_map(submit::slurm_job_id);
        id.map(|id| Successor::Submitted(id.into()))
            .ok_or_else(|| format!("sbatch has printed no job id: {}", excerpt(&output)))
    }
}
