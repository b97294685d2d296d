//! Writing for people. Users' text passes through [`safe`], so it cannot steer their terminal.

pub mod cpus;
pub mod findings;
mod progress;
pub mod ranks;
pub mod resource_set;
pub mod spreadsheet;
mod table;
mod words;

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use berth_spec::{Remark, Submitter};
use console::style;
use serde_json::Value;

pub use self::progress::Progress;
pub use self::table::{Table, fields};
pub use self::words::*;
use crate::error::Result;

/// Where there is no terminal to ask.
const USUAL_COLUMNS: usize = 80;

/// Messages are best effort: with stderr gone, there is nobody to tell.
pub fn say(line: &str) {
    // The test harness captures only the macro.
    #[cfg(test)]
    eprintln!("{line}");
    #[cfg(not(test))]
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn error(message: &str) {
    say(&format!("{} {}", style("error:").for_stderr().red().bold(), safe(message)));
}

static IS_HUSHED: AtomicBool = AtomicBool::new(false);

/// Drops all later warnings and notes, for a caller that cannot tell them from the result.
pub fn hush() {
    IS_HUSHED.store(true, Ordering::Relaxed);
}

fn remark(line: &str) {
    if !IS_HUSHED.load(Ordering::Relaxed) {
        say(line);
    }
}

pub fn warning(message: &str) {
    remark(&format!("{} {}", style("warning:").for_stderr().yellow().bold(), safe(message)));
}

pub fn note(message: &str) {
    remark(&format!("{} {}", style("note:").for_stderr().bold(), safe(message)));
}

/// Whoever has typed this command.
pub fn submitter() -> Submitter {
    let mut submitter = Submitter::this_process(|remark| match remark {
        Remark::Note(text) => note(text),
        Remark::Warning(text) => warning(text),
    });
    submitter.columns = default_columns().try_into().unwrap_or(u16::MAX);
    submitter
}

pub fn default_columns() -> usize {
    let size = console::Term::stdout().size_checked().or_else(|| console::Term::stderr().size_checked());
    size.map_or(USUAL_COLUMNS, |(_, columns)| columns.into())
}

/// A result. Unlike `println!`, a closed pipe is an error here and not a panic.
pub fn print(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(io::stdout(), "{line}")?)
}

/// A JSON array that is written as its items come, one to a line.
#[derive(Default)]
pub struct JsonArray {
    has_items: bool,
}

impl JsonArray {
    pub fn extend(&mut self, items: impl IntoIterator<Item = Value>) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        for item in items {
            write!(out, "{}\n{item}", if std::mem::replace(&mut self.has_items, true) { "," } else { "[" })?;
        }
        Ok(out.flush()?)
    }

    pub fn finish(self) -> Result<()> {
        print(if self.has_items { "\n]" } else { "[]" })
    }
}

/// A list that comes in pages, as a table or as JSON.
pub enum Listing {
    Table(Table),
    Json(JsonArray),
}

impl Listing {
    pub fn new(json: bool, headings: &[&str]) -> Self {
        if json { Self::Json(JsonArray::default()) } else { Self::Table(Table::new(headings)) }
    }

    pub fn page<T>(
        &mut self,
        items: &[T],
        row: impl Fn(&T) -> Vec<String>,
        object: impl Fn(&T) -> Value,
    ) -> Result<()> {
        match self {
            Self::Table(table) => table.print(items.iter().map(row).collect()),
            Self::Json(array) => array.extend(items.iter().map(object)),
        }
    }

    /// `nothing` is what to say if there was no item.
    pub fn finish(self, nothing: &str) -> Result<()> {
        match self {
            Self::Table(table) if table.is_empty() => say(nothing),
            Self::Table(_) => {}
            Self::Json(array) => array.finish()?,
        }
        Ok(())
    }
}

/// Sends the messages of a long-running process to stderr, with the time.
pub fn start_logging() {
    let _ = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .try_init();
}
