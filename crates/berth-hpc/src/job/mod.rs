//! From what a user typed and saved to a job. Everything that can be wrong with it is found here,
//! before anything starts.

mod input;
mod outputs;
mod pieces;
mod placeholders;
pub mod script;
mod shell;
mod spool;
mod step;
mod table;
mod workflow;

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use berth_core::job::{Job, LauncherWishes, Limits, Step, describes_a_place};
use clap::Args;

pub use self::outputs::check_own_files;
pub use self::spool::Spool;
use crate::error::{Error, Result, refuse};
use crate::options::{Export, Options, Selection};
use crate::show;

/// Names are shown in tables, a page of them at a time.
const MAX_NAME_BYTES: usize = 256;

#[derive(Args, Default)]
pub struct JobArgs {
    /// A script, whose #BERTH lines give options, and its arguments
    #[arg(value_name = "SCRIPT", conflicts_with = "command")]
    script: Vec<OsString>,
    /// The command and its arguments, with placeholders: {}, {task}, {job}, {attempt}, {COLUMN}
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
}

/// A job that is ready to go into a store.
pub struct Draft {
    pub job: Job,
    pub steps: Vec<Step>,
    pub entries: Spool,
    /// Only a server can resolve these into [`Job::after`].
    pub after: Vec<Selection>,
}

impl JobArgs {
    pub fn new(words: Vec<OsString>, is_script: bool, options: Options) -> Self {
        let (script, command) = if is_script { (words, Vec::new()) } else { (Vec::new(), words) };
        Self { script, command, options }
    }

    pub fn has_command(&self) -> bool {
        let Options { task, workflow, .. } = &self.options;
        !self.script.is_empty()
            || !self.command.is_empty()
            || workflow.is_some()
            || task.shell.is_some()
            || task.source.commands.is_some()
    }

    /// Whether they say nothing at all.
    pub fn is_empty(&self) -> bool {
        self.script.is_empty() && self.command.is_empty() && self.options == Options::default()
    }

    pub fn draft(self) -> Result<Draft> {
        self.draft_with(std::env::vars_os())
    }

    /// On behalf of a submitter who has these variables.
    pub fn draft_with(self, variables: impl Iterator<Item = (OsString, OsString)>) -> Result<Draft> {
        let Self { script, mut command, mut options } = self;
        let mut name = script.first().or(command.first()).or(options.task.shell.as_ref()).cloned();
        if !script.is_empty() {
            let directives;
            (command, directives) = script::read(script)?;
            options = options.over(&directives);
        }
        let mut entries = Spool::new();
        let steps = match options.workflow.clone() {
            Some(_) if !command.is_empty() => {
                refuse!("--workflow takes no command; its tasks have their own")
            }
            Some(file) => {
                name = Some(file.clone().into());
                workflow::read(&file, &mut options, &mut entries)?
            }
            None => {
                name = name.or(options.task.source.commands.clone().map(OsString::from));
                vec![step::build(&options.task, &command, 0, &mut entries)?]
            }
        };

        let name = options.name.unwrap_or_else(|| default_name(&name.unwrap_or_default()));
        if name.len() > MAX_NAME_BYTES {
            refuse!("a job's name can have at most {MAX_NAME_BYTES} bytes");
        }
        let exported = |name: &OsString| match &options.export {
            None | Some(Export::All) => !describes_a_place(name.as_bytes()),
            Some(Export::Only(names)) => names.iter().any(|wanted| name == wanted.as_str()),
        };
        let variables = variables.filter(|(name, _)| exported(name));
        let folder = std::env::current_dir()
            .map_err(|error| Error::Usage(format!("cannot find the current folder: {error}")))?;
        let job = Job {
            name,
            environment: variables
                .map(|(name, value)| (name.into_vec().into(), value.into_vec().into()))
                .collect(),
            folder: folder.into_os_string().into_vec().into(),
            after: Vec::new(),
            limits: Limits { max_running: options.task.max_running, max_fails: options.task.max_fails },
        };
        berth_core::job::Outline::of(&steps).map_err(Error::Usage)?;
        point_out_unused_launcher(&steps);
        Ok(Draft { job, steps, entries, after: options.after })
    }
}

/// In a workflow, a launcher may be a default that is meant for only some of the tasks.
fn point_out_unused_launcher(steps: &[Step]) {
    let names_one = |step: &Step| !step.program.nests && step.program.launcher != LauncherWishes::default();
    if steps.iter().any(names_one) && steps.iter().all(|step| step.plan.shape.is_none()) {
        show::warning("no launcher is used, since tasks have no ranks; add --ranks N or --nodes K");
    }
}

fn default_name(command: &OsString) -> String {
    let command = command.to_string_lossy();
    let program = Path::new(command.split_whitespace().next().unwrap_or_default());
    program.file_name().unwrap_or_default().to_string_lossy().chars().take(40).collect()
}

impl Draft {
    /// The same for the same commands and entries, whatever the other options. It is stored, so
    /// what goes into it must never change.
    pub fn fingerprint(&self) -> String {
        let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
        for Step { name, array, plan, program } in &self.steps {
            hash.update(&berth_core::encode(&(name, array, &plan.needs, &program.argv)));
        }
        format!("{:032x}{:032x}", hash.digest128(), self.entries.digest())
    }
}
