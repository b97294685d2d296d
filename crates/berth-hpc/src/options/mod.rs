//! The options of workers. Those of jobs are in [`berth_spec`].

mod machine;
mod resource_set;
mod time;

pub use berth_spec::options::*;

pub use self::machine::MachineOptions;
pub use self::time::{StayOptions, TimeOptions};
