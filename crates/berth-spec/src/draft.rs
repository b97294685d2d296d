//! A whole job, from a command, a script or a workflow.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use berth_core::job::{
    Bind, Job, LauncherWishes, Limits, Outline, Piece, Script, Step, Template, describes_a_place,
    overrides_binding,
};
use berth_host::limits;
use berth_host::procfs::{self, Status};
use bstr::ByteSlice;
use clap::Args;

use crate::error::{Error, Result, refuse};
use crate::options::{Export, Options, Selection};
use crate::script::{Launch, ScriptFile};
use crate::spool::Spool;
use crate::submitter::Submitter;
use crate::workflow::MAX_NAME_BYTES;
use crate::{directives, habits, step, workflow};

#[derive(Args, Default)]
pub struct JobArgs {
    /// A script, whose #BERTH lines give options, and its arguments; - is stdin
    #[arg(value_name = "SCRIPT")]
    script: Vec<OsString>,
    /// The command and its arguments, with placeholders: {}, {task}, {job}, {attempt}, {COLUMN}
    #[arg(last = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    options: Options,
    /// A script that the caller has read, with its own kind of directives.
    #[arg(skip)]
    read: Option<ScriptFile>,
}

/// A job that is ready to go into a store.
pub struct Draft {
    pub job: Job,
    pub steps: Vec<Step>,
    pub entries: Spool,
    /// Only a server can resolve these into [`Job::after`].
    pub after: Vec<Selection>,
    /// Of a script that has no file by which to know it.
    script_digest: Option<u64>,
}

