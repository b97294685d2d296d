//! Naming some of a job's tasks: by numbers such as `1-10,20`, or in a workflow as `NAME` or `NAME[IDS]`.

use std::ops::Range;

use super::step::Step;
use crate::IndexSet;

/// Ids and ranges with commas between them.
pub fn ids(text: &str) -> Option<Vec<Range<u64>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?).filter(|range| !range.is_empty())
    };
    let parts = text.split([',', ' ', '\n']).filter(|part| !part.is_empty());
    parts.map(range).collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty())
}

fn split(text: &str) -> (&str, Option<&str>) {
    text.strip_suffix(']')
        .and_then(|text| text.split_once('['))
        .map_or((text, None), |(name, ids)| (name, Some(ids)))
}

/// The step's name, unless the text is numbers.
pub fn name_in(text: &str) -> Option<&str> {
    ids(text).is_none().then(|| split(text).0)
}

/// The indexes of the tasks that are meant. None of them has been dropped.
pub fn among(steps: &[Step], text: &str) -> IndexSet {
    let steps = || steps.iter().filter(|step| !step.plan.is_dropped);
    let with_ids = |step: &Step, wanted: &IndexSet| {
        let (first, span) = (step.plan.indexes.start, step.array.id(0)..step.array.last().unwrap_or(0) + 1);
        Vec::from_iter(
            wanted.within(span).map(|ids| {
                first + step.array.count_below(ids.start)..first + step.array.count_below(ids.end)
            }),
        )
    };
    // A step may be named `1-2`.
    let (name, own_ids) = split(text);
    let mut named = steps().filter(|step| step.name.as_deref() == Some(name)).peekable();
    if named.peek().is_some() {
        let wanted = IndexSet::from_iter(
            own_ids.map_or(Some(Vec::from_iter(Some(0..u64::MAX))), ids).unwrap_or_default(),
        );
        return named.flat_map(|step| with_ids(step, &wanted)).collect();
    }
    let wanted = IndexSet::from_iter(ids(text).unwrap_or_default());
    let numbered = |step: &Step| match step.name {
        Some(_) => wanted
            .within(step.plan.indexes.start + 1..step.plan.indexes.end + 1)
            .map(|run| run.start - 1..run.end - 1)
            .collect(),
        None => with_ids(step, &wanted),
    };
    steps().flat_map(numbered).collect()
}

/// The indexes of all tasks that have not been dropped.
pub fn live(steps: &[Step]) -> IndexSet {
    steps.iter().filter(|step| !step.plan.is_dropped).map(|step| step.plan.indexes.clone()).collect()
}
