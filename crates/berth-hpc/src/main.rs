//! The `berth` command.
//!
//! [`options`] and [`job`] turn what users type and save into a job, [`commands`] has one module for
//! each command, and [`show`] writes for people.

mod cli;
mod commands;
mod detach;
mod error;
mod folder;
mod job;
mod options;
mod show;
mod spread;

use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    // Before any parsing: this is on the path of every `run`, and it is not for users.
    let result = match std::env::args_os().nth(1).is_some_and(|word| word == berth_worker::SERVE_COMMAND) {
        true => commands::worker::serve(),
        false => commands::execute(cli::Cli::parse()),
    };
    ExitCode::from(result.unwrap_or_else(error::Error::report))
}
