//! Workflow files: a graph of `[[task]]` tables in TOML. Their keys are the command line's options.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use berth_core::job::{Array, Limits, MAX_STEPS, Step, find_cycle};
use clap::Args;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, refuse};
use crate::input::Input;
use crate::options::{Options, RequestOptions, Source, TaskOptions, from_words};
use crate::pieces::Pieces;
use crate::spool::Spool;
use crate::submitter::Submitter;
use crate::{habits, paths, shell, step};

/// Names are shown in tables, a page of them at a time.
pub const MAX_NAME_BYTES: usize = 256;
/// The file and its steps are in memory, at about ten times this size.
const MAX_BYTES: u64 = 512 << 20;
/// A worker says by one byte which it has chosen.
const MAX_ALTERNATIVES: usize = 100;
const MOST_REMEMBERED: usize = 10_000;

type Value<'a> = Spanned<DeValue<'a>>;
/// Options by their flags. Parsing them takes far longer than all else about a task.
type Parsed = HashMap<Vec<Vec<OsString>>, TaskOptions>;

/// Keys above the first table are options of the job, and go beneath those in `options`. Both
/// together are the defaults of every task.
pub fn read(
    path: &Path,
    options: &mut Options,
    spool: &mut Spool,
    submitter: &Submitter,
) -> Result<Vec<Step>> {
    let mut input = Input::open(&paths::of_file(path, submitter)?)?;
    let bytes = input.head(MAX_BYTES + 1)?;
    if bytes.len() as u64 > MAX_BYTES {
        refuse!(
            "{} is larger than the limit of {} MiB; arrays and tables say the same in less",
            input.name,
            MAX_BYTES >> 20
        );
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        Error::Refused(format!("{} line {line} is not UTF-8, which TOML requires", input.name))
    })?;
    // The parser would keep a CR inside a string of several lines, where a shell takes it as text.
    let text = if text.contains('\r') { text.replace("\r\n", "\n") } else { text };
    let (whole, pieces) = (File { name: &input.name, text: &text, start: 0, submitter }, Pieces::of(&text));
    let (mut graph, mut parsed, mut start) = (Graph::default(), Parsed::new(), 0);
    loop {
        let (file, piece) = (File { start, ..whole }, pieces.from(start));
        let parse = |end: usize| DeTable::parse(&text[start..end]).map(|top| (top.into_inner(), end));
        let (top, end) =
            parse(piece.end).or_else(|_| parse(text.len())).map_err(|error| file.syntax_error(&error))?;
        if start == 0 {
            *options = options.clone().over(&file.options(&top, &["task"])?);
            if options.task.source != Source::default() || options.task.shell.is_some() {
                refuse!("{}: commands and their sources belong in a [[task]] table", file.name);
            }
        }
        for (span, table) in
            top.get("task").map(|tasks| file.tables(tasks, "task")).transpose()?.unwrap_or_default()
        {
            let first = graph.steps.last().map_or(0, |last| last.plan.indexes.end);
            graph.name(&file, &span, table)?;
            graph.add(
                &file,
                &span,
                table,
                file.step(&span, table, &options.task, &mut parsed, first, spool)?,
            )?;
        }
        start = end;
        if graph.steps.len() > MAX_STEPS || (start == text.len() && graph.steps.is_empty()) {
            refuse!("{} must have from 1 to {MAX_STEPS} [[task]] tables", file.name);
        } else if start == text.len() {
            return graph.finish(&whole);
        }
    }
}

/// The tasks that have been read so far. Places are offsets in the whole file.
#[derive(Default)]
struct Graph {
    steps: Vec<Step>,
    /// Of each step's table, and of its `needs`.
    places: Vec<(usize, usize)>,
    positions: HashMap<String, u32>,
    /// Needs of tasks that come further down: the step, which of its needs, the name, and its place.
    ahead: Vec<(usize, usize, String, usize)>,
}

