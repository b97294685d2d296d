//! What the server must not forget. It hands these out in [`Commit`]s and takes them back after a restart.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use berth_topo::Resources;
use minicbor::{Decode, Encode};

use crate::gang::Layout;
use crate::health::Sickness;
use crate::job::{Addition, Job, Limits, Outline, Plan, Standing};
use crate::protocol::{Leave, Loan, Profile, Start, Stream, ToWorker};
use crate::time::Budget;
use crate::{
    AttemptId, Bytes, Counts, IndexSet, JobId, LoanId, Outcome, State, StepId, Tries, Usage, WorkerId,
};

/// Changes that reach the disk together or not at all, and the messages that wait for them.
#[derive(Debug, Default)]
pub struct Commit {
    pub jobs: Vec<(JobId, Counts)>,
    /// Those of them that have finished.
    pub ended: Vec<JobId>,
    pub standings: Vec<(JobId, Standing)>,
    pub additions: Vec<Addition>,
    pub steps: Vec<(StepId, Progress)>,
    pub workers: Vec<(WorkerId, WorkerRecord)>,
    pub marks: Vec<(WorkerId, Marks)>,
    /// `None` for a loan that has ended.
    pub loans: Vec<(WorkerId, LoanId, Option<LoanRecord>)>,
    /// `None` for a gang that has ended.
    pub gangs: Vec<(GangId, Option<GangRecord>)>,
    /// In the order in which things happened; a later record of an attempt completes an earlier one.
    pub attempts: Vec<AttemptRecord>,
    /// They come after the attempts, and in this order.
    pub verdicts: Vec<(JobId, Verdict)>,
    /// Each with whether it is from the task's first node, whose word counts.
    pub results: Vec<(AttemptId, Bytes, bool)>,
    /// Of calls that these attempts have ended.
    pub answers: Vec<(AttemptId, Bytes)>,
    pub findings: Vec<(WorkerId, crate::watch::Findings)>,
    pub output: Vec<Output>,
    /// What Berth says of tasks as they start. It counts as their errors, but is shown at once.
    pub announcements: Vec<Output>,
    pub messages: Vec<(Session, Outgoing)>,
}

/// Tasks that get a state without an attempt: cancelled or skipped, or waiting again.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub indexes: Range<u64>,
    pub state: State,
    /// How many each has had.
    pub attempts: u32,
}

#[derive(Debug)]
pub enum Outgoing {
    /// The driver makes a [`ToWorker::Lend`] of it, with what only the store has.
    Loan(Loan),
    Message(ToWorker),
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Progress {
    #[n(0)]
    pub counts: Counts,
    /// The tasks that wait and are not lent, by their past.
    #[n(1)]
    pub unlent: Vec<(Tries, IndexSet)>,
    /// Cancelled or skipped: the state of every task that has no final state of its own.
    #[n(2)]
    pub closed: Option<State>,
    /// As `unlent`, for those that are held or wait for a leader.
    #[n(4)]
    #[cbor(default)]
    pub parked: Vec<(Tries, IndexSet)>,
}

fn insert(sets: &mut Vec<(Tries, IndexSet)>, tries: Tries, indexes: Range<u64>) {
    match sets.iter_mut().find(|(other, _)| *other == tries) {
        Some((_, set)) => set.insert(indexes),
        None if indexes.is_empty() => {}
        None => sets.push((tries, indexes.into())),
    }
}

pub(super) fn take_within(sets: &mut Vec<(Tries, IndexSet)>, bounds: Range<u64>) -> Vec<(Tries, Range<u64>)> {
    let taken = sets
        .iter_mut()
        .flat_map(|(tries, set)| set.take(bounds.clone()).into_iter().map(|run| (*tries, run)))
        .collect();
    sets.retain(|(_, set)| !set.is_empty());
    taken
}

impl Progress {
    pub fn new(indexes: Range<u64>) -> Self {
        let counts = Counts::waiting(indexes.end - indexes.start);
        Self { counts, unlent: vec![(Tries::default(), indexes.into())], ..Self::default() }
    }

