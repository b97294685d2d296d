//! A whole job, from a command, a script or a workflow.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::rc::Rc;

use berth_core::job::{
    Amendment, Array, Bind, Calls, Job, LauncherWishes, Outline, Pattern, Script, Step, Template,
    describes_a_place, overrides_binding,
};
use berth_host::limits;
use berth_host::procfs::{self, Status};
use bstr::ByteSlice;
use clap::Args;

use crate::earlier::{self, Earlier, NoServer};
use crate::error::{Error, Result, refuse};
use crate::options::{Export, Inputs, Options, Selection, TaskOptions};
use crate::script::{Launch, ScriptFile};
use crate::source::Identity;
use crate::spool::Spool;
use crate::step::{Builder, Built, Making, Origin, Whole};
use crate::submitter::{Remark, Submitter};
use crate::toml_file::MAX_NAME_BYTES;
use crate::{defaults, directives, habits, program, workflow};

#[derive(Args, Default)]
pub struct JobArgs {
    /// A script, whose #BERTH lines give options, and its arguments; - is stdin
    #[arg(value_name = "SCRIPT")]
    script: Vec<OsString>,
    /// The command and its arguments, with placeholders: {}, {task}, {job}, {attempt}, {COLUMN}, and filters as in {:stem}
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
    /// Only a server can resolve these into [`Job::after`] and [`Job::tolerates`].
    pub after: Vec<Selection>,
    pub after_any: Vec<Selection>,
    /// Set if its tasks are still to be read from there.
    pub stream: Option<Inputs>,
    pub(crate) wholes: Vec<Whole>,
    /// Of a script that has no file by which to know it.
    pub(crate) script_digest: Option<u64>,
    /// Hears what a comparison with a folder's job finds.
    pub(crate) tell: Rc<dyn Fn(&Remark)>,
}

impl JobArgs {
    /// With a script, `words` are its arguments. It is for programs, whose jobs take no defaults unless they name a profile.
    pub fn new(script: Option<ScriptFile>, words: Vec<OsString>, mut options: Options) -> Self {
        options.profile.get_or_insert(defaults::NONE.into());
        Self { script: Vec::new(), command: words, options, read: script }
    }

    pub fn has_command(&self) -> bool {
        let Options { task, workflow, .. } = &self.options;
        !self.script.is_empty()
            || !self.command.is_empty()
            || workflow.is_some()
            || task.shell.is_some()
            || task.inputs.source.commands.is_some()
    }

    /// As `--order given`, unless an order has been named.
    pub fn keep_order(&mut self) {
        self.options.task.terms.order.get_or_insert(true);
    }

    /// What they change about a job that is resumed. None if they say more than its requests and limits.
    pub fn amendment(&self) -> Result<Option<Amendment>> {
        let terms = &self.options.task.terms;
        let only_terms = Options {
            task: TaskOptions { terms: terms.clone(), ..TaskOptions::default() },
            ..Options::default()
        };
        (!self.has_command() && self.options == only_terms).then(|| terms.amendment()).transpose()
    }

