//! Reaching a state folder: through its server if one runs, and else by reading its store.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_server::{Kind, Owner, Store};
use berth_wire::api::{JobSummary, Query, Request, Response};
use berth_wire::{Access, Client};

use crate::cli::Global;
use crate::commands::run::history;
use crate::error::{Error, Result, refuse};
use crate::show;

/// A server that has claimed its folder is listening within moments.
const STARTUP: Duration = Duration::from_secs(3);
/// How long a waiting client outlasts its server: as long as workers do by default.
const OUTAGE: Duration = Duration::from_secs(15 * 60);
const RETRY: Duration = Duration::from_millis(100);

/// Takes the expected kind of answer out of a [`Response`].
macro_rules! answer {
    ($response:expr, $pattern:pat => $value:expr) => {
        match $response {
            $pattern => $value,
            _ => {
                return Err($crate::error::Error::System("the server gave an answer of the wrong kind".into()))
            }
        }
    };
}
pub(crate) use answer;

pub fn home() -> Result<PathBuf> {
    let Some(home) = std::env::home_dir() else {
        refuse!("there is no home folder; name a state folder with --dir")
    };
    Ok(home.join(".berth"))
}

/// The absolute path of the state folder that the user means.
pub fn path(global: &Global) -> Result<PathBuf> {
    let from_variable = std::env::var_os("BERTH_DIR").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    match global.dir.clone().or(from_variable) {
        _ if global.last_run => history::newest(),
        Some(dir) => absolute(&dir),
        None => home(),
    }
}

/// `--dir=~/x` reaches us with its tilde.
pub fn absolute(dir: &Path) -> Result<PathBuf> {
    Ok(std::path::absolute(berth_spec::paths::of_file(dir, &show::submitter())?)?)
}

/// For commands that show what is going on now: with no server in the usual folder, the newest live run's.
pub fn in_use(global: &Global) -> Result<PathBuf> {
    let usual = path(global)?;
    let is_meant = global.dir.is_some() || global.last_run || matches!(Owner::current(&usual), Ok(Some(_)));
    Ok(if is_meant { usual } else { history::newest_live().unwrap_or(usual) })
}

enum Source {
    Server(Client),
    Store(Box<Store>),
}

pub struct Folder {
    pub path: PathBuf,
    source: Source,
    /// Whether it waits for a server that has gone.
    is_patient: bool,
}

impl Folder {
    /// For commands that change something.
    pub fn connect(global: &Global) -> Result<Self> {
        Self::connect_to(path(global)?)
    }

    pub fn connect_to(path: PathBuf) -> Result<Self> {
        let client = reach(&path)?.ok_or_else(|| no_server(&path))?;
        Ok(Self { path, source: Source::Server(client), is_patient: true })
    }

    /// For commands that only read.
    pub fn open(global: &Global) -> Result<Self> {
        let path = path(global)?;
        match reach(&path) {
            Ok(Some(client)) => return Ok(Self { path, source: Source::Server(client), is_patient: true }),
            Ok(None) if !Store::exists(&path) => return Err(no_server(&path)),
            Ok(None) => {}
            Err(Error::System(why)) if Store::exists(&path) => {
                show::warning(&format!("{why}; showing what is on disk"))
            }
            Err(error) => return Err(error),
        }
        let store = Store::open_to_read(&path)?;
        if store.unended_workers()?.iter().any(|(_, worker)| !worker.profile.of_run) {
            show::note("no server is running, so this is what the last one knew");
        }
        Ok(Self { source: Source::Store(Box::new(store)), path, is_patient: true })
    }

    /// For a command that has the whole screen, and tries again by itself: it neither prints nor waits.
    pub fn glance(path: PathBuf) -> Result<Self> {
        let source = match reach(&path)? {
            Some(client) => Source::Server(client),
            None if Store::exists(&path) => Source::Store(Box::new(Store::open_to_read(&path)?)),
            None => return Err(no_server(&path)),
        };
        Ok(Self { path, source, is_patient: false })
    }

    pub fn is_live(&self) -> bool {
        matches!(self.source, Source::Server(_))
    }

