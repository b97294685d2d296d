//! How Berth's processes find, trust and talk to each other.
//!
//! A connection starts with a [`handshake`], carries [`frame`]s of CBOR, and opens with a
//! [`api::Role`]. Workers then speak [`berth_core::protocol`], and clients speak [`api`].

mod access;
pub mod alloc;
mod answers;
pub mod api;
mod client;
mod connection;
pub mod events;
pub mod frame;
pub mod handshake;
pub mod ledger;
pub mod listen;

pub use access::{Access, Key};
pub use client::Client;
pub use connection::{Connection, Receiver, Sender};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the connection was closed")]
    Closed,
    #[error("the other side does not speak Berth's protocol")]
    NotBerth,
    #[error("the key was refused; is the access file a copy of this server's?")]
    WrongKey,
    #[error("a message failed its integrity check")]
    Tampered,
    #[error("a message of {size} bytes is above the limit of {limit}")]
    TooLarge { size: usize, limit: usize },
    #[error("a message cannot be read; is the other side a newer Berth? ({0})")]
    Malformed(#[from] minicbor::decode::Error),
}
