//! The steps of a job that is given again: today's commands over the indexes that tasks have had.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use berth_core::IndexSet;
use berth_core::job::{Array, Follow, MAX_STEPS, Outline, Plan, Product, Program, Step, Stretch};

use super::leaders::{self, Places};
use super::matching::{self, Match, Side};
use super::{Kept, difference, doubtful_difference, position_of, terms};
use crate::draft::Draft;
use crate::error::{Error, Result, refuse};
use crate::extension::MOST_WRITTEN_OUT;
use crate::source::Identity;
use crate::spool::{Spool, Stored};
use crate::step::Whole;

pub struct Merged {
    pub steps: Vec<Step>,
    /// Of the new tasks.
    pub entries: Spool,
    /// The old tasks whose command, needs or leaders are others now.
    pub changed: IndexSet,
    /// Old tasks with an option that differs, but does not make them run again.
    pub doubtful: Vec<(&'static str, Range<u64>)>,
    /// The heads of the steps that have lost tasks, or got some back.
    pub lost: HashSet<u32>,
    pub has_other_terms: bool,
}

/// Tasks that lie in a row both as they are given and in the job, and are alike in all else.
struct Piece {
    indexes: Range<u64>,
    /// The position of the step that gives them.
    given: usize,
    origin: Origin,
    follows: Vec<Follow>,
}

enum Origin {
    /// With the first index of their old step.
    Kept(u64),
    /// With their ids.
    New(Array),
}

struct Merger<'a> {
    old: &'a [Step],
    given: &'a [Step],
    /// Old steps, as their entries read today. By their first index.
    readable: BTreeMap<u64, Step>,
    /// Where the tasks that are given are in the job.
    places: Places,
    pieces: Vec<Piece>,
    end: u64,
    entries: Spool,
}

pub fn merge(kept: &mut Kept, draft: &mut Draft) -> Result<Merged> {
    let (old, given) = (&kept.steps, &draft.steps);
    let mut by_name: HashMap<Option<&str>, Vec<&Step>> = HashMap::new();
    old.iter().for_each(|step| by_name.entry(step.name.as_deref()).or_default().push(step));
    let (readable, places, pieces, entries) = Default::default();
    let mut merger = Merger {
        old,
        given,
        readable,
        places,
        pieces,
        end: old.last().map_or(0, |step| step.plan.indexes.end),
        entries,
    };
    let followed = HashSet::<_>::from_iter(given.iter().flat_map(|Step { plan, .. }| {
        plan.follows
            .iter()
            .map(|follow| &given[position_of(given, follow.leaders(plan.indexes.clone()).start)].name)
    }));
    for whole in draft.wholes.iter().filter(|whole| !whole.parts.is_empty()) {
        let new = &given[whole.parts.clone()];
        let namesakes = by_name.get(&new[0].name.as_deref()).map_or(&[][..], Vec::as_slice);
        let readable = Vec::from_iter(
            namesakes.iter().filter_map(|step| matching::with_columns_of(step, &new[0], &draft.job.texts)),
        );
        let (all, mut rests) =
            (new[0].plan.indexes.start..new[new.len() - 1].plan.indexes.end, HashMap::new());
        let leaders = merger.places.leaders(whole, given, &draft.wholes)?;
        let own_id = |step: &Step, index| if leaders.is_empty() { 0 } else { step.array_id(index) };
        let leaders_id = |_: &Step, index| leaders.first().map_or(0, |first| first.id(index));
        let (theirs, ours) = (
            Side { steps: &readable, entries: kept.entries, salt: &own_id },
            Side { steps: new, entries: &mut draft.entries, salt: &leaders_id },
        );
        let matches = match whole.identity {
            Identity::Step => {
                let only = readable
                    .iter()
                    .filter(|step| step.plan.count() == 1)
                    .filter(|step| own_id(step, step.plan.indexes.start) == leaders_id(step, all.start))
                    .min_by_key(|step| step.plan.is_dropped);
                vec![(all.clone(), only.map(|step| step.plan.indexes.start))]
            }
            Identity::Id => matching::by_id(&readable, new)?,
            Identity::Entry
                if let Some(same) = matching::as_same_sweep(&readable, new)
                    && leaders.iter().all(|leaders| leaders.has_ids_of(new)) =>
            {
                same
            }
            Identity::Entry => {
                let swept = |step: &&Step| {
                    step.product
                        .as_ref()
                        .is_some_and(|product| product.digest.is_some() || product.factors.len() > 1)
                };
                if [&readable[..], new].iter().any(|steps| {
                    steps.iter().filter(swept).map(|step| step.plan.count()).sum::<u64>() > MOST_WRITTEN_OUT
                }) {
                    refuse!(
                        "a sweep of more than {MOST_WRITTEN_OUT} tasks can be resumed, but not changed; run the new values in another --dir"
                    );
                } else if new[0].program.batch.is_some()
                    && leaders.is_empty()
                    && !followed.contains(&new[0].name)
                {
                    let matches;
                    (matches, rests) = matching::by_item(theirs, ours)?;
                    matches
                } else {
                    matching::by_entry(theirs, ours, &kept.succeeded)?
                }
            }
        };
        merger.readable.extend(readable.into_iter().map(|step| (step.plan.indexes.start, step)));
        let highest_id = namesakes.iter().filter_map(|step| step.array.last()).max();
        merger.place(whole, &leaders, matches, highest_id, &rests, &mut draft.entries)?;
        if new[0].name.is_some()
            && let Some(id) = merger.places.repeated_id(all.start)
        {
            refuse!(
                "two entries of `{}` have had the id {id} in this folder, from the task that they followed; give it a new name, or give another --dir",
                leaders::name(&new[0])
            );
        }
    }
    merger.finish(draft.job.pattern.as_ref().map(|pattern| (&pattern.step, pattern.varying.is_empty())))
}

