//! The part of a launch that a worker's lanes cannot do side by side: its state machine, which is behind one lock.

use std::time::{Duration, Instant};

use berth_core::job::Plan;
use berth_core::protocol::{Lend, Loan, ToServer, ToWorker};
use berth_core::{JobId, LoanId, StepId, Tries, WorkerId};

use crate::Result;
use crate::fake_worker::{self, FakeWorker};
use crate::measure::{thread_cpu_time, us};
use crate::table::{Row, Table, Target};
use crate::workspace::Workspace;

/// Each task ends by itself, and its cores go to the next. Reports are encoded, and acknowledged at once.
pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let (count, machine) = (workspace.size(1_000_000), fake_worker::machine("pack:2 numa:4 core:16 pu:1")?);
    let (mut fake, mut now) = (FakeWorker::new(&machine, 1, fake_worker::epoch()?), Instant::now());
    let loan = Loan {
        id: LoanId(1),
        step: StepId { job: JobId(1), position: 0 },
        indexes: 0..count,
        tries: Tries::default(),
        quota: None,
        fails_left: None,
        has_turn: false,
        guess: None,
        seat: None,
        revision: 0,
        predicted: None,
        is_ahead: false,
    };
    let (job, step) = (Some(fake_worker::job()), fake_worker::step(Plan::new(0..count), 2));
    fake.worker.poll_transmit(now);
    fake.worker.handle_message(ToWorker::Welcome(WorkerId(1)), now);
    fake.worker.handle_message(ToWorker::Lend(Box::new(Lend { loan, job, step, entries: None })), now);
    let start = thread_cpu_time()?;
    fake.work(now);
    while fake.busy_cores > 0 {
        now = fake.due().unwrap_or(now).max(now + Duration::from_nanos(1));
        fake.work(now);
        while let Some(message) = fake.worker.poll_transmit(now) {
            let number = ToServer::report_number(&message);
            number.into_iter().for_each(|number| fake.worker.handle_message(ToWorker::Ack(number), now));
        }
    }
    let each_us = us(thread_cpu_time()? - start) / count as f64;
    table.add(Row::new("A worker of 128 cores: time under its lock, per task", each_us, "µs"));
    let ceiling = Row::new("… the ceiling that follows", 1e6 / each_us, "tasks a second");
    table.add(ceiling.target(Target::AtLeast(50_000.0)));
    Ok(())
}
