//! The server itself.

use std::time::{Duration, Instant};

use berth_server::Owner;
use berth_wire::Client;
use berth_wire::api::{Request, Response, Status};

use crate::error::{Result, answer};
use crate::folder::Folder;

/// How long the store may take to be closed once the server has hung up.
const CLOSING_TIME: Duration = Duration::from_secs(60);

impl Folder {
    pub fn status(&mut self) -> Result<Status> {
        Ok(answer!(self.call(&Request::Status)?, Response::Status(status) => status))
    }

    /// Gives its pid, once another could be started.
    pub fn stop_server(mut self, with_workers: bool) -> Result<u32> {
        let (pid, path) = (self.status()?.pid, self.path.clone());
        self.call(&Request::Stop(with_workers))?;
        self.into_client().into_iter().for_each(Client::wait_for_close);
        let start = Instant::now();
        while Owner::current(&path)?.is_some_and(|holder| holder.pid == pid) && start.elapsed() < CLOSING_TIME
        {
            std::thread::sleep(Duration::from_millis(5));
        }
        Ok(pid)
    }
}