impl Merger<'_> {
    /// Finds the tasks of one step their indexes. `rests` have the entries that differ from those given.
    fn place(
        &mut self,
        whole: &Whole,
        leaders: &[Places],
        matches: Vec<Match>,
        mut highest_id: Option<u64>,
        rests: &HashMap<u64, Vec<u8>>,
        entries: &mut Spool,
    ) -> Result<()> {
        for (mut run, mut old) in matches {
            while !run.is_empty() {
                let given = position_of(self.given, run.start);
                let (step, first) = (&self.given[given], old.unwrap_or(self.end));
                let origin = old.and_then(|index| self.readable.range(..=index).next_back());
                let mut count = (step.plan.indexes.end.min(run.end) - run.start)
                    .min(origin.map_or(u64::MAX, |(_, step)| step.plan.indexes.end - first));
                let mut follows = Vec::new();
                for (follow, leaders) in step.plan.follows.iter().zip(leaders) {
                    let (leader, in_a_row) = leaders.at(run.start);
                    follows.push(Follow { shift: leader as i64 - first as i64, ..*follow });
                    count = count.min(in_a_row);
                }
                let origin = match origin {
                    Some((start, was)) => {
                        self.places.push(
                            run.start,
                            first,
                            was.array.slice(first - start..first - start + count),
                        );
                        Origin::Kept(*start)
                    }
                    None => {
                        let ids = match whole.identity {
                            Identity::Id => step.part(run.start..run.start + count).array,
                            _ if let Some(leaders) = leaders.first() => {
                                leaders.ids(run.start..run.start + count)
                            }
                            Identity::Step => Array::consecutive(first + 1, 1),
                            Identity::Entry => Array::consecutive(highest_id.map_or(1, |id| id + 1), count),
                        };
                        entries.each_entry(step, run.start..run.start + count, &mut |index, entry| {
                            self.entries.push(
                                first + (index - run.start),
                                rests.get(&index).map_or(entry, Vec::as_slice),
                            )
                        })?;
                        (highest_id, self.end) = (highest_id.max(ids.last()), first + count);
                        self.places.push(run.start, first, ids.clone());
                        Origin::New(ids)
                    }
                };
                self.pieces.push(Piece { indexes: first..first + count, given, origin, follows });
                (run.start, old) = (run.start + count, old.map(|old| old + count));
            }
        }
        Ok(())
    }

    /// In the order of their indexes, and as few as can be.
    fn joined_pieces(&mut self) -> Vec<Piece> {
        self.pieces.sort_unstable_by_key(|piece| piece.indexes.start);
        self.pieces.dedup_by(|next, last| {
            let is_alike = (last.indexes.end, last.given, &last.follows)
                == (next.indexes.start, next.given, &next.follows);
            match (&mut last.origin, &next.origin) {
                (Origin::Kept(old), Origin::Kept(same)) if is_alike && old == same => {}
                (Origin::New(ids), Origin::New(more))
                    if is_alike && ids.last().map(|id| id + 1) == Some(more.id(0)) =>
                {
                    more.stretches(0..u64::MAX).for_each(|stretch: Stretch| ids.push(stretch))
                }
                _ => return false,
            }
            last.indexes.end = next.indexes.end;
            true
        });
        std::mem::take(&mut self.pieces)
    }

    /// An open job drops nothing. It is given with its pattern, and whether that suits all its tasks.
    fn finish(mut self, open: Option<(&Step, bool)>) -> Result<Merged> {
        let (pieces, Self { old, given, .. }) = (self.joined_pieces(), &self);
        if pieces.len() > MAX_STEPS {
            refuse!(
                "the job would fall into more than {MAX_STEPS} runs of tasks that are alike; run it in another --dir"
            );
        }
        let needs_of = |steps: &[Step], plan: &Plan| {
            let named = plan
                .needs
                .iter()
                .map(|need| (steps[*need as usize].name.clone(), plan.tolerates.contains(need)));
            std::collections::BTreeSet::from_iter(named)
        };
        let (mut parts, mut changed, mut lost, mut has_other_terms) =
            (Vec::new(), Vec::new(), HashSet::new(), false);
        let mut doubtful = Vec::new();
        let matched = IndexSet::from_iter(pieces.iter().map(|piece| piece.indexes.clone()));
        for Piece { indexes, given: position, origin, follows } in pieces {
            let new = &given[position];
            let plan = Plan { indexes: indexes.clone(), follows, ..new.plan.clone() };
            let (array, product, entry_bytes) = match origin {
                Origin::New(ids) => (ids, None, plan.entry_bytes),
                Origin::Kept(first) => {
                    let was = self.readable[&first].part(indexes.clone());
                    doubtful.extend(
                        doubtful_difference(&was.program, &new.program).map(|flag| (flag, indexes.clone())),
                    );
                    if difference(&was.program, &new.program).is_some()
                        || needs_of(old, &was.plan) != needs_of(given, &plan)
                        || was.plan.follows != plan.follows
                    {
                        changed.push(indexes);
                    }
                    lost.extend(was.plan.is_dropped.then(|| new.name.clone()));
                    has_other_terms |= terms::of(&was) != terms::of(new);
                    (was.array, was.product, was.plan.entry_bytes)
                }
            };
            parts.push((
                Step {
                    name: new.name.clone(),
                    array,
                    plan: Plan { entry_bytes, ..plan },
                    program: new.program.clone(),
                    product,
                },
                *given,
            ));
        }
        let first_given: HashMap<_, _> = given.iter().map(|step| (&step.name, step)).collect();
        for (step, rest) in
            old.iter().flat_map(|step| matched.gaps(step.plan.indexes.clone()).map(move |rest| (step, rest)))
        {
            let (mut part, mut numbering) = (step.part(rest.clone()), *old);
            match (open.filter(|_| !step.plan.is_dropped), first_given.get(&step.name)) {
                (Some((pattern, has_same_terms)), _) if pattern.program.columns == step.program.columns => {
                    doubtful.extend(
                        doubtful_difference(&step.program, &pattern.program).map(|flag| (flag, rest.clone())),
                    );
                    if has_same_terms {
                        part.plan = Plan {
                            indexes: rest,
                            entry_bytes: step.plan.entry_bytes,
                            ..pattern.plan.clone()
                        };
                        part.program = pattern.program.clone();
                    } else {
                        // It keeps the requests that its entry has made.
                        let Program { memory_limit_bytes, grace, .. } = step.program;
                        part.program = Program { memory_limit_bytes, grace, ..pattern.program.clone() };
                    }
                }
                (Some((pattern, _)), _) if let Some(what) = difference(&step.program, &pattern.program) => {
                    refuse!(
                        "the open job has tasks with other columns, so it cannot be given {what}; run that in another --dir"
                    )
                }
                (Some(_), _) => {}
                (None, namesake) => {
                    lost.extend((!step.plan.is_dropped).then(|| step.name.clone()));
                    part.plan.is_dropped = true;
                    // All parts of a step have the same needs.
                    if let Some(new) = namesake {
                        changed.extend(
                            (needs_of(old, &step.plan) != needs_of(given, &new.plan)).then_some(rest),
                        );
                        (part.plan.needs, part.plan.tolerates, numbering) =
                            (new.plan.needs.clone(), new.plan.tolerates.clone(), given);
                    }
                }
            }
            parts.push((part, numbering));
        }
        let (steps, heads) = numbered(parts);
        Outline::of(&steps).map_err(Error::Refused)?;
        leaders::check(&steps)?;
        has_other_terms |= terms::differ_in_new_steps(old, &steps);
        let lost = lost.iter().filter_map(|name| heads.get(name).copied()).collect();
        Ok(Merged {
            steps,
            entries: self.entries,
            changed: changed.into_iter().collect(),
            doubtful,
            lost,
            has_other_terms,
        })
    }
}

