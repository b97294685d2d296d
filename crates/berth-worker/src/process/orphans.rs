//! Processes whose parent has ended, and the task that each belongs to.
//!
//! The kernel hands them to our main thread. To trace one back, every task carries a *tag* in its
//! `RLIMIT_LOCKS`, a limit that Linux has not enforced since 2.4. Unlike a process group or a
//! variable it survives `setsid` and `env -i`, and unlike a cgroup it needs no delegation and costs
//! one system call.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use berth_core::Usage;
use berth_wire::identity::TAG_SERIAL_BITS;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid, getpid};

use super::stat::Stat;
use super::{sys, tree};

/// The worker's pid in the high bits and a serial number in the low ones, so that the tags of a Berth
/// that runs inside a task differ from ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tag(pub u64);

pub fn is_inside_a_task() -> bool {
    sys::tag_of(getpid()).is_some_and(|limit| limit >> TAG_SERIAL_BITS > 0 && limit != u64::MAX)
}

/// The living processes of this node that carry a tag, whoever has adopted them.
pub fn tagged(tag: Tag) -> Vec<Pid> {
    let names = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw);
    pids.filter(|pid| sys::tag_of(*pid) == Some(tag.0) && Stat::of(*pid).is_some_and(|stat| !stat.has_ended))
        .collect()
}

pub struct Orphans(Mutex<State>);

struct State {
    /// The list of our main thread's children.
    list: File,
    next: Tag,
    /// The running tasks, with what their reaped orphans have used.
    tasks: BTreeMap<Tag, Usage>,
    /// Orphans without a tag of ours, each with the first tag that is too new to be its own.
    untagged: HashMap<Pid, Tag>,
}

impl Orphans {
    pub fn adopt() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let path = format!("/proc/self/task/{}/children", getpid());
        let list = File::open(&path).map_err(|error| {
            io::Error::other(format!(
                "cannot open {path}, which needs a kernel with CONFIG_PROC_CHILDREN: {error}"
            ))
        })?;
        let next = Tag(u64::from(std::process::id()) << TAG_SERIAL_BITS);
        Ok(Self(Mutex::new(State { list, next, tasks: BTreeMap::new(), untagged: HashMap::new() })))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn enrol(&self) -> Tag {
        let mut state = self.lock();
        let tag = state.next;
        state.next.0 += 1;
        state.tasks.insert(tag, Usage::default());
        tag
    }

    pub fn dismiss(&self, tag: Tag) -> Usage {
        self.lock().tasks.remove(&tag).unwrap_or_default()
    }

    /// A task's living orphans. One that has lost its tag is the task's if it is in the task's
    /// process group, or if no other task that it could have come from is still running.
    pub fn of(&self, tag: Tag, group: Option<Pid>) -> Vec<Pid> {
        let mut state = self.lock();
        let orphans = state.survey().into_iter();
        let is_its = |(pid, owner): &(Pid, Result<Tag, Tag>)| match owner {
            Ok(owner) => *owner == tag,
            Err(too_new) => {
                group.is_some_and(|group| getpgid(Some(*pid)) == Ok(group))
                    || state.tasks.range(..too_new).all(|(other, _)| *other == tag)
            }
        };
        orphans.filter(is_its).map(|(pid, _)| pid).collect()
    }

    /// The living orphans that have kept their tag, for all tasks at the cost of one.
    pub fn by_task(&self) -> BTreeMap<Tag, Vec<Pid>> {
        let mut orphans = BTreeMap::<_, Vec<_>>::new();
        for (pid, owner) in self.lock().survey() {
            owner.into_iter().for_each(|tag| orphans.entry(tag).or_default().push(pid));
        }
        orphans
    }

    /// Reaps orphans that have ended, and kills those that no running task can have made.
    pub fn tidy(&self) {
        let mut state = self.lock();
        for (pid, owner) in state.survey() {
            if owner.is_err_and(|too_new| state.tasks.range(..too_new).next().is_none()) {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
    }
}

impl State {
    /// The living orphans, each with its task's tag or else the first tag that is too new for it.
    fn survey(&mut self) -> Vec<(Pid, Result<Tag, Tag>)> {
        loop {
            let listed = self.listed();
            let mut living = Vec::new();
            for &pid in &listed {
                let tag = sys::tag_of(pid).map(Tag).filter(|tag| self.tasks.contains_key(tag));
                match sys::try_reap(pid) {
                    Ok(Some((_, used))) => {
                        tag.and_then(|tag| self.tasks.get_mut(&tag))
                            .into_iter()
                            .for_each(|usage| *usage = usage.combined(used));
                        self.untagged.remove(&pid);
                    }
                    _ => {
                        living.push((pid, tag.ok_or_else(|| *self.untagged.entry(pid).or_insert(self.next))))
                    }
                }
            }
            // One that has ended may have left us children since we read the list.
            if living.len() == listed.len() {
                living.retain(|(pid, _)| kill(*pid, None).is_ok());
                return living;
            }
        }
    }

    fn listed(&self) -> Vec<Pid> {
        let (mut list, mut buffer) = (Vec::new(), [0; 1024]);
        while let Ok(count @ 1..) = self.list.read_at(&mut buffer, list.len() as u64) {
            list.extend_from_slice(&buffer[..count]);
        }
        tree::parse_pids(&list).collect()
    }
}
