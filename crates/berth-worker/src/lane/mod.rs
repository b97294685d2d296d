//! A lane starts and watches the tasks of a few cores. [`threads`] drive the lanes.
//!
//! There are several, because a `vfork` holds its thread until the `exec`. Each is bound to its
//! cores, because a child that starts on the CPU where it will run need not be moved there.

pub mod threads;

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::job::Stage;
use berth_core::protocol::{Stream, Ticket};
use berth_core::watch::Fault;
use berth_core::worker::Action;
use berth_core::{Outcome, Usage};
use berth_topo::{CpuSet, Machine, discover};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use crate::failure::Failure;
use crate::hub::{Hub, StateMachine, Work};
use crate::launchers::slurm;
use crate::prepare::files::path;
use crate::task::{Report, Request, Started, Task};
use crate::{bindings, results};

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

/// Between tries to start a task for which the worker lacks something.
const RETRY: Duration = Duration::from_millis(100);

/// An epoll key is a task's slot and one of these, or [`WAKE`].
const SOURCES: u64 = 4;
const EXIT: u64 = 2;
const ANSWER: u64 = 3;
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

fn answer_of(slot: usize) -> EpollEvent {
    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, slot as u64 * SOURCES + ANSWER)
}

pub struct Lane {
    hub: Arc<Hub>,
    index: usize,
    epoll: Epoll,
    tasks: Vec<Option<Task>>,
    /// The tasks that are yet to be started, each from some time on.
    unstarted: VecDeque<(Ticket, Instant)>,
    actions: VecDeque<Action>,
    congested: bool,
    /// Pipes that are not watched until this time has come and the backlog has room.
    paused: Vec<(usize, Stream, Instant)>,
    last_was_brief: bool,
    buffer: Vec<u8>,
}

