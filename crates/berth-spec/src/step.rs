//! One step, from a command, its options and its source of tasks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{
    Launcher, LauncherWishes, MAX_COMMAND_BYTES, Plan, Program, Sink, Step, Template, Value,
};
use berth_core::time::{Timing, Work};
use berth_topo::{Amount, Want};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::outputs::check_own_files;
use crate::placeholders::{Placeholders, Written};
use crate::source::{self, Tasks};
use crate::spool::Spool;
use crate::submitter::Submitter;
use crate::{habits, paths, shell};

/// Stands for bash too, where there is one: see [`Program::prefers_bash`].
pub const DEFAULT_SHELL: &str = "/bin/sh";

/// For shell text, and for a script that names no interpreter.
pub fn shell_program(options: &TaskOptions, submitter: &Submitter) -> Result<OsString> {
    let chosen = options.shell_program.as_ref().map(|path| paths::of_file(path.as_ref(), submitter));
    Ok(chosen.transpose()?.map_or(DEFAULT_SHELL.into(), OsString::from))
}

/// Its tasks get the indexes from `first` on, and their entries go to `spool`.
pub fn build(
    options: &TaskOptions,
    command: &[OsString],
    first: u64,
    spool: &mut Spool,
    submitter: &Submitter,
) -> Result<Step> {
    let shell = shell_program(options, submitter)?;
    let words: Vec<&[u8]> = match (command, &options.shell, &options.source.commands) {
        ([], None, None) => {
            refuse!("there is no command; give one after --, as in `berth run --array 1-4 -- echo {{task}}`")
        }
        ([], Some(code), None) => vec![shell.as_bytes(), b"-c", code.as_bytes()],
        ([], None, Some(_)) => vec![shell.as_bytes(), b"-c"],
        (_, None, None) => command.iter().map(|word| word.as_bytes()).collect(),
        _ => refuse!("give only one of a command, --shell and --commands"),
    };
    let others = [&options.cwd, &options.stdout, &options.stderr].into_iter().flatten().chain(&options.env);
    let texts: Vec<&[u8]> = words.iter().copied().chain(others.map(|text| text.as_bytes())).collect();
    let written = if options.no_placeholders { Written::default() } else { Written::in_texts(&texts) };

    let tasks = source::read(options, &written, first, spool, submitter)?;
    let placeholders = match options.no_placeholders {
        true => Placeholders::none(),
        false => Placeholders::new(tasks.entry_bytes.is_some(), &tasks.columns),
    };
    placeholders.point_out_slips(&written, submitter)?;
    let program = Program {
        delimiter: tasks.delimiter,
        columns: tasks.columns.iter().cloned().map(Into::into).collect(),
        prefers_bash: command.is_empty() && options.shell_program.is_none(),
        ..program(options, &words, &placeholders, submitter)?
    };
    check_length(&program, &tasks)?;
    habits::Command {
        options,
        words: &words,
        written: &written,
        program: &program,
        has_entries: tasks.entry_bytes.is_some(),
    }
    .point_out(submitter)?;
    if tasks.array.len() > 1 {
        check_own_files(&program)?;
    }
    let plan = Plan {
        requests: vec![options.request.request()],
        priority: options.priority.unwrap_or_default(),
        retries: options.retries.unwrap_or_default(),
        max_requeues: options.max_requeues.unwrap_or(Plan::DEFAULT_MAX_REQUEUES),
        entry_bytes: tasks.entry_bytes,
        timing: timing(options)?,
        shape: options.ranks.shape()?,
        ..Plan::new(first..first + tasks.array.len())
    };
    Ok(Step { name: None, array: tasks.array, plan, program })
}

/// A child instance has the whole of what its ranks hold, and its parent's workers start it.
fn nest_launcher(options: &TaskOptions) -> Result<LauncherWishes> {
    let request = options.request.request();
    if [request.cores, request.gpus]
        .iter()
        .any(|want| matches!(want, Want::Exactly(amount) if amount.0 % Amount::PARTS > 0))
    {
        refuse!(
            "--nest needs whole cores and GPUs: a child instance would hand out all of one that it only shares"
        );
    }
    let none = LauncherWishes { kind: Some(Launcher::None), ..LauncherWishes::default() };
    if ![&none, &LauncherWishes::default()].contains(&&options.ranks.launcher()?) {
        refuse!(
            "--nest starts no ranks, so it takes no launcher; give that to the tasks of the child instance"
        );
    }
    Ok(none)
}

