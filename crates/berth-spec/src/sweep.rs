//! `--sweep NAME=VALUES`.

use std::collections::HashSet;
use std::ffi::OsStr;

use berth_core::job::{Array, Factor};
use bstr::ByteSlice;

use crate::error::{Error, Result, refuse};
use crate::input::{Input, has_outer_space};
use crate::paths;
use crate::spool::Spool;
use crate::submitter::Submitter;

/// So many of a factor's values are looked at for one that comes twice.
const MOST_COMPARED: usize = 100_000;

pub struct Sweep {
    pub name: Vec<u8>,
    pub factor: Factor,
    /// Of its longest value.
    pub bytes: usize,
}

pub fn read(written: &OsStr, spool: &mut Spool, submitter: &Submitter) -> Result<Sweep> {
    let is_name = |name: &[u8]| {
        !name.is_empty()
            && name
                .iter()
                .all(|byte| !byte.is_ascii() || byte.is_ascii_alphanumeric() || b"_-.".contains(byte))
    };
    let Some((name, values)) =
        written.as_encoded_bytes().split_once_str("=").filter(|(name, _)| is_name(name))
    else {
        refuse!(
            "--sweep takes a name of letters, digits and _, and values, as in temp=0.8,1.0 or seed=1-20; not `{}`",
            written.display()
        );
    };
    let place = format!("--sweep {}", name.as_bstr());
    if let Some(range) = values.to_str().ok().filter(|text| is_range(text)) {
        let advice = |why| {
            Error::Refused(format!("{place}: {why}; to mean that text as one value, put a comma after it"))
        };
        let digits = if range.starts_with('0') { range.find('-').unwrap_or(0).min(19) } else { 0 };
        return Ok(Sweep {
            name: name.into(),
            factor: Factor::Numbers(range.parse::<Array>().map_err(advice)?, digits as u8),
            bytes: 19,
        });
    }
    let (mut stored, mut bytes, mut seen, mut said) = (0..0, 0, HashSet::new(), HashSet::new());
    let mut take = |value: &[u8], is_from_file: bool| {
        let oddity = match () {
            () if seen.len() < MOST_COMPARED && !seen.insert(value.to_vec()) => Some("comes twice, so its tasks do too"),
            () if has_outer_space(value) => Some("has a space at its start or end, which tasks get too"),
            () if is_from_file => value.starts_with(b"# ").then_some("looks like a comment, but is a value as every line is"),
            () => (looks_like_a_range(value) && !values.ends_with(b",")).then_some(
                "is one value, as it is written. A range stands alone and has whole numbers from 0 on; for others, use `$(seq -s, FIRST STEP LAST)`",
            ),
        };
        if let Some(oddity) = oddity.filter(|oddity| said.insert(*oddity)) {
            submitter.warn(format!("{place}: {:?} {oddity}", value.as_bstr()));
        }
        bytes = bytes.max(value.len());
        spool.push_value(&mut stored, value)
    };
    match values.strip_prefix(b"@") {
        Some(path) => Input::open(&paths::of_file(&path.to_path_lossy(), submitter)?)?
            .each_line(|line, _| take(line, true))?,
        None => list(values).iter().try_for_each(|value| take(value, false))?,
    }
    if stored.is_empty() {
        refuse!("{place} has no values, so there is nothing to run");
    }
    Ok(Sweep { name: name.into(), factor: Factor::Stored(stored), bytes })
}

fn is_range(text: &str) -> bool {
    let (range, step) = text.split_once(':').unwrap_or((text, "1"));
    let is_whole = |number: &str| !number.is_empty() && number.bytes().all(|byte| byte.is_ascii_digit());
    range.split_once('-').is_some_and(|(first, last)| [first, last, step].into_iter().all(is_whole))
}

/// Such as `1-3` in a list, `0.1-0.5`, `-5-5`, `1..10` and `0:0.1:1`.
fn looks_like_a_range(value: &[u8]) -> bool {
    let text = value.to_str().unwrap_or_default();
    let is_number = |text: &str| text.parse::<f64>().is_ok_and(f64::is_finite);
    let range = text.split(':').next().unwrap_or(text);
    (text.contains(':') && text.split(':').all(is_number))
        || ["-", ".."].iter().any(|between| {
            range
                .match_indices(between)
                .any(|(at, _)| is_number(&range[..at]) && is_number(&range[at + between.len()..]))
        })
}

/// Commas separate, and a last one only says that this is a list. A backslash makes a comma, a first `@` or itself plain.
fn list(mut text: &[u8]) -> Vec<Vec<u8>> {
    let (mut values, mut value) = (Vec::new(), Vec::new());
    loop {
        text = match text {
            [] => return values.into_iter().chain(Some(value).filter(|value| !value.is_empty())).collect(),
            [b',', rest @ ..] => {
                values.push(std::mem::take(&mut value));
                rest
            }
            [b'\\', byte @ (b',' | b'@' | b'\\'), rest @ ..] | [byte, rest @ ..] => {
                value.push(*byte);
                rest
            }
        }
    }
}

/// The text that [`list`] reads as these values.
pub fn spelled(values: &[String]) -> String {
    values
        .iter()
        .map(|value| value.replace('\\', "\\\\").replace(',', "\\,").replace('@', "\\@") + ",")
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_values_can_be_listed() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let mut value = || {
                String::from_iter(
                    (0..random.usize(0..4)).map(|_| random.choice([',', '\\', '@', '1', '-', ' ']).unwrap()),
                )
            };
            let values = [value(), value(), value()];
            assert!(
                list(spelled(&values).as_bytes()).iter().eq(values.iter().map(String::as_bytes)),
                "{values:?}"
            );
        }
    }

    #[test]
    fn what_may_be_meant_as_a_range_is_told_from_numbers_and_names() {
        assert!(
            ["1-3", "0.1-0.5", "0.1-0.5:0.1", "-5-5", "1..10", "0:0.1:1"]
                .iter()
                .all(|text| looks_like_a_range(text.as_bytes()))
        );
        assert!(
            !["1e-3", "-1", "-1e-3", "gpt-4", "2024-01-02", "a:b", "1.5"]
                .iter()
                .any(|text| looks_like_a_range(text.as_bytes()))
        );
    }
}
