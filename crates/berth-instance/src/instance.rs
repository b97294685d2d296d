//! A server and its workers, from their start to their end.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_server::{Admission, Config, Listen, Notice, Service, Store};
use berth_wire::Access;
use berth_worker::Guardian;
use berth_worker::signals::Stops;

use crate::attendance::Attendance;
use crate::control::{Control, Event, OnSignal};
use crate::error::{Error, Result};
use crate::nodes::Launch;
use crate::place::Workers;

#[derive(Default)]
pub struct Settings {
    /// Remote workers imply [`listen_address`]. Without either, no TCP port is opened.
    pub listen: Option<Listen>,
    pub admission: Admission,
    /// Whether output goes only to the events, and not to the log.
    pub discard_output: bool,
}

/// Where workers on other nodes reach us.
pub(crate) fn listen_address() -> Result<Listen> {
    let listen = std::env::var_os("BERTH_LISTEN").unwrap_or_default().to_string_lossy().parse();
    listen.map_err(|why| Error::Refused(format!("BERTH_LISTEN: {why}")))
}

/// An instance whose store is not open yet.
pub struct Starting {
    pub(crate) control: Arc<Control>,
    pub(crate) events: Receiver<Event>,
    sender: Sender<Event>,
    link: Option<UnixStream>,
    launch: Option<(Launch, Listen)>,
    /// None if it has no workers of its own. It then has no events, and its server is all that there is to wait for.
    attendance: Option<Attendance>,
}

impl Starting {
    /// Call it before any thread is started, since it takes over the signals.
    pub fn begin(workers: Workers, on_signal: OnSignal) -> Result<Self> {
        let (signals, (sender, events)) = (Stops::block()?, mpsc::channel());
        let mut this =
            Self { control: Arc::default(), events, sender, link: None, launch: None, attendance: None };
        let mut local = None;
        match workers {
            Workers::None => {}
            Workers::Remote(launch, attendance) => {
                (this.launch, this.attendance) = (Some((launch, listen_address()?)), Some(attendance))
            }
            Workers::Local(config, attendance) => {
                let (link, theirs) = config.lease.is_none().then(UnixStream::pair).transpose()?.unzip();
                let (guardian, remote) = Guardian::start(&config, theirs).map_err(Error::Worker)?;
                (this.control, this.link, this.attendance) =
                    (Arc::new(Control::with_local(config.token, remote)), link, Some(attendance));
                local = Some(guardian);
            }
        }
        if let OnSignal::StopWorkers(_) = on_signal {
            let control = this.control();
            Stops::relay_suspension(move |is_paused| {
                control.server.get().into_iter().for_each(|server| server.pause(is_paused))
            })?;
        }
        if let Some(guardian) = local {
            this.watch_workers(|_| guardian.watch(drop)?.map(Some).map_err(Error::WorkerDied))?;
        }
        this.control.clone().relay(signals, on_signal, this.sender.clone())?;
        Ok(this)
    }

    pub fn control(&self) -> Arc<Control> {
        self.control.clone()
    }

    /// `until_gone` returns when no worker is left.
    fn watch_workers(
        &self,
        until_gone: impl FnOnce(&Control) -> Result<Option<Exit>> + Send + 'static,
    ) -> Result<()> {
        let (control, events) = (self.control(), self.sender.clone());
        std::thread::Builder::new().name("guardian".into()).spawn(move || {
            let _ = events.send(Event::WorkersGone(until_gone(&control)));
            control.workers_are_gone.get_or_init(|| ());
        })?;
        Ok(())
    }

