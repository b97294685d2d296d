//! What the Python module can ask. No request waits for a task, so all its threads can share one
//! connection, and each answer is at most a page. Only a stream takes a connection of its own.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant};

use berth_core::job::{Calls, Intake, Plan};
use berth_core::protocol::Stream;
use berth_core::{IndexSet, JobId, State};
use berth_topo::Resources;
use berth_wire::api::{Extra, JobSummary, OutputOrder, OutputQuery, TaskSummary};
use clap::Args;
use serde::Deserialize;
use serde_json::{Value, json};

use super::bytes::{self, Word};
use super::changes::{self, Verb};
use crate::commands::why;
use crate::error::{Error, Result, refuse};
use crate::options::{FilterOptions, Selection, TaskRef, from_words};
use berth_client::events::{Filter, Topic};
use berth_client::{Feed, Folder, Submitted, TaskFilter, json};
use berth_spec::options::Options;
use berth_spec::{JobArgs, Submitter};

/// For calls to get from Python to the server, which takes milliseconds unless whoever carries them has died.
const ADDING_TIME: Duration = Duration::from_secs(30);

/// Indexes of tasks, each range without its end.
type Ranges = Vec<(u64, u64)>;

/// A command line, with the folder and the variables that Python has at this moment.
#[derive(Deserialize)]
pub struct Invocation {
    words: Vec<Word>,
    cwd: Word,
    variables: Vec<(Word, Word)>,
}

impl Invocation {
    fn enter<T: Args + Default>(self) -> Result<(T, Submitter)> {
        let Self { words, cwd: Word(cwd), variables } = self;
        std::env::set_current_dir(&cwd)
            .map_err(|error| Error::Usage(format!("cannot enter {}: {error}", cwd.display())))?;
        let mut submitter = crate::show::submitter();
        submitter.variables = variables.into_iter().map(|(name, value)| (name.0, value.0)).collect();
        submitter.pid = nix::unistd::getppid();
        Ok((parsed(words)?, submitter))
    }
}

#[derive(Deserialize)]
#[serde(tag = "ask", rename_all = "snake_case")]
pub enum Ask {
    /// The state folder's path.
    Folder,
    /// How many workers take work.
    Workers,
    /// As `berth submit` would. If it `streams`, a second answer follows when the input has ended.
    Submit {
        invocation: Invocation,
        streams: bool,
    },
    /// The same, for a command that is an interpreter. Null if these options need a process for each call.
    Calls {
        invocation: Invocation,
        per_interpreter: Option<u32>,
    },
    /// Only parses the options of a job.
    Check {
        words: Vec<Word>,
    },
    /// How many tasks without ranks and with these options the workers could run at once.
    Slots {
        words: Vec<Word>,
    },
    /// Returns once the job has so many tasks, or will get no more.
    Added {
        job: u64,
        count: u64,
    },
    /// Cancels those of these tasks that have never started, and gives their ranges.
    Withdraw {
        job: u64,
        within: Ranges,
    },
    /// As `berth job add` would. Gives the new tasks' ranges.
    Add {
        job: u64,
        invocation: Invocation,
    },
    /// `words` are the options of `berth job set`.
    Change {
        job: u64,
        verb: Verb,
        within: Option<Ranges>,
        words: Vec<Word>,
    },
    /// The ranges of the tasks that are named, or else of all, if they pass the filter that `words` give.
    Choose {
        job: u64,
        tasks: Option<String>,
        words: Vec<Word>,
    },
    /// The first index of these whose task has not finished. It is awaited.
    Unfinished {
        job: u64,
        within: Ranges,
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
        within: Option<Ranges>,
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
            Self::Submit { invocation, streams } => {
                let (arguments, submitter): (JobArgs, _) = invocation.enter()?;
                let draft = arguments.draft_after(refreshed(folder)?, &submitter)?;
                if draft.stream.is_some() != streams {
                    refuse!(
                        "a job whose lines are streamed takes stream=True, also if its script has --stream"
                    );
                }
                let feed = Feed::of(&draft, &submitter)?;
                let Submitted { id, too_large } = refreshed(folder)?.submit(draft)?;
                let submitted = json!({"job": id.0, "too_large": too_large});
                let Some(feed) = feed else { return Ok(submitted) };
                crate::show::print(super::success(submitted))?;
                folder.feed(id, feed, &mut |_| true).map(|()| Value::Null)?
            }
            Self::Calls { invocation, per_interpreter } => {
                let (arguments, submitter): (JobArgs, _) = invocation.enter()?;
                let draft = arguments.draft_after(refreshed(folder)?, &submitter)?;
                let Some(draft) = draft.for_calls(Calls { per_interpreter }) else { return Ok(Value::Null) };
                let Submitted { id, too_large } = refreshed(folder)?.submit(draft)?;
                json!({"job": id.0, "too_large": too_large})
            }
            Self::Check { words } => parsed::<JobArgs>(words).map(|_| Value::Null)?,
            Self::Slots { words } => json!(slots(folder, &parsed(words)?)?),
            Self::Added { job, count } => await_count(folder, JobId(job), count).map(|()| Value::Null)?,
            Self::Withdraw { job, within } => loop {
                match refreshed(folder)?.withdraw(JobId(job), indexes_in(within.clone())) {
                    // Or those that it was holding would stay held.
                    Err(berth_client::Error::Lost(_)) => {}
                    withdrawn => break ranges_of(&withdrawn?),
                }
            },
            Self::Add { job, invocation } => {
                let (inputs, submitter) = invocation.enter()?;
                ranges_of(&changes::add(folder, JobId(job), &inputs, &submitter)?)
            }
            Self::Change { job, verb, within, words } => {
                json!(verb.apply(folder, JobId(job), within.map(indexes_in), &parsed(words)?)?)
            }
            Self::Choose { job, tasks, words } => {
                let (job, filter) =
                    (folder.job(JobId(job))?, TaskFilter::from(parsed::<FilterOptions>(words)?));
                folder.check_filter(&[job.id], &filter)?;
                let named = folder.select(&job, tasks.as_deref())?;
                ranges_of(&folder.filter_tasks(job.id, named, &filter)?)
            }
            Self::Unfinished { job, within } => {
                let filter = TaskFilter::in_states(&[State::Waiting, State::Running]);
                let first = folder.first_indexes(JobId(job), &indexes_in(within), &filter, 1)?.pop();
                if first.is_some() {
                    let job = folder.job(JobId(job))?;
                    ensure_served(folder, &job)?;
                }
                json!(first)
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
                let (mut tasks, next) =
                    folder.task_page_with(JobId(job), start, &states, Some(Extra::Results))?;
                if let Some(indexes) = within.map(indexes_in) {
                    tasks.retain(|task| indexes.contains(task.index));
                }
                let tasks = tasks.iter().map(|task| described(JobId(job), task));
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
                json!({"bytes": text, "cursor": page.cursor, "has_more": page.has_more})
            }
            Self::Why { what } => json!(why::explain(refreshed(folder)?, &task_ref(what)?)?.text),
        })
    }
}

