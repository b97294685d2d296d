//! The worker that ships, less its processes: a task is over when its time has passed.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::{Duration, Instant, SystemTime};

use berth_core::job::{Array, Job, Plan, Program, Step, Template};
use berth_core::protocol::{Profile, Ticket};
use berth_core::time::{Epoch, Overrides};
use berth_core::worker::{Action, Backlog, Setup, Worker};
use berth_core::{Outcome, Usage};
use berth_topo::ids::Inventory;
use berth_topo::{Machine, discover};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::Result;

/// What a real worker keeps in memory of reports that are not acknowledged.
const BACKLOG_BYTES: usize = 4 << 20;

pub fn job() -> Job {
    Job::new("bench", b"/")
}

/// Its tasks take `mean_ms`, give or take a half.
pub fn step(plan: Plan, mean_ms: u64) -> Step {
    let program = Program::new(vec![Template::literal("/bin/true"), Template::literal(mean_ms.to_string())]);
    Step { name: None, array: Array::consecutive(1, plan.count()), product: None, plan, program }
}

fn mean_ms(step: &Step) -> Option<u64> {
    str::from_utf8(step.program.argv.last()?.as_literal()?).ok()?.parse().ok()
}

/// For workers that talk to a real server.
pub fn epoch() -> Result<Epoch> {
    Ok(Epoch { instant: Instant::now(), unix_ms: SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64 })
}

/// Each worker's connection takes a descriptor of this process.
pub fn allow_many_connections() -> Result<()> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?)
}

/// From hwloc's synthetic form.
pub fn machine(shape: &str) -> Result<Machine> {
    Ok(Machine::new(discover::described(shape.as_ref(), &|_| None)?))
}

#[derive(Default)]
pub struct Reports {
    queue: VecDeque<Vec<u8>>,
    bytes: usize,
}

impl Backlog for Reports {
    fn push(&mut self, report: Vec<u8>) {
        self.bytes += report.len();
        self.queue.push_back(report);
    }

    fn get(&mut self, position: usize) -> Option<Vec<u8>> {
        self.queue.get(position).cloned()
    }

    fn pop(&mut self) {
        self.bytes -= self.queue.pop_front().map_or(0, |report| report.len());
    }

    fn is_full(&self) -> bool {
        self.bytes >= BACKLOG_BYTES
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Task {
    ends: Instant,
    ticket: Ticket,
    wall_us: u64,
    cores: u64,
}

pub struct FakeWorker {
    pub worker: Worker<Reports>,
    pub busy_cores: u64,
    tasks: BinaryHeap<Reverse<Task>>,
    random: fastrand::Rng,
}

impl FakeWorker {
    /// It counts as connected.
    pub fn new(machine: &Machine, token: u64, epoch: Epoch) -> Self {
        let profile = Profile {
            token,
            host: format!("n{token}"),
            processes: Vec::new(),
            capacity: machine.capacity(),
            cpus: machine.topology.cpus(),
            lease: Some(Duration::from_secs(900)),
            allocation: None,
            of_run: false,
            slurm_node: None,
            protocol: Some(berth_core::protocol::VERSION),
            inventory: Inventory::of(machine),
        };
        let setup = Setup {
            machine,
            profile,
            idle_timeout: None,
            epoch,
            overrides: Overrides::default(),
            first_guess: None,
        };
        let mut worker = Worker::new(setup, Reports::default());
        worker.handle_connected(berth_core::protocol::VERSION);
        Self { worker, busy_cores: 0, tasks: BinaryHeap::new(), random: fastrand::Rng::with_seed(token) }
    }

    /// Ends the tasks whose time has passed, and starts all that it can.
    pub fn work(&mut self, now: Instant) {
        while let Some(Reverse(Task { ticket, wall_us, cores, .. })) =
            self.tasks.peek().is_some_and(|task| task.0.ends <= now).then(|| self.tasks.pop()).flatten()
        {
            let usage = Usage { wall_us, cpu_us: wall_us * cores, max_rss_bytes: 7 << 20, gpu_busy_us: None };
            self.worker.handle_end(ticket, Outcome::Exited(0), usage, now);
            self.busy_cores -= cores;
        }
        while let Some(action) = self.worker.poll_action(now) {
            if let Action::Launch(launch) = action {
                let mean_us = 1000 * mean_ms(&launch.batch.step).unwrap_or(0);
                let (wall_us, cores) =
                    (self.random.u64(mean_us / 2..=mean_us * 3 / 2), launch.placement.cores.len() as u64);
                let ends = now + Duration::from_micros(wall_us);
                self.tasks.push(Reverse(Task { ends, ticket: launch.ticket, wall_us, cores }));
                self.busy_cores += cores;
            }
        }
    }

    /// When it next has something to do unasked.
    pub fn due(&self) -> Option<Instant> {
        let times = [
            self.tasks.peek().map(|task| task.0.ends),
            self.worker.poll_timeout(),
            self.worker.transmit_due(),
        ];
        times.into_iter().flatten().min()
    }
}
