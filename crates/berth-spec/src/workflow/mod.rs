//! Workflow files: a graph of `[[task]]` tables in TOML. Their keys are the command line's options.

mod file;
mod graph;
mod pieces;

use std::path::Path;

use berth_core::job::MAX_STEPS;
use toml::de::DeTable;

pub use self::file::MAX_NAME_BYTES;
use self::file::{File, Parsed};
use self::graph::Graph;
use self::pieces::Pieces;
use crate::error::{Error, Result, refuse};
use crate::input::Input;
use crate::options::Options;
use crate::paths;
use crate::step::Making;
use crate::submitter::Submitter;

/// The file and its steps are in memory, at about ten times this size.
const MAX_BYTES: u64 = 512 << 20;

/// Keys above the first table are options of the job, and go beneath those in `options`. Both
/// together are the defaults of every task.
pub fn read(path: &Path, options: &mut Options, submitter: &Submitter) -> Result<Making> {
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
            if options.task.inputs.has_source() || options.task.shell.is_some() {
                refuse!("{}: commands and their sources belong in a [[task]] table", file.name);
            } else if options.open || options.stream || !options.after_each.is_empty() {
                refuse!("{}: a workflow takes neither `open`, `stream` nor `after-each`", file.name);
            }
        }
        for (span, table) in
            top.get("task").map(|tasks| file.tables(tasks, "task")).transpose()?.unwrap_or_default()
        {
            graph.name(&file, &span, table)?;
            graph.add(&file, &span, table, &options.task, &mut parsed)?;
        }
        start = end;
        if graph.made.steps.len() > MAX_STEPS || (start == text.len() && graph.made.steps.is_empty()) {
            refuse!("{} must have from 1 to {MAX_STEPS} [[task]] tables", file.name);
        } else if start == text.len() {
            return graph.finish(&whole);
        }
    }
}
