//! The free part of a machine, and the rules by which tasks are placed in it.

mod cores;
mod gpus;
mod layout;
mod ranks;
mod units;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use self::cores::Cores;
use self::layout::{Distance, Layout, preferred};
use self::units::{Hold, Units};
use crate::{Amount, Machine, MemoryPolicy, NodeId, Place, Placement, Request, Resources, Shortfall, Supply};

/// A request, worked out for one machine. Make it once for all tasks that ask the same.
#[derive(Clone, Debug)]
pub struct Demand {
    pub need: Resources,
    place: Place,
    /// How well it is placed on the idle machine, which is what [`Place::Numa`] waits for.
    ideal: Option<Quality>,
}

#[derive(Clone, Copy, Debug)]
struct Quality {
    nodes: usize,
    cores_far_from_gpus: usize,
}

/// A placement that is held until it goes back through [`Pool::release`].
#[derive(Debug)]
#[must_use]
pub struct Grant {
    pub placement: Placement,
    pub need: Resources,
    holds: Holds,
}

#[derive(Debug, Default)]
struct Holds {
    cores: Vec<Hold>,
    gpus: Vec<Hold>,
    items: BTreeMap<String, Vec<Hold>>,
    bound_memory: Vec<(NodeId, u64)>,
}

#[derive(Clone, Debug, PartialEq)]
struct Free {
    total: Resources,
    cores: Cores,
    gpus: Units,
    items: BTreeMap<String, Units>,
    /// What tasks that are bound to a node have not asked for. Others can take memory anywhere.
    node_memory_bytes: BTreeMap<NodeId, u64>,
}

#[derive(Debug)]
pub struct Pool {
    layout: Layout,
    item_names: BTreeMap<String, Vec<String>>,
    idle: Free,
    free: Free,
    withheld_bytes: u64,
}

impl Pool {
    pub fn new(machine: &Machine) -> Self {
        let layout = Layout::new(machine);
        let named = machine.supplies.iter().filter_map(|(name, supply)| match supply {
            Supply::Items(items) => Some((name.clone(), preferred(items.clone(), machine.prefer))),
            Supply::Amount(_) => None,
        });
        let item_names: BTreeMap<String, Vec<String>> = named.collect();
        let idle = Free {
            total: machine.capacity(),
            cores: Cores::new(&layout),
            gpus: Units::new(layout.gpus.len()),
            items: item_names.iter().map(|(name, items)| (name.clone(), Units::new(items.len()))).collect(),
            node_memory_bytes: machine
                .topology
                .memory_nodes()
                .iter()
                .map(|node| (node.id, node.memory_bytes))
                .collect(),
        };
        Self { layout, item_names, free: idle.clone(), idle, withheld_bytes: 0 }
    }

    pub fn capacity(&self) -> &Resources {
        &self.idle.total
    }

    pub fn free(&self) -> &Resources {
        &self.free.total
    }

    /// What is free of the fullest of its GPUs.
    pub fn spare_gpu_share(&self, grant: &Grant) -> Amount {
        Amount(grant.holds.gpus.iter().map(|hold| self.free.gpus.free_parts(hold.unit)).min().unwrap_or(0))
    }

    pub fn is_idle(&self) -> bool {
        self.free == self.idle
    }

    /// Counts this much memory as taken, or all that is free, until the next call.
    pub fn withhold_memory(&mut self, bytes: u64) {
        let unreserved_bytes = self.free.total.memory_bytes + self.withheld_bytes;
        self.withheld_bytes = bytes.min(unreserved_bytes);
        self.free.total.memory_bytes = unreserved_bytes - self.withheld_bytes;
    }

    /// A demand that this returns can always be placed once the machine is idle.
    pub fn demand(&self, request: &Request) -> Result<Demand, Shortfall> {
        let mut demand =
            Demand { need: request.resolve(self.capacity())?, place: request.place, ideal: None };
        if request.place == Place::Numa {
            let mut trial = Attempt {
                layout: &self.layout,
                idle: &self.idle,
                free: &mut self.idle.clone(),
                holds: Holds::default(),
            };
            demand.ideal = trial.take(&demand);
        }
        Ok(demand)
    }

    /// Places a task, unless it has to wait.
    pub fn place(&mut self, demand: &Demand) -> Option<Grant> {
        if self.free.total.lacks(&demand.need).is_some() {
            return None;
        }
        let mut attempt =
            Attempt { layout: &self.layout, idle: &self.idle, free: &mut self.free, holds: Holds::default() };
        let quality = attempt.take(demand);
        let mut holds = attempt.holds;
        let good_enough = |quality: Quality| {
            demand.ideal.is_none_or(|ideal| {
                quality.nodes <= ideal.nodes && quality.cores_far_from_gpus <= ideal.cores_far_from_gpus
            })
        };
        if !quality.is_some_and(good_enough) {
            self.give_back(&holds);
            return None;
        }
        self.free.total.subtract(&demand.need, 1);
        Some(Grant { placement: self.describe(&mut holds, demand), need: demand.need.clone(), holds })
    }

