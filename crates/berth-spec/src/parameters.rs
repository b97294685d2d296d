//! The variables in which a task finds its entry's fields.

use berth_core::Bytes;
use berth_core::job::{Program, Template, Value};
use bstr::ByteSlice;

use crate::submitter::Submitter;

pub const PREFIX: &str = "BERTH_PARAM_";

fn plain(name: &[u8]) -> Vec<u8> {
    name.chars().map(|c| if c.is_ascii_alphanumeric() { c as u8 } else { b'_' }).collect()
}

/// Gives a program `BERTH_PARAM_NAME` for each column, in place of those that it has. Names are in capitals, unless
/// that would make two the same, as `t` and `T`.
pub fn set(program: &mut Program, submitter: &Submitter) {
    let capitals = Vec::from_iter(program.columns.iter().map(|name| plain(name).to_ascii_uppercase()));
    let is_shared =
        |names: &[Vec<u8>], name: &Vec<u8>| names.iter().filter(|other| *other == name).nth(1).is_some();
    let names = program
        .columns
        .iter()
        .zip(&capitals)
        .map(|(name, own)| if is_shared(&capitals, own) { plain(name) } else { own.clone() });
    let (names, mut variables) = (Vec::from_iter(names), Vec::<(Bytes, Template)>::new());
    for (name, column) in names.iter().zip(0..).filter(|(name, _)| !name.is_empty()) {
        match is_shared(&names, name) {
            true => submitter.warn(format!(
                "several columns would be {PREFIX}{}, so that is not set; rename them",
                name.as_bstr()
            )),
            false => variables
                .push(([PREFIX.as_bytes(), name].concat().into(), Template::value(Value::Column(column)))),
        }
    }
    program
        .environment
        .retain(|(name, value)| !name.starts_with(PREFIX.as_bytes()) || value.as_literal().is_some());
    program.environment.splice(..0, variables);
}
