//! `berth alloc add`

use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use berth_batch::submit::{self, Submitter};
use berth_core::alloc::{Script, Spec, System};
use berth_core::time::{Allowance, Overrides};
use berth_host::identity;
use clap::{Args, ValueEnum};
use serde_json::json;

use crate::error::{Error, Result};
use crate::global::Global;
use crate::options::{LeavingOptions, MachineOptions, TimeOptions, duration};
use crate::show;

/// Without --max-nodes, a queue may hold this many allocations: enough to try it, and no disaster.
const ALLOCATIONS_BY_DEFAULT: u32 = 4;
/// Long enough for the next stage of a workflow, or the user's next submission.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// The batch system is asked about this often in a lifetime, within these bounds. Sites ask that
/// their controllers be polled no more than about twice a minute for long.
const POLLS_PER_LIFETIME: u32 = 120;
const POLL: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Slurm,
    Pbs,
}

#[derive(Args)]
#[command(
    after_help = "Example:\n  berth alloc add slurm --lifetime 4h --max-nodes 16 -- --partition=gpu --account=x",
    mut_arg("lifetime", |arg| arg.required(true).aliases(["time", "walltime"]).help_heading(None).display_order(0).help("Each allocation's time limit")),
    mut_arg("idle_timeout", |arg| arg.help("An allocation ends after this long with no task [default: 5m]")),
    mut_arg("reconnect", |arg| arg.help("How long a worker goes on without its server [default: 15m]"))
)]
pub struct Add {
    /// The batch system; pbs is PBS Pro or OpenPBS
    system: Kind,
    /// The most nodes to hold or wait for at once [default: those of 4 allocations]
    #[arg(long, value_name = "N")]
    max_nodes: Option<u32>,
    /// The nodes of one allocation. An MPI task that needs more gets more
    #[arg(long, value_name = "N", default_value_t = 1)]
    nodes_per_alloc: u32,
    /// The most allocations that may wait in the batch system at once
    #[arg(long, value_name = "N", default_value_t = 2)]
    backlog: u32,
    /// The node-hours that the queue may use in all, such as 500, or node time such as 90m
    #[arg(long, value_name = "HOURS", value_parser = node_time)]
    budget: Option<Duration>,
    /// Ask for more nodes when tasks would wait longer than this for those there are [default: the lifetime]
    #[arg(long, value_name = "D", value_parser = duration)]
    max_wait: Option<Duration>,
    /// A shell command that the job script runs before it starts the workers
    #[arg(long, value_name = "CMD")]
    setup: Option<String>,
    /// A shell command that the job script runs as it ends
    #[arg(long, value_name = "CMD")]
    teardown: Option<String>,
    /// For PBS: what each node is to have, such as ncpus=64:ngpus=4
    #[arg(long, value_name = "RESOURCES")]
    chunk: Option<String>,
    /// Cancel an allocation that has run for this long without a worker
    #[arg(long, value_name = "D", value_parser = duration, default_value = "15m")]
    start_timeout: Duration,
    /// How often to ask the batch system [default: 30s, and less for a lifetime below 1h]
    #[arg(long, value_name = "D", value_parser = duration)]
    poll: Option<Duration>,
    /// Print the job script, and add nothing
    #[arg(long)]
    dry_run: bool,
    /// For sbatch or qsub, such as --partition=gpu
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    time: TimeOptions,
    #[command(flatten)]
    leaving: LeavingOptions,
}

fn node_time(text: &str) -> std::result::Result<Duration, String> {
    match text.parse::<f64>() {
        Ok(hours) => {
            Duration::try_from_secs_f64(hours * 3600.0).map_err(|_| "expected node-hours, such as 500".into())
        }
        Err(_) => duration(text),
    }
}

impl Add {
    pub fn execute(self, global: &Global) -> Result<()> {
        let (is_dry_run, spec) = (self.dry_run, self.into_spec()?);
        spec.check().and_then(|()| submit::check_arguments(&spec)).map_err(Error::Usage)?;
        if is_dry_run {
            return dry_run(&spec, global);
        }
        let limits = super::words::limits(&spec);
        let (id, warning) = global.connect()?.add_queue(spec)?;
        warning.iter().for_each(|warning| show::warning(&show::safe(warning)));
        show::say(&format!("queue {id} asks for nodes when tasks need them: {limits}"));
        show::print(if global.json { json!({"queue": id.0}) } else { json!(id.0) })
    }

    fn into_spec(self) -> Result<Spec> {
        let overrides = self.time.overrides();
        let asked = overrides.stated.lifetime.unwrap_or_default();
        let (system, unit) = match self.system {
            Kind::Slurm => (System::Slurm, Spec::LIFETIME_UNIT),
            Kind::Pbs => (System::Pbs, Duration::from_secs(1)),
        };
        let lifetime =
            Duration::from_secs(asked.as_millis().div_ceil(unit.as_millis()) as u64 * unit.as_secs());
        if lifetime != asked {
            show::note(&format!("the batch system rounds the lifetime up to {}", show::duration(lifetime)));
        }
        // The workers learn their deadline from the batch system, and the script sees to the idle timeout.
        let is_for_workers = |flag: &String| {
            !["--lifetime=", "--ends-at=", "--idle-timeout="].iter().any(|own| flag.starts_with(own))
        };
        let flags = [self.machine.flags(), self.time.flags(), self.leaving.flags()].concat();
        let provided = flags
            .iter()
            .filter_map(|flag| Some(flag.strip_prefix("--provide=")?.split_once('=')?.0.to_owned()));
        Ok(Spec {
            system,
            tag: identity::token()? as u32,
            lifetime,
            max_nodes: self.max_nodes.unwrap_or(self.nodes_per_alloc.saturating_mul(ALLOCATIONS_BY_DEFAULT)),
            nodes_per_alloc: self.nodes_per_alloc,
            backlog: self.backlog,
            budget: self.budget,
            max_wait: self.max_wait.unwrap_or(lifetime),
            idle_timeout: self.leaving.idle_timeout.unwrap_or(IDLE_TIMEOUT),
            start_timeout: self.start_timeout,
            poll: self.poll.unwrap_or((lifetime / POLLS_PER_LIFETIME).clamp(POLL[0], POLL[1])),
            overrides: Overrides {
                stated: Allowance { end_ms: None, lifetime: None, ..overrides.stated },
                ..overrides
            },
            provides: provided.collect(),
            script: Script {
                arguments: self.arguments,
                chunk: self.chunk,
                worker_flags: flags.into_iter().filter(is_for_workers).collect(),
                setup: self.setup,
                teardown: self.teardown,
                folder: std::env::current_dir().ok().map(|folder| folder.into_os_string().into_vec().into()),
            },
        })
    }
}

fn dry_run(spec: &Spec, global: &Global) -> Result<()> {
    let script = Submitter::here(&global.path()?)?.script(&submit::sample(spec)).map_err(Error::Usage)?;
    if global.json {
        return show::print(
            json!({"script": String::from_utf8_lossy(&script), "arguments": spec.script.arguments}),
        );
    }
    std::io::stdout().write_all(&script)?;
    if !spec.script.arguments.is_empty() {
        show::note(&format!("it is submitted with {}", super::words::arguments(spec)));
    }
    Ok(())
}
