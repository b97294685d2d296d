//! The state machine behind its lock, and the waking of the threads that serve it.
//!
//! Whichever thread brings an event also takes the decisions that follow. So the lane that reaps a
//! task places the next one itself, and as a rule no other thread wakes for it.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Sender, SyncSender};
use std::time::{Duration, Instant};

use berth_core::protocol::{BindingQuery, Ticket};
use berth_core::time::Allowance;
use berth_core::worker::{Action, Batch, Exit, Setup, Shortage, Worker};
use berth_core::{AttemptId, Outcome, Usage};
use berth_topo::{Cpu, CpuSet};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::backlog::SpillingBacklog;
use crate::cut_off::CutOffWatch;
use crate::node::Node;
use crate::prepare::files::path;
use crate::ranks::seating::Seating;
use crate::task::Presence;

/// How often orphans that have exited are reaped, and a full backlog is asked whether it may spill.
const HOUSEKEEPING: Duration = Duration::from_millis(500);

/// A lane that takes longer to answer is starved of CPU time.
const ROLL_CALL: Duration = Duration::from_secs(2);

pub type StateMachine = Worker<SpillingBacklog>;

/// What takes too long to do under the lock, or in a lane.
#[derive(Clone)]
pub enum Work {
    ReadAllowance,
    MeasurePower,
    Seat(Arc<Batch>),
    Clear(Ticket, AttemptId),
    BindingQuery(BindingQuery),
    /// A task with an estimate has started although nothing says how much time there is.
    WarnOfNoDeadline,
    TellOfShortage(Shortage, usize),
    /// Find out whether Slurm is why a launcher has failed, and then report its end.
    ExplainFailure {
        ticket: Ticket,
        outcome: Outcome,
        usage: Usage,
        errors: Vec<u8>,
    },
}

/// What the sampler is asked for.
pub enum Wish {
    /// Send a sample only this often, as the mean of the rounds between.
    Pace(Duration),
    Now,
    /// A task with `--mem auto` has started.
    Glance,
}

struct State {
    worker: StateMachine,
    inboxes: Vec<VecDeque<Action>>,
    /// For each lane, who waits to hear which tasks it has.
    roll_calls: Vec<Vec<Sender<Vec<Presence>>>>,
    /// The lane of each running task.
    lanes: HashMap<Ticket, usize>,
    congested: bool,
    has_seen_estimate: bool,
    /// Whether the sampler knows that tasks have `--mem auto`.
    is_sampler_alert: bool,
    /// The connection that may send.
    connection: u64,
    /// When the sending thread and the timekeeper will wake by themselves.
    sender_alarm: Option<Instant>,
    timer_alarm: Instant,
}

pub struct Hub {
    state: Mutex<State>,
    sender_wake: Condvar,
    timer_wake: Condvar,
    pub lane_wakes: Vec<EventFd>,
    lane_of_cpu: HashMap<Cpu, usize>,
    background: Sender<Work>,
    pub sampler: SyncSender<Wish>,
    /// Of the seats that are taken and whose gangs have not gone.
    pub seatings: Mutex<HashMap<Ticket, Seating>>,
    /// How many tasks have processes.
    started: AtomicUsize,
    pub node: Arc<Node>,
    pub cut_offs: CutOffWatch,
}

/// What a lane learns when it has brought its events.
pub struct Mail {
    pub actions: VecDeque<Action>,
    pub roll_calls: Vec<Sender<Vec<Presence>>>,
    pub congested: bool,
}

