//! The options of a job and its tasks. Each is optional here, so that one set can be laid over another.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use berth_core::job::{Array, Bind};
use berth_topo::{Amount, Place, Request, Want};
use clap::{Args, value_parser};

use super::duration::duration;
use super::ranks::RankOptions;
use super::selection::Selection;
use super::values::{Parsed, amount, choice, cores, memory, memory_limit, resource, time_limit, warning};
use crate::error::{Error, Result};
use crate::overlay;

type WaitsForLeftovers = bool;

#[derive(Args, Clone, Default, PartialEq)]
pub struct Options {
    #[command(flatten)]
    pub task: TaskOptions,
    /// The job's name [default: its program's]
    #[arg(long, help_heading = "Job")]
    pub name: Option<String>,
    /// Run the graph of [[task]] tables in a TOML file
    #[arg(long, value_name = "FILE", help_heading = "Tasks", conflicts_with_all = ["array", "each_line", "commands", "table", "shell"])]
    pub workflow: Option<PathBuf>,
    /// Have tasks run the script as it is now, whatever becomes of its file
    #[arg(long, help_heading = "Job")]
    pub snapshot: bool,
    /// Start only when these jobs have succeeded
    #[arg(long, value_name = "JOBS", help_heading = "Job")]
    pub after: Vec<Selection>,
    /// Which of your variables tasks get [default: all]
    #[arg(long, value_name = "all|none|NAMES", value_parser = export, help_heading = "Environment")]
    pub export: Option<Export>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct TaskOptions {
    #[command(flatten)]
    pub source: Source,
    /// Run a command in bash. Placeholders' values are never run as code
    #[arg(long, value_name = "TEXT", help_heading = "Tasks", conflicts_with = "commands")]
    pub shell: Option<OsString>,
    /// The shell for --shell and --commands [default: bash, or /bin/sh where there is none]
    #[arg(long, value_name = "PATH", help_heading = "Tasks")]
    pub shell_program: Option<OsString>,
    /// The table has no header; its columns are {1}, {2} and so on
    #[arg(long, help_heading = "Tasks")]
    pub no_header: bool,
    /// Leave {}, {task} and all other braces as they are
    #[arg(long, help_heading = "Tasks")]
    pub no_placeholders: bool,

    #[command(flatten)]
    pub request: RequestOptions,
    /// Bind to whole cores, also pin OpenMP threads, or set no mask [default: cores]
    #[arg(long, value_name = "cores|threads|none", value_parser = choice(&[("cores", Bind::Cores), ("threads", Bind::Threads), ("none", Bind::None)]), hide_possible_values = true, help_heading = "Each task's place")]
    pub bind: Option<Bind>,
    /// Threads that the program should run on each core [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1024), help_heading = "Each task's place")]
    pub threads_per_core: Option<u32>,
    /// Run the command in a child instance made of the task's place, to which `berth submit` then goes
    #[arg(long, help_heading = "Each task's place")]
    pub nest: bool,
    /// Print the affinity map as each task starts; in a dry run, the planned one
    #[arg(long, help_heading = "Each task's place")]
    pub show_affinity: bool,
    /// Wrap that map at N columns [default: the terminal's width]
    #[arg(long, value_name = "N", help_heading = "Each task's place")]
    pub columns: Option<u16>,

    #[command(flatten)]
    pub ranks: RankOptions,

    /// The wall time that a task needs; it starts only where that much is left
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Limits")]
    pub time_request: Option<Duration>,
    /// The CPU work that a task needs, in power x seconds; it starts only where that fits
    #[arg(long, value_name = "W", help_heading = "Limits")]
    pub work: Option<Amount>,
    /// Send a signal this long before the time limit or the allocation's end, such as USR1@2m
    #[arg(long, value_name = "SIG@D", value_parser = warning, help_heading = "Limits")]
    pub warn: Option<(i32, Duration)>,
    /// End a task after this long, such as 90s, 1h30m or 1:30:00
    #[arg(long, value_name = "D", value_parser = time_limit, help_heading = "Limits")]
    pub time_limit: Option<Duration>,
    /// Time from TERM to KILL [default: 10s]
    #[arg(long, value_name = "D", value_parser = duration, help_heading = "Limits")]
    pub grace: Option<Duration>,
    /// End the processes that outlast a task's first, or wait for them [default: end]
    #[arg(long, value_name = "end|wait", value_parser = choice(&[("end", false), ("wait", true)]), hide_possible_values = true, help_heading = "Limits")]
    pub leftovers: Option<WaitsForLeftovers>,
    /// Kill a task whose processes use more memory than this
    #[arg(long, value_name = "SIZE", value_parser = memory_limit, help_heading = "Limits")]
    pub mem_limit: Option<u64>,
    /// Run a failed task again, up to N times [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000), help_heading = "Limits")]
    pub retries: Option<u32>,
    /// Cancel the rest once more than N tasks have failed
    #[arg(long, value_name = "N", help_heading = "Limits")]
    pub max_fails: Option<u64>,
    /// Run at most N tasks at once
    #[arg(long, short = 'j', alias = "jobs", value_name = "N", value_parser = value_parser!(u64).range(1..=1_000_000_000), help_heading = "Limits")]
    pub max_running: Option<u64>,
    /// Times a task may lose its worker or allocation before it fails; these spend no retry [default: 5]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(..=1_000_000), help_heading = "Limits")]
    pub max_requeues: Option<u32>,
    /// Higher goes first [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, help_heading = "Job")]
    pub priority: Option<i32>,

    /// Run in this folder; one with placeholders is created [default: the current one]
    #[arg(long, value_name = "PATH", help_heading = "Environment")]
    pub cwd: Option<OsString>,
    /// Set a variable
    #[arg(long, value_name = "K=V", help_heading = "Environment")]
    pub env: Vec<OsString>,
    /// Write output to a file, such as out/{task}.txt, or drop it
    #[arg(long, value_name = "PATH|none", help_heading = "Environment")]
    pub stdout: Option<OsString>,
    /// The same for errors
    #[arg(long, value_name = "PATH|none", help_heading = "Environment")]
    pub stderr: Option<OsString>,
}

/// Where tasks come from. With none of these, there is one.
#[derive(Args, Clone, Default, PartialEq)]
#[group(multiple = false)]
pub struct Source {
    /// One task for each id, such as 1-100 or 0-99:3,500; the id is {task}
    #[arg(long, value_name = "IDS", help_heading = "Tasks")]
    pub array: Option<Array>,
    /// One task for each line, which is {}; - is stdin
    #[arg(long, value_name = "FILE", help_heading = "Tasks")]
    pub each_line: Option<PathBuf>,
    /// One task for each line, which is its shell command; - is stdin
    #[arg(long, value_name = "FILE", help_heading = "Tasks")]
    pub commands: Option<PathBuf>,
    /// One task for each row of a CSV or TSV file with a header; a field is {COLUMN}
    #[arg(long, value_name = "FILE", help_heading = "Tasks")]
    pub table: Option<PathBuf>,
    /// Entries that the caller has read already.
    #[arg(skip)]
    pub listed: Option<Vec<Vec<u8>>>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct RequestOptions {
    /// Cores for each task; 0.25 shares one [default: 1]
    #[arg(long, visible_alias = "cpus", value_name = "N|all", value_parser = cores, help_heading = "Each task's place")]
    cores: Option<Want<Amount>>,
    /// GPUs for each task; 0.5 shares one. Its cores will be beside them
    #[arg(long, value_name = "N|all", value_parser = amount, help_heading = "Each task's place")]
    gpus: Option<Want<Amount>>,
    /// Memory to set aside for each task, such as 4G
    #[arg(long, value_name = "SIZE|all", value_parser = memory, help_heading = "Each task's place")]
    mem: Option<Want<u64>>,
    /// A custom resource that workers offer with --provide
    #[arg(long, value_name = "NAME=N", value_parser = resource, help_heading = "Each task's place")]
    resource: Vec<(String, Want<Amount>)>,
    /// Fewest NUMA nodes now; wait for the fewest possible and bind memory; or most nodes [default: compact]
    #[arg(long, value_name = "compact|numa|spread", value_parser = choice(&[("compact", Place::Compact), ("numa", Place::Numa), ("spread", Place::Spread)]), hide_possible_values = true, help_heading = "Each task's place")]
    place: Option<Place>,
}

#[derive(Clone, PartialEq)]
pub enum Export {
    All,
    Only(Vec<String>),
}

impl Options {
    pub fn over(self, base: &Self) -> Self {
        overlay!(self, base; name, workflow, export; snapshot: self.snapshot || base.snapshot, task: self.task.over(&base.task), after: [&base.after[..], &self.after].concat())
    }
}

impl TaskOptions {
    pub fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            shell, shell_program, bind, threads_per_core, columns, time_request, work, warn, time_limit, grace, leftovers,
            mem_limit, retries, max_fails, max_running, max_requeues, priority, cwd, stdout, stderr;
            source: if self.source == Source::default() { base.source.clone() } else { self.source },
            no_header: self.no_header || base.no_header,
            no_placeholders: self.no_placeholders || base.no_placeholders,
            nest: self.nest || base.nest,
            show_affinity: self.show_affinity || base.show_affinity,
            request: self.request.over(&base.request),
            ranks: self.ranks.over(&base.ranks),
            env: [&base.env[..], &self.env].concat()
        )
    }
}

