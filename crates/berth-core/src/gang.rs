//! What a server and its workers say about a task that has ranks.
//!
//! Such a task is run by a *gang* of workers, its *members*. Each is lent a [`Seat`]: room for its
//! share of the ranks. It places them, holds their cores and says so. When all have, the server
//! tells them to [`Go`]. The first member is the *leader*, where the launcher runs.

use berth_topo::Placement;
use minicbor::{Decode, Encode};

use crate::launcher::Launcher;
use crate::{Bytes, WorkerId};

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Seat {
    /// The same for all members, and for no other gang. By it the ranks find their workers.
    #[n(0)]
    pub key: u64,
    /// Which of the step's requests every rank gets.
    #[n(1)]
    pub request: u8,
    #[n(2)]
    pub first_rank: u32,
    #[n(3)]
    pub ranks: u32,
    /// While this is set, the room is only reserved: the gang is expected to start then, and tasks
    /// that end earlier may use it.
    #[n(4)]
    pub backfill_until_ms: Option<u64>,
    /// Whether it is such a task itself.
    #[n(5)]
    pub is_backfill: bool,
    /// Whether the server and all members know [`Launcher::Builtin`].
    #[n(6)]
    #[cbor(default)]
    pub allows_builtin: bool,
}

impl Seat {
    pub fn leads(&self) -> bool {
        self.first_rank == 0
    }
}

/// What the leader has settled before any rank starts.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Lead {
    #[n(0)]
    pub launcher: Launcher,
    /// For the user: what was chosen on their behalf, and what was left to them.
    #[n(1)]
    pub notes: Vec<String>,
    /// Without a launcher, a free port on the leader's node at which the ranks can meet.
    #[n(2)]
    pub port: Option<u16>,
    /// Whether the others are told to go only when it has emptied the output files that they all write to.
    #[n(3)]
    #[cbor(default)]
    pub goes_first: bool,
    /// Set for [`Launcher::Builtin`].
    #[n(4)]
    pub builtin: Option<Builtin>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Builtin {
    /// By it the members know each other.
    #[n(0)]
    #[cbor(with = "minicbor::bytes")]
    pub secret: [u8; 32],
    /// The library that is to serve PMIx.
    #[n(1)]
    pub pmix: Option<Bytes>,
    /// Whether the program itself is linked with an MPI library.
    #[n(2)]
    pub is_linked: bool,
}

/// What a member says when it holds the places of its ranks.
#[derive(Clone, Debug, Default)]
pub struct Readiness {
    /// From the leader.
    pub lead: Option<Lead>,
    /// See [`Member::addresses`].
    pub addresses: Vec<String>,
}

/// The placement record of a task that has ranks.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Layout {
    #[n(0)]
    pub lead: Lead,
    /// In the order of their ranks.
    #[n(1)]
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Member {
    #[n(0)]
    pub worker: WorkerId,
    /// As launchers know it.
    #[n(1)]
    pub host: String,
    #[n(2)]
    pub ranks: u32,
    /// One for each of its ranks, once it is seated.
    #[n(3)]
    pub placements: Vec<Placement>,
    /// Where its children in the [`crate::exchange`] can reach it, if there may be one.
    #[n(4)]
    #[cbor(default)]
    pub addresses: Vec<String>,
}

impl Layout {
    /// Every rank's host and placement, in the order of the ranks.
    pub fn ranks(&self) -> impl Iterator<Item = (&str, &Placement)> {
        self.members.iter().flat_map(|member| member.placements.iter().map(|rank| (&member.host[..], rank)))
    }

    pub fn rank_count(&self) -> u32 {
        self.members.iter().map(|member| member.ranks).sum()
    }

    /// Of the member that has this seat.
    pub fn position_of(&self, seat: &Seat) -> usize {
        let firsts =
            self.members.iter().scan(0, |next, member| Some(std::mem::replace(next, *next + member.ranks)));
        firsts.take_while(|first| *first < seat.first_rank).count()
    }

    /// The addresses of a member's parent.
    pub fn parent_of(&self, position: usize) -> Vec<String> {
        crate::exchange::parent_of(position)
            .map(|parent| self.members[parent].addresses.clone())
            .unwrap_or_default()
    }

    /// All that any member but the leader needs to know of the others.
    pub fn without_placements(&self) -> Self {
        let bare = |member: &Member| Member {
            host: member.host.clone(),
            placements: Vec::new(),
            addresses: Vec::new(),
            ..*member
        };
        Self { lead: self.lead.clone(), members: self.members.iter().map(bare).collect() }
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Go {
    #[n(0)]
    pub layout: Layout,
    /// When the first of the members must stop its tasks.
    #[n(1)]
    pub stop_ms: Option<u64>,
    /// The [`Member::addresses`] of this member's parent.
    #[n(2)]
    #[cbor(default)]
    pub parent: Vec<String>,
}
