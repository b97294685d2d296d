//! Which of the tasks that are given now the job has had before.

use std::collections::HashMap;
use std::ops::Range;

use berth_core::IndexSet;
use berth_core::job::{Product, Step, Template};
use xxhash_rust::xxh3::xxh3_128;

use crate::error::Result;
use crate::lines::{singly, thinned};
use crate::parts::ById;
use crate::placeholders::uses_entry;
use crate::spool::{Stored, pages};

/// Tasks as they are given now, and the index that the first of them has had, if any.
pub type Match = (Range<u64>, Option<u64>);

pub fn push(matches: &mut Vec<Match>, given: Range<u64>, old: Option<u64>) {
    match matches.last_mut() {
        Some((run, first))
            if run.end == given.start && first.map(|first| first + (run.end - run.start)) == old =>
        {
            run.end = given.end
        }
        _ => matches.push((given, old)),
    }
}

/// An old step whose entries read as if they had been given with the columns of `new`. None if those are others.
/// `texts` are those of the job's templates.
pub fn with_columns_of(old: &Step, new: &Step, texts: &[Template]) -> Option<Step> {
    let (theirs, ours) = (&old.program.columns, &new.program.columns);
    // Format 1 did not keep the names.
    let is_nameless =
        theirs.is_empty() && new.product.is_none() && super::same_words(&old.program, &new.program);
    if old.plan.entry_bytes.is_some() != new.plan.entry_bytes.is_some()
        || old.program.batch.is_some() != new.program.batch.is_some()
    {
        return None;
    } else if theirs == ours || is_nameless {
        return Some(old.clone());
    }
    // In `{}`, the same values in another order are another input.
    let in_entry = |step: &Step| step.program.columns.len().saturating_sub(step.program.swept as usize);
    if uses_entry(new.program.templates().chain(texts)) && theirs[..in_entry(old)] != ours[..in_entry(new)] {
        return None;
    }
    let mut order = Vec::new();
    for name in ours {
        order.push(
            (0..theirs.len() as u32)
                .find(|field| theirs[*field as usize] == *name && !order.contains(field))?,
        );
    }
    let product = old
        .product
        .clone()
        .unwrap_or_else(|| Product::of_stored(old.plan.indexes.start, old.plan.indexes.clone()));
    let order = Vec::from_iter(
        order.into_iter().map(|field| product.order.get(field as usize).copied().unwrap_or(field)),
    );
    (order.len() == theirs.len())
        .then(|| Step { product: Some(Product { order, digest: None, ..product }), ..old.clone() })
}

pub fn by_id(old: &[Step], new: &[Step]) -> Result<Vec<Match>> {
    let (by_id, mut matches) = (ById::new(old)?, Vec::new());
    for step in new {
        let first = step.plan.indexes.start;
        by_id
            .pair(&step.array)?
            .into_iter()
            .for_each(|(run, old)| push(&mut matches, first + run.start..first + run.end, old));
    }
    Ok(matches)
}

/// A sweep that is given as it was needs no look at its entries, of which it may have a trillion.
pub fn as_same_sweep(old: &[Step], new: &[Step]) -> Option<Vec<Match>> {
    let (theirs, ours) = (old.first()?.product.as_ref()?, new.first()?.product.as_ref()?);
    let count = old.iter().map(|step| step.plan.count()).sum::<u64>();
    let is_same = ours.digest.is_some()
        && Some(count) == ours.count()
        && old.iter().all(|step| step.product.as_ref().is_some_and(|product| product.digest == ours.digest));
    is_same.then(|| vec![(ours.origin..ours.origin + count, Some(theirs.origin))])
}

/// The tasks of some steps, with what tells each from others that have the same entry.
pub struct Side<'a> {
    pub steps: &'a [Step],
    pub entries: &'a mut dyn Stored,
    pub salt: &'a dyn Fn(&Step, u64) -> u64,
}

