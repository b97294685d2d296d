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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn behaves_as_a_map_from_each_leader_to_its_followers() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut edges, mut plain) = (Edges::default(), BTreeMap::<_, BTreeSet<Followers>>::new());
        for _ in 0..10_000 {
            let (job, start) = (JobId(random.u64(1..4)), random.u64(0..30));
            let leaders = start..start + random.u64(1..12);
            let known = Vec::from_iter(leaders.clone().filter(|index| plain.contains_key(&(job, *index))));
            let mut pending = Vec::from_iter(edges.pending(job, leaders.clone()).flatten());
            pending.sort_unstable();
            assert_eq!(pending, known);
            if random.bool() {
                let followers = (JobId(random.u64(1..3)), random.i64(-1..2));
                edges.add(job, leaders.clone(), followers);
                leaders.for_each(|index| _ = plain.entry((job, index)).or_default().insert(followers));
            } else {
                let taken = edges.take(job, leaders);
                assert!(taken.iter().flat_map(|(run, _)| run.clone()).eq(known));
                for (run, mut followers) in taken {
                    followers.sort_unstable();
                    run.for_each(|index| assert!(plain.remove(&(job, index)).unwrap().iter().eq(&followers)));
                }
            }
            assert_eq!(edges.is_empty(), plain.is_empty());
        }
    }
}
