//! What the launchers' command lines have in common.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Command;

use crate::variables::Variables;

/// `program` from the job's `PATH`. It gets the job's variables on top of this process's, so that
/// those that are not UTF-8 reach the nodes too.
pub(crate) fn launcher(variables: &Variables, program: &str) -> Result<Command, String> {
    let mut command = Command::new(variables.find_program(program)?);
    command.envs(&variables.0);
    Ok(command)
}

/// A line that makes a shell replace itself with `words`, so that signals reach the command.
pub(crate) fn shell_line(words: &[OsString]) -> OsString {
    let mut line = b"exec".to_vec();
    for word in words {
        line.extend(b" '");
        for &byte in word.as_bytes() {
            match byte {
                b'\'' => line.extend(br"'\''"),
                _ => line.push(byte),
            }
        }
        line.push(b'\'');
    }
    OsString::from_vec(line)
}
