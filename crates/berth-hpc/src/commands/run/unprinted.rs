//! In a run that keeps no log, printing is the only way in which a task's output reaches the user.
//! So until then the task counts as not done, whatever the store says: a file in the folder lists
//! the tasks that have not been printed, and a resume runs them again.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use berth_core::IndexSet;

fn path(folder: &Path) -> PathBuf {
    folder.join("unprinted")
}

pub fn read(folder: &Path) -> IndexSet {
    fs::read(path(folder)).ok().and_then(|bytes| minicbor::decode(&bytes).ok()).unwrap_or_default()
}

/// If it fails, an older list stays, which only has more tasks run again.
pub fn write(folder: &Path, tasks: &IndexSet) {
    let Ok(mut file) = tempfile::NamedTempFile::new_in(folder) else { return };
    if file.write_all(&berth_core::encode(tasks)).is_ok() {
        let _ = file.persist(path(folder));
    }
}

pub fn clear(folder: &Path) {
    let _ = fs::remove_file(path(folder));
}