    /// That of a step with which nothing has happened.
    pub fn at_first(terms: &Plan, indexes: Range<u64>) -> Self {
        if terms.is_dropped { Self::default() } else { Self::new(indexes) }
    }

    pub fn put_back(&mut self, tries: Tries, indexes: Range<u64>) {
        insert(&mut self.unlent, tries, indexes);
    }

    pub(super) fn park(&mut self, tries: Tries, indexes: Range<u64>) {
        insert(&mut self.parked, tries, indexes);
    }

    /// The tasks that wait and are not lent, whether or not they may start.
    pub fn at_rest(&self) -> impl Iterator<Item = &(Tries, IndexSet)> {
        self.unlent.iter().chain(&self.parked)
    }

    /// Takes up to `most` consecutive tasks with this past, from `first` on.
    pub(super) fn take(&mut self, tries: Tries, first: u64, most: u64) -> Option<Range<u64>> {
        let (_, set) = self.unlent.iter_mut().find(|(other, _)| *other == tries)?;
        let taken = set.within(first..first.saturating_add(most)).next()?;
        set.take(taken.clone());
        self.unlent.retain(|(_, set)| !set.is_empty());
        Some(taken)
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct WorkerRecord {
    #[n(0)]
    pub profile: Profile,
    #[n(3)]
    pub leaving: Option<Leave>,
    #[n(4)]
    pub end: Option<WorkerEnd>,
    #[n(5)]
    #[cbor(default)]
    pub budget: Budget,
    /// Set while it gets no tasks, since it fails what others finish.
    #[n(6)]
    pub sickness: Option<Sickness>,
}

/// How far the conversation with a worker has come. It changes with every report, unlike the record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Marks {
    pub last_report: u64,
    pub last_loan: LoanId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum WorkerEnd {
    #[n(0)]
    Left,
    /// Known to be dead, with all its tasks.
    #[n(1)]
    Died,
    #[n(2)]
    LeaseEnded,
    /// By `worker stop --lost`.
    #[n(3)]
    GivenUp,
}

/// Its running tasks are not in it, or each end of one would have all others written again. They are
/// the attempts in [`Self::started`] that have its attempt's number and no outcome.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct LoanRecord {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub tries: Tries,
    #[n(2)]
    pub unstarted: Range<u64>,
    /// The tasks before this one have ended.
    #[n(4)]
    pub first: u64,
    /// Whether its tasks were lent on a chance, although a guess says that they may not fit.
    #[n(5)]
    #[cbor(default)]
    pub is_gamble: bool,
    /// Set while it still waits, as [`Loan::is_ahead`] says.
    #[n(6)]
    #[cbor(default)]
    pub is_ahead: bool,
}

impl LoanRecord {
    pub fn started(&self) -> Range<u64> {
        self.first..self.unstarted.start
    }
}

/// All that the server keeps in memory of a running task.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Running {
    /// Which of the step's requests it got.
    pub request: u8,
    pub started_ms: u64,
}

#[derive(Debug)]
pub struct SavedLoan {
    pub worker: WorkerId,
    pub id: LoanId,
    pub record: LoanRecord,
    /// By index.
    pub running: BTreeMap<u64, Running>,
}

/// A gang's leader, and its loan there.
pub type GangId = (WorkerId, LoanId);

/// One attempt of a task that has ranks, from the choice of its workers until the last has ended.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct GangRecord {
    #[n(0)]
    pub step: StepId,
    #[n(1)]
    pub tries: Tries,
    #[n(2)]
    pub index: u64,
    #[n(3)]
    pub request: u8,
    #[n(4)]
    pub layout: Layout,
    /// Each member's loan, until it has ended.
    #[n(5)]
    pub loans: Vec<Option<LoanId>>,
    /// Set when the members are told to go.
    #[n(6)]
    pub started_ms: Option<u64>,
    /// Set once the attempt is over. The other members are then told to end.
    #[n(7)]
    pub verdict: Option<Outcome>,
    /// Of the members that have ended.
    #[n(8)]
    pub usage: Usage,
    /// Set while the others wait for a leader that [`crate::gang::Lead::goes_first`].
    #[n(9)]
    #[cbor(default)]
    pub awaits_leader: bool,
    /// The code of a rank that has failed on another node than its launcher's.
    #[n(10)]
    pub rank_failure: Option<i32>,
    /// Set once the leader has said [`crate::protocol::Event::AwaitsOthers`].
    #[n(11)]
    #[cbor(default)]
    pub leader_waits: bool,
    /// As [`LoanRecord::is_gamble`].
    #[n(12)]
    #[cbor(default)]
    pub is_gamble: bool,
    /// The positions of the other members that have said the same as a leader that waits.
    #[n(13)]
    #[cbor(default)]
    pub waiting: IndexSet,
}

