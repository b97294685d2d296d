//! A child instance: the process that a task with `--nest` is on each of its nodes.
//!
//! On every node it guards a worker for the task's share. On the first it is also the server, and
//! runs the task's command once all workers have joined.

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use berth_client::Folder;
use berth_core::protocol::Leave;
use berth_core::time::Overrides;
use berth_core::worker::Exit;
use berth_server::{Admission, Claim, Kind, Notice, Owner, Store};
use berth_worker::nest::Arguments;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::attendance::Attendance;
use crate::control::{Control, Event, OnSignal};
use crate::error::{Error, Result};
use crate::instance::{Instance, Settings, Starting, listen_address};
use crate::options::MachineOptions;
use crate::place::{Workers, worker_config};

/// Enough for a network file system to show a new folder to the other nodes.
const JOINING_TIME: Duration = Duration::from_secs(120);
/// The parent ends all nodes when one is lost, so this only has to outlast a network's hiccup.
const LEASE: Duration = Duration::from_secs(60);
/// The part of the parent's grace that our tasks get. The rest is for us to end them, since the
/// parent's KILL would miss ranks that a launcher's daemon has started.
const GRACE_PASSED_ON: f64 = 0.8;
/// How often a node looks for the server, and the server for its end.
const TICK: Duration = Duration::from_millis(100);

/// How it has ended on its first node.
#[derive(Default)]
pub struct Ending {
    pub error: Option<Error>,
    pub signal: Option<Signal>,
    /// How the command has ended, or why it could not be started. None if it was never tried.
    pub command: Option<std::io::Result<ExitStatus>>,
    pub unfinished: u64,
    /// Whether some worker left for lack of time.
    pub out_of_time: bool,
}

/// The first signal, and when our tasks' grace ends.
#[derive(Default)]
struct Stop(Option<(Signal, Instant)>);

impl Stop {
    fn pass_on(&mut self, event: &Option<Event>, grace: Duration, control: &Control) {
        if let (Some(Event::Signal(signal)), None) = (event, self.0) {
            self.0 = Some((*signal, Instant::now() + grace.mul_f64(GRACE_PASSED_ON)));
            control.send_off(Leave::Stop);
        }
        if self.0.is_some_and(|(_, last)| last <= Instant::now()) {
            control.send_off(Leave::Kill);
        }
    }
}

fn begin(arguments: &Arguments, lease: Option<Duration>) -> Result<Starting> {
    let config =
        worker_config(MachineOptions::default().machine()?, &arguments.folder, Overrides::default())?;
    let (config, attendance) =
        (berth_worker::Config { lease, ..config }, Attendance::new(arguments.nodes, None, None));
    Starting::begin(Workers::Local(Box::new(config), attendance), OnSignal::Report)
}

fn left_in_order(end: Result<Option<Exit>>) -> Result<()> {
    match end {
        Ok(Some(Exit::Left | Exit::OutOfTime)) => Ok(()),
        _ => Err(Error::NestedWorker(berth_host::identity::host())),
    }
}

/// On a node other than the first.
pub fn follow(arguments: &Arguments) -> Result<()> {
    // If it never comes, the leader fails, and the parent then ends us.
    while Folder::connect(arguments.folder.clone(), |_| {}).is_err() {
        std::thread::sleep(TICK);
    }
    let (node, mut stop) = (begin(arguments, Some(LEASE))?, Stop::default());
    loop {
        match node.events.recv_timeout(TICK).ok() {
            Some(Event::WorkersGone(end)) => return left_in_order(end),
            event => stop.pass_on(&event, arguments.grace, &node.control),
        }
    }
}

fn start_server(arguments: &Arguments) -> Result<Instance> {
    let listen = (arguments.nodes > 1).then(listen_address).transpose()?.map(|listen| listen.elsewhere());
    let starting = begin(arguments, None)?;
    // An attempt whose start was never recorded has left one, and its number is used again.
    let _ = std::fs::remove_dir_all(&arguments.folder);
    let store = Store::open(Owner::claim(&arguments.folder, Kind::Run, Claim::IfFree)?)?;
    starting.serve(
        store,
        Settings { listen, admission: Admission::OnlyWhatFits("a nested instance"), discard_output: false },
    )
}

/// Gives the command's process group.
fn start_command(arguments: &Arguments, instance: &Instance) -> std::io::Result<Pid> {
    let mut command = Command::new(&arguments.command[0]);
    berth_worker::tie_to_this_thread(&mut command);
    let mut child =
        command.args(&arguments.command[1..]).env("BERTH_DIR", &arguments.folder).process_group(0).spawn()?;
    let (group, events) = (Pid::from_raw(child.id() as i32), instance.sender.clone());
    std::thread::Builder::new().spawn(move || events.send(Event::CommandEnded(child.wait())).is_ok())?;
    Ok(group)
}

/// On the first node.
pub fn lead(arguments: &Arguments) -> Result<Ending> {
    let (mut instance, begun) = (start_server(arguments)?, Instant::now());
    instance.outlives_workers = true;
    let (mut ending, mut stop, mut left) = (Ending::default(), Stop::default(), BTreeSet::new());
    let (mut has_begun, mut group, mut server_runs) = (false, None, true);
    while instance.is_running() || group.is_some() {
        let event = instance.event_within(TICK);
        stop.pass_on(&event, arguments.grace, &instance.control);
        match event {
            Some(Event::Server(Notice::Committed(commit))) => {
                for (id, worker) in &commit.workers {
                    left.extend(worker.end.map(|_| *id));
                    ending.out_of_time |= worker.leaving.is_some_and(Leave::is_for_time);
                }
            }
            Some(Event::Server(Notice::Stopped)) => server_runs = false,
            Some(Event::CommandEnded(status)) => (group, ending.command) = (None, Some(status)),
            Some(Event::WorkersGone(end)) if server_runs => {
                ending.error = left_in_order(end).err().or(ending.error)
            }
            Some(Event::Signal(signal)) => group.iter().for_each(|group| _ = killpg(*group, signal)),
            _ => {}
        }
        if !has_begun && stop.0.is_none() && instance.attendance.is_complete() {
            has_begun = true;
            match start_command(arguments, &instance) {
                Ok(started) => group = Some(started),
                Err(cause) => ending.command = Some(Err(cause)),
            }
        } else if !has_begun && begun.elapsed() > JOINING_TIME {
            ending.error = Some(Error::NodesMissing(arguments.folder.clone()));
        }
        let has_work = instance.server.counts().unfinished() > 0;
        let is_stranded = has_work && has_begun && left.len() == arguments.nodes;
        let is_done = ending.command.is_some() && !has_work;
        if server_runs && (is_stranded || is_done || ending.error.is_some() || stop.0.is_some()) {
            instance.server.handle().stop(true);
            // It may be waiting for jobs that will never end.
            group.iter().filter(|_| stop.0.is_none()).for_each(|group| _ = killpg(*group, Signal::SIGTERM));
        }
    }
    (ending.unfinished, ending.signal) =
        (instance.server.counts().unfinished(), stop.0.map(|(signal, _)| signal));
    instance.server.finish(|_| Ok(()))?;
    Ok(ending)
}
