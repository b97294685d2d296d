//! Tasks' output on its way to ours: each task's whole, and none of it held in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use berth_core::protocol::Stream;
use berth_core::server::{Output, Verdict};
use berth_core::{AttemptId, IndexSet, Outcome, State, WorkerId};
use berth_server::Committed;
use tempfile::SpooledTempFile;

use super::unprinted;
use crate::error::{Error, Result};
use crate::show;

/// Of each stream of a running task. More goes to a nameless file in the state folder, since
/// `TMPDIR` is often memory.
const HELD_BYTES: usize = 64 << 10;
/// How much of the end of live output is kept in case the task fails.
const LIVE_TAIL_BYTES: u64 = 16 << 20;
/// Kept output goes to the store in pieces of this size.
const KEEP_BYTES: usize = 1 << 20;

pub enum Mode {
    /// The job has one task, so nothing can get between its lines.
    Live,
    AsTasksEnd,
    InOrder,
}

/// How long a failure may yet turn out to be a sick worker's, so that its task runs again.
#[derive(Clone, Copy, PartialEq)]
pub enum Doubt {
    /// There is only one worker.
    None,
    UntilItsWorkerSucceeds,
    /// In a workflow, a worker may fail one step and finish another.
    UntilTheEnd,
}

/// Stores output that the server does not log by itself.
pub type Keep<'a> = &'a mut dyn FnMut(&[Output]);

/// The tasks whose output is still to be printed.
pub struct Backlog {
    pub unfinished: IndexSet,
    /// Those of them that go on from a checkpoint, and so write nothing a second time.
    pub continued: IndexSet,
    /// The indexes that a stream may yet give tasks. Those can succeed before the printer has heard of them.
    pub to_come: Range<u64>,
}

pub struct Printer {
    mode: Mode,
    unfinished: IndexSet,
    continued: IndexSet,
    to_come: Range<u64>,
    /// Whether the server logs all output, so that none is lost if it is never printed.
    is_logged: bool,
    has_warned: bool,
    folder: PathBuf,
    ours: [Own; 2],
    /// What running tasks have written.
    held: HashMap<(AttemptId, Stream), SpooledTempFile>,
    /// Of live output, the part before the one in `held`.
    older: HashMap<(AttemptId, Stream), SpooledTempFile>,
    /// Output of tasks that have ended before their turn, and where in it each task's is.
    early: SpooledTempFile,
    early_parts: BTreeMap<u64, Vec<(Stream, Range<u64>)>>,
    doubt: Doubt,
    /// Failed tasks that count as unfinished meanwhile: the worker of each, and where in `early` its output is.
    doubtful: BTreeMap<u64, (WorkerId, Range<u64>)>,
    /// For `--tag`, of the tasks whose output is held.
    tags: HashMap<u64, Vec<u8>>,
}

/// One of our own streams.
struct Own {
    writer: BufWriter<File>,
    is_terminal: bool,
    mid_line: bool,
}

impl Own {
    fn new(stream: impl AsFd) -> io::Result<Self> {
        let file = File::from(stream.as_fd().try_clone_to_owned()?);
        Ok(Self {
            is_terminal: file.is_terminal(),
            writer: BufWriter::with_capacity(HELD_BYTES, file),
            mid_line: false,
        })
    }
    /// Writes one task's output. On a terminal, the next task's or the progress bar must not run
    /// into a last line that has no end.
    fn write_whole(&mut self, text: &mut impl Read) -> io::Result<()> {
        io::copy(text, self)?;
        if self.is_terminal && self.mid_line { self.write_all(b"\n") } else { Ok(()) }
    }
}

impl Write for Own {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.writer.write(bytes)?;
        self.mid_line = bytes[..count].last().map_or(self.mid_line, |last| *last != b'\n');
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

fn failed(error: io::Error) -> Error {
    match Error::from(error) {
        Error::System(cause) => Error::System(format!("cannot write tasks' output: {cause}")),
        closed => closed,
    }
}

impl Printer {
    /// With `reserve_stdout`, all goes to stderr.
    pub fn new(
        (mode, doubt): (Mode, Doubt),
        Backlog { unfinished, continued, to_come }: Backlog,
        folder: PathBuf,
        is_logged: bool,
        reserve_stdout: bool,
    ) -> Result<Self> {
        // Each running task may need two files. If the limit cannot be raised, see `hold`.
        berth_host::limits::raise_open_files();
        if !is_logged {
            unprinted::write(&folder, &unfinished.union(&to_come.clone().into()));
        }
        let stdout = if reserve_stdout { Own::new(io::stderr()) } else { Own::new(io::stdout()) };
        let early = SpooledTempFile::new_in(HELD_BYTES, &folder);
        Ok(Self {
            mode,
            unfinished,
            continued,
            to_come,
            is_logged,
            has_warned: false,
            folder,
            ours: [stdout?, Own::new(io::stderr())?],
            held: HashMap::new(),
            older: HashMap::new(),
            early,
            early_parts: BTreeMap::new(),
            doubt,
            doubtful: BTreeMap::new(),
            tags: HashMap::new(),
        })
    }

