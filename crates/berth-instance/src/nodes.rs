//! Starting one worker on each of several nodes: through the batch system's launcher, or over SSH.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use berth_worker::surroundings::Surroundings;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::error::{Error, Result, refuse};
use crate::handover;
use berth_spec::{Remark, Tell};

/// How long launchers may take to end once their workers have, and again after TERM.
const PATIENCE: Duration = Duration::from_secs(5);

pub enum Nodes<'a> {
    Allocation(&'a berth_batch::Allocation, Vec<String>),
    Hosts(Vec<String>),
}

impl<'a> Nodes<'a> {
    pub fn hosts(list: &str) -> Result<Self> {
        let hosts =
            berth_batch::expand_hosts(list).map_err(|why| Error::Refused(format!("--hosts: {why}")))?;
        if hosts.is_empty() || hosts.iter().any(|host| host.starts_with('-')) {
            refuse!("--hosts takes names such as n[01-04],gpu7");
        }
        Ok(Self::Hosts(hosts))
    }

    /// `None` where this process is all that is needed: on the only node, or as one of several
    /// that a launcher has started.
    pub fn of_allocation(surroundings: &'a Surroundings, tell: Tell) -> Option<Self> {
        let allocation =
            surroundings.allocations.first().filter(|allocation| !allocation.is_inside_step())?;
        let nodes = allocation
            .nodes()
            .inspect_err(|why| tell(&Remark::Warning(format!("using only this node: {why}"))))
            .ok()?;
        // The shell of `salloc` is on the login node. Slurm's name for a node need not be its host name.
        let is_outside = allocation.system == berth_batch::System::Slurm
            && std::env::var_os("SLURMD_NODENAME").is_none()
            && std::env::var_os("SLURM_SUBMIT_HOST").is_some();
        (nodes.len() > 1 || (is_outside && !nodes.is_empty())).then_some(Self::Allocation(allocation, nodes))
    }

    pub fn names(&self) -> &[String] {
        let (Self::Allocation(_, names) | Self::Hosts(names)) = self;
        names
    }

    /// Every node must see this program and the state folder under the same paths.
    pub fn launch(&self, folder: &Path, flags: Vec<String>) -> Result<Launch> {
        let needs_handover =
            matches!(self, Self::Allocation(allocation, _) if allocation.system == berth_batch::System::Pbs);
        let handover = needs_handover.then(|| handover::path(folder));
        let flags = flags.into_iter().map(OsString::from);
        let flags = flags.chain(handover.iter().flat_map(|path| [handover::FLAG.into(), path.into()]));
        Ok(Launch { commands: self.commands(folder, flags)?, handover })
    }

    fn commands(&self, folder: &Path, flags: impl Iterator<Item = OsString>) -> Result<Vec<Command>> {
        let start =
            [std::env::current_exe()?.into(), "worker".into(), "start".into(), "--dir".into(), folder.into()];
        let words: Vec<OsString> = start.into_iter().chain(flags).collect();
        match self {
            Self::Allocation(allocation, _) => allocation.launchers(&words).map_err(Error::BatchSystem),
            Self::Hosts(hosts) => {
                // A command does not notice that its `ssh` has died, except by the end of its input.
                let words = words.iter().map(|word| word.as_bytes()).chain([&b"--until-eof"[..]]);
                let line =
                    shlex::bytes::try_join(words).map_err(|error| Error::Refused(error.to_string()))?;
                let ssh = |host: &String| {
                    let mut ssh = Command::new("ssh");
                    ssh.args(["-o", "BatchMode=yes", host]).arg(OsString::from_vec(line.clone()));
                    ssh
                };
                Ok(hosts.iter().map(ssh).collect())
            }
        }
    }
}

/// The commands that start the workers.
pub struct Launch {
    commands: Vec<Command>,
    /// Where our variables are left, for a launcher that passes on neither those nor output.
    handover: Option<PathBuf>,
}

impl Launch {
    /// Completes "see …", for a worker that has not come.
    pub fn where_errors_are(&self) -> Option<String> {
        Some(self.handover.as_ref()?.with_file_name("worker-*.log").display().to_string())
    }

    /// They are sent TERM if the calling thread ends first.
    pub fn start(self) -> Result<Launchers> {
        let _handover = self.handover.map(handover::write).transpose()?;
        let start = |mut command: Command| {
            berth_worker::tie_to_this_thread(&mut command);
            let started = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn();
            started.map_err(|cause| Error::Launcher {
                program: command.get_program().display().to_string(),
                cause,
            })
        };
        Ok(Launchers { children: self.commands.into_iter().map(start).collect::<Result<_>>()?, _handover })
    }
}

pub struct Launchers {
    children: Vec<Child>,
    _handover: Option<tempfile::TempPath>,
}

impl Launchers {
    /// Returns when all have ended, with whether all succeeded. Once `are_overdue`, those that
    /// linger, as on a node that has crashed, are made to.
    pub fn wait(mut self, mut are_overdue: impl FnMut() -> bool) -> bool {
        let (mut since, mut signals, mut all_succeeded) =
            (None, [Signal::SIGTERM, Signal::SIGKILL].into_iter(), true);
        loop {
            self.children.retain_mut(|child| {
                child
                    .try_wait()
                    .is_ok_and(|status| status.inspect(|status| all_succeeded &= status.success()).is_none())
            });
            if self.children.is_empty() {
                return all_succeeded;
            }
            if are_overdue() && since.get_or_insert_with(Instant::now).elapsed() >= PATIENCE {
                signals.next().into_iter().for_each(|signal| {
                    self.children.iter().for_each(|child| _ = kill(Pid::from_raw(child.id() as i32), signal))
                });
                since = None;
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }
}
