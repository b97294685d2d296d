//! Who has a state folder.

use std::time::Duration;

use berth_core::protocol::Process;
use berth_host::identity;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Server,
    Run,
}

/// The contents of an owner file. An owner that ends in good order empties it, which needs no room.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Holder {
    pub kind: Kind,
    pub host: String,
    pub pid: u32,
    pub(crate) space: String,
    pub(crate) start_ticks: u64,
    #[serde(skip)]
    pub silent_for: Duration,
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let what = if self.kind == Kind::Server { "a server" } else { "`berth run`" };
        write!(f, "{what} on {} (pid {})", self.host, self.pid)
    }
}

impl Holder {
    /// `None` if it is somewhere that we cannot see.
    pub fn is_alive(&self) -> Option<bool> {
        let boot = |space: &str| space.split('/').next().map(str::to_owned);
        let rebooted = self.host == identity::host()
            && identity::space().is_ok_and(|ours| boot(&ours) != boot(&self.space));
        let process = Process { space: self.space.clone(), pid: self.pid, start_ticks: self.start_ticks };
        if rebooted { Some(false) } else { identity::is_alive(&process) }
    }
}
