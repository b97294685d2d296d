//! Asking workers where their tasks are bound at this moment.

use parking_lot::Mutex;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use berth_core::protocol::{BindingQuery, Bindings, ToWorker};
use berth_core::{JobId, WorkerId};
use berth_topo::affinity::Host;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::Shared;
use super::workers::Parcel;

/// Workers for one answer: few enough for a frame, also with thousands of threads on each.
const PAGE: usize = 32;
/// Reading the masks of a full node takes a small part of this.
const ANSWER_TIME: Duration = Duration::from_secs(5);

/// The questions that wait for their answers.
#[derive(Default)]
pub(super) struct OpenQueries {
    serials: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Host>>>,
}

impl OpenQueries {
    pub fn answer(&self, Bindings { serial, host }: Bindings) {
        // The client may have gone.
        if let Some(asker) = self.waiting.lock().remove(&serial) {
            let _ = asker.send(host);
        }
    }
}

pub(super) async fn at(
    shared: &Shared,
    tasks: Option<(JobId, Range<u64>)>,
    from: WorkerId,
) -> Vec<(WorkerId, Option<Host>)> {
    let query = BindingQuery { serial: 0, tasks };
    let workers = shared.core().running(&query);
    let ask = |(worker, session): (WorkerId, Option<_>)| {
        let (serial, (asker, answer)) =
            (shared.binding_queries.serials.fetch_add(1, Ordering::Relaxed), oneshot::channel());
        if let Some(outbox) = session.and_then(|session| shared.outbox(session)) {
            shared.binding_queries.waiting.lock().insert(serial, asker);
            outbox.post(Parcel::Message(ToWorker::BindingQuery(BindingQuery { serial, ..query.clone() })));
        }
        (worker, serial, answer)
    };
    let asked: Vec<_> =
        workers.into_iter().filter(|(worker, _)| *worker >= from).take(PAGE).map(ask).collect();
    let (deadline, mut answers) = (Instant::now() + ANSWER_TIME, Vec::new());
    for (worker, serial, answer) in asked {
        answers.push((worker, timeout_at(deadline, answer).await.ok().and_then(Result::ok)));
        shared.binding_queries.waiting.lock().remove(&serial);
    }
    answers
}
