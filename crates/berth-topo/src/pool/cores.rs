//! Choosing cores. Each `take_*` adds to `holds`; on failure the caller gives those back.

use std::cmp::Reverse;

use super::layout::{Distance, Layout};
use super::units::{Hold, Units};
use crate::Amount;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Cores {
    units: Units,
    /// For each cell, how many cores nobody holds any part of.
    untouched: Vec<u64>,
}

impl Cores {
    pub fn new(layout: &Layout) -> Self {
        let untouched = layout.cells.iter().map(|cell| cell.cores.len() as u64).collect();
        Self { units: Units::new(layout.cores.len()), untouched }
    }

    pub fn free_in(&self, cells: &[usize]) -> u64 {
        cells.iter().map(|cell| self.untouched[*cell]).sum()
    }

    pub fn give_back(&mut self, layout: &Layout, holds: &[Hold]) {
        for hold in holds {
            self.units.give_back(&[*hold]);
            self.untouched[layout.cell_of_core[hold.unit]] += u64::from(self.units.is_untouched(hold.unit));
        }
    }

    /// The fewest NUMA nodes among `cells` that have `count` free cores.
    pub fn nodes_needed(&self, layout: &Layout, cells: &[usize], count: u64) -> Option<usize> {
        let nodes = cells.chunk_by(|a, b| layout.cells[*a].node == layout.cells[*b].node);
        let free = nodes.map(|node| self.free_in(node));
        // The usual case, which needs no sorting.
        if free.clone().any(|free| free >= count) {
            return Some(1);
        }
        let mut free: Vec<u64> = free.filter(|free| *free > 0).collect();
        free.sort_unstable_by_key(|free| Reverse(*free));
        let mut sum = 0;
        let last = free.iter().position(|free| {
            sum += free;
            sum >= count
        });
        last.map(|last| last + 1)
    }

    /// Takes `count` cores of `cells` in the fewest nodes and caches, and in one package if that
    /// costs no further node.
    pub fn take_compact(
        &mut self,
        layout: &Layout,
        cells: &[usize],
        count: u64,
        holds: &mut Vec<Hold>,
    ) -> Option<()> {
        let nodes = self.nodes_needed(layout, cells, count)?;
        let mut package = None;
        if nodes > 1 {
            let mut by_package = cells.to_vec();
            by_package.sort_by_key(|cell| layout.cells[*cell].package);
            package = by_package
                .chunk_by(|a, b| layout.cells[*a].package == layout.cells[*b].package)
                .filter(|package| self.nodes_needed(layout, package, count) == Some(nodes))
                .min_by_key(|package| (self.free_in(package), package[0]))
                .map(<[usize]>::to_vec);
        }
        self.pack(layout, package.as_deref().unwrap_or(cells), count, Level::Node, holds)
    }

    /// Best fit: the fullest group that is large enough, so that roomy ones stay whole for wide
    /// tasks. While none is large enough, all of the largest.
    fn pack(
        &mut self,
        layout: &Layout,
        cells: &[usize],
        mut count: u64,
        level: Level,
        holds: &mut Vec<Hold>,
    ) -> Option<()> {
        while count > 0 {
            let groups = || level.groups(layout, cells).map(|group| (group, self.free_in(group)));
            let splits_a_cache = |group: &[usize]| {
                level == Level::Node
                    && !Level::Cache.groups(layout, group).any(|cache| self.free_in(cache) >= count)
            };
            let fitting = groups()
                .filter(|(_, free)| *free >= count)
                .min_by_key(|(group, free)| (splits_a_cache(group), *free));
            let (group, free) = fitting.or_else(|| groups().min_by_key(|(_, free)| Reverse(*free)))?;
            let taken = Some(free.min(count)).filter(|taken| *taken > 0)?;
            match level {
                Level::Node => self.pack(layout, group, taken, Level::Cache, holds)?,
                Level::Cache => self.pack(layout, group, taken, Level::Cell, holds)?,
                Level::Cell => self.take_of_cell(layout, group[0], taken, holds),
            }
            count -= taken;
        }
        Some(())
    }

