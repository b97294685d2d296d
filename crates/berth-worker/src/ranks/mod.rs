//! Starting the ranks of a task, each in its place.
//!
//! The site's launcher starts the ranks and wires them up, but it does not start the program
//! itself. It starts Berth's [`step`], which meets its node's worker at a [`rendezvous`], is told its
//! place, binds itself and starts the program. From then on that is in the task's [`table`]:
//! watched, limited and swept like the worker's own children, whoever its parent is.
//!
//! Without a launcher, a [`local`] process on each node starts those steps.

mod label;
pub mod local;
pub(crate) mod rendezvous;
pub(crate) mod seating;
pub mod step;
pub(crate) mod table;
