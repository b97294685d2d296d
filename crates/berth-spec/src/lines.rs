//! The sources whose entries have one field: lines, names that end in NUL, and files that match a pattern.

use std::path::PathBuf;

use berth_core::job::{FIELD_SEPARATOR, Program};

use crate::error::{Result, refuse};
use crate::input::{Input, MAX_ENTRY_BYTES, has_outer_space};
use crate::options::{Inputs, Source};
use crate::submitter::Submitter;
use crate::{files, paths};

enum Kind {
    Lines(Input),
    Commands(Input),
    Terminated(Input),
    Files(std::vec::IntoIter<Vec<u8>>),
}

pub struct Lines {
    /// For messages.
    pub name: String,
    kind: Kind,
    batch: u32,
    /// One that the last batch had no room for.
    ahead: Option<Vec<u8>>,
    said: Vec<&'static str>,
}

impl Lines {
    /// None if the source is of another kind. Without any, a stream and `--null` read standard input.
    pub fn open(
        Inputs { source, null, .. }: &Inputs,
        batch: Option<u32>,
        is_stream: bool,
        submitter: &Submitter,
    ) -> Result<Option<Self>> {
        let standard = PathBuf::from("-");
        let path = source
            .each_line
            .as_ref()
            .or(source.commands.as_ref())
            .or((*source == Source::default() && (is_stream || *null)).then_some(&standard));
        let (name, kind) = match path.map(|path| paths::of_file(path, submitter)).transpose()? {
            Some(path) => {
                let input =
                    if is_stream || *null { Input::open_as_it_is(&path) } else { Input::open(&path) }?;
                let kind = if *null {
                    Kind::Terminated
                } else if source.commands.is_some() {
                    Kind::Commands
                } else {
                    Kind::Lines
                };
                (input.name.clone(), kind(input))
            }
            None if *null && source.listed.is_none() => refuse!("--null is for --each-line and --commands"),
            None if source.each_file.is_empty() => return Ok(None),
            None => {
                ("--each-file".into(), Kind::Files(files::matches(&source.each_file, submitter)?.into_iter()))
            }
        };
        Ok(Some(Self { name, kind, batch: batch.unwrap_or(1), ahead: None, said: Vec::new() }))
    }

    fn next_item(&mut self, submitter: &Submitter) -> Result<Option<Vec<u8>>> {
        let (input, are_commands) = match &mut self.kind {
            Kind::Files(files) => return Ok(files.next()),
            Kind::Terminated(input) => return input.next_terminated(),
            Kind::Lines(input) => (input, false),
            Kind::Commands(input) => (input, true),
        };
        while let Some((line, number)) = input.next_line()? {
            let oddity = match are_commands {
                true if line.trim_ascii().starts_with(b"#") => continue,
                true => (line.ends_with(b"\\") && !line.ends_with(b"\\\\"))
                    .then_some("ends in a backslash, but each line is a command of its own; join the lines"),
                false if line.starts_with(b"# ") => Some(
                    "looks like a comment, but makes a task as every line does; `grep -v '^#'` leaves such out",
                ),
                false => {
                    has_outer_space(&line).then_some("starts or ends with a space, which its task gets too")
                }
            };
            if let Some(oddity) = oddity.filter(|oddity| !self.said.contains(oddity)) {
                submitter.warn(format!("{} line {number} {oddity}", self.name));
                self.said.push(oddity);
            }
            return Ok(Some(line));
        }
        Ok(None)
    }

    /// That of the next task. A batch ends early where it would grow too long, so that half of the limit is left for a sweep.
    pub fn next(&mut self, submitter: &Submitter) -> Result<Option<Vec<u8>>> {
        let Some(mut entry) =
            self.ahead.take().map_or_else(|| self.next_item(submitter), |item| Ok(Some(item)))?
        else {
            return Ok(None);
        };
        for _ in 1..self.batch {
            match self.next_item(submitter)? {
                Some(item) if entry.len() + item.len() < MAX_ENTRY_BYTES / 2 => {
                    entry.extend([FIELD_SEPARATOR].into_iter().chain(item))
                }
                other => {
                    self.ahead = other;
                    break;
                }
            }
        }
        Ok(Some(entry))
    }
}

/// Each entry of a batch with the batch's swept values, as it would be in a batch of its own.
pub fn singly<'a>(program: &Program, batch: &'a [u8]) -> impl Iterator<Item = (&'a [u8], Vec<u8>)> + use<'a> {
    let swept = &batch[program.fields(batch)[0].len()..];
    program.items(batch).map(move |item| (item, [item, swept].concat()))
}

/// What is left of a batch with only those entries that `stays` picks, each given as by [`singly`].
pub fn thinned(program: &Program, batch: &[u8], mut stays: impl FnMut(&[u8]) -> bool) -> Option<Vec<u8>> {
    let left =
        Vec::from_iter(singly(program, batch).filter(|(_, single)| stays(single)).map(|(item, _)| item));
    let swept = &batch[program.fields(batch)[0].len()..];
    (!left.is_empty()).then(|| [&bstr::join([FIELD_SEPARATOR], left)[..], swept].concat())
}
