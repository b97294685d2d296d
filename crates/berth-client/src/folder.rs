//! Reaching a state folder: through its server if one runs, and else by reading its store.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_server::{Kind, Owner, Store};
use berth_spec::{Remark, Tell, words};
use berth_wire::api::{Query, Request, Response};
use berth_wire::{Access, Client};

use crate::error::{Error, Result};

/// A server that has claimed its folder is listening within moments.
const STARTUP: Duration = Duration::from_secs(3);
/// How long a waiting client outlasts its server: as long as workers do by default.
const OUTAGE: Duration = Duration::from_secs(15 * 60);
const RETRY: Duration = Duration::from_millis(100);
/// A server that is short of descriptors hangs up on those who wait, who then ask only this often.
const BETWEEN_OUTAGES: Duration = Duration::from_secs(1);

enum Source {
    Server(Client),
    Store(Box<Store>),
}

/// A state folder, as a client sees it. Whatever only reads goes on when the server is restarted meanwhile.
pub struct Folder {
    pub path: PathBuf,
    source: Source,
    /// Whether it waits for a server that has gone.
    is_patient: bool,
    pub(crate) outages: u64,
    last_outage: Option<Instant>,
    pub(crate) tell: Tell,
    /// The last job of which it has warned that no worker could hold its tasks.
    pub(crate) too_large: Option<berth_core::JobId>,
}

impl Folder {
    fn new(path: PathBuf, source: Source, tell: Tell) -> Self {
        Self { path, source, is_patient: true, outages: 0, last_outage: None, tell, too_large: None }
    }

    /// For changing something, which takes a server.
    pub fn connect(path: PathBuf, tell: Tell) -> Result<Self> {
        match reach(&path)? {
            Some(client) => Ok(Self::new(path, Source::Server(client), tell)),
            None => Err(Error::NoServer(path)),
        }
    }

    /// For reading, with a server or without.
    pub fn open(path: PathBuf, tell: Tell) -> Result<Self> {
        match reach(&path) {
            Ok(Some(client)) => return Ok(Self::new(path, Source::Server(client), tell)),
            Ok(None) if !Store::exists(&path) => return Err(Error::NoServer(path)),
            Ok(None) => {}
            Err(error) if Store::exists(&path) => {
                tell(&Remark::Warning(format!("{error}; showing what is on disk")))
            }
            Err(error) => return Err(error),
        }
        let store = Store::open_to_read(&path)?;
        if store.unended_workers()?.iter().any(|(_, worker)| !worker.profile.of_run) {
            tell(&Remark::Note("no server is running, so this is what the last one knew".into()));
        }
        Ok(Self::new(path, Source::Store(Box::new(store)), tell))
    }

    /// For a caller that tries again by itself: it neither tells anything nor waits for a server.
    pub fn glance(path: PathBuf) -> Result<Self> {
        let source = match reach(&path)? {
            Some(client) => Source::Server(client),
            None if Store::exists(&path) => Source::Store(Box::new(Store::open_to_read(&path)?)),
            None => return Err(Error::NoServer(path)),
        };
        Ok(Self { is_patient: false, ..Self::new(path, source, |_| {}) })
    }

    pub fn telling(self, tell: Tell) -> Self {
        Self { tell, ..self }
    }

    /// Whether a server answers for it.
    pub fn is_live(&self) -> bool {
        matches!(self.source, Source::Server(_))
    }

    /// The version that its server speaks.
    pub fn protocol(&self) -> Option<u16> {
        if let Source::Server(client) = &self.source { Some(client.protocol()) } else { None }
    }

    pub(crate) fn speaks(&self, protocol: u16) -> bool {
        self.protocol().is_none_or(|theirs| theirs >= protocol)
    }

    /// Whether its one job is that of a `berth run` which has ended.
    pub fn is_of_ended_run(&self) -> bool {
        matches!(&self.source, Source::Store(store) if matches!(store.job_of_run(), Ok(Some(_))))
    }

    pub(crate) fn into_client(self) -> Option<Client> {
        if let Source::Server(client) = self.source { Some(client) } else { None }
    }

    /// Never sends a request twice.
    pub(crate) fn call(&mut self, request: &Request) -> Result<Response> {
        let Source::Server(client) = &mut self.source else { return Err(Error::NoServer(self.path.clone())) };
        check_protocol(client, request)?;
        accepted(client.call(request)?)
    }

