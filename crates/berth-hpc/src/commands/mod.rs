//! One module for each command. Each gives its exit code.

pub mod affinity;
pub mod alloc;
pub mod clean;
pub mod hidden;
pub mod ids;
pub mod job;
pub mod log;
mod manuals;
mod nest;
mod python;
pub mod report;
pub mod run;
pub mod server;
pub mod setup;
pub mod snakemake;
pub mod submit;
pub mod task;
pub mod timeleft;
pub mod top;
pub mod topo;
pub mod why;
pub mod worker;

use std::io::Write;

use clap::CommandFactory;

use crate::cli::{Cli, Command};
use crate::error::{Result, SUCCESS};

pub fn execute(Cli { command, global }: Cli) -> Result<u8> {
    match command {
        Command::Run(run) => run.execute(&global),
        Command::Submit(submit) => submit.execute(&global),
        Command::Server(command) => command.execute(&global),
        Command::Worker(command) => command.execute(&global),
        Command::Alloc(command) => command.execute(&global),
        Command::Job(command) => command.execute(&global),
        Command::Task(command) => command.execute(&global),
        Command::Clean(clean) => clean.execute(&global),
        Command::Log(log) => log.execute(&global),
        Command::Why(why) => why.execute(&global),
        Command::Top(top) => top.execute(&global),
        Command::Report(report) => report.execute(&global),
        Command::Topo(topo) => topo.execute(&global),
        Command::Timeleft(timeleft) => timeleft.execute(&global),
        Command::Ids(ids) => ids.execute(&global),
        Command::Affinity(affinity) => affinity.execute(&global),
        Command::Setup(command) => command.execute(&global),
        Command::Snakemake(command) => command.execute(&global),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "berth", &mut script);
            Ok(std::io::stdout().write_all(&script).map(|()| SUCCESS)?)
        }
    }
}
