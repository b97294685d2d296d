//! The one way to start a server with its workers: for `berth run`, `berth server`, a nested instance and
//! Python's `local()`.
//!
//! A [`Place`] says which [`Workers`] there are to be. [`Starting::begin`] gets a local one ready while the
//! caller opens the store, and [`Starting::serve`] gives the [`Instance`]. Its events are then taken until
//! there are none, which is when the server has stopped and no process of any task is left.

pub mod attendance;
mod control;
mod error;
pub mod handover;
mod instance;
pub mod nest;
mod nodes;
pub mod options;
mod place;
pub mod succession;

pub use self::control::{Control, Event, OnSignal};
pub use self::error::{Error, Result};
pub use self::instance::{Instance, Settings, Starting};
pub use self::nodes::{Launch, Nodes};
pub use self::place::{Place, Workers, worker_config};
