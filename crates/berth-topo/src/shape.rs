//! How many ranks a task has, and how they may be divided among nodes.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::request::{MAX_RANKS, Request};

/// Each rank needs the task's [`crate::Request`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Shape {
    #[n(0)]
    pub ranks: u32,
    /// So many on each node, and the rest on the last.
    #[n(1)]
    pub per_node: Option<u32>,
    /// Always set where `per_node` is.
    #[n(2)]
    pub nodes: Option<u32>,
}

impl Shape {
    /// From `--ranks`, `--ranks-per-node` and `--nodes`. With none of them, a task has no ranks.
    pub fn new(
        ranks: Option<u32>,
        per_node: Option<u32>,
        nodes: Option<u32>,
    ) -> Result<Option<Self>, String> {
        if ranks.or(per_node).or(nodes).is_none() {
            return Ok(None);
        }
        let ranks = ranks.unwrap_or(per_node.unwrap_or(1).saturating_mul(nodes.unwrap_or(1)));
        let implied = per_node.map(|per_node| ranks.div_ceil(per_node.max(1)));
        let shape = Self { ranks, per_node, nodes: implied.or(nodes) };
        match (nodes, per_node) {
            _ if ranks > MAX_RANKS => Err(format!("a task can have at most {MAX_RANKS} ranks")),
            (Some(nodes), Some(per_node)) if implied != Some(nodes) => Err(format!(
                "--ranks {ranks} with --ranks-per-node {per_node} takes {}, which is not --nodes {nodes}",
                counted(implied.unwrap_or(0), "node")
            )),
            (Some(nodes), _) if nodes > ranks => {
                Err(format!("--nodes {nodes} is more than --ranks {ranks}, and every node needs a rank"))
            }
            _ if !shape.is_sound() => Err("a task needs at least one rank and one node".into()),
            _ => Ok(Some(shape)),
        }
    }

    /// Whether one that was decoded is as [`Self::new`] would have made it.
    pub fn is_sound(&self) -> bool {
        (1..=MAX_RANKS).contains(&self.ranks)
            && self.nodes.is_none_or(|nodes| (1..=self.ranks).contains(&nodes))
            && self.per_node.is_none_or(|each| each > 0 && self.nodes == Some(self.ranks.div_ceil(each)))
    }

    /// The ranks on each node, most first, where the number of nodes is given.
    pub fn fixed_split(&self) -> Option<Vec<u32>> {
        let (ranks, nodes) = (self.ranks, self.nodes?);
        let each = self.per_node.unwrap_or(ranks.div_ceil(nodes));
        Some(match ranks.div_ceil(each) == nodes {
            true => self.in_blocks(each),
            false => (0..nodes).map(|node| ranks / nodes + u32::from(node < ranks % nodes)).collect(),
        })
    }

    fn in_blocks(&self, each: u32) -> Vec<u32> {
        (0..self.ranks).step_by(each as usize).map(|first| each.min(self.ranks - first)).collect()
    }

    /// Divides the ranks among the fewest of these nodes, with the same number on all but the last:
    /// most programs run best so, and some launchers can do nothing else. `rooms` has the ranks that
    /// each node can take, most first, and the result is in the same order.
    pub fn split_evenly(&self, rooms: &[u32]) -> Option<Vec<u32>> {
        if let Some(split) = self.fixed_split() {
            return Some(split).filter(|split| {
                split.len() <= rooms.len() && split.iter().zip(rooms).all(|(ranks, room)| ranks <= room)
            });
        }
        let (mut each, mut nodes) = (self.ranks, 0);
        // The nodes before the last must all hold `each`, and the last the rest.
        for (&room, before) in rooms.iter().zip(0..) {
            if self.ranks.saturating_sub(each.saturating_mul(before)) <= room {
                nodes = before + 1;
                break;
            }
            each = each.min(room);
        }
        let fewest_each = self.ranks.checked_sub(*rooms.get((nodes as usize).checked_sub(1)?)?);
        let each = fewest_each.unwrap_or(0).div_ceil((nodes - 1).max(1)).max(self.ranks.div_ceil(nodes));
        Some(self.in_blocks(if nodes == 1 { self.ranks } else { each }))
    }

    /// As [`Self::split_evenly`], or else unevenly if that is the only way on unlike nodes.
    pub fn split(&self, rooms: &[u32]) -> Option<Vec<u32>> {
        self.split_evenly(rooms).or_else(|| {
            let rooms = rooms.get(..self.nodes.map_or(rooms.len(), |nodes| nodes as usize))?;
            let (mut left, mut split) = (self.ranks, Vec::new());
            for (room, done) in rooms.iter().zip(1..).filter(|_| self.per_node.is_none()) {
                let kept = self.nodes.map_or(0, |nodes| nodes - done);
                split.extend(Some((left - kept).min(*room)).filter(|ranks| *ranks > 0));
                left -= (left - kept).min(*room);
            }
            (left == 0 && self.nodes.is_none_or(|nodes| split.len() == nodes as usize)).then_some(split)
        })
    }