impl RequestOptions {
    fn over(self, base: &Self) -> Self {
        overlay!(self, base; cores, gpus, mem, place; resource: [&base.resource[..], &self.resource].concat())
    }

    pub fn request(&self) -> Request {
        let default = Request::default();
        Request {
            cores: self.cores.unwrap_or(default.cores),
            gpus: self.gpus.unwrap_or(default.gpus),
            memory_bytes: self.mem.unwrap_or(default.memory_bytes),
            custom: self.resource.iter().cloned().collect(),
            place: self.place.unwrap_or(default.place),
        }
    }
}

/// Parses options that do not come from the command line.
pub fn from_words<T: Args + Default>(words: &[OsString]) -> Result<T> {
    try_from_words(words).map_err(in_one_line)
}

pub fn try_from_words<T: Args + Default>(words: &[OsString]) -> std::result::Result<T, clap::Error> {
    if words.is_empty() {
        return Ok(T::default());
    }
    let command = T::augment_args(
        clap::Command::new("berth").no_binary_name(true).disable_help_flag(true).args_override_self(true),
    );
    command.try_get_matches_from(words).and_then(|matches| T::from_arg_matches(&matches))
}

/// Without its advice on `--help` and on the usage of a command that was not typed.
pub fn in_one_line(error: clap::Error) -> Error {
    let text = error.to_string();
    let lines = text
        .trim_start_matches("error: ")
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    Error::Refused(lines.filter(|line| !line.is_empty()).collect::<Vec<_>>().join("; "))
}

fn export(text: &str) -> Parsed<Export> {
    match text.to_ascii_lowercase().as_str() {
        "all" => Ok(Export::All),
        "none" => Ok(Export::Only(Vec::new())),
        _ if text.contains('=') => Err("it takes names; to set a value, use --env".into()),
        _ => Ok(Export::Only(text.split(',').map(|name| name.trim().to_owned()).collect())),
    }
}
