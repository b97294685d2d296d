//! What the samples of many busy workers cost a real server, and how fast `berth top` is then.
//! What sampling costs a worker is measured by `bench/sampling`.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_core::protocol::{ToServer, ToWorker};
use berth_core::watch::{Sample, Share, TaskUse, Totals};
use berth_topo::CpuSet;
use berth_wire::api::Role;
use berth_wire::{Connection, Error};

use crate::Result;
use crate::fake_worker::{self, FakeWorker};
use crate::measure::{Spread, cpu_time, memory, ms};
use crate::table::{Row, Table, grouped};
use crate::workspace::Workspace;

/// Until every worker has been told its pace.
const SETTLING: Duration = Duration::from_secs(15);
/// Long enough for each of 1,000 workers to be stored.
const WATCH: Duration = Duration::from_secs(100);
/// A real worker's shortest pause.
const ROUND: Duration = Duration::from_secs(1);

pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    fake_worker::allow_many_connections()?;
    let (workers, server, machine) =
        (workspace.size(1000), workspace.server()?, fake_worker::machine("core:128 pu:1")?);
    let epoch = fake_worker::epoch()?;
    let mut threads = Vec::new();
    for token in 1..=workers {
        let (fake_worker, sample) =
            (FakeWorker::new(&machine, token, epoch), full_node(&machine.topology.cpus()));
        let connection = Connection::dial(&server.access()?, Role::Worker)?;
        threads.push(std::thread::Builder::new().spawn(move || converse(fake_worker, sample, connection))?);
    }
    server.run(&format!("worker wait {workers}"))?;
    std::thread::sleep(SETTLING);
    let pid = server.pid()?;
    let before = cpu_time(pid)?;
    std::thread::sleep(WATCH);
    let percent = (cpu_time(pid)? - before).div_duration_f64(WATCH) * 100.0;
    let what = format!("Server CPU with {} workers that report on 128 tasks each", grouped(workers));
    table.add(Row::new(what, percent, "% of a core"));
    table.add(Row::new("… its memory", memory(pid)?.now, "MiB"));
    let frames = (0..5).map(|_| server.run("top --once").map(ms)).collect::<Result<Spread>>()?;
    table.add(Row::new("… `top --once`", frames, "ms"));
    server.run("worker stop all")?;
    threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a worker has panicked")?)
}

fn full_node(cpus: &CpuSet) -> Sample {
    let task = |(index, cpu): (u64, _)| TaskUse {
        job: JobId(1),
        index: 1_000_000 + index,
        number: 1_000_001 + index,
        cpus: CpuSet::from_iter([cpu]),
        cores: Share { held: 1.0, used: 0.9 },
        seen_ms: 1000,
        memory_bytes: 1 << 30,
        ..TaskUse::default()
    };
    let all = Share { held: cpus.len() as f32, used: cpus.len() as f32 * 0.9 };
    Sample {
        totals: Totals { assigned: all, managed: all, all, ..Totals::default() },
        jobs: [(JobId(1), all)].into(),
        node: cpus.clone(),
        assigned: cpus.clone(),
        loads: Some(vec![90; cpus.len()].into()),
        tasks: (0..).zip(cpus.iter()).map(task).collect(),
        ..Sample::default()
    }
}

fn converse(
    mut fake_worker: FakeWorker,
    mut sample: Sample,
    Connection { mut sender, mut receiver, .. }: Connection,
) -> Result<()> {
    let (mut pace, mut sent) = (Duration::ZERO, Instant::now());
    while fake_worker.worker.poll_exit().is_none() {
        let now = Instant::now();
        if now >= sent + pace.max(ROUND) {
            sample.span_ms = (now - std::mem::replace(&mut sent, now)).as_millis() as u64;
            fake_worker.worker.handle_aside(&ToServer::Sample(Box::new(sample.clone()), pace));
        }
        fake_worker.work(now);
        while let Some(message) = fake_worker.worker.poll_transmit(now) {
            sender.send_encoded(&message)?;
        }
        let due = fake_worker.due().into_iter().fold(sent + pace.max(ROUND), Instant::min);
        receiver.set_timeout(Some(due.saturating_duration_since(now).max(Duration::from_millis(1))))?;
        match receiver.receive() {
            Ok(ToWorker::Pace(new)) => pace = new,
            Ok(message) => fake_worker.worker.handle_message(message, Instant::now()),
            Err(Error::Io(error)) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
