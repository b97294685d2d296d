//! The worker that ships, less its processes: a task is over when its time has passed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use berth_core::job::{Array, Job, Plan, Program, Step, Template};
use berth_core::protocol::{Profile, Ticket};
use berth_core::time::{Allowance, Epoch, Overrides};
use berth_core::worker::{Action, Backlog, Launch, Setup, Worker};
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

/// How a worker differs from one that stays for ever and is given the tasks of [`step`].
#[derive(Clone, Default)]
pub struct Circumstances {
    /// What `--lifetime` or a batch system grants it.
    pub allowance: Option<Allowance>,
    pub allocation: Option<String>,
    pub of_run: bool,
    /// Of the tasks of its one job, by index.
    pub durations: Option<Arc<[Duration]>>,
}

struct Task {
    started: Instant,
    cores: u64,
}

pub struct FakeWorker {
    pub worker: Worker<Reports>,
    pub busy_cores: u64,
    /// The core-time of the tasks that ran to their end.
    pub finished: Duration,
    pub exited: Option<Instant>,
    /// By when they end.
    tasks: BTreeMap<(Instant, Ticket), Task>,
    circumstances: Circumstances,
    random: fastrand::Rng,
}

impl FakeWorker {
    /// It counts as connected.
    pub fn new(machine: &Machine, token: u64, epoch: Epoch) -> Self {
        Self::under(Circumstances::default(), machine, token, epoch)
    }

    pub fn under(circumstances: Circumstances, machine: &Machine, token: u64, epoch: Epoch) -> Self {
        let profile = Profile {
            cgroup: None,
            token,
            host: format!("n{token}"),
            processes: Vec::new(),
            capacity: machine.capacity(),
            cpus: machine.topology.cpus(),
            lease: Some(Duration::from_secs(900)),
            allocation: circumstances.allocation.clone(),
            of_run: circumstances.of_run,
            slurm_node: None,
            protocol: Some(berth_core::protocol::VERSION),
            inventory: Inventory::of(machine),
        };
        let (stated, first_guess) = match circumstances.allocation {
            Some(_) => (None, Some(circumstances.allowance.unwrap_or_default())),
            None => (circumstances.allowance, None),
        };
        let overrides = Overrides { stated: stated.unwrap_or_default(), ..Overrides::default() };
        let setup = Setup { machine, profile, idle_timeout: None, epoch, overrides, first_guess };
        let mut worker = Worker::new(setup, Reports::default());
        worker.handle_connected(berth_core::protocol::VERSION);
        Self {
            worker,
            busy_cores: 0,
            finished: Duration::ZERO,
            exited: None,
            tasks: BTreeMap::new(),
            circumstances,
            random: fastrand::Rng::with_seed(token),
        }
    }

    /// Ends the tasks whose time has passed, and starts all that it can.
    pub fn work(&mut self, now: Instant) {
        while let Some(due) = self.tasks.first_entry().filter(|first| first.key().0 <= now) {
            let ((ends, ticket), task) = due.remove_entry();
            self.finished += (ends - task.started) * task.cores as u32;
            self.end(ticket, ends - task.started, task.cores, Outcome::Exited(0), now);
        }
        while let Some(action) = self.worker.poll_action(now) {
            match action {
                Action::Launch(launch) => {
                    let (wall, cores) = (self.duration(&launch), launch.placement.cores.len() as u64);
                    self.tasks.insert((now + wall, launch.ticket), Task { started: now, cores });
                    self.busy_cores += cores;
                }
                // Like `sleep`, it needs no grace.
                Action::End { ticket, outcome, .. } => {
                    let found = self.tasks.extract_if(.., |(_, other), _| *other == ticket).next();
                    if let Some((_, task)) = found {
                        self.end(ticket, now - task.started, task.cores, outcome, now);
                    }
                }
                Action::ReadAllowance => {
                    self.worker.handle_allowance(Some(self.circumstances.allowance.unwrap_or_default()), now);
                }
                _ => {}
            }
        }
        self.exited = self.exited.or(self.worker.poll_exit().map(|_| now));
    }

    fn duration(&mut self, launch: &Launch) -> Duration {
        if let Some(durations) = &self.circumstances.durations {
            return durations[launch.ticket.index as usize];
        }
        let mean_us = 1000 * mean_ms(&launch.batch.step).unwrap_or(0);
        Duration::from_micros(self.random.u64(mean_us / 2..=mean_us * 3 / 2))
    }

    fn end(&mut self, ticket: Ticket, wall: Duration, cores: u64, outcome: Outcome, now: Instant) {
        let wall_us = wall.as_micros() as u64;
        let usage = Usage { wall_us, cpu_us: wall_us * cores, max_rss_bytes: 7 << 20, gpu_busy_us: None };
        self.worker.handle_end(ticket, outcome, usage, now);
        self.busy_cores -= cores;
    }

    /// When it next has something to do unasked.
    pub fn due(&self) -> Option<Instant> {
        let times = [
            self.tasks.first_key_value().map(|((ends, _), _)| *ends),
            self.worker.poll_timeout(),
            self.worker.transmit_due(),
        ];
        times.into_iter().flatten().min()
    }
}
