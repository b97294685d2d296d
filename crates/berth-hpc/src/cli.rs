//! The tree of commands. Each command's own arguments are in its module.

use std::io::Write;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    affinity, alloc, clean, config, doctor, events, ids, job, log, report, results, run, server, setup,
    snakemake, submit, task, timeleft, top, topo, why, worker,
};

use crate::error::{Result, SUCCESS};
use crate::global::Global;

const EXAMPLES: &str = "\
Examples:
  berth run --each-line files.txt -- gzip -kf {}
  berth run --dir study --sweep rate=0.1,0.2 --sweep seed=1-20 --gpus 1 -- ./simulate {rate} {seed}
  berth results --dir study --csv
  berth server start --detach && berth worker start --detach && berth submit --wait -- hostname";

/// Runs many tasks on the cores and GPUs that you hold, each in its exact place.
#[derive(Parser)]
#[command(name = "berth", version, after_help = EXAMPLES, args_override_self = true, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub global: Global,
}

impl Cli {
    pub fn read() -> Result<Self> {
        let (mut command, words) = (Self::command(), Vec::from_iter(std::env::args_os()));
        berth_spec::command_line::review(
            Self::command(),
            &["run", "submit"],
            words.get(1..).unwrap_or_default(),
            crate::show::submitter,
        )?;
        let parsed = command
            .try_get_matches_from_mut(words)
            .and_then(|mut matches| clap::FromArgMatches::from_arg_matches_mut(&mut matches));
        Ok(parsed.unwrap_or_else(|error| error.format(&mut command).exit()))
    }
}

// Building the options of every command would be a fifth of a short one's time.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a job to its end on this machine or allocation, with no set-up
    Run(Box<run::Run>),
    /// Queue a job on the server and print its id
    Submit(Box<submit::Submit>),
    /// Start, stop and check the server
    #[command(subcommand)]
    Server(server::Command),
    /// Start, stop and list workers
    #[command(subcommand)]
    Worker(worker::Command),
    /// Have Berth ask Slurm or PBS for nodes as the work needs them
    #[command(subcommand)]
    Alloc(alloc::Command),
    /// List, await, change, retry and forget jobs
    #[command(subcommand)]
    Job(job::Command),
    /// List, inspect, cancel, hold and retry tasks
    #[command(subcommand)]
    Task(task::Command),
    /// Print the output of a job or task
    Log(log::Log),
    /// Print each task's parameters beside what it has written to $BERTH_RESULT
    Results(results::Results),
    /// Print what has happened to jobs and workers, as lines of JSON
    Events(events::Events),
    /// Say why a job or task waits or failed
    Why(why::Why),
    /// Watch jobs, workers and the use of their CPUs on a dashboard
    Top(top::Top),
    /// Show where the core-hours and GPU-hours went, and the requests that would have fitted
    Report(report::Report),
    /// List and remove the folders of old runs that have not succeeded
    Clean(clean::Clean),
    /// Show the defaults that your configuration files set, and where each comes from
    Config(config::Config),
    /// Check what Berth relies on at this site, and say what to change
    Doctor(doctor::Doctor),
    /// Show this machine, and the part of it that Berth would use
    Topo(topo::Topo),
    /// Show how much time this allocation has left, and where each figure came from
    Timeleft(timeleft::Timeleft),
    /// Show what a nested instance's ranks, cores and GPUs are in the outermost one
    Ids(ids::Ids),
    /// Show which CPUs and GPUs running tasks, or any other processes, are bound to
    Affinity(affinity::Affinity),
    /// Let Nextflow, AiiDA, Snakemake or scripts for HyperQueue use Berth
    #[command(subcommand)]
    Setup(setup::Command),
    #[command(subcommand, hide = true)]
    Snakemake(snakemake::Command),
    /// Print a script that completes commands in a shell
    Completions { shell: clap_complete::Shell },
}

pub fn execute(Cli { command, global }: Cli) -> Result<u8> {
    crate::logging::start_if_asked();
    match command {
        Command::Run(run) => run.execute(&global),
        Command::Submit(submit) => submit.execute(&global),
        Command::Server(command) => command.execute(&global),
        Command::Worker(command) => command.execute(&global),
        Command::Alloc(command) => command.execute(&global),
        Command::Job(command) => command.execute(&global),
        Command::Task(command) => command.execute(&global),
        Command::Clean(clean) => clean.execute(&global),
        Command::Config(config) => config.execute(&global),
        Command::Doctor(doctor) => doctor.execute(&global),
        Command::Log(log) => log.execute(&global),
        Command::Results(results) => results.execute(&global),
        Command::Events(events) => events.execute(&global),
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
