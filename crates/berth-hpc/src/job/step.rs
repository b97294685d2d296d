//! One step, from a command, its options and its source of tasks.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{Array, Launcher, LauncherWishes, Piece, Plan, Program, Sink, Step, Template, Value};
use berth_core::time::{Timing, Work};
use berth_topo::{Amount, Want};
use bstr::ByteSlice;

use super::input::Input;
use super::outputs::{OutputFiles, check_own_files};
use super::placeholders::{self, Placeholders};
use super::shell;
use super::spool::Spool;
use super::table::Table;
use crate::commands::affinity;
use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::show;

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

    let tasks = read_source(options, &written, first, spool)?;
    let placeholders = match options.no_placeholders {
        true => Placeholders::none(),
        false => Placeholders::new(tasks.entry_bytes.is_some(), &tasks.columns),
    };
    placeholders.point_out_slips(&written);
    let program = Program { delimiter: tasks.delimiter, ..program(options, &words, &placeholders)? };
    point_out_habits(options, &words, &program, tasks.entry_bytes.is_some());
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

/// Habits from `xargs` and GNU parallel that would otherwise run every task wrongly without a word.
fn point_out_habits(options: &TaskOptions, words: &[&[u8]], program: &Program, has_entries: bool) {
    let is_placeholder_or_reads_it = |argument: &Template| {
        argument.values().any(|value| matches!(value, Value::Entry | Value::Column(_)))
            || argument
                .0
                .iter()
                .any(|piece| matches!(piece, Piece::Text(text) if text.contains_str("BERTH_")))
    };
    let mut templates =
        program.argv.iter().chain(program.environment.iter().map(|(_, value)| value)).chain(&program.cwd);
    let is_launcher = ["mpirun", "mpiexec", "srun"]
        .iter()
        .any(|name| words[0].rsplit_str("/").next().is_some_and(|file| file.starts_with_str(name)));
    if is_launcher && !options.nest && options.ranks.shape().is_ok_and(|shape| shape.is_some()) {
        show::warning(
            "Berth starts the launcher itself, so every rank will run a launcher of its own; give only the program",
        );
    } else if words.contains(&&b":::"[..]) {
        show::warning("`:::` means nothing to Berth; give the entries with --each-line or --array");
    } else if !has_entries && words.contains(&&b"{}"[..]) && !words.contains(&&b"-exec"[..]) {
        show::warning(
            "{} stays as it is, since this job has no entries; use --each-line - to read them from stdin, or {task}",
        );
    } else if has_entries && !options.no_placeholders && !templates.any(is_placeholder_or_reads_it) {
        show::note("the command has no {} or {COLUMN}, so tasks get their entry only in BERTH_ENTRY");
    }
}

struct Tasks {
    array: Array,
    entry_bytes: Option<u64>,
    columns: Vec<Vec<u8>>,
    delimiter: u8,
}

fn read_source(options: &TaskOptions, written: &[Vec<u8>], first: u64, spool: &mut Spool) -> Result<Tasks> {
    let source = &options.source;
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
        let mut files = OutputFiles::new(options, &table.columns);
        table.each_row(|row| files.add(row).and_then(|()| take(row)))?;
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
        launcher: if options.nest { nest_launcher(options)? } else { options.ranks.launcher()? },
        nests: options.nest,
        map_columns: options
            .show_affinity
            .then(|| options.columns.unwrap_or(affinity::default_columns() as u16)),
        grace: options.grace.unwrap_or(program.grace),
        memory_limit_bytes: options.mem_limit,
        ..program
    })
}
