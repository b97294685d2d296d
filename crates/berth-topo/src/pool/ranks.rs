//! Placing several ranks of one task on one node: all of them, or none.

use super::{Demand, Grant, Holds, Pool};
use crate::{Placement, Prefer, Request, Resources};

impl Pool {
    /// The demand of each of `count` ranks, if the idle machine can hold them all.
    pub fn demand_for_ranks(&mut self, request: &Request, count: u32) -> Option<Demand> {
        let strict = self.demand(request).ok()?;
        // Ranks that cannot all have a NUMA node to themselves would wait for that for ever.
        let lenient = Demand { ideal: None, ..strict.clone() };
        let actual = std::mem::replace(&mut self.free, self.idle.clone());
        let possible = [strict, lenient].into_iter().find(|demand| self.place_ranks(demand, count).is_some());
        self.free = actual;
        possible
    }

    /// Gives one grant for them all, and the ranks' own placements in hardware order.
    pub fn place_ranks(&mut self, demand: &Demand, count: u32) -> Option<(Grant, Vec<Placement>)> {
        if self.free.total.times(&demand.need) < u64::from(count) {
            return None;
        }
        let mut grants: Vec<Grant> = (0..count).map_while(|_| self.place(demand)).collect();
        if grants.len() < count as usize {
            grants.into_iter().for_each(|grant| self.release(grant));
            return None;
        }
        grants.sort_by_key(|grant| grant.holds.cores.first().map(|hold| hold.unit));
        if self.layout.prefer == Prefer::High {
            grants.reverse();
        }
        let (mut holds, mut ranks) = (Holds::default(), Vec::new());
        for Grant { placement, holds: own, .. } in grants {
            holds.cores.extend(own.cores);
            holds.gpus.extend(own.gpus);
            holds.bound_memory.extend(own.bound_memory);
            own.items
                .into_iter()
                .for_each(|(name, items)| holds.items.entry(name).or_default().extend(items));
            ranks.push(placement);
        }
        let need: Resources = demand.need.scaled(count);
        Some((Grant { placement: Placement::union(&ranks), need, holds }, ranks))
    }
}
