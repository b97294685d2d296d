//! `--detach`: the command starts itself again in the background, and returns once that is ready.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use clap::Args;

use crate::error::{Error, Result, SUCCESS};

use crate::show;

/// Starts a line that the foreground process is to show as a warning.
const WARNING: char = '\x07';

#[derive(Args)]
pub struct Detach {
    /// Go on in the background, and return once it is ready
    #[arg(long)]
    detach: bool,
    /// Set on the process in the background.
    #[arg(long, hide = true)]
    detached: bool,
}

impl Detach {
    /// In the foreground process of a `--detach`, does all of its work and gives its exit code.
    pub fn hand_over(&self) -> Result<Option<u8>> {
        if self.detached {
            nix::unistd::setsid().map_err(io::Error::from)?;
        }
        if !self.detach || self.detached {
            return Ok(None);
        }
        let mut child = Command::new(std::env::current_exe()?)
            .args(std::env::args_os().skip(1))
            .arg("--detached")
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()?;
        let mut announcement = String::new();
        for line in child.stdout.take().into_iter().flat_map(|output| io::BufReader::new(output).split(b'\n'))
        {
            let line = String::from_utf8_lossy(&line?).into_owned();
            match line.strip_prefix(WARNING) {
                Some(warning) => show::warning(warning),
                None => announcement += &format!("{}{line}", if announcement.is_empty() { "" } else { "\n" }),
            }
        }
        match announcement.strip_suffix('\0') {
            Some(ready) => {
                io::stdout().write_all(ready.as_bytes()).map(|()| Some(SUCCESS)).map_err(Error::from)
            }
            None if announcement.is_empty() => Ok(Some(child.wait()?.code().map_or(3, |code| code as u8))),
            None => Err(Error::System(announcement)),
        }
    }

    /// Until this, errors reach the user's terminal. From now on, messages go to the file.
    pub fn log_to(&self, path: &Path) -> Result<()> {
        if self.detached {
            let log = File::options().append(true).create(true).mode(0o600).open(path);
            let log =
                log.map_err(|error| Error::System(format!("cannot write {}: {error}", path.display())))?;
            nix::unistd::dup2_stderr(log).map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// Prints the result, and lets the foreground process return.
    pub fn ready(&self, result: &str) -> Result<()> {
        let mut out = io::stdout();
        write!(out, "{result}{}", if self.detached { "\n\0" } else { "\n" })?;
        out.flush()?;
        if self.detached {
            nix::unistd::dup2_stdout(File::options().write(true).open("/dev/null")?)
                .map_err(io::Error::from)?;
        }
        Ok(())
    }

    /// To the log, and before [`Self::ready`] also to the user.
    pub fn warn(&self, warning: &str) {
        show::warning(warning);
        if self.detached {
            let _ = writeln!(io::stdout(), "{WARNING}{warning}");
        }
    }

    /// Tells the foreground process of a failure that comes after [`Self::log_to`] and before [`Self::ready`].
    pub fn failed(&self, why: &str) {
        if self.detached {
            let _ = write!(io::stdout(), "{why}");
        }
    }
}
