//! A client's connection: one request at a time.

use std::time::Duration;

use crate::api::{Brief, Query, Request, Response, Role};
use crate::{Access, Connection, Error};

/// A server on a host that has lost power never closes the connection. The slowest honest answer,
/// retrying or forgetting a job of many millions of tasks, takes well under this.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(600);
/// For requests that are answered from memory or after a short wait.
const QUICK_TIMEOUT: Duration = Duration::from_secs(60);

pub struct Client(Connection);

impl Client {
    pub fn connect(access: &Access) -> Result<Self, Error> {
        match Connection::local(access, Role::Client) {
            Err(Error::Io(_)) => Connection::dial(access, Role::Client).map(Self),
            local => local.map(Self),
        }
    }

    /// The version that is spoken.
    pub fn protocol(&self) -> u16 {
        self.0.protocol
    }

    pub fn call(&mut self, request: &Request) -> Result<Response, Error> {
        let quick = matches!(
            request,
            Request::Status | Request::Wait(..) | Request::Read(Query::Events(_)) | Request::WorkerDied(_)
        );
        self.0.receiver.set_timeout(Some(if quick { QUICK_TIMEOUT } else { ANSWER_TIMEOUT }))?;
        tracing::debug!("asking {}", Brief(request));
        self.0.sender.send(request)?;
        self.0.receiver.receive()
    }

    /// Returns when the server has closed the connection, as it does last of all when it stops.
    pub fn wait_for_close(mut self) {
        while self.0.receiver.receive::<Response>().is_ok() {}
    }
}