impl Lane {
    fn new(hub: Arc<Hub>, index: usize) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(&hub.lane_wakes[index], EpollEvent::new(EpollFlags::EPOLLIN, WAKE))?;
        Ok(Self {
            hub,
            index,
            epoll,
            tasks: Vec::new(),
            unstarted: VecDeque::new(),
            actions: VecDeque::new(),
            congested: false,
            paused: Vec::new(),
            last_was_brief: false,
            buffer: vec![0; READ_BYTES],
        })
    }

    fn slot_of(&self, ticket: Ticket) -> Option<usize> {
        self.tasks.iter().position(|task| task.as_ref().is_some_and(|task| task.ticket == ticket))
    }

    fn task(&mut self, ticket: Ticket) -> Option<&mut Task> {
        self.tasks.iter_mut().flatten().find(|task| task.ticket == ticket)
    }

    /// Takes the state machine's orders, and gives a task that is to start now.
    fn next_start(&mut self) -> io::Result<Option<Request>> {
        let now = Instant::now();
        while let Some(action) = self.actions.pop_front() {
            let ticket = match action {
                Action::Launch(launch) => {
                    self.unstarted.push_back((launch.ticket, now));
                    let seating =
                        launch.ranks.as_ref().and_then(|_| self.hub.seatings.lock().remove(&launch.ticket));
                    let task = Some(Task::new(Arc::new(launch), seating, &self.hub.node));
                    match self.tasks.iter_mut().find(|slot| slot.is_none()) {
                        Some(slot) => *slot = task,
                        None => self.tasks.push(task),
                    }
                    continue;
                }
                Action::End { ticket, outcome, grace } => {
                    self.task(ticket)
                        .into_iter()
                        .for_each(|task| task.supervisor.handle_end(outcome.clone(), grace, now));
                    ticket
                }
                Action::AllRanksGone(ticket) => {
                    self.task(ticket).into_iter().for_each(|task| task.supervisor.handle_all_ranks_gone(now));
                    ticket
                }
                Action::Pause(ticket, is_paused) => {
                    self.task(ticket)
                        .into_iter()
                        .for_each(|task| task.supervisor.handle_pause(is_paused, now));
                    ticket
                }
                Action::Warn { ticket, signal } => {
                    let tasks = self.tasks.iter().flatten().filter(|task| task.ticket == ticket);
                    tasks.for_each(|task| task.warn(signal, &self.hub.node));
                    continue;
                }
                other => unreachable!("{other:?} is not for a lane"),
            };
            self.slot_of(ticket).map_or(Ok(()), |slot| self.supervise(slot, now))?;
        }
        let position = self.unstarted.iter().position(|(_, from)| *from <= now);
        let next = position.and_then(|position| self.unstarted.remove(position));
        Ok(next.and_then(|(ticket, _)| self.task(ticket)).map(|task| task.request()))
    }

    fn started(&mut self, ticket: Ticket, result: Result<Started, Failure>) -> io::Result<()> {
        let (slot, now) =
            (self.slot_of(ticket).expect("a task stays until its start is through"), Instant::now());
        let task = self.tasks[slot].as_mut().expect("its slot was just found");
        match result {
            Ok(started) => {
                task.started(started, &self.hub.node, now);
                if let Some(channel) = task.channel() {
                    // It is watched anew while an answer is to come, so a socket that has ended cannot keep us busy.
                    self.epoll.add(channel, answer_of(slot))?;
                }
                match task.pidfd() {
                    Some(pidfd) => self
                        .epoll
                        .add(pidfd, EpollEvent::new(EpollFlags::EPOLLIN, slot as u64 * SOURCES + EXIT))?,
                    // Its SIGCHLD may have come already.
                    None => _ = self.hub.lane_wakes[self.index].write(1),
                }
                self.hub.note_started();
                let host = task
                    .mask_to_show()
                    .map(|mask| bindings::at_launch(&self.hub.node, task.launch(), vec![mask]));
                let was_first = task
                    .launch()
                    .ranks
                    .as_ref()
                    .is_some_and(|ranks| ranks.seat.leads() && ranks.layout.lead.goes_first);
                host.into_iter().for_each(|host| {
                    self.exchange(None, |worker, now| worker.handle_bound(ticket, host, now))
                });
                was_first.then(|| self.exchange(None, |worker, now| worker.handle_opened(ticket, now)));
                let until = now + if self.last_was_brief { BRIEF } else { Duration::ZERO };
                self.paused.extend(Stream::BOTH.map(|stream| (slot, stream, until)));
            }
            Err(Failure::Short(shortage)) => {
                task.postpone(now);
                self.unstarted.push_back((ticket, now + RETRY));
                let started = self.hub.started();
                self.exchange(None, |worker, now| worker.handle_shortage(shortage, started, now));
            }
            Err(Failure::NotYet) => {
                task.postpone(now);
                self.unstarted.push_back((ticket, now + RETRY / 5));
            }
            Err(failure) => task.supervisor.handle_not_started(failure.to_string(), now),
        }
        self.supervise(slot, now)
    }

    /// Waits for something to happen, and deals with it.
    fn turn(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let resumed: Vec<_> =
            self.paused.extract_if(.., |(.., until)| !self.congested && *until <= now).collect();
        resumed.into_iter().try_for_each(|(slot, stream, _)| self.watch_pipe(slot, stream))?;

        let pauses = self.paused.iter().map(|(.., until)| *until).filter(|_| !self.congested);
        let tasks = self.tasks.iter().flatten().filter_map(|task| task.supervisor.due());
        let own = self.unstarted.iter().map(|(_, from)| *from).chain(self.actions.front().map(|_| now));
        let wait_ms = tasks
            .chain(pauses)
            .chain(own)
            .min()
            .map(|due| due.saturating_duration_since(now).as_micros().div_ceil(1000));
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
                    if !self.hub.node.spawner.has_pidfds {
                        (0..self.tasks.len()).try_for_each(|slot| self.reap(slot))?;
                    }
                }
                (_, slot, EXIT) => self.reap(slot)?,
                (_, slot, ANSWER) => self.listen(slot)?,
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
            Ok(0) | Err(_) => self.release(slot, stream).map(|_| false),
            Ok(count) => {
                task.note_output(stream, &self.buffer[..count]);
                if task.launch().stage.copies() {
                    return Ok(true);
                }
                let (ticket, bytes) = (task.ticket, self.buffer[..count].to_vec());
                self.exchange(None, |worker, now| worker.handle_output(ticket, stream, bytes, now));
                Ok(true)
            }
        }
    }

    /// Closing alone would leave it in the epoll set while another lane's child, which has not
    /// reached its `exec`, still holds a copy.
    fn release(&mut self, slot: usize, stream: Stream) -> io::Result<Option<OwnedFd>> {
        let pipe = self.tasks[slot].as_mut().and_then(|task| task.pipes[stream as usize].take());
        match self.paused.iter().position(|paused| (paused.0, paused.1) == (slot, stream)) {
            Some(position) => _ = self.paused.swap_remove(position),
            None => pipe.as_ref().map_or(Ok(()), |pipe| self.epoll.delete(pipe))?,
        }
        Ok(pipe)
    }

    fn listen(&mut self, slot: usize) -> io::Result<()> {
        if let Some(task) = &mut self.tasks[slot]
            && task.listen(&mut self.buffer, &self.hub.cut_offs)
            && let Some(channel) = task.channel()
        {
            self.epoll.modify(channel, &mut answer_of(slot))?;
        }
        Ok(())
    }

    fn reap(&mut self, slot: usize) -> io::Result<()> {
        // An interpreter may have answered before it died.
        self.listen(slot)?;
        match self.tasks[slot]
            .as_mut()
            .map(|task| task.reap(&self.hub.node, &self.hub.cut_offs))
            .transpose()?
            .flatten()
        {
            Some(pidfd) => Ok(self.epoll.delete(pidfd)?),
            None => Ok(()),
        }
    }

    fn supervise(&mut self, slot: usize, now: Instant) -> io::Result<()> {
        while let Some(task) = &mut self.tasks[slot] {
            let (ticket, report) = (task.ticket, task.supervise(&self.hub.node, now));
            for fault in std::mem::take(&mut task.faults) {
                self.exchange(None, |worker, now| worker.handle_fault(ticket, fault, now));
            }
            match report {
                Some(Report::RanksGone) => {
                    self.exchange(None, |worker, now| worker.handle_ranks_gone(ticket, now))
                }
                Some(Report::Ended(outcome, usage)) => self.finish(slot, outcome, usage)?,
                None => break,
            }
        }
        Ok(())
    }

    fn finish(&mut self, slot: usize, outcome: Outcome, usage: Usage) -> io::Result<()> {
        let mut pipes = [None, None];
        for stream in Stream::BOTH {
            for _ in 0..LAST_READS {
                if !self.read(slot, stream)? {
                    break;
                }
            }
            pipes[stream as usize] = self.release(slot, stream)?;
        }
        let mut task = self.tasks[slot].take().expect("only a task can end");
        // One that could not be killed still has it.
        task.pidfd().map_or(Ok(()), |pidfd| self.epoll.delete(pidfd))?;
        task.channel().map_or(Ok(()), |channel| self.epoll.delete(channel))?;
        let (ticket, answer) = (task.ticket, task.hand_back(pipes, &self.hub.node));
        task.has_processes.then(|| self.hub.note_ended());
        self.unstarted.retain(|(other, _)| *other != ticket);
        self.last_was_brief = Duration::from_micros(usage.wall_us) < BRIEF && task.output_bytes < READ_BYTES;
        let (launch, has_failed) = (task.launch(), outcome != Outcome::Exited(0));
        let file = self.hub.node.context.result_file(launch.invocation().id);
        let result =
            file.filter(|_| launch.is_last() || has_failed).and_then(|file| results::take(path(&file)));
        let flaw = match result {
            // As from `./app >> $BERTH_RESULT`, where only the first rank prints.
            Some(Ok(bytes)) if bytes.is_empty() && !launch.is_on_first_node() => None,
            Some(_) if !launch.is_on_first_node() => {
                Some("it was written on another node than the first".into())
            }
            Some(Ok(bytes)) => {
                self.exchange(None, |worker, now| worker.handle_result(ticket, bytes, now));
                None
            }
            flawed => flawed.and_then(Result::err),
        };
        let cause = || String::from_utf8_lossy(task.first_errors.trim_ascii()).into_owned();
        let (outcome, failed_stage) = match (launch.stage, outcome) {
            (Stage::CopyIn, Outcome::Exited(1..)) => (Outcome::CouldNotStart(cause()), None),
            (Stage::CopyOut, failed @ Outcome::Exited(1..)) => (failed, Some(Fault::NotStagedOut(cause()))),
            (stage @ (Stage::Before | Stage::Then), failed @ Outcome::Exited(1..)) => {
                (failed, Some(Fault::FailedStage { is_before: stage == Stage::Before }))
            }
            (_, outcome) => (outcome, None),
        };
        for fault in flaw.map(Fault::BadResult).into_iter().chain(failed_stage) {
            self.exchange(None, |worker, now| worker.handle_fault(ticket, fault, now));
        }
        if matches!(outcome, Outcome::Exited(1..))
            && task.is_fruitless_launcher()
            && slurm::is_in_a_job(&self.hub.node.context.environment)
        {
            self.hub.ask_for(Work::ExplainFailure { ticket, outcome, usage, errors: task.first_errors });
            self.exchange(Some(ticket), |_, _| {});
        } else {
            self.exchange(Some(ticket), |worker, now| {
                answer.into_iter().for_each(|answer| worker.handle_answer(ticket, answer));
                worker.handle_end(ticket, outcome, usage, now)
            });
        }
        Ok(())
    }
}
