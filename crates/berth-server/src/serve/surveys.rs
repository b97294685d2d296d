//! Answers the state machine's surveys: from the store a page at a time, and from users' files without it.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use berth_core::learn::{Aspect, Observation, SLOW, Survey, Surveyed, Traits, aspects_of, traits_of};
use berth_core::{IndexSet, JobId, StepId};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};
use tracing::debug;

use super::Shared;
use super::inputs::Inputs;
use crate::Error;
use crate::store::{Described, Precedent, Subject};

/// A commit waits for the store behind at most so many pages.
const AT_ONCE: usize = 2;
/// For the files of one page. After that, a step does without their sizes.
const FILES_PATIENCE: Duration = Duration::from_secs(10);
/// A thread that a file system holds cannot be ended. With so many of them, no more files are looked at.
const MOST_LOOKING: usize = AT_ONCE + 4;
/// So many tasks show which of a step's words are inputs.
const WITNESSES: usize = 5;

/// A step's inputs, once they have been chosen. A survey holds it while it lasts.
type Turn = tokio::sync::Mutex<Option<Arc<Inputs>>>;

pub(super) struct Surveys {
    steps: Mutex<BTreeMap<StepId, Arc<Turn>>>,
    under_way: Semaphore,
    looking: Arc<Semaphore>,
}

impl Surveys {
    pub fn new() -> Self {
        let (under_way, looking) = (Semaphore::new(AT_ONCE), Arc::new(Semaphore::new(MOST_LOOKING)));
        Self { steps: Mutex::default(), under_way, looking }
    }

    pub fn forget(&self, job: JobId) {
        let mut steps = self.steps.lock();
        let own = steps.range(StepId { job, position: 0 }..=StepId { job, position: u32::MAX });
        Vec::from_iter(own.map(|(step, _)| *step)).iter().for_each(|step| _ = steps.remove(step));
    }

    /// None if the files do not answer in time.
    async fn look<T: Send + 'static>(&self, at_files: impl FnOnce() -> T + Send + 'static) -> Option<T> {
        let permit = self.looking.clone().try_acquire_owned().ok()?;
        let looked = tokio::time::timeout(FILES_PATIENCE, aside(move || (at_files(), drop(permit)).0)).await;
        looked
            .inspect_err(|_| tracing::warn!("tasks' input files do not answer; their sizes are left out"))
            .ok()?
            .ok()
    }
}

/// On a thread that nothing waits for. Those of the runtime are the store's, and its end would wait for them.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    let (done, result) = oneshot::channel();
    std::thread::Builder::new().name("survey".into()).spawn(move || _ = done.send(work()))?;
    result.await.map_err(|error| Error::System(std::io::Error::other(error)))
}

/// The caller holds the store, so the survey reads it after the commit that came with it.
pub(super) fn begin(shared: &Arc<Shared>, survey: Survey) {
    let (shared, subject) = (shared.clone(), survey.subject);
    let turn = shared.surveys.steps.lock().entry(subject).or_default().clone();
    tokio::spawn(async move {
        let mut inputs = turn.lock().await;
        let _permit = shared.surveys.under_way.acquire().await;
        let (job, position, asked) = (subject.job.0, subject.position, survey.tasks.len());
        let surveyed = answer(&shared, survey, &mut inputs).await.unwrap_or_else(|error| {
            debug!(job, position, "not surveyed: {error}");
            Surveyed::default()
        });
        debug!(job, position, asked, traits = surveyed.traits.len(), past = surveyed.past.len(), "surveyed");
        shared.tell(|core, now| core.handle_survey(subject, surveyed, now));
        if !shared.core().has_job(subject.job) {
            shared.surveys.forget(subject.job);
        }
    });
}

async fn answer(
    shared: &Shared,
    survey: Survey,
    inputs: &mut Option<Arc<Inputs>>,
) -> Result<Surveyed, Error> {
    let Survey { subject, tasks, wants_past } = survey;
    let (subject, precedents) = shared
        .with_store(move |store| {
            let subject = store.subject(subject)?;
            let precedents = if wants_past { store.precedents(&subject)? } else { Vec::new() };
            Ok((Arc::new(subject), precedents))
        })
        .await?;
    let total: Duration = precedents.iter().map(|precedent| precedent.observation.wall).sum();
    let is_brief = precedents.is_empty() || total < SLOW * precedents.len() as u32;
    if wants_past && is_brief && !subject.head.plan.learns_memory() {
        let past = precedents.into_iter().map(|precedent| precedent.observation).collect();
        return Ok(Surveyed { past, ..Surveyed::default() });
    }
    let inputs = match inputs {
        Some(inputs) => inputs,
        None => inputs.insert(Arc::new(choose_inputs(shared, &subject, &tasks).await?)),
    };
    let mut reader = Reader { shared, aspects: aspects_of(&subject.head).into(), inputs };
    let past = reader.observations(precedents).await?;
    let traits = reader.traits(subject.id.job, tasks).await?;
    Ok(Surveyed { aspects: reader.aspects.to_vec(), traits, past })
}

