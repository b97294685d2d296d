//! The one definition of every option. Flags, `#BERTH` lines and workflow files are all parsed by it.

mod duration;
mod job;
mod machine;
mod ranks;
mod resource_set;
mod selection;
mod time;

pub use self::duration::duration;
pub(crate) use self::job::overlay;
pub use self::job::{
    Export, Options, RequestOptions, Source, TaskOptions, from_words, in_one_line, try_from_words,
};
pub use self::machine::MachineOptions;
pub use self::selection::{Selection, TaskRef};
pub use self::time::{StayOptions, TimeOptions};