    pub fn release(&mut self, grant: Grant) {
        self.give_back(&grant.holds);
        self.free.total.add(&grant.need);
    }

    fn give_back(&mut self, holds: &Holds) {
        self.free.cores.give_back(&self.layout, &holds.cores);
        self.free.gpus.give_back(&holds.gpus);
        for (name, holds) in &holds.items {
            self.free.items.get_mut(name).into_iter().for_each(|units| units.give_back(holds));
        }
        for (node, bytes) in &holds.bound_memory {
            *self.free.node_memory_bytes.entry(*node).or_default() += bytes;
        }
    }

    fn describe(&self, holds: &mut Holds, demand: &Demand) -> Placement {
        let Layout { prefer, cores, gpus, .. } = &self.layout;
        holds.cores.sort_unstable_by_key(|hold| hold.unit);
        holds.gpus.sort_unstable_by_key(|hold| hold.unit);
        let nodes = nodes_of(&self.layout, &holds.cores);
        let memory = &self.idle.node_memory_bytes;
        let mut bound: Vec<NodeId> = holds.bound_memory.iter().map(|(node, _)| *node).collect();
        bound.sort_unstable();
        let memory_policy = match nodes[..] {
            _ if !bound.is_empty() => MemoryPolicy::Bind(bound),
            [node] if memory.len() > 1 && memory.contains_key(&node) => MemoryPolicy::Prefer(node),
            _ => MemoryPolicy::Inherit,
        };
        let custom = demand.need.custom.iter().map(|(name, amount)| {
            let items = holds
                .items
                .get(name)
                .into_iter()
                .flatten()
                .map(|hold| self.item_names[name][hold.unit].clone());
            (name.clone(), (*amount, items.collect()))
        });
        Placement {
            cores: preferred(holds.cores.iter().map(|hold| cores[hold.unit].cpus.clone()).collect(), *prefer),
            gpus: preferred(holds.gpus.iter().map(|hold| gpus[hold.unit].token.clone()).collect(), *prefer),
            nodes,
            memory_policy,
            custom: custom.collect(),
            memory_bytes: demand.need.memory_bytes,
        }
    }
}

fn nodes_of(layout: &Layout, cores: &[Hold]) -> Vec<NodeId> {
    let mut nodes: Vec<NodeId> = cores.iter().map(|hold| layout.cores[hold.unit].node).collect();
    nodes.sort_unstable();
    nodes.dedup();
    nodes
}

/// One try at a placement. It takes as it goes; what it holds is given back if it fails.
struct Attempt<'a> {
    layout: &'a Layout,
    idle: &'a Free,
    free: &'a mut Free,
    holds: Holds,
}

