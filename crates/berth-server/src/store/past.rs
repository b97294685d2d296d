//! What the store can tell of a step's tasks, for learning. Each call does a bounded amount of work.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use berth_core::job::{Program, Step};
use berth_core::learn::Observation;
use berth_core::server::{OpenJob, WorkerRecord};
use berth_core::time::Power;
use berth_core::{Bytes, IndexSet, JobId, Outcome, State, StepId, encode};
use rusqlite::params;

use super::read::PAGE_BYTES;
use super::{Cbor, Store, clamped, decoded};
use crate::Error;

/// How many jobs back one of the same command is looked for.
const EARLIER_JOBS: u32 = 64;
/// With so many attempts of its own, a step needs no others.
const ENOUGH_OWN: usize = 32;
/// Tasks looked at for one past. Most of them may have failed, and so teach nothing.
const MOST_SEEKS: usize = 4 * Observation::KEPT;
/// No index leads to a step's name, so only a workflow's first steps are searched, and only those inherit.
const STEPS_SEARCHED: u32 = 256;
/// So many parts after a step's first are looked at for its others.
const PARTS_SEARCHED: u32 = 20_000;
/// Tasks in one page. Each may be a part of its own, which has to be decoded.
const PAGE_TASKS: u64 = 256;

/// The step that a survey is about.
pub(crate) struct Subject {
    pub id: StepId,
    /// Its first part, with what `job set` has changed for all.
    pub head: Step,
    /// Where its job was submitted.
    pub folder: Bytes,
}

/// All that tells a task from the others.
pub(crate) struct Described {
    pub job: JobId,
    pub part: Arc<Step>,
    pub index: u64,
    pub entry: Option<Vec<u8>>,
}

/// An observation that still lacks its traits, and the task that has them.
pub(crate) struct Precedent {
    pub job: JobId,
    pub index: u64,
    pub observation: Observation,
}

