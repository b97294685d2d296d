//! Berth under the name `hq`, for programs and scripts that were written for HyperQueue.
//!
//! Its commands are translated into Berth's, and nothing outside this folder knows of them. What is
//! not declared here is refused by name.

mod alloc;
mod context;
mod entries;
mod ids;
mod jobs;
mod open;
mod paths;
mod resources;
mod status;
mod submit;
mod tasks;
mod worker;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

use self::context::{Context, Mode, Words, refusal};
use crate::commands::setup::HQ as NAME;
use crate::error::{Error, Result};
use crate::global::Global;
use crate::{options, show};

/// Berth, taking HyperQueue's commands. `berth` shows and changes the same jobs.
#[derive(Parser)]
#[command(name = NAME, version = concat!("(Berth ", env!("CARGO_PKG_VERSION"), ")"), args_override_self = true)]
struct Hq {
    #[command(subcommand)]
    command: Command,
    /// The state folder [default: $BERTH_DIR, then ~/.berth]
    #[arg(long, global = true, env = "HQ_SERVER_DIR", value_name = "DIR")]
    server_dir: Option<OsString>,
    #[arg(long, global = true, env = "HQ_OUTPUT_MODE", default_value = "cli")]
    output_mode: Mode,
}

#[derive(Subcommand)]
enum Command {
    /// Submit a job
    Submit(Box<submit::Submit>),
    /// Open, close, list, await and cancel jobs
    #[command(subcommand)]
    Job(jobs::Command),
    /// List tasks
    #[command(subcommand)]
    Task(tasks::Command),
    /// Start, stop and check the server
    #[command(subcommand)]
    Server(Server),
    /// Start, stop and await workers
    #[command(subcommand)]
    Worker(worker::Command),
    /// Add, list and remove allocation queues
    #[command(subcommand)]
    Alloc(alloc::Command),
}

#[derive(Subcommand)]
enum Server {
    Start {
        /// Listen only at this name's address
        #[arg(long)]
        host: Option<String>,
        /// Berth always keeps its state, in the server's folder
        #[arg(long, value_name = "FILE")]
        journal: Option<PathBuf>,
    },
    Stop,
    Info,
    /// Wait until a server answers
    Wait {
        #[arg(long, default_value = "5m", value_parser = options::duration)]
        timeout: Duration,
    },
}

fn await_server(context: &Context, timeout: Duration) -> Result<u8> {
    let start = Instant::now();
    loop {
        match context.global.connect() {
            Err(Error::System(_)) if start.elapsed() < timeout => {
                std::thread::sleep(Duration::from_millis(100))
            }
            outcome => return outcome.map(|_| crate::error::SUCCESS),
        }
    }
}

pub fn is_our_name() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with(NAME))
}

pub fn execute() -> Result<u8> {
    let Hq { command, server_dir, output_mode: mode } =
        Hq::try_parse().map_err(|error| match error.kind() {
            ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand => refusal(error),
            _ => error.exit(),
        })?;
    // Nextflow reads stderr as a part of the result.
    if mode == Mode::Quiet {
        show::hush();
    }
    let dir = server_dir.filter(|dir| !dir.is_empty()).map(PathBuf::from);
    let context = &Context { global: Global { dir, last_run: false, json: false }, mode };
    match command {
        Command::Submit(submit) => submit.execute(context),
        Command::Job(command) => command.execute(context),
        Command::Task(command) => command.execute(context),
        Command::Server(Server::Wait { timeout }) => await_server(context, timeout),
        Command::Server(Server::Start { host, journal }) => {
            if let Some(journal) = journal {
                let folder = context.global.path()?;
                show::note(&format!(
                    "{} is neither read nor written: jobs are kept in {}, and go on from there",
                    journal.display(),
                    folder.display()
                ));
            }
            context.act(Words::of("server start").with("listen", host))
        }
        Command::Server(Server::Stop) => context.act(Words::of("server stop")),
        Command::Server(Server::Info) => context.show(Words::of("server status")),
        Command::Worker(command) => command.execute(context),
        Command::Alloc(command) => command.execute(context),
    }
}
