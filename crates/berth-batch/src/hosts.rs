//! Host lists such as `r[1-2]n[01-16],gpu7`.

use std::collections::HashSet;

use crate::query::excerpt;

/// Above the node count of the largest machines (about 160,000), and still quick to expand.
const MOST_HOSTS: usize = 1 << 18;

/// The longest name that DNS allows. With [`MOST_HOSTS`] it bounds the memory of an expansion.
const LONGEST_NAME_BYTES: usize = 253;

/// Which number's digits set the width of the others in a bracket.
#[derive(Clone, Copy)]
pub(crate) enum Padding {
    /// Slurm: `n[005,4]` is `n005` and `n4`.
    PerRange,
    /// Flux: `n[005,4]` is `n005` and `n004`.
    PerBracket,
}

/// Expands a host list in Slurm's notation. Order and repeats are kept.
pub fn expand_hosts(list: &str) -> Result<Vec<String>, String> {
    expand(list, Padding::PerRange)
}

pub(crate) fn expand(list: &str, padding: Padding) -> Result<Vec<String>, String> {
    let explain = |why: String| format!("the host list {} {why}", excerpt(list));
    let mut in_bracket = false;
    let patterns = list.split(|letter: char| {
        in_bracket = letter == '[' || (in_bracket && letter != ']');
        !in_bracket && (letter == ',' || letter.is_whitespace())
    });
    let mut hosts = Vec::new();
    for pattern in patterns.filter(|pattern| !pattern.is_empty()) {
        hosts.extend(expand_pattern(pattern, padding, MOST_HOSTS - hosts.len()).map_err(explain)?);
    }
    if hosts.is_empty() { Err(explain("names no host".into())) } else { Ok(hosts) }
}

struct Range {
    first: u64,
    last: u64,
    width: usize,
}

fn expand_pattern(pattern: &str, padding: Padding, room: usize) -> Result<Vec<String>, String> {
    // Everything is parsed and counted first, so that a huge list is refused before it is built.
    let mut brackets = Vec::new();
    let mut rest = pattern;
    while let Some((text, tail)) = rest.split_once('[') {
        let (inside, tail) = tail.split_once(']').ok_or("has a [ without a ]")?;
        brackets.push((text, parse_ranges(inside, padding)?));
        rest = tail;
    }
    if rest.contains(']') || brackets.iter().any(|(text, _)| text.contains(']')) {
        return Err("has a ] without a [".into());
    }
    // A launcher would take such a name for an option.
    if pattern.starts_with('-') {
        return Err("has a name that starts with -".into());
    }
    let (mut count, mut name_bytes) = (1u128, rest.len());
    for (text, ranges) in &brackets {
        count =
            count.saturating_mul(ranges.iter().map(|range| u128::from(range.last - range.first) + 1).sum());
        let widths = ranges.iter().map(|range| range.width.max(range.last.to_string().len()));
        name_bytes += text.len() + widths.max().unwrap_or(0);
    }
    if count > room as u128 {
        return Err(format!("has more than {MOST_HOSTS} hosts"));
    }
    if name_bytes > LONGEST_NAME_BYTES {
        return Err(format!("has a name longer than {LONGEST_NAME_BYTES} bytes"));
    }

    let mut names = vec![String::new()];
    for (text, ranges) in &brackets {
        let mut longer = Vec::new();
        for name in &names {
            for &Range { first, last, width } in ranges {
                longer.extend((first..=last).map(|number| format!("{name}{text}{number:0width$}")));
            }
        }
        names = longer;
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

fn parse_ranges(inside: &str, padding: Padding) -> Result<Vec<Range>, String> {
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let mut ranges: Vec<Range> = Vec::new();
    for text in inside.split(',') {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = number(low)
            .zip(number(high))
            .filter(|(first, last)| first <= last)
            .ok_or_else(|| format!("has {} where a number or a rising range belongs", excerpt(text)))?;
        let width = match (padding, ranges.first()) {
            (Padding::PerBracket, Some(leader)) => leader.width,
            (Padding::PerBracket, None) if !low.starts_with('0') => 0,
            _ => low.len(),
        };
        ranges.push(Range { first, last, width });
    }
    Ok(ranges)
}

/// The index of each host's first appearance.
pub(crate) fn first_places(hosts: &[String]) -> Vec<usize> {
    let mut seen = HashSet::new();
    (0..hosts.len()).filter(|&place| seen.insert(&hosts[place])).collect()
}

/// The hosts of a file that has one at the start of each line.
pub(crate) fn first_column(text: &str) -> Vec<String> {
    text.lines().filter_map(|line| line.split_whitespace().next()).map(String::from).collect()
}

pub(crate) fn this_host() -> Result<String, String> {
    let name = nix::unistd::gethostname().map_err(|error| format!("cannot get this host's name: {error}"))?;
    Ok(name.to_string_lossy().into_owned())
}
