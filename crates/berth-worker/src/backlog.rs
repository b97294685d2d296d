//! Reports that the server has not acknowledged: in memory, and on local disk while it is away.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use berth_core::worker::Backlog;

/// Twice what may be on the wire, so that the next reports are ready when an acknowledgement comes.
const MEMORY_BYTES: usize = 4 << 20;
/// Beyond this, tasks block on their output until the server is back.
const DISK_BYTES: u64 = 1 << 30;
/// A server that acknowledged this recently is only slower than the tasks, and they should wait.
const ABSENCE: Duration = Duration::from_secs(1);

enum Report {
    InMemory(Vec<u8>),
    OnDisk { offset: u64, length: usize },
}

pub struct SpillingBacklog {
    reports: VecDeque<Report>,
    memory_bytes: usize,
    may_spill: bool,
    /// Unlinked, in `TMPDIR`, with its length. It goes when the backlog has emptied.
    file: Option<(File, u64)>,
    /// Set until then when the disk has refused a report.
    disk_failed: bool,
    last_progress: Instant,
}

impl SpillingBacklog {
    pub fn new(may_spill: bool) -> Self {
        Self {
            reports: VecDeque::new(),
            memory_bytes: 0,
            may_spill,
            file: None,
            disk_failed: false,
            last_progress: Instant::now(),
        }
    }

    fn spills(&self) -> bool {
        let has_room = self.file.as_ref().is_none_or(|(_, length)| *length < DISK_BYTES);
        self.may_spill && !self.disk_failed && has_room && self.last_progress.elapsed() >= ABSENCE
    }

    fn spill(&mut self, report: &[u8]) -> std::io::Result<Report> {
        let (file, length) = match &mut self.file {
            Some(open) => open,
            none => none.insert((tempfile::tempfile()?, 0)),
        };
        let offset = *length;
        file.write_all_at(report, offset)?;
        *length += report.len() as u64;
        Ok(Report::OnDisk { offset, length: report.len() })
    }
}

impl Backlog for SpillingBacklog {
    fn push(&mut self, report: Vec<u8>) {
        if self.reports.is_empty() {
            self.last_progress = Instant::now();
        }
        if self.memory_bytes >= MEMORY_BYTES && self.spills() {
            match self.spill(&report) {
                Ok(spilled) => return self.reports.push_back(spilled),
                Err(error) => {
                    tracing::warn!("cannot keep output in TMPDIR ({error}); tasks wait for the server")
                }
            }
            self.disk_failed = true;
        }
        self.memory_bytes += report.len();
        self.reports.push_back(Report::InMemory(report));
    }

    fn get(&mut self, position: usize) -> Option<Vec<u8>> {
        match self.reports.get(position)? {
            Report::InMemory(report) => Some(report.clone()),
            Report::OnDisk { offset, length } => {
                let mut report = vec![0; *length];
                let read = self.file.as_ref()?.0.read_exact_at(&mut report, *offset);
                // Reports must arrive without gaps, so there is no way on. The tasks run elsewhere.
                read.map_err(|error| crate::failure::fatal("cannot read output back from TMPDIR", &error))
                    .ok()?;
                Some(report)
            }
        }
    }

    fn pop(&mut self) {
        if let Some(Report::InMemory(report)) = self.reports.pop_front() {
            self.memory_bytes -= report.len();
        }
        if self.reports.is_empty() {
            (self.file, self.disk_failed) = (None, false);
        }
        self.last_progress = Instant::now();
    }

    fn is_full(&self) -> bool {
        // Once the server is back, what is on disk has to drain first.
        (self.memory_bytes >= MEMORY_BYTES || self.file.is_some()) && !self.spills()
    }
}