    /// Gives the script, if there is one, and the other words.
    fn take_script(&mut self, submitter: &Submitter) -> Result<(Option<ScriptFile>, Vec<OsString>)> {
        let mut words = [std::mem::take(&mut self.script), self.command.clone()].concat();
        let Some(first) = words.first().filter(|_| words.len() > self.command.len()) else {
            return Ok((self.read.take(), words));
        };
        if let Some(name) = self
            .options
            .task
            .inputs
            .source
            .each_file
            .last()
            .filter(|name| Path::new(name).exists() && !name.contains(['*', '?', '[']))
        {
            refuse!(
                "--each-file has got `{name}` and then `{}`, so the shell has expanded its pattern; put that in quotes",
                first.display()
            );
        } else if !Path::new(first).exists() && crate::script::is_program(first, submitter) {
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

    pub fn draft(self, submitter: &Submitter) -> Result<Draft> {
        self.draft_after(&mut NoServer, submitter)
    }

    /// For a job that may follow others task by task.
    pub fn draft_after(mut self, earlier: &mut dyn Earlier, submitter: &Submitter) -> Result<Draft> {
        let (file, mut command) = self.take_script(submitter)?;
        let mut options = self.options;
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
            options = defaults::beneath(options.over(&written), submitter)?;
            let Launch { mut interpreter, path, script: known } =
                file.launch(&directives, options.snapshot, submitter)?;
            if interpreter.is_empty() {
                interpreter.push(program::shell_program(&options.task, submitter)?);
                prefers_bash = options.task.shell_program.is_none();
            }
            (command, script) = ([interpreter, vec![path], command].concat(), Some(known));
        } else if options.snapshot {
            refuse!(
                "--snapshot keeps a script, so give one first and without --, as in `berth submit --snapshot job.sh`"
            );
        } else {
            // A workflow may name its profile.
            if options.workflow.is_none() {
                options = defaults::beneath(options, submitter)?;
            }
            let code = options.task.shell.iter().flat_map(|code| [b"sh", b"-c", code.as_bytes()]);
            let words = Vec::from_iter(code.chain(command.iter().map(|word| word.as_bytes())));
            habits::point_out_unread_directives(&words, submitter);
            options.task.stdin.is_none().then(|| habits::point_out_unread_input(&words, submitter));
        }
        let (Making { mut steps, wholes, entries, texts }, mut pattern) = match options.workflow.clone() {
            Some(_) if !command.is_empty() => {
                refuse!("--workflow takes no command; its tasks have their own")
            }
            Some(file) => {
                name = Some(file.clone().into());
                (workflow::read(&file, &mut options, submitter)?, None)
            }
            None => {
                name = name.or(options.task.inputs.source.commands.clone().map(OsString::from));
                let (made, pattern) = plain(&options, &command, earlier, submitter)?;
                (made, (options.open || options.stream).then(|| Box::new(pattern)))
            }
        };
        for step in steps.iter_mut().chain(pattern.iter_mut().map(|pattern| &mut pattern.step)) {
            step.program.prefers_bash |= prefers_bash;
            step.note_protocol(script.as_ref().is_some_and(|script| script.text.is_some()));
        }
        check_max_continues(steps.iter().chain(pattern.iter().map(|pattern| &pattern.step)))?;
        let script_digest = script.as_ref().filter(|_| is_fleeting).map(|script| script.digest);
        let job =
            Job { script, pattern, texts: texts.all, ..job(&options, &name.unwrap_or_default(), submitter)? };
        Outline::of(&steps).map_err(Error::Refused)?;
        point_out_unused_launcher(&steps, submitter);
        point_out_pinning(&job, &steps, submitter);
        let stream = options.stream.then_some(options.task.inputs);
        Ok(Draft {
            job,
            steps,
            entries,
            after: options.after,
            after_any: options.after_any,
            stream,
            wholes,
            script_digest,
            tell: submitter.tell.clone(),
        })
    }
}

/// The one step of a job that is no workflow.
fn plain(
    options: &Options,
    command: &[OsString],
    earlier: &mut dyn Earlier,
    submitter: &Submitter,
) -> Result<(Making, Pattern)> {
    let (mut made, Inputs { source, .. }) = (Making::default(), &options.task.inputs);
    if options.stream
        && (source.array.is_some() || source.table.is_some() || !source.each_file.is_empty() || options.open)
    {
        refuse!("--stream is for the lines of --each-line and --commands, and closes its job when they end");
    } else if options.task.batch.is_some() && source.commands.is_some() {
        refuse!("--batch is for the entries of --each-line and --each-file");
    } else if (options.stream || options.open) && !options.after_each.is_empty() {
        refuse!(
            "a job with --after-each has all its tasks from the start, so it takes neither --open nor --stream"
        );
    }
    let followed = options
        .after_each
        .iter()
        .map(|selection| earlier::Followed::read(earlier, selection))
        .collect::<Result<Vec<_>>>()?;
    let origin = match followed.first() {
        _ if options.stream => Origin::Later,
        _ if options.task.inputs.has_source() => Origin::Options,
        Some(first) => Origin::Inherited(first.tasks(earlier, &mut made.entries)?),
        None if options.open => Origin::Later,
        None => Origin::Options,
    };
    let leaders = &Vec::from_iter(followed.iter().map(earlier::Followed::leaders));
    let builder =
        Builder { options: &options.task, command, leaders, is_streamed: options.stream, submitter };
    let Built { parts, identity, pattern } = builder.build(origin, 0, &mut made.entries, &mut made.texts)?;
    // A job's only task has the id 1.
    let identity = if identity == Identity::Step { Identity::Id } else { identity };
    Ok((Making { wholes: vec![Whole { parts: 0..parts.len(), identity }], steps: parts, ..made }, pattern))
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
        limits: options.task.terms.limits(),
        on_finish: options
            .on_finish
            .as_ref()
            .filter(|text| !text.is_empty())
            .map(|text| text.as_bytes().to_vec().into()),
        umask: Status::of(submitter.pid).and_then(|status| status.umask),
        ulimits: limits::of_submitter(submitter.pid),
        ..Job::new(&name, folder.as_os_str().as_bytes())
    })
}

/// In a workflow, it may be a default that is meant for only some of the tasks.
fn check_max_continues<'a>(mut steps: impl Iterator<Item = &'a Step> + Clone) -> Result<()> {
    if steps.clone().any(|step| step.plan.max_continues.is_some())
        && !steps.any(|step| step.plan.may_continue())
    {
        refuse!("--max-continues is for tasks that can be continued; add --resumable or --continue-code N");
    }
    Ok(())
}

/// In a workflow, a launcher may be a default that is meant for only some of the tasks.
fn point_out_unused_launcher(steps: &[Step], submitter: &Submitter) {
    let names_one = |step: &Step| !step.program.nests && step.program.launcher != LauncherWishes::default();
    if steps.iter().any(names_one) && steps.iter().all(|step| step.plan.shape.is_none()) {
        submitter.warn("no launcher is used, since tasks have no ranks; add --ranks N or --nodes K");
    } else if steps.iter().any(|step| step.program.labels)
        && steps.iter().all(|step| step.plan.shape.is_none())
    {
        submitter
            .warn("--label names ranks, and tasks have none; --tag marks the lines of a run with their task");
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
    /// Makes a job of one task an open one, whose tasks are calls to that command. None if they could not be.
    pub fn for_calls(mut self, calls: Calls) -> Option<Self> {
        let mut step = self.steps.pop().filter(|step| self.steps.is_empty() && step.suits_calls())?;
        (step.array, step.plan.calls, step.plan.entry_bytes) = (Array::default(), Some(calls), Some(0));
        step.note_protocol(false);
        self.job.pattern = Some(Box::new(Pattern { step, varying: Vec::new(), is_streamed: false }));
        self.wholes.clear();
        Some(self)
    }

    /// The oldest with which a server runs it as it is meant.
    pub fn least_protocol(&self) -> Option<u16> {
        let of_job = (self.job.pattern.is_some() || !self.after_any.is_empty()).then_some(3);
        let of_job = self.job.on_finish.as_ref().map(|_| 5).or(of_job);
        let steps = self.steps.iter().chain(self.job.pattern.iter().map(|pattern| &pattern.step));
        steps.map(|step| step.plan.least_protocol).fold(of_job, Option::max)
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
