//! The server's sockets, and letting in only those who hold the key.

use std::collections::VecDeque;
use std::io;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use berth_host::identity;
use berth_wire::api::Role;
use berth_wire::listen::{Listen, advertised, bind};
use berth_wire::{Access, Key};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::AbortHandle;

use super::peer::Peer;
use super::{Shared, clients, workers};
use crate::error::{Error, cannot};

/// How long a peer has to prove that it holds the key.
const STRANGER_TIME: Duration = Duration::from_secs(3);
/// With more strangers than this, the one that has waited longest is dropped. A real peer is one
/// for a single round trip.
const MAX_STRANGERS: u64 = 256;
/// For the store, the log, and the commands of allocation queues.
const OWN_DESCRIPTORS: u64 = 32;
/// For a client without a permit: how long it may stay, and how long newcomers wait before they take its place.
const UNPERMITTED_TIME: Duration = Duration::from_secs(30);
const PROTECTED_TIME: Duration = Duration::from_secs(3);

pub(super) struct Listeners {
    local: UnixListener,
    network: Option<TcpListener>,
}

/// Binds the sockets and writes the access file. The key and, if it is free, the port are those of
/// the last server, so that copies of the file stay good.
pub(super) fn open(folder: &Path, wish: Option<&Listen>) -> Result<(Listeners, Access), Error> {
    let last = Access::read(folder).ok();
    let last_port = last.as_ref().and_then(|last| last.addresses.first()?.rsplit_once(':')?.1.parse().ok());
    let network = wish
        .map(|wish| bind(wish, last_port).map_err(|cause| Error::Listen { address: wish.to_string(), cause }))
        .transpose()?;
    let access = Access {
        key: last.map_or_else(Key::generate, |last| Ok(last.key))?,
        addresses: network
            .as_ref()
            .map(|listener| listener.local_addr().map(advertised))
            .transpose()?
            .unwrap_or_default(),
        socket: format!("berth-{:016x}", identity::token()?),
    };
    let local = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(&access.socket)?)?;
    access.write(folder).map_err(cannot("write", &Access::path(folder)))?;
    Ok((Listeners { local, network }, access))
}

impl Listeners {
    pub fn serve(self, shared: &Arc<Shared>) -> io::Result<()> {
        self.local.set_nonblocking(true)?;
        let (local, mut acceptor) = (tokio::net::UnixListener::from_std(self.local)?, Acceptor::new(shared));
        tokio::spawn(async move {
            loop {
                acceptor.admit(local.accept().await.map(|(stream, _)| stream)).await;
            }
        });
        let Some(network) = self.network else { return Ok(()) };
        network.set_nonblocking(true)?;
        let (network, mut acceptor) = (tokio::net::TcpListener::from_std(network)?, Acceptor::new(shared));
        tokio::spawn(async move {
            loop {
                acceptor
                    .admit(
                        network
                            .accept()
                            .await
                            .and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)),
                    )
                    .await;
            }
        });
        Ok(())
    }
}

/// Shares out descriptors, so that workers and waiting clients never take those that the store and
/// a `server stop` need.
pub(super) struct Connections {
    limit: u64,
    lasting: Arc<Semaphore>,
    has_warned: AtomicBool,
}

impl Connections {
    pub fn new() -> Self {
        let limit = berth_host::limits::raise_open_files();
        let lasting =
            limit.saturating_sub(OWN_DESCRIPTORS + 2 * Self::spare(limit)).clamp(2, u32::MAX.into());
        Self {
            limit,
            lasting: Arc::new(Semaphore::new(lasting as usize)),
            has_warned: AtomicBool::new(false),
        }
    }

    /// For each socket: how many connections may be without a permit. They are strangers, or clients
    /// that get one anyway for a moment.
    fn spare(limit: u64) -> u64 {
        (limit / 8).clamp(4, MAX_STRANGERS)
    }

    fn permit(&self) -> Option<OwnedSemaphorePermit> {
        let permit = self.lasting.clone().try_acquire_owned().ok();
        if permit.is_none() {
            self.warn();
        }
        permit
    }

    fn warn(&self) {
        if !self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::warn!("{}", self.advice());
        }
    }

    fn advice(&self) -> String {
        format!(
            "`ulimit -n` of {} allows no more connections, so further workers wait; start the server with a higher limit",
            self.limit
        )
    }

    /// While there is no room for another worker.
    pub fn trouble(&self) -> Option<String> {
        (self.lasting.available_permits() == 0).then(|| self.advice())
    }
}

struct Acceptor {
    shared: Arc<Shared>,
    /// Those without a permit, each with when it proved itself, if it has.
    strangers: VecDeque<(AbortHandle, Arc<OnceLock<Instant>>)>,
}

impl Acceptor {
    fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), strangers: VecDeque::new() }
    }

    /// A client in the middle of a command keeps its place, since it cannot send that again.
    async fn make_room(&mut self) {
        loop {
            self.strangers.retain(|(stranger, _)| !stranger.is_finished());
            if (self.strangers.len() as u64) < Connections::spare(self.shared.connections.limit) {
                return;
            }
            let may_go =
                |proved: &OnceLock<Instant>| proved.get().is_none_or(|at| at.elapsed() > PROTECTED_TIME);
            let oldest = self.strangers.iter().position(|(_, proved)| may_go(proved));
            match oldest.and_then(|position| self.strangers.remove(position)) {
                Some((stranger, _)) => return stranger.abort(),
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    }

    async fn admit(&mut self, stream: io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>) {
        // Most likely we are out of descriptors, and trying again at once would only spin.
        let Ok(stream) = stream.inspect_err(|error| {
            _ = (error.raw_os_error() == Some(nix::libc::EMFILE)).then(|| self.shared.connections.warn())
        }) else {
            return tokio::time::sleep(Duration::from_millis(50)).await;
        };
        self.make_room().await;
        let (shared, proved) = (self.shared.clone(), Arc::new(OnceLock::new()));
        let own = proved.clone();
        let checking = tokio::spawn(async move {
            // A failure is not logged, or anyone could fill the disk.
            let Ok(Ok((peer, role))) =
                tokio::time::timeout(STRANGER_TIME, Peer::authenticate(stream, &shared.access.key)).await
            else {
                return;
            };
            match (role, shared.connections.permit()) {
                (Role::Client, None) => {
                    own.get_or_init(Instant::now);
                    _ = tokio::time::timeout(UNPERMITTED_TIME, clients::converse(shared, peer, false)).await
                }
                // It keeps calling.
                (Role::Worker, None) => {}
                (role, permit) => drop(tokio::spawn(async move {
                    match role {
                        Role::Client => clients::converse(shared, peer, true).await,
                        Role::Worker => workers::converse(shared, peer).await,
                    }
                    drop(permit);
                })),
            }
        });
        self.strangers.push_back((checking.abort_handle(), proved));
        // Those who are in the middle of a handshake go on before the next stranger comes in.
        tokio::task::yield_now().await;
    }
}
