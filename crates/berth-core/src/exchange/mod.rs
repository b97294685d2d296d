//! One node's part in wiring up the ranks of a task with `--launcher builtin`.
//!
//! An MPI library needs little: what a rank has put before a barrier, all can get after it. Within a node that stays
//! here. For a barrier, a node sends one message to its parent and gets one back, which it passes on to its children.
//!
//! This also decides when a rank has ended the task. After any `handle_*` call, the driver carries out every
//! [`Exchange::poll_action`]. It calls [`Exchange::handle_time`] before those, and at [`Exchange::due`].

mod messages;
mod pmi;
mod table;
pub mod wire;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::messages::{Data, Message, children_of, parent_of};
use self::table::Table;
use self::wire::Request;
use crate::watch::{Absence, Misstep};

/// All that the ranks of a task may put. Each node holds it. A million ranks of Open MPI put about half of this.
pub const MAX_BYTES: usize = 1 << 30;
/// Programs whose ranks all end without `MPI_Finalize` are common. Others that go on this long wait in vain.
const AFTER_UNFINALIZED: Duration = Duration::from_secs(5);
/// A library aborts when it loses a peer, and may be faster than the news of that peer's death.
const AFTER_ABORT: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq)]
pub enum Action {
    /// To the rank with this position on the node.
    Reply(usize, Vec<u8>),
    /// The answer to the oldest [`Exchange::handle_fence`].
    Fenced(Arc<Data>),
    /// To the node with this position.
    Send(usize, Message),
    /// Tell the user what this rank has done.
    Blame(u32, Misstep),
    /// End this node's ranks.
    End,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    #[default]
    New,
    Joined,
    Finalized,
    Ended,
}

enum Wait {
    /// With the reply that releases it.
    Barrier(Vec<u8>),
    /// For a value that another rank of the node is to put.
    Value(Request),
}

#[derive(Default)]
struct Rank {
    stage: Stage,
    wait: Option<Wait>,
    /// Whether it speaks PMIx, and so may be waiting without our knowing.
    is_hidden: bool,
    has_aborted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    /// A rank's doing, on any node.
    Failed(i32),
    /// Berth is ending the task, so no rank is to blame for how it ends.
    Stopped,
}

pub struct Exchange {
    name: String,
    /// How many ranks each has.
    nodes: Arc<[u32]>,
    position: usize,
    first_rank: u32,
    ranks: Vec<Rank>,
    table: Table,
    of_node: HashMap<Vec<u8>, Vec<u8>>,
    /// For the next barrier: what has come from here and from below, and from which children.
    gathered: Data,
    arrived: BTreeSet<usize>,
    awaits_parent: bool,
    /// PMIx's library gathers a node's ranks itself. These are its barriers, with their data.
    fences: VecDeque<Vec<u8>>,
    /// Of the table, and of `of_node`.
    kept_bytes: usize,
    /// The first rank that has left in each way, and the first neighbour that has gone without saying so.
    absent: BTreeMap<Absence, u32>,
    lost: Option<(u32, String)>,
    has_anyone_joined: bool,
    /// What ends the task at that time, unless something else has.
    doom: Option<(Instant, u32, Misstep)>,
    now: Instant,
    verdict: Option<Verdict>,
    actions: VecDeque<Action>,
}

