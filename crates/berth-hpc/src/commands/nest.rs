//! A child instance: the process that a task with `--nest` is on each of its nodes.
//!
//! On every node it guards a worker for the task's share. On the first it is also the server, and
//! runs the task's command once all workers have joined.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use berth_core::protocol::Leave;
use berth_core::time::Overrides;
use berth_core::worker::{Exit, NEST_OUT_OF_TIME};
use berth_core::{State, WorkerId};
use berth_server::{Admission, Claim, Config, Instance, Kind, Listen, Notice, Owner, Store};
use berth_worker::nest::Arguments;
use berth_worker::signals::Stops;
use berth_worker::{Guardian, Remote};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use super::hidden::NOT_STARTED;
use super::{job, task};
use crate::cli::Global;
use crate::error::{Error, Result, SUCCESS, TASK_FAILED, refuse, stopped_by};
use crate::folder::Folder;
use crate::options::{MachineOptions, Selection};
use crate::show;

/// Enough for a network file system to show a new folder to the other nodes.
const JOINING_TIME: Duration = Duration::from_secs(120);
/// The parent ends all nodes when one is lost, so this only has to outlast a network's hiccup.
const LEASE: Duration = Duration::from_secs(60);
/// The part of the parent's grace that our tasks get. The rest is for us to end them, since the
/// parent's KILL would miss ranks that a launcher's daemon has started.
const GRACE_PASSED_ON: f64 = 0.8;
/// How often a node looks for the server, and the server for its end.
const TICK: Duration = Duration::from_millis(100);
/// Of how many failed jobs the first failure is told.
const FAILURES_NAMED: usize = 10;

enum Event {
    Signal(Signal),
    /// Whether it left in good order.
    WorkerGone(bool),
    Server(Notice),
    CommandEnded(Option<ExitStatus>),
}

struct Node {
    orders: Arguments,
    sender: Sender<Event>,
    events: Receiver<Event>,
    worker: Option<Remote>,
    /// The first signal, and when our tasks' grace ends.
    stop: Option<(Signal, Instant)>,
}

pub fn execute(arguments: &[OsString]) -> Result<u8> {
    let Some(orders) = Arguments::parse(arguments) else { refuse!("this command is for Berth's own use") };
    let _ = nix::sys::prctl::set_name(c"berth-nest");
    let (signals, (sender, events)) = (Stops::block()?, mpsc::channel());
    let mut node = Node { orders, sender, events, worker: None, stop: None };
    node.in_background(move |events| {
        while signals.wait().is_ok_and(|signal| events.send(Event::Signal(signal)).is_ok()) {}
    })?;
    if node.orders.leads { node.lead() } else { node.follow() }
}

impl Node {
    fn in_background(&self, work: impl FnOnce(Sender<Event>) + Send + 'static) -> Result<()> {
        let events = self.sender.clone();
        Ok(std::thread::Builder::new().spawn(move || work(events)).map(drop)?)
    }

    /// `server` is the socket pair to one on this node.
    fn start_worker(&mut self, server: Option<UnixStream>) -> Result<()> {
        let config = berth_worker::Config {
            machine: MachineOptions::default().machine()?,
            folder: self.orders.folder.as_os_str().as_bytes().to_vec().into(),
            token: berth_host::identity::token()?,
            lease: server.is_none().then_some(LEASE),
            idle_timeout: None,
            overrides: Overrides::default(),
            of_run: true,
            passed_on: Vec::new(),
        };
        let (guardian, remote) = Guardian::start(&config, server)?;
        self.worker = Some(remote);
        self.in_background(|events| {
            let is_orderly = matches!(guardian.watch(drop), Ok(Ok(Exit::Left | Exit::OutOfTime)));
            let _ = events.send(Event::WorkerGone(is_orderly));
        })
    }

    /// Passes signals on to the worker. Nothing if a tick has passed.
    fn next_event(&mut self) -> Option<Event> {
        let event = self.events.recv_timeout(TICK).ok();
        match event {
            Some(Event::Signal(signal)) if self.stop.is_none() => {
                self.stop = Some((signal, Instant::now() + self.orders.grace.mul_f64(GRACE_PASSED_ON)));
                self.worker.iter_mut().for_each(|worker| worker.leave(Leave::Stop));
            }
            Some(Event::WorkerGone(_)) => self.worker = None,
            _ => {}
        }
        if self.stop.is_some_and(|(_, last)| last <= Instant::now()) {
            self.worker.iter_mut().for_each(|worker| worker.leave(Leave::Kill));
        }
        event
    }

    fn follow(&mut self) -> Result<u8> {
        // If it never comes, the leader fails, and the parent then ends us.
        while Folder::connect_to(self.orders.folder.clone()).is_err() {
            if let Some(Event::Signal(signal)) = self.next_event() {
                return Ok(stopped_by(signal, Leave::Stop));
            }
        }
        self.start_worker(None)?;
        loop {
            match self.next_event() {
                Some(Event::WorkerGone(true)) => return Ok(SUCCESS),
                Some(Event::WorkerGone(false)) => return Err(worker_failed()),
                _ => {}
            }
        }
    }

