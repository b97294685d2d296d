//! A large simulated cluster with jobs of mixed widths.

use std::time::Duration;

use berth_core::State;
use berth_core::job::Plan;
use berth_topo::{Amount, Request, Want};

use crate::Result;
use crate::fake_worker::{self, FakeWorker};
use crate::measure::ms;
use crate::simulation::{Simulation, StoredJob};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::Workspace;

const SHAPE: &str = "pack:2 numa:4(memory=64GiB) core:16 pu:1";
const CORES: u64 = 128;
/// Workers do not all start in one instant, so neither do their pings come in one.
const JOINING: Duration = Duration::from_secs(5);

/// A job: cores, GiB, priority, mean seconds, and tasks for each worker.
type Kind = (u64, u64, i32, u64, u64);

/// All submitted at once, in this order.
const MIX: [Kind; 8] = [
    (64, 128, 1, 30, 2),
    (4, 8, 0, 12, 80),
    (16, 64, 0, 60, 8),
    (CORES, 0, 0, 20, 1),
    (24, 48, 0, 24, 10),
    (8, 32, 0, 18, 30),
    (2, 4, 0, 40, 60),
    (1, 2, 0, 30, 200),
];

pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let workers = workspace.size(10_000);
    let (tenth, whole) = (run(workers / 10, &MIX)?, run(workers, &MIX)?);
    let what = format!(
        "Simulated, {} workers × {CORES} cores, mixed requests: cores busy while work waits",
        grouped(workers)
    );
    table.add(Row::new(what, whole.0, "%").target(Target::AtLeast(98.0)).tenth(tenth.0));
    table.add(
        Row::new("… the longest scheduling step", whole.1, "ms").target(Target::AtMost(50.0)).tenth(tenth.1),
    );
    // Shows what is owed to nodes that must drain.
    let narrower: Vec<Kind> = MIX.into_iter().filter(|(cores, ..)| *cores < CORES).collect();
    let what =
        format!("… cores busy without the job that needs whole nodes, on {} workers", grouped(workers / 10));
    table.add(Row::new(what, run(workers / 10, &narrower)?.0, "%"));
    Ok(())
}

/// Gives the percentage of cores that were busy from the submission until the last task started,
/// and the milliseconds of the longest step.
fn run(count: u64, mix: &[Kind]) -> Result<(f64, f64)> {
    let (machine, epoch) = (fake_worker::machine(SHAPE)?, Simulation::epoch());
    let workers = (1..=count).map(|token| FakeWorker::new(&machine, token, epoch)).collect();
    let mut cluster = Simulation::new(epoch, workers, JOINING);
    while cluster.server.workers().count() < cluster.workers.len() {
        cluster.advance()?;
    }
    for &(cores, gib, priority, seconds, tasks) in mix {
        let request = Request {
            cores: Want::Exactly(Amount::units(cores)),
            memory_bytes: Want::Exactly(gib << 30),
            ..Request::default()
        };
        let plan = Plan { requests: vec![request], priority, ..Plan::new(0..tasks * count) };
        cluster.submit(StoredJob::of(fake_worker::step(plan, seconds * 1000)))?;
    }
    let (mut busy, mut all) = (0, 0);
    while cluster.server.counts()[State::Waiting] > 0 {
        cluster.advance()?;
        (busy, all) = (busy + cluster.busy_cores, all + count * CORES);
    }
    while cluster.server.counts().unfinished() > 0 {
        cluster.advance()?;
    }
    Ok((100.0 * busy as f64 / all as f64, ms(cluster.longest_step)))
}
