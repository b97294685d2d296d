//! What a job takes along from the process that submitted it, besides its variables.

use minicbor::{Decode, Encode};

use crate::{Bytes, JobId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Rlimit {
    #[n(0)]
    Stack,
    #[n(1)]
    OpenFiles,
    #[n(2)]
    LockedMemory,
    #[n(3)]
    CoreFile,
    #[n(4)]
    AddressSpace,
    #[n(5)]
    Data,
    #[n(6)]
    FileSize,
    #[n(7)]
    CpuTime,
    #[n(8)]
    Processes,
}

impl Rlimit {
    pub const ALL: [Self; 9] = [
        Self::Stack,
        Self::OpenFiles,
        Self::LockedMemory,
        Self::CoreFile,
        Self::AddressSpace,
        Self::Data,
        Self::FileSize,
        Self::CpuTime,
        Self::Processes,
    ];

    /// As bash's `ulimit` takes it, such as `-s 8192`.
    pub fn as_option(self, value: u64) -> String {
        let (letter, unit) = [
            ('s', 1024),
            ('n', 1),
            ('l', 1024),
            ('c', 1024),
            ('v', 1024),
            ('d', 1024),
            ('f', 1024),
            ('t', 1),
            ('u', 1),
        ][self as usize];
        if value == u64::MAX { format!("-{letter} unlimited") } else { format!("-{letter} {}", value / unit) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Ulimit {
    #[n(0)]
    pub kind: Rlimit,
    #[n(1)]
    pub soft: u64,
    /// Whether the user has set it. If not, it can only raise the worker's.
    #[n(2)]
    pub is_chosen: bool,
}

impl Ulimit {
    /// What a task gets where the worker has these.
    pub fn within(self, (soft, hard): (u64, u64)) -> u64 {
        if self.is_chosen { self.soft } else { self.soft.max(soft) }.min(hard)
    }
}

/// The script of a job, as it was at submission.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Script {
    #[n(0)]
    pub path: Bytes,
    /// Which word of the command names it.
    #[n(1)]
    pub position: u32,
    #[n(2)]
    pub digest: u64,
    /// Set if tasks run this text, and not the file.
    #[n(3)]
    pub text: Option<Bytes>,
}

impl Script {
    /// As Slurm's, by default. It bounds the text that is kept, and how much of a file is compared.
    pub const MAX_BYTES: u64 = 4 << 20;

    /// Where, inside a state folder, workers put the texts of a job.
    pub fn copies_of(job: JobId) -> String {
        format!("berth.scripts/{job}")
    }

    /// It keeps its name, by whose ending some interpreters go.
    pub fn copy(&self, job: JobId) -> Vec<u8> {
        let name = self.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        [format!("{}/{:016x}/", Self::copies_of(job), self.digest).as_bytes(), name].concat()
    }
}
