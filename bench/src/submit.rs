//! What it costs to hand work to a server.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use berth_core::job::Plan;
use berth_wire::api::{Request, Response};

use crate::hyperqueue::HyperQueue;
use crate::measure::{Spread, memory, ms};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::Workspace;
use crate::{Result, fake_worker};

const REPEATS: usize = 101;

pub fn array(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let measure = |count: u64| -> Result<(f64, f64)> {
        let server = workspace.server()?;
        let time = server.run(&format!("submit --array 1-{count} -- /bin/true"))?;
        Ok((ms(time), memory(server.pid()?)?.peak))
    };
    let count = workspace.size(100_000_000);
    let (tenth, whole) = (measure(count / 10)?, measure(count)?);
    let what = format!("Submit an array of {} tasks", grouped(count));
    table.add(Row::new(what, whole.0, "ms").target(Target::AtMost(100.0)).tenth(tenth.0));
    table.add(
        Row::new("… the server's peak memory", whole.1, "MiB").target(Target::AtMost(50.0)).tenth(tenth.1),
    );
    if let Some(hq) = HyperQueue::without_worker(workspace)? {
        let once = (0..REPEATS).map(|_| hq.run("submit -- /bin/true").map(ms)).collect::<Result<Spread>>()?;
        table.add(Row::new("HyperQueue: `submit` of one task", once.median, "ms"));
        let time = hq.run(&format!("submit --array 1-{} -- /bin/true", count / 100))?;
        table.add(Row::new(format!("… of an array of {}", grouped(count / 100)), ms(time), "ms"));
        table.add(Row::new("… the server's peak memory", memory(hq.pid())?.peak, "MiB"));
    }
    Ok(())
}

/// The jobs that are there all wait, behind tasks that fill a real worker.
pub fn among_many(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let server = workspace.server()?;
    server.run("worker start --detach")?;
    server.run("submit --cores all -- sleep 1000000")?;
    let mut job = fake_worker::job();
    job.environment =
        std::env::vars_os().map(|(name, value)| (name.into_vec().into(), value.into_vec().into())).collect();
    let (request, mut client) =
        (Request::Submit(Box::new(job), vec![fake_worker::step(Plan::new(0..1), 0)]), server.client()?);
    let mut after_adding = |jobs: u64| -> Result<f64> {
        for _ in 0..jobs {
            if let refusal @ (Response::Refused(_) | Response::Failed(_)) = client.call(&request)? {
                return Err(format!("the server says {refusal:?}").into());
            }
        }
        Ok((0..REPEATS)
            .map(|_| server.run("submit -- /bin/true").map(ms))
            .collect::<Result<Spread>>()?
            .median)
    };
    let count = workspace.size(100_000);
    let (tenth, whole) = (after_adding(count / 10)?, after_adding(count - count / 10)?);
    let fsync = fsync_ms(workspace)?;
    let what = format!(
        "`submit` of one task among {} waiting jobs, less one `fsync` ({fsync:.2} ms)",
        grouped(count)
    );
    table.add(Row::new(what, whole - fsync, "ms").target(Target::AtMost(4.0)).tenth(tenth - fsync));
    Ok(())
}

fn fsync_ms(workspace: &Workspace) -> Result<f64> {
    let file = File::create(workspace.path("synced"))?;
    let once = |_| {
        file.write_all_at(&[1; 4096], 0)?;
        let start = Instant::now();
        file.sync_all()?;
        Ok(ms(start.elapsed()))
    };
    Ok((0..REPEATS).map(once).collect::<Result<Spread>>()?.median)
}

/// Every task has a command of its own, and needs one at random from those before it.
pub fn graph(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let measure = |count: u64| -> Result<[f64; 4]> {
        let (mut file, mut random) =
            (BufWriter::new(File::create(workspace.path("graph.toml"))?), fastrand::Rng::with_seed(1));
        for task in 0..count {
            writeln!(
                file,
                "[[task]]\nname = 't{task}'\nshell = './simulate --case {task}'\ncores = {}",
                1 + task % 4
            )?;
            if task > 0 {
                writeln!(file, "needs = ['t{}']", random.u64(0..task))?;
            }
        }
        file.flush()?;
        let server = workspace.server()?;
        // What any job brings into memory is not the graph's.
        server.run("submit -- /bin/true")?;
        let before = memory(server.pid()?)?.now;
        let accepted = server.run("submit --workflow graph.toml")?;
        let after = memory(server.pid()?)?;
        let per_task = |mib: f64| (mib - before) * f64::from(1 << 20) / count as f64;
        server.run("server stop")?;
        let restarted = server.run("server start --detach")?;
        Ok([accepted.as_secs_f64(), per_task(after.now), per_task(after.peak), restarted.as_secs_f64()])
    };
    let count = workspace.size(1_000_000);
    let (tenth, whole) = (measure(count / 10)?, measure(count)?);
    let rows = [
        (
            format!("Accept a workflow file of {} tasks and as many edges", grouped(count)),
            "s",
            Target::AtMost(5.0),
        ),
        ("… the server's memory for each task".into(), "bytes", Target::AtMost(200.0)),
        ("… the same at its peak".into(), "bytes", Target::None),
        ("… restart with all of it waiting".into(), "s", Target::None),
    ];
    for ((what, unit, target), (whole, tenth)) in rows.into_iter().zip(whole.into_iter().zip(tenth)) {
        table.add(Row::new(what, whole, unit).target(target).tenth(tenth));
    }
    Ok(())
}
