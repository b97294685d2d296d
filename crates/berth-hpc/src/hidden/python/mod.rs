//! The processes that the Python module starts. All end with their standard input, so none outlives
//! Python, and all but [`calls`] answer in lines of JSON.
//!
//! The module ships with this binary, so what passes between them is no public format.

mod bytes;
pub mod calls;
mod changes;
pub mod events;
mod requests;
mod standing;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsFd;
use std::path::PathBuf;

use clap::Args;
use serde_json::{Value, json};

use self::requests::Ask;
use self::standing::Standing;
use crate::error::{Error, Result, SUCCESS};
use crate::global::Global;
use crate::options::from_words;
use crate::show;
use berth_client::Folder;

#[derive(Args, Default)]
struct Bridge {
    #[arg(long)]
    dir: Option<PathBuf>,
    #[arg(long)]
    last_run: bool,
}

/// Holds a client's connection, and answers one request after another.
pub fn bridge(arguments: &[OsString]) -> Result<u8> {
    // Python reads our warnings.
    console::set_colors_enabled_stderr(false);
    // An input file named `-` must not swallow requests.
    let requests = BufReader::new(File::from(io::stdin().as_fd().try_clone_to_owned()?));
    nix::unistd::dup2_stdin(File::open("/dev/null")?).map_err(io::Error::from)?;

    let Bridge { dir, last_run } = from_words(arguments)?;
    // Resolved once, since the current folder follows Python's.
    let path = Global { dir, last_run, json: false }.path();
    let global = match path {
        Ok(path) => Global { dir: Some(path), last_run: false, json: false },
        Err(error) => return show::print(failure(error, false)?).map(|()| SUCCESS),
    };
    let mut connected: Option<Folder> = None;
    for line in requests.lines() {
        let ask: Ask = serde_json::from_str(&line?).map_err(|error| {
            Error::System(format!("the Python module is not that of this version of Berth: {error}"))
        })?;
        let result = connected.take().map_or_else(|| global.open(), Ok).and_then(|mut folder| {
            let result = ask.answer(&mut folder);
            // A store that is kept open would hide the next server from us.
            connected = Some(folder).filter(Folder::is_live);
            result
        });
        show::print(result.map(success).or_else(|error| failure(error, connected.is_some()))?)?;
    }
    Ok(SUCCESS)
}

/// Is the instance of a `berth.local()`.
pub fn instance(arguments: &[OsString]) -> Result<u8> {
    let ready = |workers| show::print(success(json!(workers)));
    match from_words::<Standing>(arguments).map_err(Error::from).and_then(|standing| standing.serve(ready)) {
        Ok(()) => Ok(SUCCESS),
        Err(error) => show::print(failure(error, true)?).map(|()| SUCCESS),
    }
}

fn success(value: Value) -> Value {
    json!({"value": value})
}

fn failure(error: Error, has_server: bool) -> Result<Value> {
    match error {
        Error::Usage(message) => Ok(json!({"error": message, "kind": "usage"})),
        Error::System(message) => {
            Ok(json!({"error": message, "kind": if has_server { "system" } else { "no_server" }}))
        }
        Error::ClosedPipe => Err(error),
    }
}
