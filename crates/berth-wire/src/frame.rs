//! Messages as bytes on a stream, with no I/O of its own.
//!
//! A frame is a 32-bit length and so many bytes. On an encrypted connection the frames are cut into
//! records of a 16-bit length and one Noise message.

use std::sync::Arc;

use snow::StatelessTransportState;

use crate::Error;

/// Several times the largest message: a loan with an environment and a megabyte of entries.
pub const MAX_FRAME_BYTES: usize = 16 << 20;

const TAG_BYTES: usize = 16;
const KEPT_BYTES: usize = 4 << 10;
const RECORD_TEXT_BYTES: usize = u16::MAX as usize - TAG_BYTES;

/// One direction of an encrypted connection.
struct Cipher {
    state: Arc<StatelessTransportState>,
    nonce: u64,
}

/// The default does not encrypt, and is for a socket pair between our own processes.
#[derive(Default)]
pub struct Sealer(Option<Cipher>);

impl Sealer {
    pub(crate) fn encrypting(state: Arc<StatelessTransportState>) -> Self {
        Self(Some(Cipher { state, nonce: 0 }))
    }

    /// Appends the bytes to send for one message.
    pub fn seal(&mut self, message: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        if message.len() > MAX_FRAME_BYTES {
            return Err(Error::TooLarge { size: message.len(), limit: MAX_FRAME_BYTES });
        }
        self.seal_bytes(&[&(message.len() as u32).to_be_bytes(), message].concat(), out)
    }

    /// Appends any bytes of the stream of frames.
    pub fn seal_bytes(&mut self, bytes: &[u8], out: &mut Vec<u8>) -> Result<(), Error> {
        let Some(Cipher { state, nonce }) = &mut self.0 else {
            out.extend_from_slice(bytes);
            return Ok(());
        };
        for text in bytes.chunks(RECORD_TEXT_BYTES) {
            out.extend_from_slice(&((text.len() + TAG_BYTES) as u16).to_be_bytes());
            let start = out.len();
            out.resize(start + text.len() + TAG_BYTES, 0);
            state.write_message(*nonce, text, &mut out[start..])?;
            *nonce += 1;
        }
        Ok(())
    }
}

/// The default does not decrypt.
#[derive(Default)]
pub struct Opener {
    cipher: Option<Cipher>,
    records: Vec<u8>,
    frames: Vec<u8>,
}

impl Opener {
    pub(crate) fn decrypting(state: Arc<StatelessTransportState>) -> Self {
        Self { cipher: Some(Cipher { state, nonce: 0 }), ..Self::default() }
    }

    /// Where to append the bytes that arrive.
    pub fn input(&mut self) -> &mut Vec<u8> {
        if self.cipher.is_some() { &mut self.records } else { &mut self.frames }
    }

    /// The next message, once all of it has arrived. One above `limit` is refused as soon as its
    /// length is known, not when it has been received.
    pub fn open<T: for<'b> minicbor::Decode<'b, ()>>(&mut self, limit: usize) -> Result<Option<T>, Error> {
        Ok(self.open_with(limit, |frame| minicbor::decode(frame))?.transpose()?)
    }

    /// The same, for a caller that wants the message's bytes.
    pub fn open_with<T>(&mut self, limit: usize, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>, Error> {
        loop {
            if let Some((length, rest)) = self.frames.split_first_chunk() {
                let size = u32::from_be_bytes(*length) as usize;
                if size > limit {
                    return Err(Error::TooLarge { size, limit });
                }
                if let Some(frame) = rest.get(..size) {
                    let message = read(frame);
                    self.frames.drain(..4 + size);
                    return Ok(Some(message));
                }
            }
            if !self.decrypt_record(limit)? {
                return Ok(None);
            }
        }
    }

    /// Frees what a burst has left behind. Thousands of connections would each keep their largest.
    pub fn trim(&mut self) {
        for buffer in [&mut self.records, &mut self.frames] {
            if buffer.is_empty() && buffer.capacity() > KEPT_BYTES {
                *buffer = Vec::new();
            }
        }
    }

    fn decrypt_record(&mut self, limit: usize) -> Result<bool, Error> {
        let (Some(Cipher { state, nonce }), Some((length, rest))) =
            (&mut self.cipher, self.records.split_first_chunk())
        else {
            return Ok(false);
        };
        let size = usize::from(u16::from_be_bytes(*length));
        if size > limit.saturating_add(4 + TAG_BYTES) {
            return Err(Error::TooLarge { size, limit });
        }
        let Some(record) = rest.get(..size) else { return Ok(false) };
        let start = self.frames.len();
        self.frames.resize(start + size, 0);
        let length =
            state.read_message(*nonce, record, &mut self.frames[start..]).map_err(|_| Error::Tampered)?;
        self.frames.truncate(start + length);
        self.records.drain(..2 + size);
        *nonce += 1;
        Ok(true)
    }
}
