//! The batch job that this process runs in: its nodes, its limits, and how to reach every node.
//!
//! [`detect`] finds each [`Allocation`] from variables and files; [`Allocation::read`] asks its
//! system for a [`Reading`]. Each system has one module. [`power`] measures a core's speed.

mod allocation;
mod clock;
mod condor;
mod dispatch;
mod duration;
mod features;
mod flux;
mod grid_engine;
mod hosts;
mod launch;
mod lsf;
mod pbs;
pub mod power;
mod query;
mod reading;
pub mod resource_set;
pub mod resubmit;
mod slurm;
pub mod submit;
mod variables;

pub use allocation::{Allocation, System};
pub use dispatch::detect;
pub use hosts::expand_hosts;
pub use reading::{Grant, Limit, Reading};
pub use slurm::steps::describes_slurm_tasks;

/// All that a site's command prints, errors too, whatever its exit code. It gets only these
/// variables, and is killed with its children if it takes too long.
pub fn words_of(
    command: &[&str],
    variables: std::collections::BTreeMap<String, String>,
    timeout: std::time::Duration,
) -> Result<String, String> {
    let arguments = [&["-c", r#""$@" 2>&1; :"#, "sh"], command].concat();
    query::Query::new(&variables::Variables(variables), timeout).run("/bin/sh", &arguments)
}
