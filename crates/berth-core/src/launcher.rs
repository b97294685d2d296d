//! Who starts the ranks of a task.

use minicbor::{Decode, Encode};

use crate::Bytes;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Launcher {
    /// Each worker starts those on its node.
    #[default]
    #[n(0)]
    None,
    #[n(1)]
    OpenMpi,
    /// MPICH's, and Intel MPI's.
    #[n(2)]
    Hydra,
    #[n(3)]
    Srun,
    #[n(4)]
    Pals,
    /// As `None`, and the workers wire them up for MPI.
    #[n(5)]
    Builtin,
}

impl Launcher {
    pub const ALL: [Self; 6] =
        [Self::None, Self::OpenMpi, Self::Hydra, Self::Srun, Self::Pals, Self::Builtin];
    /// The first that has `Builtin`, labels and a file for each rank.
    pub const BUILTIN_PROTOCOL: u16 = 5;

    pub const fn name(self) -> &'static str {
        ["none", "openmpi", "hydra", "srun", "pals", "builtin"][self as usize]
    }

    /// Whether it is another program, which runs on the first node and starts the ranks on all.
    pub fn is_foreign(self) -> bool {
        !matches!(self, Self::None | Self::Builtin)
    }
}

/// What a user says about the launcher. What is left open is settled on the task's first node.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct LauncherWishes {
    #[n(0)]
    pub kind: Option<Launcher>,
    #[n(1)]
    pub command: Option<Bytes>,
    #[n(2)]
    pub arguments: Vec<Bytes>,
}
