//! Carries an executor's calls to their open job, and news of them back. `python/berth/_relay.py` is the other side.
//!
//! Both ways have frames of a kind (one byte), a call's index (eight) and a length (four), and so many bytes.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use berth_client::{CallNews, Caller, Folder, Follower};
use berth_core::job::{Calls, Entries};
use berth_core::protocol::Stream;
use berth_core::{JobId, State};
use berth_spec::Remark;
use nix::fcntl::{FcntlArg, fcntl};

use crate::error::{Error, Result, SUCCESS, refuse};

const HEAD_BYTES: usize = 13;
/// What one request takes along, and a loan has to read. It is also the largest pipe that a user may have.
const BATCH_BYTES: usize = 1 << 20;
/// While calls wait on the server anyway, more are gathered for this long for each, so that they share a commit.
const PAUSE_PER_WAITING: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// From Python: a piece of a call, which is followed by more.
const PIECE: u8 = b'+';

#[derive(Clone, Copy)]
enum Kind {
    Started = b'r' as isize,
    Stdout = b'1' as isize,
    Stderr = b'2' as isize,
    /// With its answer, whether that is a value or an exception.
    Answered = b'a' as isize,
    Unanswered = b'u' as isize,
    Cancelled = b'c' as isize,
    Warning = b'w' as isize,
    /// The job has finished. Nothing follows this and the next three.
    Over = b'.' as isize,
    Refused = b'U' as isize,
    Failed = b'S' as isize,
    NoServer = b'N' as isize,
}

fn frame(kind: Kind, index: u64, bytes: &[u8], frames: &mut Vec<u8>) {
    frames.push(kind as u8);
    frames.extend(index.to_le_bytes());
    frames.extend((bytes.len() as u32).to_le_bytes());
    frames.extend(bytes);
}

fn send(frames: &[u8]) -> io::Result<()> {
    let mut output = io::stdout().lock();
    output.write_all(frames).and_then(|()| output.flush())
}

fn say(kind: Kind, text: &str) {
    let mut frames = Vec::new();
    frame(kind, 0, text.as_bytes(), &mut frames);
    // If Python has gone, our input ends too.
    let _ = send(&frames);
}

/// Python may be writing to us while nobody there reads. So whoever reads our input must not wait to be heard.
fn warn((Remark::Warning(text) | Remark::Note(text)): &Remark) {
    let text = text.clone();
    let _ = std::thread::Builder::new().spawn(move || say(Kind::Warning, &text));
}

fn give_up(error: berth_client::Error) -> ! {
    let _ = File::open("/dev/null").map(nix::unistd::dup2_stdin);
    let kind = match error {
        berth_client::Error::NoServer(_) => Kind::NoServer,
        berth_client::Error::Refused(_) => Kind::Refused,
        _ => Kind::Failed,
    };
    say(kind, &error.to_string());
    std::process::exit(0)
}

/// When its input ends, it closes the job. When that has finished, it ends.
pub fn relay(arguments: &[OsString]) -> Result<u8> {
    let [path, job] = arguments else { refuse!("this command is for Berth's own use") };
    let job = JobId(job.to_string_lossy().parse().map_err(|_| Error::Usage("that is no job's id".into()))?);
    let connect = || Folder::open(path.into(), warn);
    let follower =
        connect().and_then(|folder| Follower::new(folder, job)).unwrap_or_else(|error| give_up(error));
    let mut caller =
        connect().and_then(|folder| Caller::new(folder, job)).unwrap_or_else(|error| give_up(error));
    let input = io::stdin();
    // A smaller pipe only makes smaller batches.
    let _ = fcntl(&input, FcntlArg::F_SETPIPE_SZ(BATCH_BYTES as i32));
    std::thread::Builder::new().spawn(move || {
        follower.follow(tell).unwrap_or_else(|error| give_up(error));
        say(Kind::Over, "");
        std::process::exit(0)
    })?;
    let mut calls =
        Batches { input: BufReader::with_capacity(BATCH_BYTES, input), next: 0, begun: (0, Vec::new()) };
    while let Some(entries) = calls.next_batch() {
        let counts = caller.add(entries).unwrap_or_else(|error| give_up(error));
        let waiting = counts.map_or(0, |counts| counts[State::Waiting].saturating_sub(1));
        std::thread::sleep(
            PAUSE_PER_WAITING.saturating_mul(waiting.try_into().unwrap_or(u32::MAX)).min(LONGEST_PAUSE),
        );
    }
    caller.close().unwrap_or_else(|error| give_up(error));
    // Until Python stops listening.
    let output = io::stdout();
    let _ = nix::poll::poll(
        &mut [nix::poll::PollFd::new(output.as_fd(), nix::poll::PollFlags::empty())],
        None::<u8>,
    );
    Ok(SUCCESS)
}

