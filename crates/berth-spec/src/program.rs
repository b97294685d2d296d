//! What a step's tasks run, from a command and its options.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{Hook, Launcher, LauncherWishes, Piece, Program, Sink, Template, Value};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::placeholders::Placeholders;
use crate::submitter::Submitter;
use crate::{habits, paths, shell};

pub const RANK: &str = "{rank}";

/// Stands for bash too, where there is one: see [`Program::prefers_bash`].
const DEFAULT_SHELL: &str = "/bin/sh";

/// For shell text, and for a script that names no interpreter.
pub fn shell_program(options: &TaskOptions, submitter: &Submitter) -> Result<OsString> {
    let chosen = options.shell_program.as_ref().map(|path| paths::of_file(path.as_ref(), submitter));
    Ok(chosen.transpose()?.map_or(DEFAULT_SHELL.into(), OsString::from))
}

/// A child instance has the whole of what its ranks hold, and its parent's workers start it.
fn nest_launcher(options: &TaskOptions) -> Result<LauncherWishes> {
    let none = LauncherWishes { kind: Some(Launcher::None), ..LauncherWishes::default() };
    if ![&none, &LauncherWishes::default()].contains(&&options.ranks.launcher()?) {
        refuse!(
            "--nest starts no ranks, so it takes no launcher; give that to the tasks of the child instance"
        );
    }
    Ok(none)
}

/// Gives shell code, and whether it takes any value from a variable. The program gets those variables.
fn code(
    text: &[u8],
    is_wrapped: bool,
    placeholders: &Placeholders,
    program: &mut Program,
) -> Result<(Template, bool)> {
    let (code, passed) = shell::template(text, placeholders, is_wrapped)?;
    // Every task has the entry's own variable, and those of a batch.
    for value in passed
        .iter()
        .filter(|value| **value != Value::Entry && !(placeholders.is_batch && value.bare() == Value::Entry))
    {
        let variable = value.shell_variable().map(|name| (name.into_bytes().into(), Template::value(*value)));
        program.environment.extend(variable.filter(|variable| !program.environment.contains(variable)));
    }
    Ok((code, !passed.is_empty()))
}

/// Only a whole argument can become several.
pub fn check_batch(program: &Program, placeholders: &Placeholders) -> Result<()> {
    let is_several = |piece: &Piece| {
        placeholders.is_batch && matches!(piece, Piece::Value(value) if value.bare() == Value::Entry)
    };
    let is_argument = |template: &Template| {
        template.0.len() == 1 && program.argv[1..].iter().any(|word| std::ptr::eq(word, template))
    };
    match program.templates().find(|template| template.0.iter().any(is_several) && !is_argument(template)) {
        Some(template) => refuse!(
            "with --batch, {{}} stands for several entries, so it must be an argument of its own and cannot be in `{}`; {{task}} tells tasks apart",
            template.spelled(&program.columns).as_bstr()
        ),
        None => Ok(()),
    }
}

/// If the sink's path has `{rank}`, each rank writes its own file.
fn take_rank_file(sink: &mut Sink) -> Option<Template> {
    let mut path = Template::default();
    for piece in &sink.file()?.0 {
        let Piece::Text(text) = piece else {
            path.0.push(piece.clone());
            continue;
        };
        for (position, part) in text.split_str(RANK).enumerate() {
            path.0.extend((position > 0).then_some(Piece::Value(Value::Rank)));
            path.push_text(part);
        }
    }
    let has_rank = path.values().any(|value| value == Value::Rank);
    has_rank.then(|| *sink = Sink::Capture).map(|()| path)
}

pub fn build(
    options: &TaskOptions,
    words: &[&[u8]],
    placeholders: &Placeholders,
    submitter: &Submitter,
) -> Result<Program> {
    let mut program = Program::new(words.iter().map(|word| placeholders.template(word)).collect());
    let is_shell_text = options.shell.is_some();
    if options.inputs.source.commands.is_some() {
        program.argv.push(Template::value(Value::Entry));
    } else if let Some(position) = if is_shell_text { Some(2) } else { shell::code_position(words) } {
        let (code, uses_variables) =
            code(words[position], !is_shell_text && !shell::is_shell(words[0]), placeholders, &mut program)?;
        program.argv[position] = code;
        if is_shell_text && uses_variables {
            habits::point_out_foreign_shell(words[0], submitter);
        }
        program.written_code = uses_variables.then(|| (position as u32, words[position].to_vec().into()));
    }
    let shell = options.shell_program.as_ref().map(|_| shell_program(options, submitter)).transpose()?;
    let [before, then] = [&options.before, &options.then].map(|text| {
        let hook = |text: &OsString| {
            let (shell, written) = (
                shell.as_ref().map(|shell| shell.as_bytes().to_vec().into()),
                text.as_bytes().to_vec().into(),
            );
            code(text.as_bytes(), false, placeholders, &mut program).map(|(code, _)| Hook {
                shell,
                code,
                written,
            })
        };
        text.as_ref().map(hook).transpose()
    });
    for assignment in &options.env {
        match assignment.as_bytes().split_once_str("=") {
            Some((name, value)) if !name.is_empty() => {
                program.environment.push((name.to_vec().into(), placeholders.template(value)))
            }
            _ => refuse!("--env takes NAME=VALUE, not `{}`", assignment.display()),
        }
    }
    let path = |path: &OsString| paths::of_template(placeholders.template(path.as_bytes()), submitter);
    let sink = |written: &Option<OsString>| match written {
        None => Ok(Sink::Capture),
        Some(written) if written == "none" || written == "/dev/null" => Ok(Sink::Discard),
        Some(written) => path(written).map(Sink::File),
    };
    if options.stdin.as_ref().is_some_and(|path| path == "-" || path == "/dev/stdin") {
        refuse!("tasks cannot read your own input; save it to a file, and give that to --stdin");
    }
    let mut launcher = if options.nest { nest_launcher(options)? } else { options.ranks.launcher()? };
    if let Some(command) = &mut launcher.command {
        *command =
            paths::of_file(&command.to_path_lossy(), submitter)?.into_os_string().into_encoded_bytes().into();
    }
    let mut sinks = [sink(&options.stdout)?, sink(&options.stderr)?];
    let rank_files =
        sinks.each_mut().map(|sink| options.has_rank_placeholder().then(|| take_rank_file(sink)).flatten());
    let [stdout, stderr] = sinks;
    Ok(Program {
        cwd: options.cwd.as_ref().map(path).transpose()?,
        stdin: options.stdin.as_ref().map(path).transpose()?,
        stdout,
        stderr,
        rank_files,
        labels: options.ranks.label,
        before: before?,
        then: then?,
        waits_for_leftovers: options.leftovers.unwrap_or_default(),
        shows_task_gpus: options.ranks.visible_gpus == Some(true),
        bind: options.bind.unwrap_or(program.bind),
        threads_per_core: options.threads_per_core.unwrap_or(program.threads_per_core),
        launcher,
        nests: options.nest,
        map_columns: options.show_affinity.then(|| options.columns.unwrap_or(submitter.columns)),
        ..program
    })
}
