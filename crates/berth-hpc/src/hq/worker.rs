//! `hq worker`

use berth_topo::{CpuSet, Machine};
use clap::{Args, Subcommand, ValueEnum};

use super::context::{Context, Words, unsupported};
use super::resources;
use crate::error::{Result, refuse};
use crate::options::{MachineOptions, Selection};

/// For `--on-server-lost stop`. A shorter lease would take a busy server for a lost one.
const SHORT_LEASE: &str = "30s";

#[derive(Subcommand)]
pub enum Command {
    Start(Start),
    Stop {
        #[arg(value_parser = super::ids::selection)]
        workers: Selection,
    },
    List {
        /// Also those that have ended
        #[arg(long)]
        all: bool,
    },
    /// Wait until so many workers are connected
    Wait {
        count: u64,
    },
}

#[derive(Args)]
pub struct Start {
    /// Manage so many of the CPUs that may be used [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    cpus: Option<usize>,
    /// Berth always finds the batch system by itself
    #[arg(long, value_parser = ["detect", "slurm", "pbs"])]
    manager: Option<String>,
    #[arg(long)]
    time_limit: Option<String>,
    #[command(flatten)]
    options: Options,
}

/// Those that allocation queues have too.
#[derive(Args)]
#[group(skip)]
pub struct Options {
    /// Hand out whole cores, and not hardware threads
    #[arg(long)]
    no_hyper_threading: bool,
    #[arg(long, value_name = "NAME=sum(N)|[a,b]|range(1-4)")]
    resource: Vec<String>,
    #[arg(long)]
    idle_timeout: Option<String>,
    #[arg(long)]
    on_server_lost: Option<OnServerLost>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OnServerLost {
    Stop,
    FinishRunning,
}

fn count(text: &str) -> std::result::Result<usize, String> {
    text.parse()
        .ok()
        .filter(|count| *count > 0)
        .ok_or_else(|| unsupported("anything but a number of CPUs here"))
}

/// As many whole cores if there are so many, and else hardware threads. With whether they are threads.
fn first_cpus(mut machine: Machine, count: usize) -> Result<(CpuSet, bool)> {
    machine.smt = machine.cores().len() < count;
    let units = machine.cores();
    if units.len() < count {
        refuse!("--cpus {count} is more than the {} CPUs that may be used here", units.len());
    }
    Ok((units[..count].iter().flat_map(|unit| unit.cpus.iter()).collect(), machine.smt))
}

impl Options {
    pub(super) fn add_to(&self, mut words: Words, may_use_threads: bool) -> Result<Words> {
        for offer in &self.resource {
            words = words.then(resources::offer(offer)?);
        }
        Ok(words
            .then((may_use_threads && !self.no_hyper_threading).then_some("--smt"))
            .with("idle-timeout", &self.idle_timeout)
            .with("reconnect", (self.on_server_lost == Some(OnServerLost::Stop)).then_some(SHORT_LEASE)))
    }
}

impl Command {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        match self {
            Self::Start(Start { cpus, manager: _, time_limit, options }) => {
                let chosen = cpus.map(|count| first_cpus(MachineOptions::default().machine()?, count));
                let (cpus, are_threads) = chosen.transpose()?.unzip();
                let words = Words::of("worker start")
                    .with("use-cpus", cpus.map(|cpus| cpus.to_string()))
                    .with("lifetime", time_limit);
                context.act(options.add_to(words, are_threads.unwrap_or(true))?)
            }
            Self::Stop { workers } => context.act(Words::of("worker stop").selecting(&[workers])),
            Self::List { all } => context.show(Words::of("worker list").then(all.then_some("--all"))),
            Self::Wait { count } => context.act(Words::of("worker wait").then([count.to_string()])),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_whole_cores_while_there_are_enough() {
        let topology = berth_topo::discover::described("core:2 pu:2".as_ref(), &|_| None).unwrap();
        let chosen = |count| first_cpus(Machine::new(topology.clone()), count).ok();
        let sizes = [1, 2, 3, 5].map(|count| chosen(count).map(|(cpus, smt)| (cpus.iter().count(), smt)));
        assert_eq!(sizes, [Some((2, false)), Some((4, false)), Some((3, true)), None]);
    }
}
