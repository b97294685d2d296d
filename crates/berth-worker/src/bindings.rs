//! Where this node's tasks are bound, beside where they are meant to be.

use berth_core::job::Bind;
use berth_core::protocol::{BindingQuery, Bindings};
use berth_core::worker::Launch;
use berth_host::identity;
use berth_topo::affinity::{Host, Planned, Rank};
use berth_topo::{CpuSet, Placement};

use crate::node::Node;
use crate::observe;
use crate::task::Presence;

fn host(node: &Node, ranks: Vec<Rank>) -> Host {
    Host { name: identity::host(), topology: node.topology.clone(), ranks }
}

/// Adds to what was seen of each local rank. On a machine that is only described, the kernel's
/// masks are those of another, so the plan stands in for them.
fn with_plan(node: &Node, launch: &Launch, seen: impl IntoIterator<Item = Rank>) -> Vec<Rank> {
    let (first, placements) = match &launch.ranks {
        Some(ranks) => (ranks.seat.first_rank, &ranks.placements[..]),
        None => (0, std::slice::from_ref(&launch.placement)),
    };
    let (step, invocation) = (&launch.batch.step, launch.invocation());
    let label = Some(format!("task {}.{}", invocation.id.job, step.number(invocation.id.index)));
    let rank = |((seen, placement), number): ((Rank, &Placement), u32)| {
        let plan = Planned { cpus: placement.cpus(), gpus: placement.gpus.clone() };
        let seen =
            if node.binds { seen } else { Rank { cpus: plan.cpus.clone(), threads: Vec::new(), ..seen } };
        Rank { number, label: label.clone(), plan: (step.program.bind != Bind::None).then_some(plan), ..seen }
    };
    seen.into_iter().zip(placements).zip(first..).map(rank).collect()
}

/// From the masks that the local ranks have started with.
pub fn at_launch(node: &Node, launch: &Launch, masks: Vec<CpuSet>) -> Host {
    let placements =
        launch.ranks.as_ref().map_or(std::slice::from_ref(&launch.placement), |ranks| &ranks.placements);
    let seen = masks.into_iter().zip(placements).map(|(cpus, placement)| Rank {
        cpus,
        gpus: placement.gpus.clone(),
        ..Rank::default()
    });
    host(node, with_plan(node, launch, seen))
}

pub fn now(node: &Node, mut tasks: Vec<Presence>, query: &BindingQuery) -> Bindings {
    tasks.retain(|task| query.includes(task.launch.invocation().id));
    tasks.sort_by_key(|task| task.launch.invocation().id);
    let ranks = tasks.iter().flat_map(|task| {
        let by_rank = task.by_rank(node);
        let ranks = with_plan(
            node,
            &task.launch,
            by_rank.iter().map(|rank| observe::rank(rank, node.context.gpus.vendor)),
        );
        ranks.into_iter().zip(by_rank).filter(|(_, processes)| !processes.is_empty()).map(|(rank, _)| rank)
    });
    Bindings { serial: query.serial, host: host(node, ranks.collect()) }
}
