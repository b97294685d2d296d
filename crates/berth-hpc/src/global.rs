//! The options that every command takes, and the state folder that they mean.

use std::path::PathBuf;

use berth_client::{Folder, location, runs};
use berth_server::Owner;
use clap::Args;

use crate::error::Result;
use crate::show;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The state folder [default: $BERTH_DIR, then ~/.berth; for `run`, a new one]
    #[arg(long, global = true, display_order = 900)]
    pub dir: Option<PathBuf>,
    /// Use the folder of the newest `berth run` that had no --dir
    #[arg(long, global = true, conflicts_with = "dir", display_order = 901)]
    pub last_run: bool,
    /// Print the result as JSON
    #[arg(long, global = true, display_order = 902)]
    pub json: bool,
}

impl Global {
    /// It is absolute.
    pub fn path(&self) -> Result<PathBuf> {
        Ok(match &self.dir {
            _ if self.last_run => runs::newest()?,
            Some(dir) => location::absolute(dir, show::tell)?,
            None => location::usual()?,
        })
    }

    /// For commands that show what is going on now: with no server in the usual folder, the newest live run's.
    pub fn path_in_use(&self) -> Result<PathBuf> {
        let usual = self.path()?;
        let is_meant = self.dir.is_some() || self.last_run || matches!(Owner::current(&usual), Ok(Some(_)));
        Ok(if is_meant { usual } else { runs::newest_live().unwrap_or(usual) })
    }

    /// For commands that change something.
    pub fn connect(&self) -> Result<Folder> {
        Ok(Folder::connect(self.path()?, show::tell)?)
    }

    /// For commands that only read.
    pub fn open(&self) -> Result<Folder> {
        Ok(Folder::open(self.path()?, show::tell)?)
    }
}
