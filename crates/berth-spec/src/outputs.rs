//! Each task empties its output file as it starts, so two that shared one would lose output.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;

use berth_core::job::{FIELD_SEPARATOR, Program, Sink, Template, Value};
use bstr::ByteSlice;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{Result, refuse};
use crate::options::TaskOptions;
use crate::placeholders;

/// For a job of several tasks.
pub fn check_own_files(program: &Program) -> Result<()> {
    let varies = |path: &Template| {
        path.values().any(|value| !matches!(value, Value::Job | Value::Attempt | Value::EarlierAttempts))
    };
    for (flag, sink) in [("--stdout", &program.stdout), ("--stderr", &program.stderr)] {
        if let Sink::File(path) = sink
            && !varies(path)
            && (!program.cwd.as_ref().is_some_and(varies)
                || path.as_literal().is_some_and(|path| path.starts_with(b"/")))
        {
            refuse!("all tasks would overwrite the one file of {flag}; put {{task}} in its name");
        }
    }
    Ok(())
}

/// For each path that is made only of a table's columns: those columns, and the hashes of the
/// values seen in them. In a sweep, a column repeats its values.
pub struct OutputFiles(Vec<(Vec<usize>, HashSet<u64>)>);

impl OutputFiles {
    pub fn new(options: &TaskOptions, columns: &[Vec<u8>]) -> Self {
        let of_columns = |path: &std::ffi::OsString| {
            let text = [path.as_bytes(), options.cwd.as_ref().map_or(&[], |cwd| cwd.as_bytes())].concat();
            let used: Vec<usize> = placeholders::names(&text)
                .filter_map(|name| columns.iter().position(|column| column == name))
                .collect();
            (!used.is_empty() && !text.contains_str("{task}") && !text.contains_str("{}"))
                .then(|| (used, HashSet::new()))
        };
        Self(
            [&options.stdout, &options.stderr]
                .into_iter()
                .flatten()
                .filter(|path| *path != "none" && *path != "/dev/null")
                .filter_map(of_columns)
                .collect(),
        )
    }

    pub fn add(&mut self, row: &[u8]) -> Result<()> {
        for (used, seen) in &mut self.0 {
            let fields: Vec<&[u8]> = row.split_str(&[FIELD_SEPARATOR]).collect();
            let values: Vec<&[u8]> = used.iter().map(|column| fields[*column]).collect();
            if !seen.insert(xxh3_64(&values.join(&FIELD_SEPARATOR))) {
                refuse!(
                    "two rows have `{}`, so their tasks would overwrite one output file; put {{task}} in its name",
                    values.join(&b',').as_bstr()
                );
            }
        }
        Ok(())
    }
}
