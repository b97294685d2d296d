//! `berth ids`

use std::collections::BTreeMap;

use berth_topo::ids::{Entry, IdMap, Kind, Mapping, OuterId};
use berth_topo::{CpuSet, GpuToken};
use clap::Args;
use serde_json::{Value, json};

use crate::error::{Error, Result, SUCCESS, TASK_FAILED};
use crate::global::Global;
use crate::options::Selection;
use crate::show::{self, Table};
use berth_client::Folder;
use berth_client::json::cpu_numbers;

#[derive(Args)]
pub struct Ids {
    /// One of the instance's nodes, counted from 0 [default: print the whole table]
    #[arg(requires_all = ["kind", "id"])]
    rank: Option<u32>,
    /// gpu, core or rank
    #[arg(value_name = "TYPE")]
    kind: Option<Kind>,
    /// As the instance counts them, from 0
    id: Option<u32>,
}

impl Ids {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut global.open()?;
        let map = map(folder)?;
        let not_nested =
            format!("the instance in {} is not nested, so it maps no ids", folder.path.display());
        let is_empty = map.entries().next().is_none();
        let Some(((rank, kind), id)) = self.rank.zip(self.kind).zip(self.id) else {
            match global.json {
                true => show::print(Value::from_iter(map.entries().map(object)))?,
                false if is_empty => show::note(&not_nested),
                false => Table::new(&["TYPE", "RANKS", "IDS", "OUTERMOST", "CPUS"])
                    .print(map.entries().map(row).collect())?,
            }
            return Ok(SUCCESS);
        };
        match map.query(rank, kind, id) {
            Ok(outer) if global.json => show::print(answer(outer))?,
            Ok(outer) => show::print(show::safe(outer.to_string()))?,
            Err(miss) => {
                show::error(&if is_empty { not_nested } else { miss.to_string() });
                return Ok(TASK_FAILED);
            }
        }
        Ok(SUCCESS)
    }
}

/// Its ranks are in the order of their outer ones. A worker that was started again keeps its rank.
fn map(folder: &mut Folder) -> Result<IdMap> {
    let workers = folder.workers(&[Selection::All])?;
    let nodes = workers.iter().filter_map(|worker| worker.record.profile.inventory.outer_node());
    let nodes: BTreeMap<_, _> = nodes
        .map(|node| ((node.rank, node.cores.first().and_then(|core| core.cpus.first())), node))
        .collect();
    IdMap::from_nodes(nodes.into_values()).map_err(|error| Error::System(error.to_string()))
}

fn answer(outer: OuterId) -> Value {
    match outer {
        OuterId::Rank(rank) => json!({"id": rank}),
        OuterId::Core(core) => json!({"id": core.index, "cpus": cpu_numbers(&core.cpus)}),
        OuterId::Gpu(token) => json!({"id": token.0}),
    }
}

fn object(Entry { ranks, mapping }: &Entry) -> Value {
    let outermost: Value = match mapping {
        Mapping::Ranks(outer) => json!({"first": outer.first, "last": outer.last}),
        Mapping::Cores(cores) => cores.iter().map(|core| answer(OuterId::Core(core))).collect(),
        Mapping::Gpus(gpus) => gpus.iter().map(|token| answer(OuterId::Gpu(token))).collect(),
    };
    json!({"type": mapping.kind().to_string(), "ranks": {"first": ranks.first, "last": ranks.last}, "outermost": outermost})
}

fn row(Entry { ranks, mapping }: &Entry) -> Vec<String> {
    let from_zero = |count: usize| if count > 1 { format!("0-{}", count - 1) } else { "0".into() };
    let [own, outer, cpus] = match mapping {
        Mapping::Ranks(outer) => [ranks.to_string(), outer.to_string(), String::new()],
        Mapping::Cores(cores) => {
            let indexes: berth_batch::resource_set::IdSet = cores.iter().map(|core| core.index).collect();
            let cpus: CpuSet = cores.iter().flat_map(|core| core.cpus.iter()).collect();
            [from_zero(cores.len()), indexes.to_string(), cpus.to_string()]
        }
        Mapping::Gpus(gpus) => [from_zero(gpus.len()), show::safe(GpuToken::comma_list(gpus)), String::new()],
    };
    vec![mapping.kind().to_string(), ranks.to_string(), own, outer, cpus]
}