impl Graph {
    fn name(&mut self, file: &File, span: &Range<usize>, table: &DeTable) -> Result<()> {
        let name = file.name_of(span, table)?;
        let Some(earlier) = self.positions.insert(name.to_owned(), self.steps.len() as u32) else {
            return Ok(());
        };
        let line = file.line_at(self.places[earlier as usize].0);
        Err(file.error(span.clone(), &format!("the name `{name}` is taken by the task on line {line}")))
    }

    fn add(&mut self, file: &File, span: &Range<usize>, table: &DeTable, mut step: Step) -> Result<()> {
        let needs = table.get("needs");
        for (which, need) in needs.map_or(&[][..], each).iter().enumerate() {
            let name = file.word(need)?;
            let known = self.positions.get(&name).copied();
            step.plan.needs.push(known.unwrap_or_default());
            if known.is_none() {
                self.ahead.push((self.steps.len(), which, name, file.start + need.span().start));
            }
        }
        self.places.push((
            file.start + span.start,
            file.start + needs.map_or(span.start, |needs| needs.span().start),
        ));
        self.steps.push(step);
        Ok(())
    }

    fn finish(self, whole: &File) -> Result<Vec<Step>> {
        let Self { mut steps, places, positions, ahead } = self;
        for (step, which, name, place) in ahead {
            steps[step].plan.needs[which] = *positions.get(&name).ok_or_else(|| {
                let advice = suggestion(&name, positions.keys().map(String::as_str));
                whole.error(place..place, &format!("there is no task named `{name}`{advice}"))
            })?;
        }
        let Some(cycle) = find_cycle(steps.len(), |step| &steps[step].plan.needs) else { return Ok(steps) };
        let names: Vec<&str> = cycle
            .iter()
            .take(20)
            .chain(cycle.first())
            .filter_map(|step| steps[*step].name.as_deref())
            .collect();
        let (_, place) = places[cycle[0]];
        Err(whole.error(place..place, &format!("there is a cycle: {}", names.join(" needs "))))
    }
}

#[derive(Clone, Copy)]
struct File<'a> {
    name: &'a str,
    text: &'a str,
    /// Of the piece from which spans are counted.
    start: usize,
    submitter: &'a Submitter,
}

/// A value, or each of a list.
fn each<'a, 'b>(value: &'a Value<'b>) -> &'a [Value<'b>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list)
}

