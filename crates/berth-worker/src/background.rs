//! What the state machine asks for that takes too long to do under its lock.

use std::sync::Once;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use berth_core::Outcome;
use berth_core::protocol::ToServer;
use berth_core::watch::{Fault, Refusal};
use berth_core::worker::Batch;
use berth_topo::CpuSet;

use crate::bindings;
use crate::failure::{Failure, explain, fatal};
use crate::hub::{Hub, Work};
use crate::launchers::slurm;
use crate::ranks::seating::Seating;
use crate::surroundings::{Surroundings, measure_power};

/// Between tries to set up a seat for which the worker lacks something, and how many there are.
const RETRY: Duration = Duration::from_millis(250);
const MOST_TRIES: usize = 400;

/// Each piece gets a thread of its own, or it might wait for a batch system that hangs.
pub fn run(all: &Receiver<Work>, hub: &Hub, surroundings: &Surroundings, benchmark_cpus: &[CpuSet]) {
    let warned = Once::new();
    let warn_of_time = |trouble: &str| warned.call_once(|| tracing::warn!("{trouble}"));
    let carry_out = |work| match work {
        Work::ReadAllowance => {
            read_allowance(hub, surroundings).iter().for_each(|trouble| warn_of_time(trouble))
        }
        Work::MeasurePower => match measure_power(benchmark_cpus) {
            Some(power) => hub.update(|worker, now| worker.handle_power(power, now)),
            None => fatal("cannot measure the cores' power", &"give it with --power"),
        },
        Work::Seat(batch) => take_seat(hub, &batch),
        Work::Clear(ticket, id) => {
            let fault = hub.node.scratch.clear(id, &hub.node.context);
            hub.update(|worker, now| {
                fault.into_iter().for_each(|fault| worker.handle_fault(ticket, fault, now));
                worker.handle_cleared(ticket, now);
            });
        }
        Work::BindingQuery(query) => {
            let bindings = ToServer::Bindings(Box::new(bindings::now(&hub.node, hub.roll_call(), &query)));
            hub.update(|worker, _| worker.handle_aside(&bindings));
        }
        Work::WarnOfNoDeadline => warn_of_time(
            "no deadline is known here, so tasks start whatever time they need; --lifetime sets one",
        ),
        Work::TellOfShortage(shortage, most) => {
            tracing::warn!(
                "tasks and ranks on {} are kept to {most} at once, for lack of {}",
                berth_host::identity::host(),
                explain(shortage)
            );
        }
        Work::ExplainFailure { ticket, outcome, usage, errors } => {
            let refusal = slurm::refusal(&errors, &hub.node.context.environment);
            hub.update(|worker, now| {
                refusal
                    .into_iter()
                    .for_each(|refusal| worker.handle_fault(ticket, Fault::NotLaunched(refusal), now));
                let outcome =
                    if refusal == Some(Refusal::StepLimit) { Outcome::Interrupted } else { outcome };
                worker.handle_end(ticket, outcome, usage, now);
            });
        }
    };
    std::thread::scope(|scope| {
        for work in all {
            let (carry_out, spare) = (&carry_out, work.clone());
            std::thread::Builder::new()
                .spawn_scoped(scope, move || carry_out(work))
                .map_or_else(|_| carry_out(spare), drop);
        }
    });
}

fn take_seat(hub: &Hub, batch: &Batch) {
    let (ticket, may_go_first) = (batch.first_ticket(), hub.update(|worker, _| worker.speaks_protocol(2)));
    let mut result = Seating::new(&hub.node, batch, may_go_first);
    while let Err(Failure::NotYet) = result {
        std::thread::sleep(RETRY / 10);
        result = Seating::new(&hub.node, batch, may_go_first);
    }
    for _ in 0..MOST_TRIES {
        let Err(Failure::Short(shortage)) = result else { break };
        hub.update(|worker, now| worker.handle_shortage(shortage, hub.started(), now));
        std::thread::sleep(RETRY);
        result = Seating::new(&hub.node, batch, may_go_first);
    }
    let ready = result.map_err(|failure| failure.to_string()).map(|(seating, readiness)| {
        hub.seatings.lock().insert(ticket, seating);
        readiness
    });
    if !hub.update(|worker, now| worker.handle_seated(ticket, ready, now)) {
        hub.seatings.lock().remove(&ticket);
    }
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
