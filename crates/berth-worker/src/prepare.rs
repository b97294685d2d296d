//! Everything that is made ready before a task's process exists: paths, variables and streams.

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_core::job::{Bind, Environment, Invocation, Job, Sink};
use berth_core::worker::Launch;
use berth_topo::MemoryPolicy;
use bstr::ByteSlice;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::unistd::{AccessFlags, access, pipe2};

use crate::hub::Hub;
use crate::mpi::LauncherCommand;
use crate::process::spawn::Command;

/// What `execvp` searches when there is no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// As tasks may inherit it.
pub fn own_environment() -> Environment {
    let mut variables =
        std::env::vars_os().map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
    crate::mpi::slurm::leave_step(&mut variables);
    variables
}

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Finds a program as a shell in `cwd` would, or says why there is none.
pub fn find_program(name: &[u8], search_path: Option<&[u8]>, cwd: &[u8]) -> Result<PathBuf, String> {
    let runnable = |file: &Path| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    let (here, shown) = (path(cwd).join(path(name)), name.as_bstr());
    if name.contains(&b'/') {
        return match fs::metadata(&here) {
            Ok(_) if runnable(&here) => Ok(here),
            Ok(found) if found.is_dir() => Err(format!("`{shown}` is a folder, not a program")),
            Ok(_) => Err(format!("`{shown}` is not executable; try chmod +x")),
            Err(error) => Err(format!("cannot run `{shown}`: {error}")),
        };
    }
    let mut candidates = search_path
        .unwrap_or(DEFAULT_PATH)
        .split_str(":")
        .map(|folder| path(cwd).join(path(folder)).join(path(name)));
    candidates.find(|file| runnable(file)).ok_or_else(|| match () {
        () if here.is_file() => {
            format!("`{shown}` was not found in PATH; for the file in this folder, write ./{shown}")
        }
        () if name.contains(&b' ') => {
            format!("`{shown}` was not found in PATH; for a shell command, use --shell")
        }
        () => format!("`{shown}` was not found in PATH"),
    })
}

fn c_string(bytes: impl Into<Vec<u8>>) -> Result<CString, String> {
    CString::new(bytes).map_err(|_| "an argument or variable holds a NUL byte".to_owned())
}

fn assignment(name: &[u8], value: &[u8]) -> Result<CString, String> {
    c_string([name, b"=", value].concat())
}

/// Remembers what the next task most likely shares with the last.
#[derive(Default)]
pub struct Preparer {
    job: Option<Arc<Job>>,
    /// The job's variables: each name with its `NAME=VALUE`.
    inherited: Vec<(Vec<u8>, CString)>,
    search_path: Option<Vec<u8>>,
    /// The name, `PATH` and folder of the last search, and what it found.
    program: Option<([Vec<u8>; 3], CString)>,
}

