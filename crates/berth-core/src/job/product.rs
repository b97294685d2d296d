//! A sweep: every combination of some factors' values. It is kept as its factors, and a task's entry is worked out from its index.

use std::ops::Range;

use minicbor::{Decode, Encode};

use super::array::{Array, MAX_TASKS};
use super::entries::{Entries, FIELD_SEPARATOR};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Factor {
    /// The stored entries with these indexes. Each may have several fields.
    #[n(0)]
    Stored(#[n(0)] Range<u64>),
    /// With leading zeros up to so many digits.
    #[n(1)]
    Numbers(#[n(0)] Array, #[n(1)] u8),
}

impl Factor {
    /// Values are stored as entries are, from this index on, which no task has.
    pub const FIRST_STORED: u64 = 1 << 50;

    pub fn count(&self) -> u64 {
        match self {
            Self::Stored(indexes) => indexes.end.saturating_sub(indexes.start),
            Self::Numbers(numbers, _) => numbers.len(),
        }
    }

    /// So many from a position on, going round at the end.
    fn values<E>(
        &self,
        first: u64,
        count: u64,
        stored: &mut impl FnMut(Range<u64>) -> Result<Entries, E>,
    ) -> Result<Entries, E> {
        let (mut values, end) = (Entries::starting_at(0), first + count);
        for positions in [first..end.min(self.count()), 0..end.saturating_sub(self.count())] {
            match self {
                _ if positions.is_empty() => {}
                Self::Stored(all) => stored(all.start + positions.start..all.start + positions.end)?
                    .iter()
                    .for_each(|value| values.push(value)),
                Self::Numbers(numbers, digits) => positions.for_each(|position| {
                    values.push(format!("{:01$}", numbers.id(position), usize::from(*digits)).as_bytes())
                }),
            }
        }
        Ok(values)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Product {
    /// The index of the task that has the first combination.
    #[n(0)]
    pub origin: u64,
    /// The last varies fastest.
    #[n(1)]
    pub factors: Vec<Factor>,
    /// Set once the columns have been given in another order: which of the factors' fields each now is.
    #[n(2)]
    pub order: Vec<u32>,
    /// Of all values, as long as its step is as it was first given. It spares comparing them one by one.
    #[n(3)]
    pub digest: Option<u64>,
}

impl Product {
    /// The stored entries of other tasks, as they are.
    pub fn of_stored(origin: u64, stored: Range<u64>) -> Self {
        Self { origin, factors: vec![Factor::Stored(stored)], ..Self::default() }
    }

    /// None if that is more than a job can have.
    pub fn count(&self) -> Option<u64> {
        self.factors
            .iter()
            .try_fold(1u64, |count, factor| count.checked_mul(factor.count()))
            .filter(|count| *count <= MAX_TASKS)
    }

    pub(super) fn covers(&self, indexes: &Range<u64>) -> bool {
        self.factors
            .iter()
            .all(|factor| !matches!(factor, Factor::Numbers(numbers, _) if !numbers.is_sound()))
            && self.origin <= indexes.start
            && self.count().is_some_and(|count| indexes.end - self.origin <= count)
    }

    /// For how many tasks in a row the factor at this position keeps its value.
    pub fn stride(&self, position: usize) -> u64 {
        self.factors[position + 1..].iter().map(Factor::count).product()
    }

    pub fn entries<E>(
        &self,
        indexes: Range<u64>,
        mut stored: impl FnMut(Range<u64>) -> Result<Entries, E>,
    ) -> Result<Entries, E> {
        let (mut entries, positions) =
            (Entries::starting_at(indexes.start), indexes.start - self.origin..indexes.end - self.origin);
        let mut wheels = Vec::new();
        for (position, factor) in self.factors.iter().enumerate().take_while(|_| !positions.is_empty()) {
            let stride = self.stride(position);
            let (first, last) = (positions.start / stride, (positions.end - 1) / stride);
            let values =
                factor.values(first % factor.count(), (last - first + 1).min(factor.count()), &mut stored)?;
            wheels.push((stride, first, factor.count(), values));
        }
        let mut entry = Vec::new();
        for position in positions {
            entry.clear();
            for (stride, first, count, values) in &wheels {
                entry.extend_from_slice(values.get((position / stride - first) % count).unwrap_or_default());
                entry.push(FIELD_SEPARATOR);
            }
            entry.pop();
            entries.push(&if self.order.is_empty() { entry.clone() } else { reordered(&entry, &self.order) });
        }
        Ok(entries)
    }
}

/// A batch has all its entries in the first column.
pub fn reordered(entry: &[u8], order: &[u32]) -> Vec<u8> {
    let mut fields = Vec::from_iter(entry.rsplitn(order.len(), |byte| *byte == FIELD_SEPARATOR));
    fields.reverse();
    bstr::join(
        [FIELD_SEPARATOR],
        order.iter().map(|field| fields.get(*field as usize).copied().unwrap_or_default()),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_of_a_product_is_that_part_of_the_nested_loops() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (rows, numbers) = (random.u64(1..5), random.u64(1..5));
            let factors = vec![
                Factor::Stored(70..70 + rows),
                Factor::Numbers(Array::consecutive(9, numbers), 2),
                Factor::Stored(3..5),
            ];
            let mut all = Vec::new();
            for row in 70..70 + rows {
                (9..9 + numbers)
                    .for_each(|number| all.extend([3, 4].map(|last| format!("{row}\0{number:02}\0{last}"))));
            }
            let start = random.usize(0..all.len());
            let end = random.usize(start..=all.len());
            let stored = |indexes: Range<u64>| {
                let mut entries = Entries::starting_at(indexes.start);
                indexes.for_each(|index| entries.push(index.to_string().as_bytes()));
                Ok::<_, ()>(entries)
            };
            let product = Product { origin: 100, factors, ..Product::default() };
            let entries = product.entries(100 + start as u64..100 + end as u64, stored).unwrap();
            assert!(entries.iter().eq(all[start..end].iter().map(String::as_bytes)));
        }
    }
}
