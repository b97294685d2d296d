//! The `berth` command.
//!
//! It only parses, calls and prints. [`cli`] has the tree of commands, [`commands`] one module for each, and
//! [`show`] writes for people. Under the name `hq`, [`hq`] takes the command line.

mod cli;
mod commands;
mod detach;
mod error;
mod global;
mod help;
mod hidden;
mod hq;
mod logging;
mod options;
mod show;

use std::process::ExitCode;

fn main() -> ExitCode {
    // A write beyond `ulimit -f` then fails as on a full disk, and does not kill us.
    let _ = nix::sys::signal::SigSet::from(nix::sys::signal::Signal::SIGXFSZ).thread_block();
    // Before any parsing: these are on the path of every `run` or rank, and they are not for users.
    let result = match hidden::find(&std::env::args_os().nth(1).unwrap_or_default()) {
        Some(command) => command(&std::env::args_os().skip(2).collect::<Vec<_>>()),
        None if hq::is_our_name() => hq::execute(),
        None => hidden::as_slurm_command().unwrap_or_else(|| cli::Cli::read().and_then(cli::execute)),
    };
    ExitCode::from(result.unwrap_or_else(show::report))
}
