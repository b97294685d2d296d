//! Which hosts an entry stands for, and which ranks they have.

use super::entry::Entry;
use super::{Host, text};

/// Enough of a list to see its pattern, in about a line.
const MOST_RUNS: usize = 6;

pub(super) fn line(entry: &Entry) -> String {
    let first = entry.first();
    let indexes = text::cut_off(entry.index_runs(), MOST_RUNS, ",");
    if !entry.is_folded() {
        return format!("Host {indexes} [{}] {}", first.name, ranks(&[first]));
    }
    let hosts: Vec<&Host> = entry.hosts.iter().map(|(_, host)| *host).collect();
    let ranks = match step(entry) {
        Some(0) => format!("{} on each", ranks(&[first])),
        Some(step) => format!("{}, then {step:+} per host", ranks(&[first])),
        None => format!("{}, in no regular order", ranks(&hosts)),
    };
    format!("Hosts {indexes} [{}] ({} alike) {ranks}", names(&hosts), hosts.len())
}

fn ranks(hosts: &[&Host]) -> String {
    let mut numbers: Vec<usize> =
        hosts.iter().flat_map(|host| &host.ranks).map(|rank| rank.number as usize).collect();
    numbers.sort_unstable();
    numbers.dedup();
    match numbers.len() {
        0 => "no rank".into(),
        count => {
            let list = text::cut_off(text::runs(numbers, " - "), MOST_RUNS, ", ");
            format!("rank{} {list}", text::plural(count))
        }
    }
}

/// How much every rank's number grows from one host index to the next, if that is always the same.
/// It tells blocks from round robin, which look alike in the map.
fn step(entry: &Entry) -> Option<i64> {
    let (first_index, first) = entry.hosts[0];
    let mut shifts = entry.hosts[1..].iter().flat_map(|(index, host)| {
        let distance = (index - first_index) as i64;
        let pairs = host.ranks.iter().zip(&first.ranks);
        pairs.map(move |(rank, base)| (i64::from(rank.number) - i64::from(base.number), distance))
    });
    let step = shifts.clone().next().map_or(0, |(shift, distance)| shift / distance);
    shifts.all(|(shift, distance)| shift == step * distance).then_some(step)
}

/// Names that count up are given by their ends, as in `n001..n064`.
fn names(hosts: &[&Host]) -> String {
    fn numbered(name: &str) -> Option<(&str, u64, &str)> {
        let end = name.split('.').next()?.len();
        let stem = name[..end].trim_end_matches(|c: char| c.is_ascii_digit());
        Some((stem, name[stem.len()..end].parse().ok()?, &name[end..]))
    }
    let counts_up = |a: &&Host, b: &&Host| match (numbered(&a.name), numbered(&b.name)) {
        (Some((stem, number, domain)), Some(next)) => (stem, number.wrapping_add(1), domain) == next,
        _ => false,
    };
    let run = |run: &[&Host]| match run {
        [first, .., last] => format!("{}..{}", first.name, last.name),
        _ => run[0].name.clone(),
    };
    text::cut_off(hosts.chunk_by(counts_up).map(run).collect(), MOST_RUNS, ", ")
}
