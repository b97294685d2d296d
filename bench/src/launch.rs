//! Real processes: how fast they start.

use std::time::Duration;

use crate::Result;
use crate::hyperqueue::HyperQueue;
use crate::measure::{Spread, ms, timed, us};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::{Disk, Workspace};

/// Runs so many tasks of a command, and gives the wall time.
type Run<'a> = Box<dyn Fn(u64, &str) -> Result<Duration> + 'a>;

struct Runner<'a> {
    name: &'static str,
    /// The targets for `/bin/true` and for tasks of 10 ms.
    targets: [Target; 2],
    /// A slow runner gets a part of the tasks, or it would take most of the time.
    part: u64,
    run: Run<'a>,
}

impl<'a> Runner<'a> {
    fn peer(name: &'static str, part: u64, run: impl Fn(u64, &str) -> Result<Duration> + 'a) -> Self {
        Self { name, targets: [Target::None; 2], part, run: Box::new(run) }
    }

    fn berth(name: &'static str, most: f64, run: impl Fn(u64, &str) -> Result<Duration> + 'a) -> Self {
        Self { targets: [Target::AtMost(most), Target::AtLeast(97.0)], ..Self::peer(name, 1, run) }
    }

    fn us_per_task(&self, count: u64, command: &str) -> Result<f64> {
        let count = count.div_ceil(self.part);
        Ok(us((self.run)(count, command)?) / count as f64)
    }
}

/// The runners take turns, and each time is divided by the floor's just before and after it.
pub fn short_tasks(workspace: &Workspace, rounds: u32, table: &mut Table) -> Result<()> {
    let cpus = std::thread::available_parallelism()?.get();
    std::fs::write(workspace.path("floor.c"), include_str!("../spawn-floor.c"))?;
    timed(workspace.command("cc").args(["-O2", "-pthread", "floor.c", "-o", "floor"]))?;
    let shell = |script: String| timed(workspace.command("sh").args(["-c", &script]));
    let floor =
        Runner::peer("the floor", 1, |count, command| shell(format!("./floor {count} {cpus} {command}")));

    // The floor uses every CPU, so Berth is told to as well.
    let (server, slow) = (workspace.server()?, workspace.server_on(Disk::Slow)?);
    let hq = HyperQueue::start(workspace)?;
    [&server, &slow].iter().try_for_each(|server| server.run("worker start --detach --smt").map(drop))?;
    let job = |count: u64, command: &str| format!("--env LD_PRELOAD= --array 1-{count} -- {command}");
    let run_on = |disk: Disk| {
        move |count, command: &str| {
            let (folder, mut run) = (workspace.folder()?, workspace.berth("--dir"));
            workspace.put_on(disk, folder.path(), &mut run);
            timed(run.arg(folder.path()).args(format!("run --smt {}", job(count, command)).split(' ')))
        }
    };
    let mut runners = vec![
        Runner::berth("`berth run`", 1.1, run_on(Disk::AsItIs)),
        Runner::berth("`berth run` on a slow disk", 1.21, run_on(Disk::Slow)),
        Runner::berth("a server and a worker over TCP", 1.25, |count, command| {
            server.run(&format!("submit --wait {}", job(count, command)))
        }),
        Runner::berth("the same on a slow disk", 1.375, |count, command| {
            slow.run(&format!("submit --wait {}", job(count, command)))
        }),
        Runner::peer("`xargs`", 2, |count, command| {
            shell(format!("seq {count} | xargs -P {cpus} -I{{}} {command}"))
        }),
    ];
    if shell("command -v parallel".into()).is_ok() {
        runners.push(Runner::peer("GNU parallel", 10, |count, command| {
            shell(format!("seq {count} | parallel --will-cite -N0 -j {cpus} {command}"))
        }));
    }
    if let Some(hq) = &hq {
        runners.push(Runner::peer("HyperQueue", 5, |count, command| hq.array(count, command)));
        runners.push(Runner::peer("HyperQueue, unbound and with no output", 5, |count, command| {
            hq.bare_array(count, command)
        }));
    }

    let compare = |count: u64, command: &str| -> Result<(Spread, Vec<Vec<f64>>)> {
        let (mut floors, mut ratios) = (Vec::new(), vec![Vec::new(); runners.len()]);
        let mut before = floor.us_per_task(count, command)?;
        for _ in 0..rounds {
            for (runner, ratios) in runners.iter().zip(&mut ratios) {
                let (own, after) = (runner.us_per_task(count, command)?, floor.us_per_task(count, command)?);
                ratios.push(own * 2.0 / (std::mem::replace(&mut before, after) + after));
                floors.push(after);
            }
        }
        Ok((floors.into_iter().collect(), ratios))
    };
    let count = workspace.size(10_000);
    let (floor_us, ratios) = compare(count, "/bin/true")?;
    table.add(Row::new(format!("{} `/bin/true`: the floor, per task", grouped(count)), floor_us, "µs"));
    for (runner, ratios) in runners.iter().zip(ratios) {
        let what = format!("… time ÷ the floor's: {}", runner.name);
        table.add(Row::new(what, Spread::from_iter(ratios), "").target(runner.targets[0]));
    }
    let (floor_us, ratios) = compare(workspace.size(250 * cpus as u64), "/bin/sleep 0.01")?;
    table.add(Row::new(
        "Tasks of 10 ms: cores kept busy by the floor",
        1e6 / floor_us.median / cpus as f64,
        "%",
    ));
    for (runner, ratios) in runners.iter().zip(ratios) {
        let busy = Spread::from_iter(ratios.into_iter().map(|ratio| 100.0 / ratio));
        table.add(
            Row::new(format!("… relative to that: {}", runner.name), busy, "%").target(runner.targets[1]),
        );
    }
    let whole = (0..41).map(|_| timed(&mut workspace.berth("run -- true")).map(ms));
    let what = "`berth run -- true`, from start to end";
    table.add(Row::new(what, whole.collect::<Result<Spread>>()?.median, "ms").target(Target::AtMost(10.0)));
    let slowly = (0..5).map(|_| run_on(Disk::Slow)(1, "true").map(ms));
    table.add(Row::new("… on a slow disk", slowly.collect::<Result<Spread>>()?.median, "ms"));
    Ok(())
}
