//! `pbsdsh` starts a worker with none of the job script's variables, and hides its errors. So the variables
//! wait in a file of the state folder, and the worker starts itself again with them and with a log there.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_host::identity;
use tempfile::{NamedTempFile, TempPath};

use crate::error::{Error, Result};

/// Of `berth worker start`. It and the file's path are the last two arguments.
pub(crate) const FLAG: &str = "--handover";

/// These describe the first node.
const NEVER_CARRIED: [&str; 7] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "HOSTNAME",
    "HOST",
];

/// What PBS sets for each node. The first node's value serves only where it has set none.
fn is_of_node(name: &OsStr) -> bool {
    name.as_bytes().starts_with(b"PBS_") || ["TMPDIR", "NCPUS"].map(OsStr::new).contains(&name)
}

pub(crate) fn path(folder: &Path) -> PathBuf {
    folder.join(format!("variables-{}-{}", identity::host(), std::process::id()))
}

/// Only the user can read the file, and it goes when the result is dropped.
pub(crate) fn write(path: PathBuf) -> Result<TempPath> {
    let mut text = Vec::new();
    for (name, value) in
        std::env::vars_os().filter(|(name, _)| !NEVER_CARRIED.map(OsStr::new).contains(&&**name))
    {
        text.extend([name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat());
    }
    let written = NamedTempFile::new_in(path.parent().unwrap_or(&path)).and_then(|mut file| {
        file.write_all(&text)?;
        file.persist(&path)?;
        TempPath::try_from_path(&path)
    });
    written.map_err(|cause| Error::File { path, cause })
}

/// The log of the worker on this host.
pub fn log_path(folder: &Path) -> PathBuf {
    folder.join(format!("worker-{}.log", identity::host()))
}

/// Replaces this process by the same command with the variables in the file.
pub fn take(path: &Path) -> Result<Infallible> {
    let log = log_path(path.parent().unwrap_or(path));
    let opened = File::options().append(true).create(true).mode(0o600).open(&log);
    nix::unistd::dup2_stderr(opened.map_err(|cause| Error::File { path: log, cause })?)
        .map_err(std::io::Error::from)?;
    let text = std::fs::read(path).map_err(|cause| Error::File { path: path.into(), cause })?;
    let words = Vec::from_iter(text.split(|byte| *byte == 0).map(OsStr::from_bytes));
    let variables = words.as_chunks().0.iter().map(|&[name, value]| (name, value));
    let arguments = std::env::args_os().skip(1).take_while(|word| word != FLAG);
    let mut again = Command::new(std::env::current_exe()?);
    again
        .args(arguments)
        .envs(variables.filter(|(name, _)| !is_of_node(name) || std::env::var_os(name).is_none()));
    Err(again.exec().into())
}
