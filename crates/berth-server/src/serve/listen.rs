//! The server's sockets, and letting in only those who hold the key.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use berth_wire::api::Role;
use berth_wire::{Access, Key, identity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{Backlog, listen};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::AbortHandle;

use super::peer::Peer;
use super::{Shared, clients, workers};
use crate::error::{Error, cannot};

/// How long a peer has to prove that it holds the key.
const STRANGER_TIME: Duration = Duration::from_secs(3);
/// With more strangers than this, the one that has waited longest is dropped. A real peer is one
/// for a single round trip, and the rest of the usual 1,024 descriptors stay free.
const MAX_STRANGERS: usize = 256;

/// `ADDR[:PORT]`. The default is every address.
#[derive(Clone, Debug, Default)]
pub struct Listen {
    address: Option<IpAddr>,
    port: Option<u16>,
}

impl Listen {
    /// For another server, maybe on another host. There, only "nobody from outside" still has a meaning.
    pub fn elsewhere(&self) -> Self {
        Self { address: self.address.filter(IpAddr::is_loopback), port: None }
    }
}

impl std::str::FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Ok(address) = text.trim_matches(['[', ']']).parse() {
            return Ok(Self { address: Some(address), port: None });
        }
        let (host, port) = text.rsplit_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
        let port =
            port.map(|port| port.parse().map_err(|_| format!("`{port}` is not a port"))).transpose()?;
        let resolve =
            || (host.trim_matches(['[', ']']), 0).to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
        let address = (!host.is_empty())
            .then(|| resolve().ok_or(format!("`{host}` is neither an address nor a known host")))
            .transpose()?;
        Ok(Self { address: address.map(|address| address.ip()), port })
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.map_or(Ok(()), |address| {
            if address.is_ipv6() { write!(f, "[{address}]") } else { write!(f, "{address}") }
        })?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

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

fn bind(wish: &Listen, last_port: Option<u16>) -> io::Result<TcpListener> {
    // Every worker takes a descriptor. If the limit cannot be raised, fewer fit.
    let _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let ports = wish.port.map_or_else(|| last_port.into_iter().chain([0]).collect(), |port| vec![port]);
    // The IPv6 wildcard takes IPv4 too, on hosts that have IPv6.
    let addresses = wish
        .address
        .map_or(vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()], |address| vec![address]);
    let choices: Vec<SocketAddr> = ports
        .iter()
        .flat_map(|port| addresses.iter().map(|address| SocketAddr::new(*address, *port)))
        .collect();
    let listener = TcpListener::bind(&choices[..])?;
    // After a restart, all workers come back at once.
    listen(&listener, Backlog::MAXALLOWABLE)?;
    Ok(listener)
}

/// A login node has several networks, and its name often belongs to one that compute nodes cannot
/// reach. Loopback comes last: on another node it leads nowhere.
fn advertised(bound: SocketAddr) -> Vec<String> {
    if !bound.ip().is_unspecified() {
        return vec![bound.to_string()];
    }
    let of_interfaces = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|interface| {
        let address = interface.address?;
        let v6 = address
            .as_sockaddr_in6()
            .map(|v6| v6.ip())
            .filter(|v6| bound.is_ipv6() && !v6.is_unicast_link_local());
        address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))
    });
    let (loopback, outer): (Vec<IpAddr>, Vec<IpAddr>) = of_interfaces.partition(IpAddr::is_loopback);
    let with_port = |address: IpAddr| SocketAddr::new(address, bound.port()).to_string();
    let name = format!("{}:{}", identity::host(), bound.port());
    outer
        .into_iter()
        .map(with_port)
        .chain([name])
        .chain(loopback.into_iter().take(1).map(with_port))
        .collect()
}

impl Listeners {
    pub fn serve(self, shared: &Arc<Shared>) -> io::Result<()> {
        self.local.set_nonblocking(true)?;
        let (local, mut door) = (tokio::net::UnixListener::from_std(self.local)?, Door::new(shared));
        tokio::spawn(async move {
            loop {
                door.admit(local.accept().await.map(|(stream, _)| stream)).await;
            }
        });
        let Some(network) = self.network else { return Ok(()) };
        network.set_nonblocking(true)?;
        let (network, mut door) = (tokio::net::TcpListener::from_std(network)?, Door::new(shared));
        tokio::spawn(async move {
            loop {
                door.admit(
                    network.accept().await.and_then(|(stream, _)| stream.set_nodelay(true).map(|()| stream)),
                )
                .await;
            }
        });
        Ok(())
    }
}

struct Door {
    shared: Arc<Shared>,
    strangers: VecDeque<AbortHandle>,
}

impl Door {
    fn new(shared: &Arc<Shared>) -> Self {
        Self { shared: shared.clone(), strangers: VecDeque::new() }
    }

    async fn admit(&mut self, stream: io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static>) {
        // Most likely we are out of descriptors, and trying again at once would only spin.
        let Ok(stream) = stream else { return tokio::time::sleep(Duration::from_millis(50)).await };
        self.strangers.retain(|stranger| !stranger.is_finished());
        if self.strangers.len() >= MAX_STRANGERS {
            self.strangers.pop_front().iter().for_each(AbortHandle::abort);
        }
        let shared = self.shared.clone();
        let checking = tokio::spawn(async move {
            match tokio::time::timeout(STRANGER_TIME, Peer::authenticate(stream, &shared.access.key)).await {
                Ok(Ok((peer, Role::Client))) => drop(tokio::spawn(clients::converse(shared, peer))),
                Ok(Ok((peer, Role::Worker))) => drop(tokio::spawn(workers::converse(shared, peer))),
                // Not logged, or anyone could fill the disk.
                Ok(Err(_)) | Err(_) => {}
            }
        });
        self.strangers.push_back(checking.abort_handle());
        // Those who are in the middle of a handshake go on before the next stranger comes in.
        tokio::task::yield_now().await;
    }
}