    fn start_server(&mut self) -> Result<Instance> {
        let (link, theirs) = UnixStream::pair()?;
        self.start_worker(Some(theirs))?;
        // An attempt whose start was never recorded has left one, and its number is used again.
        let _ = std::fs::remove_dir_all(&self.orders.folder);
        let store = Store::open(Owner::claim(&self.orders.folder, Kind::Run, Claim::IfFree)?)?;
        let listen: Listen =
            std::env::var("BERTH_LISTEN").ok().and_then(|text| text.parse().ok()).unwrap_or_default();
        let notices = self.sender.clone();
        let config = Config {
            listen: (self.orders.nodes > 1).then(|| listen.elsewhere()),
            worker: Some(link),
            admission: Admission::OnlyWhatFits,
            observer: Some(Box::new(move |notice| _ = notices.send(Event::Server(notice)))),
            ..Config::default()
        };
        Ok(Instance::start(store, config)?)
    }

    /// Gives the command's process group.
    fn start_command(&self) -> Result<Option<Pid>> {
        let (program, arguments) = (&self.orders.command[0], &self.orders.command[1..]);
        let mut command = Command::new(program);
        berth_worker::tie_to_this_thread(&mut command);
        let started = command.args(arguments).env("BERTH_DIR", &self.orders.folder).process_group(0).spawn();
        let Ok(mut child) =
            started.inspect_err(|error| show::error(&format!("cannot run `{}`: {error}", program.display())))
        else {
            let _ = self.sender.send(Event::CommandEnded(None));
            return Ok(None);
        };
        let group = Pid::from_raw(child.id() as i32);
        self.in_background(move |events| _ = events.send(Event::CommandEnded(child.wait().ok())))?;
        Ok(Some(group))
    }

    fn lead(&mut self) -> Result<u8> {
        let (instance, begun) = (self.start_server()?, Instant::now());
        let (mut joined, mut left) = (BTreeSet::<WorkerId>::new(), BTreeSet::new());
        let (mut has_begun, mut group, mut code) = (false, None, None);
        let (mut server_runs, mut out_of_time, mut error) = (true, false, None);
        while server_runs || self.worker.is_some() || group.is_some() {
            match self.next_event() {
                Some(Event::Server(Notice::Committed(commit))) => {
                    for (id, worker) in &commit.workers {
                        joined.insert(*id);
                        left.extend(worker.end.map(|_| *id));
                        out_of_time |= worker.leaving.is_some_and(Leave::is_for_time);
                    }
                }
                Some(Event::Server(Notice::Stopped)) => server_runs = false,
                Some(Event::CommandEnded(status)) => (group, code) = (None, Some(exit_code(status))),
                Some(Event::WorkerGone(false)) if server_runs => error = Some(worker_failed()),
                Some(Event::Signal(signal)) => group.iter().for_each(|group| _ = killpg(*group, signal)),
                _ => {}
            }
            if !has_begun && self.stop.is_none() && joined.len() >= self.orders.nodes {
                (has_begun, group) = (true, self.start_command()?);
            } else if !has_begun && begun.elapsed() > JOINING_TIME {
                let folder = self.orders.folder.display();
                error = Some(Error::System(format!(
                    "not all nodes have joined; each must see {folder} and reach this one"
                )));
            }
            let has_work = instance.counts().unfinished() > 0;
            let is_stranded = has_work && has_begun && left.len() == joined.len();
            if server_runs
                && (is_stranded || error.is_some() || self.stop.is_some() || (code.is_some() && !has_work))
            {
                instance.handle().stop(true);
                // It may be waiting for jobs that will never end.
                group
                    .iter()
                    .filter(|_| self.stop.is_none())
                    .for_each(|group| _ = killpg(*group, Signal::SIGTERM));
            }
        }
        let unfinished = instance.counts().unfinished();
        instance.finish(|_| Ok(()))?;
        let has_failures = self.tell_failures()?;
        Ok(match (error, self.stop, code) {
            (Some(error), ..) => return Err(error),
            (_, Some((signal, _)), _) => stopped_by(signal, Leave::Stop),
            _ if unfinished > 0 && out_of_time => {
                show::say(&format!("there is not enough time left for {}", show::count(unfinished, "task")));
                NEST_OUT_OF_TIME
            }
            // From us, that code would have the task run again.
            (.., Some(code @ 1..)) if code != NEST_OUT_OF_TIME => code,
            (.., Some(SUCCESS)) if unfinished == 0 && !has_failures => SUCCESS,
            _ => TASK_FAILED,
        })
    }

    /// Says whether there were any.
    fn tell_failures(&self) -> Result<bool> {
        let folder = &mut Folder::open(&Global {
            dir: Some(self.orders.folder.clone()),
            last_run: false,
            json: false,
        })?;
        let mut jobs = job::select(folder, &[Selection::All])?;
        jobs.retain(|job| job.counts[State::Failed] > 0);
        for job in jobs.iter().take(FAILURES_NAMED) {
            for task in task::first_in_state(folder, job.id, State::Failed, 1)? {
                let (counts, fate) = (show::counts(&job.counts), task::fate(&task));
                show::say(&format!(
                    "nested job {} has failed ({counts}): task {} {fate}",
                    job.id,
                    task::label(&task)
                ));
            }
        }
        if !jobs.is_empty() {
            show::say(&format!(
                "see `berth job list --dir {}`",
                show::shell_word(folder.path.as_os_str().as_bytes())
            ));
        }
        Ok(!jobs.is_empty())
    }
}

fn worker_failed() -> Error {
    Error::System(format!(
        "the nested worker on {} has died or lost its server",
        berth_host::identity::host()
    ))
}

/// As a shell has it.
fn exit_code(status: Option<ExitStatus>) -> u8 {
    let code = status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
    code.map_or(NOT_STARTED, |code| code as u8)
}
