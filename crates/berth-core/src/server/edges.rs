//! Which tasks wait for which: task after task. It holds only leaders that have not ended, as ranges.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::JobId;

/// A job whose tasks follow, and what leads from their indexes to their leaders'.
pub(super) type Followers = (JobId, i64);

#[derive(Default)]
pub(super) struct Edges {
    /// By job and first index: where a run of leaders ends, and who follows them. No two overlap.
    runs: BTreeMap<(JobId, u64), (u64, Vec<Followers>)>,
}

impl Edges {
    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    fn cut_at(&mut self, job: JobId, index: u64) {
        if let Some((_, (end, followers))) =
            self.runs.range_mut((job, 0)..(job, index)).next_back().filter(|(_, (end, _))| *end > index)
        {
            let rest = (std::mem::replace(end, index), followers.clone());
            self.runs.insert((job, index), rest);
        }
    }

    pub fn add(&mut self, job: JobId, leaders: Range<u64>, followers: Followers) {
        let mut next = leaders.start;
        for (run, mut known) in
            self.take(job, leaders.clone()).into_iter().chain([(leaders.end..leaders.end, Vec::new())])
        {
            if next < run.start {
                self.runs.insert((job, next), (run.start, vec![followers]));
            }
            if !run.is_empty() {
                known.extend(Some(followers).filter(|new| !known.contains(new)));
                self.runs.insert((job, run.start), (run.end, known));
            }
            next = run.end;
        }
    }

    /// For leaders that have ended.
    pub fn take(&mut self, job: JobId, leaders: Range<u64>) -> Vec<(Range<u64>, Vec<Followers>)> {
        self.cut_at(job, leaders.start);
        self.cut_at(job, leaders.end);
        let taken = self.runs.extract_if((job, leaders.start)..(job, leaders.end), |_, _| true);
        taken.map(|((_, start), (end, followers))| (start..end, followers)).collect()
    }

    /// Those of these leaders that have not ended.
    pub fn pending(&self, job: JobId, leaders: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let Range { start, end } = leaders;
        let runs =
            self.runs.range((job, 0)..(job, end)).rev().take_while(move |(_, (last, _))| *last > start);
        runs.map(move |((_, first), (last, _))| start.max(*first)..end.min(*last))
    }
}
