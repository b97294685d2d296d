//! `hq submit`

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::job::{Array, Sink, Step, Template, Value};
use clap::{Args, ValueEnum};
use serde_json::json;

use super::{Context, Mode, Words, paths, refusal, resources, unsupported};
use crate::commands::{job, submit};
use crate::error::{Result, SUCCESS, refuse};
use crate::folder::{self, Folder};
use crate::job::{Draft, JobArgs, check_own_files, script};
use crate::options::{self, overlay};
use crate::show;

#[derive(Args)]
pub struct Submit {
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
    /// Wait until the job has ended
    #[arg(long, visible_alias = "progress")]
    wait: bool,
    /// Whether to read #HQ lines; `auto` reads those of a .sh file
    #[arg(long, default_value = "auto")]
    directives: Directives,
}

#[derive(Clone, Copy, ValueEnum)]
enum Directives {
    Auto,
    File,
    Off,
}

#[derive(Clone, Copy, ValueEnum)]
enum Pin {
    Taskset,
    Omp,
}

/// Those that can also stand in `#HQ` lines. Values that Berth takes as they are, it checks itself.
#[derive(Args, Clone, Default)]
struct Options {
    #[arg(long)]
    name: Option<String>,
    #[arg(long)]
    cpus: Option<String>,
    #[arg(long, value_name = "NAME=AMOUNT")]
    resource: Vec<String>,
    #[arg(long)]
    pin: Option<Pin>,
    #[arg(long)]
    array: Option<String>,
    #[arg(long, value_name = "FILE", conflicts_with = "array")]
    each_line: Option<OsString>,
    #[arg(long)]
    time_request: Option<String>,
    #[arg(long)]
    time_limit: Option<String>,
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<String>,
    #[arg(long)]
    max_fails: Option<String>,
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    crash_limit: Option<u32>,
    #[arg(long, value_name = "K=V")]
    env: Vec<OsString>,
    #[arg(long)]
    cwd: Option<OsString>,
    #[arg(long)]
    stdout: Option<OsString>,
    #[arg(long)]
    stderr: Option<OsString>,
    /// For one task, a file for all its output; otherwise `berth log` has the output
    #[arg(long, visible_alias = "log", value_name = "PATH")]
    stream: Option<OsString>,
}

impl Options {
    fn over(self, base: &Self) -> Self {
        let has_source = self.array.is_some() || self.each_line.is_some();
        let source = if has_source { &self } else { base };
        let (array, each_line) = (source.array.clone(), source.each_line.clone());
        overlay!(
            self, base;
            name, cpus, pin, time_request, time_limit, priority, max_fails, crash_limit, cwd, stdout, stderr, stream;
            array: array,
            each_line: each_line,
            resource: [&base.resource[..], &self.resource].concat(),
            env: [&base.env[..], &self.env].concat()
        )
    }

    /// All but the paths, whose placeholders Berth's flags cannot express.
    fn translated(&self) -> Result<options::Options> {
        let bind = match self.pin {
            None => "none",
            Some(Pin::Taskset) => "cores",
            Some(Pin::Omp) => "threads",
        };
        let mut words = Words::of("--no-placeholders")
            .with("bind", [bind])
            .with("name", &self.name)
            .with("array", &self.array)
            .with("each-line", &self.each_line)
            .with("time-request", &self.time_request)
            .with("time-limit", &self.time_limit)
            .with("priority", &self.priority)
            .with("max-fails", &self.max_fails)
            .with("max-requeues", self.crash_limit.map(|crashes| (crashes - 1).to_string()))
            .with("env", &self.env);
        for request in
            self.resource.iter().cloned().chain(self.cpus.iter().map(|cpus| format!("cpus={cpus}")))
        {
            words = words.then(resources::request(&request)?);
        }
        options::from_words(&words.0)
    }

