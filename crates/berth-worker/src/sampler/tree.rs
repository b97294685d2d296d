//! One pass over a task's processes and threads, with as few files opened as will do.

use std::fs::{self, File};
use std::io::Read;

use berth_topo::CpuSet;
use nix::unistd::Pid;

use crate::process::stat::Stat;
use crate::process::{sys, tree};

/// `/proc` gives a page at a time. A read that fills less than half of one has reached the end.
const PAGE_BYTES: usize = 4096;

pub struct Thread {
    pub tid: Pid,
    /// How long it has run, and how long it has waited for a CPU. A kernel may not count them.
    pub run_ns: u64,
    pub wait_ns: u64,
    /// Not for the threads of a launcher, which is not bound as its ranks are.
    pub mask: Option<CpuSet>,
}

#[derive(Default)]
pub struct Tree {
    pub processes: Vec<Pid>,
    pub threads: Vec<Thread>,
    /// With that of the children that have been waited for.
    pub cpu_us: u64,
    pub rss_bytes: u64,
}

#[derive(Default)]
pub struct Reader(Vec<u8>);

impl Reader {
    fn file(&mut self, path: &str) -> &[u8] {
        self.0.clear();
        let (mut file, mut page) = (File::open(path).ok(), [0; PAGE_BYTES]);
        while let Some(count) = file.as_mut().and_then(|file| file.read(&mut page).ok()) {
            self.0.extend_from_slice(&page[..count]);
            file.take_if(|_| count < PAGE_BYTES / 2);
        }
        &self.0
    }

    /// `ranks` is for a task that has such: the first process of each, whether below `roots` or not.
    ///
    /// A parent is read before its children. So one that is reaped meanwhile is missed for this
    /// once, and never counted twice.
    pub fn walk(&mut self, roots: &[Pid], ranks: Option<&[Pid]>) -> Tree {
        let mut found = Tree::default();
        roots.iter().for_each(|root| self.descend(*root, ranks, &mut found));
        for rank in ranks.unwrap_or_default() {
            if !found.processes.contains(rank) {
                self.descend(*rank, None, &mut found);
            }
        }
        found
    }

    /// With `ranks`, masks count only from one of those on.
    fn descend(&mut self, root: Pid, ranks: Option<&[Pid]>, found: &mut Tree) {
        let mut waiting = vec![(root, ranks)];
        while let Some((pid, ranks)) = waiting.pop() {
            let Some(stat) = Stat::parse(self.file(&format!("/proc/{pid}/stat"))) else { continue };
            let ranks = ranks.filter(|ranks| !ranks.contains(&pid));
            found.processes.push(pid);
            found.cpu_us += stat.cpu_us + stat.reaped_cpu_us;
            found.rss_bytes += stat.rss_bytes;
            for tid in threads(pid, &stat) {
                let times = str::from_utf8(self.file(&format!("/proc/{pid}/task/{tid}/schedstat")));
                let mut times = times.unwrap_or_default().split(' ').map(|time| time.parse().unwrap_or(0));
                let (run_ns, wait_ns) = (times.next().unwrap_or(0), times.next().unwrap_or(0));
                let mask = ranks.is_none().then(|| sys::affinity_of(tid)).flatten();
                found.threads.push(Thread { tid, run_ns, wait_ns, mask });
                let children = tree::parse_pids(self.file(&format!("/proc/{pid}/task/{tid}/children")));
                waiting.extend(children.map(|child| (child, ranks)));
            }
        }
    }
}

fn threads(pid: Pid, stat: &Stat) -> Vec<Pid> {
    if stat.threads <= 1 {
        return Vec::from_iter((!stat.has_ended).then_some(pid));
    }
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw).collect()
}
