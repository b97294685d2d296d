//! How an attempt ended, and what it used.

use minicbor::{Decode, Encode};

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Outcome {
    #[n(0)]
    Exited(#[n(0)] i32),
    /// By a signal that did not come from Berth.
    #[n(1)]
    Signalled(#[n(0)] i32),
    #[n(2)]
    TimedOut,
    /// Killed for passing `--mem-limit`, or by the kernel.
    #[n(3)]
    OutOfMemory,
    #[n(4)]
    CouldNotStart(#[n(0)] String),
    #[n(5)]
    Cancelled,
    /// Its worker was told to stop.
    #[n(6)]
    Interrupted,
    /// Its worker died or fell silent.
    #[n(7)]
    Lost,
    /// Its allocation ended, or it failed after being warned of that.
    #[n(8)]
    CutOff,
    /// It has stopped at a checkpoint, and its next attempt goes on from there.
    #[n(9)]
    Continued,
}

impl Outcome {
    pub const NAMES: [&str; 10] = [
        "exited",
        "signalled",
        "timed_out",
        "out_of_memory",
        "could_not_start",
        "cancelled",
        "interrupted",
        "lost",
        "cut_off",
        "continued",
    ];

    /// The name in JSON and in the store.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Exited(_) => "exited",
            Self::Signalled(_) => "signalled",
            Self::TimedOut => "timed_out",
            Self::OutOfMemory => "out_of_memory",
            Self::CouldNotStart(_) => "could_not_start",
            Self::Cancelled => "cancelled",
            Self::Interrupted => "interrupted",
            Self::Lost => "lost",
            Self::CutOff => "cut_off",
            Self::Continued => "continued",
        }
    }

    /// Whether a launcher's code may be that of the ranks which it has ended, with TERM or KILL, and
    /// not that of the one which failed. `srun` gives the highest.
    pub fn may_hide_a_rank(&self) -> bool {
        matches!(self, Self::Exited(0 | 137 | 143))
    }

    pub fn exit_code(&self) -> Option<i32> {
        if let Self::Exited(code) = self { Some(*code) } else { None }
    }

    pub fn signal(&self) -> Option<i32> {
        if let Self::Signalled(signal) = self { Some(*signal) } else { None }
    }

    pub fn error(&self) -> Option<&str> {
        if let Self::CouldNotStart(error) = self { Some(error) } else { None }
    }

    /// Puts together what [`Self::name`] and the three getters took apart.
    pub fn from_parts(
        name: &str,
        exit_code: Option<i32>,
        signal: Option<i32>,
        error: Option<String>,
    ) -> Option<Self> {
        let plain = [
            Self::TimedOut,
            Self::OutOfMemory,
            Self::Cancelled,
            Self::Interrupted,
            Self::Lost,
            Self::CutOff,
            Self::Continued,
        ];
        let detailed =
            [exit_code.map(Self::Exited), signal.map(Self::Signalled), error.map(Self::CouldNotStart)];
        detailed.into_iter().flatten().chain(plain).find(|outcome| outcome.name() == name)
    }
}

/// Of the task's whole process tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Usage {
    #[n(0)]
    pub wall_us: u64,
    #[n(1)]
    pub cpu_us: u64,
    #[n(2)]
    pub max_rss_bytes: u64,
    /// How long its GPUs were busy, all added up. Missing if it has none, or no sample saw them.
    #[n(3)]
    pub gpu_busy_us: Option<u64>,
}

impl Usage {
    /// Of two parts of one task.
    pub fn combined(self, other: Self) -> Self {
        Self {
            wall_us: self.wall_us.max(other.wall_us),
            cpu_us: self.cpu_us + other.cpu_us,
            max_rss_bytes: self.max_rss_bytes.max(other.max_rss_bytes),
            // A sum that left out a node would call that node's GPUs idle.
            gpu_busy_us: match (self.wall_us, other.wall_us) {
                (0, _) => other.gpu_busy_us,
                (_, 0) => self.gpu_busy_us,
                _ => self.gpu_busy_us.zip(other.gpu_busy_us).map(|(own, other)| own.saturating_add(other)),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_time_is_known_only_if_every_node_has_measured_it() {
        let sum = |nodes: [Option<u64>; 3]| {
            let parts = nodes.map(|gpu_busy_us| Usage { wall_us: 10, gpu_busy_us, ..Usage::default() });
            parts.into_iter().fold(Usage::default(), Usage::combined).gpu_busy_us
        };
        assert_eq!(sum([Some(3), Some(0), Some(4)]), Some(7));
        assert_eq!(sum([None, Some(1), Some(4)]), None);
        assert_eq!(sum([Some(3), Some(1), None]), None);
    }
}
