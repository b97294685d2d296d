//! A real server with a crowd of workers that skip only the spawn. Each has its own encrypted TCP connection.

use std::io::ErrorKind;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use berth_wire::api::Role;
use berth_wire::{Access, Connection, Error};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, gettid};

use crate::fake_worker::{self, FakeWorker};
use crate::measure::{cpu_time, memory, ms, timed, us};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::{Server, Workspace};
use crate::{Result, pressure};

const SHAPE: &str = "pack:2 numa:4 core:16 pu:1";
const CORES: u64 = 128;
/// The tasks of [`measure_paced`] take this long, so that a report mostly holds a single one.
const PACED_MS: u64 = 10_000;

struct Figures {
    cpu_us: f64,
    losses: u64,
    memory_mib: f64,
    peak_mib: f64,
    restart_ms: f64,
    listing: pressure::Strain,
    listing_us: f64,
}

pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    fake_worker::allow_many_connections()?;
    let (workers, tasks) = (workspace.size(1000), workspace.size(10_000_000));
    let (tenth, whole) =
        (at_full_speed(workspace, workers / 10, tasks / 10)?, at_full_speed(workspace, workers, tasks)?);
    let mut add = |what: String, unit, target, figure: fn(&Figures) -> f64| {
        table.add(Row::new(what, figure(&whole), unit).target(target).tenth(figure(&tenth)))
    };
    let what = format!("Server CPU per task, with {} workers that skip only the spawn", grouped(workers));
    add(what, "µs", Target::AtMost(8.0), |figures| figures.cpu_us);
    add("… connections lost under that load".into(), "", Target::None, |figures| figures.losses as f64);
    let what = format!("Server memory after {} finished tasks", grouped(tasks));
    add(what, "MiB", Target::AtMost(100.0), |figures| figures.memory_mib);
    add("… at its peak".into(), "MiB", Target::None, |figures| figures.peak_mib);
    let what = "Restart on that folder after `kill -9`, until the first answer".into();
    add(what, "ms", Target::AtMost(1000.0), |figures| figures.restart_ms);
    add("`task list` of all those tasks, per row".into(), "µs", Target::None, |figures| figures.listing_us);
    whole.listing.report(table);
    Ok(())
}

pub fn measure_paced(workspace: &Workspace, table: &mut Table) -> Result<()> {
    fake_worker::allow_many_connections()?;
    let workers = workspace.size(1000);
    let what =
        format!("Server CPU per task, with {} workers of {CORES} cores and tasks of 10 s", grouped(workers));
    table.add(
        Row::new(what, paced(workspace, workers)?, "µs")
            .target(Target::AtMost(20.0))
            .tenth(paced(workspace, workers / 10)?),
    );
    Ok(())
}

fn at_full_speed(workspace: &Workspace, workers: u64, tasks: u64) -> Result<Figures> {
    let server = workspace.server()?;
    let (pid, crowd) = (server.pid()?, Crowd::gather(&server, workers)?);
    let cpu_us = cpu_us_per_task(&server, tasks, 0)?;
    let memory = memory(pid)?;
    let losses = crowd.disperse(&server)?;

    kill(Pid::from_raw(pid as i32), Signal::SIGKILL)?;
    let is_alive = |status: String| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n"));
    while std::fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(is_alive) {
        std::thread::yield_now();
    }
    let restart = server.run("server start --detach")? + server.run("job list")?;
    let (time, listing) = pressure::watch(&server, || server.run("task list 1"))?;
    Ok(Figures {
        losses,
        cpu_us,
        memory_mib: memory.now,
        peak_mib: memory.peak,
        restart_ms: ms(restart),
        listing,
        listing_us: us(time) / tasks as f64,
    })
}

fn paced(workspace: &Workspace, workers: u64) -> Result<f64> {
    let server = workspace.server()?;
    let crowd = Crowd::gather(&server, workers)?;
    let cpu_us = cpu_us_per_task(&server, 2 * workers * CORES, PACED_MS)?;
    crowd.disperse(&server).map(|_| cpu_us)
}

fn cpu_us_per_task(server: &Server, tasks: u64, mean_ms: u64) -> Result<f64> {
    let pid = server.pid()?;
    let before = cpu_time(pid)?;
    server.run(&format!("submit --wait --array 1-{tasks} -- /bin/true {mean_ms}"))?;
    Ok(us(cpu_time(pid)? - before) / tasks as f64)
}

/// Each thread gives the number of times that it lost its connection.
pub struct Crowd(Vec<JoinHandle<Result<u64>>>);

impl Crowd {
    pub fn gather(server: &Server, count: u64) -> Result<Self> {
        let (machine, access) = (fake_worker::machine(SHAPE)?, server.access()?);
        let epoch = fake_worker::epoch()?;
        let join = move |token| {
            let (fake_worker, access) = (FakeWorker::new(&machine, token, epoch), access.clone());
            let connection = Connection::dial(&access, Role::Worker)?;
            Ok(std::thread::Builder::new().spawn(move || live(fake_worker, connection, &access))?)
        };
        // Real workers have nodes of their own. As equals here, they would leave the server a thousandth.
        let humbly = move || -> Result<Vec<_>> {
            timed(Command::new("renice").args(["-n", "19", "-p", &gettid().to_string()]))?;
            (1..=count).map(join).collect()
        };
        let threads = std::thread::spawn(humbly).join().map_err(|_| "a worker has panicked")??;
        server.run(&format!("worker wait {count}"))?;
        Ok(Self(threads))
    }

    pub fn disperse(self, server: &Server) -> Result<u64> {
        server.run("worker stop all")?;
        self.0.into_iter().map(|thread| thread.join().map_err(|_| "a worker has panicked")?).sum()
    }
}

fn live(mut fake_worker: FakeWorker, mut connection: Connection, access: &Access) -> Result<u64> {
    let mut losses = 0;
    while converse(&mut fake_worker, connection).is_err() {
        losses += 1;
        connection = Connection::dial(access, Role::Worker)?;
        fake_worker.worker.handle_connected(berth_core::protocol::VERSION);
    }
    Ok(losses)
}

fn converse(
    fake_worker: &mut FakeWorker,
    Connection { mut sender, mut receiver, .. }: Connection,
) -> Result<()> {
    while fake_worker.worker.poll_exit().is_none() {
        let now = Instant::now();
        fake_worker.work(now);
        while let Some(message) = fake_worker.worker.poll_transmit(now) {
            sender.send_encoded(&message)?;
        }
        let patience = fake_worker.due().map(|due| due.saturating_duration_since(now));
        // A socket cannot be told to wait for no time at all.
        if patience != Some(Duration::ZERO) {
            receiver.set_timeout(patience)?;
            match receiver.receive() {
                Ok(message) => fake_worker.worker.handle_message(message, Instant::now()),
                Err(Error::Io(error)) if error.kind() == ErrorKind::TimedOut => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(())
}
