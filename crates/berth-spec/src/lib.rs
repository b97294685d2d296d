//! From what a user typed and saved to a job. Everything that can be wrong with it is found here,
//! before anything starts.
//!
//! [`JobArgs::draft`] is the way in. The rule throughout: do what the user meant, or tell the
//! [`Submitter`] what was done and how to get the other thing.

pub mod command_line;
pub mod defaults;
pub mod directives;
mod draft;
mod earlier;
mod error;
mod extension;
mod files;
mod habits;
mod image;
mod input;
mod lines;
pub mod options;
mod outputs;
mod parameters;
mod parts;
pub mod paths;
mod placeholders;
mod program;
mod records;
pub mod revision;
mod script;
mod shell;
mod site;
mod source;
mod spool;
mod step;
mod submitter;
mod sweep;
mod table;
mod templates;
mod toml_file;
pub mod words;
mod workflow;

pub use self::draft::{Draft, JobArgs};
pub use self::earlier::Earlier;
pub use self::error::{Error, Result};
pub use self::extension::Extension;
pub use self::input::Input;
pub use self::lines::Lines;
pub use self::outputs::check_own_files;
pub use self::script::ScriptFile;
pub use self::spool::{Spool, Stored};
pub use self::submitter::{Remark, Submitter, Tell};
