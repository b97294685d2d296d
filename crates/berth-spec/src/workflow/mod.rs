//! Workflow files: a graph of `[[task]]` tables in TOML. Their keys are the command line's options.

mod graph;
mod pieces;

use std::path::Path;

use berth_core::job::MAX_STEPS;

use self::graph::Graph;
use self::pieces::{Piece, Pieces};
use crate::error::{Error, Result, refuse};
use crate::input::Input;
use crate::options::Options;
use crate::step::Making;
use crate::submitter::Submitter;
use crate::toml_file::{self, File, Parsed};
use crate::{defaults, paths};

/// The file and its steps are in memory, at about ten times this size.
const MAX_BYTES: u64 = 512 << 20;
/// A large file is parsed on a thread of its own, so far ahead of the making of its steps.
const PIECES_AHEAD: usize = 2;

/// Keys above the first table are options of the job, and go beneath those in `options`. Both
/// together are the defaults of every task.
pub fn read(path: &Path, options: &mut Options, submitter: &Submitter) -> Result<Making> {
    let mut input = Input::open(&paths::of_file(path, submitter)?)?;
    let text = toml_file::text_of(&mut input, MAX_BYTES, "; arrays and tables say the same in less")?;
    let whole = File { name: &input.name, text: &text, start: 0, submitter };
    std::thread::scope(|scope| {
        let pieces = Pieces::of(&text);
        if !pieces.may_cut {
            return build(whole, pieces, options);
        }
        let (sender, parsed) = std::sync::mpsc::sync_channel(PIECES_AHEAD);
        let parse = move || pieces.into_iter().try_for_each(|piece| sender.send(piece)).is_ok();
        std::thread::Builder::new().spawn_scoped(scope, parse).map_err(|error| {
            Error::Refused(format!("cannot start a thread to read {}: {error}", whole.name))
        })?;
        build(whole, parsed, options)
    })
}

fn build<'a>(
    whole: File,
    pieces: impl IntoIterator<Item = Piece<'a>>,
    options: &mut Options,
) -> Result<Making> {
    let (mut graph, mut parsed, submitter) = (Graph::default(), Parsed::new(), whole.submitter);
    for Piece { start, top } in pieces {
        let file = File { start, ..whole };
        let top = top.map_err(|error| file.syntax_error(&error))?;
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
        if graph.made.steps.len() > MAX_STEPS {
            break;
        }
    }
    if !(1..=MAX_STEPS).contains(&graph.made.steps.len()) {
        refuse!("{} must have from 1 to {MAX_STEPS} [[task]] tables", whole.name);
    }
    graph.finish(&whole)
}
