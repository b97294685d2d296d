//! Finds the allocations around this process, and hands each question to its system's module.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::allocation::{Allocation, System};
use crate::clock::Clock;
use crate::query::Query;
use crate::variables::Variables;
use crate::{Grant, Reading, condor, features, flux, grid_engine, hosts, lsf, pbs, slurm};

/// Node lists come from a variable, a local file or a local broker, so a wait this long is a hang.
const NODES_TIMEOUT: Duration = Duration::from_secs(20);
/// The grant is only for a warning, which is not worth a long wait.
const GRANT_TIMEOUT: Duration = Duration::from_secs(3);

/// Variables do not say which system started which, so this is the order in which they nest in
/// practice: Flux instances and HTCondor pilots are started as jobs of the others.
const INNERMOST_FIRST: [System; 7] = [
    System::Flux,
    System::Condor,
    System::Slurm,
    System::Pbs,
    System::Lsf,
    System::GridEngine,
    System::Features,
];

/// The allocations that `variables` belong to, innermost first. Runs no command.
pub fn detect(variables: &BTreeMap<String, String>) -> Vec<Allocation> {
    let variables = Variables(variables.clone());
    let find = |system| {
        let id = match system {
            System::Slurm => slurm::id(&variables),
            System::Pbs => pbs::id(&variables),
            System::Lsf => lsf::id(&variables),
            System::GridEngine => grid_engine::id(&variables),
            System::Condor => condor::id(&variables),
            System::Flux => flux::id(&variables),
            System::Features => features::id(&variables),
        }?;
        Some(Allocation { system, id, variables: variables.clone(), clock: Clock::new() })
    };
    INNERMOST_FIRST.into_iter().filter_map(find).collect()
}

impl Allocation {
    /// Such as `slurm 4711`. Steps cannot span the parts of a heterogeneous job, so a later part
    /// has a name of its own, such as `slurm 4711+1`.
    pub fn name(&self) -> String {
        let group =
            (self.system == System::Slurm).then(|| slurm::parts::own_group(&self.variables)).flatten();
        let part = group.filter(|group| *group > 0).map(|group| format!("+{group}")).unwrap_or_default();
        format!("{} {}{part}", self.system.name(), self.id)
    }

    /// On all its nodes together.
    pub fn grant(&self) -> Option<Grant> {
        let query = Query::new(&self.variables, GRANT_TIMEOUT);
        let slots = |name| Some(Grant { cpus: self.variables.get(name)?.parse().ok(), ..Grant::default() });
        match self.system {
            System::Slurm => slurm::parts::grant(self, &query),
            System::Pbs => pbs::grant(self, &query),
            System::Lsf => lsf::grant(self, &query),
            System::GridEngine => slots("NSLOTS"),
            System::Condor => condor::grant(&query),
            System::Flux | System::Features => None,
        }
    }

    /// On this node, for this process.
    pub fn grant_here(&self) -> Option<Grant> {
        match self.system {
            System::Slurm => slurm::parts::grant_here(&self.variables),
            System::Flux | System::Features => None,
            _ if self.is_inside_step() || self.nodes().ok()?.len() > 1 => None,
            _ => self.grant(),
        }
    }

    /// What `srun` needs to start a step with the job's GPUs, on this node and these others.
    pub fn slurm_step_options(&self, nodes: &[&str]) -> Vec<String> {
        slurm::steps::options(self, &Query::new(&self.variables, NODES_TIMEOUT), nodes)
    }

    /// Asks the system. All the commands that this takes share the one `timeout`.
    pub fn read(&self, timeout: Duration) -> Result<Reading, String> {
        let query = Query::new(&self.variables, timeout);
        match self.system {
            System::Slurm => slurm::read(self, &query),
            System::Pbs => pbs::read(self, &query),
            System::Lsf => lsf::read(self, &query),
            System::GridEngine => grid_engine::read(self, &query),
            System::Condor => condor::read(self, &query),
            System::Flux => flux::read(self, &query),
            System::Features => features::read(self, &query),
        }
    }

    /// What the variables alone say. They were set at the job's start and miss any later change.
    pub fn first_guess(&self) -> Option<Reading> {
        match self.system {
            System::Slurm => slurm::first_guess(self),
            System::Pbs => pbs::first_guess(self),
            _ => None,
        }
    }

    /// Each host once, in the system's order.
    pub fn nodes(&self) -> Result<Vec<String>, String> {
        let query = Query::new(&self.variables, NODES_TIMEOUT);
        let hosts = match self.system {
            System::Slurm => slurm::parts::hosts(self),
            System::Pbs => pbs::hosts(&query),
            System::Lsf => lsf::hosts(self, &query),
            System::GridEngine => grid_engine::hosts(self, &query),
            System::Flux => flux::hosts(self, &query),
            System::Condor | System::Features => hosts::this_host().map(|host| vec![host]),
        }?;
        if hosts.is_empty() {
            return Err(format!("{} lists no node for job {}", self.system.name(), self.id));
        }
        Ok(hosts::first_places(&hosts).into_iter().map(|place| hosts[place].clone()).collect())
    }

    /// Whether the system's launcher started this process, which then must not spread further.
    pub fn is_inside_step(&self) -> bool {
        match self.system {
            System::Slurm => slurm::is_inside_step(&self.variables),
            System::Pbs => pbs::is_inside_step(&self.variables),
            System::Lsf => lsf::is_inside_step(&self.variables),
            System::GridEngine => grid_engine::is_inside_step(&self.variables),
            System::Flux => flux::is_inside_step(&self.variables),
            System::Condor | System::Features => false,
        }
    }

    /// Commands, not yet spawned, that together start `command` once on each of [`Self::nodes`].
    /// `pbsdsh` passes on neither variables nor the working folder, so `command` should need neither.
    pub fn launchers(&self, command: &[OsString]) -> Result<Vec<Command>, String> {
        if command.is_empty() {
            return Err("there is no command to launch".into());
        }
        let query = Query::new(&self.variables, NODES_TIMEOUT);
        match self.system {
            System::Slurm => slurm::steps::launchers(self, &query, command),
            System::Pbs => pbs::launchers(self, &query, command),
            System::Lsf => lsf::launchers(self, command),
            System::GridEngine => grid_engine::launchers(self, command),
            System::Flux => flux::launchers(self, &query, command),
            System::Condor | System::Features => {
                Err(format!("{} has no launcher that starts a command on other nodes", self.system.name()))
            }
        }
    }

    /// The signals by which the system announces the allocation's end.
    pub fn end_signals(&self) -> &'static [Signal] {
        use Signal::{SIGALRM, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
        match self.system {
            System::Slurm | System::Pbs | System::Condor | System::Features => &[SIGTERM],
            System::Lsf => &[SIGUSR2, SIGXCPU, SIGINT, SIGTERM],
            System::GridEngine => &[SIGUSR1, SIGUSR2, SIGXCPU],
            System::Flux => &[SIGALRM, SIGTERM],
        }
    }
}