impl Hub {
    pub fn new(
        setup: Setup,
        node: Node,
        lanes: &[CpuSet],
        background: Sender<Work>,
        sampler: SyncSender<Wish>,
    ) -> io::Result<Self> {
        let (now, backlog) = (Instant::now(), SpillingBacklog::new(setup.profile.lease.is_some()));
        let cut_offs = CutOffWatch::new(setup.profile.allocation.is_some())?;
        let state = State {
            worker: Worker::new(setup, backlog),
            inboxes: lanes.iter().map(|_| VecDeque::new()).collect(),
            roll_calls: vec![Vec::new(); lanes.len()],
            lanes: HashMap::new(),
            congested: false,
            has_seen_estimate: false,
            is_sampler_alert: false,
            connection: 0,
            sender_alarm: None,
            timer_alarm: now,
        };
        Ok(Self {
            state: Mutex::new(state),
            sender_wake: Condvar::new(),
            timer_wake: Condvar::new(),
            lane_wakes: lanes
                .iter()
                .map(|_| EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK))
                .collect::<Result<_, _>>()?,
            lane_of_cpu: lanes
                .iter()
                .enumerate()
                .flat_map(|(lane, cpus)| cpus.iter().map(move |cpu| (cpu, lane)))
                .collect(),
            background,
            sampler,
            seatings: Mutex::default(),
            started: AtomicUsize::new(0),
            node: Arc::new(node),
            cut_offs,
        })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn ask_for(&self, work: Work) {
        // Its thread lives as long as the process.
        let _ = self.background.send(work);
    }

    pub fn note_started(&self) {
        self.started.fetch_add(1, Ordering::Relaxed);
    }

    pub fn note_ended(&self) {
        self.started.fetch_sub(1, Ordering::Relaxed);
    }

    pub fn started(&self) -> usize {
        self.started.load(Ordering::Relaxed)
    }

    pub fn wake_lanes(&self) {
        self.lane_wakes.iter().for_each(|wake| _ = wake.write(1));
    }

    /// The running tasks. Asking the lanes for them costs a launch nothing.
    pub fn roll_call(&self) -> Vec<Presence> {
        let (sender, answers) = std::sync::mpsc::channel();
        self.lock().roll_calls.iter_mut().for_each(|waiting| waiting.push(sender.clone()));
        self.wake_lanes();
        drop(sender);
        std::iter::from_fn(|| answers.recv_timeout(ROLL_CALL).ok()).flatten().collect()
    }

    /// Whether any task has `--mem auto`, and the tasks whose memory is to be read now.
    pub fn memory_to_read(&self) -> (bool, Vec<Ticket>) {
        let mut state = self.lock();
        state.is_sampler_alert = state.worker.learns_memory();
        (state.is_sampler_alert, state.worker.memory_to_read(Instant::now()))
    }

    pub fn update<T>(&self, change: impl FnOnce(&mut StateMachine, Instant) -> T) -> T {
        let (mut state, now) = (self.lock(), Instant::now());
        let result = change(&mut state.worker, now);
        self.dispatch(&mut state, None, now);
        result
    }

    /// As [`Self::update`], from a lane, which takes its own actions along.
    pub fn exchange(
        &self,
        lane: usize,
        ended: Option<Ticket>,
        change: impl FnOnce(&mut StateMachine, Instant),
    ) -> Mail {
        let (mut state, now) = (self.lock(), Instant::now());
        change(&mut state.worker, now);
        ended.and_then(|ticket| state.lanes.remove(&ticket));
        self.dispatch(&mut state, Some(lane), now);
        let (actions, roll_calls) =
            (std::mem::take(&mut state.inboxes[lane]), std::mem::take(&mut state.roll_calls[lane]));
        Mail { actions, roll_calls, congested: state.congested }
    }

