//! What a task with `--nest` says at its end, and its exit code.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use berth_client::Folder;
use berth_core::State;
use berth_core::protocol::Leave;
use berth_core::worker::NEST_OUT_OF_TIME;
use berth_instance::nest::{self, Ending};
use berth_worker::nest::Arguments;

use crate::error::{NOT_STARTED, Result, SUCCESS, TASK_FAILED, refuse, stopped_by};
use crate::options::Selection;
use crate::show::{self, task};

/// Of how many failed jobs the first failure is told.
const FAILURES_NAMED: usize = 10;

pub fn execute(arguments: &[OsString]) -> Result<u8> {
    let Some(arguments) = Arguments::parse(arguments) else { refuse!("this command is for Berth's own use") };
    let _ = nix::sys::prctl::set_name(c"berth-nest");
    if !arguments.leads {
        return Ok(nest::follow(&arguments).map(|()| SUCCESS)?);
    }
    let Ending { error, signal, command, unfinished, out_of_time } = nest::lead(&arguments)?;
    // As a shell has it.
    let code = command.map(|ended| match ended {
        Ok(status) => status
            .code()
            .or(status.signal().map(|signal| 128 + signal))
            .map_or(NOT_STARTED, |code| code as u8),
        Err(cause) => {
            show::error(&format!("cannot run `{}`: {cause}", arguments.command[0].display()));
            NOT_STARTED
        }
    });
    let has_failures = tell_failures(&arguments.folder)?;
    Ok(match (error, signal, code) {
        (Some(error), ..) => return Err(error.into()),
        (_, Some(signal), _) => stopped_by(signal, Leave::Stop),
        _ if unfinished > 0 && out_of_time => {
            show::say(&format!("there is not enough time left for {}", show::count(unfinished, "task")));
            NEST_OUT_OF_TIME
        }
        // From us, that code would have the task run again.
        (.., Some(code @ 1..)) if code != NEST_OUT_OF_TIME => code,
        (.., Some(SUCCESS)) if unfinished == 0 && !has_failures => SUCCESS,
        _ => TASK_FAILED,
    })
}

/// Says whether there were any.
fn tell_failures(path: &Path) -> Result<bool> {
    let mut folder = Folder::open(path.into(), show::tell)?;
    let mut jobs = folder.jobs(&[Selection::All])?;
    jobs.retain(|job| job.counts[State::Failed] > 0);
    for job in jobs.iter().take(FAILURES_NAMED) {
        for task in folder.first_tasks(job.id, State::Failed, 1)? {
            let (counts, fate) = (show::counts(&job.counts), task::fate(&task));
            show::say(&format!(
                "nested job {} has failed ({counts}): task {} {fate}",
                job.id,
                task::label(&task)
            ));
        }
    }
    if !jobs.is_empty() {
        show::say(&format!(
            "see `berth job list --dir {}`",
            show::shell_word(folder.path.as_os_str().as_bytes())
        ));
    }
    Ok(!jobs.is_empty())
}
