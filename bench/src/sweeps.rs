//! Large sweeps, pipelines and tables.

use std::fs;
use std::os::unix::fs::symlink;

use crate::Result;
use crate::crowd::Crowd;
use crate::measure::{Spread, memory, ms, timed};
use crate::table::{Row, Table, Target, grouped};
use crate::workspace::{Server, Workspace};

/// Of 128 cores each, to get through tasks that are not what is measured.
const WORKERS: u64 = 10;
const ROUNDS: usize = 3;

pub fn measure(workspace: &Workspace, table: &mut Table) -> Result<()> {
    product(workspace, table)?;
    pipeline(workspace, table)?;
    one_more_row(workspace, table)?;
    different_requests(workspace, table)
}

fn product(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let (server, last) = (workspace.server()?, workspace.size(1000));
    let words = format!("submit --sweep a=1-1000 --sweep b=1-1000 --sweep c=1-{last} -- /bin/true");
    let times = (0..5).map(|_| server.run(&words).map(ms)).collect::<Result<Spread>>()?;
    let what = format!("Submit a sweep of {} tasks", grouped(1_000_000 * last));
    table.add(Row::new(what, times, "ms").target(Target::AtMost(100.0)));
    Ok(())
}

fn pipeline(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let peak = |count: u64| -> Result<f64> {
        let server = workspace.server()?;
        server.run(&format!("submit --array 1-{count} -- /bin/true 0"))?;
        server.run(&format!("submit --array 1-{count} --after-each 1 -- /bin/true 0"))?;
        finish(&server, 2)?;
        Ok(memory(server.pid()?)?.peak)
    };
    let count = workspace.size(10_000_000);
    let what = format!("Two arrays of {} with `--after-each`: the server's peak memory", grouped(count));
    table.add(Row::new(what, peak(count)?, "MiB").target(Target::AtMost(100.0)).tenth(peak(count / 10)?));
    Ok(())
}

fn one_more_row(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let seconds = |rows: u64| -> Result<f64> {
        let (folder, program) = (workspace.folder()?, workspace.path("program"));
        let run = |rows: u64, real_program: &str| -> Result<_> {
            let text = String::from_iter((0..rows).map(|row| format!("sample-{row},{}\n", row % 97)));
            fs::write(workspace.path("rows.csv"), format!("sample,seed\n{text}"))?;
            symlink(real_program, &program)?;
            let words = "--table rows.csv --max-fails 0 ./program {sample} {seed} 0";
            let time = timed(workspace.berth("run --dir").arg(folder.path()).args(words.split(' ')));
            fs::remove_file(&program)?;
            Ok(time)
        };
        // A run that fails at once makes the folder, and workers that skip the spawn finish its tasks.
        run(rows, "/bin/false")?.err().ok_or("the first run should have failed")?;
        let server = workspace.server_in(folder.path())?;
        server.run("job retry 1")?;
        finish(&server, 1)?;
        drop(server);
        Ok(run(rows + 1, "/bin/true")??.as_secs_f64())
    };
    let rows = workspace.size(1_000_000);
    let what = format!("`berth run` with one more row than a finished table of {}", grouped(rows));
    table.add(Row::new(what, seconds(rows)?, "s").target(Target::AtMost(3.0)).tenth(seconds(rows / 10)?));
    Ok(())
}

fn different_requests(workspace: &Workspace, table: &mut Table) -> Result<()> {
    let (rows, kinds) = (workspace.size(100_000), workspace.size(5000));
    let seconds = |kinds: u64| -> Result<f64> {
        let text = String::from_iter((0..rows).map(|row| format!("{row},{}\n", 10_000 + row % kinds)));
        fs::write(workspace.path("requests.csv"), format!("id,kib\n{text}"))?;
        Ok(timed(&mut workspace.berth("run --table requests.csv --mem {kib}K /bin/true {id}"))?.as_secs_f64())
    };
    let ratios = (0..ROUNDS).map(|_| Ok(seconds(kinds)? / seconds(1)?)).collect::<Result<Spread>>()?;
    let what = format!(
        "{} rows with {} different requests: time ÷ that of equal ones",
        grouped(rows),
        grouped(kinds)
    );
    table.add(Row::new(what, ratios, "").target(Target::AtMost(1.5)));
    Ok(())
}

fn finish(server: &Server, job: u64) -> Result<()> {
    let crowd = Crowd::gather(server, WORKERS)?;
    server.run(&format!("job wait {job}"))?;
    crowd.disperse(server).map(drop)
}