    /// How many nodes it takes where each has room for so many ranks.
    pub fn nodes_needed(&self, room: u32) -> Option<u32> {
        match self.fixed_split() {
            Some(split) => (split[0] <= room).then_some(split.len() as u32),
            None => (room > 0).then(|| self.ranks.div_ceil(room)),
        }
    }
}

impl Shape {
    /// Completes "tasks ask for …" if no group of nodes could ever hold the task. In each group, which
    /// is one allocation, every node has room for so many ranks.
    pub fn misfit(&self, each_rank: &Request, groups: impl IntoIterator<Item = Vec<u32>>) -> Option<String> {
        let mut largest: Vec<u32> = Vec::new();
        for mut rooms in groups {
            rooms.retain(|room| *room > 0);
            rooms.sort_unstable_by_key(|room| std::cmp::Reverse(*room));
            if self.split(&rooms).is_some() {
                return None;
            }
            let size = |rooms: &[u32]| {
                (self.nodes.map(|_| rooms.len()), rooms.iter().map(|room| u64::from(*room)).sum::<u64>())
            };
            if size(&rooms) > size(&largest) {
                largest = rooms;
            }
        }
        let (nodes, room) = (largest.len() as u32, largest.first().copied().unwrap_or(0));
        let short = match self.nodes {
            Some(wanted) if wanted > nodes && nodes == 1 => "there is only 1 node".into(),
            Some(wanted) if wanted > nodes => format!("there are only {nodes} nodes"),
            Some(_) if self.nodes_needed(room).is_none() => {
                format!("a node holds at most {}", counted(room, "such rank"))
            }
            _ => {
                let usable = &largest[..self.nodes.unwrap_or(nodes) as usize];
                let total = usable.iter().map(|room| self.per_node.unwrap_or(u32::MAX).min(*room)).sum();
                format!(
                    "there is room for only {} on {}",
                    counted(total, "such rank"),
                    counted(usable.len() as u32, "node")
                )
            }
        };
        Some(format!("{self}, each with {each_rank}, but {short}"))
    }
}

fn counted(count: u32, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// As in "8 ranks on 2 nodes".
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&counted(self.ranks, "rank"))?;
        self.nodes.map_or(Ok(()), |nodes| write!(f, " on {}", counted(nodes, "node")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(ranks: u32, per_node: Option<u32>, nodes: Option<u32>, rooms: &[u32]) -> Option<Vec<u32>> {
        Shape::new(Some(ranks), per_node, nodes).unwrap().unwrap().split(rooms)
    }

    #[test]
    fn ranks_go_evenly_to_the_fewest_nodes() {
        assert_eq!(split(6, None, None, &[8, 8]), Some(vec![6]));
        assert_eq!(split(10, None, None, &[8, 8, 8]), Some(vec![5, 5]));
        assert_eq!(split(10, None, None, &[8, 3, 3]), Some(vec![7, 3]));
        assert_eq!(split(8, None, None, &[4, 2, 2]), Some(vec![4, 2, 2]));
        assert_eq!(split(10, Some(4), None, &[8, 8, 8]), Some(vec![4, 4, 2]));
        assert_eq!(split(5, None, Some(4), &[8, 8, 8, 8]), Some(vec![2, 1, 1, 1]));
        assert_eq!(split(6, None, Some(2), &[8, 1]), Some(vec![5, 1]));
        assert_eq!(split(6, Some(3), None, &[8, 1]), None);
    }

    #[test]
    fn a_split_is_found_whenever_there_is_room_and_never_passes_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut rooms: Vec<u32> = (0..random.u8(0..6)).map(|_| random.u32(0..7)).collect();
            rooms.sort_by_key(|room| std::cmp::Reverse(*room));
            let ranks = random.u32(1..16);
            let nodes = random.bool().then(|| random.u32(1..=ranks.min(5)));
            let usable = &rooms[..nodes.map_or(rooms.len(), |nodes| rooms.len().min(nodes as usize))];
            let has_nodes = usable.iter().filter(|room| **room > 0).count() as u32 >= nodes.unwrap_or(1);
            let found = split(ranks, None, nodes, &rooms);
            assert_eq!(
                found.is_some(),
                has_nodes && usable.iter().sum::<u32>() >= ranks,
                "{ranks} {rooms:?}"
            );
            if let Some(found) = found {
                assert_eq!(found.iter().sum::<u32>(), ranks);
                assert!(
                    found.len() <= rooms.len() && nodes.is_none_or(|nodes| found.len() == nodes as usize)
                );
                assert!(found.iter().zip(&rooms).all(|(ranks, room)| (1..=*room).contains(ranks)));
            }
        }
    }
}