    /// Whether this may write anything.
    pub fn is_concerned(&self, output: &[Output]) -> bool {
        !output.is_empty()
            || !self.held.is_empty()
            || !self.early_parts.is_empty()
            || !self.doubtful.is_empty()
    }

    /// Takes in one commit.
    pub fn take(
        &mut self,
        Committed { output, attempts, additions, verdicts, .. }: &Committed,
        tags: Vec<(u64, Vec<u8>)>,
        mut keep: Option<Keep>,
    ) -> Result<()> {
        self.tags.extend(tags);
        for addition in additions {
            self.unfinished.insert(addition.indexes.clone());
            self.to_come.start = addition.indexes.end;
        }
        output.iter().try_for_each(|piece| self.hold(piece, keep.is_some())).map_err(failed)?;
        let mut kept = Vec::new();
        for attempt in attempts.iter().filter(|attempt| attempt.outcome.is_some()) {
            if attempt.outcome == Some(Outcome::Continued) {
                self.continued.insert(attempt.id.index..attempt.id.index + 1);
            }
            let is_part = self.continued.contains(attempt.id.index);
            let is_doubtful = attempt.state == State::Failed && !is_part && self.doubt != Doubt::None;
            if is_doubtful {
                self.doubtful.insert(attempt.id.index, (attempt.worker, 0..0));
            } else if attempt.state == State::Succeeded && self.doubt == Doubt::UntilItsWorkerSucceeds {
                self.settle(Some(attempt.worker)).map_err(failed)?;
            }
            for stream in Stream::BOTH {
                let key = (attempt.id, stream);
                for mut text in self.older.remove(&key).into_iter().chain(self.held.remove(&key)) {
                    let has_failed = !matches!(
                        attempt.outcome,
                        Some(Outcome::Exited(0) | Outcome::Cancelled | Outcome::Interrupted)
                    );
                    if let Some(keep) = keep.as_mut().filter(|_| has_failed || is_part) {
                        gather(key, &mut text, &mut kept, keep)?;
                    }
                    // A task that is to run again will write its results again.
                    if is_doubtful
                        && stream == Stream::Stdout
                        && self.set_aside(attempt.id.index, &mut text).is_ok()
                    {
                        continue;
                    } else if stream == Stream::Stderr
                        || is_part
                        || matches!(attempt.state, State::Succeeded | State::Failed)
                    {
                        self.print(attempt.id.index, stream, &mut text).map_err(failed)?;
                    }
                }
            }
            if is_doubtful {
                continue;
            }
            self.tags.remove(&attempt.id.index);
            if attempt.state.is_final() {
                self.unfinished.remove(attempt.id.index);
                self.release_before(self.unfinished.first().unwrap_or(u64::MAX)).map_err(failed)?;
            }
        }
        for (_, Verdict { indexes, state, .. }) in verdicts {
            if state.is_final() {
                _ = self.unfinished.take(indexes.clone())
            } else {
                self.doubtful.extract_if(indexes.clone(), |_, _| true).for_each(drop);
                self.unfinished.insert(indexes.clone())
            }
        }
        self.release_before(self.unfinished.first().unwrap_or(u64::MAX)).map_err(failed)?;
        if let Some(keep) = keep.filter(|_| !kept.is_empty()) {
            keep(&kept);
        }
        self.flush().map_err(failed)?;
        if attempts.iter().any(|attempt| attempt.state.is_final())
            || !additions.is_empty()
            || !verdicts.is_empty()
        {
            self.note_unprinted();
        }
        Ok(())
    }

    fn set_aside(&mut self, index: u64, text: &mut SpooledTempFile) -> io::Result<()> {
        let start = text.rewind().and_then(|()| self.early.seek(SeekFrom::End(0)))?;
        let length = io::copy(text, &mut self.early)?;
        self.doubtful.entry(index).and_modify(|(_, part)| *part = start..start + length);
        Ok(())
    }

    /// The failures on this worker, or on all, were their tasks' own.
    fn settle(&mut self, worker: Option<WorkerId>) -> io::Result<()> {
        let own = self.doubtful.iter().filter(|(_, (other, _))| worker.is_none_or(|worker| worker == *other));
        for (index, part) in Vec::from_iter(own.map(|(index, (_, part))| (*index, part.clone()))) {
            if !part.is_empty() {
                let mut text = SpooledTempFile::new_in(HELD_BYTES, &self.folder);
                self.early.seek(SeekFrom::Start(part.start))?;
                io::copy(&mut Read::take(&mut self.early, part.end - part.start), &mut text)?;
                self.print(index, Stream::Stdout, &mut text)?;
            }
            self.doubtful.remove(&index);
            self.tags.remove(&index);
            self.unfinished.remove(index);
        }
        Ok(())
    }

    fn note_unprinted(&self) {
        if !self.is_logged {
            // With all between them: tasks that end early come in runs, and the list stays short.
            let mut tasks = self.unfinished.union(&self.to_come.clone().into());
            self.early_parts
                .keys()
                .next()
                .zip(self.early_parts.keys().next_back())
                .into_iter()
                .for_each(|(first, last)| tasks.insert(*first..last + 1));
            unprinted::write(&self.folder, &tasks);
        }
    }

