//! Finding the file that a command names.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use bstr::ByteSlice;
use nix::unistd::{AccessFlags, access};

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// Each with the name that was looked for.
#[derive(Debug, thiserror::Error)]
pub enum NoProgram {
    #[error("`{0}` is a folder, not a program")]
    Folder(String),
    #[error("`{0}` is not executable; try chmod +x")]
    NotExecutable(String),
    #[error("cannot run `{0}`: {1}")]
    Unreachable(String, io::Error),
    #[error("`{0}` was not found in PATH; for the file in this folder, write ./{0}")]
    OnlyHere(String),
    #[error("`{0}` was not found in PATH{advice}", advice = if .0.contains(' ') { "; for a shell command, use --shell" } else { "" })]
    NotInPath(String),
}

/// Finds a program as a shell in `cwd` would.
pub fn find_program(name: &[u8], search_path: Option<&[u8]>, cwd: &[u8]) -> Result<PathBuf, NoProgram> {
    fn path(bytes: &[u8]) -> &Path {
        Path::new(OsStr::from_bytes(bytes))
    }
    let runnable = |file: &Path| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    let (here, shown) = (path(cwd).join(path(name)), || name.to_str_lossy().into_owned());
    if name.contains(&b'/') {
        return match fs::metadata(&here) {
            Ok(_) if runnable(&here) => Ok(here),
            Ok(found) if found.is_dir() => Err(NoProgram::Folder(shown())),
            Ok(_) => Err(NoProgram::NotExecutable(shown())),
            Err(error) => Err(NoProgram::Unreachable(shown(), error)),
        };
    }
    let folders = search_path.unwrap_or(DEFAULT_PATH).split_str(":");
    let found =
        folders.map(|folder| path(cwd).join(path(folder)).join(path(name))).find(|file| runnable(file));
    found.ok_or_else(|| {
        if here.is_file() { NoProgram::OnlyHere(shown()) } else { NoProgram::NotInPath(shown()) }
    })
}

/// Apptainer, or else Singularity.
pub fn find_container_program(search_path: Option<&[u8]>) -> Result<PathBuf, String> {
    let found = ["apptainer", "singularity"]
        .iter()
        .find_map(|name| find_program(name.as_bytes(), search_path, b"/").ok());
    found.ok_or_else(|| {
        "--container needs apptainer or singularity, and neither is in PATH; load its module".into()
    })
}
