//! The folders of runs that were given no `--dir`.

use std::fs;
use std::path::{Path, PathBuf};

use berth_server::{Owner, Store};

use crate::error::{Error, Result};
use crate::folder;

/// How many runs with nothing left to do are kept.
const KEPT: usize = 20;
/// A file that marks such a run, so that pruning opens no database.
const DONE: &str = "done";

fn root() -> Result<PathBuf> {
    Ok(folder::home()?.join("runs"))
}

/// Names sort by time.
pub fn new_folder() -> Result<PathBuf> {
    Ok(root()?.join(format!(
        "{}-{}",
        jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S.%3f"),
        std::process::id()
    )))
}

fn newest_first(root: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut folders: Vec<PathBuf> =
        fs::read_dir(root).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    folders.sort();
    folders.into_iter().rev()
}

pub fn newest() -> Result<PathBuf> {
    let root = root()?;
    newest_first(&root)
        .find(|folder| Store::exists(folder))
        .ok_or_else(|| Error::Usage(format!("there is no run in {}", root.display())))
}

pub fn newest_live() -> Option<PathBuf> {
    newest_first(&root().ok()?).find(|folder| matches!(Owner::current(folder), Ok(Some(_))))
}

/// Marks a run as done if it is one of these, and removes the oldest. That is only housekeeping,
/// and other runs may be at it too, so failures are passed over.
pub fn retire(folder: &Path) {
    let Some(root) = root().ok().filter(|root| folder.parent() == Some(root)) else { return };
    let _ = fs::write(folder.join(DONE), "");
    newest_first(&root)
        .filter(|folder| folder.join(DONE).exists())
        .skip(KEPT)
        .for_each(|folder| _ = fs::remove_dir_all(folder));
}
