//! The socket that is an interpreter's standard input. `python/berth/_callee/kept.py` is the other side.
//!
//! A call is two lengths, the variables that differ from the last call's, and the task's entry. Each variable is
//! `NAME=VALUE`, or `NAME` to remove it, and ends in NUL. An answer is an exit code of one byte, a length and so many
//! bytes. Lengths have four bytes, the lowest first. When the socket ends, so does the interpreter.

use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use berth_core::job::{Calls, Environment};
use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};

const HEAD_BYTES: usize = 5;

pub struct Channel {
    socket: UnixStream,
    /// As the interpreter has them.
    variables: Environment,
    received: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub struct Answer {
    pub code: i32,
    pub bytes: Vec<u8>,
}

/// It has ended, or has carried something that is no answer.
#[derive(Debug, PartialEq)]
pub struct Broken;

impl Channel {
    /// With the other end, for a process that starts with these variables.
    pub fn new(variables: Environment) -> io::Result<(Self, OwnedFd)> {
        let (socket, theirs) = UnixStream::pair()?;
        Ok((Self { socket, variables, received: Vec::new() }, theirs.into()))
    }

    pub fn send(&mut self, variables: &Environment, entry: &[u8]) -> io::Result<()> {
        let mut changes = Vec::new();
        self.variables.retain(|name, _| {
            let stays = variables.contains_key(name);
            changes.extend((!stays).then(|| [name, &b"\0"[..]].concat()).into_iter().flatten());
            stays
        });
        for (name, value) in variables {
            if self.variables.get(name) != Some(value) {
                changes.extend([name, &b"="[..], value, b"\0"].into_iter().flatten());
                self.variables.insert(name.clone(), value.clone());
            }
        }
        let lengths = [changes.len(), entry.len()].map(|length| (length as u32).to_le_bytes());
        self.socket.write_all(&[lengths.as_flattened(), &changes, entry].concat())
    }

    /// Does not wait. None until all of the answer has come.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<Option<Answer>, Broken> {
        loop {
            match recv(self.socket.as_raw_fd(), buffer, MsgFlags::MSG_DONTWAIT) {
                Err(Errno::EAGAIN) => return Ok(None),
                Ok(0) | Err(_) => return Err(Broken),
                Ok(count) => self.received.extend_from_slice(&buffer[..count]),
            }
            let Some(([code, length @ ..], bytes)) = self.received.split_first_chunk::<HEAD_BYTES>() else {
                continue;
            };
            let length = u32::from_le_bytes(*length) as usize;
            if length > Calls::MAX_BYTES || bytes.len() > length {
                return Err(Broken);
            } else if bytes.len() == length {
                let answer = Answer { code: i32::from(*code), bytes: bytes.to_vec() };
                self.received.clear();
                return Ok(Some(answer));
            }
        }
    }

    /// No call follows. The one under way can still be answered.
    pub fn end(&self) {
        let _ = self.socket.shutdown(Shutdown::Write);
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> (Channel, UnixStream) {
        Channel::new(Environment::new()).map(|(ours, theirs)| (ours, theirs.into())).unwrap()
    }

    #[test]
    fn an_answer_is_the_same_however_it_is_cut() {
        let (mut random, (mut ours, mut theirs)) = (fastrand::Rng::with_seed(1), pair());
        for _ in 0..300 {
            let (code, bytes) =
                (random.u8(..), Vec::from_iter((0..random.usize(..40)).map(|_| random.u8(..))));
            let frame = [&[code][..], &(bytes.len() as u32).to_le_bytes(), &bytes].concat();
            let mut heard = Ok(None);
            for piece in frame.chunks(random.usize(1..20)) {
                assert_eq!(heard, Ok(None));
                theirs.write_all(piece).unwrap();
                heard = ours.receive(&mut vec![0; random.usize(1..30)]);
            }
            assert_eq!(heard, Ok(Some(Answer { code: code.into(), bytes })));
        }
    }

    #[test]
    fn what_is_too_long_or_more_than_one_answer_is_none() {
        for rubbish in [&b"hello, world"[..], b"\0\x01\0\0\0ab"] {
            let (mut ours, mut theirs) = pair();
            theirs.write_all(rubbish).unwrap();
            assert_eq!(ours.receive(&mut [0; 64]), Err(Broken));
        }
    }
}
