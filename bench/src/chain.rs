//! How soon one task follows another.

use std::fmt::Write;

use crate::Result;
use crate::hyperqueue::HyperQueue;
use crate::measure::{Spread, ms};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::{Disk, Server, Workspace};

const ROUNDS: usize = 5;

/// The task's own time is that of one in an array that runs one at a time.
pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let (count, mut text) = (workspace.size(1000), String::from("env = { LD_PRELOAD = '' }\n"));
    for link in 0..count {
        writeln!(text, "[[task]]\nname = 't{link}'\ncommand = '/bin/true'")?;
        link.checked_sub(1).map(|last| writeln!(text, "needs = 't{last}'")).transpose()?;
    }
    std::fs::write(workspace.path("chain.toml"), text)?;
    let each_ms = |server: &Server, words: &str| {
        (0..ROUNDS).map(|_| Ok(ms(server.run(words)?) / count as f64)).collect::<Result<Spread>>()
    };
    let [server, slow] = [Disk::AsItIs, Disk::Slow].map(|disk| {
        workspace.server_on(disk).and_then(|server| server.run("worker start --detach").map(|_| server))
    });
    let (server, chain) = (server?, "submit --wait --workflow chain.toml");
    let own = each_ms(&server, &format!("submit --wait --max-running 1 --array 1-{count} -- /bin/true"))?;
    let target = Target::AtMost((own.median * 100.0).round() / 100.0 + 1.0);
    table.add(Row::new("`/bin/true` in an array, one at a time", own, "ms"));
    let what = format!("… as a link of a chain of {}", grouped(count));
    table.add(Row::new(what, each_ms(&server, chain)?, "ms").target(target));
    table.add(Row::new("… the same on a slow disk", each_ms(&slow?, chain)?, "ms").target(target));
    if let Some(hq) = HyperQueue::start(workspace)? {
        let count = count.div_ceil(10);
        let links = (0..ROUNDS).map(|_| Ok(ms(hq.chain(count)?) / count as f64));
        let what = format!("… HyperQueue, in a chain of {count}");
        table.add(Row::new(what, links.collect::<Result<Spread>>()?, "ms"));
    }
    Ok(())
}
