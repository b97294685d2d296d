//! A folder to work in, and servers that end with it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use berth_wire::api::{Request, Response, Status};
use berth_wire::{Access, Client};
use tempfile::TempDir;

use crate::Result;
use crate::measure::timed;

#[derive(Clone, Copy, PartialEq)]
pub enum Disk {
    AsItIs,
    /// As `slow-disk.c` makes it.
    Slow,
}

pub struct Workspace {
    /// Beside the binaries, since `/tmp` is often memory and would make every `fsync` free.
    work: TempDir,
    berth: PathBuf,
    pub hq: Option<PathBuf>,
    shrink: u64,
}

impl Workspace {
    pub fn new(shrink: u64, berth: Option<PathBuf>, hq: Option<PathBuf>) -> Result<Self> {
        let built = std::env::current_exe()?.with_file_name("berth");
        let work = TempDir::with_prefix_in("bench.", built.parent().ok_or("the binary has no folder")?)?;
        let berth = berth.map_or(Ok(built), std::path::absolute)?;
        let this = Self { work, berth, hq: hq.map(std::path::absolute).transpose()?, shrink };
        std::fs::write(this.path("slow.c"), include_str!("../slow-disk.c"))?;
        timed(
            this.command("cc").args("-O2 -U_FORTIFY_SOURCE -shared -fPIC slow.c -o slow.so -ldl".split(' ')),
        )?;
        Ok(this)
    }

    pub fn program(&self) -> &Path {
        &self.berth
    }

    pub fn size(&self, full: u64) -> u64 {
        full / self.shrink
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.work.path().join(name)
    }

    pub fn folder(&self) -> Result<TempDir> {
        Ok(TempDir::new_in(&self.work)?)
    }

    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.work).env("HOME", self.work.path()).env("BERTH_LISTEN", "127.0.0.1");
        command
    }

    /// `words` are split at spaces.
    pub fn berth(&self, words: &str) -> Command {
        let mut command = self.command(&self.berth);
        command.args(words.split(' '));
        command
    }

    /// Has the command find the folder on such a disk.
    pub fn put_on(&self, disk: Disk, folder: &Path, command: &mut Command) {
        if disk == Disk::Slow {
            command.env("LD_PRELOAD", self.path("slow.so")).env("SLOW_FOLDER", folder);
        }
    }

    pub fn server(&self) -> Result<Server<'_>> {
        self.server_on(Disk::AsItIs)
    }

    pub fn server_on(&self, disk: Disk) -> Result<Server<'_>> {
        let folder = self.folder()?;
        let server =
            Server { workspace: self, folder: folder.path().into(), disk, _own_folder: Some(folder) };
        match server.run("server start --detach")? {
            time if disk == Disk::Slow && time < Duration::from_millis(20) => {
                Err("the disk was not slowed".into())
            }
            _ => Ok(server),
        }
    }

    /// The folder outlasts it.
    pub fn server_in(&self, folder: &Path) -> Result<Server<'_>> {
        let server = Server { workspace: self, folder: folder.into(), disk: Disk::AsItIs, _own_folder: None };
        server.run("server start --detach")?;
        Ok(server)
    }
}

pub struct Server<'a> {
    workspace: &'a Workspace,
    folder: PathBuf,
    disk: Disk,
    _own_folder: Option<TempDir>,
}

impl Server<'_> {
    pub fn berth(&self, words: &str) -> Command {
        let mut command = self.workspace.berth(words);
        self.workspace.put_on(self.disk, &self.folder, command.env("BERTH_DIR", &self.folder));
        command
    }

    pub fn run(&self, words: &str) -> Result<Duration> {
        timed(&mut self.berth(words))
    }

    pub fn access(&self) -> Result<Access> {
        Ok(Access::read(&self.folder)?)
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::connect(&self.access()?)?)
    }

    pub fn status(&self) -> Result<Status> {
        match self.client()?.call(&Request::Status)? {
            Response::Status(status) => Ok(status),
            other => Err(format!("the server says {other:?}").into()),
        }
    }

    pub fn pid(&self) -> Result<u32> {
        Ok(self.status()?.pid)
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        let _ = self.run("server stop").inspect_err(|error| eprintln!("warning: {error}"));
    }
}
