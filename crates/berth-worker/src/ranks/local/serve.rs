//! Carries out what the [`Exchange`] decides, until this node's ranks have ended.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use berth_core::exchange::wire::Parser;
use berth_core::exchange::{Action, Data, Exchange, Verdict};
use berth_core::supervisor::LINGER;
use berth_core::watch::{Fault, Misstep};
use berth_host::procfs;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

use super::event::Event;
use super::plan::{self, Plan};
use super::pmix::{Fence, HiddenMachine, Pmix};
use super::tree::Tree;
use crate::prepare::files::path;
use crate::process::{sys, tree};
use crate::ranks::label::Labels;
use crate::ranks::step::Error;

/// Until a rank has joined, they are looked at for an MPI library: first after this, and then ever more seldom.
const FIRST_LOOK: Duration = Duration::from_millis(20);
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(30);
/// Another node has been told to end the task, so our worker is about to be. It has the word on the outcome.
const WAIT_TO_BE_TOLD: Duration = Duration::from_secs(2);

/// A rank's socket, and the way to the thread that reads it.
type Line = (Arc<UnixStream>, Option<Sender<Vec<u8>>>);

struct Rank {
    pid: Pid,
    /// Until it has hung up.
    socket: Option<Line>,
    /// Once it is reaped: how it has failed.
    exit: Option<Option<Misstep>>,
}

struct Host<'a> {
    plan: &'a Plan,
    folder: &'a Path,
    exchange: Exchange,
    tree: Tree,
    ranks: Vec<Rank>,
    fences: VecDeque<Fence>,
    /// When the ranks get TERM, and when we stop waiting for them.
    term_at: Option<Instant>,
    leave_at: Option<Instant>,
    was_told: bool,
    first_code: Option<i32>,
    has_library: bool,
}

pub(super) fn run(plan: &Plan, folder: &Path, command_of: impl Fn(u32) -> Command) -> Result<u8, Error> {
    let (numbers, (sender, events)) = (plan.ranks_of(plan.position), channel());
    let failed = |what: &str, error| Error::System(numbers.start, what.into(), error);
    let library = plan.builtin.as_ref().and_then(|builtin| builtin.pmix.as_ref());
    let hidden = library.map(|_| HiddenMachine::hide());
    // Ranks need us while they use their grace. Threads inherit this.
    SigSet::all().thread_block().map_err(|errno| failed("start", errno.into()))?;
    let (secret, listener) =
        (plan.builtin.as_ref().map(|builtin| builtin.secret), plan.listener.map(sys::inherit));
    let tree = Tree::join(plan, secret, listener.map(Into::into), &sender)
        .map_err(|error| failed("meet the other nodes", error))?;
    let unserved = |why| failed("be served PMIx (--launcher openmpi needs none)", io::Error::other(why));
    let pmix = library
        .map(|library| Pmix::start(path(library), plan, folder, sender.clone()))
        .transpose()
        .map_err(unserved)?;
    let (labels, mut ranks) = (Labels::default(), Vec::new());
    for (local, rank) in numbers.clone().enumerate() {
        let mut command = command_of(rank);
        hidden.iter().for_each(|hidden| hidden.reveal_to(&mut command));
        command.envs(
            pmix.as_ref().map(|pmix| pmix.admit(rank)).transpose().map_err(unserved)?.into_iter().flatten(),
        );
        let started = start(command, plan, (local, rank), &labels, &sender);
        ranks.push(started.map_err(|error| Error::System(rank, "start".into(), error))?);
    }
    let signals = move || {
        let awaited = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
        while awaited.wait().is_ok_and(|signal| sender.send(Event::Signal(signal)).is_ok()) {}
    };
    std::thread::Builder::new().spawn(signals).map_err(|error| failed("be waited for", error))?;
    let exchange = Exchange::new(
        plan.name(),
        plan.nodes.iter().map(|(_, ranks)| *ranks).collect(),
        plan.position,
        Instant::now(),
    );
    let has_library = plan.builtin.as_ref().is_some_and(|builtin| builtin.is_linked);
    let (fences, term_at, leave_at, was_told, first_code) = Default::default();
    let code = Host {
        plan,
        folder,
        exchange,
        tree,
        ranks,
        fences,
        term_at,
        leave_at,
        was_told,
        first_code,
        has_library,
    }
    .serve(&events);
    labels.finish();
    Ok(code)
}