fn tell(news: Vec<CallNews>) -> berth_client::Result<()> {
    let mut frames = Vec::new();
    for news in news {
        match news {
            CallNews::Started(index) => frame(Kind::Started, index, &[], &mut frames),
            CallNews::Output(index, Stream::Stdout, bytes) => frame(Kind::Stdout, index, &bytes, &mut frames),
            CallNews::Output(index, Stream::Stderr, bytes) => frame(Kind::Stderr, index, &bytes, &mut frames),
            CallNews::Ended(index, State::Cancelled, _) => frame(Kind::Cancelled, index, &[], &mut frames),
            CallNews::Ended(index, _, Some(answer)) => frame(Kind::Answered, index, &answer, &mut frames),
            CallNews::Ended(index, _, None) => frame(Kind::Unanswered, index, &[], &mut frames),
        }
    }
    // If Python has gone, the job must still be closed.
    let _ = send(&frames);
    Ok(())
}

/// Each piece is written whole or not at all. So Ctrl-C in Python can only leave a call out, and an empty one then
/// keeps its index.
struct Batches<R> {
    input: BufReader<R>,
    next: u64,
    begun: (u64, Vec<u8>),
}

impl<R: Read> Batches<R> {
    /// Waits for one call, and takes along those that have come with it. None at the end of the input.
    fn next_batch(&mut self) -> Option<Entries> {
        let mut entries = Entries::starting_at(self.next);
        while (entries.indexes().is_empty()
            || (!self.input.buffer().is_empty() && entries.size_bytes() < BATCH_BYTES))
            && self.read_piece(&mut entries).is_some()
        {}
        self.next = entries.indexes().end;
        Some(entries).filter(|entries| !entries.indexes().is_empty())
    }

    fn read_piece(&mut self, entries: &mut Entries) -> Option<()> {
        let mut head = [0; HEAD_BYTES];
        self.input.read_exact(&mut head).ok()?;
        let index = u64::from_le_bytes(*head[1..].first_chunk()?);
        let length = u32::from_le_bytes(*head.last_chunk()?) as usize;
        let (begun, bytes) = &mut self.begun;
        if std::mem::replace(begun, index) != index {
            bytes.clear();
        }
        let start = bytes.len();
        bytes.resize(Some(start + length).filter(|end| *end <= Calls::MAX_BYTES)?, 0);
        self.input.read_exact(&mut bytes[start..]).ok()?;
        if head[0] != PIECE {
            (entries.indexes().end..index).for_each(|_| entries.push(&[]));
            entries.push(bytes);
            bytes.clear();
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_whole_call_keeps_its_index_whichever_others_break_off() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut stream, mut expected) = (Vec::new(), Vec::new());
            for index in 0..random.u64(1..20) {
                let pieces =
                    Vec::from_iter((0..random.usize(1..4)).map(|_| vec![random.u8(..); random.usize(1..9)]));
                let sent = if random.bool() { pieces.len() } else { random.usize(..pieces.len()) };
                for (position, piece) in pieces[..sent].iter().enumerate() {
                    let start = stream.len();
                    frame(Kind::Over, index, piece, &mut stream);
                    stream[start] = if position + 1 < pieces.len() { PIECE } else { 0 };
                }
                if sent == pieces.len() {
                    expected.resize(index as usize, Vec::new());
                    expected.push(pieces.concat());
                }
            }
            let input = BufReader::with_capacity(random.usize(1..64), &stream[..]);
            let (mut batches, mut found) = (Batches { input, next: 0, begun: (0, Vec::new()) }, Vec::new());
            while let Some(entries) = batches.next_batch() {
                assert_eq!(entries.indexes().start, found.len() as u64);
                found.extend(entries.iter().map(Vec::from));
            }
            assert_eq!(found, expected);
        }
    }
}
