//! `berth alloc`

mod add;
mod view;
mod words;

use std::io::Write;

use berth_batch::submit::Files;
use berth_core::JobId;
use berth_core::alloc::{Activity, AllocationId, Mode, Queue, QueueId};
use berth_core::server::Obstacle;
use clap::Subcommand;
use serde_json::{Value, json};

use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{Selection, TaskRef};
use crate::show;
use berth_client::Folder;

#[derive(Subcommand)]
pub enum Command {
    /// Add a queue, which submits allocations whenever tasks need them
    Add(Box<add::Add>),
    /// List queues, and what each is doing
    List {
        /// Also those that were removed
        #[arg(long)]
        all: bool,
    },
    /// Show a queue and its allocations
    Info {
        /// Ids, ranges, `last` or `all`
        #[arg(default_value = "last")]
        queue: Selection,
    },
    /// Print what an allocation's job script wrote
    Log {
        /// An allocation such as 1.3, or a queue for its latest log
        #[arg(value_name = "QUEUE[.N]", default_value = "last", value_parser = log_name)]
        what: TaskRef,
    },
    /// Ask for no more, and cancel pending allocations. Running ones go on
    Pause {
        /// Ids, ranges, `last` or `all`
        #[arg(required = true)]
        queues: Vec<Selection>,
    },
    /// Go on after a pause, or try again at once after a failure
    Resume {
        /// Ids, ranges, `last` or `all`
        #[arg(required = true)]
        queues: Vec<Selection>,
    },
    /// Remove queues. Pending allocations are cancelled, and running ones end with the tasks that they run
    Remove {
        /// Ids, ranges, `last` or `all`
        #[arg(required = true)]
        queues: Vec<Selection>,
    },
}

fn log_name(text: &str) -> std::result::Result<TaskRef, &'static str> {
    text.parse().map_err(|_| "expected a queue such as 1 or `last`, or an allocation such as 1.3")
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        match self {
            Self::Add(add) => add.execute(global)?,
            Self::List { all } => {
                let folder = &mut global.open()?;
                let mut queues = folder.all_queues()?;
                queues.retain(|queue| all || queue.mode != Mode::Removed || queue.open().next().is_some());
                view::list(&queues, folder, global.json)?
            }
            Self::Info { queue } => {
                let folder = &mut global.open()?;
                let is_one = match &queue {
                    Selection::Ids(ranges) => matches!(&ranges[..], [ids] if ids.end - ids.start == 1),
                    other => *other == Selection::Last,
                };
                let queues = folder.queues(&[queue])?;
                match global.json && !is_one {
                    true => view::list(&queues, folder, true)?,
                    false => queues.iter().enumerate().try_for_each(|(position, queue)| {
                        if position > 0 {
                            show::print("")?;
                        }
                        view::info(queue, folder, global.json)
                    })?,
                }
            }
            Self::Log { what } => log(global, what)?,
            Self::Pause { queues } => set_mode(global, &queues, Mode::Paused)?,
            Self::Resume { queues } => set_mode(global, &queues, Mode::Active)?,
            Self::Remove { queues } => set_mode(global, &queues, Mode::Removed)?,
        }
        Ok(SUCCESS)
    }
}

/// Each queue that has not been removed, in a line.
pub fn in_brief(folder: &mut Folder) -> Result<Vec<String>> {
    Ok(folder.queues(&[Selection::All])?.iter().map(|queue| view::line(queue, folder)).collect())
}

fn set_mode(global: &Global, selections: &[Selection], mode: Mode) -> Result<()> {
    let folder = &mut global.connect()?;
    let queues = folder.queues(selections)?;
    if let Some(gone) = queues.iter().find(|queue| queue.mode == Mode::Removed) {
        refuse!("queue {} was removed", gone.id);
    }
    let ids: Vec<QueueId> = queues.iter().map(|queue| queue.id).collect();
    folder.set_queue_mode(ids.clone(), mode)?;
    let done = match mode {
        Mode::Active => "resumed",
        Mode::Paused => "paused",
        Mode::Removed => "removed",
    };
    ids.iter().for_each(|id| show::say(&format!("{done} queue {id}")));
    let is_busy = |queue: &&Queue| queue.open().any(|(_, allocation)| allocation.is_running());
    for queue in queues.iter().filter(is_busy).filter(|_| mode == Mode::Removed) {
        show::note(&format!(
            "the running tasks of queue {} finish first; `berth worker stop` ends them",
            queue.id
        ));
    }
    if global.json {
        show::print(json!({"queues": Value::from_iter(ids.iter().map(|id| id.0))}))
    } else {
        Ok(())
    }
}

