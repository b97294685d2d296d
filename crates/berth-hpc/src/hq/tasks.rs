//! `hq task`, and the commands of `hq job` that go through tasks.

use std::io::{self, Write};

use berth_core::job::Array;
use berth_core::protocol::Stream;
use berth_core::{IndexSet, JobId, Outcome, State};
use berth_wire::api::TaskSummary;
use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::context::{Context, Mode, Words};
use super::ids;
use super::status::Status;
use crate::commands::log;
use crate::error::{Result, SUCCESS};
use crate::options::Selection;
use crate::show;
use crate::show::task;
use berth_client::{Folder, TaskFilter};

#[derive(Subcommand)]
pub enum Command {
    List(Choice),
}

/// Some tasks of some jobs.
#[derive(Args)]
pub struct Choice {
    #[arg(value_parser = ids::selection)]
    jobs: Selection,
    /// Only the tasks with these ids
    #[arg(long, value_parser = ids::array)]
    tasks: Option<Array>,
    /// Only the tasks in these states
    #[arg(long, visible_alias = "task-status", value_delimiter = ',')]
    filter: Vec<Status>,
}

#[derive(Args)]
pub struct Cat {
    #[command(flatten)]
    choice: Choice,
    #[arg(value_parser = ["stdout", "stderr"])]
    stream: String,
    /// Put a line that names the task before each one's output
    #[arg(long)]
    print_task_header: bool,
}

impl Choice {
    fn states(&self) -> Vec<State> {
        self.filter.iter().flat_map(|status| status.states()).collect()
    }

    fn read(&self, folder: &mut Folder) -> Result<Vec<(JobId, Vec<TaskSummary>)>> {
        let is_wanted = |task: &TaskSummary| {
            self.tasks.as_ref().is_none_or(|ids| ids.position(task.number).is_some())
                && (self.filter.is_empty() || self.filter.contains(&Status::of(task.state)))
        };
        let mut jobs = Vec::new();
        for job in folder.jobs(std::slice::from_ref(&self.jobs))? {
            let mut tasks = Vec::new();
            let (all, filter) = ((0..u64::MAX).into(), TaskFilter::in_states(&self.states()));
            for page in folder.task_pages(job.id, &all, &filter, None) {
                tasks.extend(page?.into_iter().filter(is_wanted));
            }
            jobs.push((job.id, tasks));
        }
        Ok(jobs)
    }

    fn print_json(&self, context: &Context, item: fn(&TaskSummary) -> Value) -> Result<u8> {
        let jobs = self.read(&mut context.global.open()?)?;
        let jobs = jobs.iter().map(|(job, tasks)| (job.to_string(), tasks.iter().map(item).collect()));
        show::print(Value::from(Map::from_iter(jobs))).map(|()| SUCCESS)
    }

    pub(super) fn print_ids(&self, context: &Context) -> Result<u8> {
        if context.mode == Mode::Json {
            return self.print_json(context, |task| task.number.into());
        }
        let jobs = self.read(&mut context.global.open()?)?;
        for (job, tasks) in &jobs {
            let mut numbers = IndexSet::default();
            tasks.iter().for_each(|task| numbers.insert(task.number..task.number + 1));
            let label = if jobs.len() > 1 { format!("{job}: ") } else { String::new() };
            show::print(label + &ids::list(&numbers))?;
        }
        Ok(SUCCESS)
    }
}

fn object(task: &TaskSummary) -> Value {
    let mut object = json!({"id": task.number, "state": Status::of(task.state).name()});
    if let Some(last) = task.last.as_ref().filter(|_| task.state != State::Waiting) {
        let time =
            |unix_ms: u64| jiff::Timestamp::from_millisecond(unix_ms as i64).unwrap_or_default().to_string();
        object["worker"] = last.worker.0.into();
        object["started_at"] = last.started_ms.map(time).into();
        object["finished_at"] =
            last.started_ms.zip(last.usage).map(|(ms, usage)| time(ms + usage.wall_us / 1000)).into();
        if let Some(outcome) = last.outcome.as_ref().filter(|_| task.state == State::Failed) {
            let of_code = Outcome::exit_code(outcome).map(|code| format!("exit code {code}"));
            object["error"] = of_code
                .or(outcome.error().map(String::from))
                .unwrap_or_else(|| show::short_outcome(outcome))
                .into();
        }
    }
    object
}

impl Command {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        let Self::List(choice) = self;
        let is_simple = choice.tasks.is_none() && choice.filter.is_empty() == choice.states().is_empty();
        match context.mode {
            Mode::Json => choice.print_json(context, object),
            Mode::Cli if !is_simple => {
                let jobs = choice.read(&mut context.global.open()?)?;
                let rows =
                    jobs.iter().flat_map(|(job, tasks)| tasks.iter().map(|task| task::row(*job, task)));
                show::Table::new(&task::HEADINGS).print(rows.collect()).map(|()| SUCCESS)
            }
            _ => context.show(
                Words::of("task list")
                    .with("state", choice.states().into_iter().map(State::name))
                    .selecting(&[choice.jobs]),
            ),
        }
    }
}

impl Cat {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        let (folder, mut out) = (&mut context.global.open()?, io::BufWriter::new(io::stdout().lock()));
        let stream = if self.stream == "stderr" { Stream::Stderr } else { Stream::Stdout };
        for (job, tasks) in self.choice.read(folder)? {
            for task in tasks {
                if self.print_task_header {
                    writeln!(out, "# Job {job}, task {}", task.number)?;
                }
                log::write_all(folder, job, &(task.index..task.index + 1).into(), stream, &mut out)?;
            }
        }
        Ok(out.flush().map(|()| SUCCESS)?)
    }
}
