//! What a batch system says about an allocation's limits.

use std::time::{Duration, SystemTime};

/// A limit. Having none and not knowing of one are different answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Limit<T> {
    Known(T),
    Unlimited,
    #[default]
    Unknown,
}

/// One answer from a batch system. A figure that it does not give is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Reading {
    /// When the allocation ends. It may be in the past.
    pub end: Limit<SystemTime>,
    /// The wall time from its start to its end.
    pub lifetime: Option<Duration>,
    /// The CPU time that all its processes may use together.
    pub cpu_limit: Option<Duration>,
    pub cpu_used: Option<Duration>,
    /// The power of one core.
    pub power: Option<f64>,
    /// The command, variable or file that the figures came from.
    pub source: String,
}

/// What a batch system has given a job, as far as it says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grant {
    /// Cores or hardware threads, as the site counts.
    pub cpus: Option<u64>,
    pub gpus: Option<u64>,
    /// Whether the job has its nodes to itself, and so may use more than it has asked for.
    pub is_exclusive: bool,
}