fn log(global: &Global, TaskRef { job: queue, task: number }: TaskRef) -> Result<()> {
    let folder = &mut global.open()?;
    let (files, Some(queue)) = (Files::of(&folder.path), folder.queues(&[queue])?.pop()) else {
        return Ok(());
    };
    let mut kept =
        queue.allocations.keys().rev().map(|number| AllocationId { queue: queue.id, number: *number });
    let id = match &number {
        Some(number) => kept.find(|id| id.number.to_string() == *number),
        None => {
            kept.clone().find(|id| files.log(*id).metadata().is_ok_and(|log| log.len() > 0)).or(kept.next())
        }
    };
    let Some(id) = id else {
        match number {
            Some(number) => refuse!(
                "queue {0} has no allocation {number}; `berth alloc info {0}` lists those it keeps",
                queue.id
            ),
            None => refuse!("queue {} has had no allocation yet", queue.id),
        }
    };
    let text = files
        .read_log(id)
        .map_err(|error| Error::System(format!("cannot read {}: {error}", files.log(id).display())))?;
    if global.json {
        return show::print(json!({"allocation": id.to_string(), "log": String::from_utf8_lossy(&text)}));
    }
    if text.is_empty() {
        show::note(&format!(
            "allocation {id} has written nothing; it is {}",
            words::state_and_note(&queue.allocations[&id.number])
        ));
    }
    Ok(std::io::stdout().write_all(&text)?)
}

/// What each queue does for a task that more nodes could help. Each sentence starts with the full
/// stop of the one before.
pub fn explain_wait(
    folder: &mut Folder,
    job: JobId,
    index: Option<u64>,
    obstacle: Option<&Obstacle>,
) -> Result<String> {
    use Obstacle::{Job, MaxRunning, SilentWorker, Step};
    if matches!(obstacle, None | Some(Job(_) | Step(_) | MaxRunning(_) | SilentWorker(..))) {
        return Ok(String::new());
    }
    let activities = folder.queue_activities(job, index)?;
    sentences(folder, &activities)
}

/// Warns of a new job that no worker can run and for which no queue will ask.
pub fn warn_of_wait(folder: &mut Folder, job: JobId) -> Result<()> {
    let activities = folder.queue_activities(job, None)?;
    let will_not_ask = |(_, activity): &(_, _)| {
        matches!(activity, Activity::NothingFits(_) | Activity::Budget | Activity::Stopped)
    };
    if activities.is_empty() || !activities.iter().all(will_not_ask) {
        return Ok(());
    }
    let obstacle = folder.obstacle(job, None)?;
    if matches!(obstacle, Some(Obstacle::NoWorker | Obstacle::TooLarge(_) | Obstacle::NoTime(..))) {
        show::warning(&format!("no queue asks for nodes for job {job}{}", sentences(folder, &activities)?));
    }
    Ok(())
}

fn sentences(folder: &mut Folder, activities: &[(QueueId, Activity)]) -> Result<String> {
    let queues = folder.all_queues()?;
    let sentences = activities.iter().filter_map(|(id, activity)| {
        let queue = queues.iter().find(|queue| queue.id == *id)?;
        Some(match activity {
            Activity::NothingFits(misfit) => {
                format!(". Queue {id} cannot run it: it {}", words::misfit(misfit, queue))
            }
            _ => format!(". Queue {id} {}", words::doing(queue, activity, &folder.path)),
        })
    });
    Ok(sentences.collect())
}
