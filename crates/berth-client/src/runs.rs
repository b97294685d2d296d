//! The folders of runs that were given no `--dir`.

use std::fs;
use std::path::{Path, PathBuf};

use berth_host::procfs::{self, Status};
use berth_server::{Kind, Owner, Store};
use nix::unistd::Pid;

use crate::error::{Error, Result};
use crate::location;

/// How many runs with nothing left to do are kept.
const KEPT: usize = 20;
/// A file that marks such a run, so that pruning opens no database.
const DONE: &str = "done";

pub fn root() -> Result<PathBuf> {
    Ok(location::home()?.join("runs"))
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

/// Those that have work left and are not in use, oldest first.
pub fn unsuccessful() -> Result<Vec<PathBuf>> {
    let is_left = |folder: &PathBuf| {
        Store::exists(folder) && !folder.join(DONE).exists() && matches!(Owner::current(folder), Ok(None))
    };
    Ok(Vec::from_iter(newest_first(&root()?).filter(is_left)).into_iter().rev().collect())
}

pub fn newest() -> Result<PathBuf> {
    let root = root()?;
    newest_first(&root)
        .find(|folder| Store::exists(folder))
        .ok_or_else(|| Error::Refused(format!("there is no run in {}", root.display())))
}

/// Failing that, one on this host that was given a `--dir`.
pub fn newest_live() -> Option<PathBuf> {
    let is_run =
        |folder: &PathBuf| matches!(Owner::current(folder), Ok(Some(holder)) if holder.kind == Kind::Run);
    newest_first(&root().ok()?).chain(std::iter::once_with(open_on_this_host).flatten()).find(is_run)
}

/// The state folders that Berth's processes have open, as far as they have our home. Asking the
/// kernel costs a run nothing, and leaves nothing behind when one is killed.
fn open_on_this_host() -> Vec<PathBuf> {
    let (home, name) = (std::env::var("HOME").ok(), |pid| Status::of(pid).map(|status| status.name));
    let ours = name(Pid::this());
    let processes = procfs::all()
        .filter(|pid| name(*pid) == ours && procfs::variables(*pid).get("HOME") == home.as_ref());
    let files = processes.flat_map(procfs::descriptors).map(|(_, file)| file);
    let stores = files.filter(|file| file.ends_with("berth.db"));
    let mut folders: Vec<PathBuf> = stores.filter_map(|file| Some(file.parent()?.to_owned())).collect();
    // Higher pids are as a rule newer.
    folders.reverse();
    folders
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
