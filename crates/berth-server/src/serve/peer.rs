//! One connection, with frames in and out.

use std::io;
use std::time::Duration;

use berth_wire::api::Role;
use berth_wire::frame::{MAX_FRAME_BYTES, Opener, Sealer};
use berth_wire::handshake::{self, GREETING_BYTES};
use berth_wire::{Error, Key};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The first frame is a [`Role`], with room for it to grow.
const STRANGER_FRAME_BYTES: usize = 256;
const READ_BYTES: usize = 2 << 10;
/// A peer that takes nothing for this long is dropped, with the answer that it was holding up.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Peer {
    pub reader: Reader,
    pub writer: Writer,
    /// The version that is spoken.
    pub protocol: u16,
}

pub(super) struct Reader {
    stream: Box<dyn AsyncRead + Send + Unpin>,
    opener: Opener,
}

pub(super) struct Writer {
    stream: Box<dyn AsyncWrite + Send + Unpin>,
    sealer: Sealer,
}

impl Peer {
    pub fn trusted(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self::new(tokio::net::UnixStream::from_std(stream)?, Sealer::default(), Opener::default()))
    }

    fn new(stream: impl AsyncRead + AsyncWrite + Send + 'static, sealer: Sealer, opener: Opener) -> Self {
        let (read, write) = tokio::io::split(stream);
        Self {
            reader: Reader { stream: Box::new(read), opener },
            writer: Writer { stream: Box::new(write), sealer },
            protocol: berth_core::protocol::VERSION,
        }
    }

    pub async fn authenticate(
        mut stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        key: &Key,
    ) -> Result<(Self, Role), Error> {
        let mut greeting = [0; GREETING_BYTES];
        stream.read_exact(&mut greeting).await?;
        let response = handshake::respond(key, &greeting);
        if let Err(Error::WrongKey) = response {
            stream.write_all(&handshake::refusal()).await?;
        }
        let (answer, sealer, opener) = response?;
        stream.write_all(&answer).await?;
        let mut peer = Self { protocol: handshake::version(&answer)?, ..Self::new(stream, sealer, opener) };
        let role = peer.reader.receive_up_to(STRANGER_FRAME_BYTES).await?;
        Ok((peer, role))
    }
}

impl Reader {
    pub async fn receive<T: for<'b> minicbor::Decode<'b, ()>>(&mut self) -> Result<T, Error> {
        self.receive_up_to(MAX_FRAME_BYTES).await
    }

    async fn receive_up_to<T: for<'b> minicbor::Decode<'b, ()>>(&mut self, limit: usize) -> Result<T, Error> {
        Ok(self.receive_with(limit, |frame| minicbor::decode(frame)).await??)
    }

    pub async fn receive_with<T>(&mut self, limit: usize, read: impl Fn(&[u8]) -> T) -> Result<T, Error> {
        loop {
            if let Some(message) = self.opener.open_with(limit, &read)? {
                return Ok(message);
            }
            self.opener.trim();
            // The buffer grows with the traffic, so thousands of quiet workers cost little.
            self.opener.input().reserve(READ_BYTES);
            if self.stream.read_buf(self.opener.input()).await? == 0 {
                return Err(Error::Closed);
            }
        }
    }
}

impl Writer {
    /// In one write, so that the peer gets them together.
    pub async fn send(&mut self, messages: &[Vec<u8>]) -> Result<(), Error> {
        let mut bytes = Vec::new();
        messages.iter().try_for_each(|message| self.sealer.seal(message, &mut bytes))?;
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            tokio::time::timeout(WRITE_TIMEOUT, self.stream.write_buf(&mut rest))
                .await
                .map_err(io::Error::from)??;
        }
        Ok(())
    }
}
