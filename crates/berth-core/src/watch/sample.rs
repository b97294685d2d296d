//! The mean use of a node over some time, and how two such records become one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use berth_topo::{CpuSet, GpuToken};
use minicbor::{Decode, Encode};

use super::Kind;
use crate::{Bytes, JobId};

/// In cores, or in GPUs. A core counts as busy while any of its CPUs is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Share {
    #[n(0)]
    pub held: f32,
    #[n(1)]
    pub used: f32,
}

impl Share {
    pub fn ratio(self) -> Option<f32> {
        (self.held > 0.0).then(|| self.used / self.held)
    }

    /// With `weight` of the other, from 0 to 1.
    fn blend(self, other: Self, weight: f32) -> Self {
        let blend = |ours: f32, theirs: f32| ours + (theirs - ours) * weight;
        Self { held: blend(self.held, other.held), used: blend(self.used, other.used) }
    }
}

impl std::ops::AddAssign for Share {
    fn add_assign(&mut self, other: Self) {
        (self.held, self.used) = (self.held + other.held, self.used + other.used);
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Totals {
    /// The cores that tasks hold, and the tasks' own CPU time.
    #[n(0)]
    pub assigned: Share,
    /// The worker's cores, and everyone's load on them.
    #[n(1)]
    pub managed: Share,
    /// The same for the whole node.
    #[n(2)]
    pub all: Share,
    /// The GPUs that tasks hold, as far as their use can be read.
    #[n(3)]
    pub gpus: Share,
}

impl Totals {
    fn parts(&mut self) -> [&mut Share; 4] {
        [&mut self.assigned, &mut self.managed, &mut self.all, &mut self.gpus]
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct GpuUse {
    #[n(0)]
    pub token: GpuToken,
    #[n(1)]
    pub percent: Option<u8>,
    /// Used, and installed.
    #[n(2)]
    pub memory_bytes: Option<(u64, u64)>,
}

/// One task's whole process tree on one node.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct TaskUse {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub index: u64,
    #[n(2)]
    pub number: u64,
    /// The start of its step's name, in a workflow.
    #[n(3)]
    pub name: Option<String>,
    #[n(4)]
    pub cpus: CpuSet,
    #[n(5)]
    pub is_bound: bool,
    /// The CPUs in its masks that are not its own.
    #[n(6)]
    pub strays: CpuSet,
    #[n(7)]
    pub gpus: Vec<GpuToken>,
    /// Over the part of the sample in which it ran.
    #[n(8)]
    pub cores: Share,
    #[n(9)]
    pub seen_ms: u64,
    #[n(10)]
    pub threads: u32,
    #[n(11)]
    pub memory_bytes: u64,
    #[n(12)]
    pub findings: Vec<Kind>,
    /// Whether it had ended before the sample did.
    #[n(13)]
    pub is_over: bool,
}

/// One job, or the task of it that has this index.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Focus(#[n(0)] pub JobId, #[n(1)] pub Option<u64>);

impl Focus {
    pub fn includes(self, task: &TaskUse) -> bool {
        task.job == self.0 && self.1.is_none_or(|index| index == task.index)
    }
}

/// Loads are means over its span. Who holds what is as it was at its end.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Sample {
    /// By the server's clock.
    #[n(0)]
    pub end_ms: u64,
    #[n(1)]
    pub span_ms: u64,
    #[n(2)]
    pub totals: Totals,
    #[n(3)]
    pub jobs: BTreeMap<JobId, Share>,
    /// In the sum over all workers, how many tasks have ended.
    #[n(4)]
    pub ended: u64,
    #[n(5)]
    pub node: CpuSet,
    #[n(6)]
    pub assigned: CpuSet,
    /// The percent of each CPU of the node. A machine that is only described has none.
    #[n(7)]
    pub loads: Option<Bytes>,
    #[n(8)]
    pub gpus: Vec<GpuUse>,
    #[n(9)]
    pub tasks: Vec<TaskUse>,
}

/// What a chart needs of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Point {
    #[n(0)]
    pub end_ms: u64,
    #[n(1)]
    pub span_ms: u64,
    #[n(2)]
    pub totals: Totals,
    #[n(3)]
    pub ended: u64,
}

impl Sample {
    /// More than a node has cores. Tasks beyond it, which share cores, count only in the sums.
    pub const MOST_TASKS: usize = 1024;
    /// Of tasks that are over, a merged sample keeps those that it saw for longest.
    const MOST_OVER: usize = 128;
    /// Of jobs, it keeps those that held most. A workflow engine may submit each task as a job.
    const MOST_JOBS: usize = 256;

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.ended == 0
    }

