//! What the state machine asks for that takes too long to do under its lock.

use std::sync::mpsc::Receiver;
use std::sync::{Arc, Once};

use berth_core::protocol::{Look, ToServer};
use berth_core::worker::Batch;
use berth_topo::CpuSet;

use crate::hub::{self, Hub};
use crate::mpi::door;
use crate::surroundings::{Surroundings, measure_power};

#[derive(Clone)]
pub enum Chore {
    ReadAllowance,
    MeasurePower,
    SetUpDoor(Arc<Batch>),
    Look(Look),
    /// A task with an estimate has started although nothing says how much time there is.
    WarnOfNoDeadline,
}

/// Each gets a thread of its own, or it might wait for a batch system that hangs.
pub fn run(chores: &Receiver<Chore>, hub: &Hub, surroundings: &Surroundings, benchmark_cpus: &[CpuSet]) {
    let warned = Once::new();
    let work = |chore| {
        let trouble = match chore {
            Chore::ReadAllowance => read_allowance(hub, surroundings),
            Chore::MeasurePower => match measure_power(benchmark_cpus) {
                Some(power) => return hub.update(|worker, now| worker.handle_power(power, now)),
                None => hub::fail("cannot measure the cores' power", &"give it with --power"),
            },
            Chore::SetUpDoor(batch) => return door::set_up(hub, &batch),
            Chore::Look(look) => {
                let sight = ToServer::Sight(Box::new(crate::sight::now(hub, &look)));
                return hub.update(|worker, _| worker.handle_aside(&sight));
            }
            Chore::WarnOfNoDeadline => Some(
                "no deadline is known here, so tasks start whatever time they need; --lifetime sets one"
                    .into(),
            ),
        };
        trouble.into_iter().for_each(|trouble| warned.call_once(|| tracing::warn!("{trouble}")));
    };
    std::thread::scope(|scope| {
        for chore in chores {
            let (work, spare) = (&work, chore.clone());
            std::thread::Builder::new()
                .spawn_scoped(scope, move || work(chore))
                .map_or_else(|_| work(spare), drop);
        }
    });
}

/// Gives what went wrong.
fn read_allowance(hub: &Hub, surroundings: &Surroundings) -> Option<String> {
    let answers = surroundings.ask();
    let news = surroundings.allowance().filter(|_| answers.iter().any(|answer| answer.reading.is_ok()));
    let (known, has_ended) = hub.update(|worker, now| {
        worker.handle_allowance(news, now);
        (worker.allowance(), worker.poll_exit().is_some())
    });
    let then = if known.end_ms.is_some() {
        "the last deadline holds"
    } else {
        "tasks start whatever time they need"
    };
    // A worker that ends kills the command that it was waiting for.
    answers.iter().filter(|_| !has_ended).find_map(|answer| {
        let cause = answer.reading.as_ref().err()?;
        Some(format!("cannot learn the time left from {}: {cause}; {then}", answer.allocation.system.name()))
    })
}
