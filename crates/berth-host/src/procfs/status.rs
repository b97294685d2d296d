//! The files of a process that consist of `Key: value` lines.

use berth_topo::CpuSet;
use bstr::ByteSlice;
use nix::sys::signal::Signal;
use nix::unistd::{Pid, Uid};

pub(super) struct Fields(pub Vec<u8>);

impl Fields {
    fn text(&self, key: &str) -> Option<&[u8]> {
        self.0
            .lines()
            .find_map(|line| Some(line.strip_prefix(key.as_bytes())?.strip_prefix(b":")?.trim_ascii()))
    }

    pub fn number(&self, key: &str, radix: u32) -> Option<u64> {
        let first = self.text(key)?.split(u8::is_ascii_whitespace).next()?;
        u64::from_str_radix(first.to_str().ok()?, radix).ok()
    }
}

pub struct Status {
    /// At most 15 bytes of it.
    pub name: String,
    pub parent: Pid,
    pub user: Uid,
    pub cpus: CpuSet,
    pub has_ended: bool,
    pub umask: Option<u32>,
    pub rss_bytes: u64,
    /// The most that was resident since its last `exec`.
    pub peak_bytes: u64,
    pub threads: u64,
    caught: u64,
    blocked: u64,
}

impl Status {
    /// Of a process, which is that of its first thread, or of any other thread.
    pub fn of(thread: Pid) -> Option<Self> {
        let fields = Fields(super::read(thread, "status"));
        Some(Self {
            name: fields.text("Name")?.to_str_lossy().into_owned(),
            parent: Pid::from_raw(fields.number("PPid", 10)? as i32),
            user: Uid::from_raw(fields.number("Uid", 10)? as u32),
            cpus: fields.text("Cpus_allowed_list")?.to_str().ok()?.parse().ok()?,
            has_ended: matches!(fields.text("State")?.first(), Some(b'Z' | b'X')),
            umask: fields.number("Umask", 8).map(|umask| umask as u32),
            rss_bytes: fields.number("VmRSS", 10).unwrap_or(0) * 1024,
            peak_bytes: fields.number("VmHWM", 10).unwrap_or(0) * 1024,
            threads: fields.number("Threads", 10).unwrap_or(1),
            caught: fields.number("SigCgt", 16).unwrap_or(0),
            blocked: fields.number("SigBlk", 16).unwrap_or(0),
        })
    }

    /// Whether it catches the signal, or blocks it as one does that waits for it.
    pub fn awaits(&self, signal: Signal) -> bool {
        // Shells block every signal for a moment now and then.
        [self.caught, self.blocked]
            .iter()
            .any(|mask| mask >> (signal as u32 - 1) & 1 == 1 && mask.count_ones() < 40)
    }
}

/// Its resident memory, with shared pages divided among those who share them. This walks its page tables.
pub fn proportional_bytes(pid: Pid) -> Option<u64> {
    Some(Fields(super::read(pid, "smaps_rollup")).number("Pss", 10)? * 1024)
}

/// All that it has read and written, to files, pipes and sockets.
pub fn transferred_bytes(pid: Pid) -> u64 {
    let fields = Fields(super::read(pid, "io"));
    ["rchar", "wchar"].iter().filter_map(|key| fields.number(key, 10)).sum()
}
