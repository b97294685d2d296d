//! Flux's resource sets: R version 1 (RFC 20), as `flux job info ID R` prints it.
//!
//! A set has 1 to 262,144 nodes, whose ranks fit 32 bits and whose core and GPU ids fit 16. Anything
//! larger is refused before it is expanded.

mod field;
mod idset;
mod parse;

use std::collections::HashMap;
use std::time::{SystemTime, UNIX_EPOCH};

pub use idset::IdSet;
use serde_json::{Value, json};

use crate::hosts::{self, MOST_HOSTS};

/// No node has more cores than CPUs, whose numbers have 16 bits. This makes walking a set cheap.
const HIGHEST_CORE_OR_GPU: u32 = u16::MAX as u32;

/// The precision of R's times.
const MICROSECONDS_PER_SECOND: f64 = 1e6;

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub rank: u32,
    /// Several ranks can be on one host.
    pub host: String,
    /// Logical indexes, not the OS's CPU numbers.
    pub cores: IdSet,
    pub gpus: IdSet,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ResourceSet {
    /// By ascending rank.
    nodes: Vec<Node>,
    start: Option<SystemTime>,
    expiration: Option<SystemTime>,
}

impl ResourceSet {
    /// An error names the line and column, or else the path and the character within its string.
    pub fn parse(text: &str) -> Result<Self, String> {
        parse::resource_set(text)
    }

    /// Takes the nodes in any order, and refuses what R cannot say.
    pub fn new(
        mut nodes: Vec<Node>,
        start: Option<SystemTime>,
        expiration: Option<SystemTime>,
    ) -> Result<Self, String> {
        if !(1..=MOST_HOSTS).contains(&nodes.len()) {
            return Err(format!("a resource set needs 1 to {MOST_HOSTS} ranks, but has {}", nodes.len()));
        }
        nodes.sort_by_key(|node| node.rank);
        if let Some(pair) = nodes.windows(2).find(|pair| pair[0].rank == pair[1].rank) {
            return Err(format!("rank {} is given twice", pair[0].rank));
        }
        for Node { rank, host, cores, gpus } in &nodes {
            if !hosts::is_listable(host) {
                return Err(format!("a host list cannot hold {host:?}, the name of rank {rank}"));
            }
            if cores.last().max(gpus.last()) > Some(HIGHEST_CORE_OR_GPU) {
                return Err(format!("rank {rank} has a core or GPU id above {HIGHEST_CORE_OR_GPU}"));
            }
        }
        if let (Some(start), Some(end)) = (start.map(unix_seconds), expiration.map(unix_seconds))
            && end <= start
        {
            return Err(format!("expiration ({end}) must be later than starttime ({start})"));
        }
        Ok(Self { nodes, start, expiration })
    }

    /// By ascending rank, and never empty.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// It may be in the past.
    pub fn expiration(&self) -> Option<SystemTime> {
        self.expiration
    }

    pub fn to_json(&self) -> Value {
        let names: Vec<&str> = self.nodes.iter().map(|node| node.host.as_str()).collect();
        json!({
            "version": 1,
            "execution": {
                "R_lite": self.r_lite(),
                "nodelist": [hosts::compress(&names)],
                "starttime": self.start.map_or(0.0, unix_seconds),
                "expiration": self.expiration.map_or(0.0, unix_seconds),
            },
        })
    }

    /// One entry for all ranks that have the same cores and GPUs, in the order of the lowest.
    fn r_lite(&self) -> Vec<Value> {
        let mut ranks_with: HashMap<_, Vec<u32>> = HashMap::new();
        for node in &self.nodes {
            ranks_with.entry((&node.cores, &node.gpus)).or_default().push(node.rank);
        }
        let mut groups = Vec::from_iter(ranks_with);
        groups.sort_by_key(|(_, ranks)| ranks[0]);
        let entries = groups.into_iter().map(|((cores, gpus), ranks)| {
            let mut children = json!({ "core": cores.to_string() });
            if !gpus.is_empty() {
                children["gpu"] = gpus.to_string().into();
            }
            json!({ "rank": IdSet::from_iter(ranks).to_string(), "children": children })
        });
        entries.collect()
    }
}

fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as f64 / MICROSECONDS_PER_SECOND
}
