//! `berth task`

mod info;

use berth_client::{Change, Folder, TaskFilter, json};
use berth_core::{IndexSet, JobId, State};
use berth_wire::api::{JobSummary, TaskSummary};
use clap::{Args, Subcommand};
use serde_json::json;

pub use self::info::invocation;
use super::job::note_hold;
use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{FilterOptions, Selection, TaskRef, TermOptions};
use crate::show::task::{HEADINGS, parameters, row};
use crate::show::{self, Listing};

#[derive(Args)]
pub struct Tasks {
    /// As in 3.17 or 3.1-10,20; in a workflow also 3.NAME. Or a job, with --where, --state or --outcome
    #[arg(value_name = "JOB.TASKS", required = true)]
    tasks: Vec<TaskRef>,
    #[command(flatten)]
    filter: FilterOptions,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the tasks of jobs
    List {
        /// Ids, ranges, names, `last` or `all`
        #[arg(value_name = "JOB", default_value = "last")]
        jobs: Vec<Selection>,
        #[command(flatten)]
        filter: FilterOptions,
        /// Print CSV, with the fields of --json
        #[arg(long)]
        csv: bool,
    },
    /// Show one task, with all its attempts
    Info {
        /// As in 3.17; in a workflow also 3.NAME or 3.NAME[ID]
        #[arg(value_name = "JOB.TASK")]
        task: TaskRef,
        /// R prints its placement as a resource set in Flux's format, version 1
        #[arg(long, value_parser = ["R"], ignore_case = true)]
        format: Option<String>,
    },
    /// Cancel tasks, and end those that run
    Cancel(Tasks),
    /// Run tasks again that have not succeeded, and what was skipped because of them
    Retry {
        #[command(flatten)]
        tasks: Tasks,
        #[command(flatten)]
        terms: Box<TermOptions>,
    },
    /// Keep tasks from starting until they are released
    Hold(Tasks),
    /// Let held tasks start
    Release(Tasks),
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let by = |change: fn(IndexSet) -> Change| {
            move |folder: &mut Folder, job: &JobSummary, tasks| match job.is_finished() {
                true => Ok(Effect::default()),
                false => {
                    let count = folder.change(job.id, change(tasks))?;
                    Ok(Effect { selected: count, all: count })
                }
            }
        };
        match self {
            Self::List { csv: true, .. } if global.json => refuse!("give only one of --csv and --json"),
            Self::List { jobs, filter, csv } => {
                list(&mut global.open()?, &jobs, &filter.into(), global.json, csv)
            }
            Self::Info { task, format } => {
                info::info(&mut global.open()?, &task, format.is_some(), global.json)
            }
            Self::Cancel(tasks) => {
                tasks.change(global, ["cancel", "cancelled", "has ended already"], by(Change::Cancel))
            }
            Self::Hold(tasks) => tasks.change(
                global,
                ["hold", "holding", "has ended already"],
                by(|tasks| Change::Hold(Some(tasks))),
            ),
            Self::Release(tasks) => {
                tasks.change(global, ["release", "released", "is not held"], |folder, job, tasks| {
                    note_hold(job);
                    by(|tasks| Change::Release(Some(tasks)))(folder, job, tasks)
                })
            }
            Self::Retry { tasks, terms } => {
                let amendment = &terms.amendment()?;
                let words = [
                    "retry",
                    "retrying",
                    "has succeeded, has not ended, or needs a task that has not succeeded",
                ];
                tasks.change(global, words, |folder, job, tasks| {
                    let states = State::ALL.into_iter().filter(|state| state.is_setback()).collect();
                    let setbacks = TaskFilter { states, ..TaskFilter::default() };
                    // The server's count takes in skipped tasks that were not selected.
                    let most = match job.counts[State::Skipped] {
                        0 => tasks.len(),
                        _ => folder.filter_tasks(job.id, tasks.clone(), &setbacks)?.len(),
                    };
                    let all = folder.retry(job.id, Some(tasks), amendment)?.unwrap_or(0);
                    (all > 0).then(|| note_hold(job));
                    Ok(Effect { selected: all.min(most), all })
                })
            }
        }
        .map(|()| SUCCESS)
    }
}

