//! Things that can be held whole or in shares: cores, GPUs and named items.

use crate::Amount;

/// A part of one unit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Hold {
    pub unit: usize,
    pub parts: u64,
}

/// The free parts of each unit. Lower indexes are preferred.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Units {
    free: Vec<u64>,
}

impl Units {
    pub fn new(count: usize) -> Self {
        Self { free: vec![Amount::PARTS; count] }
    }

    pub fn free_parts(&self, unit: usize) -> u64 {
        self.free[unit]
    }

    pub fn is_untouched(&self, unit: usize) -> bool {
        self.free[unit] == Amount::PARTS
    }

    /// The units that have at least this many parts free.
    pub fn with_room(&self, parts: u64) -> impl Iterator<Item = usize> + '_ {
        (0..self.free.len()).filter(move |unit| self.free[*unit] >= parts)
    }

    pub fn take(&mut self, unit: usize, parts: u64) -> Hold {
        self.free[unit] -= parts;
        Hold { unit, parts }
    }

    pub fn give_back(&mut self, holds: &[Hold]) {
        for hold in holds {
            self.free[hold.unit] += hold.parts;
        }
    }

    /// Takes whole units, then the rest from the fullest unit with room. On failure `holds` has
    /// what was taken so far.
    pub fn take_any(&mut self, amount: Amount, holds: &mut Vec<Hold>) -> Option<()> {
        for parts in pieces(amount) {
            let unit = self.with_room(parts).min_by_key(|unit| self.free[*unit])?;
            holds.push(self.take(unit, parts));
        }
        Some(())
    }
}

/// The parts to take of each unit: whole ones first, then the share.
pub(super) fn pieces(amount: Amount) -> impl Iterator<Item = u64> {
    let share = Some(amount.fraction()).filter(|parts| *parts > 0);
    std::iter::repeat_n(Amount::PARTS, amount.whole() as usize).chain(share)
}