impl Preparer {
    /// Gives the command, which is the launcher's if there is one, and our ends of its output pipes.
    pub fn prepare<'a>(
        &'a mut self,
        launch: &'a Launch,
        launcher: Option<LauncherCommand>,
        hub: &Hub,
    ) -> Result<(Command<'a>, [Option<OwnedFd>; 2]), String> {
        let (invocation, program) = (launch.invocation(), &launch.batch.step.program);
        if !self.job.as_ref().is_some_and(|job| Arc::ptr_eq(job, &launch.batch.job)) {
            let inherited = hub.site.inherited(invocation.job);
            let assignments =
                inherited.iter().map(|(name, value)| Ok((name.clone(), assignment(name, value)?)));
            *self = Self {
                inherited: assignments.collect::<Result<_, String>>()?,
                job: Some(launch.batch.job.clone()),
                search_path: inherited.get(&b"PATH"[..]).cloned(),
                program: None,
            };
        }
        let (cwd, mut variables) = (enter(&invocation)?, invocation.variables(&hub.site, &launch.outlook)?);
        let (argv, hidden) = match launcher {
            Some(LauncherCommand { argv, variables: own, hidden }) => {
                variables.extend(own);
                (argv, hidden)
            }
            None => (invocation.argv()?, &[][..]),
        };
        let search_path = variables.get(&b"PATH"[..]).or(self.search_path.as_ref());
        let search = [
            argv.first().cloned().unwrap_or_default(),
            search_path.cloned().unwrap_or_default(),
            cwd.clone(),
        ];
        let file = match &mut self.program {
            Some((last, file)) if *last == search => file.clone(),
            stale => {
                let file = find_program(&search[0], search_path.map(Vec::as_slice), &cwd)?;
                stale.insert((search, c_string(file.into_os_string().into_vec())?)).1.clone()
            }
        };

        // Several nodes may write to one file, which their leader has emptied before any starts.
        let empties = launch.ranks.is_none();
        let (stdout_pipe, stdout) = open(&program.stdout, &invocation, empties)?;
        let (stderr_pipe, stderr) = match &stdout {
            Some(file) if matches!(program.stderr, Sink::File(_)) && program.stderr == program.stdout => (
                None,
                Some(file.try_clone().map_err(|error| format!("cannot share the output file: {error}"))?),
            ),
            _ => open(&program.stderr, &invocation, empties)?,
        };
        let bound = hub.binds && program.bind != Bind::None;
        let command = Command {
            file,
            argv: argv.into_iter().map(c_string).collect::<Result<_, _>>()?,
            inherited: self
                .inherited
                .iter()
                .filter(|(name, _)| !variables.contains_key(name))
                .filter(|(name, _)| !hidden.iter().any(|start| name.starts_with(start.as_bytes())))
                .map(|(_, text)| text.as_c_str())
                .collect(),
            variables: variables
                .iter()
                .map(|(name, value)| assignment(name, value))
                .collect::<Result<_, _>>()?,
            cwd: c_string(cwd)?,
            output: [stdout, stderr],
            cpus: bound.then(|| launch.placement.cpus()),
            memory_policy: if bound { &launch.placement.memory_policy } else { &MemoryPolicy::Inherit },
        };
        Ok((command, [stdout_pipe, stderr_pipe]))
    }
}

/// Gives the task's folder, and creates it if it is the task's own.
pub fn enter(invocation: &Invocation) -> Result<Vec<u8>, String> {
    let cwd = invocation.cwd()?;
    if invocation.step.program.cwd.as_ref().is_some_and(|cwd| cwd.as_literal().is_none()) {
        fs::create_dir_all(path(&cwd))
            .map_err(|error| format!("cannot create the folder {}: {error}", cwd.as_bstr()))?;
    }
    Ok(cwd)
}

pub fn empty_output_files(invocation: &Invocation) -> Result<(), String> {
    let program = &invocation.step.program;
    [&program.stdout, &program.stderr].into_iter().try_for_each(|sink| open(sink, invocation, true).map(drop))
}

/// Gives the end that we read, and the end that the task writes.
fn open(
    sink: &Sink,
    invocation: &Invocation,
    empties: bool,
) -> Result<(Option<OwnedFd>, Option<OwnedFd>), String> {
    match sink {
        Sink::Discard => Ok((None, None)),
        Sink::Capture => {
            let pipe = pipe2(OFlag::O_CLOEXEC).and_then(|(ours, theirs)| {
                fcntl(&ours, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).map(|_| (Some(ours), Some(theirs)))
            });
            pipe.map_err(|error| format!("cannot make a pipe for its output: {}", error.desc()))
        }
        Sink::File(template) => {
            let name = path(&invocation.cwd()?).join(path(&invocation.expand(template)?));
            // Appending, so that two streams or tasks that meet in one file do not overwrite each other.
            let flags = if empties { libc::O_TRUNC } else { 0 };
            let create = || File::options().append(true).create(true).custom_flags(flags).open(&name);
            let file = create()
                .or_else(|_| name.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| create()));
            Ok((
                None,
                Some(file.map_err(|error| format!("cannot create {}: {error}", name.display()))?.into()),
            ))
        }
    }
}
