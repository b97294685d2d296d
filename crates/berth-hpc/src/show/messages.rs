//! Results go to stdout, and everything else to stderr.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use berth_spec::words::safe;
use berth_spec::{Remark, Submitter};
use console::style;
use serde::Serialize;

use crate::error::{Error, Result};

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

/// What a library has to say.
pub fn tell(remark: &Remark) {
    match remark {
        Remark::Note(text) => note(text),
        Remark::Warning(text) => warning(text),
    }
}

/// Prints it, and gives the exit code.
pub fn report(failure: Error) -> u8 {
    if let Error::Usage(message) | Error::System(message) = &failure {
        error(message);
    }
    failure.exit_code()
}

/// Whoever has typed this command.
pub fn submitter() -> Submitter {
    let mut submitter = Submitter::this_process(tell);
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

/// A result in one line of JSON.
pub fn json(result: impl Serialize) -> Result<()> {
    print(serde_json::to_string(&result).map_err(io::Error::from)?)
}