fn timing(options: &TaskOptions) -> Result<Timing> {
    if options.warn.zip(options.time_limit).is_some_and(|((_, ahead), limit)| ahead >= limit) {
        refuse!("--warn would come before the task starts: its time must be shorter than --time-limit");
    }
    Ok(Timing {
        request: options.time_request,
        work: options.work.map(Work),
        warning: options.warn,
        limit: options.time_limit,
    })
}

fn check_length(program: &Program, tasks: &Tasks) -> Result<()> {
    let bytes = |value| match value {
        Value::Entry => tasks.entry_bytes.unwrap_or(0) as usize,
        Value::Column(column) => tasks.field_bytes.get(column as usize).copied().unwrap_or(0),
        _ => 0,
    };
    if program.templates().flat_map(Template::values).map(bytes).sum::<usize>() > MAX_COMMAND_BYTES {
        refuse!(
            "with its longest entry filled in, the command would be longer than the limit of {} MiB",
            MAX_COMMAND_BYTES >> 20
        );
    }
    Ok(())
}

/// Without a share of the same GPU for all, `LOCAL_RANK` would not find a rank's own in the list.
fn shows_task_gpus(options: &TaskOptions) -> Result<bool> {
    let shows = options.ranks.visible_gpus == Some(true);
    if shows && matches!(options.request.request().gpus, Want::Exactly(gpus) if gpus.0 % Amount::PARTS > 0) {
        refuse!("--visible-gpus task needs whole GPUs; for ranks that share one, use --env LOCAL_RANK=0");
    }
    Ok(shows)
}

fn program(
    options: &TaskOptions,
    words: &[&[u8]],
    placeholders: &Placeholders,
    submitter: &Submitter,
) -> Result<Program> {
    let mut program = Program::new(words.iter().map(|word| placeholders.template(word)).collect());
    let is_shell_text = options.shell.is_some();
    if options.source.commands.is_some() {
        program.argv.push(Template::value(Value::Entry));
    } else if let Some(position) = if is_shell_text { Some(2) } else { shell::code_position(words) } {
        let (code, passed) =
            shell::template(words[position], placeholders, !is_shell_text && !shell::is_shell(words[0]))?;
        program.argv[position] = code;
        if is_shell_text && !passed.is_empty() {
            habits::point_out_foreign_shell(words[0], submitter);
        }
        program.written_code =
            (!passed.is_empty()).then(|| (position as u32, words[position].to_vec().into()));
        let variables = passed.into_iter().filter(|value| *value != Value::Entry);
        program.environment.extend(
            variables.filter_map(|value| {
                Some((value.shell_variable()?.into_bytes().into(), Template::value(value)))
            }),
        );
    }
    for assignment in &options.env {
        match assignment.as_bytes().split_once_str("=") {
            Some((name, value)) if !name.is_empty() => {
                program.environment.push((name.to_vec().into(), placeholders.template(value)))
            }
            _ => refuse!("--env takes NAME=VALUE, not `{}`", assignment.display()),
        }
    }
    let path = |path: &[u8]| paths::of_template(placeholders.template(path), submitter);
    let sink = |written: &Option<OsString>| match written.as_ref().map(|path| path.as_bytes()) {
        None => Ok(Sink::Capture),
        Some(b"none" | b"/dev/null") => Ok(Sink::Discard),
        Some(written) => path(written).map(Sink::File),
    };
    let mut launcher = if options.nest { nest_launcher(options)? } else { options.ranks.launcher()? };
    if let Some(command) = &mut launcher.command {
        *command =
            paths::of_file(&command.to_path_lossy(), submitter)?.into_os_string().into_encoded_bytes().into();
    }
    Ok(Program {
        cwd: options.cwd.as_ref().map(|cwd| path(cwd.as_bytes())).transpose()?,
        stdout: sink(&options.stdout)?,
        stderr: sink(&options.stderr)?,
        waits_for_leftovers: options.leftovers.unwrap_or_default(),
        shows_task_gpus: shows_task_gpus(options)?,
        bind: options.bind.unwrap_or(program.bind),
        threads_per_core: options.threads_per_core.unwrap_or(program.threads_per_core),
        launcher,
        nests: options.nest,
        map_columns: options.show_affinity.then(|| options.columns.unwrap_or(submitter.columns)),
        grace: options.grace.unwrap_or(program.grace),
        memory_limit_bytes: options.mem_limit,
        ..program
    })
}
