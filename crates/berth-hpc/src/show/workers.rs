//! Workers that were found sick.

use berth_core::WorkerId;
use berth_core::server::WorkerRecord;
use berth_wire::api::WorkerSummary;

/// Of a worker that is sick and still there.
pub fn sickness(id: WorkerId, record: &WorkerRecord) -> Option<String> {
    let sickness = record.sickness.as_ref().filter(|_| record.end.is_none() && record.leaving.is_none())?;
    Some(format!(
        "worker {id} on {} {sickness}; they run again elsewhere, and `berth worker resume {id}` lifts this",
        record.profile.host
    ))
}

pub fn warn_of_sick(workers: &[WorkerSummary]) {
    workers
        .iter()
        .filter_map(|worker| sickness(worker.id, &worker.record))
        .for_each(|text| super::warning(&text));
}
