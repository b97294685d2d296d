//! Reading `/proc`.
//!
//! Processes come and go while we look, and other users' hide some of their files. What cannot be
//! read counts as empty.

mod stat;
mod status;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use bstr::ByteSlice;
use nix::unistd::Pid;

pub use self::stat::{Stat, page_bytes};
pub use self::status::{Status, proportional_bytes, transferred_bytes};

/// Unlike the program's path, this is still us after an upgrade has replaced the file.
pub const OWN_PROGRAM: &str = "/proc/self/exe";

/// `/proc` gives a page at a time.
const PAGE_BYTES: usize = 4096;
/// The state of a socket, in the kernel's tables.
const LISTENING: &str = "0A";

/// A read that fills less than half of a page has reached the end, so most files take one call.
fn read(pid: Pid, name: &str) -> Vec<u8> {
    let (mut file, mut page, mut text) =
        (File::open(format!("/proc/{pid}/{name}")).ok(), [0; PAGE_BYTES], Vec::new());
    while let Some(count) = file.as_mut().and_then(|file| file.read(&mut page).ok()) {
        text.extend_from_slice(&page[..count]);
        file.take_if(|_| count < PAGE_BYTES / 2);
    }
    text
}

fn numbered(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

fn pids(list: &[u8]) -> Vec<Pid> {
    list.split(u8::is_ascii_whitespace)
        .filter_map(|pid| pid.to_str().ok()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

pub fn all() -> impl Iterator<Item = Pid> {
    numbered("/proc").into_iter().map(Pid::from_raw)
}

pub fn threads(pid: Pid) -> impl Iterator<Item = Pid> {
    numbered(&format!("/proc/{pid}/task")).into_iter().map(Pid::from_raw)
}

pub fn children_of_thread(pid: Pid, thread: Pid) -> Vec<Pid> {
    pids(&read(pid, &format!("task/{thread}/children")))
}

pub fn children(pid: Pid) -> Vec<Pid> {
    threads(pid).flat_map(|thread| children_of_thread(pid, thread)).collect()
}

/// Parents come before their children.
pub fn with_descendants(mut processes: Vec<Pid>) -> Vec<Pid> {
    let mut next = 0;
    while let Some(&pid) = processes.get(next) {
        processes.extend(children(pid));
        next += 1;
    }
    processes
}

/// Its parent, that one's parent, and so on.
pub fn ancestors(pid: Pid) -> impl Iterator<Item = Pid> {
    // A pid that is used again while we read could close a circle.
    std::iter::successors(Some(pid), |pid| Some(Stat::of(*pid)?.parent)).skip(1).take(1000)
}

/// The children of our main thread. The file stays open, so asking needs no free descriptor.
pub struct OwnChildren(File);

impl OwnChildren {
    pub fn open() -> io::Result<Self> {
        let path = format!("/proc/self/task/{}/children", Pid::this());
        File::open(&path).map(Self).map_err(|error| {
            io::Error::other(format!(
                "cannot open {path}, which needs a kernel with CONFIG_PROC_CHILDREN: {error}"
            ))
        })
    }

    pub fn list(&self) -> Vec<Pid> {
        let (mut list, mut buffer) = (Vec::new(), [0; 1024]);
        while let Ok(count @ 1..) = self.0.read_at(&mut buffer, list.len() as u64) {
            list.extend_from_slice(&buffer[..count]);
        }
        pids(&list)
    }
}

/// How long a thread has run, and how long it has waited for a CPU. A kernel may not count them.
pub fn run_and_wait_ns(pid: Pid, thread: Pid) -> (u64, u64) {
    let text = read(pid, &format!("task/{thread}/schedstat"));
    let mut times = text.to_str().unwrap_or_default().split(' ').map(|time| time.parse().unwrap_or(0));
    (times.next().unwrap_or(0), times.next().unwrap_or(0))
}

fn words(pid: Pid, name: &str) -> Vec<String> {
    read(pid, name).to_str_lossy().split_terminator('\0').map(String::from).collect()
}

pub fn arguments(pid: Pid) -> Vec<String> {
    words(pid, "cmdline")
}

/// As they were at its last `exec`.
pub fn variables(pid: Pid) -> BTreeMap<String, String> {
    let pair = |word: &String| word.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned()));
    words(pid, "environ").iter().filter_map(pair).collect()
}

/// Each open descriptor, with what it leads to.
pub fn descriptors(pid: Pid) -> Vec<(RawFd, PathBuf)> {
    let target = |number| Some((number, fs::read_link(format!("/proc/{pid}/fd/{number}")).ok()?));
    numbered(&format!("/proc/{pid}/fd")).into_iter().filter_map(target).collect()
}

/// Whether this descriptor of ours is open, and stays so in a program that we start.
pub fn is_inheritable(descriptor: RawFd) -> bool {
    let flags = status::Fields(read(Pid::this(), &format!("fdinfo/{descriptor}"))).number("flags", 8);
    flags.is_some_and(|flags| flags & libc::O_CLOEXEC as u64 == 0)
}

pub fn listening_ports(pid: Pid) -> Vec<u16> {
    let open = descriptors(pid);
    let port = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, address, _, LISTENING, _, _, _, _, _, inode, ..]
            if open.iter().any(|(_, target)| *target == *format!("socket:[{inode}]")) =>
        {
            u16::from_str_radix(address.rsplit_once(':')?.1, 16).ok()
        }
        _ => None,
    };
    let tables = ["net/tcp", "net/tcp6"].map(|table| read(pid, table).to_str_lossy().into_owned());
    tables.iter().flat_map(|table| table.lines()).filter_map(port).collect()
}

/// The soft limits of any user's process, in the order of their numbers.
pub fn soft_limits(pid: Pid) -> Vec<u64> {
    // The names have spaces, and are padded to this width.
    let soft = |line: &[u8]| line.get(26..)?.to_str().ok()?.split(' ').next()?.parse().ok();
    read(pid, "limits").lines().skip(1).map(|line| soft(line).unwrap_or(u64::MAX)).collect()
}

/// Whether it has mapped a file whose path has this in it.
pub fn maps_file(pid: Pid, part: &str) -> bool {
    fs::read(format!("/proc/{pid}/maps")).is_ok_and(|maps| maps.contains_str(part))
}

/// Makes its peak memory what it uses now. Tells whether that has worked.
pub fn reset_peak(pid: Pid) -> bool {
    fs::write(format!("/proc/{pid}/clear_refs"), "5").is_ok()
}

pub fn pid_namespace(pid: Pid) -> io::Result<PathBuf> {
    fs::read_link(format!("/proc/{pid}/ns/pid"))
}

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned())
}

/// The kernel's table of how each CPU has spent its time.
pub fn cpu_times() -> String {
    fs::read_to_string("/proc/stat").unwrap_or_default()
}
