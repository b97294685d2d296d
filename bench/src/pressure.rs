//! What a greedy task or client does to the server, and to everyone else.

use std::io::Read;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_wire::api::{Query, Request};

use crate::Result;
use crate::measure::{memory, ms};
use crate::table::{Row, Table};
use crate::workspace::{Server, Workspace};

const BETWEEN_PROBES: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Strain {
    growth_mib: f64,
    /// Of a `Status`, which the event loop answers as it does a heartbeat.
    longest_heartbeat: Duration,
    longest_read: Duration,
}

impl Strain {
    pub fn report(&self, table: &mut Table) {
        table.add(Row::new("… meanwhile, the server grows by", self.growth_mib, "MiB"));
        table.add(Row::new("… the longest wait for its event loop", ms(self.longest_heartbeat), "ms"));
        table.add(Row::new("… the longest wait for its store", ms(self.longest_read), "ms"));
    }
}

/// Probes the server as another client for as long as `load` takes.
pub fn watch<T>(server: &Server, load: impl FnOnce() -> Result<T>) -> Result<(T, Strain)> {
    let (pid, mut client, done) = (server.pid()?, server.client()?, AtomicBool::new(false));
    let before = memory(pid)?.now;
    let probe = || -> Result<Strain> {
        let mut strain = Strain::default();
        while !done.load(Ordering::Relaxed) {
            for (request, longest) in [
                (Request::Status, &mut strain.longest_heartbeat),
                (Request::Read(Query::LastJob), &mut strain.longest_read),
            ] {
                let start = Instant::now();
                client.call(&request)?;
                *longest = start.elapsed().max(*longest);
            }
            strain.growth_mib = strain.growth_mib.max(memory(pid)?.now - before);
            std::thread::sleep(BETWEEN_PROBES);
        }
        Ok(strain)
    };
    std::thread::scope(|scope| {
        let (prober, result) = (scope.spawn(probe), load());
        done.store(true, Ordering::Relaxed);
        Ok((result?, prober.join().map_err(|_| "the prober has panicked")??))
    })
}

/// The follower's reader takes one page and then stalls.
pub fn chatter(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let server = workspace.server()?;
    server.run("worker start --detach")?;
    let mib = workspace.size(2000);
    let (time, strain) = watch(&server, || {
        let start = Instant::now();
        crate::measure::timed(server.berth("submit --shell").arg(format!("yes | head -c {mib}M")))?;
        let mut follower = server.berth("log 1 --follow").stdout(Stdio::piped()).spawn()?;
        let read = follower.stdout.as_mut().map(|output| output.read_exact(&mut [0; 4096]));
        let ended = server.run("job wait 1");
        follower.kill().and_then(|()| follower.wait())?;
        read.transpose()?;
        ended.map(|_| start.elapsed())
    })?;
    let what = format!("A task that prints {mib} MiB without pause, with a stalled `log --follow`");
    table.add(Row::new(what, mib as f64 / time.as_secs_f64(), "MiB/s"));
    strain.report(table);
    Ok(())
}
