//! The benchmarks behind `docs/performance.md`. Durability and encryption are on in all of them.

mod chain;
mod cluster;
mod crowd;
mod fake_worker;
mod fill;
mod hyperqueue;
mod launch;
mod measure;
mod mpi;
mod placement;
mod pressure;
mod samples;
mod serial;
mod simulation;
mod submit;
mod sweeps;
mod table;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use self::table::Table;
use self::workspace::Workspace;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

/// Measures Berth, and prints each figure beside its target
#[derive(Parser)]
#[command(name = "bench/run")]
struct Options {
    /// Which to run [default: all]
    parts: Vec<Part>,
    /// Measure this binary, and not the one just built
    #[arg(long, value_name = "PATH")]
    berth: Option<PathBuf>,
    /// Also measure this HyperQueue binary
    #[arg(long, value_name = "PATH")]
    hq: Option<PathBuf>,
    /// How often the runners take turns in `launch` and `mpi`
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Divide all sizes, and the number of seeds in `fill`, by this, for a quick look
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100))]
    shrink: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Short tasks, beside the floor and other runners
    Launch,
    /// The part of a launch that is done under a lock
    Serial,
    /// Short MPI tasks under each launcher, in a private Slurm cluster if run by root
    Mpi,
    /// A huge array
    Array,
    /// A server with 1,000 workers, and then its memory, its restart and a long `task list`
    Crowd,
    /// A server with 1,000 workers whose tasks take 10 s
    Paced,
    /// Tasks that each wait for the one before
    Chain,
    /// One more job among 100,000
    Submit,
    /// A workflow file of a million tasks
    Graph,
    /// A huge sweep, a pipeline, a table that grows, and one with many requests
    Sweeps,
    /// The choice of cores on a large machine
    Placement,
    /// 10,000 simulated workers
    Cluster,
    /// A task that prints without pause, and a slow reader
    Pressure,
    /// The samples of 1,000 busy workers, and `berth top` on them
    Samples,
    /// Finished work as a share of the core-time held, and a run's tail: the next three together
    Fill,
    /// The same, only for 40 simulated seconds
    FillSimulated,
    /// The same, only for a simulated hour on eight nodes
    FillHour,
    /// The same, only with real processes
    FillReal,
}

fn run(options: Options) -> Result<()> {
    let workspace = &Workspace::new(options.shrink, options.berth, options.hq)?;
    let table = &mut Table::start()?;
    let all = Part::value_variants().iter().filter(|part| !matches!(part, Part::Fill));
    for part in if options.parts.is_empty() { all.copied().collect() } else { options.parts } {
        match part {
            Part::Launch => launch::short_tasks(workspace, options.rounds, table),
            Part::Serial => serial::measure(workspace, table),
            Part::Mpi => mpi::measure(workspace, options.rounds, table),
            Part::Array => submit::array(workspace, table),
            Part::Crowd => crowd::measure(workspace, table),
            Part::Paced => crowd::measure_paced(workspace, table),
            Part::Chain => chain::measure(workspace, table),
            Part::Submit => submit::among_many(workspace, table),
            Part::Graph => submit::graph(workspace, table),
            Part::Sweeps => sweeps::measure(workspace, table),
            Part::Placement => placement::measure(workspace, table),
            Part::Cluster => cluster::measure(workspace, table),
            Part::Pressure => pressure::chatter(workspace, table),
            Part::Samples => samples::measure(workspace, table),
            Part::Fill => fill::measure_all(workspace, table),
            Part::FillHour => fill::for_a_simulated_hour(workspace, table),
            Part::FillSimulated => fill::in_simulation(workspace, table),
            Part::FillReal => fill::with_real_processes(workspace, table),
        }?;
    }
    Ok(())
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
