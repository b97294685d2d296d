//! Cutting a step into parts: where its rows' requests change, and where its tasks' leaders do not lie in a row.

use std::collections::HashMap;
use std::ops::Range;

use berth_core::JobId;
use berth_core::job::{Amendment, Array, Follow, MAX_STEPS, Step, Stretch, Template, Value};
use berth_core::worker::NEST_OUT_OF_TIME;
use berth_topo::{Amount, Want};
use bstr::ByteSlice;

use crate::error::{Error, Result, refuse};
use crate::options::TermOptions;
use crate::spool::Stored;

/// What the options rule out together, whichever row their values come from.
pub fn check_terms(Step { plan, program, .. }: &Step) -> Result<()> {
    let is_share = |want: Want<Amount>| matches!(want, Want::Exactly(amount) if amount.0 % Amount::PARTS > 0);
    let request = &plan.requests[0];
    if program.nests && (is_share(request.cores) || is_share(request.gpus)) {
        refuse!(
            "--nest needs whole cores and GPUs: a child instance would hand out all of one that it only shares"
        );
    } else if program.shows_task_gpus && is_share(request.gpus) {
        // `LOCAL_RANK` would not find a rank's own in the list.
        refuse!("--visible-gpus task needs whole GPUs; for ranks that share one, use --env LOCAL_RANK=0");
    } else if plan.timing.warning.zip(plan.timing.limit).is_some_and(|((_, ahead), limit)| ahead >= limit) {
        refuse!("--warn would come before the task starts: its time must be shorter than --time-limit");
    } else if program.nests && plan.continue_code.is_some_and(|code| code <= NEST_OUT_OF_TIME.into()) {
        refuse!(
            "with --nest, the codes up to {NEST_OUT_OF_TIME} are Berth's own; give a higher --continue-code"
        );
    } else if let Some(conflict) = plan.conflict() {
        refuse!("{conflict}");
    }
    Ok(())
}

fn amendment(whole: &Step, values: &[(&str, Vec<u8>)]) -> Result<Amendment> {
    let mut options = TermOptions::default();
    for (name, text) in values {
        let flawed = |why| Error::Refused(format!("invalid value '{}' for --{name}: {why}", text.as_bstr()));
        options.set(name, text.to_str_lossy().trim()).map_err(flawed)?;
    }
    let own = options.fixed()?;
    Ok(Amendment { memory_limit_bytes: own.memory_limit_bytes.or(whole.program.memory_limit_bytes), ..own })
}

/// Gives each task the values that its entry makes of the `varying` options. `source` names the entries.
pub fn by_requests(
    whole: Step,
    varying: &[(String, Template)],
    source: &str,
    entries: &mut dyn Stored,
) -> Result<Vec<Step>> {
    if varying.is_empty() {
        return Ok(vec![whole]);
    }
    let (program, indexes) = (&whole.program, whole.plan.indexes.clone());
    // In a sweep, a value stays the same for all combinations of the factors after it.
    let stride_of = |value: Value| {
        let product = whole.product.as_ref()?;
        let column = if let Value::Column(column) = value.bare() {
            column as usize
        } else {
            program.columns.len().saturating_sub(program.swept as usize + 1)
        };
        Some(product.stride(product.factors.len().saturating_sub(program.columns.len().max(1) - column)))
    };
    let stride = varying
        .iter()
        .flat_map(|(_, text)| text.values())
        .map(|value| stride_of(value).unwrap_or(1))
        .min()
        .unwrap_or(1);
    let too_many = || {
        Error::Refused(format!(
            "requests can change from one task to the next at most {MAX_STEPS} times; sort the rows by them, or give the factors that they use first"
        ))
    };
    if whole.product.is_some() && whole.plan.count() / stride > MAX_STEPS as u64 {
        return Err(too_many());
    }
    let (mut parts, mut known, mut last) = (Vec::<Step>::new(), HashMap::new(), Vec::new());
    let mut starts = Vec::new();
    let mut take = |index: u64, entry: &[u8]| {
        let values =
            Vec::from_iter(varying.iter().map(|(name, text)| (name.as_str(), program.fill_in(text, entry))));
        if values == last {
            return Ok(());
        }
        let row = || {
            format!(
                "{source} row {} ({})",
                index - indexes.start + 1,
                program.shown(entry).to_str_lossy().chars().take(100).collect::<String>()
            )
        };
        let mut part = whole.part(index..index + 1);
        match known.get(&values) {
            Some(amendment) => Amendment::apply(amendment, &mut part),
            None => {
                let amendment = amendment(&whole, &values).map_err(|error| error.at(row()))?;
                amendment.apply(&mut part);
                check_terms(&part).map_err(|error| error.at(row()))?;
                known.insert(values.clone(), amendment);
            }
        }
        last = values;
        parts.push(part);
        starts.push(index);
        if parts.len() > MAX_STEPS { Err(too_many()) } else { Ok(()) }
    };
    match stride {
        1 => entries.each_entry(&whole, indexes.clone(), &mut take)?,
        _ => indexes
            .clone()
            .step_by(stride as usize)
            .try_for_each(|index| entries.each_entry(&whole, index..index + 1, &mut take))?,
    }
    for (part, end) in parts.iter_mut().zip(starts.into_iter().skip(1).chain([indexes.end])) {
        part.plan.indexes.end = end;
        part.array = whole.array.slice(part.plan.indexes.start - indexes.start..end - indexes.start);
    }
    Ok(parts)
}

