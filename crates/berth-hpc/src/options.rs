//! Options that several commands take. Those of jobs and of workers are defined by the libraries.

use berth_core::State;
pub use berth_instance::options::{LeavingOptions, MachineOptions, TimeOptions};
pub use berth_spec::options::*;
use clap::builder::{PossibleValuesParser, TypedValueParser};

pub fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.map(State::name))
        .try_map(|name| State::from_name(&name).ok_or("unknown state"))
}
