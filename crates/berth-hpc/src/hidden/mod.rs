//! The commands by which Berth starts itself, and those for its Python module and its packaging.

mod manuals;
mod nest;
mod python;

use std::ffi::{OsStr, OsString};

use berth_worker::launchers::{own_srun, rank_command};
use berth_worker::ranks::{local, step};

use crate::error::{Error, NOT_STARTED, Result, SUCCESS, TASK_FAILED};
use crate::show;

type Command = fn(&[OsString]) -> Result<u8>;

pub fn find(name: &OsStr) -> Option<Command> {
    Some(match name.to_str()? {
        berth_worker::SERVE_COMMAND => serve,
        berth_worker::nest::COMMAND => nest::execute,
        rank_command::RANK_COMMAND => |arguments| Ok(step::run_rank(arguments).unwrap_or_else(not_started)),
        rank_command::RANKS_COMMAND => {
            |arguments| Ok(local::start_ranks(arguments).unwrap_or_else(not_started))
        }
        own_srun::ENTER_COMMAND => {
            |arguments| Ok(own_srun::enter(arguments).map_or_else(not_started, |never| match never {}))
        }
        berth_worker::scratch::COMMAND => |_| {
            // The worker makes the task's cause of it.
            Ok(berth_worker::scratch::carry_out()
                .map_err(|cause| show::say(&cause))
                .map_or(TASK_FAILED, |()| SUCCESS))
        },
        "__bridge" => python::bridge,
        "__calls" => python::calls::relay,
        "__events" => python::events::relay,
        "__instance" => python::instance,
        "__manuals" => manuals::write,
        _ => return None,
    })
}

/// If we have been started under the name of one.
pub fn as_slurm_command() -> Option<Result<u8>> {
    let words: Vec<OsString> = std::env::args_os().collect();
    let name = own_srun::NAMES
        .into_iter()
        .find(|name| words.first().is_some_and(|word| std::path::Path::new(word).ends_with(name)))?;
    let Err(error) = own_srun::run(name, &words[1..], show::warning);
    Some(Ok(not_started(format!("cannot run {name}: {error}"))))
}

fn not_started(why: impl ToString) -> u8 {
    show::error(&why.to_string());
    NOT_STARTED
}

/// The inner of a worker's two processes.
fn serve(_: &[OsString]) -> Result<u8> {
    crate::logging::start();
    // The kernel has named us `exe`, after the link by which we were started.
    let _ = nix::sys::prctl::set_name(c"berth-worker");
    match berth_worker::serve() {
        Ok(code) => Ok(code as u8),
        Err(error) => Err(Error::System(format!("the worker cannot start: {error}"))),
    }
}
