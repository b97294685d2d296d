//! Options that several commands take. Those of jobs and of workers are defined by the libraries.

use std::ffi::OsString;

use berth_client::TaskFilter;
use berth_core::{Outcome, State};
pub use berth_instance::options::{LeavingOptions, MachineOptions, TimeOptions};
pub use berth_spec::options::*;
use bstr::ByteSlice;
use clap::Args;
use clap::builder::{OsStringValueParser, PossibleValue, PossibleValuesParser, TypedValueParser};

pub fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.map(State::name))
        .try_map(|name| State::from_name(&name).ok_or("unknown state"))
}

/// Tables show them with dashes.
fn outcome_parser() -> impl TypedValueParser<Value = String> {
    let with_dashes = ["timed-out", "out-of-memory", "could-not-start", "cut-off"]
        .map(|name| PossibleValue::new(name).hide(true));
    PossibleValuesParser::new(Outcome::NAMES.map(PossibleValue::new).into_iter().chain(with_dashes))
        .map(|name| name.replace('-', "_"))
}

fn parameter(text: OsString) -> Result<(Vec<u8>, Vec<u8>), &'static str> {
    text.as_encoded_bytes()
        .split_once_str("=")
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected NAME=VALUE")
}

#[derive(Args, Clone, Default)]
pub struct FilterOptions {
    /// Only tasks in these states
    #[arg(long, value_delimiter = ',', value_parser = state_parser())]
    state: Vec<State>,
    /// Only tasks whose last attempt has ended so
    #[arg(long, value_delimiter = ',', value_parser = outcome_parser())]
    outcome: Vec<String>,
    /// Only tasks with this parameter, as it was written. Give a name twice for either value
    #[arg(long = "where", value_name = "NAME=VALUE", value_parser = OsStringValueParser::new().try_map(parameter))]
    parameters: Vec<(Vec<u8>, Vec<u8>)>,
}

impl From<FilterOptions> for TaskFilter {
    fn from(FilterOptions { state, outcome, parameters }: FilterOptions) -> Self {
        Self { states: state, outcomes: outcome, parameters }
    }
}