impl GangRecord {
    /// Whether every member that has not ended is through with its ranks, and has a further stage.
    pub(super) fn is_between_stages(&self) -> bool {
        self.seats().all(|(position, ..)| match position {
            0 => self.leader_waits,
            _ => self.waiting.contains(position as u64),
        })
    }

    /// The members that have not ended, with their positions.
    pub fn seats(&self) -> impl Iterator<Item = (usize, WorkerId, LoanId)> + '_ {
        let members = self.layout.members.iter().zip(&self.loans).enumerate();
        members.filter_map(|(position, (member, loan))| Some((position, member.worker, (*loan)?)))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttemptRecord {
    pub id: AttemptId,
    pub worker: WorkerId,
    /// Missing if an earlier record had it, or if the worker was lost before it could report the start.
    pub start: Option<Start>,
    /// The state in which this attempt leaves its task.
    pub state: State,
    pub outcome: Option<Outcome>,
    pub usage: Option<Usage>,
    /// What it held, on all its nodes together.
    pub held: Resources,
    /// Of a task that has ranks. `worker` and `start` are then the leader's.
    pub layout: Option<Box<Layout>>,
    /// Whether it counts against no limit. See [`Tries::excused`].
    pub is_excused: bool,
    /// With `--mem auto`: what it was given, or 0 if nothing was known.
    pub learned_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    pub id: AttemptId,
    pub stream: Stream,
    pub bytes: Bytes,
}

/// A job that is new, retried, or was unfinished when the server stopped.
#[derive(Clone, Debug)]
pub struct OpenJob {
    pub id: JobId,
    pub limits: Limits,
    /// The jobs that it comes after, with their states in the store.
    pub after: Vec<(JobId, State)>,
    pub tolerates: Vec<JobId>,
    /// For each job in which its tasks have leaders, the tasks that the store has as ended without success.
    pub failed_leaders: BTreeMap<JobId, IndexSet>,
    pub outline: Outline,
    pub standing: Standing,
    /// By position. A step with which nothing has happened need not be here.
    pub progress: BTreeMap<u32, Progress>,
    /// Whether the store may have attempts to learn from: its own, or those of earlier jobs.
    pub has_past: bool,
}

impl OpenJob {
    /// One of which nothing has run yet. The store fills in what it knows of other jobs.
    pub fn new(id: JobId, job: &Job, outline: Outline) -> Self {
        let (after, failed_leaders, progress) = Default::default();
        let (tolerates, standing) = (job.tolerates.clone(), Standing::at_submission(job));
        Self {
            id,
            limits: job.limits,
            after,
            tolerates,
            failed_leaders,
            outline,
            standing,
            progress,
            has_past: false,
        }
    }

    /// The jobs in which its tasks have leaders.
    pub fn followed(&self) -> BTreeSet<JobId> {
        self.outline
            .terms()
            .iter()
            .flat_map(|terms| &terms.follows)
            .map(|follow| follow.job.unwrap_or(self.id))
            .collect()
    }