    /// The version that its server speaks.
    pub fn protocol(&self) -> Option<u16> {
        if let Source::Server(client) = &self.source { Some(client.protocol()) } else { None }
    }

    pub fn into_client(self) -> Option<Client> {
        if let Source::Server(client) = self.source { Some(client) } else { None }
    }

    pub fn call(&mut self, request: &Request) -> Result<Response> {
        let Source::Server(client) = &mut self.source else { return Err(no_server(&self.path)) };
        accepted(client.call(request)?)
    }

    /// Asking twice does no harm, so this goes on when the server is restarted meanwhile.
    pub fn read(&mut self, query: Query) -> Result<Response> {
        let request = Request::Read(query);
        match (self.repeat(&request)?, request, &mut self.source) {
            (Some(response), ..) => Ok(response),
            (None, Request::Read(query), Source::Store(store)) => Ok(store.answer(query)?),
            _ => Err(no_server(&self.path)),
        }
    }

    /// `None` if there is no server, or none any more.
    fn repeat(&mut self, request: &Request) -> Result<Option<Response>> {
        while let Source::Server(client) = &mut self.source {
            match client.call(request) {
                Ok(response) => return accepted(response).map(Some),
                Err(berth_wire::Error::Io(_) | berth_wire::Error::Closed) if self.is_patient => {
                    self.source = self.outlast_outage()?
                }
                Err(error) => return Err(error.into()),
            }
        }
        Ok(None)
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
                show::warning("lost the server; waiting for it to come back");
            }
            std::thread::sleep(RETRY.max(start.elapsed() / 20));
        }
        Err(no_server(&self.path))
    }

    pub fn job(&mut self, id: JobId) -> Result<JobSummary> {
        let found = answer!(self.read(Query::Jobs(id.0..id.0.saturating_add(1)))?, Response::Jobs(mut jobs) => jobs.pop());
        found.ok_or_else(|| Error::Usage(format!("there is no job {id}")))
    }

    /// Gives the job once it has finished or `most` has passed.
    pub fn wait(&mut self, id: JobId, most: Duration) -> Result<JobSummary> {
        if !self.is_live() && self.job(id)?.counts.unfinished() > 0 {
            self.source = self.outlast_outage()?;
        }
        match self.repeat(&Request::Wait(id, most.as_millis() as u64))? {
            Some(response) => {
                answer!(response, Response::Jobs(mut jobs) => jobs.pop().ok_or_else(|| no_server(&self.path)))
            }
            None => Some(self.job(id)?)
                .filter(|job| job.counts.unfinished() == 0)
                .ok_or_else(|| no_server(&self.path)),
        }
    }
}

fn accepted(response: Response) -> Result<Response> {
    match response {
        Response::Refused(why) => Err(Error::Usage(why)),
        Response::Failed(why) => Err(Error::System(why)),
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
            Some(holder) => return Err(Error::System(format!("cannot reach {holder}: {cause}"))),
            None => {
                return Err(Error::System(format!("cannot reach the server of {}: {cause}", path.display())));
            }
        }
    }
}

/// What a suggested command needs to reach this folder: nothing, or ` --dir PATH`.
pub fn flag(path: &Path) -> String {
    let by_default = Global { dir: None, last_run: false, json: false };
    match self::path(&by_default).is_ok_and(|usual| usual == path) {
        true => String::new(),
        false => format!(" --dir {}", show::shell_word(path.as_os_str().as_encoded_bytes())),
    }
}

pub fn no_server(path: &Path) -> Error {
    let dir = flag(path);
    if Store::open_to_read(path).is_ok_and(|store| matches!(store.job_of_run(), Ok(Some(_)))) {
        return Error::System(format!(
            "{} belongs to a `berth run` that has ended; `berth run{dir}` runs what has not succeeded",
            path.display()
        ));
    }
    let missing = if path.exists() { "" } else { ", which does not exist" };
    Error::System(format!(
        "no server is running in {}{missing}; start one with `berth server start --detach{dir}`",
        path.display()
    ))
}
