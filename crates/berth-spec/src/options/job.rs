//! The options of a job and its tasks. Each is optional here, so that one set can be laid over another.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use berth_core::job::{Array, Bind};
use clap::{Args, value_parser};

use super::ranks::RankOptions;
use super::selection::Selection;
use super::site::SiteOptions;
use super::terms::TermOptions;
use super::values::{Parsed, choice, warning};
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
    #[arg(long, value_name = "FILE", help_heading = "Tasks", conflicts_with_all = ["array", "each_line", "each_file", "commands", "table", "sweep", "shell", "open", "stream", "after_each"])]
    pub workflow: Option<PathBuf>,
    /// Have tasks run the script as it is now, whatever becomes of its file
    #[arg(long, help_heading = "Job")]
    pub snapshot: bool,
    /// Start only when these jobs have succeeded
    #[arg(long, value_name = "JOBS", help_heading = "Job")]
    pub after: Vec<Selection>,
    /// Start only when these jobs have ended, whatever their outcome
    #[arg(long, value_name = "JOBS", help_heading = "Job")]
    pub after_any: Vec<Selection>,
    /// Start each task when that job's task with the same id has succeeded; without a source, take that job's entries
    #[arg(long, value_name = "JOB", conflicts_with_all = ["open", "stream"], help_heading = "Job")]
    pub after_each: Vec<Selection>,
    /// Take more tasks from `berth job add`, until `berth job close`
    #[arg(long, help_heading = "Job")]
    pub open: bool,
    /// Start tasks while their lines are still being read [default source: stdin]
    #[arg(long, conflicts_with = "open", help_heading = "Tasks")]
    pub stream: bool,
    /// Which of your variables tasks get [default: all]
    #[arg(long, value_name = "all|none|NAMES", value_parser = export, help_heading = "Environment")]
    pub export: Option<Export>,
    /// Shell text that the server runs when the job has ended, with $BERTH_JOB_STATE, $BERTH_SUCCEEDED and $BERTH_FAILED
    #[arg(long, value_name = "TEXT", help_heading = "Job")]
    pub on_finish: Option<OsString>,
    /// Take further defaults from [profile.NAME] in your configuration files; none takes no defaults at all
    #[arg(long, value_name = "NAME|none", help_heading = "Job")]
    pub profile: Option<String>,
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct TaskOptions {
    #[command(flatten)]
    pub inputs: Inputs,
    /// Give a task up to N lines or files; an argument that is just {} becomes one for each
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = "Tasks")]
    pub batch: Option<u32>,
    /// Run a command in bash. Placeholders' values are never run as code
    #[arg(long, value_name = "TEXT", help_heading = "Tasks", conflicts_with = "commands")]
    pub shell: Option<OsString>,
    /// The shell for --shell and --commands [default: bash, or /bin/sh where there is none]
    #[arg(long, value_name = "PATH", help_heading = "Tasks")]
    pub shell_program: Option<OsString>,
    /// Shell text that runs before the command, once, on the task's first node
    #[arg(long, value_name = "TEXT", help_heading = "Tasks")]
    pub before: Option<OsString>,
    /// The same for after the command has succeeded
    #[arg(long, value_name = "TEXT", help_heading = "Tasks")]
    pub then: Option<OsString>,
    /// Leave {}, {task} and all other braces as they are
    #[arg(long, help_heading = "Tasks")]
    pub no_placeholders: bool,

    #[command(flatten)]
    pub terms: TermOptions,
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

    /// Send a signal this long before the time limit or the allocation's end, such as USR1@2m
    #[arg(long, value_name = "SIG@D", value_parser = warning, help_heading = "Limits")]
    pub warn: Option<(i32, Duration)>,
    /// Continue a task later if it ends after its warning, even with exit code 0
    #[arg(long, help_heading = "Limits")]
    pub resumable: bool,
    /// Continue a task that exits with this code
    #[arg(long, value_name = "N", value_parser = value_parser!(i32).range(1..=255), help_heading = "Limits")]
    pub continue_code: Option<i32>,
    /// End the processes that outlast a task's first, or wait for them [default: end]
    #[arg(long, value_name = "end|wait", value_parser = choice(&[("end", false), ("wait", true)]), hide_possible_values = true, help_heading = "Limits")]
    pub leftovers: Option<WaitsForLeftovers>,

    /// Run in this folder; one with placeholders is created [default: the current one]
    #[arg(long, value_name = "PATH", help_heading = "Environment")]
    pub cwd: Option<OsString>,
    /// Set a variable
    #[arg(long, value_name = "K=V", help_heading = "Environment")]
    pub env: Vec<OsString>,
    /// Write a copy of this file, with its placeholders filled in, into the task's folder
    #[arg(long, value_name = "FILE[:NAME]", help_heading = "Environment")]
    pub template: Vec<OsString>,
    /// Read input from a file, such as in/{task}.txt [default: /dev/null]
    #[arg(long, value_name = "PATH", help_heading = "Environment")]
    pub stdin: Option<OsString>,
    /// Write output to a file, such as out/{task}.txt or out/{rank}.txt, or drop it
    #[arg(long, value_name = "PATH|none", help_heading = "Environment")]
    pub stdout: Option<OsString>,
    /// The same for errors
    #[arg(long, value_name = "PATH|none", help_heading = "Environment")]
    pub stderr: Option<OsString>,

    #[command(flatten)]
    pub site: SiteOptions,
}

