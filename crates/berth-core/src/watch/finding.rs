//! What a user should know of an attempt besides its outcome: how it uses its place, and what was
//! done to it.

use berth_topo::{CpuSet, GpuToken};
use minicbor::{Decode, Encode};

use super::misstep::Misstep;
use crate::JobId;
use crate::job::Rlimit;

/// All that holds of one attempt on one node. It replaces whatever that node has said before.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Findings {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub index: u64,
    #[n(2)]
    pub attempt: u32,
    #[n(3)]
    pub all: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Finding {
    #[n(0)]
    pub fault: Fault,
    /// For a task that has ranks, how many are on this node. The figures are of all these together.
    #[n(1)]
    pub ranks: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Fault {
    #[n(0)]
    Outside {
        #[n(0)]
        given: CpuSet,
        #[n(1)]
        strays: CpuSet,
    },
    #[n(1)]
    Crowded {
        #[n(0)]
        threads: u32,
        /// The cores on which the busy threads may run.
        #[n(1)]
        room: u32,
        #[n(2)]
        cores: u32,
    },
    #[n(2)]
    IdleCores {
        #[n(0)]
        held: f32,
        #[n(1)]
        busy: f32,
    },
    #[n(3)]
    IdleGpus {
        #[n(0)]
        idle: Vec<GpuToken>,
        #[n(1)]
        held: u32,
    },
    #[n(4)]
    ForeignLoad {
        #[n(0)]
        cpus: CpuSet,
        #[n(1)]
        cores: f32,
    },
    #[n(5)]
    Memory {
        #[n(0)]
        asked_bytes: u64,
        #[n(1)]
        used_bytes: u64,
    },
    /// Processes that outlasted the task's first, and were ended.
    #[n(6)]
    Leftovers {
        /// Of the first few.
        #[n(0)]
        names: Vec<String>,
        #[n(1)]
        count: u32,
        #[n(2)]
        were_working: bool,
    },
    #[n(7)]
    ScriptChanged,
    /// The worker's hard limit is below the submitter's.
    #[n(8)]
    LimitLowered {
        #[n(0)]
        kind: Rlimit,
        #[n(1)]
        wanted: u64,
        #[n(2)]
        given: u64,
    },
    /// The server had no room for some of it.
    #[n(9)]
    OutputLost,
    #[n(10)]
    NotLaunched(#[n(0)] Refusal),
    /// What is wrong with the file that `BERTH_RESULT` names.
    #[n(11)]
    BadResult(#[n(0)] String),
    /// The command of `--before` has failed, or else that of `--then`.
    #[n(12)]
    FailedStage {
        #[n(0)]
        is_before: bool,
    },
    /// Which rank has ended the task, and how.
    #[n(13)]
    FailedRank(#[n(0)] u32, #[n(1)] Misstep),
    /// Its ranks have an MPI library, and none has called on Berth.
    #[n(14)]
    LoneRanks,
    /// Why its outputs have not come back from its scratch folder.
    #[n(15)]
    NotStagedOut(#[n(0)] String),
    /// The folder whose disk was full when it ended.
    #[n(16)]
    ScratchFull(#[n(0)] String),
}

/// Why Slurm started no rank.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Refusal {
    /// The job has had as many steps as the site allows.
    #[n(0)]
    StepLimit,
    /// The network cards have no room for another step.
    #[n(1)]
    Interconnect,
}

/// Those that harm other tasks come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Kind {
    #[n(0)]
    Outside,
    #[n(1)]
    Memory,
    #[n(2)]
    Crowded,
    #[n(3)]
    IdleGpus,
    #[n(4)]
    IdleCores,
    #[n(5)]
    ForeignLoad,
    #[n(6)]
    Leftovers,
    #[n(7)]
    ScriptChanged,
    #[n(8)]
    LimitLowered,
    #[n(9)]
    OutputLost,
    #[n(10)]
    NotLaunched,
    #[n(11)]
    BadResult,
    #[n(12)]
    FailedStage,
    #[n(13)]
    FailedRank,
    #[n(14)]
    LoneRanks,
    #[n(15)]
    NotStagedOut,
    #[n(16)]
    ScratchFull,
}

impl Kind {
    pub const ALL: [Self; 17] = [
        Self::Outside,
        Self::Memory,
        Self::Crowded,
        Self::IdleGpus,
        Self::IdleCores,
        Self::ForeignLoad,
        Self::Leftovers,
        Self::ScriptChanged,
        Self::LimitLowered,
        Self::OutputLost,
        Self::NotLaunched,
        Self::BadResult,
        Self::FailedStage,
        Self::FailedRank,
        Self::LoneRanks,
        Self::NotStagedOut,
        Self::ScratchFull,
    ];

    /// The name in JSON and in the store.
    pub fn name(self) -> &'static str {
        match self {
            Self::Outside => "outside",
            Self::Memory => "memory",
            Self::Crowded => "crowded",
            Self::IdleGpus => "idle_gpus",
            Self::IdleCores => "idle_cores",
            Self::ForeignLoad => "foreign_load",
            Self::Leftovers => "leftovers",
            Self::ScriptChanged => "script_changed",
            Self::LimitLowered => "limit_lowered",
            Self::OutputLost => "output_lost",
            Self::NotLaunched => "not_launched",
            Self::BadResult => "bad_result",
            Self::FailedStage => "failed_stage",
            Self::FailedRank => "failed_rank",
            Self::LoneRanks => "lone_ranks",
            Self::NotStagedOut => "not_staged_out",
            Self::ScratchFull => "scratch_full",
        }
    }

    /// Whether it comes from samples, and is about speed. The others may bear on the result.
    pub fn is_sampled(self) -> bool {
        self <= Self::ForeignLoad
    }

    /// The first that knows it.
    pub fn protocol(self) -> u16 {
        match self {
            _ if self >= Self::FailedRank => 5,
            _ if self >= Self::BadResult => 3,
            _ => 2 - u16::from(self.is_sampled()),
        }
    }
}

impl From<Fault> for Finding {
    fn from(fault: Fault) -> Self {
        Self { fault, ranks: None }
    }
}

impl Finding {
    pub fn kind(&self) -> Kind {
        match self.fault {
            Fault::Outside { .. } => Kind::Outside,
            Fault::Crowded { .. } => Kind::Crowded,
            Fault::IdleCores { .. } => Kind::IdleCores,
            Fault::IdleGpus { .. } => Kind::IdleGpus,
            Fault::ForeignLoad { .. } => Kind::ForeignLoad,
            Fault::Memory { .. } => Kind::Memory,
            Fault::Leftovers { .. } => Kind::Leftovers,
            Fault::ScriptChanged => Kind::ScriptChanged,
            Fault::LimitLowered { .. } => Kind::LimitLowered,
            Fault::OutputLost => Kind::OutputLost,
            Fault::NotLaunched(_) => Kind::NotLaunched,
            Fault::BadResult(_) => Kind::BadResult,
            Fault::FailedStage { .. } => Kind::FailedStage,
            Fault::FailedRank(..) => Kind::FailedRank,
            Fault::LoneRanks => Kind::LoneRanks,
            Fault::NotStagedOut(_) => Kind::NotStagedOut,
            Fault::ScratchFull(_) => Kind::ScratchFull,
        }
    }
}
