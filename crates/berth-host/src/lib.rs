//! This host's processes, as clients, servers and workers all need to know them.
//!
//! [`procfs`] is the one reader of their files in `/proc`. [`identity`] names a process for all time,
//! [`tag`] tells which task it belongs to, and [`limits`] what it may use.

pub mod child;
pub mod glob;
pub mod identity;
pub mod limits;
pub mod procfs;
mod program;
pub mod script;
pub mod tag;

pub use program::{NoProgram, find_container_program, find_program};
