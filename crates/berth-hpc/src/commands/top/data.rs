//! What a page shows, from the server or else from the store.

use std::cmp::Reverse;
use std::path::PathBuf;

use berth_core::watch::Focus;
use berth_core::{JobId, State, WorkerId};
use berth_topo::affinity::Host;
use berth_wire::api::{History, HistoryQuery, JobSummary, Tally, TaskDetails, TaskSummary, WorkerSummary};

use super::page::{Node, Page};
use crate::commands::alloc;
use crate::error::Result;
use crate::show;
use crate::show::cpus::Classes;
use berth_client::Folder;
use berth_client::Subscription;
use berth_client::events::{Filter, Topic};

/// One part of a list of tasks has this many, or what a search of so many of the server's pages finds.
const PART_TASKS: usize = 500;
const PART_PAGES: usize = 10;

pub struct Data {
    /// What it was fetched for.
    pub page: Page,
    pub now_ms: u64,
    pub folder: String,
    pub is_live: bool,
    /// Newest first.
    pub jobs: Vec<JobSummary>,
    /// Those that have ended come last.
    pub workers: Vec<WorkerSummary>,
    /// Of the page's worker, or else of all.
    pub history: History,
    pub tallies: Vec<Tally>,
    /// Allocation queues, in words.
    pub queues: Vec<String>,
    pub tasks: Vec<TaskSummary>,
    /// The index from which the list of tasks goes on.
    pub more_tasks: Option<u64>,
    pub task: Option<TaskDetails>,
    pub output: Vec<u8>,
    pub hosts: Vec<Host>,
}

impl Data {
    pub fn empty(page: Page, folder: String) -> Self {
        Self {
            page,
            now_ms: 0,
            folder,
            is_live: false,
            jobs: Vec::new(),
            workers: Vec::new(),
            history: History::default(),
            tallies: Vec::new(),
            queues: Vec::new(),
            tasks: Vec::new(),
            more_tasks: None,
            task: None,
            output: Vec::new(),
            hosts: Vec::new(),
        }
    }

    pub fn job(&self, id: JobId) -> Option<&JobSummary> {
        self.jobs
            .binary_search_by_key(&Reverse(id), |job| Reverse(job.id))
            .ok()
            .map(|position| &self.jobs[position])
    }

    pub fn worker(&self, id: WorkerId) -> Option<&WorkerSummary> {
        self.workers.iter().find(|worker| worker.id == id)
    }

    pub fn classes(&self, node: Node) -> Option<Classes<'_>> {
        Some(Classes::new(
            self.history.sample.as_ref()?,
            &self.worker(node.worker)?.record.profile.cpus,
            node.focus,
        ))
    }

    /// The work at hand: the jobs that have not finished, or else the last, with all that ran beside them.
    pub fn current_jobs(&self) -> Vec<&JobSummary> {
        let oldest = self.jobs.iter().rfind(|job| job.finished_ms.is_none()).or(self.jobs.first());
        let start_ms = oldest.map_or(0, |job| job.submitted_ms);
        self.jobs.iter().filter(|job| job.finished_ms.is_none_or(|end_ms| end_ms >= start_ms)).collect()
    }
}

pub struct Source {
    path: PathBuf,
    /// Kept only while it is a server's. A store is opened anew, in case a server has come.
    folder: Option<Folder>,
    last_page: Option<Page>,
    lists: Lists,
}

/// All jobs and workers, by id. What has ended seldom changes, and there may be very much of it.
#[derive(Default)]
struct Lists {
    jobs: Vec<JobSummary>,
    workers: Vec<WorkerSummary>,
    /// None until the lists have been read whole.
    changes: Option<Subscription>,
}

impl Lists {
    fn update(&mut self, folder: &mut Folder) -> Result<()> {
        let (changes, first_changed) = match self.changes.take() {
            Some(mut changes) => match folder.stored_events(&mut changes)? {
                update if update.may_be_incomplete || update.has_more => (None, Some(JobId(0))),
                update => (Some(changes), update.events.iter().filter_map(|event| event.job).min()),
            },
            None => (None, Some(JobId(0))),
        };
        let filter = Filter { jobs: Vec::new(), topics: vec![Topic::Progress, Topic::Ends] };
        let changes = changes.map_or_else(|| folder.subscribe(filter), Ok)?;
        // A job is held, released or closed without an event.
        let unfinished = self.jobs.iter().find(|job| !job.is_finished()).map(|job| job.id);
        if let Some(first) = first_changed.into_iter().chain(unfinished).min() {
            self.jobs.truncate(self.jobs.partition_point(|job| job.id < first));
            self.jobs.extend(folder.jobs_in(first.0..u64::MAX)?);
        }
        // A worker's load changes without an event.
        let is_whole = first_changed == Some(JobId(0));
        self.workers.truncate(
            self.workers.iter().take_while(|worker| !is_whole && worker.record.end.is_some()).count(),
        );
        self.workers
            .extend(folder.workers_from(WorkerId(self.workers.last().map_or(0, |last| last.id.0 + 1)))?);
        self.changes = Some(changes);
        Ok(())
    }
}