    fn progress_of(&self, position: usize) -> Cow<'_, Progress> {
        let at_first =
            || Cow::Owned(Progress::at_first(self.outline.plan(position), self.outline.indexes(position)));
        self.progress.get(&(position as u32)).map_or_else(at_first, Cow::Borrowed)
    }

    pub fn counts(&self) -> Counts {
        (0..self.outline.step_count()).map(|position| self.progress_of(position).counts).sum()
    }

    /// The tasks that wait and are not lent, with their terms and their past.
    pub fn unlent(&self) -> impl Iterator<Item = (&Plan, Tries, IndexSet)> {
        (0..self.outline.step_count()).flat_map(move |position| {
            let sets = Vec::from_iter(self.progress_of(position).at_rest().cloned());
            sets.into_iter().map(move |(tries, indexes)| (self.outline.plan(position), tries, indexes))
        })
    }
}

/// Everything unfinished that the store has.
#[derive(Debug, Default)]
pub struct Saved {
    pub jobs: Vec<OpenJob>,
    pub workers: Vec<(WorkerId, WorkerRecord, Marks)>,
    pub loans: Vec<SavedLoan>,
    pub gangs: Vec<(GangId, GangRecord)>,
    pub last_worker: WorkerId,
}

impl Saved {
    /// Finds rows that do not fit together, as damage can leave them.
    pub fn check(&self) -> Result<(), String> {
        let workers: BTreeSet<WorkerId> = self.workers.iter().map(|(worker, ..)| *worker).collect();
        let mut lent: BTreeMap<StepId, Vec<&SavedLoan>> = BTreeMap::new();
        for loan in &self.loans {
            if !workers.contains(&loan.worker) {
                return Err(format!("loan {} has no worker", loan.id));
            }
            lent.entry(loan.record.step).or_default().push(loan);
        }
        let mut gangs: BTreeMap<StepId, Vec<&GangRecord>> = BTreeMap::new();
        for ((_, id), gang) in &self.gangs {
            if gang.seats().next().is_none() || gang.seats().any(|(_, worker, _)| !workers.contains(&worker))
            {
                return Err(format!("the ranks of loan {id} have no worker"));
            }
            gangs.entry(gang.step).or_default().push(gang);
        }
        for job @ OpenJob { outline, .. } in &self.jobs {
            for (&position, progress) in &job.progress {
                if position as usize >= outline.step_count() {
                    return Err(format!("job {} lacks some of its tasks", job.id));
                }
                let (indexes, plan) = (outline.indexes(position as usize), outline.plan(position as usize));
                let loans = lent.remove(&StepId { job: job.id, position }).unwrap_or_default();
                let unstarted: u64 = loans
                    .iter()
                    .map(|loan| loan.record.unstarted.end.saturating_sub(loan.record.unstarted.start))
                    .sum();
                let running: Vec<&Running> = loans.iter().flat_map(|loan| loan.running.values()).collect();
                let gangs = gangs.remove(&StepId { job: job.id, position }).unwrap_or_default();
                let forming = gangs.iter().filter(|gang| gang.started_ms.is_none()).count();
                let mut requests =
                    running.iter().map(|start| start.request).chain(gangs.iter().map(|gang| gang.request));
                let fits = progress.counts.total() == indexes.end - indexes.start
                    && progress.counts[State::Waiting]
                        == progress.at_rest().map(|(_, set)| set.len()).sum::<u64>()
                            + unstarted
                            + forming as u64
                    && progress.counts[State::Running] == (running.len() + gangs.len() - forming) as u64
                    && requests.all(|request| usize::from(request) < plan.requests.len());
                if !fits {
                    return Err(format!("the tasks of job {} do not add up", job.id));
                }
            }
        }
        let stray = lent.keys().chain(gangs.keys()).next();
        stray.map_or(Ok(()), |step| Err(format!("job {} has loans of tasks that are not lent", step.job)))
    }
}

/// One connection from a worker. The driver numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Session(pub u64);
