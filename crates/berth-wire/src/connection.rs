//! Blocking connections, for clients and workers.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use crate::api::Role;
use crate::frame::{MAX_FRAME_BYTES, Opener, Sealer};
use crate::handshake::{self, GREETING_BYTES, Initiator};
use crate::{Access, Error, Key};

/// For connecting, and again for the handshake.
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an address is tried alone before the next one is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);
const READ_BYTES: usize = 64 << 10;

enum Socket {
    Tcp(TcpStream),
    Unix(UnixStream),
}

/// Calls the same method on either kind of socket.
macro_rules! on_socket {
    ($socket:expr, $name:ident => $call:expr) => {
        match &*$socket {
            Socket::Tcp($name) => $call,
            Socket::Unix($name) => $call,
        }
    };
}

pub struct Sender {
    socket: Arc<Socket>,
    sealer: Sealer,
}

impl Sender {
    pub fn send<T: minicbor::Encode<()>>(&mut self, message: &T) -> Result<(), Error> {
        self.send_encoded(&berth_core::encode(message))
    }

    pub fn send_encoded(&mut self, message: &[u8]) -> Result<(), Error> {
        let mut bytes = Vec::new();
        self.sealer.seal(message, &mut bytes)?;
        Ok(on_socket!(self.socket, socket => { socket }.write_all(&bytes))?)
    }
}

pub struct Receiver {
    socket: Arc<Socket>,
    opener: Opener,
    buffer: Box<[u8]>,
}

impl Receiver {
    pub fn receive<T: for<'b> minicbor::Decode<'b, ()>>(&mut self) -> Result<T, Error> {
        loop {
            if let Some(message) = self.opener.open(MAX_FRAME_BYTES)? {
                return Ok(message);
            }
            match on_socket!(self.socket, socket => { socket }.read(&mut self.buffer)) {
                Ok(0) => return Err(Error::Closed),
                Ok(count) => self.opener.input().extend_from_slice(&self.buffer[..count]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(named_timeout(error).into()),
            }
        }
    }

    pub fn set_timeout(&self, timeout: Option<Duration>) -> io::Result<()> {
        on_socket!(self.socket, socket => socket.set_read_timeout(timeout))
    }

    /// Also frees a thread that is stuck in sending.
    pub fn hang_up(&self) {
        // It fails only if the connection is gone already.
        let _ = on_socket!(self.socket, socket => socket.shutdown(Shutdown::Both));
    }
}

/// A read that times out says "resource temporarily unavailable".
fn named_timeout(error: io::Error) -> io::Error {
    if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
}

pub struct Connection {
    pub sender: Sender,
    pub receiver: Receiver,
    /// The version that is spoken.
    pub protocol: u16,
}

impl Connection {
    fn new(socket: Arc<Socket>, sealer: Sealer, opener: Opener) -> Self {
        let buffer = vec![0; READ_BYTES].into();
        Self {
            sender: Sender { socket: socket.clone(), sealer },
            receiver: Receiver { socket, opener, buffer },
            protocol: berth_core::protocol::VERSION,
        }
    }

    /// One end of a socket pair between our own processes, which needs no key.
    pub fn trusted(stream: UnixStream) -> Self {
        Self::new(Arc::new(Socket::Unix(stream)), Sealer::default(), Opener::default())
    }

    fn secure(socket: Socket, key: &Key, role: Role) -> Result<Self, Error> {
        let socket = Arc::new(socket);
        let (initiator, greeting) = Initiator::start(key)?;
        let mut answer = [0; GREETING_BYTES];
        on_socket!(socket, socket => {
            socket.set_read_timeout(Some(DIAL_TIMEOUT))?;
            { socket }.write_all(&greeting)?;
            { socket }.read_exact(&mut answer).map_err(named_timeout)?;
            socket.set_read_timeout(None)?;
        });
        let (sealer, opener) = initiator.finish(&answer)?;
        let mut connection =
            Self { protocol: handshake::version(&answer)?, ..Self::new(socket, sealer, opener) };
        connection.sender.send(&role)?;
        Ok(connection)
    }

    /// The other side of [`Self::dial`], for a listener that has few peers.
    pub fn accept(mut stream: TcpStream, key: &Key) -> Result<Self, Error> {
        let mut greeting = [0; GREETING_BYTES];
        stream.set_nodelay(true).and(stream.set_read_timeout(Some(DIAL_TIMEOUT)))?;
        stream.read_exact(&mut greeting)?;
        let (answer, sealer, opener) = handshake::respond(key, &greeting)?;
        stream.write_all(&answer)?;
        let mut connection = Self::new(Arc::new(Socket::Tcp(stream)), sealer, opener);
        connection.receiver.receive::<Role>()?;
        connection.receiver.set_timeout(None)?;
        Ok(connection)
    }

    /// Reaches a server on this host without the network.
    pub fn local(access: &Access, role: Role) -> Result<Self, Error> {
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&access.socket)?)?;
        Self::secure(Socket::Unix(stream), &access.key, role)
    }

    /// Gives the first address at which the server proves itself. They are tried side by side,
    /// since one that cannot be reached often does not say so.
    pub fn dial(access: &Access, role: Role) -> Result<Self, Error> {
        let (done, results) = mpsc::channel();
        let mut failures = Vec::new();
        for address in access.addresses.clone() {
            let (done, key) = (done.clone(), access.key.clone());
            std::thread::Builder::new().spawn(move || {
                done.send(Self::dial_one(&address, &key, role).map_err(|error| (address, error))).is_ok()
            })?;
            match results.recv_timeout(HEAD_START) {
                Ok(Ok(connection)) => return Ok(connection),
                Ok(Err(failure)) => failures.push(failure),
                Err(_) => {}
            }
        }
        drop(done);
        for result in results {
            match result {
                Ok(connection) => return Ok(connection),
                Err(failure) => failures.push(failure),
            }
        }
        if failures.iter().any(|(_, error)| matches!(error, Error::WrongKey)) {
            return Err(Error::WrongKey);
        }
        let causes: Vec<String> =
            failures.iter().map(|(address, error)| format!("{address}: {error}")).collect();
        Err(io::Error::other(if causes.is_empty() {
            "it listens on no network".into()
        } else {
            causes.join("; ")
        })
        .into())
    }

    fn dial_one(address: &str, key: &Key, role: Role) -> Result<Self, Error> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in address.to_socket_addrs()? {
            stream = stream.or_else(|_| TcpStream::connect_timeout(&address, DIAL_TIMEOUT));
        }
        let stream = stream?;
        stream.set_nodelay(true)?;
        Self::secure(Socket::Tcp(stream), key, role)
    }
}