    /// Numbers the tasks, and gives them their paths and variables, as HyperQueue would.
    fn adapt(&self, Step { array, plan, program, .. }: &mut Step, submit_dir: &[u8]) -> Result<()> {
        if self.array.is_none() {
            *array = Array::consecutive(0, plan.count());
        }
        let cwd =
            self.cwd.as_ref().map(|cwd| paths::template(cwd.as_bytes(), submit_dir, None)).transpose()?;
        let folder = cwd.clone().unwrap_or_else(|| Template::literal(submit_dir));
        let sink = |own: &Option<OsString>, stream: &str| match (own, &self.stream) {
            (Some(path), _) => paths::sink(path, submit_dir, &folder),
            (None, Some(path)) if plan.count() > 1 || Path::new(path).is_dir() => Ok(Sink::Capture),
            (None, Some(path)) => paths::sink(path, submit_dir, &folder),
            (None, None) => paths::sink(
                format!("%{{CWD}}/job-%{{JOB_ID}}/%{{TASK_ID}}.{stream}").as_ref(),
                submit_dir,
                &folder,
            ),
        };
        (program.stdout, program.stderr) = (sink(&self.stdout, "stdout")?, sink(&self.stderr, "stderr")?);
        program.cwd = cwd;
        let values = [
            ("HQ_JOB_ID", Value::Job),
            ("HQ_TASK_ID", Value::Task),
            ("HQ_INSTANCE_ID", Value::EarlierAttempts),
            ("HQ_CPUS", Value::Cpus),
        ];
        let variables = (values.into_iter().chain(plan.entry_bytes.map(|_| ("HQ_ENTRY", Value::Entry))))
            .map(|(name, value)| (name, Template::value(value)))
            .chain([("HQ_SUBMIT_DIR", Template::literal(submit_dir))]);
        program
            .environment
            .splice(..0, variables.map(|(name, value)| (name.as_bytes().to_vec().into(), value)));
        match plan.count() > 1 && check_own_files(program).is_err() {
            true => refuse!(
                "{}; put %{{TASK_ID}} into the path",
                unsupported("one output file for several tasks")
            ),
            false => Ok(()),
        }
    }
}

impl Submit {
    fn draft(self) -> Result<Draft> {
        let Self { command, mut options, directives, .. } = self;
        let path = Path::new(&command[0]);
        let is_script = match directives {
            Directives::Auto => path.extension().is_some_and(|extension| extension == "sh") && path.is_file(),
            Directives::File => true,
            Directives::Off => false,
        };
        if is_script {
            let mut written = Options::default();
            script::each_directive(&script::head(path)?, path, "#HQ", |words| {
                written = options::try_from_words::<Options>(words).map_err(refusal)?.over(&written);
                Ok(())
            })?;
            options = options.over(&written);
        }
        let mut draft = JobArgs::new(command, is_script, options.translated()?).draft()?;
        // Of the task that submits this job, if one does.
        draft.job.environment.retain(|(name, _)| &name[..] != b"HQ_ENTRY");
        draft.steps.iter_mut().try_for_each(|step| options.adapt(step, &draft.job.folder))?;
        Ok(draft)
    }

    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        let (waits, draft) = (self.wait, self.draft()?);
        let is_captured = draft
            .steps
            .iter()
            .any(|step| [&step.program.stdout, &step.program.stderr].contains(&&Sink::Capture));
        let folder = &mut Folder::connect(&context.global)?;
        let id = submit::queue_and_warn(folder, draft)?;
        if is_captured {
            let dir = folder::flag(&folder.path);
            show::note(&format!("--stream writes no files here; `berth log {id}{dir}` prints the output"));
        }
        show::print(match context.mode {
            Mode::Cli => format!("Job submitted successfully, job ID: {id}"),
            Mode::Json => json!({"id": id.0}).to_string(),
            Mode::Quiet => id.to_string(),
        })?;
        if waits { job::wait(folder, &[id]).map(|jobs| job::exit_code(&jobs)) } else { Ok(SUCCESS) }
    }
}
