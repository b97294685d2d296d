//! Workers' samples, on their way to the store and to clients. They pass the state machine by, and
//! losing some does no harm.

use parking_lot::Mutex;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use berth_core::WorkerId;
use berth_core::protocol::ToWorker;
use berth_core::watch::{Sample, Totals};
use berth_wire::api::{History, HistoryQuery};
use tokio::sync::Notify;

use super::workers::Parcel;
use super::{Shared, off_loop};
use crate::{Error, unix_ms};

/// However many workers there are, they are told to send no more than about this together.
const SAMPLES_PER_SECOND: usize = 100;
/// A worker that someone looks at sends every sample for this long.
const ATTENTION: Duration = Duration::from_secs(5);
/// How often the sum over all workers is taken. After each, it is the turn of a few to be stored.
const SUM_INTERVAL: Duration = Duration::from_secs(1);
const WORKERS_PER_TURN: u64 = 10;
/// However few workers there are, each has only one of this many turns.
const FEWEST_TURNS: u64 = 5;
/// Of those that have gone, this many more are stored in a turn. Results wait for the store meanwhile.
const GONE_PER_TURN: usize = 50;
/// Until its turn, a worker's samples are merged beyond its share of the first, or beyond the second.
const MOST_UNSAVED: [usize; 2] = [160, 16];
/// A worker answers within a round, unless it is stuck.
const ANSWER_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Samples {
    tracks: Mutex<BTreeMap<WorkerId, Track>>,
    /// When each worker that has been looked at goes back to the common pace.
    watched: Mutex<HashMap<WorkerId, Instant>>,
    arrivals: Notify,
    /// Tasks, since the last sum.
    pub ended: AtomicU64,
}

struct Track {
    latest: Sample,
    /// Those before it. A stretch without tasks is one sample, and waits here until tasks come
    /// again. So an idle instance writes nothing, and a history ends with its last task.
    unsaved: Vec<Sample>,
}

struct Due {
    samples: Vec<(WorkerId, Vec<Sample>)>,
    /// How many there were, and how many of them will send no more.
    workers: usize,
    gone: usize,
}

impl Track {
    fn push(&mut self, sample: Sample, room: usize) {
        let mut earlier = std::mem::replace(&mut self.latest, sample);
        let is_full = self.unsaved.len() >= room;
        if let Some(before) = self.unsaved.pop_if(|before| is_full || before.is_idle() && earlier.is_idle()) {
            earlier.absorb(before);
        }
        self.unsaved.push(earlier);
    }

    fn take_unsaved(&mut self, is_over: bool) -> Vec<Sample> {
        self.unsaved.extend(is_over.then(|| std::mem::take(&mut self.latest)));
        let count = self.unsaved.iter().rposition(|sample| !sample.is_idle()).map_or(0, |last| last + 1);
        self.unsaved.drain(..count).collect()
    }
}

impl Samples {
    /// Gives the pace that the worker is to keep.
    pub fn receive(&self, worker: WorkerId, mut sample: Sample) -> Duration {
        sample.end_ms = unix_ms();
        let is_watched = worker == HistoryQuery::ALL_WORKERS
            || self.watched.lock().get(&worker).is_some_and(|until| Instant::now() < *until);
        let mut tracks = self.tracks.lock();
        let rivals = if is_watched { 1 } else { tracks.len().max(1) };
        match tracks.get_mut(&worker) {
            Some(track) => track.push(sample, (MOST_UNSAVED[0] / rivals).clamp(1, MOST_UNSAVED[1])),
            None => _ = tracks.insert(worker, Track { latest: sample, unsaved: Vec::new() }),
        }
        self.arrivals.notify_waiters();
        Duration::from_secs((rivals / SAMPLES_PER_SECOND) as u64)
    }

    /// Takes out what is to be stored in this turn, or else all.
    fn take_due(&self, turn: Option<u64>, is_gone: impl Fn(WorkerId) -> bool) -> Due {
        let mut tracks = self.tracks.lock();
        let mut due = Due { samples: Vec::new(), workers: tracks.len(), gone: 0 };
        let turns = (due.workers as u64 / WORKERS_PER_TURN).max(FEWEST_TURNS);
        let mut positions = 0..;
        tracks.retain(|worker, track| {
            let own_turn = positions.next().unwrap_or(0) / WORKERS_PER_TURN % turns;
            let is_over = turn.is_none() || (due.gone < GONE_PER_TURN && is_gone(*worker));
            if is_over || turn.is_some_and(|turn| turn % turns == own_turn) {
                let samples = track.take_unsaved(is_over);
                due.samples.extend((!samples.is_empty()).then_some((*worker, samples)));
            }
            due.gone += usize::from(is_over);
            !is_over
        });
        due
    }

    pub fn totals(&self, worker: WorkerId) -> Option<Totals> {
        self.tracks.lock().get(&worker).map(|track| track.latest.totals)
    }

    fn last_heard_ms(&self, worker: WorkerId) -> Option<u64> {
        self.tracks.lock().get(&worker).map(|track| track.latest.end_ms)
    }
}

