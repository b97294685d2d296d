//! Workers' samples, on their way to the store and to clients. They pass the state machine by, and
//! losing some does no harm.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use berth_core::WorkerId;
use berth_core::protocol::ToWorker;
use berth_core::watch::{Sample, Totals};
use berth_wire::api::{History, HistoryQuery};
use tokio::sync::Notify;

use super::workers::Parcel;
use super::{Shared, locked, off_loop};
use crate::{Error, unix_ms};

/// However many workers there are, they are told to send no more than about this together.
const SAMPLES_PER_SECOND: usize = 100;
/// A worker that someone looks at sends every sample for this long.
const ATTENTION: Duration = Duration::from_secs(5);
/// How often the sum over all workers is taken, and after how many sums samples are stored.
const SUM_INTERVAL: Duration = Duration::from_secs(1);
const SUMS_PER_SAVE: usize = 5;
/// While the store is busy, samples beyond this many of one worker are merged.
const MOST_UNSAVED: usize = 16;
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

impl Track {
    fn push(&mut self, sample: Sample) {
        let mut earlier = std::mem::replace(&mut self.latest, sample);
        let is_full = self.unsaved.len() >= MOST_UNSAVED;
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
    fn push(&self, worker: WorkerId, mut sample: Sample) -> usize {
        sample.end_ms = unix_ms();
        let mut tracks = locked(&self.tracks);
        match tracks.get_mut(&worker) {
            Some(track) => track.push(sample),
            None => _ = tracks.insert(worker, Track { latest: sample, unsaved: Vec::new() }),
        }
        tracks.len()
    }

    /// Gives the pace that the worker is to keep.
    pub fn receive(&self, worker: WorkerId, sample: Sample) -> Duration {
        let workers = self.push(worker, sample);
        self.arrivals.notify_waiters();
        let is_watched = locked(&self.watched).get(&worker).is_some_and(|until| Instant::now() < *until);
        Duration::from_secs(if is_watched { 0 } else { (workers / SAMPLES_PER_SECOND) as u64 })
    }

    pub fn totals(&self, worker: WorkerId) -> Option<Totals> {
        locked(&self.tracks).get(&worker).map(|track| track.latest.totals)
    }

    fn last_heard_ms(&self, worker: WorkerId) -> Option<u64> {
        locked(&self.tracks).get(&worker).map(|track| track.latest.end_ms)
    }
}

pub(super) async fn keep(shared: Arc<Shared>) {
    let mut last_sum = Instant::now();
    for sums in 1.. {
        tokio::time::sleep(SUM_INTERVAL).await;
        let span = std::mem::replace(&mut last_sum, Instant::now()).elapsed();
        let ended = shared.samples.ended.swap(0, Ordering::Relaxed);
        let mut sum = Sample { span_ms: span.as_millis() as u64, ended, ..Sample::default() };
        {
            let (core, tracks) = (shared.core(), locked(&shared.samples.tracks));
            let connected = tracks.iter().filter(|(worker, _)| core.session_of(**worker).is_some());
            connected.for_each(|(_, track)| sum.add(&track.latest));
        }
        shared.samples.push(HistoryQuery::ALL_WORKERS, sum);
        if sums % SUMS_PER_SAVE == 0 {
            save(&shared, false).await;
        }
    }
}

pub(super) async fn save(shared: &Shared, is_last: bool) {
    // Samples move under the store's lock, so that a reader finds each in exactly one place.
    let store = shared.lock_store().await;
    let mut due = Vec::new();
    let workers = {
        let (core, mut tracks) = (shared.core(), locked(&shared.samples.tracks));
        tracks.retain(|worker, track| {
            let is_over =
                is_last || (*worker != HistoryQuery::ALL_WORKERS && core.session_of(*worker).is_none());
            due.extend(
                Some((*worker, track.take_unsaved(is_over))).filter(|(_, samples)| !samples.is_empty()),
            );
            !is_over
        });
        tracks.len()
    };
    locked(&shared.samples.watched).retain(|_, until| Instant::now() < *until);
    if !due.is_empty() && shared.trouble.borrow().is_none() {
        // A store that cannot be written is the committer's to report.
        let workers = workers.max(due.len());
        let _ = off_loop(store, move |store| store.add_samples(&due, workers)).await;
    }
}

pub(super) async fn history(shared: &Shared, query: HistoryQuery) -> Result<History, Error> {
    let (samples, worker) = (&shared.samples, query.worker);
    let session = shared.core().session_of(worker);
    if let Some(outbox) = session.and_then(|session| shared.outbox(session)) {
        let was_watched = locked(&samples.watched).insert(worker, Instant::now() + ATTENTION).is_some();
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
    let newer = locked(&samples.tracks)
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
        assert_eq!((1..=10_000).map(pace).last(), Some(100));
        locked(&samples.watched).insert(WorkerId(7), Instant::now() + Duration::from_secs(3600));
        assert_eq!((pace(7), pace(8)), (0, 100));
    }

    #[test]
    fn idle_time_is_stored_as_one_sample_and_only_between_tasks() {
        let idle = Sample { span_ms: 1000, ..Sample::default() };
        let busy = Sample { jobs: [(JobId(1), Default::default())].into(), ..idle.clone() };
        let spans = |samples: Vec<Sample>| Vec::from_iter(samples.iter().map(|sample| sample.span_ms / 1000));
        let mut track = Track { latest: busy.clone(), unsaved: Vec::new() };
        (0..50).for_each(|_| track.push(idle.clone()));
        assert_eq!(spans(track.take_unsaved(false)), [1]);
        assert!(track.take_unsaved(false).is_empty());
        [busy, idle.clone(), idle].into_iter().for_each(|sample| track.push(sample));
        assert_eq!(spans(track.take_unsaved(true)), [50, 1]);
    }
}
