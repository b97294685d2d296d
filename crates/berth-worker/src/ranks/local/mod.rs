//! The process that starts one node's ranks where there is no launcher. Under `--launcher builtin` it stays, and drives
//! the [`berth_core::exchange`] for them. It is apart from the worker, so what a rank or a library does to it costs one task.

mod event;
pub(crate) mod plan;
mod pmix;
mod serve;
mod tree;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};

use berth_core::job::Launcher;
use berth_host::procfs::OWN_PROGRAM;
use nix::errno::Errno;
use nix::sys::wait::wait;

use self::plan::Plan;
use super::step::{Error, code_of, rank_variable};
use crate::launchers::rank_command;

/// Starts this node's ranks, and gives the exit code of the first that fails.
pub fn start_ranks(arguments: &[OsString]) -> Result<u8, Error> {
    let (folder, argv) = arguments.split_first().ok_or(Error::Misused)?;
    let plan = Plan::read(folder.as_ref()).ok_or(Error::Misused)?;
    let argv = argv.iter().map(|word| word.as_bytes().to_vec()).collect();
    let step = rank_command::command(Path::new(OWN_PROGRAM), plan.key, Launcher::None, argv);
    let command_of = |rank: u32| {
        let mut command = Command::new(OWN_PROGRAM);
        command.args(step[1..].iter().map(|word| OsStr::from_bytes(word)));
        command.env(rank_variable(Launcher::None), rank.to_string());
        // As under mpirun.
        command.stdin(if rank == 0 { Stdio::inherit() } else { Stdio::null() });
        command
    };
    if plan.builtin.is_some() || plan.labels {
        return serve::run(&plan, folder.as_ref(), command_of);
    }
    let ranks = plan.ranks_of(plan.position);
    for rank in ranks.clone() {
        command_of(rank).spawn().map_err(|error| Error::System(rank, "start".into(), error))?;
    }
    // The worker ends the rest.
    loop {
        match wait().map(code_of) {
            Ok(Some(code @ 1..)) => return Ok(code),
            Ok(_) => {}
            Err(Errno::ECHILD) => return Ok(0),
            Err(errno) => return Err(Error::System(ranks.start, "be waited for".into(), errno.into())),
        }
    }
}
