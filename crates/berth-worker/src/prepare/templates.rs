//! `--template`: a filled-in copy of a file in the task's folder.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_core::job::{TemplateCopy, WorkerContext};
use bstr::ByteSlice;

use super::files::{Files, path};
use crate::failure::Failure;

/// It takes the place of whatever has that name. Written through, a link would change the file that it leads to.
pub fn write(
    files: &Files,
    copy: &TemplateCopy,
    context: &WorkerContext,
    may_write: impl Fn() -> bool,
) -> Result<(), Failure> {
    let (name, text) = files.invocation.copy(copy, context)?;
    let write = |folder: &Path| {
        files.create_folder(folder)?;
        let permissions = Permissions::from_mode(files.mode(if copy.is_executable { 0o777 } else { 0o666 }));
        let mut file =
            tempfile::Builder::new().prefix(".berth").permissions(permissions.clone()).tempfile_in(folder)?;
        file.write_all(&text)?;
        files.umask.map_or(Ok(()), |_| file.as_file().set_permissions(permissions))?;
        // Closed first, or a script could be busy when it is run.
        let file = file.into_temp_path();
        if may_write() { file.persist(path(&name)).map_err(io::Error::from) } else { Ok(()) }
    };
    path(&name)
        .parent()
        .map_or(Ok(()), write)
        .map_err(|error| Failure::of(format_args!("write {}", name.as_bstr()), error))
}
