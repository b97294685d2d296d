//! One module for each command. Each gives its exit code.

pub mod affinity;
pub mod alloc;
pub mod clean;
pub mod config;
pub mod doctor;
pub mod events;
pub mod ids;
pub mod job;
pub mod log;
pub mod report;
pub mod results;
pub mod run;
pub mod server;
pub mod setup;
pub mod snakemake;
pub mod submit;
pub mod task;
pub mod timeleft;
pub mod top;
pub mod topo;
pub mod why;
pub mod worker;
