//! MPI launchers: the one that Berth runs for a task with ranks, and those that a task runs itself.

pub(crate) mod builtin;
mod choose;
mod command;
mod confine;
mod flags;
mod library;
pub mod own_srun;
pub mod rank_command;
pub(crate) mod slurm;

pub use self::choose::{Chosen, Search};
pub(crate) use self::command::OPEN_MPI_FOLDER;
pub use self::command::{LauncherCommand, Wiring};
pub(crate) use self::confine::Confinement;
pub(crate) use self::flags::binding_flag;
