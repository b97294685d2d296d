//! Real processes: how fast they start, and how soon one follows another.

use std::fmt::Write;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::Result;
use crate::measure::{Spread, ms, timed, us};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::Workspace;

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
    let (server, hq) = (workspace.server()?, HyperQueue::start(workspace)?);
    server.run("worker start --detach --smt")?;
    let mut runners = vec![
        Runner::berth("`berth run`", 1.15, |count, command| {
            let folder = workspace.folder()?;
            let mut run = workspace.berth("--dir");
            timed(run.arg(folder.path()).args(format!("run --smt --array 1-{count} -- {command}").split(' ')))
        }),
        Runner::berth("a server and a worker over TCP", 1.25, |count, command| {
            server.run(&format!("submit --wait --array 1-{count} -- {command}"))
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
    runners
        .extend(hq.iter().map(|hq| Runner::peer("HyperQueue", 2, |count, command| hq.array(count, command))));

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
    let whole =
        (0..41).map(|_| timed(&mut workspace.berth("run -- true")).map(ms)).collect::<Result<Spread>>()?;
    table.add(Row::new("`berth run -- true`, from start to end", whole.median, "ms"));
    Ok(())
}

pub fn chain(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let server = workspace.server()?;
    server.run("worker start --detach")?;
    let link_ms = |count: u64| -> Result<f64> {
        let mut text = String::new();
        for link in 0..count {
            writeln!(text, "[[task]]\nname = 't{link}'\ncommand = '/bin/true'")?;
            link.checked_sub(1).map(|last| writeln!(text, "needs = 't{last}'")).transpose()?;
        }
        std::fs::write(workspace.path("chain.toml"), text)?;
        Ok(ms(server.run("submit --wait --workflow chain.toml")?) / count as f64)
    };
    let count = workspace.size(1000);
    let links = (0..5).map(|_| link_ms(count)).collect::<Result<Spread>>()?;
    let what = format!("One link of a chain of {} tasks", grouped(count));
    table.add(Row::new(what, links, "ms").target(Target::AtMost(2.0)).tenth(link_ms(count / 10)?));
    Ok(())
}

/// A server with its journal, and one worker.
struct HyperQueue<'a> {
    workspace: &'a Workspace,
    program: &'a std::path::Path,
    folder: TempDir,
    processes: Vec<Child>,
}

impl<'a> HyperQueue<'a> {
    fn start(workspace: &'a Workspace) -> Result<Option<Self>> {
        let Some(program) = &workspace.hq else { return Ok(None) };
        let mut hq = Self { workspace, program, folder: workspace.folder()?, processes: Vec::new() };
        hq.spawn("server start --host 127.0.0.1 --journal journal")?;
        let start = Instant::now();
        while let Err(error) = timed(&mut hq.command("server info")) {
            if start.elapsed() > Duration::from_secs(10) {
                return Err(error);
            }
        }
        hq.spawn("worker start")?;
        Ok(Some(hq))
    }

    fn command(&self, words: &str) -> Command {
        let mut command = self.workspace.command(self.program);
        command.current_dir(&self.folder).env("HQ_SERVER_DIR", self.folder.path().join("server"));
        command.args(words.split(' '));
        command
    }

    fn spawn(&mut self, words: &str) -> Result<()> {
        self.processes.push(self.command(words).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        Ok(())
    }

    /// Bound, and with its output kept, as Berth's are.
    fn array(&self, count: u64, command: &str) -> Result<Duration> {
        timed(&mut self.command(&format!("submit --wait --pin taskset --array 1-{count} -- {command}")))
    }
}

impl Drop for HyperQueue<'_> {
    fn drop(&mut self) {
        let _ = timed(&mut self.command("server stop"));
        self.processes.iter_mut().for_each(|process| _ = process.kill().and_then(|()| process.wait()));
    }
}
