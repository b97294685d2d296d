//! The options of workers.

mod machine;
mod resource_set;
mod time;

pub use self::machine::MachineOptions;
pub use self::time::{LeavingOptions, TimeOptions};
