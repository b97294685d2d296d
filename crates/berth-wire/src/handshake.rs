//! Proves that both sides hold the key, agrees on a version, and derives the session's keys.
//!
//! Each side sends one greeting of a fixed size, so a stranger can make the other allocate nothing.
//! It is `Noise_NNpsk0`: a key that leaks later does not open recorded traffic.

use std::sync::Arc;

use berth_core::protocol::VERSION;
use snow::{Builder, HandshakeState};

use crate::frame::{Opener, Sealer};
use crate::{Error, Key};

const MAGIC: &[u8; 6] = b"berth\0";
const HEADER_BYTES: usize = MAGIC.len() + 2;
/// A header, an ephemeral public key and a tag.
pub const GREETING_BYTES: usize = HEADER_BYTES + 32 + 16;

pub type Greeting = [u8; GREETING_BYTES];

fn greeting(version: u16) -> Greeting {
    let mut greeting = [0; GREETING_BYTES];
    greeting[..MAGIC.len()].copy_from_slice(MAGIC);
    greeting[MAGIC.len()..HEADER_BYTES].copy_from_slice(&version.to_be_bytes());
    greeting
}

/// Of an answer, this is the version that is spoken.
pub fn version(greeting: &Greeting) -> Result<u16, Error> {
    let version = u16::from_be_bytes([greeting[MAGIC.len()], greeting[MAGIC.len() + 1]]);
    if greeting.starts_with(MAGIC) { Ok(version) } else { Err(Error::NotBerth) }
}

/// The client's header is part of what the key signs.
fn builder<'a>(key: &'a Key, header: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
    Builder::new("Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s".parse()?).psk(0, &key.0)?.prologue(header)
}

fn ciphers(state: HandshakeState) -> Result<(Sealer, Opener), snow::Error> {
    let cipher = Arc::new(state.into_stateless_transport_mode()?);
    Ok((Sealer::encrypting(cipher.clone()), Opener::decrypting(cipher)))
}

impl From<snow::Error> for Error {
    fn from(error: snow::Error) -> Self {
        match error {
            snow::Error::Decrypt => Self::WrongKey,
            other => Self::Io(std::io::Error::other(other.to_string())),
        }
    }
}

/// The side that connects.
pub struct Initiator(HandshakeState);

impl Initiator {
    pub fn start(key: &Key) -> Result<(Self, Greeting), Error> {
        let mut greeting = greeting(VERSION);
        let (header, body) = greeting.split_at_mut(HEADER_BYTES);
        let mut state = builder(key, header)?.build_initiator()?;
        state.write_message(&[], body)?;
        Ok((Self(state), greeting))
    }

    pub fn finish(mut self, answer: &Greeting) -> Result<(Sealer, Opener), Error> {
        version(answer)?;
        self.0.read_message(&answer[HEADER_BYTES..], &mut [])?;
        Ok(ciphers(self.0)?)
    }
}

/// The side that listens. A greeting can be replayed, so a peer has proved itself only once its
/// first frame has been opened.
pub fn respond(key: &Key, theirs: &Greeting) -> Result<(Greeting, Sealer, Opener), Error> {
    let mut answer = greeting(version(theirs)?.min(VERSION));
    let mut state = builder(key, &theirs[..HEADER_BYTES])?.build_responder()?;
    state.read_message(&theirs[HEADER_BYTES..], &mut [])?;
    state.write_message(&[], &mut answer[HEADER_BYTES..])?;
    let (sealer, opener) = ciphers(state)?;
    Ok((answer, sealer, opener))
}

/// Lets a user with the wrong key learn that this is the cause.
pub fn refusal() -> Greeting {
    greeting(0)
}
