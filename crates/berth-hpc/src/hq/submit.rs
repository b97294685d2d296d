//! `hq submit`

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use berth_core::JobId;
use berth_core::job::{Array, Job, Sink, Step, Template, Value};
use clap::{Args, ValueEnum};

use super::context::{Context, Words, refusal, unsupported};
use super::{entries, ids, open, paths, resources};
use crate::commands::{job, submit};
use crate::error::{Result, SUCCESS, refuse};
use crate::options;
use crate::show;
use berth_spec::directives::{Directive, HQ};
use berth_spec::{Draft, JobArgs, ScriptFile, check_own_files, overlay};

/// As many as Berth counts.
const MOST_CRASHES: u32 = 1_000_000;

#[derive(Args)]
pub struct Submit {
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
    /// Add the tasks to this job, which `job open` has made
    #[arg(long, value_name = "ID")]
    job: Option<u64>,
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
    #[arg(long, value_parser = ids::array)]
    array: Option<Array>,
    #[arg(long, value_name = "FILE")]
    each_line: Option<PathBuf>,
    #[arg(long, value_name = "FILE", conflicts_with = "each_line")]
    from_json: Option<PathBuf>,
    #[arg(long)]
    time_request: Option<String>,
    #[arg(long)]
    time_limit: Option<String>,
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<String>,
    #[arg(long)]
    max_fails: Option<String>,
    #[arg(long, value_name = "N|unlimited|never-restart", value_parser = crash_limit)]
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

fn crash_limit(text: &str) -> std::result::Result<u32, &'static str> {
    match text {
        "never-restart" => Ok(1),
        "unlimited" => Ok(MOST_CRASHES),
        _ => text
            .parse()
            .ok()
            .filter(|count| *count > 0)
            .ok_or("expected a number from 1 on, `unlimited` or `never-restart`"),
    }
}

impl Options {
    fn over(self, base: &Self) -> Self {
        let source = if self.each_line.is_some() || self.from_json.is_some() { &self } else { base };
        let (each_line, from_json) = (source.each_line.clone(), source.from_json.clone());
        overlay!(
            self, base;
            name, cpus, pin, array, time_request, time_limit, priority, max_fails, crash_limit, cwd, stdout, stderr, stream;
            from_json: from_json,
            each_line: each_line,
            resource: [&base.resource[..], &self.resource].concat(),
            env: [&base.env[..], &self.env].concat()
        )
    }

    /// All but the paths, whose placeholders Berth's flags cannot express.
    fn translated(&mut self) -> Result<options::Options> {
        let bind = match self.pin {
            None => "none",
            Some(Pin::Taskset) => "cores",
            Some(Pin::Omp) => "threads",
        };
        let mut words = Words::of("--no-placeholders")
            .with("bind", [bind])
            .with("name", &self.name)
            .with("time-request", &self.time_request)
            .with("time-limit", &self.time_limit)
            .with("priority", &self.priority)
            .with("max-fails", &self.max_fails)
            .with("max-requeues", self.crash_limit.map(|crashes| (crashes - 1).to_string()))
            .with("env", &self.env);
        for request in self.requests() {
            words = words.then(resources::request(&request)?);
        }
        let mut options: options::Options = options::from_words(&words.0)?;
        let source = &mut options.task.inputs.source;
        let listed = match (&self.from_json, &self.each_line) {
            (Some(file), _) => Some(entries::of_json(file)?),
            (None, Some(file)) if self.array.is_some() => Some(entries::of_lines(file)?),
            _ => None,
        };
        match (listed, &mut self.array) {
            (Some(all), Some(array)) => {
                (source.listed, *array) =
                    entries::choose(all, array).map(|(chosen, ids)| (Some(chosen), ids))?
            }
            (Some(all), None) => source.listed = Some(all),
            (None, array) => (source.array, source.each_line) = (array.clone(), self.each_line.clone()),
        }
        Ok(options)
    }

    fn requests(&self) -> impl Iterator<Item = String> {
        self.resource.iter().cloned().chain(self.cpus.iter().map(|cpus| format!("cpus={cpus}")))
    }

