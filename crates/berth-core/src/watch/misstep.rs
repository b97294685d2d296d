//! How a rank can end its task under `--launcher builtin`.

use minicbor::{Decode, Encode};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Misstep {
    /// With another code than 0.
    #[n(0)]
    Exited(#[n(0)] i32),
    #[n(1)]
    Signalled(#[n(0)] i32),
    #[n(2)]
    Aborted(#[n(0)] i32),
    /// While others still need it.
    #[n(3)]
    Left(#[n(0)] Absence),
    /// What it has asked for.
    #[n(4)]
    Unserved(#[n(0)] String),
    /// The start of what it has sent.
    #[n(5)]
    Rubbish(#[n(0)] String),
    /// Why its node cannot be reached.
    #[n(6)]
    Unreachable(#[n(0)] String),
}

impl Misstep {
    /// The task's, as a shell would have it. It is never 0, since the other ranks have not finished.
    pub fn code(&self) -> i32 {
        match self {
            Self::Exited(code) | Self::Aborted(code) if code & 0xff != 0 => code & 0xff,
            Self::Signalled(signal) => 128 + signal,
            _ => 1,
        }
    }
}

/// How far a rank had got when it ended with code 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Absence {
    #[n(0)]
    BeforeInit,
    #[n(1)]
    BeforeFinalize,
    #[n(2)]
    AfterFinalize,
}
