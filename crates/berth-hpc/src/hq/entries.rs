//! `--from-json`, and `--array` as a choice among entries.

use std::path::Path;

use berth_core::IndexSet;
use berth_core::job::Array;
use berth_spec::Input;
use serde_json::Value;

use super::ids;
use crate::error::{Error, Result, refuse};

/// The whole file is held in memory.
const MOST_JSON_BYTES: u64 = 256 << 20;

pub fn of_json(path: &Path) -> Result<Vec<Vec<u8>>> {
    let mut input = Input::open(path)?;
    let text = input.head(MOST_JSON_BYTES)?;
    if text.len() as u64 == MOST_JSON_BYTES {
        refuse!("{} is above the limit of {} MiB; use --each-line", input.name, MOST_JSON_BYTES >> 20);
    }
    let items: Vec<Value> = serde_json::from_slice(&text)
        .map_err(|error| Error::Usage(format!("{} is not a JSON array: {error}", input.name)))?;
    Ok(items.iter().map(|item| item.to_string().into()).collect())
}

pub fn of_lines(path: &Path) -> Result<Vec<Vec<u8>>> {
    let mut lines = Vec::new();
    Input::open(path)?.each_line(|line, _| {
        lines.push(line.to_vec());
        Ok(())
    })?;
    Ok(lines)
}

/// An entry's id is its position, so a job can be submitted again with the ids that have failed.
pub fn choose(entries: Vec<Vec<u8>>, wanted: &Array) -> Result<(Vec<Vec<u8>>, Array)> {
    let (count, mut found) = (entries.len(), IndexSet::default());
    let chosen = entries.into_iter().zip(0..).filter(|(_, id)| wanted.position(*id).is_some());
    let chosen: Vec<_> =
        chosen.inspect(|(_, id)| found.insert(*id..id + 1)).map(|(entry, _)| entry).collect();
    if chosen.is_empty() {
        refuse!("--array names none of the {count} entries, whose ids start at 0");
    } else if (chosen.len() as u64) < wanted.len() {
        crate::show::warning(&format!(
            "--array has ids beyond the {count} entries, whose ids start at 0; those make no task"
        ));
    }
    Ok((chosen, ids::array(&ids::list(&found)).map_err(Error::Usage)?))
}