fn slots(folder: &mut Folder, options: &Options) -> Result<u64> {
    let mut plan = Plan::new(0..1);
    options.task.terms.amendment()?.apply_to_plan(&mut plan);
    let workers = folder.workers(&[Selection::All])?;
    let capacities =
        workers.iter().filter(|worker| worker.connected).map(|worker| &worker.record.profile.capacity);
    let room = |capacity: &Resources| Some(capacity.times(&plan.requests.first()?.resolve(capacity).ok()?));
    Ok(capacities.filter_map(room).sum())
}

fn await_count(folder: &mut Folder, id: JobId, count: u64) -> Result<()> {
    let mut subscription =
        folder.subscribe(Filter { jobs: vec![id], topics: vec![Topic::Progress, Topic::Ends] })?;
    let begun = Instant::now();
    while folder.find_job(id)?.is_some_and(|job| job.intake == Intake::Open && job.counts.total() < count)
        && let Some(left) = ADDING_TIME.checked_sub(begun.elapsed())
    {
        folder.await_events(&mut subscription, left)?;
    }
    Ok(())
}

fn parsed<T: Args + Default>(words: Vec<Word>) -> Result<T> {
    Ok(from_words(&Vec::from_iter(words.into_iter().map(|word| word.0)))?)
}

fn indexes_in(ranges: Ranges) -> IndexSet {
    ranges.into_iter().map(|(start, end)| start..end).collect()
}

fn ranges_of(indexes: &IndexSet) -> Value {
    indexes.within(0..u64::MAX).map(|range| json!([range.start, range.end])).collect()
}

/// Parameters and results go as pairs, which keep their order. A result stays JSON text, which keeps its digits.
fn described(job: JobId, task: &TaskSummary) -> Value {
    let json::Row { result, result_error, .. } = json::Row::of(job, task);
    let pairs = task.parameters.iter().map(|(name, value)| json!([bytes::text(name), bytes::text(value)]));
    let mut fields = json!(json::Task::of(job, task));
    fields["params"] = pairs.collect();
    fields["result"] = result.0.iter().map(|(name, value)| json!([name, value.get()])).collect();
    fields["result_error"] = json!(result_error);
    json!([task.index, fields])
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
