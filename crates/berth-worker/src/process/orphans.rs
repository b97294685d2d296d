//! Processes whose parent has ended, and the task that each belongs to.
//!
//! The kernel hands them to our main thread, and their [`Tag`] traces them back.

use std::collections::{BTreeMap, HashMap};
use std::io;

use berth_core::Usage;
use berth_host::procfs::OwnChildren;
use berth_host::tag::Tag;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};
use parking_lot::Mutex;

use super::sys;

pub struct Orphans(Mutex<State>);

struct State {
    children: OwnChildren,
    next: Tag,
    /// The running tasks, with what their reaped orphans have used.
    tasks: BTreeMap<Tag, Usage>,
    /// Orphans without a tag of ours, each with the first tag that is too new to be its own.
    untagged: HashMap<Pid, Tag>,
}

impl Orphans {
    pub fn adopt() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let (children, next) = (OwnChildren::open()?, Tag::first_of_this_worker());
        Ok(Self(Mutex::new(State { children, next, tasks: BTreeMap::new(), untagged: HashMap::new() })))
    }

    pub fn enrol(&self) -> Tag {
        let mut state = self.0.lock();
        let tag = state.next;
        state.next.0 += 1;
        state.tasks.insert(tag, Usage::default());
        tag
    }

    pub fn dismiss(&self, tag: Tag) -> Usage {
        self.0.lock().tasks.remove(&tag).unwrap_or_default()
    }

    /// As `dismiss`, for an interpreter that stays.
    pub fn take_usage(&self, tag: Tag) -> Usage {
        self.0.lock().tasks.get_mut(&tag).map(std::mem::take).unwrap_or_default()
    }

    /// A task's living orphans. One that has lost its tag is the task's if it is in the task's
    /// process group, or if no other task that it could have come from is still running.
    pub fn of(&self, tag: Tag, group: Option<Pid>) -> Vec<Pid> {
        let mut state = self.0.lock();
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
        for (pid, owner) in self.0.lock().survey() {
            owner.into_iter().for_each(|tag| orphans.entry(tag).or_default().push(pid));
        }
        orphans
    }

    /// Reaps orphans that have ended, and kills those that no running task can have made.
    pub fn tidy(&self) {
        let mut state = self.0.lock();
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
            let listed = self.children.list();
            let mut living = Vec::new();
            for &pid in &listed {
                let tag = Tag::of(pid).filter(|tag| self.tasks.contains_key(tag));
                match sys::try_reap(pid) {
                    Ok(Some(sys::Reaped { usage: used, .. })) => {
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
}
