//! Asking Slurm or PBS for allocations: this carries out the allocator's [`Command`]s.
//!
//! Every call here blocks, for as long as the batch system takes and at most a minute for each command.

mod files;
mod pbs;
mod script;
mod slurm;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_core::alloc::{AllocationId, Answer, Command, Spec, Submission, System};

pub use self::files::Files;
pub(crate) use self::slurm::{is_of_the_site as is_of_slurm_site, job_id as slurm_job_id};
use crate::query::{Query, excerpt};
use crate::variables::Variables;

/// A controller under load takes tens of seconds.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Sites explain a refusal in several lines, and the user needs them.
const MESSAGE_CHARS: usize = 600;
/// Words of errors after which a job may have been accepted all the same.
const LOST_ANSWER: [&str; 7] =
    ["timed out", "timeout", "zero bytes", "end of file", "connection reset", "communication", "protocol"];

/// The batch systems as one state folder uses them.
#[derive(Clone, Debug)]
pub struct Submitter {
    variables: Variables,
    /// The `berth` that the nodes are to run.
    program: PathBuf,
    state_folder: PathBuf,
}

enum Failure {
    Refused(String),
    /// The job may exist.
    Unclear(String),
}

/// What a command printed.
struct Said {
    status: std::process::ExitStatus,
    output: String,
    errors: String,
    /// For a person, if it failed.
    message: String,
}

impl Said {
    fn output(self) -> Result<String, String> {
        if self.status.success() { Ok(self.output) } else { Err(self.message) }
    }
}

/// Refuses arguments for `sbatch` or `qsub` that conflict with Berth's own.
pub fn check_arguments(spec: &Spec) -> Result<(), String> {
    match spec.system {
        System::Slurm => slurm::check_arguments(&spec.script),
        System::Pbs => pbs::check_arguments(&spec.script),
    }
}

/// A submission such as a queue would make, for a test or a dry run.
pub fn sample(spec: &Spec) -> Submission {
    Submission {
        id: AllocationId { queue: Default::default(), number: spec.tag.into() },
        name: format!("berth-test-{:08x}", spec.tag),
        nodes: spec.nodes_per_alloc,
        lifetime: spec.lifetime,
        after: None,
        spec: spec.clone(),
    }
}

impl Submitter {
    pub fn new(mut variables: BTreeMap<String, String>, program: PathBuf, state_folder: PathBuf) -> Self {
        let is_in_a_job = variables.contains_key("SLURM_JOB_ID");
        variables.retain(|name, _| slurm::may_inherit(name, is_in_a_job) && !pbs::describes_a_job(name));
        Self { variables: Variables(variables), program, state_folder }
    }

    /// With the variables and the program of this process.
    pub fn here(state_folder: &Path) -> std::io::Result<Self> {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        Ok(Self::new(variables.collect(), std::env::current_exe()?, std::path::absolute(state_folder)?))
    }

    pub fn files(&self) -> Files {
        Files::of(&self.state_folder)
    }

    pub fn script(&self, submission: &Submission) -> Result<Vec<u8>, String> {
        script::write(submission, &self.program, &self.state_folder)
    }

    pub fn execute(&self, command: &Command) -> Answer {
        let query = Query::new(&self.variables, TIMEOUT);
        match command {
            Command::Submit(submission) => match self.submit(submission, &[]) {
                Ok(job) => Answer::Submitted(job),
                Err(Failure::Refused(why)) => Answer::Refused(why),
                Err(Failure::Unclear(why)) => Answer::Failed(why),
            },
            Command::List(System::Slurm, sought) => {
                slurm::list(&query, sought).map_or_else(Answer::Failed, Answer::Listed)
            }
            Command::List(System::Pbs, sought) => {
                pbs::list(&query, sought).map_or_else(Answer::Failed, Answer::Listed)
            }
            Command::Cancel(system, jobs) => {
                cancel(&query, *system, jobs).map_or_else(Answer::Failed, |()| Answer::Cancelled)
            }
        }
    }