impl Source {
    pub fn new(path: PathBuf) -> Self {
        Self { path, folder: None, last_page: None, lists: Lists::default() }
    }

    pub fn path(&self) -> PathBuf {
        self.path.clone()
    }

    pub fn name(&self) -> String {
        let below_home = std::env::home_dir().and_then(|home| self.path.strip_prefix(home).ok());
        let path = below_home.map_or(self.path.clone(), |rest| PathBuf::from("~").join(rest));
        show::safe(path.as_os_str().as_encoded_bytes())
    }

    pub fn fetch(&mut self, page: Page) -> Result<Data> {
        let mut folder = self.folder.take().map_or_else(|| Folder::glance(self.path.clone()), Ok)?;
        let is_new = self.last_page.replace(page).is_none_or(|last| !page.is_like(last));
        let mut data = Data { is_live: folder.is_live(), ..Data::empty(page, self.name()) };
        self.lists.update(&mut folder)?;
        data.jobs = self.lists.jobs.iter().rev().cloned().collect();
        data.workers = self.lists.workers.clone();
        data.workers.sort_by_key(|worker| worker.record.end.is_some());
        data.complete(&mut folder, is_new)?;
        data.now_ms = jiff::Timestamp::now().as_millisecond() as u64;
        self.folder = Some(folder).filter(Folder::is_live);
        Ok(data)
    }
}

impl Data {
    /// Adds what only its own page needs.
    fn complete(&mut self, folder: &mut Folder, is_fresh: bool) -> Result<()> {
        let mut history = |query| folder.history(query);
        match self.page {
            Page::Overview => {
                let query =
                    HistoryQuery { worker: HistoryQuery::ALL_WORKERS, focus: None, at_ms: None, is_fresh };
                self.history = history(query)?;
                self.queues = alloc::in_brief(folder)?;
                // Those that run come first, since only a few can be asked about.
                let mut jobs = self.current_jobs();
                jobs.retain(|job| job.counts[State::Waiting] < job.counts.total());
                jobs.sort_by_key(|job| job.counts[State::Running] == 0);
                let jobs: Vec<JobId> = jobs.iter().map(|job| job.id).take(Tally::MOST_JOBS).collect();
                self.tallies = folder.findings(&jobs)?;
                self.tallies.sort_by_key(|tally| tally.example.finding.kind());
            }
            Page::Worker(Node { worker, focus, at_ms, .. }) => {
                self.history = history(HistoryQuery { worker, focus, at_ms, is_fresh })?
            }
            Page::Tasks { job, state, from } => self.search(folder, job, state, from)?,
            Page::Task { job, index, stream } => {
                let task = self.task.insert(folder.task(job, index)?);
                let attempt = task.summary.last.as_ref().map_or(0, |last| last.number);
                self.output = folder.output_tail(job, index, attempt, stream)?;
            }
            Page::Affinity { worker, focus } if self.is_live => {
                let tasks =
                    focus.map(|Focus(job, index)| (job, index.map_or(0..u64::MAX, |index| index..index + 1)));
                let answers = folder.binding_page(tasks, worker.unwrap_or_default())?.into_iter();
                let hosts = answers.filter(|(id, _)| worker.is_none_or(|worker| worker == *id));
                self.hosts =
                    hosts.filter_map(|(_, host)| host).filter(|host| !host.ranks.is_empty()).collect();
            }
            Page::Jobs | Page::Workers | Page::Affinity { .. } | Page::Help => {}
        }
        Ok(())
    }

    fn search(&mut self, folder: &mut Folder, job: JobId, state: Option<State>, from: u64) -> Result<()> {
        let there_are =
            self.job(job).map_or(0, |job| state.map_or(job.counts.total(), |state| job.counts[state]));
        self.more_tasks = Some(from);
        for _ in 0..PART_PAGES {
            self.more_tasks.take_if(|_| self.tasks.len() as u64 >= there_are);
            let Some(from) = self.more_tasks.filter(|_| self.tasks.len() < PART_TASKS) else { break };
            let (tasks, next) = folder.task_page(job, from, state.as_slice())?;
            self.tasks.extend(tasks);
            self.more_tasks = self.tasks.get(PART_TASKS).map(|task| task.index).or(next);
            self.tasks.truncate(PART_TASKS);
        }
        Ok(())
    }
}
