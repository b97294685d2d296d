//! From the user's options to the workers that an instance is to have.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::time::Overrides;
use berth_spec::Tell;
use berth_topo::Machine;
use berth_worker::Config;
use berth_worker::surroundings::Surroundings;
use clap::Args;

use crate::attendance::{Attendance, GrantCheck};
use crate::error::Result;
use crate::nodes::{Launch, Nodes};
use crate::options::{LeavingOptions, MachineOptions, TimeOptions};

pub enum Workers {
    /// Others start them.
    None,
    /// One, on this machine. This process is its guardian. Unless it has a lease, it is joined to the
    /// server by a socket pair.
    Local(Box<Config>, Attendance),
    /// They connect over the network.
    Remote(Launch, Attendance),
}

/// For a worker that ends with its instance, and has no lease.
pub fn worker_config(machine: Machine, folder: &Path, overrides: Overrides) -> Result<Config> {
    Ok(Config {
        machine,
        folder: folder.as_os_str().as_bytes().to_vec().into(),
        token: berth_host::identity::token()?,
        lease: None,
        idle_timeout: None,
        overrides,
        of_run: true,
        passed_on: Vec::new(),
    })
}

/// Where the run's workers are, and what they are told.
#[derive(Args, Default)]
pub struct Place {
    /// Start a worker on each of these hosts over SSH, such as n[01-04],gpu7
    #[arg(long, value_name = "LIST", help_heading = "Machine")]
    pub hosts: Option<String>,
    /// Use only this node, also in an allocation of several
    #[arg(long, conflicts_with = "hosts", help_heading = "Machine")]
    local: bool,
    #[command(flatten)]
    pub machine: MachineOptions,
    #[command(flatten)]
    pub time: TimeOptions,
    #[command(flatten)]
    leaving: LeavingOptions,
}

impl Place {
    /// None if this machine is all.
    pub fn nodes<'a>(&self, surroundings: &'a Surroundings, tell: Tell) -> Result<Option<Nodes<'a>>> {
        match &self.hosts {
            Some(list) => Nodes::hosts(list).map(Some),
            None if self.local => Ok(None),
            None => Ok(Nodes::of_allocation(surroundings, tell)),
        }
    }

    pub fn workers(
        &mut self,
        nodes: Option<Nodes>,
        machine: Machine,
        surroundings: &Surroundings,
        folder: &Path,
    ) -> Result<Workers> {
        let allocation = surroundings.allocations.first().filter(|_| self.hosts.is_none());
        let check = GrantCheck::new(allocation, &self.machine, nodes.is_some());
        let Some(nodes) = nodes else {
            let config = worker_config(machine, folder, self.time.overrides().within(self.machine.end_ms()))?;
            return Ok(Workers::Local(Box::new(config), Attendance::new(1, check, None)));
        };
        // Over SSH, a worker sees nothing of our allocation.
        if let Nodes::Hosts(_) = nodes {
            surroundings.ask();
            self.time.fix_end(
                surroundings
                    .allowance()
                    .and_then(|allowance| allowance.end_ms)
                    .or(surroundings.parent_end_ms),
            );
        }
        let flags =
            [self.machine.flags(), self.time.flags(), self.leaving.flags(), vec!["--of-run".into()]].concat();
        let launch = nodes.launch(folder, flags)?;
        let attendance =
            Attendance::new(self.machine.count_used(nodes.names()), check, launch.where_errors_are());
        Ok(Workers::Remote(launch, attendance))
    }

    /// Those that a resume needs again.
    pub fn flags(&self) -> Vec<String> {
        let own = [
            self.hosts.as_ref().map(|hosts| format!("--hosts={hosts}")),
            self.local.then(|| "--local".into()),
        ];
        own.into_iter().flatten().chain(self.machine.flags()).collect()
    }
}
