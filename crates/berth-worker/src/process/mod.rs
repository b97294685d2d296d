//! The kernel's side of a task. The worker's `unsafe` code is all in [`spawn`] and [`sys`].

pub mod cgroup;
pub mod inheritance;
pub mod oom;
pub mod orphans;
pub mod peak;
#[allow(unsafe_code)]
pub mod spawn;
#[allow(unsafe_code)]
pub mod sys;
pub mod tree;
