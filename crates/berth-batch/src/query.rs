//! Runs a batch system's commands and reads its files, all within one deadline.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::variables::Variables;

/// A node file with a line for each of a million cores fits; a command that prints without end does not.
const MOST_OUTPUT_BYTES: usize = 64 << 20;

/// How often a silent command is checked for its exit. The end of its output is no sign of that,
/// since a grandchild can keep the pipe open.
const EXIT_CHECK_MS: u8 = 5;

/// Enough of a bad answer to recognise it, within one line of a log.
const EXCERPT_CHARS: usize = 160;

/// Starts of the names of variables that filter or reshape what the commands print.
const OUTPUT_VARIABLES: [&str; 7] = [
    "SQUEUE_",
    "SLURM_TIME_FORMAT",
    "LSB_HMS_TIME_FORMAT",
    "LSB_BJOBS_FORMAT",
    "LSB_BQUEUES_FORMAT",
    "LSB_DISPLAY_YEAR",
    "SGE_LONG_",
];

pub(crate) struct Query<'a> {
    variables: &'a Variables,
    began: Instant,
    timeout: Duration,
}

impl<'a> Query<'a> {
    pub fn new(variables: &'a Variables, timeout: Duration) -> Self {
        Self { variables, began: Instant::now(), timeout }
    }

    pub fn is_over(&self) -> bool {
        self.left().is_zero()
    }

    /// The output of a command that succeeded.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<String, String> {
        self.run_with(program, arguments, &[])
    }

    pub fn run_with(
        &self,
        program: &str,
        arguments: &[&str],
        extra: &[(&str, &str)],
    ) -> Result<String, String> {
        let mut command = self.command(program)?;
        match self.finish(program, command.args(arguments).envs(extra.iter().copied()))? {
            (status, [output, _]) if status.success() => Ok(output),
            (status, [output, errors]) => {
                let said = if errors.trim().is_empty() { output } else { errors };
                Err(format!("{program} failed ({status}): {}", excerpt(&said)))
            }
        }
    }

    /// To be given its arguments, and then to [`Self::finish`].
    pub fn command(&self, program: &str) -> Result<Command, String> {
        let path = self.variables.find_program(program)?;
        if self.is_over() {
            return Err(self.too_slow(program));
        }
        let is_harmless = |name: &str| !OUTPUT_VARIABLES.iter().any(|start| name.starts_with(start));
        let mut command = Command::new(path);
        command
            .env_clear()
            .envs(self.variables.0.iter().filter(|(name, _)| is_harmless(name)))
            .env("LC_ALL", "C")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Sites wrap these commands in scripts; a group lets one signal end all of it.
            .process_group(0);
        Ok(command)
    }

    /// Runs a command to its end, and gives its output and its errors.
    pub fn finish(&self, program: &str, command: &mut Command) -> Result<(ExitStatus, [String; 2]), String> {
        let mut child = command.spawn().map_err(|error| format!("cannot run {program}: {error}"))?;
        self.collect(&mut child).map_err(|error| {
            kill(child);
            match error.kind() {
                ErrorKind::TimedOut => self.too_slow(program),
                _ => format!("cannot read from {program}: {error}"),
            }
        })
    }

    /// A file's text, or `None` if there is no such file.
    pub fn file(&self, path: &Path) -> Result<Option<String>, String> {
        // A read from a stuck network file system cannot be interrupted, only left behind.
        let (sender, receiver) = mpsc::channel();
        let owned = path.to_owned();
        let explain = |error| format!("cannot read {}: {error}", path.display());
        thread::Builder::new().spawn(move || sender.send(read_file(&owned)).is_ok()).map_err(explain)?;
        match receiver.recv_timeout(self.left()) {
            Ok(Ok(text)) => Ok(Some(text)),
            Ok(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(Err(error)) => Err(explain(error)),
            Err(_) => Err(self.too_slow(&path.display().to_string())),
        }
    }

    /// The text of the file that a variable names.
    pub fn file_named_by(&self, variable: &str) -> Result<String, String> {
        let path = self.variables.get(variable).ok_or_else(|| format!("{variable} is not set"))?;
        self.file(Path::new(path))?.ok_or_else(|| format!("{variable} names {path}, which does not exist"))
    }

    fn left(&self) -> Duration {
        self.timeout.saturating_sub(self.began.elapsed())
    }

    fn too_slow(&self, what: &str) -> String {
        format!("{what} gave no answer within {} s", self.timeout.as_secs_f64())
    }

    fn collect(&self, child: &mut Child) -> io::Result<(ExitStatus, [String; 2])> {
        let mut pipes = [Pipe::new(child.stdout.take())?, Pipe::new(child.stderr.take())?];
        loop {
            // In this order, all that an ended command wrote is read before returning.
            let status = child.try_wait()?;
            pipes.iter_mut().try_for_each(Pipe::drain)?;
            if let Some(status) = status {
                return Ok((status, pipes.map(|pipe| String::from_utf8_lossy(&pipe.bytes).into_owned())));
            }
            if self.is_over() {
                return Err(ErrorKind::TimedOut.into());
            }
            let open = pipes.iter().filter_map(|pipe| pipe.file.as_ref());
            let mut watched: Vec<_> = open.map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
            // An interrupted wait only makes the next check come early.
            let _ = poll(&mut watched, EXIT_CHECK_MS);
        }
    }
}

struct Pipe {
    /// `None` once it has been read to its end.
    file: Option<File>,
    bytes: Vec<u8>,
}

impl Pipe {
    fn new(end: Option<impl Into<OwnedFd>>) -> io::Result<Self> {
        let file = end.map(|end| File::from(end.into()));
        if let Some(file) = &file {
            fcntl(file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        }
        Ok(Self { file, bytes: Vec::new() })
    }

    fn drain(&mut self) -> io::Result<()> {
        let Some(file) = &self.file else { return Ok(()) };
        match read_bounded(file, &mut self.bytes) {
            Ok(()) => self.file = None,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

fn read_bounded(file: &File, bytes: &mut Vec<u8>) -> io::Result<()> {
    file.take(MOST_OUTPUT_BYTES.saturating_sub(bytes.len()) as u64).read_to_end(bytes)?;
    if bytes.len() >= MOST_OUTPUT_BYTES {
        return Err(io::Error::other(format!("it gives more than {} MiB", MOST_OUTPUT_BYTES >> 20)));
    }
    Ok(())
}

fn read_file(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    read_bounded(&File::open(path)?, &mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn kill(mut child: Child) {
    // Once a child has been reaped, its number may be another process's.
    if !matches!(child.try_wait(), Ok(None)) {
        return;
    }
    // Not SIGTERM: the child inherits the caller's blocked signals.
    let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
    let _ = child.kill();
    // A process stuck in the kernel outlives even that, so the caller does not wait for it.
    let _ = thread::Builder::new().spawn(move || child.wait());
}

/// Someone else's text, quoted and cut to fit in an error message.
pub(crate) fn excerpt(text: &str) -> String {
    let text = text.trim();
    match text.char_indices().nth(EXCERPT_CHARS) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}

/// The error for a value that is not in any known form.
pub(crate) fn unreadable(source: &str, what: &str, value: &str) -> String {
    format!("cannot understand {what} from {source}: {}", excerpt(value))
}
