//! What a user submitted, and what they have changed since ([`Standing`]).
//!
//! A job is a list of *steps*: runs of tasks that share their options. A plain job has one step, and
//! a workflow has one for each `[[task]]` table. Either is cut into more where rows have requests of their
//! own, and tasks that come later are further steps. So a task's index never changes.

mod addition;
mod amendment;
mod array;
mod calls;
mod entries;
mod filter;
mod invocation;
mod outline;
mod product;
mod program;
pub mod select;
mod site;
mod standing;
mod step;
mod submission;
mod submitter;
mod template;
mod variables;

pub use self::addition::Addition;
pub use self::amendment::{Amendment, Amendments};
pub use self::array::{Array, MAX_TASKS, Stretch};
pub use self::calls::Calls;
pub use self::entries::{Entries, FIELD_SEPARATOR};
pub use self::filter::Filter;
pub use self::invocation::{
    Invocation, MAX_COMMAND_BYTES, Unfillable, WorkerContext, nests_of, rank_variables,
};
pub use self::outline::{MAX_STEPS, Outline, find_cycle};
pub use self::product::{Factor, Product, reordered};
pub use self::program::{Bind, Hook, Program, Sink, Stage, TemplateCopy};
pub use self::site::{Container, Scratch};
pub use self::standing::{Intake, Standing};
pub use self::step::{Follow, Limits, Plan, Step};
pub use self::submission::{Job, Pattern};
pub use self::submitter::{Rlimit, Script, Ulimit};
pub use self::template::{Operand, Piece, Template, Value};
pub use self::variables::{CONFINED, Environment, describes_a_place, leave_confinement, overrides_binding};
pub use crate::launcher::{Launcher, LauncherWishes};
