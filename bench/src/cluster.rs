//! The state machines that ship, on a simulated clock, network and disk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::{Duration, Instant};

use berth_core::job::{Outline, Plan, Step};
use berth_core::protocol::{Lend, ToServer, ToWorker};
use berth_core::server::{Commit, OpenJob, Outgoing, Saved, Server, Session};
use berth_core::time::Epoch;
use berth_core::{JobId, State};
use berth_topo::{Amount, Request, Want};

use crate::Result;
use crate::fake_worker::{self, FakeWorker};
use crate::measure::{ms, thread_cpu_time};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::Workspace;

const SHAPE: &str = "pack:2 numa:4(memory=64GiB) core:16 pu:1";
const CORES: u64 = 128;
/// The clock's step, and the time that a message takes.
const LATENCY: Duration = Duration::from_millis(1);
const COMMIT_TIME: Duration = Duration::from_millis(10);

/// A job: cores, GiB, priority, mean seconds, and tasks for each worker.
type Kind = (u64, u64, i32, u64, u64);

/// All submitted at once, in this order.
const MIX: [Kind; 8] = [
    (64, 128, 1, 30, 2),
    (4, 8, 0, 12, 80),
    (16, 64, 0, 60, 8),
    (CORES, 0, 0, 20, 1),
    (24, 48, 0, 24, 10),
    (8, 32, 0, 18, 30),
    (2, 4, 0, 40, 60),
    (1, 2, 0, 30, 200),
];

pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let workers = workspace.size(10_000);
    let (tenth, whole) = (Cluster::new(workers / 10, &MIX)?.run()?, Cluster::new(workers, &MIX)?.run()?);
    let what = format!(
        "Simulated, {} workers × {CORES} cores, mixed requests: cores busy while work waits",
        grouped(workers)
    );
    table.add(Row::new(what, whole.0, "%").target(Target::AtLeast(98.0)).tenth(tenth.0));
    table.add(
        Row::new("… the longest scheduling step", whole.1, "ms").target(Target::AtMost(50.0)).tenth(tenth.1),
    );
    // Shows what is owed to nodes that must drain.
    let narrower: Vec<Kind> = MIX.into_iter().filter(|(cores, ..)| *cores < CORES).collect();
    let what =
        format!("… cores busy without the job that needs whole nodes, on {} workers", grouped(workers / 10));
    table.add(Row::new(what, Cluster::new(workers / 10, &narrower)?.run()?.0, "%"));
    Ok(())
}

struct Cluster {
    now: Instant,
    server: Server,
    /// A worker's position is also its session.
    workers: Vec<FakeWorker>,
    /// Each worker's next alarm, and all alarms in order. One that has been replaced is passed over.
    alarms: Vec<Option<Instant>>,
    agenda: BinaryHeap<Reverse<(Instant, usize)>>,
    up: Vec<(Session, ToServer)>,
    down: Vec<(Session, ToWorker)>,
    committing: Option<(Instant, Commit)>,
    /// The one step of each job.
    steps: Vec<Step>,
    busy_cores: u64,
    longest_step: Duration,
}

impl Cluster {
    fn new(count: u64, mix: &[Kind]) -> Result<Self> {
        let (machine, now) = (fake_worker::machine(SHAPE)?, Instant::now());
        let epoch = Epoch { instant: now, unix_ms: 1 << 40 };
        let steps = mix.iter().map(|&(cores, gib, priority, seconds, tasks)| {
            let request = Request {
                cores: Want::Exactly(Amount::units(cores)),
                memory_bytes: Want::Exactly(gib << 30),
                ..Request::default()
            };
            fake_worker::step(
                Plan { requests: vec![request], priority, ..Plan::new(0..tasks * count) },
                seconds * 1000,
            )
        });
        // Workers do not all start in one instant, so neither do their pings come in one.
        let joins = |position| now + Duration::from_secs(5) * position as u32 / count as u32;
        Ok(Self {
            now,
            server: Server::new(Saved::default(), epoch),
            workers: (1..=count).map(|token| FakeWorker::new(&machine, token, epoch)).collect(),
            alarms: (0..count as usize).map(|position| Some(joins(position))).collect(),
            agenda: (0..count as usize).map(|position| Reverse((joins(position), position))).collect(),
            up: Vec::new(),
            down: Vec::new(),
            committing: None,
            steps: steps.collect(),
            busy_cores: 0,
            longest_step: Duration::ZERO,
        })
    }

    /// Gives the percentage of cores that were busy from the submission until the last task started,
    /// and the milliseconds of the longest step.
    fn run(mut self) -> Result<(f64, f64)> {
        while self.server.workers().count() < self.workers.len() {
            self.advance()?;
        }
        for (step, id) in self.steps.iter().zip(1..) {
            self.server.add_job(&OpenJob::new(JobId(id), &fake_worker::job(), Outline::of([step])?));
        }
        let (mut busy, mut all) = (0, 0);
        while self.server.counts()[State::Waiting] > 0 {
            self.advance()?;
            (busy, all) = (busy + self.busy_cores, all + self.workers.len() as u64 * CORES);
        }
        while self.server.counts().unfinished() > 0 {
            self.advance()?;
        }
        Ok((100.0 * busy as f64 / all as f64, ms(self.longest_step)))
    }

    fn advance(&mut self) -> Result<()> {
        self.now += LATENCY;
        let (now, up) = (self.now, std::mem::take(&mut self.up));
        for (Session(position), message) in std::mem::take(&mut self.down) {
            self.workers[position as usize].worker.handle_message(message, now);
            self.drive(position as usize)?;
        }
        while let Some(&Reverse((due, position))) = self.agenda.peek().filter(|alarm| alarm.0.0 <= now) {
            self.agenda.pop();
            if self.alarms[position].take_if(|alarm| *alarm == due).is_some() {
                self.drive(position)?;
            }
        }
        for (session, message) in up {
            self.down
                .extend(self.server.handle_message(session, message, now).map(|answer| (session, answer)));
        }
        if let Some((_, commit)) = self.committing.take_if(|(done, _)| *done <= now) {
            self.server.handle_committed();
            self.down.extend(commit.messages.into_iter().map(|(session, outgoing)| match outgoing {
                Outgoing::Message(message) => (session, message),
                Outgoing::Loan(loan) => {
                    let step = self.steps[loan.step.job.0 as usize - 1].clone();
                    (
                        session,
                        ToWorker::Lend(Box::new(Lend {
                            loan,
                            job: Some(fake_worker::job()),
                            step,
                            entries: None,
                        })),
                    )
                }
            }));
        }
        if self.committing.is_some() {
            return Ok(());
        }
        // By CPU time, which other programs on this machine do not stretch.
        let start = thread_cpu_time()?;
        self.server.handle_timeout(now);
        if let Some(commit) = self.server.poll_commit(now) {
            self.committing = Some((now + COMMIT_TIME, commit));
        }
        self.longest_step = self.longest_step.max(thread_cpu_time()? - start);
        Ok(())
    }

    fn drive(&mut self, position: usize) -> Result<()> {
        let fake_worker = &mut self.workers[position];
        self.busy_cores -= fake_worker.busy_cores;
        fake_worker.work(self.now);
        self.busy_cores += fake_worker.busy_cores;
        while let Some(frame) = fake_worker.worker.poll_transmit(self.now) {
            self.up.push((Session(position as u64), minicbor::decode(&frame)?));
        }
        let due = fake_worker.due().map(|due| due.max(self.now + LATENCY));
        if std::mem::replace(&mut self.alarms[position], due) != due {
            self.agenda.extend(due.map(|due| Reverse((due, position))));
        }
        Ok(())
    }
}