    fn hold(&mut self, Output { id, stream, bytes }: &Output, may_be_kept: bool) -> io::Result<()> {
        let (key, is_live) = ((*id, *stream), matches!(self.mode, Mode::Live));
        if is_live {
            let tag = self.tags.get(&id.index).cloned().unwrap_or_default();
            let own = self.own(*stream)?;
            show::task::write_tagged(&mut own.writer, &tag, bytes, &mut own.mid_line)?;
            if !may_be_kept {
                return Ok(());
            }
        }
        let text = self.held.entry(key).or_insert_with(|| SpooledTempFile::new_in(HELD_BYTES, &self.folder));
        let length = text.stream_position()?;
        match text.write_all(bytes) {
            Ok(()) if is_live && length >= LIVE_TAIL_BYTES => self.older.extend(self.held.remove_entry(&key)),
            Ok(()) => {}
            // Output that is cut into pieces is better than lost output or killed tasks.
            Err(cause) => {
                self.warn_once(&cause);
                if let Some(mut text) = self.held.remove(&key).filter(|_| !is_live) {
                    text.rewind()?;
                    io::copy(&mut Read::take(text, length).chain(&bytes[..]), self.own(*stream)?)?;
                }
            }
        }
        Ok(())
    }

    fn warn_once(&mut self, cause: &io::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            show::warning(&format!(
                "cannot hold output back in {}: {cause}; it is printed as it comes",
                self.folder.display()
            ));
        }
    }

    /// Our two streams may be one file, so the other's buffer goes out first.
    fn own(&mut self, stream: Stream) -> io::Result<&mut Own> {
        self.ours[1 - stream as usize].flush()?;
        Ok(&mut self.ours[stream as usize])
    }

    fn print(&mut self, index: u64, stream: Stream, text: &mut SpooledTempFile) -> io::Result<()> {
        text.rewind()?;
        let mut tagged = self
            .tags
            .get(&index)
            .filter(|_| !matches!(self.mode, Mode::Live))
            .map(|tag| tagged(text, tag, &self.folder))
            .transpose()?;
        let text = tagged.as_mut().unwrap_or(text);
        match self.mode {
            Mode::Live => return Ok(()),
            Mode::InOrder if self.unfinished.first().is_some_and(|first| first < index) => {
                let start = self.early.seek(SeekFrom::End(0))?;
                match io::copy(text, &mut self.early) {
                    Ok(length) => {
                        self.early_parts.entry(index).or_default().push((stream, start..start + length));
                        return Ok(());
                    }
                    Err(cause) => self.warn_once(&cause),
                }
                text.rewind()?;
            }
            _ => self.release_before(index + 1)?,
        }
        self.own(stream)?.write_whole(text)
    }

    fn release_before(&mut self, index: u64) -> io::Result<()> {
        while let Some(entry) = self.early_parts.first_entry().filter(|entry| *entry.key() < index) {
            for (stream, part) in entry.remove() {
                self.early.seek(SeekFrom::Start(part.start))?;
                self.own(stream)?;
                self.ours[stream as usize]
                    .write_whole(&mut Read::take(&mut self.early, part.end - part.start))?;
            }
            if self.early_parts.is_empty() && self.doubtful.is_empty() {
                self.early.set_len(0)?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.ours.iter_mut().try_for_each(Own::flush)
    }

    /// Prints what still waits for its turn.
    pub fn finish(mut self) -> Result<()> {
        self.settle(None)
            .and_then(|()| self.release_before(u64::MAX))
            .and_then(|()| self.flush())
            .map_err(failed)?;
        unprinted::clear(&self.folder);
        Ok(())
    }
}

/// In whole lines, so that the next task's tag starts one.
fn tagged(text: &mut SpooledTempFile, tag: &[u8], folder: &Path) -> io::Result<SpooledTempFile> {
    let (mut tagged, mut piece, mut mid_line) =
        (BufWriter::new(SpooledTempFile::new_in(HELD_BYTES, folder)), [0; 8 << 10], false);
    while let count @ 1.. = text.read(&mut piece)? {
        show::task::write_tagged(&mut tagged, tag, &piece[..count], &mut mid_line)?;
    }
    tagged.write_all(if mid_line { b"\n" } else { b"" })?;
    let mut tagged = tagged.into_inner().map_err(io::IntoInnerError::into_error)?;
    tagged.rewind().map(|()| tagged)
}

fn gather(
    (id, stream): (AttemptId, Stream),
    text: &mut SpooledTempFile,
    kept: &mut Vec<Output>,
    keep: &mut Keep,
) -> Result<()> {
    text.rewind().map_err(failed)?;
    loop {
        let mut bytes = Vec::new();
        let count = Read::take(&mut *text, KEEP_BYTES as u64).read_to_end(&mut bytes).map_err(failed)?;
        kept.push(Output { id, stream, bytes: bytes.into() });
        if count >= HELD_BYTES {
            keep(&std::mem::take(kept));
        }
        if count < KEEP_BYTES {
            return Ok(());
        }
    }
}
