//! The files that match a pattern, as a shell finds them. `*` matches no leading dot, and `**` follows no link. The walk
//! is our own, since that of `glob` panics on a name that is not UTF-8 and goes round in a loop of links.

use std::ffi::OsStr;
use std::fs::{self, DirEntry};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};

const WILDCARDS: &[u8] = b"*?[";

pub fn has_wildcard(text: &[u8]) -> bool {
    text.iter().any(|byte| WILDCARDS.contains(byte))
}

/// A pattern that matches only this text.
pub fn escaped(text: &[u8]) -> Vec<u8> {
    let each = |byte: &u8| if WILDCARDS.contains(byte) { vec![b'[', *byte, b']'] } else { vec![*byte] };
    text.iter().flat_map(each).collect()
}

/// In no order. An error says what is wrong.
pub fn matches(pattern: &Path) -> Result<Vec<PathBuf>, String> {
    let wants_folders = pattern.as_os_str().as_bytes().ends_with(b"/");
    let mut parts = Vec::from_iter(pattern.iter());
    // A last `**` matches files too.
    parts.extend(pattern.ends_with("**").then_some(OsStr::new("*")));
    let mut found = vec![PathBuf::new()];
    for part in parts {
        found = match part.as_bytes() {
            b"**" => with_folders_below(found)?,
            text if has_wildcard(text) => matching(&found, part)?,
            _ => found.into_iter().map(|folder| folder.join(part)).collect(),
        };
    }
    found.retain(|path| if wants_folders { path.is_dir() } else { path.symlink_metadata().is_ok() });
    Ok(found)
}

fn matching(folders: &[PathBuf], part: &OsStr) -> Result<Vec<PathBuf>, String> {
    let pattern = Pattern::new(&part.to_string_lossy()).map_err(|error| error.msg.to_owned())?;
    let (mut found, options) =
        (Vec::new(), MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() });
    for folder in folders {
        let names = contents(folder)?.into_iter().map(|entry| entry.file_name());
        let names = names.filter(|name| pattern.matches_with(&name.to_string_lossy(), options));
        found.extend(names.map(|name| folder.join(name)));
    }
    Ok(found)
}

fn with_folders_below(mut folders: Vec<PathBuf>) -> Result<Vec<PathBuf>, String> {
    let mut position = 0;
    while let Some(folder) = folders.get(position).cloned() {
        let below = contents(&folder)?.into_iter().filter(|entry| {
            entry.file_type().is_ok_and(|kind| kind.is_dir())
                && !entry.file_name().as_bytes().starts_with(b".")
        });
        folders.extend(below.map(|entry| folder.join(entry.file_name())));
        position += 1;
    }
    Ok(folders)
}

/// What is no folder has none. One that cannot be read is an error, or its files would be left out unnoticed.
fn contents(folder: &Path) -> Result<Vec<DirEntry>, String> {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    match fs::read_dir(folder).and_then(Iterator::collect) {
        Ok(entries) => Ok(entries),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        Err(error) => Err(format!("cannot read {}: {error}", folder.display())),
    }
}
