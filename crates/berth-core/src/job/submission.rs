//! What all tasks of a job share.

use minicbor::{Decode, Encode};

use super::step::{Limits, Step};
use super::submitter::{Script, Ulimit};
use super::template::Template;
use crate::{Bytes, JobId};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Job {
    #[n(0)]
    pub name: String,
    /// The submitter's variables.
    #[n(1)]
    pub environment: Vec<(Bytes, Bytes)>,
    /// Where it was submitted.
    #[n(2)]
    pub folder: Bytes,
    #[n(3)]
    pub after: Vec<JobId>,
    #[n(4)]
    pub limits: Limits,
    #[n(5)]
    pub script: Option<Script>,
    #[n(6)]
    pub umask: Option<u32>,
    #[n(7)]
    #[cbor(default)]
    pub ulimits: Vec<Ulimit>,
    /// Those of `after` that only have to end, whatever the outcome.
    #[n(8)]
    #[cbor(default)]
    pub tolerates: Vec<JobId>,
    /// Of its steps' `--template` files.
    #[n(9)]
    #[cbor(default)]
    pub texts: Vec<Template>,
    /// Set if it was submitted open.
    #[n(10)]
    pub pattern: Option<Box<Pattern>>,
    /// Shell text that the server runs when the job has ended.
    #[n(11)]
    pub on_finish: Option<Bytes>,
}

impl Job {
    pub fn new(name: &str, folder: &[u8]) -> Self {
        Self {
            name: name.into(),
            environment: Vec::new(),
            folder: folder.to_vec().into(),
            after: Vec::new(),
            limits: Limits::default(),
            script: None,
            umask: None,
            ulimits: Vec::new(),
            tolerates: Vec::new(),
            texts: Vec::new(),
            pattern: None,
            on_finish: None,
        }
    }
}

/// What the tasks that are added to an open job are made from.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Pattern {
    /// Its indexes mean nothing. Its last id is the highest that the job has started with, if any.
    #[n(0)]
    pub step: Step,
    /// The options whose values differ from task to task, by name.
    #[n(1)]
    pub varying: Vec<(String, Template)>,
    /// Whether the command that has submitted the job adds its tasks as well.
    #[n(2)]
    pub is_streamed: bool,
}