    /// With a focus, the cores of other tasks are not assigned, and their load is left out.
    pub fn point(&self, focus: Option<Focus>) -> Point {
        let mut totals = self.totals;
        if let Some(focus) = focus {
            totals.assigned = match focus {
                Focus(job, None) => self.jobs.get(&job).copied(),
                _ => self.tasks.iter().find(|task| focus.includes(task)).map(|task| task.cores),
            }
            .unwrap_or_default();
            (totals.managed.used, totals.all.used) = (totals.assigned.used, totals.assigned.used);
        }
        Point { end_ms: self.end_ms, span_ms: self.span_ms, totals, ended: self.ended }
    }

    /// With no more than this many tasks, and those with findings before others. The sums stay whole.
    pub fn abridged(mut self, tasks: usize) -> Self {
        if self.tasks.len() > tasks {
            self.tasks.sort_by_key(|task| (task.findings.is_empty(), task.is_over));
            self.tasks.truncate(tasks);
        }
        self
    }

    /// Counts in another worker's sample of the same time.
    pub fn add(&mut self, other: &Self) {
        let mut totals = other.totals;
        self.totals.parts().into_iter().zip(totals.parts()).for_each(|(sum, part)| *sum += *part);
        other.jobs.iter().for_each(|(job, share)| *self.jobs.entry(*job).or_default() += *share);
    }

    /// Stretches back over the sample before it.
    pub fn absorb(&mut self, mut older: Self) {
        let weight = older.span_ms as f32 / (older.span_ms + self.span_ms).max(1) as f32;
        let since_older_ms = self.end_ms.saturating_sub(older.end_ms);
        self.span_ms = self.span_ms.max(since_older_ms) + older.span_ms;
        self.ended += older.ended;
        for (ours, theirs) in self.totals.parts().into_iter().zip(older.totals.parts()) {
            *ours = ours.blend(*theirs, weight);
        }
        older.jobs.keys().for_each(|job| _ = self.jobs.entry(*job).or_default());
        for (job, share) in &mut self.jobs {
            *share = share.blend(older.jobs.get(job).copied().unwrap_or_default(), weight);
        }
        if self.jobs.len() > Self::MOST_JOBS {
            let mut jobs = Vec::from_iter(std::mem::take(&mut self.jobs));
            jobs.sort_by(|(_, a), (_, b)| b.held.total_cmp(&a.held));
            self.jobs.extend(jobs.into_iter().take(Self::MOST_JOBS));
        }
        let blend = |ours: &mut u8, theirs: u8| {
            *ours = (f32::from(*ours) * (1.0 - weight) + f32::from(theirs) * weight).round() as u8
        };
        if let Some((ours, theirs)) = self.loads.as_mut().zip(older.loads) {
            ours.iter_mut().zip(theirs.iter()).for_each(|(ours, theirs)| blend(ours, *theirs));
        }
        for (ours, theirs) in self.gpus.iter_mut().zip(older.gpus) {
            ours.percent.iter_mut().zip(theirs.percent).for_each(|(ours, theirs)| blend(ours, theirs));
        }
        self.absorb_tasks(older.tasks);
    }

    fn absorb_tasks(&mut self, older: Vec<TaskUse>) {
        let mut older: BTreeMap<_, _> =
            older.into_iter().map(|task| ((task.job, task.index), task)).collect();
        for task in &mut self.tasks {
            let Some(before) = older.remove(&(task.job, task.index)) else { continue };
            task.seen_ms += before.seen_ms;
            task.cores = task.cores.blend(before.cores, before.seen_ms as f32 / task.seen_ms.max(1) as f32);
        }
        let mut over: Vec<TaskUse> = self.tasks.extract_if(.., |task| task.is_over).collect();
        over.extend(older.into_values().map(|task| TaskUse { is_over: true, ..task }));
        over.sort_by_key(|task| Reverse(task.seen_ms));
        self.tasks.extend(over.into_iter().take(Self::MOST_OVER));
    }
}

/// Which of some samples, each an end and a span and the oldest first, is to be absorbed by the next.
/// It is the one that leaves the shortest sample for its age, so spans grow in step with age.
pub fn pair_to_merge(samples: &[(u64, u64)]) -> Option<usize> {
    let now_ms = samples.last()?.0;
    let coarseness = |position: &usize| {
        let ((end_ms, span_ms), (next_end_ms, _)) = (samples[*position], samples[position + 1]);
        (span_ms + next_end_ms.saturating_sub(end_ms)) as f64
            / now_ms.saturating_sub(next_end_ms).max(1) as f64
    };
    (0..samples.len() - 1).min_by(|a, b| coarseness(a).total_cmp(&coarseness(b)))
}