impl Side<'_> {
    fn digests(&mut self) -> impl Iterator<Item = Result<(u128, u64)>> {
        let Self { steps, entries, salt } = self;
        let all = steps
            .iter()
            .flat_map(|step| pages(step, step.plan.indexes.clone()).map(move |page| (step, page)));
        all.flat_map(move |(step, page)| {
            let (mut digests, mut salted) = (Vec::new(), Vec::new());
            let read = entries.each_entry(step, page, &mut |index, entry| {
                // Not as a seed: that can cancel out a difference between short entries.
                salted.clear();
                salted.extend(salt(step, index).to_le_bytes());
                salted.extend_from_slice(entry);
                digests.push((xxh3_128(&salted), index));
                Ok(())
            });
            digests.into_iter().map(Ok).chain(read.err().map(Err))
        })
    }
}

/// Of rows that are the same, each old one stands for one new one, and those that have succeeded go first.
pub fn by_entry(mut old: Side, mut new: Side, succeeded: &IndexSet) -> Result<Vec<Match>> {
    let (mut old, mut new, mut matches) = (old.digests().peekable(), new.digests().peekable(), Vec::new());
    // As far as nothing has changed, nothing need be in memory.
    while let (Some(Ok((theirs, index))), Some(Ok((ours, given)))) = (old.peek(), new.peek())
        && theirs == ours
    {
        push(&mut matches, *given..given + 1, Some(*index));
        old.next().and(new.next());
    }
    let (mut old, mut new) = (old.collect::<Result<Vec<_>>>()?, new.collect::<Result<Vec<_>>>()?);
    old.sort_unstable_by(|a, b| {
        a.0.cmp(&b.0).then_with(|| (!succeeded.contains(a.1), a.1).cmp(&(!succeeded.contains(b.1), b.1)))
    });
    new.sort_unstable();
    let mut old = old.into_iter().peekable();
    let pair = |(digest, given): (u128, u64)| {
        while old.next_if(|(theirs, _)| *theirs < digest).is_some() {}
        (given, old.next_if(|(theirs, _)| *theirs == digest).map(|(_, index)| index))
    };
    let mut pairs = Vec::from_iter(new.into_iter().map(pair));
    pairs.sort_unstable();
    pairs.into_iter().for_each(|(given, index)| push(&mut matches, given..given + 1, index));
    Ok(matches)
}

/// Entries of batches, by index.
pub type Rests = HashMap<u64, Vec<u8>>;

/// One more line would shift all later batches. So an old batch is kept if all its entries are still there, and a new one
/// loses those. Gives also what is left of the new ones that have lost some.
pub fn by_item(old: Side, new: Side) -> Result<(Vec<Match>, Rests)> {
    let items = |step: &Step, entry: &[u8]| {
        Vec::from_iter(singly(&step.program, entry).map(|(_, single)| xxh3_128(&single)))
    };
    let (mut free, mut matches, mut rests) = (HashMap::<u128, Vec<u64>>::new(), Vec::new(), HashMap::new());
    for step in new.steps {
        new.entries.each_entry(step, step.plan.indexes.clone(), &mut |given, entry| {
            items(step, entry).into_iter().for_each(|item| free.entry(item).or_default().push(given));
            Ok(())
        })?;
    }
    for step in old
        .steps
        .iter()
        .filter(|step| !step.plan.is_dropped)
        .chain(old.steps.iter().filter(|step| step.plan.is_dropped))
    {
        old.entries.each_entry(step, step.plan.indexes.clone(), &mut |index, entry| {
            let own = items(step, entry);
            let taken =
                Vec::from_iter(own.iter().map_while(|item| Some((*item, free.get_mut(item)?.pop()?))));
            match taken.first().filter(|_| taken.len() == own.len()) {
                Some((_, given)) => matches.push((*given..given + 1, Some(index))),
                None => taken
                    .into_iter()
                    .rev()
                    .for_each(|(item, given)| free.entry(item).or_default().push(given)),
            }
            Ok(())
        })?;
    }
    for step in new.steps {
        new.entries.each_entry(step, step.plan.indexes.clone(), &mut |given, entry| {
            let mut is_free = |item: u128| {
                free.get_mut(&item)
                    .and_then(|all| Some(all.remove(all.iter().position(|other| *other == given)?)))
                    .is_some()
            };
            if let Some(rest) = thinned(&step.program, entry, |single| is_free(xxh3_128(single))) {
                rests.insert(given, rest);
                matches.push((given..given + 1, None));
            }
            Ok(())
        })?;
    }
    matches.sort_by_key(|(given, old)| (given.start, *old));
    Ok((matches, rests))
}
