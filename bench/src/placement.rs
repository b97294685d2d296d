//! Choosing cores on a large machine that is nearly full.

use berth_topo::{Amount, Place, Pool, Request, Want};

use crate::measure::{thread_cpu_time, us};
use crate::table::{Row, Table, Target};
use crate::workspace::Workspace;
use crate::{Result, fake_worker};

/// Tasks of mixed widths come one after another, and tasks picked at random end until the next fits.
/// The time includes those ends, and the tries that failed.
pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let (mut pool, mut random) =
        (Pool::new(&fake_worker::machine("pack:24 numa:1 l3:1 core:8 pu:2")?), fastrand::Rng::with_seed(1));
    let (compact, numa, spread) = (Place::Compact, Place::Numa, Place::Spread);
    let kinds =
        [(1, compact), (1, compact), (2, compact), (4, compact), (16, compact), (4, numa), (4, spread)];
    let demands = kinds.map(|(cores, place)| {
        pool.demand(&Request { cores: Want::Exactly(Amount::units(cores)), place, ..Request::default() }).ok()
    });
    let (count, mut held, start) = (workspace.size(1_000_000), Vec::new(), thread_cpu_time()?);
    for _ in 0..count {
        let demand = demands[random.usize(..demands.len())].as_ref().ok_or("a request does not fit")?;
        let grant = loop {
            match pool.place(demand) {
                Some(grant) => break grant,
                None => pool.release(held.swap_remove(random.usize(..held.len()))),
            }
        };
        held.push(grant);
    }
    let each = us(thread_cpu_time()? - start) / count as f64;
    table.add(Row::new("One placement on 384 CPUs in 24 NUMA nodes", each, "µs").target(Target::AtMost(5.0)));
    Ok(())
}
