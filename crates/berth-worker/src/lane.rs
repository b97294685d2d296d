//! A lane is a permanent thread that starts and watches the tasks of a few cores.
//!
//! Permanent, because a parent-death signal fires when the spawning *thread* ends. Several, because
//! a `vfork` holds its thread until the `exec`. Bound to its cores, because a child that starts on
//! the CPU where it will run need not be moved there.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::protocol::{Stream, Ticket};
use berth_core::worker::{Action, Launch};
use berth_core::{Outcome, Usage};
use berth_topo::{CpuSet, Machine, discover};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::hub::{self, Hub, StateMachine};
use crate::prepare::Preparer;
use crate::process::spawn::Stack;
use crate::process::sys;
use crate::task::Task;

/// More lanes than this mostly wait for each other in the kernel.
const MAX_LANES: usize = 16;
/// A pipe's default capacity.
const READ_BYTES: usize = 64 << 10;
/// Enough to empty the largest pipe that a task can make. Only a process that is not the task's can
/// keep it full for longer.
const LAST_READS: usize = 32;

/// After a task that was this brief and did not fill a pipe, the next one's pipes are not watched
/// for as long. Closing them would wake the lane just before the exit does, and that second wake-up
/// is a large part of what a brief task costs.
const BRIEF: Duration = Duration::from_millis(5);

/// An epoll key is a task's slot and one of these, or [`WAKE`].
const SOURCES: u64 = 3;
const EXIT: u64 = 2;
const WAKE: u64 = u64::MAX;

/// The CPUs of each lane, all on this machine even if the one managed is only described.
pub fn plan(machine: &Machine) -> io::Result<Vec<CpuSet>> {
    let cores = match machine.described {
        true => Machine::new(discover::this_machine(&|_| None).map_err(io::Error::other)?).cores(),
        false => machine.cores(),
    };
    let lanes = cores.chunks(cores.len().div_ceil(MAX_LANES).max(1));
    Ok(lanes.map(|cores| cores.iter().flat_map(|core| core.cpus.iter()).collect()).collect())
}

pub struct Lane {
    hub: Arc<Hub>,
    index: usize,
    /// The thread's mask, which a child inherits.
    cpus: CpuSet,
    epoll: Epoll,
    tasks: Vec<Option<Task>>,
    actions: VecDeque<Action>,
    congested: bool,
    /// Pipes that are not watched until this time has come and the backlog has room.
    paused: Vec<(usize, Stream, Instant)>,
    last_was_brief: bool,
    preparer: Preparer,
    stack: Stack,
    buffer: Vec<u8>,
}

