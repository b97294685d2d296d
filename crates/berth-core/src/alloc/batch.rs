//! What the allocator has a batch system do, and what it hears back.

use std::time::Duration;

use super::{AllocationId, Ending, Spec, System};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Submit(Box<Submission>),
    /// Say how these are doing.
    List(System, Vec<Sought>),
    /// End the jobs with these ids.
    Cancel(System, Vec<String>),
}

#[derive(Debug)]
pub enum Answer {
    /// With the job's id.
    Submitted(String),
    /// Submitting failed, and there is no sign that the job was accepted.
    Refused(String),
    /// The jobs that the batch system knows. It has forgotten the others.
    Listed(Vec<Sighting>),
    Cancelled,
    /// The command failed, and may or may not have had its effect.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Submission {
    pub id: AllocationId,
    pub spec: Spec,
    pub name: String,
    pub nodes: u32,
    pub lifetime: Duration,
    /// A job that must end before this one starts.
    pub after: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sought {
    pub name: String,
    pub job: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub name: String,
    pub job: String,
    pub stage: Stage,
    /// For how long it has held its nodes.
    pub held: Option<Duration>,
    /// Why it waits or how it ended, in the batch system's words.
    pub note: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Pending,
    /// It holds nodes, also if it is suspended or on its way out.
    Running,
    Ended(Ending),
}

/// A PBS server spells its own name, which follows the number, in several ways.
pub fn job_number(job: &str) -> &str {
    job.split('.').next().unwrap_or(job)
}