    fn dispatch(&self, state: &mut State, awake: Option<usize>, now: Instant) {
        let wake = |lane: usize| {
            if awake != Some(lane) {
                // It fails only when the counter is full, and then the lane wakes anyway.
                let _ = self.lane_wakes[lane].write(1);
            }
        };
        while let Some(action) = state.worker.poll_action(now) {
            let ask = |work| {
                self.ask_for(work);
                None
            };
            let lane = match &action {
                Action::ReadAllowance => ask(Work::ReadAllowance),
                Action::MeasurePower => ask(Work::MeasurePower),
                Action::TellOfShortage(shortage, most) => ask(Work::TellOfShortage(*shortage, *most)),
                Action::Seat(batch) => ask(Work::Seat(batch.clone())),
                Action::Clear(ticket, id) => ask(Work::Clear(*ticket, *id)),
                Action::Unseat(ticket) => self.seatings.lock().remove(ticket).and(None),
                Action::Launch(launch) => {
                    if launch.batch.step.plan.timing.has_estimate()
                        && !std::mem::replace(&mut state.has_seen_estimate, true)
                    {
                        let Allowance { end_ms, is_unlimited, cpu_limit, .. } = state.worker.allowance();
                        (end_ms.is_none() && cpu_limit.is_none() && !is_unlimited)
                            .then(|| ask(Work::WarnOfNoDeadline));
                    }
                    if launch.batch.step.plan.learns_memory() && !state.is_sampler_alert {
                        state.is_sampler_alert = self.sampler.try_send(Wish::Glance).is_ok();
                    }
                    let cpu =
                        launch.placement.cores.first().and_then(CpuSet::first).filter(|_| self.node.binds);
                    let beside = cpu.and_then(|cpu| self.lane_of_cpu.get(&cpu).copied());
                    let lane = beside.or(awake).unwrap_or(state.lanes.len() % state.inboxes.len());
                    Some(*state.lanes.entry(launch.ticket).or_insert(lane))
                }
                Action::End { ticket, .. }
                | Action::Warn { ticket, .. }
                | Action::AllRanksGone(ticket)
                | Action::Pause(ticket, _) => state.lanes.get(ticket).copied(),
            };
            let Some(lane) = lane else { continue };
            if state.inboxes[lane].is_empty() {
                wake(lane);
            }
            state.inboxes[lane].push_back(action);
        }
        if std::mem::replace(&mut state.congested, state.worker.is_congested()) && !state.congested {
            (0..state.inboxes.len()).for_each(wake);
        }
        if let Some(due) =
            state.worker.transmit_due().filter(|due| state.sender_alarm.is_none_or(|alarm| *due < alarm))
        {
            state.sender_alarm = Some(due);
            self.sender_wake.notify_all();
        }
        if state.worker.poll_exit().is_some()
            || state.worker.poll_timeout().is_some_and(|due| due < state.timer_alarm)
        {
            self.timer_wake.notify_one();
        }
    }

    /// Starts a connection that speaks this protocol, or ends one. Gives the number under which it may send.
    pub fn set_connected(&self, protocol: Option<u16>) -> u64 {
        let mut state = self.lock();
        state.connection += 1;
        match protocol {
            Some(protocol) => state.worker.handle_connected(protocol),
            None => state.worker.handle_disconnected(),
        }
        self.sender_wake.notify_all();
        state.connection
    }

    /// Waits for the next message to send. `None` once the connection has ended.
    pub fn next_transmit(&self, connection: u64) -> Option<Vec<u8>> {
        let mut state = self.lock();
        while state.connection == connection {
            let now = Instant::now();
            if let Some(message) = state.worker.poll_transmit(now) {
                return Some(message);
            }
            state.sender_alarm = state.worker.transmit_due();
            let wait = state.sender_alarm.map_or(Duration::MAX, |alarm| alarm.saturating_duration_since(now));
            self.sender_wake.wait_for(&mut state, wait);
        }
        None
    }

    /// Serves the state machine's timers until it is done.
    pub fn keep_time(&self) -> Exit {
        loop {
            self.node.interpreters.tidy(|| self.lock().worker.unused_memory_bytes(), &self.node.orphans);
            self.node.orphans.tidy();
            self.node.scratch.tidy(&self.node.context);
            self.node
                .context
                .results_folder
                .iter()
                .for_each(|folder| _ = crate::results::create(path(folder)));
            self.node.oom_kills.look(Instant::now());
            let (mut state, now) = (self.lock(), Instant::now());
            state.worker.handle_timeout(now);
            self.dispatch(&mut state, None, now);
            if let Some(exit) = state.worker.poll_exit() {
                return exit;
            }
            state.timer_alarm =
                state.worker.poll_timeout().into_iter().fold(now + HOUSEKEEPING, Instant::min);
            let wait = state.timer_alarm.saturating_duration_since(now);
            self.timer_wake.wait_for(&mut state, wait);
        }
    }
}