impl Lane {
    pub fn new(hub: Arc<Hub>, index: usize, cpus: CpuSet) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&hub.lane_wakes[index], EpollEvent::new(EpollFlags::EPOLLIN, WAKE))?;
        Ok(Self {
            hub,
            index,
            cpus,
            epoll,
            tasks: Vec::new(),
            actions: VecDeque::new(),
            congested: false,
            paused: Vec::new(),
            last_was_brief: false,
            preparer: Preparer::default(),
            stack: Stack::new(),
            buffer: vec![0; READ_BYTES],
        })
    }

    pub fn run(mut self) {
        if sys::set_affinity(&self.cpus).is_err() {
            // No task's mask equals this, so each sets its own and reports what is wrong.
            self.cpus = CpuSet::default();
        }
        loop {
            if let Err(error) = self.turn() {
                hub::fail("cannot watch tasks", &error);
            }
        }
    }

    fn turn(&mut self) -> io::Result<()> {
        for _ in 0..self.actions.len() {
            match self.actions.pop_front() {
                Some(Action::Launch(launch)) => self.launch(Arc::new(launch))?,
                Some(Action::End { ticket, outcome, grace }) => {
                    let task = self.tasks.iter_mut().flatten().find(|task| task.ticket == ticket);
                    task.into_iter().for_each(|task| task.end(outcome.clone(), grace));
                }
                Some(Action::Warn { ticket, signal }) => {
                    let task = self.tasks.iter().flatten().find(|task| task.ticket == ticket);
                    task.into_iter().for_each(|task| task.warn(signal, &self.hub));
                }
                Some(Action::ReadAllowance | Action::MeasurePower | Action::Seat(_) | Action::Unseat(_))
                | None => {}
            }
        }
        let now = Instant::now();
        let resumed: Vec<_> =
            self.paused.extract_if(.., |(.., until)| !self.congested && *until <= now).collect();
        resumed.into_iter().try_for_each(|(slot, stream, _)| self.watch_pipe(slot, stream))?;

        let pauses = self.paused.iter().map(|(.., until)| *until).filter(|_| !self.congested);
        let tasks = self.tasks.iter().flatten().filter_map(Task::due);
        let due = tasks.chain(pauses).chain(self.actions.front().map(|_| now)).min();
        let wait_ms = due.map(|due| due.saturating_duration_since(now).as_micros().div_ceil(1000));
        let timeout =
            wait_ms.map_or(PollTimeout::NONE, |ms| PollTimeout::try_from(ms).unwrap_or(PollTimeout::MAX));
        let mut events = [EpollEvent::empty(); 32];
        let count = match self.epoll.wait(&mut events, timeout) {
            Err(Errno::EINTR) => 0,
            count => count?,
        };
        for key in events[..count].iter().map(EpollEvent::data) {
            match (key, (key / SOURCES) as usize, key % SOURCES) {
                (WAKE, ..) => {
                    self.hub.lane_wakes[self.index].read()?;
                    self.exchange(None, |_, _| {});
                }
                (_, slot, EXIT) => self.reap(slot)?,
                (_, slot, stream) if self.congested => self.pause(slot, Stream::BOTH[stream as usize])?,
                (_, slot, stream) => _ = self.read(slot, Stream::BOTH[stream as usize])?,
            }
        }
        let now = Instant::now();
        (0..self.tasks.len()).try_for_each(|slot| self.supervise(slot, now))
    }

    fn exchange(&mut self, ended: Option<Ticket>, change: impl FnOnce(&mut StateMachine, Instant)) {
        let mut mail = self.hub.exchange(self.index, ended, change);
        self.actions.append(&mut mail.actions);
        self.congested = mail.congested;
        for caller in mail.roll_calls {
            // It may have given up waiting.
            let _ = caller.send(self.tasks.iter().flatten().filter_map(Task::presence).collect());
        }
    }

    fn launch(&mut self, launch: Arc<Launch>) -> io::Result<()> {
        let task = match Task::start(&launch, &self.hub, &mut self.preparer, &self.cpus, &mut self.stack) {
            Ok(task) => task,
            Err(cause) => {
                self.report_end(launch.ticket, Outcome::CouldNotStart(cause), Usage::default());
                return Ok(());
            }
        };
        let slot = self.tasks.iter().position(Option::is_none).unwrap_or_else(|| {
            self.tasks.push(None);
            self.tasks.len() - 1
        });
        if let Some(pidfd) = task.pidfd() {
            self.epoll.add(pidfd, EpollEvent::new(EpollFlags::EPOLLIN, slot as u64 * SOURCES + EXIT))?;
        }
        if let Some(host) = task.first_sight(&self.hub) {
            self.exchange(None, |worker, now| worker.handle_bound(launch.ticket, host, now));
        }
        self.tasks[slot] = Some(task);
        let until = Instant::now() + if self.last_was_brief { BRIEF } else { Duration::ZERO };
        self.paused.extend(Stream::BOTH.map(|stream| (slot, stream, until)));
        Ok(())
    }

    fn watch_pipe(&self, slot: usize, stream: Stream) -> io::Result<()> {
        let Some(pipe) = self.tasks[slot].as_ref().and_then(|task| task.pipes[stream as usize].as_ref())
        else {
            return Ok(());
        };
        Ok(self
            .epoll
            .add(pipe, EpollEvent::new(EpollFlags::EPOLLIN, slot as u64 * SOURCES + stream as u64))?)
    }

    fn pause(&mut self, slot: usize, stream: Stream) -> io::Result<()> {
        if let Some(pipe) = self.tasks[slot].as_ref().and_then(|task| task.pipes[stream as usize].as_ref()) {
            self.epoll.delete(pipe)?;
            self.paused.push((slot, stream, Instant::now()));
        }
        Ok(())
    }

    /// Tells whether there was output.
    fn read(&mut self, slot: usize, stream: Stream) -> io::Result<bool> {
        let Some(task) = &mut self.tasks[slot] else { return Ok(false) };
        let Some(pipe) = &task.pipes[stream as usize] else { return Ok(false) };
        match nix::unistd::read(pipe, &mut self.buffer) {
            Err(Errno::EAGAIN) => Ok(false),
            Ok(0) | Err(_) => self.close(slot, stream).map(|()| false),
            Ok(count) => {
                task.output_bytes += count;
                let (ticket, bytes) = (task.ticket, self.buffer[..count].to_vec());
                self.exchange(None, |worker, now| worker.handle_output(ticket, stream, bytes, now));
                Ok(true)
            }
        }
    }

    /// Closing alone would leave it in the epoll set while another lane's child, which has not
    /// reached its `exec`, still holds a copy.
    fn close(&mut self, slot: usize, stream: Stream) -> io::Result<()> {
        let pipe = self.tasks[slot].as_mut().and_then(|task| task.pipes[stream as usize].take());
        match self.paused.iter().position(|paused| (paused.0, paused.1) == (slot, stream)) {
            Some(position) => _ = self.paused.swap_remove(position),
            None => pipe.map_or(Ok(()), |pipe| self.epoll.delete(pipe))?,
        }
        Ok(())
    }

    fn reap(&mut self, slot: usize) -> io::Result<()> {
        match self.tasks[slot].as_mut().map(|task| task.reap(&self.hub)).transpose()?.flatten() {
            Some(pidfd) => Ok(self.epoll.delete(pidfd)?),
            None => Ok(()),
        }
    }

    fn supervise(&mut self, slot: usize, now: Instant) -> io::Result<()> {
        let Some(task) = self.tasks[slot].as_mut().filter(|task| task.due().is_some_and(|due| due <= now))
        else {
            return Ok(());
        };
        let Some((outcome, usage)) = task.supervise(&self.hub, now) else { return Ok(()) };
        let ticket = task.ticket;
        self.last_was_brief = Duration::from_micros(usage.wall_us) < BRIEF && task.output_bytes < READ_BYTES;
        for stream in Stream::BOTH {
            for _ in 0..LAST_READS {
                if !self.read(slot, stream)? {
                    break;
                }
            }
            self.close(slot, stream)?;
        }
        self.tasks[slot] = None;
        self.report_end(ticket, outcome, usage);
        Ok(())
    }

    fn report_end(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage) {
        self.exchange(Some(ticket), |worker, now| worker.handle_end(ticket, outcome, usage, now));
    }
}