    /// Clients can connect when it returns.
    pub fn serve(
        mut self,
        store: Store,
        Settings { listen, admission, discard_output }: Settings,
    ) -> Result<Instance> {
        let earlier = store.unended_workers()?.into_iter().map(|(_, worker)| worker.profile.token).collect();
        let ((launch, for_remote), notices) = (self.launch.take().unzip(), self.sender.clone());
        let mut config = Config {
            listen: listen.or(for_remote),
            worker: self.link.take(),
            discard_output,
            admission,
            observer: None,
        };
        if self.attendance.is_some() {
            config.observer = Some(Box::new(move |notice| _ = notices.send(Event::Server(notice))));
        }
        let access = launch.is_some().then(|| Access::path(store.folder()));
        let server = Service::start(store, config)?;
        self.control.server.get_or_init(|| server.handle());
        if let Some(launchers) = launch.map(Launch::start).transpose()? {
            self.watch_workers(|control| {
                launchers.wait(|| control.server_has_stopped.get().is_some());
                Ok(None)
            })?;
        }
        let Self { control, events, sender, attendance, .. } = self;
        let is_watched = attendance.is_some();
        let attendance = attendance.unwrap_or_else(|| Attendance::new(0, None, None));
        Ok(Instance {
            server,
            attendance,
            control,
            events,
            sender,
            earlier,
            present: BTreeSet::new(),
            outlives_workers: false,
            access,
            server_runs: is_watched,
            workers_run: is_watched,
            warning: None,
        })
    }
}

pub struct Instance {
    pub server: Service,
    pub attendance: Attendance,
    pub control: Arc<Control>,
    events: Receiver<Event>,
    pub(crate) sender: Sender<Event>,
    /// The tokens of workers from before this start.
    earlier: Vec<u64>,
    /// And of ours that have not ended.
    present: BTreeSet<u64>,
    /// A nested instance has other nodes, and a command that may still ask the server.
    pub(crate) outlives_workers: bool,
    /// If remote workers read it. It goes with the server, which tells one that is late that there is nothing to do.
    access: Option<PathBuf>,
    server_runs: bool,
    workers_run: bool,
    warning: Option<String>,
}

impl Instance {
    /// None once the server has stopped and no process of any task is left.
    pub fn next_event(&mut self) -> Option<Event> {
        while self.is_running() {
            if let Some(event) = self.event_within(self.attendance.patience_left().unwrap_or(Duration::MAX)) {
                return Some(event);
            } else if let Some(missing) = self.attendance.missing() {
                return Some(Event::Warning(missing));
            }
        }
        let is_stranded = self.server.counts().unfinished() > 0 && self.control.signal().is_none();
        self.warning
            .take()
            .or_else(|| self.attendance.close(is_stranded && self.control.local.is_none()))
            .map(Event::Warning)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.server_runs || self.workers_run
    }

    /// Whichever of the server and the workers ends first takes the other along.
    pub(crate) fn event_within(&mut self, most: Duration) -> Option<Event> {
        let event =
            self.warning.take().map(Event::Warning).or_else(|| self.events.recv_timeout(most).ok())?;
        match &event {
            Event::Server(Notice::Committed(commit)) => {
                for (_, worker) in
                    commit.workers.iter().filter(|(_, worker)| !self.earlier.contains(&worker.profile.token))
                {
                    self.warning = self.attendance.enter(&worker.profile).or(self.warning.take());
                    match worker.end {
                        None => self.present.insert(worker.profile.token),
                        Some(_) => self.present.remove(&worker.profile.token),
                    };
                }
            }
            Event::Server(Notice::Stopped) => {
                self.server_runs = false;
                self.access.iter().for_each(|path| _ = std::fs::remove_file(path));
                self.control.server_has_stopped.get_or_init(|| ());
                self.control.send_off(Leave::Kill);
            }
            Event::WorkersGone(_) if self.outlives_workers => self.workers_run = false,
            Event::WorkersGone(_) => {
                self.workers_run = false;
                // Of a local worker, we know that nothing runs any more.
                self.control.local.iter().for_each(|(token, _)| self.server.handle().worker_died(*token));
                self.server.handle().stop(false);
            }
            _ => {}
        }
        if let Some((_, leave)) = self.control.signal() {
            // Again and again, for workers that join late.
            self.control.send_off(leave);
            // A launcher that hangs would bring none, and is ended only once the server has stopped.
            if self.control.local.is_none() && self.present.is_empty() {
                self.server.handle().stop(true);
            }
        }
        Some(event)
    }
}
