//! How a command of HyperQueue's becomes one of Berth's, or a refusal.

use std::ffi::OsString;

use berth_core::JobId;
use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, ValueEnum};

use crate::cli::{self, Cli};
use crate::error::{Error, Result, refuse};
use crate::global::Global;
use crate::options::{self, Selection};
use crate::show;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Mode {
    Cli,
    Json,
    Quiet,
}

/// What every command has.
pub struct Context {
    pub global: Global,
    pub mode: Mode,
}

/// A command line of Berth's.
#[derive(Default)]
pub struct Words(pub Vec<OsString>);

impl Words {
    pub fn of(command: &str) -> Self {
        Self(command.split(' ').map(OsString::from).collect())
    }

    /// With `=`, so that a value cannot be taken for a flag.
    pub fn with<T: Into<OsString>>(mut self, flag: &str, values: impl IntoIterator<Item = T>) -> Self {
        self.0.extend(
            values.into_iter().map(|value| OsString::from_iter([format!("--{flag}=").into(), value.into()])),
        );
        self
    }

    pub fn then<T: Into<OsString>>(mut self, words: impl IntoIterator<Item = T>) -> Self {
        self.0.extend(words.into_iter().map(Into::into));
        self
    }

    pub fn selecting(self, selections: &[Selection]) -> Self {
        self.then(selections.iter().map(|selection| match selection {
            Selection::All => "all".into(),
            Selection::Last => "last".into(),
            ids @ Selection::Ids(_) => ids.to_string(),
            Selection::Name(name) => name.clone(),
        }))
    }
}

impl Context {
    /// For commands that are run for their effect, in any output mode.
    pub fn act(&self, words: Words) -> Result<u8> {
        let words = Words::of("berth").with("dir", &self.global.dir).then(words.0);
        cli::execute(Cli::try_parse_from(words.0).map_err(options::in_one_line)?)
    }

    /// People get the sentence.
    pub fn print_id(&self, id: JobId, sentence: String) -> Result<()> {
        show::print(match self.mode {
            Mode::Cli => sentence,
            Mode::Json => serde_json::json!({"id": id.0}).to_string(),
            Mode::Quiet => id.to_string(),
        })
    }

    /// For commands that are run for their output. Berth's is for people, and no program should be
    /// left to take it for HyperQueue's.
    pub fn show(&self, words: Words) -> Result<u8> {
        if let Some(mode) = self.mode.to_possible_value().filter(|_| self.mode != Mode::Cli) {
            refuse!("{}", unsupported(&format!("--output-mode={} for this command", mode.get_name())));
        }
        self.act(words)
    }
}

pub fn unsupported(what: &str) -> String {
    format!("this `hq` is Berth, which does not support {what}")
}

pub fn refusal(error: clap::Error) -> Error {
    let unknown = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand),
        _ => None,
    };
    match unknown {
        Some(name) => Error::Usage(unsupported(&format!("`{name}`; see `hq help` and `berth help`"))),
        None => options::in_one_line(error).into(),
    }
}
