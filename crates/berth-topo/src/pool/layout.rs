//! The part of a pool that never changes: which cores are alike, and which lie by which GPU.

use crate::{Core, GpuToken, Machine, NodeId, Prefer};

/// Cores that no placement can tell apart. Choosing among cells and not cores keeps large
/// machines cheap.
#[derive(Debug)]
pub(super) struct Cell {
    pub cores: Vec<usize>,
    pub package: u32,
    pub node: NodeId,
    pub cache: u32,
    pub near_gpus: Vec<usize>,
}

/// How far a cell is from a set of others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Distance {
    Among,
    SameNode,
    SamePackage,
    Far,
}

#[derive(Debug)]
pub(super) struct GpuSite {
    pub token: GpuToken,
    /// Its near cells; none if it is equally near to all, or nothing says.
    pub cells: Vec<usize>,
    /// Cells that stand in for those when we may use none of its near cores.
    pub anchor: Vec<usize>,
}

/// Cores, cells and GPUs are all in the order of preference, so ties go to the lowest index.
#[derive(Debug)]
pub(super) struct Layout {
    pub prefer: Prefer,
    pub cores: Vec<Core>,
    pub cell_of_core: Vec<usize>,
    /// The cells of a node are next to each other, and within it those of a cache.
    pub cells: Vec<Cell>,
    pub gpus: Vec<GpuSite>,
}

impl Layout {
    pub fn new(machine: &Machine) -> Self {
        let cores = preferred(machine.cores(), machine.prefer);
        let devices = preferred(machine.topology.gpus.devices.clone(), machine.prefer);
        let is_local: Vec<bool> = devices
            .iter()
            .map(|gpu| !cores.iter().all(|core| gpu.near_cpus.intersects(&core.cpus)))
            .collect();

        let mut cells: Vec<Cell> = Vec::new();
        for (index, core) in cores.iter().enumerate() {
            let near = |gpu: &usize| is_local[*gpu] && devices[*gpu].near_cpus.intersects(&core.cpus);
            let near_gpus: Vec<usize> = (0..devices.len()).filter(near).collect();
            let Core { package, node, cache, .. } = *core;
            let alike = |cell: &&mut Cell| {
                (cell.package, cell.node, cell.cache, &cell.near_gpus) == (package, node, cache, &near_gpus)
            };
            match cells.iter_mut().rev().find(alike) {
                Some(cell) => cell.cores.push(index),
                None => cells.push(Cell { cores: vec![index], package, node, cache, near_gpus }),
            }
        }
        cells.sort_by_cached_key(|cell| {
            let first_of_node = cores.iter().position(|core| core.node == cell.node);
            (first_of_node, cores.iter().position(|core| core.cache == cell.cache))
        });
        let mut cell_of_core = vec![0; cores.len()];
        for (index, cell) in cells.iter().enumerate() {
            cell.cores.iter().for_each(|core| cell_of_core[*core] = index);
        }

        let cells_where =
            |test: &dyn Fn(&Cell) -> bool| (0..cells.len()).filter(|c| test(&cells[*c])).collect::<Vec<_>>();
        let site = |(index, gpu): (usize, crate::Gpu)| {
            let near = cells_where(&|cell| cell.near_gpus.contains(&index));
            let home = machine.topology.cores.iter().find(|core| gpu.near_cpus.intersects(&core.cpus));
            let anchor = match home {
                Some(home) if near.is_empty() && is_local[index] => {
                    cells_where(&|cell| cell.package == home.package)
                }
                _ => near.clone(),
            };
            GpuSite { token: gpu.token, cells: near, anchor }
        };
        let gpus = devices.into_iter().enumerate().map(site).collect();
        Self { prefer: machine.prefer, cores, cell_of_core, cells, gpus }
    }

    pub fn distance(&self, cell: usize, from: &[usize]) -> Distance {
        let to = &self.cells[cell];
        let distance = |other: &usize| match &self.cells[*other] {
            _ if *other == cell => Distance::Among,
            other if other.node == to.node => Distance::SameNode,
            other if other.package == to.package => Distance::SamePackage,
            _ => Distance::Far,
        };
        from.iter().map(distance).min().unwrap_or(Distance::Among)
    }
}

/// Turns hardware order into the order of preference, and back.
pub(super) fn preferred<T>(mut items: Vec<T>, prefer: Prefer) -> Vec<T> {
    if prefer == Prefer::High {
        items.reverse();
    }
    items
}
