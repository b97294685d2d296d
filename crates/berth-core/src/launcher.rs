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
}

impl Launcher {
    pub const ALL: [Self; 5] = [Self::None, Self::OpenMpi, Self::Hydra, Self::Srun, Self::Pals];

    pub const fn name(self) -> &'static str {
        ["none", "openmpi", "hydra", "srun", "pals"][self as usize]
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
