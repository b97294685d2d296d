//! The places of a task's ranks.

use berth_core::gang::Layout;
use berth_topo::{GpuToken, MemoryPolicy, NodeId, Placement};
use serde_json::{Value, json};

use super::{Table, count, safe};
use crate::error::Result;
use berth_client::json::cpu_numbers;

/// Of more ranks, a table shows the first so many. JSON has all.
const ROWS: usize = 64;

pub fn tokens(gpus: &[GpuToken]) -> Value {
    gpus.iter().map(|gpu| gpu.0.as_str()).collect()
}

pub fn objects(layout: &Layout) -> Value {
    let object = |(rank, (host, placement)): (usize, (&str, &Placement))| {
        let nodes = Value::from_iter(placement.nodes.iter().map(|node| node.0));
        json!({"rank": rank, "host": host, "cpus": cpu_numbers(&placement.cpus()), "gpus": tokens(&placement.gpus), "numa": nodes})
    };
    layout.ranks().enumerate().map(object).collect()
}

/// For the columns CPUS, NUMA and GPUS.
pub fn cells(placement: &Placement) -> Vec<String> {
    let list = |nodes: &[NodeId]| nodes.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let nodes = match &placement.memory_policy {
        MemoryPolicy::Bind(nodes) => format!("{} (bound)", list(nodes)),
        _ => list(&placement.nodes),
    };
    vec![placement.cpus().to_string(), nodes, safe(GpuToken::comma_list(&placement.gpus))]
}

pub fn table(layout: &Layout) -> Result<()> {
    let row = |(rank, (host, placement)): (usize, (&str, &Placement))| {
        [vec![rank.to_string(), safe(host)], cells(placement)].concat()
    };
    Table::new(&["RANK", "HOST", "CPUS", "NUMA", "GPUS"])
        .print(layout.ranks().enumerate().take(ROWS).map(row).collect())?;
    match u64::from(layout.rank_count()).saturating_sub(ROWS as u64) {
        0 => Ok(()),
        more => super::print(format_args!("and {}, which --json has", count(more, "more rank"))),
    }
}
