//! Checks that do the real thing: they run tasks, join ranks, and call the server.

use std::path::Path;

use berth_wire::api::Role;
use berth_wire::{Access, Connection};
use berth_worker::surroundings::Surroundings;
use tempfile::TempDir;

use super::Check;
use super::folders::nearest;
use super::node::{has, is_on_a_cluster, words_of};
use crate::show;

const MPI_PROGRAM: &str = r#"#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int one = 1, all;
    MPI_Init(&argc, &argv);
    MPI_Allreduce(&one, &all, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("ranks=%d\n", all);
    fflush(stdout);
    return MPI_Finalize();
}
"#;

fn nodes() -> usize {
    let surroundings = Surroundings::detect();
    surroundings
        .allocations
        .first()
        .and_then(|allocation| allocation.nodes().ok())
        .map_or(1, |nodes| nodes.len().max(1))
}

/// It is where the state folder is or will be, which the nodes must see.
fn in_a_folder(state: &Path, trial: impl FnOnce(&str) -> Check) -> Check {
    match TempDir::with_prefix_in(".berth-doctor-", nearest(state)) {
        Ok(folder) => trial(&folder.path().to_string_lossy()),
        Err(_) => Check::fail("not tried, since the state folder cannot be written", ""),
    }
}

/// Gives all that it prints.
fn run(folder: &str, words: &[&str]) -> String {
    let (berth, dir) = (std::env::current_exe().unwrap_or_default(), format!("--dir={folder}/state"));
    let own = [
        &berth.to_string_lossy(),
        "run",
        &dir,
        "--profile=none",
        "--cores=0.5",
        "--time-limit=30s",
        "--grace=1s",
    ];
    words_of(&[&own[..], words].concat())
}

fn last_words(output: &str) -> String {
    let lines = output.lines().filter(|line| !line.trim().is_empty() && !line.starts_with("to run what"));
    Vec::from_iter(lines.map(str::trim).take(6)).join(" ")
}

pub(super) fn tasks(state: &Path) -> Check {
    let count = nodes();
    let trial = |folder: &str| {
        let shape = format!("--nodes={count}");
        let output = run(folder, &[&shape, "--launcher=none", "--", "echo", "it runs"]);
        match output.lines().filter(|line| *line == "it runs").count() {
            ran if ran < count => Check::fail(
                format!("a task has not run on all {}", show::count(count as u64, "node")),
                format!(
                    "Nodes must see this program and the state folder, and reach this one over TCP. It said: {}",
                    last_words(&output)
                ),
            ),
            1 => Check::ok("a task has run here"),
            _ => Check::ok(format!(
                "all {count} nodes have seen the state folder, reached this one and run a task"
            )),
        }
    };
    in_a_folder(state, trial)
}

/// As a worker on this node would.
pub(super) fn server(state: &Path) -> Check {
    let (Ok(Some(holder)), Ok(access)) = (berth_server::Owner::current(state), Access::read(state)) else {
        let fact = "none runs in the state folder";
        return match is_on_a_cluster() {
            true => Check::advise(
                fact,
                "To try the way from the nodes, run `berth server start --detach` on the login node and then `berth doctor` in a job.",
            ),
            false => Check::ok(fact),
        };
    };
    let is_here = holder.host == berth_host::identity::host();
    match Connection::dial(&access, Role::Client) {
        Ok(_) if !is_here => Check::ok("it is on another host, and this node reaches it"),
        Ok(_) if is_on_a_cluster() => Check::advise(
            "it runs on this host",
            "To try the way from the nodes, run `berth doctor` in a job.",
        ),
        Ok(_) => Check::ok("it runs on this host"),
        Err(_) if access.addresses.is_empty() => Check::ok("the folder is that of a run on one node"),
        Err(error) => Check::fail(
            "this node cannot reach it",
            format!(
                "{error}. Start it with --listen on an address and port that nodes may use, or use `berth run` inside jobs."
            ),
        ),
    }
}

pub(super) fn mpi(state: &Path) -> Check {
    let launchers = Vec::from_iter(["srun", "mpiexec", "mpirun"].into_iter().filter(|name| has(name)));
    let others = if launchers.is_empty() {
        "no launcher is in PATH".into()
    } else {
        format!("in PATH: {}", launchers.join(" "))
    };
    if !has("mpicc") {
        return Check::ok(format!("not tried, since there is no mpicc; {others}"));
    }
    let trial = |folder: &str| {
        let (source, program, count) =
            (format!("{folder}/ranks.c"), format!("{folder}/ranks"), nodes().min(2));
        let said =
            std::fs::write(&source, MPI_PROGRAM).map(|()| words_of(&["mpicc", "-o", &program, &source]));
        if !Path::new(&program).exists() {
            return Check::advise(
                format!("not tried, since mpicc has failed; {others}"),
                last_words(&said.unwrap_or_default()),
            );
        }
        let output = run(folder, &["--ranks=2", &format!("--nodes={count}"), "--", &program]);
        let chosen =
            output.split("chose --launcher ").nth(1).and_then(|rest| rest.split([' ', '\n', ':']).next());
        let how = format!(
            "on {} under the launcher {}; {others}",
            show::count(count as u64, "node"),
            chosen.unwrap_or("that was chosen")
        );
        match output.matches("ranks=2").count() {
            2 => Check::ok(format!("two ranks have met {how}")),
            _ => Check::fail(
                format!("two ranks have not met {how}"),
                format!(
                    "Try another --launcher, and make it a default if it works. It said: {}",
                    last_words(&output)
                ),
            ),
        }
    };
    in_a_folder(state, trial)
}
