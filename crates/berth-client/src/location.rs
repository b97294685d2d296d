//! Which state folder is meant.

use std::path::{Path, PathBuf};

use berth_spec::{Error, Result, Submitter, Tell, paths, words};

/// `~/.berth`
pub fn home() -> Result<PathBuf> {
    let missing = || Error::Refused("there is no home folder; name a state folder with --dir".into());
    Ok(std::env::home_dir().ok_or_else(missing)?.join(".berth"))
}

/// The one in `BERTH_DIR`, or else [`home`].
pub fn usual() -> Result<PathBuf> {
    std::env::var_os("BERTH_DIR")
        .filter(|dir| !dir.is_empty())
        .map_or_else(home, |dir| absolute(dir.as_ref(), |_| {}))
}

/// `--dir=~/x` reaches us with its tilde.
pub fn absolute(dir: &Path, tell: Tell) -> Result<PathBuf> {
    std::path::absolute(paths::of_file(dir, &Submitter::this_process(tell))?)
        .map_err(|error| Error::Refused(format!("cannot use {}: {error}", dir.display())))
}

/// What a suggested command needs to reach this folder: nothing, or ` --dir PATH`.
pub fn flag(path: &Path) -> String {
    match usual().is_ok_and(|usual| usual == path) {
        true => String::new(),
        false => format!(" --dir {}", words::shell_word(path.as_os_str().as_encoded_bytes())),
    }
}
