//! What the state machine asks for that takes too long to do under its lock.

use std::sync::mpsc::Receiver;

use berth_topo::CpuSet;

use crate::hub::{self, Hub};
use crate::surroundings::{Surroundings, measure_power};

pub enum Chore {
    ReadAllowance,
    MeasurePower,
    /// A task with an estimate has started although nothing says how much time there is.
    WarnOfNoDeadline,
}

pub fn run(chores: &Receiver<Chore>, hub: &Hub, surroundings: &Surroundings, benchmark_cpus: &[CpuSet]) {
    let mut warned = false;
    std::thread::scope(|scope| {
        for chore in chores {
            let trouble = match chore {
                Chore::ReadAllowance => {
                    let answers = surroundings.ask();
                    let news = surroundings
                        .allowance()
                        .filter(|_| answers.iter().any(|answer| answer.reading.is_ok()));
                    let known = hub.update(|worker, now| {
                        worker.handle_allowance(news, now);
                        worker.allowance()
                    });
                    let then = if known.end_ms.is_some() {
                        "the last deadline holds"
                    } else {
                        "tasks start whatever time they need"
                    };
                    answers.iter().find_map(|answer| {
                        let cause = answer.reading.as_ref().err()?;
                        Some(format!(
                            "cannot learn the time left from {}: {cause}; {then}",
                            answer.allocation.system.name()
                        ))
                    })
                }
                // On a thread of its own, or it would wait for a batch system that hangs.
                Chore::MeasurePower => {
                    let measure = || match measure_power(benchmark_cpus) {
                        Some(power) => hub.update(|worker, now| worker.handle_power(power, now)),
                        None => hub::fail("cannot measure the cores' power", &"give it with --power"),
                    };
                    std::thread::Builder::new().spawn_scoped(scope, measure).map_or_else(|_| measure(), drop);
                    None
                }
                Chore::WarnOfNoDeadline => Some(
                    "no deadline is known here, so tasks start whatever time they need; --lifetime sets one"
                        .into(),
                ),
            };
            if let Some(trouble) = trouble.filter(|_| !std::mem::replace(&mut warned, true)) {
                tracing::warn!("{trouble}");
            }
        }
    });
}