/// Puts parts in order. Each comes with the steps by whose positions it names its needs. Gives also each name's head.
fn numbered(mut parts: Vec<(Step, &[Step])>) -> (Vec<Step>, HashMap<Option<String>, u32>) {
    parts.sort_by_key(|(step, _)| step.plan.indexes.start);
    let (mut heads, mut counts) = (HashMap::new(), vec![0u64; parts.len()]);
    for ((step, _), position) in parts.iter().zip(0..) {
        counts[*heads.entry(step.name.clone()).or_insert(position) as usize] += 1;
    }
    // A sweep is no longer as it was given once any part of it has gone, or another has come.
    let is_whole = |step: &Step| !step.plan.is_dropped && step.product.is_some();
    let cut: HashSet<u32> =
        parts.iter().filter(|(step, _)| !is_whole(step)).map(|(step, _)| heads[&step.name]).collect();
    let steps = parts.into_iter().map(|(mut step, numbering)| {
        let head = heads[&step.name];
        step.plan
            .needs
            .iter_mut()
            .chain(&mut step.plan.tolerates)
            .for_each(|need| *need = heads[&numbering[*need as usize].name]);
        step.plan.head = (step.name.is_some() && counts[head as usize] > 1).then_some(head);
        step.product = step
            .product
            .map(|product| Product { digest: product.digest.filter(|_| !cut.contains(&head)), ..product });
        step
    });
    (steps.collect(), heads)
}
