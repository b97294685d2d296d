//! Tells the Python module which jobs have changed, and how.

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::time::Duration;

use berth_client::Folder;
use berth_client::events::{Filter, Topic};
use serde_json::{Value, json};

use crate::error::{Error, Result, refuse};
use crate::show;

/// How often Python is told to look for itself while there is no server.
const RETRY: Duration = Duration::from_millis(250);

pub fn relay(arguments: &[OsString]) -> Result<u8> {
    let [path] = arguments else { refuse!("this command is for Berth's own use") };
    std::thread::Builder::new().spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0);
    })?;
    loop {
        if let Err(Error::ClosedPipe) = follow_server(path.as_ref()) {
            return Err(Error::ClosedPipe);
        }
        tell(Value::Null)?;
        std::thread::sleep(RETRY);
    }
}

/// Null means that anything may have changed.
fn tell(changes: Value) -> Result<()> {
    show::print(json!({"value": changes}))
}

fn name_of(topic: Topic) -> &'static str {
    match topic {
        Topic::Ends => "end",
        Topic::Output => "output",
        _ => "progress",
    }
}

fn follow_server(path: &Path) -> Result<()> {
    let mut folder = Folder::glance(path.into())?;
    let mut subscription = folder
        .subscribe(Filter { jobs: Vec::new(), topics: vec![Topic::Progress, Topic::Ends, Topic::Output] })?;
    tell(Value::Null)?;
    while folder.is_live() {
        let update = folder.await_events(&mut subscription, Duration::MAX)?;
        let changes =
            update.events.iter().filter_map(|event| Some(json!([event.job?.0, name_of(event.news.topic())])));
        if update.has_news() {
            tell(if update.may_be_incomplete { Value::Null } else { changes.collect() })?;
        }
    }
    Ok(())
}
