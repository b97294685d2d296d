//! HyperQueue as a peer: a server with its journal, and one worker.

use std::fmt::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::Result;
use crate::measure::timed;
use crate::workspace::Workspace;

pub struct HyperQueue<'a> {
    workspace: &'a Workspace,
    program: &'a Path,
    folder: TempDir,
    /// The server comes first.
    processes: Vec<Child>,
}

impl<'a> HyperQueue<'a> {
    /// None unless `--hq` was given.
    pub fn without_worker(workspace: &'a Workspace) -> Result<Option<Self>> {
        let Some(program) = &workspace.hq else { return Ok(None) };
        let mut hq = Self { workspace, program, folder: workspace.folder()?, processes: Vec::new() };
        hq.spawn("server start --host 127.0.0.1 --journal journal")?;
        let start = Instant::now();
        while let Err(error) = hq.run("server info") {
            if start.elapsed() > Duration::from_secs(10) {
                return Err(error);
            }
        }
        Ok(Some(hq))
    }

    pub fn start(workspace: &'a Workspace) -> Result<Option<Self>> {
        let Some(mut hq) = Self::without_worker(workspace)? else { return Ok(None) };
        hq.spawn("worker start --hostname 127.0.0.1")?;
        hq.run("worker wait 1").map(|_| Some(hq))
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.workspace.command(self.program);
        command.current_dir(&self.folder).env("HQ_SERVER_DIR", self.folder.path().join("server"));
        command.args(words.split(' '));
        command
    }

    fn spawn(&mut self, words: &str) -> Result<()> {
        self.processes.push(self.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        Ok(())
    }

    pub fn run(&self, words: &str) -> Result<Duration> {
        timed(&mut self.command(words))
    }

    pub fn pid(&self) -> u32 {
        self.processes[0].id()
    }

    /// Bound, and with its output kept, as Berth's are.
    pub fn array(&self, count: u64, command: &str) -> Result<Duration> {
        self.run(&format!("submit --wait --pin taskset --stream output --array 1-{count} -- {command}"))
    }

    /// Unbound, with its output thrown away.
    pub fn bare_array(&self, count: u64, command: &str) -> Result<Duration> {
        self.run(&format!("submit --wait --stdout none --stderr none --array 1-{count} -- {command}"))
    }

    pub fn chain(&self, count: u64) -> Result<Duration> {
        let mut text = String::from("stream = 'output'\n");
        for link in 1..=count {
            writeln!(text, "[[task]]\nid = {link}\npin = 'taskset'\ncommand = ['/bin/true']")?;
            (link > 1).then(|| writeln!(text, "deps = [{}]", link - 1)).transpose()?;
        }
        std::fs::write(self.folder.path().join("chain.toml"), text)?;
        Ok(self.run("job submit-file chain.toml")? + self.run("job wait last")?)
    }
}

impl Drop for HyperQueue<'_> {
    fn drop(&mut self) {
        self.processes.iter_mut().for_each(|process| _ = process.kill().and_then(|()| process.wait()));
    }
}
