//! The kernel's side of a task. All `unsafe` code in Berth is in [`spawn`] and [`sys`].

pub mod memory;
pub mod oom;
pub mod orphans;
#[allow(unsafe_code)]
pub mod spawn;
pub mod stat;
#[allow(unsafe_code)]
pub mod sys;
pub mod tree;
