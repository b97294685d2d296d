//! Listening on the network, and saying where.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::{fmt, io};

use berth_host::identity;
use nix::sys::socket::{Backlog, listen};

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

/// Without a port of its own, on `last_port` if that is free.
pub fn bind(wish: &Listen, last_port: Option<u16>) -> io::Result<TcpListener> {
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
pub fn advertised(bound: SocketAddr) -> Vec<String> {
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
