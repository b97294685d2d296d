//! A batch job, and whose it is.

use crate::clock::Clock;
use crate::variables::Variables;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum System {
    Slurm,
    /// PBS Pro, OpenPBS and Torque.
    Pbs,
    Lsf,
    GridEngine,
    Condor,
    Flux,
    /// Machine/Job Features, which a site publishes beside its batch system.
    Features,
}

impl System {
    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Pbs => "pbs",
            Self::Lsf => "lsf",
            Self::GridEngine => "sge",
            Self::Condor => "htcondor",
            Self::Flux => "flux",
            Self::Features => "mjf",
        }
    }
}

/// A batch job that this process is part of. Keep it between refreshes: it and its clones share
/// what earlier readings showed, which is what holds the end still.
#[derive(Clone, Debug)]
pub struct Allocation {
    pub system: System,
    pub id: String,
    pub(crate) variables: Variables,
    pub(crate) clock: Clock,
}