fn start(
    mut command: Command,
    plan: &Plan,
    (local, rank): (usize, u32),
    labels: &Labels,
    events: &Sender<Event>,
) -> io::Result<Rank> {
    let sockets = plan.builtin.as_ref().map(|_| UnixStream::pair()).transpose()?;
    if let Some((_, theirs)) = &sockets {
        fcntl(theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        command.env("PMI_FD", theirs.as_raw_fd().to_string());
    }
    plan.labels.then(|| labels.prepare(&mut command));
    let mut child = berth_host::child::tie_with(&mut command, Signal::SIGKILL).spawn()?;
    labels.pass_on(&mut child, rank)?;
    let listen = |(ours, _): (UnixStream, UnixStream)| {
        let (socket, (to_rank, replies), events) = (Arc::new(ours), channel(), events.clone());
        let ours = socket.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            converse(local, &ours, &replies, &events);
            let _ = events.send(Event::HungUp(local));
        });
        thread.map(|_| (socket, Some(to_rank)))
    };
    Ok(Rank { pid: Pid::from_raw(child.id() as i32), socket: sockets.map(listen).transpose()?, exit: None })
}

/// One request at a time, so a rank that does not read its answers holds up only itself.
fn converse(
    local: usize,
    mut socket: &UnixStream,
    replies: &Receiver<Vec<u8>>,
    events: &Sender<Event>,
) -> Option<()> {
    let (mut parser, mut buffer) = (Parser::default(), [0; 2048]);
    loop {
        while let Some(request) = parser.next_request().transpose() {
            events.send(Event::Request(local, request)).ok()?;
            socket.write_all(&replies.recv().ok()?).ok()?;
        }
        let count = socket.read(&mut buffer).ok().filter(|count| *count > 0)?;
        parser.feed(&buffer[..count]);
    }
}