/// Where tasks come from. With none of these, there is one.
#[derive(Args, Clone, Default, PartialEq)]
pub struct Inputs {
    #[command(flatten)]
    pub source: Source,
    /// One task for each value, which is {NAME}: a,b,c or 1-10[:STEP] or @FILE. Several multiply, also with a source
    #[arg(long, value_name = "NAME=VALUES", help_heading = "Tasks")]
    pub sweep: Vec<OsString>,
    /// The table has no header; its columns are {1}, {2} and so on
    #[arg(long, help_heading = "Tasks")]
    pub no_header: bool,
    /// Lines end in NUL, as from `find -print0` [default source: stdin]
    #[arg(long, help_heading = "Tasks")]
    pub null: bool,
}

impl Inputs {
    pub fn has_source(&self) -> bool {
        self.source != Source::default() || !self.sweep.is_empty() || self.null
    }

    fn over(self, base: &Self) -> Self {
        let name = |sweep: &OsString| {
            sweep.as_encoded_bytes().split(|byte| *byte == b'=').next().map(<[u8]>::to_vec)
        };
        let mut sweep = base.sweep.clone();
        // A factor keeps its place when it gets other values.
        for own in self.sweep {
            match base.sweep.iter().position(|theirs| name(theirs) == name(&own)) {
                Some(position) => sweep[position] = own,
                None => sweep.push(own),
            }
        }
        let source = if self.source == Source::default() { base.source.clone() } else { self.source };
        Self { source, sweep, no_header: self.no_header || base.no_header, null: self.null || base.null }
    }
}

#[derive(Args, Clone, Default, PartialEq)]
#[group(multiple = false)]
pub struct Source {
    /// One task for each id, such as 1-100 or 0-99:3,500; the id is {task}
    #[arg(long, value_name = "IDS", help_heading = "Tasks")]
    pub array: Option<Array>,
    /// One task for each line, which is {}; - is stdin
    #[arg(long, value_name = "FILE", help_heading = "Tasks")]
    pub each_line: Option<PathBuf>,
    /// One task for each file that matches, which is {}; quote the pattern. ** descends
    #[arg(long, value_name = "GLOB", help_heading = "Tasks")]
    pub each_file: Vec<String>,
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

#[derive(Clone, PartialEq)]
pub enum Export {
    All,
    Only(Vec<String>),
}

impl Options {
    pub fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            name, workflow, export, on_finish, profile;
            snapshot: self.snapshot || base.snapshot,
            open: self.open || base.open,
            stream: self.stream || base.stream,
            task: self.task.over(&base.task),
            after: [&base.after[..], &self.after].concat(),
            after_any: [&base.after_any[..], &self.after_any].concat(),
            after_each: [&base.after_each[..], &self.after_each].concat()
        )
    }
}

impl TaskOptions {
    /// Whether `{rank}` stands for a rank in `--stdout` and `--stderr`, unless a column has that name.
    pub(crate) fn has_rank_placeholder(&self) -> bool {
        self.terms.has_ranks() && !self.no_placeholders && !self.nest
    }

    pub fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            batch, shell, shell_program, before, then, bind, threads_per_core, columns, warn, continue_code, leftovers, cwd, stdin, stdout, stderr;
            inputs: self.inputs.over(&base.inputs),
            no_placeholders: self.no_placeholders || base.no_placeholders,
            resumable: self.resumable || base.resumable,
            nest: self.nest || base.nest,
            show_affinity: self.show_affinity || base.show_affinity,
            terms: self.terms.over(&base.terms),
            template: [&base.template[..], &self.template].concat(),
            site: self.site.over(&base.site),
            ranks: self.ranks.over(&base.ranks),
            env: [&base.env[..], &self.env].concat()
        )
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
