//! Writing for people. Users' text passes through [`safe`], so it cannot steer their terminal.

pub mod causes;
pub mod cpus;
pub mod findings;
mod listing;
mod messages;
pub mod prediction;
mod progress;
pub mod ranks;
pub mod resource_set;
pub mod spreadsheet;
mod table;
pub mod task;
mod words;
pub mod workers;

pub use self::listing::{JsonArray, Listing};
pub use self::messages::*;
pub use self::progress::Progress;
pub use self::table::{Table, fields};
pub use self::words::*;
