//! Running `--on-finish`. It is struck off only when it has ended, so after a crash it may run twice but never not at all.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::State;
use nix::sys::signal::Signal;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

use super::{Notice, Shared};
use crate::store::Finish;

pub(super) const TIME_LIMIT: Duration = Duration::from_secs(300);
/// A thousand jobs that are cancelled together must not swamp a login node.
const MOST_AT_ONCE: usize = 4;

/// It holds whether some may be due or running.
pub(super) type Due = watch::Sender<bool>;

pub(super) async fn run(shared: Arc<Shared>) {
    let (mut due, mut last, mut running) = (shared.finishes.subscribe(), 0, JoinSet::new());
    loop {
        due.mark_unchanged();
        while running.len() < MOST_AT_ONCE
            && let Ok(Some((serial, finish))) = shared.with_store(move |store| store.next_finish(last)).await
        {
            running.spawn(see_through(shared.clone(), serial, finish));
            last = serial;
        }
        if running.is_empty() && !due.has_changed().unwrap_or(false) {
            shared.finishes.send_replace(false);
            due.mark_unchanged();
        }
        tokio::select! {
            _ = due.changed() => {}
            Some(_) = running.join_next() => {}
        }
    }
}

async fn see_through(shared: Arc<Shared>, serial: u64, finish: Finish) {
    let ((sender, end), id) = (oneshot::channel(), finish.id);
    let Ok(folder) = shared.with_store(|store| Ok(store.folder().to_owned())).await else { return };
    let body = move || _ = sender.send(execute(&finish, folder.as_os_str()));
    let _ = std::thread::Builder::new().name("on-finish".into()).spawn(body);
    if let Err(error) = end.await.map_err(io::Error::other).flatten() {
        let warning = format!("the --on-finish of job {id} has failed: {error}");
        tracing::warn!("{warning}");
        shared.notify(Notice::Warning(warning));
    }
    // If this fails, the next server runs it again.
    let _ = shared.with_store(move |store| store.drop_finish(serial)).await;
}

/// What it prints goes where our own messages do.
fn execute(Finish { id, job, state, counts }: &Finish, state_folder: &OsStr) -> io::Result<()> {
    let mut command = match berth_host::find_program(b"bash", None, b"/") {
        Ok(bash) => Command::new(bash),
        Err(_) => Command::new("/bin/sh"),
    };
    command
        .arg("-c")
        .arg(OsStr::from_bytes(job.on_finish.as_ref().map_or(&[], |text| &text[..])))
        .env_clear();
    command.envs(["PATH", "HOME", "USER"].iter().filter_map(|name| Some((name, std::env::var_os(name)?))));
    command.envs(
        job.environment.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))),
    );
    command.env("BERTH_DIR", state_folder).env("BERTH_JOB", id.to_string());
    command.env("BERTH_JOB_NAME", &job.name).env("BERTH_JOB_STATE", state.name());
    for state in State::ALL.into_iter().filter(|state| state.is_final()) {
        command.env(format!("BERTH_{}", state.name().to_uppercase()), counts[state].to_string());
    }
    berth_host::child::tie_with(&mut command, Signal::SIGTERM);
    command.current_dir(OsStr::from_bytes(&job.folder)).stdin(Stdio::null());
    let (mut child, begun) =
        (command.stdout(io::stderr().as_fd().try_clone_to_owned()?).spawn()?, Instant::now());
    loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(io::Error::other(status.to_string())),
            None if begun.elapsed() < TIME_LIMIT => std::thread::sleep(Duration::from_millis(10)),
            None => {
                child.kill().and_then(|()| child.wait())?;
                return Err(io::Error::other(format!("it was killed after {} s", TIME_LIMIT.as_secs())));
            }
        }
    }
}