async fn choose_inputs(shared: &Shared, subject: &Arc<Subject>, tasks: &IndexSet) -> Result<Inputs, Error> {
    let (subject, tasks) = (subject.clone(), tasks.clone());
    let (candidates, witnesses) = shared
        .with_store(move |store| {
            let (job, candidates) = (subject.id.job, Inputs::candidates(&subject));
            if candidates.is_empty() {
                return Ok((candidates, Vec::new()));
            }
            // Those that are asked about come first: the others may still wait for their inputs.
            let mut untried = store.untried(job, &tasks, WITNESSES)?;
            if untried.is_empty() {
                untried = store.untried(job, &store.indexes_of(&subject)?, WITNESSES)?;
            }
            Ok((candidates, store.describe(job, &mut untried)?))
        })
        .await?;
    if witnesses.is_empty() {
        return Ok(Inputs::default());
    }
    Ok(shared.surveys.look(move || candidates.existing_for(&witnesses)).await.unwrap_or_default())
}

struct Reader<'a> {
    shared: &'a Shared,
    aspects: Arc<[Aspect]>,
    inputs: &'a mut Arc<Inputs>,
}

impl Reader<'_> {
    async fn observations(&mut self, precedents: Vec<Precedent>) -> Result<Vec<Observation>, Error> {
        let (mut tasks, mut traits) = (BTreeMap::<JobId, IndexSet>::new(), HashMap::new());
        for Precedent { job, index, .. } in &precedents {
            tasks.entry(*job).or_default().insert(*index..index + 1);
        }
        for (job, tasks) in tasks {
            // An earlier job may have been forgotten meanwhile.
            let read = self.traits(job, tasks).await.unwrap_or_default();
            traits.extend(read.into_iter().map(|(index, traits)| ((job, index), traits)));
        }
        let complete = |Precedent { job, index, observation }| Observation {
            traits: traits.remove(&(job, index)).unwrap_or_default(),
            ..observation
        };
        Ok(precedents.into_iter().map(complete).collect())
    }

    async fn traits(&mut self, job: JobId, mut tasks: IndexSet) -> Result<Vec<(u64, Traits)>, Error> {
        let mut all = Vec::new();
        while !tasks.is_empty() {
            let read = self.shared.with_store(move |store| Ok((store.describe(job, &mut tasks)?, tasks)));
            let (page, rest) = read.await?;
            let (page, aspects) = (Arc::<[Described]>::from(page), self.aspects.clone());
            let sizes = self.sizes(page.clone()).await;
            all.extend(aside(move || traits_in(&page, &sizes, &aspects)).await?);
            tasks = rest;
        }
        Ok(all)
    }

    /// Empty if there are none.
    async fn sizes(&mut self, page: Arc<[Described]>) -> Vec<Option<u64>> {
        if self.inputs.is_empty() {
            return Vec::new();
        }
        let inputs = self.inputs.clone();
        self.shared.surveys.look(move || inputs.bytes_of(&page)).await.unwrap_or_else(|| {
            *self.inputs = Arc::default();
            Vec::new()
        })
    }
}

fn traits_in(page: &[Described], sizes: &[Option<u64>], aspects: &[Aspect]) -> Vec<(u64, Traits)> {
    let (mut all, unknown) = (Vec::new(), Traits::from(vec![f32::NAN; aspects.len()]));
    for tasks in page.chunk_by(|one, other| Arc::ptr_eq(&one.part, &other.part)) {
        // What is added to an open job may bring other columns.
        let is_alike = aspects_of(&tasks[0].part) == aspects;
        for Described { part, index, entry, .. } in tasks {
            let size = sizes.get(all.len()).copied().flatten();
            all.push((
                *index,
                if is_alike { traits_of(part, *index, entry.as_deref(), size) } else { unknown.clone() },
            ));
        }
    }
    all
}
