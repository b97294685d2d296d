//! The values of a TOML file whose keys are options, and where they stand.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::Range;

use berth_core::job::Plan;
use berth_topo::Request;
use clap::Args;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result, refuse};
use crate::input::Input;
use crate::options::{RequestOptions, TaskOptions, TermOptions, from_words};
use crate::submitter::Submitter;
use crate::{habits, paths, shell, sweep};

/// Names are shown in tables, a page of them at a time.
pub const MAX_NAME_BYTES: usize = 256;
const MOST_REMEMBERED: usize = 10_000;

pub type Value<'a> = Spanned<DeValue<'a>>;
/// Options by their flags. Parsing them takes far longer than all else about a task.
pub type Parsed = HashMap<Vec<Vec<OsString>>, TaskOptions>;

#[derive(Clone, Copy)]
pub struct File<'a> {
    pub name: &'a str,
    pub text: &'a str,
    /// Of the piece from which spans are counted.
    pub start: usize,
    pub submitter: &'a Submitter,
}

/// `advice` is for a file that is too large.
pub fn text_of(input: &mut Input, most_bytes: u64, advice: &str) -> Result<String> {
    let bytes = input.head(most_bytes + 1)?;
    if bytes.len() as u64 > most_bytes {
        refuse!("{} is larger than the limit of {} MiB{advice}", input.name, most_bytes >> 20);
    }
    let text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        Error::Refused(format!("{} line {line} is not UTF-8, which TOML requires", input.name))
    })?;
    // The parser would keep a CR inside a string of several lines, where a shell takes it as text.
    Ok(if text.contains('\r') { text.replace("\r\n", "\n") } else { text })
}

/// A value, or each of a list.
pub fn each<'a, 'b>(value: &'a Value<'b>) -> &'a [Value<'b>] {
    value.get_ref().as_array().map_or(std::slice::from_ref(value), |list| list)
}

impl File<'_> {
    pub fn line_at(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
    }

    pub fn place(&self, span: &Range<usize>) -> String {
        format!("{} line {}", self.name, self.line_at(self.start + span.start))
    }

    pub fn error(&self, span: Range<usize>, what: &str) -> Error {
        Error::Refused(what.to_owned()).at(self.place(&span))
    }

    /// Text from a web page or a word processor looks right, so the parser's own words would puzzle.
    pub fn syntax_error(&self, error: &toml::de::Error) -> Error {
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

    pub fn tables<'a, 'b>(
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
    pub fn word(&self, value: &Value) -> Result<String> {
        match value.get_ref() {
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Array(_) | DeValue::Table(_) => {
                Err(self.error(value.span(), "expected a string or a number"))
            }
            _ => Ok(self.text[self.start..][value.span()].replace('_', "")),
        }
    }

    pub fn name_of<'a>(&self, span: &Range<usize>, table: &'a DeTable) -> Result<&'a str> {
        let name = table.get("name").ok_or_else(|| self.error(span.clone(), "this task has no `name`"))?;
        let usable = |name: &&str| {
            (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains('[') && name.parse::<u64>().is_err()
        };
        name.get_ref().as_str().filter(usable).ok_or_else(|| {
            self.error(name.span(), "a name is a string of up to 256 bytes, not a number, and has no [")
        })
    }

    /// The flags that say the same as `key = value`.
    pub fn flags(&self, key: &str, value: &Value) -> Result<Vec<OsString>> {
        let flag = format!("--{}", key.replace('_', "-"));
        let words = || each(value).iter().map(|item| self.word(item)).collect::<Result<Vec<_>>>();
        let values = match value.get_ref() {
            DeValue::Boolean(set) => return Ok(set.then(|| flag.into()).into_iter().collect()),
            DeValue::Table(pairs) if key == "sweep" => {
                let mut factors = Vec::from_iter(pairs);
                factors.sort_by_key(|(name, _)| name.span().start);
                let values = |values: &Value| match values.get_ref().as_array() {
                    Some(list) => list
                        .iter()
                        .map(|value| self.word(value))
                        .collect::<Result<Vec<_>>>()
                        .map(|list| sweep::spelled(&list)),
                    None => self.word(values),
                };
                factors
                    .into_iter()
                    .map(|(name, list)| Ok(format!("{name}={}", values(list)?)))
                    .collect::<Result<_>>()?
            }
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
    pub fn options<T: Args + Default>(&self, table: &DeTable, special: &[&str]) -> Result<T> {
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

    pub fn task_options(&self, table: &DeTable, parsed: &mut Parsed) -> Result<TaskOptions> {
        const SPECIAL: [&str; 8] =
            ["name", "command", "needs", "needs-each", "needs_each", "needs-any", "needs_any", "or"];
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

    pub fn command(&self, span: &Range<usize>, table: &DeTable, own: &TaskOptions) -> Result<Vec<OsString>> {
        let words: Vec<String> = match table
            .get("command")
            .map(|command| (command, command.get_ref().as_str()))
        {
            None if own.shell.is_none() && own.inputs.source.commands.is_none() => {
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
        let mut command: Vec<OsString> = words.into_iter().map(OsString::from).collect();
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
        Ok(command)
    }

    /// Those of its `or` tables.
    pub fn alternatives(&self, tables: &Value) -> Result<Vec<Request>> {
        let request = |(span, table): (Range<usize>, &DeTable)| {
            let (options, mut plan) =
                (TermOptions::from(self.options::<RequestOptions>(table, &[])?), Plan::new(0..0));
            options.amendment().map_err(|error| error.at(self.place(&span)))?.apply_to_plan(&mut plan);
            Ok(plan.requests.remove(0))
        };
        self.tables(tables, "task.or")?.into_iter().map(request).collect()
    }
}

pub fn suggestion<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let nearest = known.into_iter().map(|name| (strsim::osa_distance(written, name), name)).min();
    nearest
        .filter(|(distance, _)| *distance <= 2)
        .map(|(_, name)| format!("; did you mean `{name}`?"))
        .unwrap_or_default()
}
