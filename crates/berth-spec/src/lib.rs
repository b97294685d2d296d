//! From what a user typed and saved to a job. Everything that can be wrong with it is found here,
//! before anything starts.
//!
//! [`JobArgs::draft`] is the way in. The rule throughout: do what the user meant, or tell the
//! [`Submitter`] what was done and how to get the other thing.

pub mod command_line;
pub mod directives;
mod draft;
mod error;
mod habits;
mod input;
pub mod options;
mod outputs;
pub mod paths;
mod pieces;
mod placeholders;
mod records;
mod script;
mod shell;
mod source;
mod spool;
mod step;
mod submitter;
mod table;
pub mod words;
mod workflow;

pub use self::draft::{Draft, JobArgs};
pub use self::error::{Error, Result};
pub use self::input::Input;
pub use self::outputs::check_own_files;
pub use self::script::ScriptFile;
pub use self::spool::Spool;
pub use self::submitter::{Remark, Submitter, Tell};
