//! Host lists such as `r[1-2]n[01-16],gpu7`.

mod flaw;

use std::collections::HashSet;

pub(crate) use flaw::Flaw;

use crate::query::excerpt;

/// Above the node count of the largest machines (about 160,000), and still quick to expand.
pub(crate) const MOST_HOSTS: usize = 1 << 18;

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
    let mut hosts = Vec::new();
    // Positions count from the first character that an error quotes.
    let list = list.trim();
    append(&mut hosts, list, padding).map_err(|flaw| flaw.explain("host list", list))?;
    if hosts.is_empty() { Err(format!("the host list {} names no host", excerpt(list))) } else { Ok(hosts) }
}

/// Adds the hosts of a list that must keep to Flux's RFC 29, where the empty list is valid.
pub(crate) fn append_strictly(hosts: &mut Vec<String>, list: &str) -> Result<(), String> {
    let flaw = Flaw::stray_character(list, |letter| letter.is_ascii_graphic()).or_else(|| {
        let (_, second) = patterns(list).find_map(|pattern| pattern.match_indices('[').nth(1))?;
        Some(Flaw::new(second, "has a second [ in one name"))
    });
    flaw.map_or_else(|| append(hosts, list, Padding::PerBracket), Err)
        .map_err(|flaw| flaw.explain("host list", list))
}

fn append<'a>(hosts: &mut Vec<String>, list: &'a str, padding: Padding) -> Result<(), Flaw<'a>> {
    for pattern in patterns(list) {
        hosts.extend(expand_pattern(pattern, padding, MOST_HOSTS - hosts.len())?);
    }
    Ok(())
}

fn patterns(list: &str) -> impl Iterator<Item = &str> {
    let mut in_bracket = false;
    list.split(move |letter: char| {
        in_bracket = letter == '[' || (in_bracket && letter != ']');
        !in_bracket && (letter == ',' || letter.is_whitespace())
    })
    .filter(|pattern| !pattern.is_empty())
}

struct Range {
    first: u64,
    last: u64,
    width: usize,
}

fn expand_pattern(pattern: &str, padding: Padding, room: usize) -> Result<Vec<String>, Flaw<'_>> {
    // Everything is parsed and counted first, so that a huge list is refused before it is built.
    let mut brackets = Vec::new();
    let mut rest = pattern;
    while let Some((text, tail)) = rest.split_once('[') {
        let (inside, tail) =
            tail.split_once(']').ok_or_else(|| Flaw::new(&rest[text.len()..], "has a [ without a ]"))?;
        brackets.push((text, parse_ranges(inside, padding)?));
        rest = tail;
    }
    let outside = brackets.iter().map(|(text, _)| *text).chain([rest]);
    if let Some(stray) = outside.flat_map(|text| text.matches(']')).next() {
        return Err(Flaw::new(stray, "has a ] without a ["));
    }
    // A launcher would take such a name for an option.
    if pattern.starts_with('-') {
        return Err(Flaw::new(pattern, "has a name that starts with -"));
    }
    let (mut count, mut name_bytes) = (1u128, rest.len());
    for (text, ranges) in &brackets {
        count =
            count.saturating_mul(ranges.iter().map(|range| u128::from(range.last - range.first) + 1).sum());
        let widths = ranges.iter().map(|range| range.width.max(range.last.to_string().len()));
        name_bytes += text.len() + widths.max().unwrap_or(0);
    }
    if count > room as u128 {
        return Err(Flaw::new(pattern, format!("has more than {MOST_HOSTS} hosts")));
    }
    if name_bytes > LONGEST_NAME_BYTES {
        return Err(Flaw::new(pattern, format!("has a name longer than {LONGEST_NAME_BYTES} bytes")));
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

fn parse_ranges(inside: &str, padding: Padding) -> Result<Vec<Range>, Flaw<'_>> {
    let number = |text: &str| text.parse::<u64>().ok().filter(|_| !text.starts_with('+'));
    let mut ranges: Vec<Range> = Vec::new();
    for text in inside.split(',') {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = number(low)
            .zip(number(high))
            .filter(|(first, last)| first <= last)
            .ok_or_else(|| Flaw::not_a_range(text))?;
        let width = match (padding, ranges.first()) {
            (Padding::PerBracket, Some(leader)) => leader.width,
            (Padding::PerBracket, None) if !low.starts_with('0') => 0,
            _ => low.len(),
        };
        ranges.push(Range { first, last, width });
    }
    Ok(ranges)
}

/// Whether a list in Flux's notation can hold this name.
pub(crate) fn is_listable(name: &str) -> bool {
    (1..=LONGEST_NAME_BYTES).contains(&name.len())
        && !name.starts_with('-')
        && name.chars().all(|letter| letter.is_ascii_graphic() && !"[],".contains(letter))
}

/// The list in Flux's notation that expands to these names, each of which [`is_listable`].
pub(crate) fn compress(mut names: &[&str]) -> String {
    let mut patterns = Vec::new();
    while let Some(first) = names.first() {
        let (pattern, count) = leading_bracket(names).unwrap_or_else(|| (first.to_string(), 1));
        patterns.push(pattern);
        names = &names[count..];
    }
    patterns.join(",")
}

/// A pattern for the first two or more names, if they differ only in one number, and their count.
fn leading_bracket(names: &[&str]) -> Option<(String, usize)> {
    let [first, second, ..] = names else { return None };
    // The number that varies need not be the last: `n1-ib0`, `n2-ib0`.
    let is_digit = |letter: char| letter.is_ascii_digit();
    let common = first.bytes().zip(second.bytes()).take_while(|(ours, theirs)| ours == theirs).count();
    let prefix = first.get(..common)?.trim_end_matches(is_digit);
    let tail = &first[prefix.len()..];
    let suffix = tail.trim_start_matches(is_digit);
    let width = if tail.starts_with('0') { tail.len() - suffix.len() } else { 0 };

    let number_of = |name: &&str| {
        let digits = name.strip_prefix(prefix)?.strip_suffix(suffix)?;
        digits.parse::<u64>().ok().filter(|number| format!("{number:0width$}") == digits)
    };
    let numbers: Vec<u64> = names.iter().map_while(number_of).collect();
    let ranges = numbers.chunk_by(|low, high| low.checked_add(1) == Some(*high)).map(|run| match run {
        [low, .., high] => format!("{low:0width$}-{high:0width$}"),
        _ => format!("{:0width$}", run[0]),
    });
    let pattern = format!("{prefix}[{}]{suffix}", ranges.collect::<Vec<_>>().join(","));
    (numbers.len() > 1).then_some((pattern, numbers.len()))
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