    /// Numbers the tasks, and gives them their paths and variables, as HyperQueue would.
    fn adapt(&self, Step { array, plan, program, .. }: &mut Step, submit_dir: &[u8]) -> Result<()> {
        *array = self.array.clone().unwrap_or(Array::consecutive(0, plan.count()));
        // No shell has seen a path in a directive or in quotes.
        let expanded = |path: &Option<OsString>| {
            let expand = |path: &OsString| {
                berth_spec::paths::of_file(path.as_ref(), &show::submitter()).map(OsString::from)
            };
            path.as_ref().map(expand).transpose()
        };
        let [cwd, stdout, stderr, streamed] =
            [&self.cwd, &self.stdout, &self.stderr, &self.stream].map(expanded);
        let (cwd, streamed) =
            (cwd?.map(|cwd| paths::template(cwd.as_bytes(), submit_dir, None)).transpose()?, streamed?);
        let folder = cwd.clone().unwrap_or_else(|| Template::literal(submit_dir));
        let sink = |own: &Option<OsString>, stream: &str| match (own, &streamed) {
            (Some(path), _) => paths::sink(path, submit_dir, &folder),
            (None, Some(path)) if plan.count() > 1 || Path::new(path).is_dir() => Ok(Sink::Capture),
            (None, Some(path)) => paths::sink(path, submit_dir, &folder),
            (None, None) => paths::sink(
                format!("%{{CWD}}/job-%{{JOB_ID}}/%{{TASK_ID}}.{stream}").as_ref(),
                submit_dir,
                &folder,
            ),
        };
        (program.stdout, program.stderr) = (sink(&stdout?, "stdout")?, sink(&stderr?, "stderr")?);
        program.cwd = cwd;
        // Several jobs may stream to one place.
        program.appends = self.stream.is_some() && self.stdout.is_none() && self.stderr.is_none();
        let values = [
            ("HQ_JOB_ID", Value::Job),
            ("HQ_TASK_ID", Value::Task),
            ("HQ_INSTANCE_ID", Value::EarlierAttempts),
            ("HQ_CPUS", Value::Cpus),
        ];
        let variables = (values.into_iter().chain(plan.entry_bytes.map(|_| ("HQ_ENTRY", Value::Entry))))
            .map(|(name, value)| (name, Template::value(value)))
            .chain([("HQ_SUBMIT_DIR", Template::literal(submit_dir))])
            .chain(
                self.pin
                    .and_then(|pin| pin.to_possible_value())
                    .map(|pin| ("HQ_PIN", Template::literal(pin.get_name()))),
            )
            .map(|(name, value)| (name.to_owned(), value))
            .chain(resources::variables(self.requests())?);
        program.environment.splice(..0, variables.map(|(name, value)| (name.into_bytes().into(), value)));
        match plan.count() > 1 && check_own_files(program).is_err() {
            true => refuse!(
                "{}; put %{{TASK_ID}} into the path",
                unsupported("one output file for several tasks")
            ),
            false => Ok(()),
        }
    }
}

/// Those of the task that submits this job, if one does.
pub fn drop_own_variables(job: &mut Job) {
    job.environment.retain(|(name, _)| {
        !["HQ_ENTRY", "HQ_PIN", "HQ_RESOURCE_"].iter().any(|start| name.starts_with(start.as_bytes()))
    });
}

impl Submit {
    /// Also tells whether the user has given the tasks' ids.
    fn draft(self) -> Result<(Draft, bool)> {
        let Self { mut command, mut options, directives, job, .. } = self;
        let (path, submitter) = (Path::new(&command[0]), &show::submitter());
        let is_script = match directives {
            Directives::Auto => path.extension().is_some_and(|extension| extension == "sh") && path.is_file(),
            Directives::File => true,
            Directives::Off => false,
        };
        let script = is_script.then(|| ScriptFile::read(path)).transpose()?;
        if let Some(ScriptFile { text, name, .. }) = &script {
            let mut written = Options::default();
            for Directive { line, words, .. } in HQ.read(text, name, submitter)? {
                let parsed = options::try_from_words::<Options>(&words);
                written =
                    parsed.map_err(|error| refusal(error).at(format!("{name} line {line}")))?.over(&written);
            }
            options = options.over(&written);
            command.remove(0);
        }
        if job.is_some() && [options.name.take(), options.max_fails.take()] != [None, None] {
            show::note("--name and --max-fails are ignored with --job; give them to `hq job open`");
        }
        let mut draft = JobArgs::new(script, command, options.translated()?).draft(submitter)?;
        drop_own_variables(&mut draft.job);
        for step in &mut draft.steps {
            options.adapt(step, &draft.job.folder)?;
            step.note_protocol(draft.job.script.as_ref().is_some_and(|script| script.text.is_some()));
        }
        Ok((draft, options.array.is_some()))
    }

    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        let (waits, open_job) = (self.wait, self.job.map(JobId));
        if waits && open_job.is_some() {
            refuse!(
                "{}; use `hq job close`, then `hq job wait`",
                unsupported("--wait or --progress with --job")
            );
        }
        let (draft, has_own_ids) = self.draft()?;
        let is_captured = draft
            .steps
            .iter()
            .any(|step| [&step.program.stdout, &step.program.stderr].contains(&&Sink::Capture));
        let folder = &mut context.global.connect()?;
        let id = match open_job {
            Some(id) => open::add(folder, id, draft, has_own_ids).map(|()| id)?,
            None => submit::queue_and_warn(folder, draft)?,
        };
        if is_captured {
            let dir = berth_client::location::flag(&folder.path);
            show::note(&format!("--stream writes no files here; `berth log {id}{dir}` prints the output"));
        }
        context.print_id(id, format!("Job submitted successfully, job ID: {id}"))?;
        if waits { job::wait(folder, &[id]).map(|jobs| job::exit_code(&jobs)) } else { Ok(SUCCESS) }
    }
}