impl Attempt<'_> {
    fn take(&mut self, demand: &Demand) -> Option<Quality> {
        let Demand { need, place, .. } = demand;
        for (name, amount) in &need.custom {
            if let Some(units) = self.free.items.get_mut(name) {
                units.take_any(*amount, self.holds.items.entry(name.clone()).or_default())?;
            }
        }
        for (gpu, parts) in
            gpus::choose(self.layout, &self.free.gpus, &self.free.cores, need.gpus, need.cores, *place)?
        {
            self.holds.gpus.push(self.free.gpus.take(gpu, parts));
        }
        let anchors: Vec<&[usize]> = self
            .holds
            .gpus
            .iter()
            .map(|hold| &self.layout.gpus[hold.unit].anchor[..])
            .filter(|anchor| !anchor.is_empty())
            .collect();
        let by_gpus = anchors.concat();

        if anchors.is_empty() {
            self.take_cores_anywhere(need.cores.whole(), demand)?;
        } else {
            self.take_cores_by_gpus(need.cores.whole(), &anchors, &by_gpus)?;
        }
        if need.cores.fraction() > 0 {
            self.take_share_of_core(demand, &by_gpus)?;
        }

        let mut nodes = nodes_of(self.layout, &self.holds.cores);
        if *place == Place::Numa {
            self.bind_memory(need.memory_bytes, &mut nodes)?;
        }
        let far = |hold: &&Hold| {
            self.layout.distance(self.layout.cell_of_core[hold.unit], &by_gpus) != Distance::Among
        };
        Some(Quality { nodes: nodes.len(), cores_far_from_gpus: self.holds.cores.iter().filter(far).count() })
    }

    /// Each GPU gets an equal part of the cores beside it. What one cannot get there comes from
    /// beside the task's other GPUs, or else from as near as possible.
    fn take_cores_by_gpus(&mut self, count: u64, anchors: &[&[usize]], by_gpus: &[usize]) -> Option<()> {
        let mut missing = count;
        for (done, anchor) in anchors.iter().enumerate() {
            let part = missing.div_ceil((anchors.len() - done) as u64).min(self.free.cores.free_in(anchor));
            self.free.cores.take_near(self.layout, anchor, part, &mut self.holds.cores)?;
            missing -= part;
        }
        self.free.cores.take_near(self.layout, by_gpus, missing, &mut self.holds.cores)
    }

    /// Cores that are beside no GPU go first, then those whose GPUs are all busy.
    fn take_cores_anywhere(&mut self, count: u64, demand: &Demand) -> Option<()> {
        if count == 0 {
            return Some(());
        }
        let (layout, Free { cores, gpus, node_memory_bytes, .. }) = (self.layout, &mut *self.free);
        let cost = |cell: usize| match &layout.cells[cell].near_gpus[..] {
            [] => 0,
            near if near.iter().all(|gpu| gpus.free_parts(*gpu) == 0) => 1,
            _ => 2,
        };
        if demand.place == Place::Spread {
            return cores.take_spread(layout, &cost, count, &mut self.holds.cores);
        }
        let mut usable: Vec<usize> = (0..layout.cells.len()).collect();
        let mut most_nodes = usize::MAX;
        if demand.place == Place::Numa {
            usable.retain(|cell| {
                let node = &layout.cells[*cell].node;
                node_memory_bytes.get(node).is_none_or(|free| {
                    *free >= demand.need.memory_bytes.min(self.idle.node_memory_bytes[node])
                })
            });
            most_nodes = cores.nodes_needed(layout, &usable, count)?;
        }
        let tiers =
            (0..=2).map(|tier| usable.iter().copied().filter(|cell| cost(*cell) <= tier).collect::<Vec<_>>());
        let cells = tiers.into_iter().find(|cells| {
            cores.nodes_needed(layout, cells, count).is_some_and(|nodes| nodes <= most_nodes)
        })?;
        cores.take_compact(layout, &cells, count, &mut self.holds.cores)
    }

    /// Shares fill cores that are shared already, unless a fresh core is nearer.
    fn take_share_of_core(&mut self, demand: &Demand, by_gpus: &[usize]) -> Option<()> {
        let (layout, parts) = (self.layout, demand.need.cores.fraction());
        let own_cells: Vec<usize> =
            self.holds.cores.iter().map(|hold| layout.cell_of_core[hold.unit]).collect();
        let anchor = if by_gpus.is_empty() { &own_cells } else { by_gpus };
        let with_fresh = (0..layout.cells.len()).filter(|cell| self.free.cores.free_in(&[*cell]) > 0);
        let nearest_fresh = with_fresh.map(|cell| layout.distance(cell, anchor)).min();
        match self.free.cores.shared_with_room(layout, anchor, parts) {
            Some((distance, core)) if nearest_fresh.is_none_or(|fresh| distance <= fresh) => {
                self.holds.cores.push(self.free.cores.take_share(core, parts));
            }
            _ => {
                match anchor {
                    [] => self.take_cores_anywhere(1, demand)?,
                    _ => self.free.cores.take_near(layout, anchor, 1, &mut self.holds.cores)?,
                }
                self.free.cores.shrink(self.holds.cores.last_mut()?, parts);
            }
        }
        Some(())
    }

    /// Binds to the cores' nodes, and to further ones if those are too small for the request.
    fn bind_memory(&mut self, bytes: u64, nodes: &mut Vec<NodeId>) -> Option<()> {
        let package =
            |node: &NodeId| self.layout.cells.iter().find(|cell| cell.node == *node).map(|cell| cell.package);
        let home = nodes.first().and_then(package);
        let mut candidates: Vec<(&NodeId, &mut u64)> = self.free.node_memory_bytes.iter_mut().collect();
        candidates
            .sort_by_key(|(node, free)| (!nodes.contains(node), package(node) != home, Reverse(**free)));
        let mut missing = bytes;
        for (node, free) in candidates {
            let taken = missing.min(*free);
            if !nodes.contains(node) {
                if taken == 0 {
                    continue;
                }
                nodes.push(*node);
            }
            *free -= taken;
            missing -= taken;
            self.holds.bound_memory.push((*node, taken));
        }
        (missing == 0).then_some(())
    }
}
