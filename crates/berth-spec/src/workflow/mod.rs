//! Workflow files: a graph of `[[task]]` tables in TOML. Their keys are the command line's options.

mod graph;
mod pieces;

use std::path::Path;

use berth_core::job::MAX_STEPS;
use toml::de::DeTable;

use self::graph::Graph;
use self::pieces::Pieces;
use crate::error::{Result, refuse};
use crate::input::Input;
use crate::options::Options;
use crate::step::Making;
use crate::submitter::Submitter;
use crate::toml_file::{self, File, Parsed};
use crate::{defaults, paths};

/// The file and its steps are in memory, at about ten times this size.
const MAX_BYTES: u64 = 512 << 20;

/// Keys above the first table are options of the job, and go beneath those in `options`. Both
/// together are the defaults of every task.
pub fn read(path: &Path, options: &mut Options, submitter: &Submitter) -> Result<Making> {
    let mut input = Input::open(&paths::of_file(path, submitter)?)?;
    let text = toml_file::text_of(&mut input, MAX_BYTES, "; arrays and tables say the same in less")?;
    let (whole, pieces) = (File { name: &input.name, text: &text, start: 0, submitter }, Pieces::of(&text));
    let (mut graph, mut parsed, mut start) = (Graph::default(), Parsed::new(), 0);
    loop {
        let (file, piece) = (File { start, ..whole }, pieces.from(start));
        let parse = |end: usize| DeTable::parse(&text[start..end]).map(|top| (top.into_inner(), end));
        let (top, end) =
            parse(piece.end).or_else(|_| parse(text.len())).map_err(|error| file.syntax_error(&error))?;
        if start == 0 {
            *options = defaults::beneath(options.clone().over(&file.options(&top, &["task"])?), submitter)?;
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
