//! Submit jobs to Berth, follow them and read their results.
//!
//! A [`Folder`] is the way in. It talks to the server of a state folder, goes on when that is restarted,
//! and reads the store itself if none runs. Jobs are made by [`berth_spec`]. To wait for anything, take a
//! [`Subscription`] first, then look, and look again when it has news: that way no change is missed.
//!
//! ```no_run
#![doc = include_str!("../examples/follow.rs")]
//! ```

mod calls;
mod causes;
mod changes;
mod control;
mod error;
mod feed;
mod folder;
mod jobs;
pub mod json;
pub mod location;
mod output;
mod queues;
pub mod runs;
mod submit;
mod subscription;
pub mod task_files;
mod tasks;
mod workers;

pub use berth_wire::events;

pub use self::calls::{CallNews, Caller, Follower};
pub use self::causes::Cause;
pub use self::changes::Change;
pub use self::error::{Error, Result};
pub use self::feed::Feed;
pub use self::folder::Folder;
pub use self::submit::Submitted;
pub use self::subscription::{Subscription, Update};
pub use self::tasks::TaskFilter;
