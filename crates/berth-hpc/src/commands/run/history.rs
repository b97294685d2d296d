//! The folders of runs that were given no `--dir`.

use std::fs;
use std::path::{Path, PathBuf};

use berth_server::{Kind, Owner, Store};
use berth_worker::observe::Process;
use nix::unistd::Pid;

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

/// Failing that, one on this host that was given a `--dir`.
pub fn newest_live() -> Option<PathBuf> {
    let is_run =
        |folder: &PathBuf| matches!(Owner::current(folder), Ok(Some(holder)) if holder.kind == Kind::Run);
    newest_first(&root().ok()?).chain(std::iter::once_with(open_on_this_host).flatten()).find(is_run)
}

/// The state folders that Berth's processes have open, as far as they have our home. Asking the
/// kernel costs a run nothing, and leaves nothing behind when one is killed.
fn open_on_this_host() -> Vec<PathBuf> {
    let (home, name) = (std::env::var("HOME").ok(), fs::read("/proc/self/comm").ok());
    let is_ours = |process: &PathBuf| {
        let pid = process
            .file_name()?
            .to_str()?
            .parse()
            .ok()
            .filter(|_| fs::read(process.join("comm")).ok() == name)?;
        Some(Process::read(Pid::from_raw(pid))?.variable("HOME") == home.as_deref())
    };
    let entries =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let processes = entries(Path::new("/proc")).filter(|process| is_ours(process) == Some(true));
    let files = processes.flat_map(|process| {
        entries(&process.join("fd")).filter_map(|link| link.read_link().ok()).collect::<Vec<_>>()
    });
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