    pub(crate) fn read(&mut self, query: Query) -> Result<Response> {
        self.read_if_understood(query)?.ok_or(Error::WrongAnswer)
    }

    /// `None` from a server of protocol 1, if it is asked for events. Any outage may bring such a one.
    pub(crate) fn read_if_understood(&mut self, query: Query) -> Result<Option<Response>> {
        let request = Request::Read(query);
        loop {
            let client = match (&mut self.source, &request) {
                (Source::Server(client), Request::Read(Query::Events(_))) if client.protocol() == 1 => {
                    return Ok(None);
                }
                (Source::Server(client), _) => client,
                (Source::Store(store), _) => {
                    let Request::Read(query) = request else { unreachable!("it was made so above") };
                    return Ok(Some(store.answer(query)?));
                }
            };
            check_protocol(client, &request)?;
            match client.call(&request) {
                Ok(response) => return accepted(response).map(Some),
                Err(berth_wire::Error::Io(_) | berth_wire::Error::Closed) if self.is_patient => {
                    self.reconnect()?
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    pub(crate) fn reconnect(&mut self) -> Result<()> {
        if let Some(last) = self.last_outage {
            std::thread::sleep(BETWEEN_OUTAGES.saturating_sub(last.elapsed()));
        }
        (self.source, self.outages) = (self.outlast_outage()?, self.outages + 1);
        self.last_outage = Some(Instant::now());
        Ok(())
    }

    /// Waits for a server that crashed or left its workers running. After any other, what is on
    /// disk is the last word.
    fn outlast_outage(&self) -> Result<Source> {
        let (start, mut said) = (Instant::now(), false);
        while start.elapsed() < OUTAGE {
            match reach(&self.path) {
                Ok(Some(client)) => return Ok(Source::Server(client)),
                Ok(None) if Owner::last(&self.path)?.is_none_or(|holder| holder.kind == Kind::Run) => {
                    let store = Store::open_to_read(&self.path)?;
                    if store.unended_workers()?.iter().all(|(_, worker)| worker.profile.of_run) {
                        return Ok(Source::Store(Box::new(store)));
                    }
                }
                _ => {}
            }
            if !std::mem::replace(&mut said, true) {
                (self.tell)(&Remark::Warning("lost the server; waiting for it to come back".into()));
            }
            std::thread::sleep(RETRY.max(start.elapsed() / 20));
        }
        let cause = format!("it has not answered for {}", words::duration(OUTAGE));
        Err(Error::Unreachable { server: format!("the server of {}", self.path.display()), cause })
    }
}

pub(crate) const RESTART: &str =
    "restart it with `berth server stop --keep-workers` and `berth server start`";

fn check_protocol(client: &Client, request: &Request) -> Result<()> {
    match request.protocol() > client.protocol() {
        true => Err(Error::Refused(format!("the server is an older Berth, which cannot do that; {RESTART}"))),
        false => Ok(()),
    }
}

fn accepted(response: Response) -> Result<Response> {
    match response {
        Response::Refused(why) => Err(Error::Refused(why)),
        Response::Failed(why) => Err(Error::Failed(why)),
        response => Ok(response),
    }
}

/// `None` if no server has the folder. One with only a copy of the access file says nothing about
/// that, so there we just try.
fn reach(path: &Path) -> Result<Option<Client>> {
    let start = Instant::now();
    loop {
        let holder = Owner::current(path)?;
        if holder.is_none() && (Store::exists(path) || !Access::path(path).exists()) {
            return Ok(None);
        }
        let cause = match Access::read(path).map(|access| Client::connect(&access)) {
            Ok(Ok(client)) => return Ok(Some(client)),
            Ok(Err(error)) => error.to_string(),
            Err(error) => format!("cannot read {}: {error}", Access::path(path).display()),
        };
        match holder {
            Some(holder) if holder.is_alive() == Some(true) && start.elapsed() < STARTUP => {
                std::thread::sleep(RETRY / 5)
            }
            Some(holder) => return Err(Error::Unreachable { server: holder.to_string(), cause }),
            None => {
                return Err(Error::Unreachable {
                    server: format!("the server of {}", path.display()),
                    cause,
                });
            }
        }
    }
}
