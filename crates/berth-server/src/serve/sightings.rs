//! Noting when workers were last seen. A server that is killed records no end for them, and a lost
//! worker is given up only after its lease, which would both count as time that was there to use.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::WorkerId;
use berth_wire::ledger::Stay;

use super::Shared;
use crate::unix_ms;

/// How exactly the end of a lost worker is known while the server lives.
const LOOK: Duration = Duration::from_secs(1);
/// Notes get rarer as the workers get older, so a killed server misses at most this part of a stay.
const AGE_PER_PAUSE: u32 = 50;
/// An idle server costs a shared file system one small write in this time.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

fn connected(shared: &Shared) -> BTreeSet<WorkerId> {
    shared.core().workers().filter(|worker| worker.is_connected()).map(|worker| worker.id).collect()
}

pub(super) async fn keep(shared: Arc<Shared>) {
    let (mut before, mut before_ms) = (BTreeSet::new(), 0);
    let (mut last_arrival, mut last_note) = (Instant::now(), Instant::now());
    loop {
        tokio::time::sleep(LOOK).await;
        let (here, now_ms) = (connected(&shared), unix_ms());
        let mut sightings: Vec<_> = before.difference(&here).map(|worker| (*worker, before_ms)).collect();
        if !here.is_subset(&before) {
            last_arrival = Instant::now();
        }
        if last_note.elapsed() >= (last_arrival.elapsed() / AGE_PER_PAUSE).min(LONGEST_PAUSE) {
            last_note = Instant::now();
            sightings.extend(here.iter().map(|worker| (*worker, now_ms)));
        }
        (before, before_ms) = (here, now_ms);
        if !sightings.is_empty() {
            // It is for the committer to report a store that cannot be written.
            let _ = shared.with_store(move |store| store.note_sightings(&sightings)).await;
        }
    }
}

pub(super) fn bring_up_to_date(shared: &Shared, stays: &mut [Stay]) {
    let (here, now_ms) = (connected(shared), unix_ms());
    stays.iter_mut().filter(|stay| here.contains(&stay.worker)).for_each(|stay| stay.unix_ms.end = now_ms);
}
