//! What the server knows of each gang.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Index, IndexMut};
use std::time::Instant;

use berth_topo::{Placement, Resources, affinity};

use crate::protocol::Start;
use crate::server::records::{AttemptRecord, Commit, GangId, GangRecord};
use crate::{AttemptId, State};

pub(in crate::server) struct Gang {
    pub record: GangRecord,
    pub formed: Instant,
    /// What it holds on all its members.
    pub held: Resources,
    pub unseated: usize,
    pub unended: usize,
    /// What its members were last told.
    pub backfill_until_ms: Option<u64>,
    /// For the affinity map, by position.
    pub hosts: BTreeMap<usize, affinity::Host>,
    /// The members that hold their launcher back. If we forget them, they go on after the grace.
    pub holding: BTreeSet<usize>,
}

impl Gang {
    pub fn attempt(&self) -> AttemptId {
        AttemptId {
            job: self.record.step.job,
            index: self.record.index,
            attempt: self.record.tries.attempt(),
        }
    }

    /// Gives all members' masks when these are the last.
    pub fn gather(&mut self, position: usize, host: affinity::Host) -> Option<Vec<affinity::Host>> {
        self.hosts.insert(position, host);
        (self.hosts.len() == self.record.loans.len())
            .then(|| std::mem::take(&mut self.hosts).into_values().collect())
    }

    pub fn is_forming(&self) -> bool {
        self.record.started_ms.is_none()
    }

    pub fn attempt_record(&self) -> AttemptRecord {
        let GangRecord { request, layout, started_ms, .. } = &self.record;
        let leader = &layout.members[0];
        let start =
            |unix_ms| Start { request: *request, unix_ms, placement: Placement::union(&leader.placements) };
        AttemptRecord {
            is_excused: false,
            learned_bytes: None,
            id: self.attempt(),
            worker: leader.worker,
            start: started_ms.map(start),
            state: State::Running,
            outcome: None,
            usage: None,
            held: self.held.clone(),
            layout: started_ms.map(|_| Box::new(layout.clone())),
        }
    }
}

/// It reads as a map. Indexing is for a gang that must be there, as that of any seat is.
#[derive(Default)]
pub(in crate::server) struct Gangs {
    all: BTreeMap<GangId, Gang>,
    changed: BTreeSet<GangId>,
}

impl Deref for Gangs {
    type Target = BTreeMap<GangId, Gang>;

    fn deref(&self) -> &Self::Target {
        &self.all
    }
}

impl Index<&GangId> for Gangs {
    type Output = Gang;

    fn index(&self, id: &GangId) -> &Gang {
        &self.all[id]
    }
}

impl IndexMut<&GangId> for Gangs {
    fn index_mut(&mut self, id: &GangId) -> &mut Gang {
        self.all.get_mut(id).expect("a gang outlasts its seats")
    }
}

impl Gangs {
    pub fn insert(&mut self, id: GangId, gang: Gang) {
        self.all.insert(id, gang);
    }

    pub fn remove(&mut self, id: GangId) -> Gang {
        self.changed.insert(id);
        self.all.remove(&id).expect("a gang ends once")
    }

    /// For changing its record, which then goes into the next commit.
    pub fn with_new_record(&mut self, id: GangId) -> &mut Gang {
        self.changed.insert(id);
        &mut self[&id]
    }

    pub fn add_changes_to(&mut self, commit: &mut Commit) {
        let changed = std::mem::take(&mut self.changed).into_iter();
        commit.gangs.extend(changed.map(|id| (id, self.all.get(&id).map(|gang| gang.record.clone()))));
    }
}
