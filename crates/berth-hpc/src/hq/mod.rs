//! Berth under the name `hq`, for programs and scripts that were written for HyperQueue.
//!
//! Its commands are translated into Berth's, and nothing outside this folder knows of them. What is
//! not declared here is refused by name.

mod alloc;
mod entries;
mod ids;
mod jobs;
mod paths;
mod resources;
mod status;
mod submit;
mod tasks;
mod worker;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::error::{ContextKind, ErrorKind};
use clap::{Parser, Subcommand, ValueEnum};

use crate::cli::{Cli, Global};
use crate::error::{Error, Result, refuse};
use crate::options::{self, Selection};
use crate::{commands, show};

pub const NAME: &str = "hq";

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

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Mode {
    Cli,
    Json,
    Quiet,
}

#[derive(Subcommand)]
enum Command {
    /// Submit a job
    Submit(Box<submit::Submit>),
    /// List, await and cancel jobs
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

/// What every command has.
struct Context {
    global: Global,
    mode: Mode,
}

/// A command line of Berth's.
#[derive(Default)]
struct Words(Vec<OsString>);

impl Words {
    fn of(command: &str) -> Self {
        Self(command.split(' ').map(OsString::from).collect())
    }

    /// With `=`, so that a value cannot be taken for a flag.
    fn with<T: Into<OsString>>(mut self, flag: &str, values: impl IntoIterator<Item = T>) -> Self {
        self.0.extend(
            values.into_iter().map(|value| OsString::from_iter([format!("--{flag}=").into(), value.into()])),
        );
        self
    }

    fn then<T: Into<OsString>>(mut self, words: impl IntoIterator<Item = T>) -> Self {
        self.0.extend(words.into_iter().map(Into::into));
        self
    }

    fn selecting(self, selections: &[Selection]) -> Self {
        self.then(selections.iter().map(|selection| match selection {
            Selection::All => "all".into(),
            Selection::Last => "last".into(),
            ids => ids.to_string(),
        }))
    }
}

impl Context {
    /// For commands that are run for their effect, in any output mode.
    fn act(&self, words: Words) -> Result<u8> {
        let words = Words::of("berth").with("dir", &self.global.dir).then(words.0);
        commands::execute(Cli::try_parse_from(words.0).map_err(options::in_one_line)?)
    }

    /// For commands that are run for their output. Berth's is for people, and no program should be
    /// left to take it for HyperQueue's.
    fn show(&self, words: Words) -> Result<u8> {
        if let Some(mode) = self.mode.to_possible_value().filter(|_| self.mode != Mode::Cli) {
            refuse!("{}", unsupported(&format!("--output-mode={} for this command", mode.get_name())));
        }
        self.act(words)
    }
}

fn unsupported(what: &str) -> String {
    format!("this `hq` is Berth, which does not support {what}")
}

fn refusal(error: clap::Error) -> Error {
    let unknown = match error.kind() {
        ErrorKind::UnknownArgument => error.get(ContextKind::InvalidArg),
        ErrorKind::InvalidSubcommand => error.get(ContextKind::InvalidSubcommand),
        _ => None,
    };
    match unknown {
        Some(name) => Error::Usage(unsupported(&format!("`{name}`; see `hq help` and `berth help`"))),
        None => options::in_one_line(error).into(),
    }
}

fn await_server(context: &Context, timeout: Duration) -> Result<u8> {
    let start = Instant::now();
    loop {
        match crate::folder::Folder::connect(&context.global) {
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
                let folder = crate::folder::path(&context.global)?;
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
