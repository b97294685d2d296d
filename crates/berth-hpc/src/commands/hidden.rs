//! The commands by which Berth starts itself, and those for its Python module and its packaging.

use std::ffi::{OsStr, OsString};

use berth_worker::mpi::step;

use crate::error::{Error, Result};
use crate::show;

/// As a shell has it for a command that could not be run.
pub(super) const NOT_STARTED: u8 = 127;

type Command = fn(&[OsString]) -> Result<u8>;

pub fn find(name: &OsStr) -> Option<Command> {
    Some(match name.to_str()? {
        berth_worker::SERVE_COMMAND => serve,
        berth_worker::nest::COMMAND => super::nest::execute,
        step::RANK_COMMAND => {
            |arguments| Ok(step::become_rank(arguments).map_or_else(not_started, |never| match never {}))
        }
        step::RANKS_COMMAND => |arguments| Ok(step::start_ranks(arguments).unwrap_or_else(not_started)),
        "__bridge" => super::python::bridge,
        "__instance" => super::python::instance,
        "__manuals" => super::manuals::write,
        _ => return None,
    })
}

fn not_started(why: String) -> u8 {
    show::error(&why);
    NOT_STARTED
}

/// The inner of a worker's two processes.
fn serve(_: &[OsString]) -> Result<u8> {
    show::start_logging();
    // The kernel has named us `exe`, after the link by which we were started.
    let _ = nix::sys::prctl::set_name(c"berth-worker");
    match berth_worker::serve() {
        Ok(code) => Ok(code as u8),
        Err(error) => Err(Error::System(format!("the worker cannot start: {error}"))),
    }
}
