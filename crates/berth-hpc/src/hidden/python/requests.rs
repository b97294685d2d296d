//! What the Python module can ask. No request waits for a task, so all its threads can share one
//! connection, and each answer is at most a page.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use berth_core::protocol::Stream;
use berth_core::{JobId, State};
use berth_wire::api::{JobSummary, OutputOrder, OutputQuery};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bytes::{self, Word};
use crate::commands::why;
use crate::error::{Error, Result};
use crate::options::{Selection, TaskRef, from_words};
use berth_client::Folder;
use berth_client::{Submitted, json};
use berth_spec::JobArgs;

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Ask {
    /// The state folder's path.
    Folder,
    /// How many workers take work.
    Workers,
    /// As `berth submit WORDS` would, in that folder and with those variables.
    Submit {
        words: Vec<Word>,
        cwd: Word,
        variables: Vec<(Word, Word)>,
    },
    Cancel {
        jobs: Vec<u64>,
    },
    /// The ids that a selection stands for.
    Select {
        selection: String,
    },
    /// If it is `awaited`, it is an error that no server will finish it.
    Job {
        job: u64,
        awaited: bool,
    },
    /// The states of those of these jobs that exist. All are awaited.
    States {
        jobs: BTreeSet<u64>,
    },
    /// A page of tasks from an index on: all, or those in these states and these ranges of indexes.
    Tasks {
        job: u64,
        start: u64,
        states: Vec<String>,
        within: Option<Vec<(u64, u64)>>,
    },
    /// `what` is `JOB[.TASK]`, here and below.
    Output {
        what: String,
        stderr: bool,
        cursor: (u64, u64),
    },
    Why {
        what: String,
    },
}

impl Ask {
    pub fn answer(self, folder: &mut Folder) -> Result<Value> {
        let task_ref = |what: String| what.parse::<TaskRef>().map_err(Error::Usage);
        Ok(match self {
            Self::Folder => json!(bytes::text(folder.path.as_os_str().as_bytes())),
            Self::Workers => match folder.status() {
                // It may have stopped or been restarted just now.
                Err(berth_client::Error::Lost(_)) => json!(refreshed(folder)?.status()?.workers),
                status => json!(status?.workers),
            },
            Self::Submit { words, cwd: Word(cwd), variables } => {
                std::env::set_current_dir(&cwd)
                    .map_err(|error| Error::Usage(format!("cannot enter {}: {error}", cwd.display())))?;
                let arguments: JobArgs = from_words(&Vec::from_iter(words.into_iter().map(|word| word.0)))?;
                let mut submitter = crate::show::submitter();
                submitter.variables = variables.into_iter().map(|(name, value)| (name.0, value.0)).collect();
                submitter.pid = nix::unistd::getppid();
                let draft = arguments.draft_after(refreshed(folder)?, &submitter)?;
                let Submitted { id, too_large } = refreshed(folder)?.submit(draft)?;
                json!({"job": id.0, "too_large": too_large})
            }
            Self::Cancel { jobs } => {
                let jobs = jobs.into_iter().map(JobId).collect();
                refreshed(folder)?.cancel(jobs).map(|()| Value::Null)?
            }
            Self::Select { selection } => {
                let selection: Selection = selection.parse().map_err(Error::Usage)?;
                folder.jobs(&[selection])?.iter().map(|job| job.id.0).collect()
            }
            Self::Job { job, awaited } => {
                let job = folder.job(JobId(job))?;
                if awaited {
                    ensure_served(folder, &job)?;
                }
                json!(json::Job::from(&job))
            }
            Self::States { jobs } => {
                let jobs = folder.jobs_among(&jobs)?;
                // What has finished is told first, even if the rest never will.
                if let Some(job) = jobs.first().filter(|_| jobs.iter().all(|job| !job.is_finished())) {
                    ensure_served(folder, job)?;
                }
                jobs.iter().map(|job| json!([job.id.0, job.state().name()])).collect()
            }
            Self::Tasks { job, start, states, within } => {
                let state = |name: &String| {
                    State::from_name(name).ok_or_else(|| Error::Usage(format!("`{name}` is not a state")))
                };
                let states: Vec<State> = states.iter().map(state).collect::<Result<_>>()?;
                let (mut tasks, next) = folder.task_page(JobId(job), start, &states)?;
                if let Some(ranges) = within {
                    tasks.retain(|task| {
                        ranges.iter().any(|(start, end)| (*start..*end).contains(&task.index))
                    });
                }
                let tasks = tasks.iter().map(|task| json!([task.index, json::Task::of(JobId(job), task)]));
                json!({"tasks": Value::from_iter(tasks), "next": next})
            }
            Self::Output { what, stderr, cursor } => {
                let (job, indexes) = folder.resolve(&task_ref(what)?)?;
                let stream = if stderr { Stream::Stderr } else { Stream::Stdout };
                let query = OutputQuery {
                    job: job.id,
                    indexes: indexes.span(),
                    stream,
                    order: OutputOrder::ByTask(None),
                    cursor,
                };
                let page = folder.output_page(query)?;
                let text: String = page
                    .chunks
                    .iter()
                    .filter(|(index, _)| indexes.contains(*index))
                    .map(|(_, chunk)| bytes::text(chunk))
                    .collect();
                json!({"bytes": text, "next": page.has_more.then_some(page.cursor)})
            }
            Self::Why { what } => json!(why::explain(refreshed(folder)?, &task_ref(what)?)?.text),
        })
    }
}

/// The server may have been restarted since the last request. A change is never sent twice, so a
/// read goes first and finds the new one.
fn refreshed(folder: &mut Folder) -> Result<&mut Folder> {
    folder.last_job()?;
    Ok(folder)
}

/// With no server, waits for one as `job wait` does, or fails.
fn ensure_served(folder: &mut Folder, job: &JobSummary) -> Result<()> {
    if !folder.is_live() && !job.is_finished() {
        folder.wait(job.id, Duration::ZERO)?;
    }
    Ok(())
}