/// The tasks of some steps by their ids. Each stretch has the index of its first, and no two interleave.
pub struct ById(Vec<(Stretch, u64)>);

fn last_of(stretch: &Stretch) -> u64 {
    stretch.first + (stretch.count - 1) * stretch.step
}

fn too_scattered() -> Error {
    Error::Refused(format!("the ids of the two arrays fall into more than {MAX_STEPS} runs"))
}

impl ById {
    pub fn new<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Result<Self> {
        Self::of(steps.into_iter().map(|step| (&step.array, step.plan.indexes.start)))
    }

    /// Each array comes with the index of its first task.
    pub fn of<'a>(arrays: impl Iterator<Item = (&'a Array, u64)>) -> Result<Self> {
        let mut all = Vec::new();
        for (array, first) in arrays {
            all.extend(array.stretches(0..u64::MAX).scan(first, |next, stretch| {
                *next += stretch.count;
                Some((stretch, *next - stretch.count))
            }));
        }
        all.sort_by_key(|(stretch, _)| stretch.first);
        if all.windows(2).any(|pair| last_of(&pair[0].0) >= pair[1].0.first) {
            let (spread, mut whole): (Vec<_>, Vec<_>) =
                all.into_iter().partition(|(stretch, _)| stretch.step > 1);
            if spread.iter().map(|(stretch, _)| stretch.count).sum::<u64>() > MAX_STEPS as u64 {
                return Err(too_scattered());
            }
            let singly = |(Stretch { first, step, count }, index): (Stretch, u64)| {
                (0..count).map(move |n| (Stretch { first: first + n * step, step: 1, count: 1 }, index + n))
            };
            whole.extend(spread.into_iter().flat_map(singly));
            whole.sort_by_key(|(stretch, _)| stretch.first);
            all = whole;
        }
        Ok(Self(all))
    }

    /// The positions of an array in runs, each with the index of the task that has its first id, if one has.
    pub fn pair(&self, array: &Array) -> Result<Vec<(Range<u64>, Option<u64>)>> {
        let (mut runs, mut position) = (Vec::<(Range<u64>, Option<u64>)>::new(), 0);
        while let Some(own) = array.stretches(position..u64::MAX).next() {
            let (count, index) =
                match self.0.get(self.0.partition_point(|(theirs, _)| last_of(theirs) < own.first)) {
                    None => (own.count, None),
                    Some((theirs, _)) if theirs.first > own.first => {
                        ((theirs.first - own.first).div_ceil(own.step).min(own.count), None)
                    }
                    Some((theirs, _)) if (own.first - theirs.first) % theirs.step > 0 => (1, None),
                    Some((theirs, index)) => {
                        let offset = (own.first - theirs.first) / theirs.step;
                        (
                            if own.step == theirs.step { own.count.min(theirs.count - offset) } else { 1 },
                            Some(index + offset),
                        )
                    }
                };
            match runs.last_mut() {
                Some((run, first)) if first.map(|first| first + (run.end - run.start)) == index => {
                    run.end += count
                }
                _ => runs.push((position..position + count, index)),
            }
            position += count;
            if runs.len() > MAX_STEPS {
                return Err(too_scattered());
            }
        }
        Ok(runs)
    }
}

/// The tasks that those of a step follow.
pub struct Leaders<'a> {
    /// None for its own.
    pub job: Option<JobId>,
    /// For messages.
    pub name: String,
    pub steps: &'a [Step],
}

/// Has each task follow the leader that has its id.
pub fn by_leaders(parts: Vec<Step>, leaders: &Leaders) -> Result<Vec<Step>> {
    let (by_id, mut cut) = (ById::new(leaders.steps)?, Vec::new());
    for whole in parts {
        for (positions, leader) in by_id.pair(&whole.array)? {
            let Some(leader) = leader else {
                refuse!(
                    "task {0} would follow task {0} of {1}, which has none such; give both the same ids, or this one no source",
                    whole.array.id(positions.start),
                    leaders.name
                );
            };
            let first = whole.plan.indexes.start;
            let mut part = whole.part(first + positions.start..first + positions.end);
            part.plan
                .follows
                .push(Follow { job: leaders.job, shift: leader as i64 - part.plan.indexes.start as i64 });
            cut.push(part);
        }
    }
    Ok(cut)
}

#[cfg(test)]
mod tests {
    use berth_core::job::{Plan, Program};

    use super::*;

    #[test]
    fn ids_are_paired_as_one_by_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let mut array = || {
                let parts = (0..random.u8(1..3))
                    .map(|_| format!("{}-{}:{}", random.u8(0..10), random.u8(10..20), random.u8(1..4)));
                Vec::from_iter(parts).join(",").parse::<Array>().unwrap()
            };
            let (own, theirs) = (array(), array());
            let step = Step {
                name: None,
                plan: Plan::new(7..7 + theirs.len()),
                array: theirs.clone(),
                program: Program::new(Vec::new()),
                product: None,
            };
            let runs = ById::new([&step]).unwrap().pair(&own).unwrap();
            let found = runs
                .into_iter()
                .flat_map(|(run, first)| (0..run.end - run.start).map(move |n| first.map(|first| first + n)));
            assert!(found.eq(
                (0..own.len()).map(|position| theirs.position(own.id(position)).map(|position| 7 + position))
            ));
        }
    }
}