impl File<'_> {
    fn line_at(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
    }

    fn place(&self, span: &Range<usize>) -> String {
        format!("{} line {}", self.name, self.line_at(self.start + span.start))
    }

    fn error(&self, span: Range<usize>, what: &str) -> Error {
        Error::Refused(what.to_owned()).at(self.place(&span))
    }

    /// Text from a web page or a word processor looks right, so the parser's own words would puzzle.
    fn syntax_error(&self, error: &toml::de::Error) -> Error {
        let span = error.span().unwrap_or(0..0);
        let line = self.text.lines().nth(self.line_at(self.start + span.start) - 1).unwrap_or_default();
        let hint = match () {
            () if line.contains('\u{a0}') => {
                "; the line has a no-break space, which TOML does not take for a space"
            }
            () if line.contains(['“', '”', '‘', '’']) => {
                "; the line has curly quotes, and TOML takes only straight ones"
            }
            () => "",
        };
        self.error(span, &format!("{}{hint}", error.message()))
    }

    fn tables<'a, 'b>(
        &self,
        value: &'a Value<'b>,
        key: &str,
    ) -> Result<Vec<(Range<usize>, &'a DeTable<'b>)>> {
        let table = |item: &'a Value<'b>| Some((item.span(), item.get_ref().as_table()?));
        each(value)
            .iter()
            .map(table)
            .collect::<Option<_>>()
            .ok_or_else(|| self.error(value.span(), &format!("expected [[{key}]] tables")))
    }

    /// A string, or any other single value as it is written.
    fn word(&self, value: &Value) -> Result<String> {
        match value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => {
                Err(self.error(value.span(), "expected a string or a number"))
            }
            _ => Ok(self.text[self.start..][value.span()].replace('_', "")),
        }
    }

    fn name_of<'a>(&self, span: &Range<usize>, table: &'a DeTable) -> Result<&'a str> {
        let name = table.get("name").ok_or_else(|| self.error(span.clone(), "this task has no `name`"))?;
        let usable = |name: &&str| {
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains('[') && name.parse::<u64>().is_err()
        };
        name.get_ref().as_str().filter(usable).ok_or_else(|| {
            self.error(name.span(), "a name is a string of up to 256 bytes, not a number, and has no [")
        })
    }

    /// The flags that say the same as `key = value`.
    fn flags(&self, key: &str, value: &Value) -> Result<Vec<OsString>> {
        let flag = format!("--{}", key.replace('_', "-"));
        let words = || each(value).iter().map(|item| self.word(item)).collect::<Result<Vec<_>>>();
        let values = match value.get_ref() {
            DeValue::Boolean(set) => return Ok(set.then(|| flag.into()).into_iter().collect()),
            DeValue::Table(pairs) => pairs
                .iter()
                .map(|(name, value)| Ok(format!("{name}={}", self.word(value)?)))
                .collect::<Result<_>>()?,
            _ if matches!(key, "array" | "export") => vec![words()?.join(",")],
            _ => words()?,
        };
        Ok(values.iter().map(|value| format!("{flag}={value}").into()).collect())
    }

    /// Reads the table's keys, except those in `special`, as flags.
    fn options<T: Args + Default>(&self, table: &DeTable, special: &[&str]) -> Result<T> {
        let mut keys: Vec<_> =
            table.iter().filter(|(key, _)| !special.contains(&key.get_ref().as_ref())).collect();
        keys.sort_by_key(|(key, _)| key.span().start);
        let flags_of_first = |count: usize| {
            let flags = keys[..count].iter().map(|(key, value)| self.flags(key.get_ref(), value));
            flags.collect::<Result<Vec<_>>>().map(|flags| flags.concat())
        };
        if let Ok(flags) = flags_of_first(keys.len())
            && let Ok(options) = from_words(&flags)
        {
            habits::point_out_repeats(&flags, self.submitter);
            let values = flags.iter().filter_map(|flag| flag.as_encoded_bytes().strip_prefix(b"--env="));
            habits::point_out_unexpanded(values, "set it in `shell` instead", self.submitter);
            return Ok(options);
        }
        // The key at fault is the first with which parsing fails.
        let command = T::augment_args(clap::Command::new(""));
        let flags =
            command.get_arguments().flat_map(|arg| arg.get_long_and_visible_aliases().unwrap_or_default());
        let known: Vec<&str> = flags.chain(special.iter().copied()).collect();
        keys.iter().zip(1..).try_fold(T::default(), |_, ((key, _), count)| {
            if !known.contains(&key.get_ref().replace('_', "-").as_str()) {
                let advice = suggestion(key.get_ref(), known.iter().copied());
                return Err(self.error(key.span(), &format!("unknown key `{key}`{advice}")));
            }
            from_words(&flags_of_first(count)?).map_err(|error| error.at(self.place(&key.span())))
        })
    }

    fn task_options(&self, table: &DeTable, parsed: &mut Parsed) -> Result<TaskOptions> {
        const SPECIAL: [&str; 4] = ["name", "command", "needs", "or"];
        // Code is mostly a task's own, and would keep the rest from being recognised.
        let shell = table.get("shell").and_then(|code| code.get_ref().as_str());
        let shared = table.iter().filter(|(key, _)| {
            !SPECIAL.contains(&key.get_ref().as_ref()) && (key.get_ref() != "shell" || shell.is_none())
        });
        let flags = shared.map(|(key, value)| self.flags(key.get_ref(), value)).collect::<Result<Vec<_>>>();
        let Ok(flags) = flags else { return self.options(table, &SPECIAL) };
        if let Some(known) = parsed.get(&flags) {
            return Ok(TaskOptions { shell: shell.map(OsString::from), ..known.clone() });
        }
        let options: TaskOptions = self.options(table, &SPECIAL)?;
        if parsed.len() < MOST_REMEMBERED && (shell.is_some() || options.shell.is_none()) {
            parsed.insert(flags, options.clone());
        }
        Ok(options)
    }

    fn build(
        &self,
        options: &TaskOptions,
        command: Vec<String>,
        first: u64,
        spool: &mut Spool,
    ) -> Result<Step> {
        let mut command: Vec<OsString> = command.into_iter().map(OsString::from).collect();
        if let Some(program) = command.first_mut() {
            *program = paths::of_file(program.as_ref(), self.submitter)?.into();
        }
        let words: Vec<&[u8]> = command.iter().map(|word| word.as_encoded_bytes()).collect();
        habits::point_out_unread_directives(&words, self.submitter);
        // Further in, a `$` is more likely awk's or a shell's.
        let paths = words
            .iter()
            .copied()
            .skip(1)
            .filter(|word| !word.contains(&b' ') && shell::code_position(&words).is_none());
        habits::point_out_unexpanded(paths, "`shell` in place of `command` expands them", self.submitter);
        step::build(options, &command, first, spool, self.submitter)
    }

    fn step(
        &self,
        span: &Range<usize>,
        table: &DeTable,
        defaults: &TaskOptions,
        parsed: &mut Parsed,
        first: u64,
        spool: &mut Spool,
    ) -> Result<Step> {
        let own = self.task_options(table, parsed)?;
        let (limits, has_source) = (
            Limits { max_running: own.max_running, max_fails: own.max_fails },
            own.source != Source::default(),
        );
        let has_request = own.request != RequestOptions::default();
        let command: Vec<String> = match table
            .get("command")
            .map(|command| (command, command.get_ref().as_str()))
        {
            None if own.shell.is_none() && own.source.commands.is_none() => {
                return Err(self.error(span.clone(), "this task has neither `command` nor `shell`"));
            }
            None => Vec::new(),
            Some((command, Some(line))) => {
                let is_plain = |words: &Vec<String>| {
                    !words.iter().any(|word| ["|", ">", ">>", "<", "&&", "||", ";"].contains(&word.as_str()))
                };
                shlex::split(line).filter(is_plain).ok_or_else(|| {
                    self.error(command.span(), "`command` runs no shell; use `shell`, or a list of words")
                })?
            }
            Some((command, None)) => {
                each(command).iter().map(|word| self.word(word)).collect::<Result<_>>()?
            }
        };
        let mut step = self
            .build(&own.over(defaults), command, first, spool)
            .map_err(|error| error.at(self.place(span)))?;
        step.name = Some(self.name_of(span, table)?.to_owned());
        step.plan.limits = limits;
        if !has_source {
            step.array = Array::consecutive(first + 1, 1);
        }
        if let Some(alternatives) = table.get("or") {
            // Else the default of one core would always fit first.
            step.plan.requests.retain(|_| has_request);
            for (_, alternative) in self.tables(alternatives, "task.or")? {
                step.plan.requests.push(self.options::<RequestOptions>(alternative, &[])?.request());
            }
            if !(1..=MAX_ALTERNATIVES).contains(&step.plan.requests.len()) {
                return Err(self.error(
                    alternatives.span(),
                    &format!("a task can have from 1 to {MAX_ALTERNATIVES} alternatives"),
                ));
            }
        }
        Ok(step)
    }
}

fn suggestion<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let nearest = known.into_iter().map(|name| (strsim::osa_distance(written, name), name)).min();
    nearest
        .filter(|(distance, _)| *distance <= 2)
        .map(|(_, name)| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}
