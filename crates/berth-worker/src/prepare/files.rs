//! The folder and the files that a task gets. Any of this may hang on a file system.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use berth_core::job::{Invocation, Script, Sink, Template};
use berth_core::protocol::Stream;
use bstr::ByteSlice;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::pipe2;

use crate::failure::Failure;

pub fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// A file without a name, which needs no disk.
pub fn in_memory() -> io::Result<File> {
    Ok(memfd_create("berth", MFdFlags::MFD_CLOEXEC)?.into())
}

/// Our end, which does not block, and the task's.
pub fn output_pipe() -> Result<(Option<OwnedFd>, Option<OwnedFd>), Failure> {
    let pipe = pipe2(OFlag::O_CLOEXEC).and_then(|(ours, theirs)| {
        fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(|_| (Some(ours), Some(theirs)))
    });
    pipe.map_err(|errno| Failure::of("make a pipe for its output", errno))
}

pub struct Files<'a> {
    pub invocation: Invocation<'a>,
    /// The submitter's, if it is not the worker's too.
    pub umask: Option<u32>,
}

impl Files<'_> {
    pub(super) fn mode(&self, most: u32) -> u32 {
        most & !self.umask.unwrap_or(0)
    }

    /// Gives what we have just made the permissions that our own umask has taken off.
    fn widen(&self, made: &Path, most: u32) {
        if let Some(found) = self.umask.and_then(|_| fs::metadata(made).ok()) {
            // It has at most the right ones already.
            let _ = fs::set_permissions(
                made,
                Permissions::from_mode(found.permissions().mode() | self.mode(most)),
            );
        }
    }

    pub(super) fn create_folder(&self, folder: &Path) -> io::Result<()> {
        let missing: Vec<&Path> =
            folder.ancestors().take_while(|part| self.umask.is_some() && !part.exists()).collect();
        DirBuilder::new().recursive(true).mode(self.mode(0o777)).create(folder)?;
        missing.into_iter().for_each(|made| self.widen(made, 0o777));
        Ok(())
    }

    /// Gives the task's folder, and creates it if it is the task's own.
    pub fn folder(&self) -> Result<Vec<u8>, Failure> {
        let cwd = self.invocation.cwd()?;
        if self.invocation.step.program.cwd.as_ref().is_some_and(|cwd| cwd.as_literal().is_none()) {
            self.create_folder(path(&cwd))
                .map_err(|error| Failure::of(format_args!("create the folder {}", cwd.as_bstr()), error))?;
        }
        Ok(cwd)
    }

    pub fn input(&self, name: &Template) -> Result<OwnedFd, Failure> {
        let name = self.invocation.path(name)?;
        let is_file = |file: File| {
            if file.metadata()?.is_dir() { Err(io::ErrorKind::IsADirectory.into()) } else { Ok(file.into()) }
        };
        File::open(path(&name))
            .and_then(is_file)
            .map_err(|error| Failure::of(format_args!("read its --stdin {}", name.as_bstr()), error))
    }

    /// Gives the ends that we read, and those that the task writes. `empties` is asked once a file is
    /// open, since by then the task may be running somewhere else.
    pub fn streams(&self, empties: impl Fn() -> bool) -> Result<[[Option<OwnedFd>; 2]; 2], Failure> {
        let (our_stdout, stdout) = self.open(Stream::Stdout, &empties)?;
        let (our_stderr, stderr) = self.open(Stream::Stderr, &empties)?;
        Ok([[our_stdout, our_stderr], [stdout, stderr]])
    }

    fn open(
        &self,
        stream: Stream,
        empties: impl Fn() -> bool,
    ) -> Result<(Option<OwnedFd>, Option<OwnedFd>), Failure> {
        let program = &self.invocation.step.program;
        if *program.sink(stream) == Sink::Capture {
            return output_pipe();
        }
        let Some(name) = self.invocation.file(stream)? else { return Ok((None, None)) };
        let (name, failed) =
            (path(&name), |error| Failure::of(format_args!("create {}", name.as_bstr()), error));
        let is_new = self.umask.is_some() && !name.exists();
        // Appending, so that two streams or tasks that meet in one file do not overwrite each other.
        let create = || File::options().append(true).create(true).mode(self.mode(0o666)).open(name);
        let file = create()
            .or_else(|_| {
                name.parent().map_or(Ok(()), |folder| self.create_folder(folder)).and_then(|()| create())
            })
            .map_err(failed)?;
        is_new.then(|| self.widen(name, 0o666));
        if !self.invocation.appends() && empties() && file.metadata().map_err(failed)?.len() > 0 {
            file.set_len(0).map_err(failed)?;
        }
        Ok((None, Some(file.into())))
    }

    /// Gives the path of a script's stored text. The first task to need it writes it there.
    pub fn copy_of(&self, script: &Script, text: &[u8], state_folder: &[u8]) -> Result<Vec<u8>, Failure> {
        let name = [state_folder, b"/", &script.copy(self.invocation.id.job)].concat();
        let write = |folder: &Path| {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            // A crash must not leave an empty script, which would succeed.
            file.write_all(text).and_then(|()| file.as_file().sync_data())?;
            // Another node may have been first, and be reading its copy.
            file.persist_noclobber(path(&name))
                .map(drop)
                .or_else(|error| if path(&name).exists() { Ok(()) } else { Err(error.error) })
        };
        let missing = path(&name).parent().filter(|_| !path(&name).exists());
        missing
            .map_or(Ok(()), write)
            .map_err(|error| Failure::of(format_args!("write its script to {}", name.as_bstr()), error))?;
        Ok(name)
    }
}
