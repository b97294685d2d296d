//! Flux's idsets (RFC 22), such as `0-3,8`.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use crate::hosts::Flaw;

/// A set of ids, kept as ranges. Clones share them, so like nodes cost no more than one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct IdSet {
    /// First and last ids. They ascend and never touch, so equal sets compare equal.
    ranges: Arc<[(u32, u32)]>,
}

impl IdSet {
    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.ranges.iter().flat_map(|&(first, last)| first..=last)
    }

    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn count(&self) -> u64 {
        self.ranges.iter().map(|(first, last)| u64::from(last - first) + 1).sum()
    }

    pub(super) fn last(&self) -> Option<u32> {
        self.ranges.last().map(|&(_, last)| last)
    }

    pub(super) fn parse(text: &str, highest_id: u32) -> Result<Self, String> {
        parse_ranges(text, highest_id).map(Self::from_ascending).map_err(|flaw| flaw.explain("idset", text))
    }

    fn from_ascending(ranges: impl IntoIterator<Item = (u32, u32)>) -> Self {
        let mut joined: Vec<(u32, u32)> = Vec::new();
        for (first, last) in ranges {
            match joined.last_mut() {
                Some((_, end)) if *end + 1 == first => *end = last,
                _ => joined.push((first, last)),
            }
        }
        Self { ranges: joined.into() }
    }
}

fn parse_ranges(text: &str, highest_id: u32) -> Result<Vec<(u32, u32)>, Flaw<'_>> {
    let inside = match text.strip_prefix('[') {
        Some(rest) => {
            rest.strip_suffix(']').ok_or_else(|| Flaw::new(text, "does not end with the ] of its ["))?
        }
        None => text,
    };
    if let Some(flaw) = Flaw::stray_character(inside, |letter| matches!(letter, '0'..='9' | ',' | '-')) {
        return Err(flaw);
    }
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    if inside.is_empty() {
        return Ok(ranges);
    }
    for element in inside.split(',') {
        let (low, high) = element.split_once('-').unwrap_or((element, element));
        if low.is_empty() || high.is_empty() || high.contains('-') {
            return Err(Flaw::not_a_range(element));
        }
        let (first, last) = (parse_id(low, highest_id)?, parse_id(high, highest_id)?);
        // The RFC wants `3` for `3-3`, but a script that prints `0-$last` means no harm.
        if first > last {
            return Err(Flaw::not_a_range(element));
        }
        if let Some((_, previous)) = ranges.last().filter(|(_, previous)| *previous >= first) {
            return Err(Flaw::new(element, format!("has {first} after {previous}, but ids must ascend")));
        }
        ranges.push((first, last));
    }
    Ok(ranges)
}

fn parse_id(digits: &str, highest_id: u32) -> Result<u32, Flaw<'_>> {
    if digits.len() > 1 && digits.starts_with('0') {
        return Err(Flaw::new(digits, "has an id with a leading zero"));
    }
    let id = digits.parse().ok().filter(|id| *id <= highest_id);
    id.ok_or_else(|| Flaw::new(digits, format!("has an id above {highest_id}")))
}

/// Takes ids in any order, and with repeats.
impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self::from_ascending(BTreeSet::from_iter(ids).into_iter().map(|id| (id, id)))
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, (first, last)) in self.ranges.iter().enumerate() {
            write!(f, "{}{first}", if index == 0 { "" } else { "," })?;
            if last > first {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}
