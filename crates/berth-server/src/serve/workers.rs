//! A worker's connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use berth_core::encode;
use berth_core::job::Job;
use berth_core::protocol::{Lend, ToServer, ToWorker};
use berth_core::server::{Session, WorkerEnd};
use berth_wire::Error;
use berth_wire::frame::MAX_FRAME_BYTES;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Shared;
use super::peer::{Peer, Reader, Writer};

/// A worker says hello as soon as it has connected.
const HELLO_TIME: Duration = Duration::from_secs(30);

pub(super) enum Parcel {
    Lend(Box<Lend>, Arc<Job>),
    Message(ToWorker),
}

/// What is in it is bounded by the worker's loans, and by the time-out on writing.
#[derive(Clone)]
pub(super) struct Outbox(UnboundedSender<Parcel>);

impl Outbox {
    pub fn post(&self, parcel: Parcel) {
        // If the connection has gone, the worker catches up on its next one.
        let _ = self.0.send(parcel);
    }
}

/// Parcels that are posted when this is dropped.
#[derive(Default)]
pub(super) struct Deferred(pub Vec<(Outbox, Parcel)>);

impl Drop for Deferred {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|(outbox, parcel)| outbox.post(parcel));
    }
}

impl Shared {
    pub(super) fn outbox(&self, session: Session) -> Option<Outbox> {
        self.outboxes.lock().get(&session).cloned()
    }

    pub(super) fn worker_died(&self, token: u64) {
        self.tell(|core, now| {
            core.worker_with_token(token)
                .into_iter()
                .for_each(|worker| core.end_worker(worker, WorkerEnd::Died, now))
        });
    }
}

pub(super) async fn converse(shared: Arc<Shared>, Peer { reader, writer, .. }: Peer) {
    static SESSIONS: AtomicU64 = AtomicU64::new(0);
    let session = Session(SESSIONS.fetch_add(1, Ordering::Relaxed));
    let (outbox, parcels) = unbounded_channel();
    shared.outboxes.lock().insert(session, Outbox(outbox.clone()));
    // A failed write does not end the reading: what the worker said last may still be unread.
    let sending = tokio::spawn(send(writer, parcels));
    let Err(error) = receive(&shared, session, reader, Outbox(outbox)).await;
    if matches!(error, Error::Malformed(_) | Error::TooLarge { .. }) {
        tracing::warn!("dropped a worker's connection: {error}");
    }
    tracing::debug!(worker = shared.core().worker_of(session).map(|id| id.0), "disconnected: {error}");
    sending.abort();
    shared.outboxes.lock().remove(&session);
    shared.tell(|core, _| core.handle_disconnected(session));
}

async fn receive(
    shared: &Shared,
    session: Session,
    mut reader: Reader,
    outbox: Outbox,
) -> Result<std::convert::Infallible, Error> {
    let mut silence_limit = HELLO_TIME;
    loop {
        let decode = |frame: &[u8]| {
            let is_admitted =
                |number| shared.tell(|core, _| core.admits_report(session, number, frame.len()));
            ToServer::report_number(frame).is_none_or(is_admitted).then(|| minicbor::decode(frame))
        };
        let receiving = tokio::time::timeout(silence_limit, reader.receive_with(MAX_FRAME_BYTES, decode));
        let Some(message) = receiving.await.map_err(std::io::Error::from)??.transpose()? else { continue };
        match message {
            ToServer::Hello(ref hello) => {
                silence_limit = hello.profile.silence_limit().unwrap_or(Duration::MAX)
            }
            ToServer::Bindings(bindings) => {
                shared.binding_queries.answer(*bindings);
                continue;
            }
            ToServer::Paused => {
                *shared.paused.0.lock() += 1;
                shared.paused.1.notify_all();
            }
            ToServer::Sample(sample, pace) => {
                let worker = shared.core().worker_of(session);
                let due = worker.map(|worker| shared.samples.receive(worker, *sample));
                if let Some(due) = due.filter(|due| *due != pace) {
                    outbox.post(Parcel::Message(ToWorker::Pace(due)));
                }
                continue;
            }
            _ => {}
        }
        if let Some(answer) = shared.tell(|core, now| core.handle_message(session, message, now)) {
            outbox.post(Parcel::Message(answer));
        }
    }
}

async fn send(mut writer: Writer, mut parcels: UnboundedReceiver<Parcel>) -> Result<(), Error> {
    let (mut batch, mut last_job) = (Vec::new(), None);
    while parcels.recv_many(&mut batch, 16).await > 0 {
        let messages = batch.drain(..).map(|parcel| match parcel {
            Parcel::Message(message) => encode(&message),
            Parcel::Lend(mut lend, job) => {
                let id = Some(lend.loan.step.job);
                lend.job = (std::mem::replace(&mut last_job, id) != id).then(|| Job::clone(&job));
                encode(&ToWorker::Lend(lend))
            }
        });
        writer.send(&messages.collect::<Vec<_>>()).await?;
    }
    Ok(())
}