impl JobArgs {
    /// With a script, `words` are its arguments.
    pub fn new(script: Option<ScriptFile>, words: Vec<OsString>, options: Options) -> Self {
        Self { script: Vec::new(), command: words, options, read: script }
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

    /// Gives the script, if there is one, and the other words.
    fn take_script(&mut self, submitter: &Submitter) -> Result<(Option<ScriptFile>, Vec<OsString>)> {
        let mut words = [std::mem::take(&mut self.script), self.command.clone()].concat();
        let Some(first) = words.first().filter(|_| words.len() > self.command.len()) else {
            return Ok((self.read.take(), words));
        };
        if !Path::new(first).exists() && crate::script::is_program(first, submitter) {
            return Ok((None, words));
        }
        let file = ScriptFile::read(first.as_ref())?;
        if file.is_binary() {
            words[0] = std::path::absolute(first).map_or(first.clone(), OsString::from);
            return Ok((None, words));
        }
        directives::BERTH.point_out_others(&file.text, &file.name, submitter);
        Ok((Some(file), words.split_off(1)))
    }

    pub fn draft(mut self, submitter: &Submitter) -> Result<Draft> {
        let (file, mut command) = self.take_script(submitter)?;
        let (mut options, mut entries) = (self.options, Spool::new());
        let mut name = file
            .as_ref()
            .map(|file| file.name.clone().into())
            .or(command.first().or(options.task.shell.as_ref()).cloned());
        let is_fleeting = file.as_ref().is_some_and(|file| file.is_fleeting);
        let (mut script, mut prefers_bash) = (None::<Script>, false);
        if let Some(file) = file {
            let (directives, written) = file.directives(submitter)?;
            habits::point_out_unexpanded(
                written.task.env.iter().map(|pair| pair.as_bytes()),
                "set it in the script itself",
                submitter,
            );
            options = options.over(&written);
            let Launch { mut interpreter, path, script: known } =
                file.launch(&directives, options.snapshot, submitter)?;
            if interpreter.is_empty() {
                interpreter.push(step::shell_program(&options.task, submitter)?);
                prefers_bash = options.task.shell_program.is_none();
            }
            (command, script) = ([interpreter, vec![path], command].concat(), Some(known));
        } else if options.snapshot {
            refuse!(
                "--snapshot keeps a script, so give one first and without --, as in `berth submit --snapshot job.sh`"
            );
        } else {
            let code = options.task.shell.iter().flat_map(|code| [b"sh", b"-c", code.as_bytes()]);
            let words = Vec::from_iter(code.chain(command.iter().map(|word| word.as_bytes())));
            habits::point_out_unread_directives(&words, submitter);
            habits::point_out_unread_input(&words, submitter);
        }
        let mut steps = match options.workflow.clone() {
            Some(_) if !command.is_empty() => {
                refuse!("--workflow takes no command; its tasks have their own")
            }
            Some(file) => {
                name = Some(file.clone().into());
                workflow::read(&file, &mut options, &mut entries, submitter)?
            }
            None => {
                name = name.or(options.task.source.commands.clone().map(OsString::from));
                let mut step = step::build(&options.task, &command, 0, &mut entries, submitter)?;
                step.program.prefers_bash |= prefers_bash;
                vec![step]
            }
        };
        let script_digest = script.as_ref().filter(|_| is_fleeting).map(|script| script.digest);
        let job = Job { script, ..job(&options, &name.unwrap_or_default(), submitter)? };
        steps.iter_mut().for_each(|step| step.note_protocol(&job));
        Outline::of(&steps).map_err(Error::Refused)?;
        point_out_unused_launcher(&steps, submitter);
        point_out_pinning(&job, &steps, submitter);
        Ok(Draft { job, steps, entries, after: options.after, script_digest })
    }
}

fn job(options: &Options, command: &OsString, submitter: &Submitter) -> Result<Job> {
    let name = options.name.clone().unwrap_or_else(|| default_name(command));
    if name.len() > MAX_NAME_BYTES {
        refuse!("a job's name can have at most {MAX_NAME_BYTES} bytes");
    }
    let exported = |name: &OsString| match &options.export {
        None | Some(Export::All) => !describes_a_place(name.as_bytes()),
        Some(Export::Only(names)) => names.iter().any(|wanted| name == wanted.as_str()),
    };
    let variables = submitter.variables.iter().filter(|(name, _)| exported(name)).cloned();
    let folder = std::env::current_dir()
        .map_err(|error| Error::Refused(format!("cannot find the current folder: {error}")))?;
    Ok(Job {
        environment: variables
            .map(|(name, value)| (name.into_vec().into(), value.into_vec().into()))
            .collect(),
        limits: Limits { max_running: options.task.max_running, max_fails: options.task.max_fails },
        umask: Status::of(submitter.pid).and_then(|status| status.umask),
        ulimits: limits::of_submitter(submitter.pid),
        ..Job::new(&name, folder.as_os_str().as_bytes())
    })
}

/// In a workflow, a launcher may be a default that is meant for only some of the tasks.
fn point_out_unused_launcher(steps: &[Step], submitter: &Submitter) {
    let names_one = |step: &Step| !step.program.nests && step.program.launcher != LauncherWishes::default();
    if steps.iter().any(names_one) && steps.iter().all(|step| step.plan.shape.is_none()) {
        submitter.warn("no launcher is used, since tasks have no ranks; add --ranks N or --nodes K");
    }
}

fn point_out_pinning(job: &Job, steps: &[Step], submitter: &Submitter) {
    // What a task with `--bind threads` has passed down is not the user's doing.
    let is_ours = |name: &[u8]| name == b"OMP_PLACES" && submitter.variable(b"BERTH_CPUS").is_some();
    for (name, _) in
        job.environment.iter().filter(|(name, value)| overrides_binding(name, value) && !is_ours(name))
    {
        if steps.iter().any(|step| step.program.bind != Bind::None) {
            let name = name.as_bstr();
            submitter.note(format!("tasks do not get your {name}, which would move their threads off their cores; --bind threads pins them there, and --env {name}=… passes it on"));
        }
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
        // How a value reaches a shell is no part of the command.
        let bare = |Template(pieces): &Template| {
            let mut template = Template::default();
            template.extend(pieces.iter().filter(|piece| !matches!(piece, Piece::Export(_))).cloned());
            template
        };
        for Step { name, array, plan, program } in &self.steps {
            hash.update(&berth_core::encode(&(
                name,
                array,
                &plan.needs,
                Vec::from_iter(program.argv.iter().map(bare)),
            )));
        }
        self.script_digest.iter().for_each(|digest| hash.update(&digest.to_le_bytes()));
        format!("{:032x}{:032x}", hash.digest128(), self.entries.digest())
    }

    /// Our own open files that the command names, as a shell's `<(…)` does with `/dev/fd/63`. Only a
    /// worker that is our child can pass those on.
    pub fn named_descriptors(&self) -> Vec<RawFd> {
        let mut named = Vec::new();
        for program in self.steps.iter().map(|step| &step.program) {
            let script = self.job.script.as_ref().map(|script| &script.path[..]);
            for text in
                program.templates().filter_map(Template::as_literal).filter(|text| Some(*text) != script)
            {
                for after in text.split_str("/dev/fd/").skip(1) {
                    let digits = &after[..after.iter().take_while(|byte| byte.is_ascii_digit()).count()];
                    named.extend(digits.to_str_lossy().parse::<RawFd>().ok().filter(|number| *number > 2));
                }
            }
        }
        named.retain(|number| procfs::is_inheritable(*number));
        named
    }
}
