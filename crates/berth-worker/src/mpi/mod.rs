//! Starting the ranks of a task, each in its place.
//!
//! The site's launcher starts the ranks and wires them up, but it does not start the program
//! itself. It starts Berth's [`step`], which calls at the [`door`] of its node's worker, is told its
//! place, binds itself and becomes the program. From then on it is one of the task's [`guests`]:
//! watched, limited and swept like the worker's own children, whoever its parent is.

mod choose;
mod command;
pub(crate) mod door;
pub(crate) mod guests;
pub(crate) mod slurm;
pub mod step;

pub use self::choose::{Chosen, Search};
pub use self::command::{LauncherCommand, Wiring};