impl Exchange {
    pub fn new(name: String, nodes: Arc<[u32]>, position: usize, now: Instant) -> Self {
        Self {
            name,
            first_rank: nodes[..position].iter().sum(),
            ranks: (0..nodes[position]).map(|_| Rank::default()).collect(),
            nodes,
            position,
            table: Table::default(),
            of_node: HashMap::new(),
            gathered: Data::default(),
            arrived: BTreeSet::new(),
            awaits_parent: false,
            fences: VecDeque::new(),
            kept_bytes: 0,
            absent: BTreeMap::new(),
            lost: None,
            has_anyone_joined: false,
            doom: None,
            now,
            verdict: None,
            actions: VecDeque::new(),
        }
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn due(&self) -> Option<Instant> {
        self.doom.as_ref().map(|(when, ..)| *when).filter(|_| self.verdict.is_none() && !self.is_over())
    }

    pub fn verdict(&self) -> Option<Verdict> {
        self.verdict
    }

    /// Whether all of this node's ranks have ended.
    pub fn is_over(&self) -> bool {
        self.ranks.iter().all(|rank| rank.stage == Stage::Ended)
    }

    /// On this node.
    pub fn has_anyone_joined(&self) -> bool {
        self.has_anyone_joined
    }

    fn rank(&self, local: usize) -> u32 {
        self.first_rank + local as u32
    }

    fn size(&self) -> u32 {
        self.nodes.iter().sum()
    }

    pub fn handle_time(&mut self, now: Instant) {
        self.now = now;
        if self.due().is_some_and(|due| due <= now) {
            self.meet_doom();
        }
    }

    fn fail_after(&mut self, delay: Duration, rank: u32, misstep: Misstep) {
        if self.doom.as_ref().is_none_or(|(when, ..)| self.now + delay < *when) {
            self.doom = Some((self.now + delay, rank, misstep));
        }
    }

    fn meet_doom(&mut self) {
        self.doom.take().into_iter().for_each(|(_, rank, misstep)| self.fail(rank, misstep));
    }

    fn join(&mut self, local: usize) {
        if self.ranks[local].stage != Stage::Ended {
            (self.ranks[local].stage, self.has_anyone_joined) = (Stage::Joined, true);
        }
    }

    /// A rank has called on PMIx. The library hides its first barrier from us, so that counts as one.
    pub fn handle_connected(&mut self, local: usize) {
        self.join(local);
        self.ranks[local].is_hidden = true;
        self.fail_if_anyone_is_missing();
    }

    pub fn handle_finalize(&mut self, local: usize) {
        if self.ranks[local].stage == Stage::Joined {
            self.ranks[local].stage = Stage::Finalized;
        }
    }

    pub fn handle_fence(&mut self, blob: Vec<u8>) {
        self.fences.push_back(blob);
        self.advance();
    }

    pub fn handle_abort(&mut self, local: usize, code: i32) {
        self.ranks[local].has_aborted = true;
        self.fail_after(AFTER_ABORT, self.rank(local), Misstep::Aborted(code));
    }

    pub fn handle_unserved(&mut self, local: usize, what: &str) {
        self.fail(self.rank(local), Misstep::Unserved(what.into()));
    }

    /// `failure` is none for code 0. All its requests must have been handled.
    pub fn handle_exit(&mut self, local: usize, failure: Option<Misstep>) {
        self.ranks[local].has_aborted.then(|| self.meet_doom());
        let absence =
            match std::mem::replace(&mut self.ranks[local], Rank { stage: Stage::Ended, ..Rank::default() })
                .stage
            {
                Stage::New => Absence::BeforeInit,
                Stage::Joined => Absence::BeforeFinalize,
                Stage::Finalized | Stage::Ended => Absence::AfterFinalize,
            };
        match failure {
            Some(misstep) => self.fail(self.rank(local), misstep),
            None => self.note_absence(self.rank(local), absence, None),
        }
    }

    /// Berth is ending the task.
    pub fn handle_stop(&mut self) {
        self.conclude(Verdict::Stopped, None);
    }

    pub fn handle_message(&mut self, from: usize, message: Message) {
        let is_parent = Some(from) == parent_of(self.position);
        match message {
            Message::Up(data) if !is_parent && !self.awaits_parent && self.arrived.insert(from) => {
                if self.has_room_for(0, data.size_bytes()) {
                    self.gathered.append(&data);
                    self.advance();
                }
            }
            Message::Down(data) if is_parent && self.awaits_parent => {
                self.release(data);
                self.advance();
            }
            Message::Up(_) | Message::Down(_) => self.handle_lost(from, "it has spoken out of turn".into()),
            Message::Left(rank, absence) => self.note_absence(rank, absence, Some(from)),
            Message::End(code) => {
                _ = self.conclude(code.map_or(Verdict::Stopped, Verdict::Failed), Some(from))
            }
        }
    }

    /// Nothing more comes from this neighbour. That only matters if a barrier needs it.
    pub fn handle_lost(&mut self, node: usize, cause: String) {
        self.lost.get_or_insert((self.nodes[..node].iter().sum(), cause));
        self.advance();
    }

    fn put(&mut self, local: usize, key: &[u8], value: &[u8]) {
        if self.has_room_for(local, key.len() + value.len()) {
            self.gathered.pairs.extend([key, b"\0", value, b"\0"].into_iter().flatten());
            self.table.insert(key, value);
        }
    }

    fn has_room_for(&mut self, local: usize, bytes: usize) -> bool {
        let has_room = self.kept_bytes + self.gathered.size_bytes() + bytes <= MAX_BYTES;
        if !has_room {
            self.fail(
                self.rank(local),
                Misstep::Unserved(format!("room for more than {} GiB of keys", MAX_BYTES >> 30)),
            );
        }
        has_room
    }

    /// Passes every barrier that can be passed.
    fn advance(&mut self) {
        let is_in_barrier = |rank: &Rank| matches!(rank.wait, Some(Wait::Barrier(_)));
        while !self.awaits_parent
            && self.arrived.len() == children_of(self.position, self.nodes.len()).len()
            && (!self.fences.is_empty() || self.ranks.iter().all(is_in_barrier))
        {
            let blob = self.fences.front_mut().map(std::mem::take).unwrap_or_default();
            if !self.has_room_for(0, blob.len()) {
                return;
            }
            self.gathered.blobs.extend(blob);
            self.arrived.clear();
            let data = std::mem::take(&mut self.gathered);
            match parent_of(self.position) {
                Some(parent) => {
                    self.awaits_parent = true;
                    self.actions.push_back(Action::Send(parent, Message::Up(data)));
                }
                None => self.release(Arc::new(data)),
            }
        }
        if !self.fences.is_empty() || self.ranks.iter().any(|rank| rank.wait.is_some()) {
            self.fail_if_anyone_is_missing();
        }
    }

    fn release(&mut self, data: Arc<Data>) {
        (self.awaits_parent, self.kept_bytes) = (false, self.kept_bytes + data.pairs.len());
        let children = children_of(self.position, self.nodes.len());
        self.actions.extend(children.map(|child| Action::Send(child, Message::Down(data.clone()))));
        self.table.learn(data.clone());
        if self.fences.pop_front().is_some() {
            return self.actions.push_back(Action::Fenced(data));
        }
        for (local, rank) in self.ranks.iter_mut().enumerate() {
            if let Some(Wait::Barrier(reply)) = rank.wait.take() {
                self.actions.push_back(Action::Reply(local, reply));
            }
        }
    }

    fn tell_neighbours(&mut self, message: &Message, but: Option<usize>) {
        let neighbours =
            parent_of(self.position).into_iter().chain(children_of(self.position, self.nodes.len()));
        self.actions.extend(
            neighbours.filter(|node| Some(*node) != but).map(|node| Action::Send(node, message.clone())),
        );
    }

    fn note_absence(&mut self, rank: u32, absence: Absence, from: Option<usize>) {
        if self.absent.contains_key(&absence) {
            return;
        }
        self.absent.insert(absence, rank);
        self.tell_neighbours(&Message::Left(rank, absence), from);
        if absence == Absence::BeforeFinalize {
            self.fail_after(AFTER_UNFINALIZED, rank, Misstep::Left(absence));
        }
        if absence == Absence::BeforeInit
            && self.ranks.iter().any(|rank| rank.stage == Stage::Joined && rank.is_hidden)
        {
            self.fail_if_anyone_is_missing();
        }
        self.advance();
    }

    fn fail_if_anyone_is_missing(&mut self) {
        let absent = self.absent.first_key_value().map(|(absence, rank)| (*rank, Misstep::Left(*absence)));
        let lost = || self.lost.clone().map(|(rank, cause)| (rank, Misstep::Unreachable(cause)));
        absent.or_else(lost).into_iter().for_each(|(rank, misstep)| self.fail(rank, misstep));
    }

    fn fail(&mut self, rank: u32, misstep: Misstep) {
        if self.conclude(Verdict::Failed(misstep.code()), None) {
            self.actions.push_front(Action::Blame(rank, misstep));
        }
    }

    /// Tells whether it is the first. Barriers are still served, for ranks that finalize as they are ended.
    fn conclude(&mut self, verdict: Verdict, from: Option<usize>) -> bool {
        if self.verdict.is_some() {
            return false;
        }
        self.verdict = Some(verdict);
        let code = if let Verdict::Failed(code) = verdict { Some(code) } else { None };
        self.tell_neighbours(&Message::End(code), from);
        self.actions.extend(code.map(|_| Action::End));
        true
    }
}
