//! What a supervisor is told, and what it answers.

use std::time::Duration;

use crate::Outcome;
use crate::job::Stage;
use crate::worker::{Launch, Ranks};

/// What the *first* process is: the one that the worker starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// The task's command, or what starts its ranks where there is no launcher.
    Plain,
    /// A child instance, which passes TERM on to its tasks.
    Nest,
    /// A launcher, which starts so many ranks on this node.
    Launcher { ranks: u32, is_alone: bool },
    /// There is none: a launcher on another node starts so many ranks here.
    RanksOnly { ranks: u32 },
}

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub role: Role,
    pub grace: Duration,
    pub time_limit: Option<Duration>,
    pub memory_limit_bytes: Option<u64>,
    pub waits_for_leftovers: bool,
}

impl Terms {
    pub fn new(Launch { batch, ranks, stage, time_limit, .. }: &Launch) -> Self {
        let program = &batch.step.program;
        let role = match ranks.as_deref().filter(|ranks| ranks.layout.lead.launcher.is_foreign()) {
            _ if program.nests && *stage == Stage::Command => Role::Nest,
            None => Role::Plain,
            Some(Ranks { seat, layout, .. }) if seat.leads() => {
                Role::Launcher { ranks: seat.ranks, is_alone: layout.members.len() == 1 }
            }
            Some(Ranks { seat, .. }) => Role::RanksOnly { ranks: seat.ranks },
        };
        Self {
            role,
            grace: program.grace,
            time_limit: *time_limit,
            memory_limit_bytes: program.memory_limit_bytes.filter(|_| !stage.copies()),
            waits_for_leftovers: program.waits_for_leftovers,
        }
    }

    pub(super) fn has_launcher(&self) -> bool {
        matches!(self.role, Role::Launcher { .. } | Role::RanksOnly { .. })
    }
}

/// What a [`Census`] must have beyond its counts. Each costs the reading of a file for every process.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wanted {
    pub memory: bool,
    pub activity: bool,
}

/// An attempt's living processes on this node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub processes: usize,
    /// Those among them that belong to ranks, and not to a launcher.
    pub of_ranks: usize,
    /// Those that have had TERM from us.
    pub warned: usize,
    /// Of the rank that uses most, or else of all.
    pub memory_bytes: u64,
    /// It changes whenever any of them computes, reads or writes.
    pub activity: u64,
    /// Whether one is running, or is waiting for a child as a script does.
    pub is_busy: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    All,
    First,
    Ranks,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Give up the start, and answer with `handle_not_started`, unless it has gone through just now.
    Abandon,
    /// Nobody gets it twice, since a second one makes many programs abandon their clean-up.
    Term(Target),
    Kill(Target),
    /// Send all of them STOP, or else CONT.
    Pause(bool),
    /// No rank starts after this.
    CloseToRanks,
    /// Let the launcher learn that the ranks which have ended have done so.
    ReleaseRanks,
    /// Tell the other nodes. Once all have, the answer is `handle_all_ranks_gone`.
    ReportRanksGone,
    /// Tell the user that the processes of the last census were ended.
    NameLeftovers {
        were_working: bool,
    },
    /// With the time for which it ran. Nothing follows.
    Finish(Outcome, Duration),
}
