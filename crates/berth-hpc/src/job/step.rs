//! One step, from a command, its options and its source of tasks.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{Array, Plan, Program, Sink, Step, Template, Value};
use bstr::ByteSlice;

use super::input::Input;
use super::placeholders::{self, Placeholders};
use super::shell;
use super::spool::Spool;
use super::table::Table;
use crate::error::{Result, refuse};
use crate::options::{Source, TaskOptions};

const SHELL: [&[u8]; 2] = [b"/bin/sh", b"-c"];

/// Its tasks get the indexes from `first` on, and their entries go to `spool`.
pub fn build(options: &TaskOptions, command: &[OsString], first: u64, spool: &mut Spool) -> Result<Step> {
    let words: Vec<&[u8]> = match (command, &options.shell, &options.source.commands) {
        ([], None, None) => {
            refuse!("there is no command; give one after --, as in `berth run --array 1-4 -- echo {{task}}`")
        }
        ([], Some(code), None) => [&SHELL[..], &[code.as_bytes()]].concat(),
        ([], None, Some(_)) => SHELL.to_vec(),
        (_, None, None) => command.iter().map(|word| word.as_bytes()).collect(),
        _ => refuse!("give only one of a command, --shell and --commands"),
    };
    let others = [&options.cwd, &options.stdout, &options.stderr]
        .into_iter()
        .flatten()
        .chain(&options.env)
        .map(|text| text.as_bytes());
    let written: BTreeSet<&[u8]> =
        words.iter().copied().chain(others).flat_map(placeholders::names).collect();
    let written: Vec<Vec<u8>> =
        written.into_iter().filter(|_| !options.no_placeholders).map(<[u8]>::to_vec).collect();

    let tasks = read_source(&options.source, &written, first, spool)?;
    let placeholders = match options.no_placeholders {
        true => Placeholders::none(),
        false => Placeholders::new(tasks.entry_bytes.is_some(), &tasks.columns),
    };
    placeholders.point_out_slips(&written);
    let program = Program { delimiter: tasks.delimiter, ..program(options, &words, &placeholders)? };
    if tasks.array.len() > 1 {
        check_own_files(&program)?;
    }
    let plan = Plan {
        requests: vec![options.request.request()],
        priority: options.priority.unwrap_or_default(),
        retries: options.retries.unwrap_or_default(),
        max_requeues: options.max_requeues.unwrap_or(Plan::DEFAULT_MAX_REQUEUES),
        entry_bytes: tasks.entry_bytes,
        ..Plan::new(first..first + tasks.array.len())
    };
    Ok(Step { name: None, array: tasks.array, plan, program })
}

struct Tasks {
    array: Array,
    entry_bytes: Option<u64>,
    columns: Vec<Vec<u8>>,
    delimiter: u8,
}

fn read_source(source: &Source, written: &[Vec<u8>], first: u64, spool: &mut Spool) -> Result<Tasks> {
    let array = source.array.clone().unwrap_or(Array::consecutive(1, 1));
    let mut tasks = Tasks { array, entry_bytes: None, columns: Vec::new(), delimiter: b',' };
    let Some(path) = source.each_line.as_ref().or(source.commands.as_ref()).or(source.table.as_ref()) else {
        return Ok(tasks);
    };
    let input = Input::open(path)?;
    let (name, mut count) = (input.name.clone(), 0);
    let mut take = |entry: &[u8]| {
        tasks.entry_bytes = tasks.entry_bytes.max(Some(entry.len() as u64));
        count += 1;
        spool.push(first + count - 1, entry)
    };
    if source.table.is_some() {
        let table = Table::open(input, written)?;
        (tasks.columns, tasks.delimiter) = (table.columns.clone(), table.delimiter);
        table.each_row(take)?;
    } else {
        let is_comment = |line: &[u8]| source.commands.is_some() && line.trim_ascii().starts_with(b"#");
        input.each_line(|line| if is_comment(line) { Ok(()) } else { take(line) })?;
    }
    if count == 0 {
        refuse!(
            "{name} has no {}, so there is nothing to run",
            if source.table.is_some() { "rows below its header" } else { "entries" }
        );
    }
    Ok(Tasks { array: Array::consecutive(1, count), ..tasks })
}

fn program(options: &TaskOptions, words: &[&[u8]], placeholders: &Placeholders) -> Result<Program> {
    let mut program = Program::new(words.iter().map(|word| placeholders.template(word)).collect());
    if options.source.commands.is_some() {
        program.argv.push(Template::value(Value::Entry));
    } else if let Some(position) = shell::code_position(words) {
        let (code, passed) = shell::template(words[position], placeholders)?;
        program.argv[position] = code;
        let variables = passed.into_iter().filter(|value| *value != Value::Entry);
        program.environment.extend(
            variables.filter_map(|value| {
                Some((shell::variable(value)?.into_bytes().into(), Template::value(value)))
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
    let sink = |path: &Option<OsString>| match path.as_ref().map(|path| path.as_bytes()) {
        None => Sink::Capture,
        Some(b"none" | b"/dev/null") => Sink::Discard,
        Some(path) => Sink::File(placeholders.template(path)),
    };
    Ok(Program {
        cwd: options.cwd.as_ref().map(|cwd| placeholders.template(cwd.as_bytes())),
        stdout: sink(&options.stdout),
        stderr: sink(&options.stderr),
        bind: options.bind.unwrap_or(program.bind),
        threads_per_core: options.threads_per_core.unwrap_or(program.threads_per_core),
        time_limit: options.time_limit,
        grace: options.grace.unwrap_or(program.grace),
        memory_limit_bytes: options.mem_limit,
        ..program
    })
}

/// Each task empties its file as it starts, so a shared one would lose nearly everything.
fn check_own_files(program: &Program) -> Result<()> {
    let varies = |path: &Template| path.values().any(|value| !matches!(value, Value::Job | Value::Attempt));
    for (flag, sink) in [("--stdout", &program.stdout), ("--stderr", &program.stderr)] {
        if let Sink::File(path) = sink
            && !varies(path)
            && (!program.cwd.as_ref().is_some_and(varies)
                || path.as_literal().is_some_and(|path| path.starts_with(b"/")))
        {
            refuse!("all tasks would overwrite the one file of {flag}; put {{task}} in its name");
        }
    }
    Ok(())
}
