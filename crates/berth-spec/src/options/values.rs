//! The parsers of options' values. Clap puts their words after the option's name.

use std::time::Duration;

use berth_topo::{Amount, Size, Want};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use nix::sys::signal::Signal;

use super::duration::duration;

pub type Parsed<T> = Result<T, String>;

pub fn choice<T: Copy + Send + Sync + 'static>(
    choices: &'static [(&'static str, T)],
) -> impl TypedValueParser<Value = T> {
    let names = PossibleValuesParser::new(choices.iter().map(|(name, _)| *name));
    names.try_map(|given| {
        choices.iter().find(|(name, _)| *name == given).map(|(_, value)| *value).ok_or("unknown choice")
    })
}

pub fn amount(text: &str) -> Parsed<Want<Amount>> {
    if text == "all" { Ok(Want::All) } else { text.parse().map(Want::Exactly) }
}

pub fn count(text: &str) -> Parsed<u32> {
    text.parse().ok().filter(|count| *count > 0).ok_or("expected a whole number from 1 on".into())
}

pub fn priority(text: &str) -> Parsed<i32> {
    text.parse().map_err(|_| "expected a whole number".into())
}

pub fn cores(text: &str) -> Parsed<Want<Amount>> {
    Some(amount(text)?)
        .filter(|cores| *cores != Want::Exactly(Amount::ZERO))
        .ok_or("a task needs at least a share of a core, such as 0.1".into())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Stated(Want<u64>),
    Auto,
}

pub fn memory(text: &str) -> Parsed<Memory> {
    match text {
        "auto" => Ok(Memory::Auto),
        "all" => Ok(Memory::Stated(Want::All)),
        _ => text.parse().map(|Size(bytes)| Memory::Stated(Want::Exactly(bytes))),
    }
}

pub fn memory_limit(text: &str) -> Parsed<u64> {
    Some(text.parse::<Size>()?.0)
        .filter(|bytes| *bytes > 0)
        .ok_or("for no limit, leave the option out".into())
}

pub fn time_limit(text: &str) -> Parsed<Duration> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("for no limit, leave the option out".into())
}

pub fn warning(text: &str) -> Parsed<(i32, Duration)> {
    let (name, ahead) = text.split_once('@').ok_or("expected a signal and a time, such as USR1@2m")?;
    let by_name = || format!("SIG{}", name.to_ascii_uppercase().trim_start_matches("SIG")).parse();
    let signal: Signal = name
        .parse::<i32>()
        .map_or_else(|_| by_name(), Signal::try_from)
        .map_err(|_| format!("`{name}` is not a signal"))?;
    Ok((signal as i32, duration(ahead)?))
}

pub fn resource_name(name: &str) -> Parsed<String> {
    match name {
        "cores" | "cpus" | "gpus" | "mem" => {
            Err(format!("`{name}` is built in: tasks ask with --{name}, and workers find their own"))
        }
        _ if !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c)) => {
            Ok(name.to_owned())
        }
        _ => Err("a resource's name consists of letters, digits and _ - . /".into()),
    }
}

pub fn resource(text: &str) -> Parsed<(String, Want<Amount>)> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=N")?;
    Ok((resource_name(name)?, amount(value)?))
}