/// How many tasks a command has changed.
#[derive(Default)]
struct Effect {
    selected: u64,
    /// With those that were skipped because of them.
    all: u64,
}

impl Tasks {
    /// The words are the command's, what it has done, and what is so of a task that it passes over. All tasks are found
    /// before any is changed.
    fn change(
        self,
        global: &Global,
        [verb, done, passed]: [&str; 3],
        act: impl Fn(&mut Folder, &JobSummary, IndexSet) -> Result<Effect>,
    ) -> Result<()> {
        let (folder, filter, mut chosen) =
            (&mut global.connect()?, &TaskFilter::from(self.filter), Vec::new());
        for what in &self.tasks {
            let (job, tasks) = folder.split(what)?;
            if tasks.is_none() && filter.is_empty() && job.counts.total() > 1 {
                refuse!(
                    "name tasks, as in {0}.17, or select them with --where, --state or --outcome; for all, use `berth job {verb} {0}`",
                    job.id
                );
            }
            folder.check_filter(&[job.id], filter)?;
            let named = folder.select(&job, tasks.as_deref())?;
            chosen.push((folder.filter_tasks(job.id, named, filter)?, job));
        }
        let selected: u64 = chosen.iter().map(|(tasks, _)| tasks.len()).sum();
        let (mut count, mut passed_over) = (0, selected);
        for (tasks, job) in chosen.into_iter().filter(|(tasks, _)| !tasks.is_empty()) {
            let effect = act(folder, &job, tasks)?;
            (count, passed_over) = (count + effect.all, passed_over.saturating_sub(effect.selected));
        }
        if selected == 0 {
            show::warning("no task is like that, so nothing has changed");
        } else if passed_over > 0 {
            show::note(&format!("{} passed over: each {passed}", show::count(passed_over, "task")));
        }
        if global.json {
            show::print(json!({"tasks": count}))
        } else {
            show::say(&format!("{done} {}", show::count(count, "task")));
            Ok(())
        }
    }
}

fn list(folder: &mut Folder, jobs: &[Selection], filter: &TaskFilter, json: bool, csv: bool) -> Result<()> {
    let mut jobs = folder.jobs(jobs)?;
    folder.check_filter(&Vec::from_iter(jobs.iter().map(|job| job.id)), filter)?;
    jobs.retain(|job| {
        filter.states.is_empty() || filter.states.iter().any(|state: &State| job.counts[*state] > 0)
    });
    csv.then(|| {
        show::spreadsheet::print_header(&json!(json::Task::of(JobId::default(), &TaskSummary::untried(0, 0))))
    })
    .transpose()?;
    let mut listing = None;
    for job in &jobs {
        for page in folder.task_pages(job.id, &(0..u64::MAX).into(), filter, None) {
            let tasks = &page?;
            if csv {
                show::spreadsheet::print_objects(
                    tasks.iter().map(|task| json!(json::Task::of(job.id, task))),
                )?;
            } else if let Some(first) = tasks.first() {
                let may_have_parameters = jobs.len() > 1
                    || first.name.is_some()
                    || tasks.iter().any(|task| !task.parameters.is_empty());
                let headings =
                    Vec::from_iter(HEADINGS.into_iter().chain(may_have_parameters.then_some("PARAMS")));
                let row = |task: &TaskSummary| [row(job.id, task), vec![parameters(task)]].concat();
                listing
                    .get_or_insert_with(|| Listing::new(json, &headings))
                    .page(tasks, row, |task| json::Task::of(job.id, task))?;
            }
        }
    }
    if csv {
        Ok(())
    } else {
        listing.unwrap_or_else(|| Listing::new(json, &HEADINGS)).finish("no such tasks")
    }
}
