//! The outer of a worker's two processes.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_host::procfs;
use berth_wire::{Connection, Error, Receiver, Sender};
use nix::unistd::{Pid, getpid};

use crate::config::{Config, EXIT_CODES, News, SERVE_COMMAND};
use crate::prepare::files::path;
use crate::process::{cgroup, tree};
use crate::scratch;

pub struct Guardian {
    worker: Child,
    news: Receiver,
    token: u64,
    /// Children that we had before, such as a shell's `>(tee log)`. They are not ours to end.
    inherited: Vec<Pid>,
}

/// Tells the worker to go. Dropping it reads as our death, and the worker kills its tasks.
pub struct Remote(Sender);

impl Remote {
    pub fn leave(&mut self, leave: Leave) {
        // It fails only if the worker has gone already.
        let _ = self.0.send(&leave);
    }
}

/// What a worker has made on its node. Whichever of its two processes sees the last task end does this.
pub(crate) fn clear_away(token: u64) {
    crate::results::remove_folder(token);
    scratch::remove_all(path(&scratch::folder_of(token)));
    cgroup::give_back(token);
}

impl Guardian {
    /// `server` is the socket pair of a worker that has no lease.
    pub fn start(config: &Config, server: Option<UnixStream>) -> Result<(Self, Remote), Error> {
        nix::sys::prctl::set_child_subreaper(true).map_err(io::Error::from)?;
        let inherited = procfs::children(getpid());
        let (ours, theirs) = UnixStream::pair()?;
        let worker = Command::new(procfs::OWN_PROGRAM)
            .arg0("berth")
            .arg(SERVE_COMMAND)
            .stdin(OwnedFd::from(theirs))
            .stdout(server.map_or_else(Stdio::null, |server| OwnedFd::from(server).into()))
            .spawn()?;
        let Connection { mut sender, receiver, .. } = Connection::trusted(ours);
        sender.send(config)?;
        Ok((Self { worker, news: receiver, token: config.token, inherited }, Remote(sender)))
    }

    /// Returns once neither the worker nor any process of its tasks is left: with the reason why
    /// it ended, or else with how it died.
    pub fn watch(mut self, mut on_news: impl FnMut(News)) -> io::Result<Result<Exit, ExitStatus>> {
        let inner = berth_host::identity::process(self.worker.id());
        while let Ok(news) = self.news.receive() {
            on_news(news);
        }
        let status = self.worker.wait()?;
        let exit = EXIT_CODES.iter().find(|(_, code)| status.code() == Some(*code));
        if exit.is_none() {
            tree::end_children(&self.inherited);
            inner.iter().for_each(tree::end_ranks);
            clear_away(self.token);
        }
        Ok(exit.map(|(exit, _)| *exit).ok_or(status))
    }
}
