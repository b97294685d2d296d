//! `hq alloc`

use clap::{Args, Subcommand};

use super::context::{Context, Words};
use super::worker;
use crate::error::Result;
use crate::show;

#[derive(Subcommand)]
pub enum Command {
    Add(Box<Add>),
    List,
    Remove { queue: u64 },
}

#[derive(Args)]
pub struct Add {
    #[arg(value_parser = ["slurm", "pbs"])]
    system: String,
    #[arg(long, short)]
    time_limit: String,
    #[arg(long, short)]
    backlog: Option<String>,
    #[arg(long, visible_alias = "workers-per-alloc")]
    max_workers_per_alloc: Option<String>,
    #[arg(long)]
    max_worker_count: Option<String>,
    /// Berth's queues have no names
    #[arg(long, short)]
    name: Option<String>,
    #[arg(long)]
    worker_start_cmd: Option<String>,
    #[arg(long)]
    worker_stop_cmd: Option<String>,
    #[command(flatten)]
    workers: worker::Options,
    /// For sbatch or qsub
    #[arg(last = true)]
    arguments: Vec<String>,
}

impl Command {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        match self {
            Self::Add(add) => {
                let words = Words::of("alloc add")
                    .then([add.system])
                    .with("lifetime", [add.time_limit])
                    .with("backlog", add.backlog)
                    .with("nodes-per-alloc", add.max_workers_per_alloc)
                    .with("max-nodes", add.max_worker_count)
                    .with("setup", add.worker_start_cmd)
                    .with("teardown", add.worker_stop_cmd);
                let code = context.show(add.workers.add_to(words, true)?.then(["--"]).then(add.arguments))?;
                if let Some(name) = add.name {
                    show::note(&format!("the name `{name}` is not kept, since Berth's queues have only ids"));
                }
                Ok(code)
            }
            Self::List => context.show(Words::of("alloc list")),
            Self::Remove { queue } => context.act(Words::of("alloc remove").then([queue.to_string()])),
        }
    }
}