    fn take_of_cell(&mut self, layout: &Layout, cell: usize, count: u64, holds: &mut Vec<Hold>) {
        let goal = holds.len() + count as usize;
        for &core in &layout.cells[cell].cores {
            if holds.len() == goal {
                break;
            }
            if self.units.is_untouched(core) {
                holds.push(self.units.take(core, Amount::PARTS));
            }
        }
        self.untouched[cell] -= count;
    }

    /// Takes `count` cores as near to `anchor` as there are any.
    pub fn take_near(
        &mut self,
        layout: &Layout,
        anchor: &[usize],
        mut count: u64,
        holds: &mut Vec<Hold>,
    ) -> Option<()> {
        for distance in [Distance::Among, Distance::SameNode, Distance::SamePackage, Distance::Far] {
            let ring: Vec<usize> =
                (0..layout.cells.len()).filter(|cell| layout.distance(*cell, anchor) == distance).collect();
            let taken = self.free_in(&ring).min(count);
            if taken > 0 {
                self.take_compact(layout, &ring, taken, holds)?;
            }
            count -= taken;
            if count == 0 {
                return Some(());
            }
        }
        None
    }

    /// Takes each core where this task has the fewest so far, then where `cost` is lowest, then
    /// where most is free, so that small tasks also spread between them.
    pub fn take_spread(
        &mut self,
        layout: &Layout,
        cost: &dyn Fn(usize) -> u8,
        count: u64,
        holds: &mut Vec<Hold>,
    ) -> Option<()> {
        let all: Vec<usize> = (0..layout.cells.len()).collect();
        let mut taken = vec![0u64; all.len()];
        for _ in 0..count {
            let taken_in = |cells: &[usize]| cells.iter().map(|cell| taken[*cell]).sum::<u64>();
            let node = Level::Node.groups(layout, &all).filter(|node| self.free_in(node) > 0).min_by_key(
                |node| {
                    let package = layout.cells[node[0]].package;
                    let in_package: u64 =
                        all.iter().filter(|c| layout.cells[**c].package == package).map(|c| taken[*c]).sum();
                    (
                        taken_in(node),
                        in_package,
                        node.iter().map(|cell| cost(*cell)).min(),
                        Reverse(self.free_in(node)),
                    )
                },
            )?;
            let cell = *node
                .iter()
                .filter(|cell| self.untouched[**cell] > 0)
                .min_by_key(|cell| (taken[**cell], cost(**cell), Reverse(self.untouched[**cell])))?;
            taken[cell] += 1;
            self.take_of_cell(layout, cell, 1, holds);
        }
        Some(())
    }

    /// The nearest and fullest core that is shared already and has room for `parts`.
    pub fn shared_with_room(
        &self,
        layout: &Layout,
        anchor: &[usize],
        parts: u64,
    ) -> Option<(Distance, usize)> {
        let shared = self.units.with_room(parts).filter(|core| !self.units.is_untouched(*core));
        let rated = shared.map(|core| {
            (layout.distance(layout.cell_of_core[core], anchor), self.units.free_parts(core), core)
        });
        rated.min().map(|(distance, _, core)| (distance, core))
    }

    pub fn take_share(&mut self, core: usize, parts: u64) -> Hold {
        self.units.take(core, parts)
    }

    /// Turns a hold on a whole core into one on a share of it.
    pub fn shrink(&mut self, hold: &mut Hold, parts: u64) {
        self.units.give_back(&[Hold { unit: hold.unit, parts: hold.parts - parts }]);
        hold.parts = parts;
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Level {
    Node,
    Cache,
    Cell,
}

impl Level {
    fn groups<'a>(self, layout: &Layout, cells: &'a [usize]) -> impl Iterator<Item = &'a [usize]> {
        cells.chunk_by(move |a, b| match self {
            Self::Node => layout.cells[*a].node == layout.cells[*b].node,
            Self::Cache => layout.cells[*a].cache == layout.cells[*b].cache,
            Self::Cell => false,
        })
    }
}