pub(super) async fn keep(shared: Arc<Shared>) {
    let mut last_sum = Instant::now();
    for turn in 1.. {
        tokio::time::sleep(SUM_INTERVAL).await;
        let span = std::mem::replace(&mut last_sum, Instant::now()).elapsed();
        let ended = shared.samples.ended.swap(0, Ordering::Relaxed);
        let mut sum = Sample { span_ms: span.as_millis() as u64, ended, ..Sample::default() };
        {
            let (core, tracks) = (shared.core(), shared.samples.tracks.lock());
            let connected = tracks.iter().filter(|(worker, _)| core.session_of(**worker).is_some());
            connected.for_each(|(_, track)| sum.add(&track.latest));
        }
        shared.samples.receive(HistoryQuery::ALL_WORKERS, sum);
        save(&shared, Some(turn)).await;
    }
}

/// Without a turn, it stores all.
pub(super) async fn save(shared: &Shared, turn: Option<u64>) {
    // Samples move under the store's lock, so that a reader finds each in exactly one place.
    let store = shared.lock_store().await;
    let Due { samples, workers, gone } = {
        let core = shared.core();
        let is_gone = |worker| worker != HistoryQuery::ALL_WORKERS && core.session_of(worker).is_none();
        shared.samples.take_due(turn, is_gone)
    };
    shared.samples.watched.lock().retain(|_, until| Instant::now() < *until);
    if !samples.is_empty() && shared.trouble.borrow().is_none() {
        // A store that cannot be written is the committer's to report.
        let _ = off_loop(store, move |store| store.add_samples(&samples, workers, gone > 0)).await;
    }
}

pub(super) async fn history(shared: &Shared, query: HistoryQuery) -> Result<History, Error> {
    let (samples, worker) = (&shared.samples, query.worker);
    let session = shared.core().session_of(worker);
    if let Some(outbox) = session.and_then(|session| shared.outbox(session)) {
        let was_watched = samples.watched.lock().insert(worker, Instant::now() + ATTENTION).is_some();
        let before = samples.last_heard_ms(worker);
        // The answer to this sample will tell it its new pace.
        if query.is_fresh || !was_watched {
            outbox.post(Parcel::Message(ToWorker::SampleNow));
        }
        let arrival = async {
            while query.is_fresh && samples.last_heard_ms(worker) == before {
                samples.arrivals.notified().await;
            }
        };
        let _ = tokio::time::timeout(ANSWER_TIME, arrival).await;
    }
    let store = shared.lock_store().await;
    let newer = samples
        .tracks
        .lock()
        .get(&worker)
        .map(|track| track.unsaved.iter().chain([&track.latest]).cloned().collect());
    off_loop(store, move |store| store.history(&query, newer.unwrap_or_default())).await?.1
}

#[cfg(test)]
mod tests {
    use berth_core::JobId;

    use super::*;

    #[test]
    fn the_pace_follows_the_number_of_workers_but_not_for_one_that_is_looked_at() {
        let samples = Samples::default();
        let pace = |worker| samples.receive(WorkerId(worker), Sample::default()).as_secs();
        assert_eq!(pace(1), 0);
        assert_eq!((1..=10_001).map(pace).last(), Some(100));
        samples.watched.lock().insert(WorkerId(7), Instant::now() + Duration::from_secs(3600));
        assert_eq!((pace(7), pace(8)), (0, 100));
    }

    #[test]
    fn a_thousand_workers_are_stored_a_few_at_a_time_and_lose_no_time() {
        let (samples, mut stored_ms) = (Samples::default(), BTreeMap::new());
        let busy =
            Sample { span_ms: 1 << 30, jobs: [(JobId(1), Default::default())].into(), ..Sample::default() };
        let mut store = |due: Due, most: usize| {
            assert!(due.samples.iter().map(|(_, samples)| samples.len()).sum::<usize>() <= most);
            for (worker, samples) in due.samples {
                *stored_ms.entry(worker).or_insert(0) += samples.iter().map(|one| one.span_ms).sum::<u64>();
            }
            stored_ms.clone()
        };
        for turn in 0..110 {
            (1..=1000).for_each(|worker| _ = samples.receive(WorkerId(worker), busy.clone()));
            let stored = store(samples.take_due(Some(turn), |_| false), 10);
            assert!(turn < 100 || stored.len() == 1000);
        }
        let last = (0..20).map(|turn| store(samples.take_due(Some(turn), |_| true), 110)).last().unwrap();
        assert!(last.values().all(|span_ms| *span_ms == 110 << 30), "{last:?}");
    }

    #[test]
    fn idle_time_is_stored_as_one_sample_and_only_between_tasks() {
        let idle = Sample { span_ms: 1000, ..Sample::default() };
        let busy = Sample { jobs: [(JobId(1), Default::default())].into(), ..idle.clone() };
        let spans = |samples: Vec<Sample>| Vec::from_iter(samples.iter().map(|sample| sample.span_ms / 1000));
        let mut track = Track { latest: busy.clone(), unsaved: Vec::new() };
        (0..50).for_each(|_| track.push(idle.clone(), 16));
        assert_eq!(spans(track.take_unsaved(false)), [1]);
        assert!(track.take_unsaved(false).is_empty());
        [busy, idle.clone(), idle].into_iter().for_each(|sample| track.push(sample, 16));
        assert_eq!(spans(track.take_unsaved(true)), [50, 1]);
    }
}