/// The same for the same bounds. An exact middle would meet only one value of a sweep's last factor.
fn near_the_middle(indexes: &Range<u64>) -> u64 {
    let length = indexes.end - indexes.start;
    let scattered = (indexes.start ^ indexes.end.rotate_left(20)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16;
    indexes.start + length * 3 / 8 + scattered % (length / 4 + 1)
}

fn does_the_same(one: &Step, other: &Step) -> bool {
    fn work(program: &Program) -> impl PartialEq {
        (&program.argv, &program.columns, &program.cwd, &program.stdin, program.batch.is_some())
    }
    let room = |step: &Step| {
        let each = Vec::from_iter(step.plan.requests.iter().map(|request| (request.cores, request.gpus)));
        (each, step.plan.shape.map(|shape| shape.ranks))
    };
    one.name == other.name && work(&one.program) == work(&other.program) && room(one) == room(other)
}

impl Store {
    /// See [`OpenJob::has_past`]. It may err towards yes.
    pub(super) fn has_past(&self, job: &OpenJob) -> Result<bool, Error> {
        let id = job.id;
        if self.db.value("SELECT EXISTS (SELECT 1 FROM attempts WHERE job = ?)", [id.0])? {
            return Ok(true);
        } else if !self.db.value("SELECT EXISTS (SELECT 1 FROM jobs WHERE job < ?)", [id.0])? {
            return Ok(false);
        }
        let first = match job.outline.step_count() {
            0 => self.job(id)?.pattern.map(|pattern| pattern.step),
            _ => Some(self.step_at(id, 0)?.1),
        };
        first.map_or(Ok(false), |first| self.jobs_like(id, &first, 1).map(|jobs| !jobs.is_empty()))
    }

    /// Earlier jobs that may have a step like this one, the latest first. The same command has the same
    /// bytes, so nothing needs to be decoded. Of a workflow, any other may have it.
    fn jobs_like(&self, id: JobId, step: &Step, most: u32) -> Result<Vec<JobId>, Error> {
        let sql = "SELECT job FROM (SELECT job, upload FROM jobs WHERE job < ?1 ORDER BY job DESC LIMIT ?2) \
                   CROSS JOIN step_specs USING (upload) \
                   WHERE idx = 0 AND iif(?3, name IS NOT NULL, name IS NULL AND instr(spec, ?4)) ORDER BY job DESC LIMIT ?5";
        let row = params![id.0, EARLIER_JOBS, step.name.is_some(), encode(&step.program.argv), most];
        self.db.rows(sql, row, |row| row.get(0).map(JobId))
    }

    pub(crate) fn subject(&self, id: StepId) -> Result<Subject, Error> {
        let sql = "SELECT spec FROM steps WHERE job = ? AND position = ?";
        let Cbor::<Step>(mut head) = self.db.value(sql, params![id.job.0, id.position])?;
        self.standing(id.job)?
            .amendments
            .general()
            .into_iter()
            .for_each(|amendment| amendment.apply(&mut head));
        Ok(Subject { id, head, folder: self.job(id.job)?.folder })
    }

    /// The tasks of all its parts.
    pub(crate) fn indexes_of(&self, Subject { id, head, .. }: &Subject) -> Result<IndexSet, Error> {
        if head.name.is_some() && head.plan.head.is_none() {
            return Ok(head.plan.indexes.clone().into());
        }
        let job_end = self.last_step(id.job)?.map_or(0, |(_, last)| last.plan.indexes.end);
        if head.name.is_none() {
            return Ok((0..job_end).into());
        }
        let sql = "SELECT idx, name IS ? FROM steps WHERE job = ? AND idx >= ? ORDER BY idx LIMIT ?";
        let row = params![head.name, id.job.0, head.plan.indexes.start, PARTS_SEARCHED];
        let mut starts: Vec<(u64, bool)> = self.db.rows(sql, row, |row| row.try_into())?;
        if starts.len() < PARTS_SEARCHED as usize {
            starts.push((job_end, false));
        }
        Ok(starts.windows(2).filter(|pair| pair[0].1).map(|pair| pair[0].0..pair[1].0).collect())
    }

    /// Takes the first of these tasks away, as many as make a page.
    pub(crate) fn describe(&self, job: JobId, tasks: &mut IndexSet) -> Result<Vec<Described>, Error> {
        let (mut page, mut bytes) = (Vec::<Described>::new(), 0);
        while let Some(first) =
            tasks.first().filter(|_| (page.len() as u64) < PAGE_TASKS && bytes < PAGE_BYTES)
        {
            let part = match page.last().filter(|last| last.part.plan.indexes.contains(&first)) {
                Some(last) => last.part.clone(),
                None => Arc::new(self.step_at(job, first)?.1),
            };
            let most = (PAGE_TASKS - page.len() as u64)
                .min(part.plan.indexes.end - first)
                .min(PAGE_BYTES as u64 / part.plan.entry_bytes.unwrap_or(0).max(1));
            let indexes = tasks.take_first(most.max(1)).unwrap_or_default();
            let entries = self.entries(job, &part, indexes.clone())?;
            bytes += entries.as_ref().map_or(0, |entries| entries.size_bytes());
            page.extend(indexes.map(|index| {
                let entry = entries.as_ref().and_then(|entries| entries.get(index)).map(Vec::from);
                Described { job, part: part.clone(), index, entry }
            }));
        }
        Ok(page)
    }

    /// Up to `most` of these tasks that have had no attempt, from all over them. It may miss some.
    pub(crate) fn untried(&self, job: JobId, tasks: &IndexSet, most: usize) -> Result<IndexSet, Error> {
        let (count, mut found) = (tasks.len(), IndexSet::default());
        // The last are the least likely to be starting just now.
        let spread = (0..most as u64).map(|nth| nth * count / (2 * most as u64));
        for from_end in spread.chain(0..MOST_SEEKS as u64 / 16).filter(|from_end| *from_end < count) {
            let mut before = count - 1 - from_end;
            let index = tasks.ranges().find_map(|run| {
                let index = Some(run.start + before).filter(|index| *index < run.end);
                before = before.saturating_sub(run.end - run.start);
                index
            });
            let sql = "SELECT EXISTS (SELECT 1 FROM attempts WHERE job = ? AND idx = ?)";
            if let Some(index) = index.filter(|_| found.len() < most as u64)
                && !self.db.value::<bool>(sql, [job.0, index])?
            {
                found.insert(index..index + 1);
            }
        }
        Ok(found)
    }

    /// The step's own attempts, and if those are few, those of the latest jobs that did the same.
    pub(crate) fn precedents(&self, subject: &Subject) -> Result<Vec<Precedent>, Error> {
        let (mut found, mut seeks_left) = (Vec::new(), MOST_SEEKS);
        self.sample(subject, &mut found, &mut seeks_left)?;
        let own = found.len();
        if own >= ENOUGH_OWN || subject.id.position >= STEPS_SEARCHED {
            return Ok(found);
        }
        seeks_left = MOST_SEEKS;
        for job in self.jobs_like(subject.id.job, &subject.head, EARLIER_JOBS)? {
            if found.len() >= Observation::KEPT || seeks_left == 0 {
                break;
            }
            let sql = "SELECT position FROM steps WHERE job = ? AND position < ? AND name IS ? ORDER BY position LIMIT 1";
            let position = self.db.optional(sql, params![job.0, STEPS_SEARCHED, subject.head.name])?;
            let earlier = position.map(|position| self.subject(StepId { job, position })).transpose()?;
            if let Some(earlier) = earlier.filter(|earlier| {
                earlier.folder == subject.folder && does_the_same(&earlier.head, &subject.head)
            }) {
                self.sample(&earlier, &mut found, &mut seeks_left)?;
            }
        }
        found[own..].iter_mut().for_each(|precedent| precedent.observation.is_inherited = true);
        Ok(found)
    }

    /// Halves the tasks again and again, and takes one that has been tried near each cut. So it finds
    /// all if they are few, wherever they are, and reads no more if they are millions.
    fn sample(
        &self,
        subject: &Subject,
        found: &mut Vec<Precedent>,
        seeks_left: &mut usize,
    ) -> Result<(), Error> {
        let (job, tasks) = (subject.id.job, self.indexes_of(subject)?);
        let mut pending = VecDeque::from_iter(tasks.ranges());
        let sql = "SELECT coalesce((SELECT min(idx) FROM attempts WHERE job = ?1 AND idx >= ?3 AND idx < ?4), \
                   (SELECT max(idx) FROM attempts WHERE job = ?1 AND idx >= ?2 AND idx < ?3))";
        while let Some(run) =
            pending.pop_front().filter(|_| found.len() < Observation::KEPT && *seeks_left > 0)
        {
            *seeks_left -= 1;
            let (cut, end) = (near_the_middle(&run), clamped(run.end));
            let Some::<u64>(index) = self.db.value(sql, [job.0, run.start, cut, end])? else { continue };
            // Nothing lies between the cut and that task.
            let rest = match index >= cut {
                true => [run.start..cut, index + 1..run.end],
                false => [run.start..index, 0..0],
            };
            pending.extend(rest.into_iter().filter(|rest| !rest.is_empty()));
            found.extend(self.observation(job, index)?.map(|observation| Precedent {
                job,
                index,
                observation,
            }));
        }
        Ok(())
    }

    /// The attempt that succeeded, or else the longest that was cut off. A task that has been continued tells nothing.
    fn observation(&self, job: JobId, index: u64) -> Result<Option<Observation>, Error> {
        let sql = "SELECT wall_us, coalesce(max_rss_bytes, 0), worker, state != ?3 FROM attempts \
                   WHERE job = ?1 AND idx = ?2 AND wall_us > 0 AND (state = ?3 OR outcome = ?4) \
                   AND NOT EXISTS (SELECT 1 FROM attempts WHERE job = ?1 AND idx = ?2 AND outcome = ?5) \
                   ORDER BY state != ?3, wall_us DESC LIMIT 1";
        let row =
            params![job.0, index, State::Succeeded.name(), Outcome::CutOff.name(), Outcome::Continued.name()];
        let Some((wall_us, peak_bytes, worker, is_cut_short)) =
            self.db.rows(sql, row, |row| row.try_into())?.pop()
        else {
            return Ok(None);
        };
        let (wall, power) = (Duration::from_micros(wall_us), self.power_of(worker)?);
        Ok(Some(Observation { wall, power, peak_bytes, is_cut_short, ..Observation::default() }))
    }

    fn power_of(&self, worker: u64) -> Result<Option<Power>, Error> {
        let records =
            self.db.rows("SELECT record FROM workers WHERE worker = ?", [worker], |row| decoded(row, 0))?;
        Ok(records.first().and_then(|record: &WorkerRecord| record.budget.power))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use berth_core::job::{Array, Job, Outline, Plan, Template};

    use super::*;
    use crate::{Claim, Kind, Owner, Upload};

    fn open(folder: &tempfile::TempDir) -> Store {
        Store::open(Owner::claim(folder.path(), Kind::Run, Claim::IfFree).unwrap()).unwrap()
    }

    fn submit(store: &Store, folder: &str, command: &str, count: u64) -> OpenJob {
        let (array, program) = (Array::consecutive(1, count), Program::new(vec![Template::literal(command)]));
        let steps = [Step { name: None, array, plan: Plan::new(0..count), program, product: None }];
        let job = Job::new("", folder.as_bytes());
        store.insert(&job, Outline::of(&steps).unwrap(), &steps, Upload::new().unwrap(), false).unwrap()
    }

    /// Attempt N takes N seconds.
    fn record(store: &Store, job: &OpenJob, indexes: Range<u64>, outcomes: &[&str]) {
        let sql = "WITH RECURSIVE each (idx) AS (SELECT ?2 UNION ALL SELECT idx + 1 FROM each WHERE idx + 1 < ?3) \
                   INSERT INTO attempts (job, idx, attempt, state, worker, outcome, wall_us, cores_held, gpus_held, nodes) \
                   SELECT ?1, idx, ?4, iif(?5 = 'exited', 'succeeded', 'waiting'), 1, ?5, ?4 * 1000000, 1, 0, 1 FROM each";
        for (outcome, attempt) in outcomes.iter().zip(1..) {
            store.db.run(sql, params![job.id.0, indexes.start, indexes.end, attempt, outcome]).unwrap();
        }
    }

    fn past(store: &Store, job: &OpenJob) -> Vec<Precedent> {
        store.precedents(&store.subject(StepId { job: job.id, position: 0 }).unwrap()).unwrap()
    }

    #[test]
    fn a_long_past_is_sampled_all_over_and_in_every_phase_of_a_sweep() {
        let folder = tempfile::tempdir().unwrap();
        let store = open(&folder);
        let job = submit(&store, "/a", "sim", 1 << 39);
        record(&store, &job, 0..1 << 15, &["exited"]);
        let indexes = BTreeSet::from_iter(past(&store, &job).iter().map(|precedent| precedent.index));
        assert_eq!(indexes.len(), Observation::KEPT);
        for class in 0..8 {
            assert!(indexes.iter().filter(|index| *index >> 12 == class).count() >= 16, "{indexes:?}");
            assert!(indexes.iter().filter(|index| *index % 8 == class).count() >= 16, "{indexes:?}");
        }
    }

    #[test]
    fn a_short_past_is_found_whole_and_made_up_from_jobs_that_did_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let store = open(&folder);
        let jobs = [("/a", "sim"), ("/b", "sim"), ("/a", "other"), ("/a", "sim")]
            .map(|(folder, command)| submit(&store, folder, command, 1_000_000));
        assert_eq!(jobs.each_ref().map(|job| job.has_past), [false, true, false, true]);
        jobs[..3].iter().for_each(|job| record(&store, job, 5..6, &["exited"]));
        record(&store, &jobs[3], 0..1, &["cut_off", "exited", "cut_off"]);
        record(&store, &jobs[3], 7..8, &["continued", "exited"]);
        record(&store, &jobs[3], 8..9, &["lost"]);
        record(&store, &jobs[3], 999_999..1_000_000, &["cut_off", "cut_off"]);
        let found = BTreeSet::from_iter(past(&store, &jobs[3]).iter().map(
            |Precedent { job, index, observation }| {
                (
                    job.0,
                    *index,
                    observation.wall.as_secs(),
                    observation.is_cut_short,
                    observation.is_inherited,
                )
            },
        ));
        let expected = [(1, 5, 1, false, true), (4, 0, 2, false, false), (4, 999_999, 2, true, false)];
        assert_eq!(found, expected.into());
        let untried = store.untried(jobs[3].id, &(6..10).into(), 5).unwrap();
        assert_eq!(Vec::from_iter(untried.ranges()), [6..7, 9..10]);
    }
}