    /// Has the batch system judge a queue's request, and runs nothing. One that passes may get a warning.
    pub fn test(&self, spec: &Spec) -> Result<Option<String>, String> {
        let submission = sample(spec);
        let result = match spec.system {
            System::Slurm => self
                .run_submit(&submission, &["--test-only"])
                .map(|said| slurm::doubt(&Query::new(&self.variables, TIMEOUT), &said.errors, spec.lifetime)),
            // PBS has no test, so a job is submitted on hold and deleted.
            System::Pbs => self.submit(&submission, &["-h"]).and_then(|job| {
                cancel(&Query::new(&self.variables, TIMEOUT), System::Pbs, std::slice::from_ref(&job))
                    .map(|()| None)
                    .map_err(|why| {
                        Failure::Unclear(format!("the held test job {job} was not deleted: {why}"))
                    })
            }),
        };
        self.files().remove(submission.id);
        result.map_err(|(Failure::Refused(why) | Failure::Unclear(why))| why)
    }

    fn submit(&self, submission: &Submission, extra: &[&str]) -> Result<String, Failure> {
        let output = self.run_submit(submission, extra)?.output;
        // Sites' wrappers print lines of their own, before or after.
        let job = output.lines().rev().map(str::trim).find_map(match submission.spec.system {
            System::Slurm => slurm::job_id,
            System::Pbs => pbs::job_id,
        });
        job.map(String::from)
            .ok_or_else(|| Failure::Unclear(format!("no job id was printed: {}", excerpt(&output))))
    }

    fn run_submit(&self, submission: &Submission, extra: &[&str]) -> Result<Said, Failure> {
        let (query, files, script) =
            (Query::new(&self.variables, TIMEOUT), self.files(), &submission.spec.script);
        self.script(submission)
            .and_then(|text| files.create(submission.id, &text))
            .map_err(Failure::Refused)?;
        let (program, own) = match submission.spec.system {
            System::Slurm => ("sbatch", slurm::arguments(&files.log(submission.id))),
            System::Pbs => ("qsub", Vec::new()),
        };
        let mut command = query.command(program).map_err(|why| Failure::Refused(why + " of the server"))?;
        command.args(own).args(extra).args(&script.arguments).arg(files.script(submission.id));
        // The server's own folder may be long gone.
        let folder = script.folder.as_ref().map(|folder| Path::new(OsStr::from_bytes(folder)));
        command.current_dir(folder.filter(|folder| folder.is_dir()).unwrap_or(&self.state_folder));
        // The job inherits these variables, and is not meant to get the C locale of our queries.
        match self.variables.get("LC_ALL") {
            Some(locale) => command.env("LC_ALL", locale),
            None => command.env_remove("LC_ALL"),
        };
        let said = finish(&query, program, &mut command).map_err(Failure::Unclear)?;
        if said.status.success() {
            return Ok(said);
        }
        let lowercase = said.message.to_lowercase();
        let is_unclear =
            said.status.code().is_none() || LOST_ANSWER.iter().any(|words| lowercase.contains(words));
        Err(if is_unclear { Failure::Unclear(said.message) } else { Failure::Refused(said.message) })
    }
}

fn cancel(query: &Query, system: System, jobs: &[String]) -> Result<(), String> {
    let program = match system {
        System::Slurm => "scancel",
        System::Pbs => "qdel",
    };
    run(query, program, jobs)?.output().map(drop)
}

fn run(query: &Query, program: &str, arguments: &[impl AsRef<OsStr>]) -> Result<Said, String> {
    finish(query, program, query.command(program)?.args(arguments))
}

/// Of a command that succeeds, or else the site's words.
pub(crate) fn output_of(
    query: &Query,
    program: &str,
    command: &mut std::process::Command,
) -> Result<String, String> {
    finish(query, program, command)?.output()
}

fn finish(query: &Query, program: &str, command: &mut std::process::Command) -> Result<Said, String> {
    let (status, [output, errors]) = query.finish(program, command)?;
    let message = match one_line(if errors.trim().is_empty() { &output } else { &errors }) {
        words if words.is_empty() => format!("{program} failed ({status})"),
        words if words.starts_with(program) => words,
        words => format!("{program}: {words}"),
    };
    Ok(Said { status, output, errors, message })
}

fn one_line(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    lines.join("; ").chars().take(MESSAGE_CHARS).collect()
}
