//! The real binary, used as a user would.

mod affinity;
mod alloc;
mod attendance;
mod events;
mod findings;
mod graphs;
mod hq;
mod isolated;
mod limits;
mod nesting;
mod output;
mod places;
mod processes;
mod ranks;
mod report;
mod resume;
mod security;
mod server;
mod snakemake;
mod sources;
mod store;
mod support;
mod survival;
mod time;
mod top;
mod topology;
