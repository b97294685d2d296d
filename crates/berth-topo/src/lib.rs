//! What a machine has, and which part of it a task gets.
//!
//! [`discover`] reads a [`Topology`]; with the user's choices it becomes a [`Machine`], whose
//! [`Pool`] turns each [`Request`] into a [`Placement`]. Only [`discover`] does I/O.

pub mod affinity;
mod amount;
mod cpuset;
pub mod discover;
mod gpu;
pub mod ids;
mod machine;
mod placement;
mod pool;
mod request;
mod shape;
mod share;
mod topology;

pub use amount::{Amount, Size};
pub use cpuset::{Cpu, CpuListError, CpuSet};
pub use gpu::{GPU_MASK_VARIABLES, Gpu, GpuToken, Gpus, Vendor};
pub use machine::{Machine, Prefer, Supply};
pub use placement::{MemoryPolicy, Placement};
pub use pool::{Demand, Grant, Pool};
pub use request::{MAX_RANKS, Place, Request, Resource, Resources, Shortfall, Want};
pub use shape::Shape;
pub use share::Share;
pub use topology::{Core, NodeId, NumaNode, Topology};
