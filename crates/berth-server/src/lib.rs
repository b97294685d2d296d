//! The server's driver: it connects [`berth_core::server::Server`] to sockets and to the store.
//!
//! A state folder has one [`Owner`] at a time, which opens its [`Store`] and hands it to an
//! [`Service`]. Anyone may open a store to read it while it has no owner.

mod error;
mod holder;
mod owner;
mod reserve;
mod serve;
mod store;

pub use error::{Error, Shortage};
pub use holder::{Holder, Kind};
pub use owner::{Claim, Owner};
pub use serve::{Admission, Committed, Config, Handle, Listen, Notice, Service};
pub use store::{Revised, Salvaged, Store, Upload};

fn unix_ms() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_millis() as u64)
}