impl Host<'_> {
    fn serve(mut self, events: &Receiver<Event>) -> u8 {
        let begun = Instant::now();
        let mut look_at = self.plan.builtin.as_ref().map(|_| begun + FIRST_LOOK);
        while !self.exchange.is_over() && self.leave_at.is_none_or(|when| Instant::now() < when) {
            look_at.take_if(|_| self.has_library || self.exchange.has_anyone_joined());
            let due = [self.exchange.due(), self.term_at, self.leave_at, look_at].into_iter().flatten().min();
            let event = events
                .recv_timeout(due.map_or(Duration::MAX, |due| due.saturating_duration_since(Instant::now())));
            let now = Instant::now();
            self.exchange.handle_time(now);
            event.into_iter().for_each(|event| self.handle(event));
            self.act(now);
            if look_at.is_some_and(|when| when <= now) {
                self.has_library = self.processes().into_iter().any(|pid| procfs::maps_file(pid, "/libmpi"));
                look_at = Some(now + ((now - begun) / 2).min(LONGEST_BETWEEN_LOOKS));
            }
        }
        let (verdict, is_lone) =
            (self.exchange.verdict(), self.has_library && !self.exchange.has_anyone_joined());
        if verdict.is_none() && is_lone && self.plan.size() > 1 {
            plan::leave_fault(self.folder, &Fault::LoneRanks);
        }
        self.tree.leave();
        let until = Instant::now() + WAIT_TO_BE_TOLD;
        while verdict == Some(Verdict::Stopped)
            && !self.was_told
            && let Ok(event) = events.recv_timeout(until.saturating_duration_since(Instant::now()))
        {
            self.was_told = matches!(event, Event::Signal(Signal::SIGTERM));
        }
        match verdict {
            Some(Verdict::Failed(code)) => code as u8,
            _ => self.first_code.unwrap_or(0) as u8,
        }
    }

    fn processes(&self) -> Vec<Pid> {
        procfs::with_descendants(
            self.ranks.iter().filter(|rank| rank.exit.is_none()).map(|rank| rank.pid).collect(),
        )
    }

    fn handle(&mut self, event: Event) {
        let (first, last) = (self.plan.ranks_of(self.plan.position).start, self.ranks.len() - 1);
        let local = |rank: u32| (rank.saturating_sub(first) as usize).min(last);
        match event {
            Event::Signal(Signal::SIGTERM) => self.stop(),
            Event::Signal(_) => self.reap(),
            Event::Request(local, Ok(request)) => self.exchange.handle_request(local, request),
            Event::Request(local, Err(rubbish)) => self.exchange.handle_rubbish(local, rubbish),
            Event::HungUp(local) => {
                self.ranks[local].socket = None;
                self.ranks[local]
                    .exit
                    .clone()
                    .into_iter()
                    .for_each(|exit| self.exchange.handle_exit(local, exit));
            }
            Event::Message(node, message) => self.exchange.handle_message(node, message),
            Event::Lost(node, cause) => self.exchange.handle_lost(node, cause),
            Event::Connected(rank) => self.exchange.handle_connected(local(rank)),
            Event::Finalized(rank) => self.exchange.handle_finalize(local(rank)),
            Event::Aborted(rank, code) => self.exchange.handle_abort(local(rank), code),
            Event::Unserved(rank, what) => self.exchange.handle_unserved(rank.map_or(0, local), what),
            Event::Fence(fence, blob, _) if self.plan.nodes.len() == 1 => {
                fence.release(Arc::new(Data { blobs: blob.into(), ..Data::default() }))
            }
            Event::Fence(fence, blob, true) => {
                self.fences.push_back(fence);
                self.exchange.handle_fence(blob);
            }
            Event::Fence(..) => self.exchange.handle_unserved(0, "a barrier of some of the ranks"),
        }
    }

    fn stop(&mut self) {
        // The ranks have had it too.
        (self.was_told, self.term_at, self.leave_at) = (true, None, None);
        self.exchange.handle_stop();
    }

    /// A rank's end counts when all that it has said has been heard.
    fn reap(&mut self) {
        let mut ended = Vec::new();
        for (local, rank) in self.ranks.iter().enumerate().filter(|(_, rank)| rank.exit.is_none()) {
            match waitpid(rank.pid, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(_, code)) => {
                    ended.push((local, (code != 0).then_some(Misstep::Exited(code))))
                }
                Ok(WaitStatus::Signaled(_, signal, _)) => {
                    ended.push((local, Some(Misstep::Signalled(signal as i32))))
                }
                // A real-time signal, which has no name.
                Err(_) => ended.push((local, Some(Misstep::Signalled(libc::SIGRTMIN())))),
                Ok(_) => {}
            }
        }
        for (local, exit) in ended {
            self.first_code = self.first_code.or(exit.as_ref().map(Misstep::code));
            self.ranks[local].exit = Some(exit.clone());
            match &mut self.ranks[local].socket {
                Some((socket, replies)) => _ = (socket.shutdown(Shutdown::Read), replies.take()),
                None => self.exchange.handle_exit(local, exit),
            }
        }
    }

    fn act(&mut self, now: Instant) {
        while let Some(action) = self.exchange.poll_action() {
            match action {
                Action::Reply(local, reply) => self.ranks[local]
                    .socket
                    .iter()
                    .flat_map(|(_, replies)| replies)
                    .for_each(|replies| _ = replies.send(reply.clone())),
                Action::Fenced(data) => {
                    self.fences.pop_front().into_iter().for_each(|fence| fence.release(data.clone()))
                }
                Action::Send(node, message) => self.tree.send(node, message),
                Action::Blame(rank, misstep) if self.plan.builtin.is_some() => {
                    plan::leave_fault(self.folder, &Fault::FailedRank(rank, misstep))
                }
                Action::Blame(..) => {}
                // The others may be about to say why, or to end in the same way.
                Action::End => self.term_at = Some(now + LINGER / 2),
            }
        }
        if self.term_at.take_if(|when| *when <= now).is_some() {
            tree::Warned::default().term(self.processes(), None);
            self.leave_at = now.checked_add(self.plan.grace);
        }
    }
}
