//! `--setup`: shell text that runs once for a job on this node. Its tasks start from the variables that it leaves.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_core::job::{Environment, Job};
use berth_core::worker::Batch;
use bstr::ByteSlice;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::files::{in_memory, path};
use crate::failure::Failure;

const TIME_LIMIT: Duration = Duration::from_secs(600);
/// Tasks that wait ask many times a second, so after this they have all been cancelled.
const UNWANTED: Duration = Duration::from_secs(10);
/// A failure is believed this long. So a million tasks do not repeat it, and one that passes does not last.
const FAILURE_HOLDS: Duration = Duration::from_secs(10);
/// Beyond so many, that which was wanted longest ago is forgotten.
const MOST_KEPT: usize = 256;
const CAUSE_BYTES: usize = 2000;

/// `module` and `conda` are functions of login shells, so they are defined when first called. The first command of the
/// text itself that fails ends it; `set -e` would also reach into those functions, and into scripts that are sourced.
const SCRIPT: &str = r#"exec 9>&1 >&2
declare -F module >/dev/null || module() {
    local init
    for init in "$MODULESHOME/init/bash" /etc/profile.d/{lmod,z00_lmod,modules}.sh /usr/share/lmod/lmod/init/bash; do
        [ -r "$init" ] && { unset -f module; . "$init"; module "$@"; return; }
    done
    echo "module: this node has neither Lmod nor Environment Modules"; return 127
}
declare -F conda >/dev/null || conda() {
    local hook; hook=$(command "${CONDA_EXE:-conda}" shell.bash hook) && unset -f conda && eval "$hook" && conda "$@"
}
declare -F micromamba >/dev/null || micromamba() {
    local hook; hook=$(command "${MAMBA_EXE:-micromamba}" shell hook -s bash) && unset -f micromamba && eval "$hook" && micromamba "$@"
}
[ -z "$2" ] || umask "$2"
trap '[ $? != 0 ] || exec /usr/bin/env -0 >&9' EXIT
trap '((${#BASH_SOURCE[@]})) || exit' ERR
eval "set --; $1""#;

struct Run {
    wanted: Instant,
    /// That of its job. A retry must not meet the failure that it was to mend.
    revision: u32,
    end: Option<(Instant, Result<Arc<Environment>, String>)>,
}

type Runs = Mutex<HashMap<(JobId, Vec<u8>), Run>>;

#[derive(Default)]
pub struct Setups(Arc<Runs>);

impl Setups {
    /// Fails with [`Failure::NotYet`] while the text runs, on a thread of its own.
    pub fn variables(
        &self,
        Batch { loan, job, .. }: &Batch,
        text: &[u8],
        before: impl FnOnce() -> Environment,
    ) -> Result<Arc<Environment>, Failure> {
        let (key, mut runs, now) = ((loan.step.job, text.to_vec()), self.0.lock(), Instant::now());
        if let Some(run) = runs.get_mut(&key) {
            run.wanted = now;
            match &run.end {
                None => return Err(Failure::NotYet),
                Some((when, Err(_))) if loan.revision > run.revision || now > *when + FAILURE_HOLDS => {}
                Some((_, result)) => return result.clone().map_err(Failure::Cause),
            }
        }
        if runs.len() >= MOST_KEPT {
            let ended = runs.iter().filter(|(_, run)| run.end.is_some());
            ended
                .min_by_key(|(_, run)| run.wanted)
                .map(|(key, _)| key.clone())
                .and_then(|key| runs.remove(&key));
        }
        let (all, ours, job, before) = (self.0.clone(), key.clone(), job.clone(), before());
        let body = move || {
            let is_wanted = || all.lock()[&ours].wanted.elapsed() < UNWANTED;
            let result = run(&job, &ours.1, &before, is_wanted)
                .unwrap_or_else(|error| Some(Err(format!("cannot run bash for its --setup: {error}"))));
            match result {
                Some(result) => {
                    _ = all
                        .lock()
                        .get_mut(&ours)
                        .map(|run| run.end = Some((Instant::now(), result.map(Arc::new))))
                }
                None => _ = all.lock().remove(&ours),
            }
        };
        crate::thread("setup", body).map_err(|error| Failure::of("run its --setup", error))?;
        runs.insert(key, Run { wanted: now, revision: loan.revision, end: None });
        Err(Failure::NotYet)
    }
}

fn contents(mut file: File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).map(|_| bytes)
}

/// None if nobody has waited for its end.
fn run(
    job: &Job,
    text: &[u8],
    before: &Environment,
    is_wanted: impl Fn() -> bool,
) -> io::Result<Option<Result<Environment, String>>> {
    if !path(&job.folder).is_dir() {
        return Ok(Some(Err(format!("there is no folder {}", job.folder.as_bstr()))));
    }
    let (variables, output) = (in_memory()?, in_memory()?);
    let mut command = Command::new(path(&super::shell::BASH_OR_SH[0]));
    command.args(["--norc", "-c", SCRIPT, "--setup"]).arg(OsStr::from_bytes(text));
    command.arg(job.umask.map(|mask| format!("{mask:o}")).unwrap_or_default());
    command.env_clear().envs(before.iter().map(|(name, value)| (path(name), path(value))));
    command.current_dir(path(&job.folder)).process_group(0);
    command.stdin(Stdio::null()).stdout(variables.try_clone()?).stderr(output.try_clone()?);
    let (mut child, begun) =
        (berth_host::child::tie_with(&mut command, Signal::SIGKILL).spawn()?, Instant::now());
    let status = loop {
        match child.try_wait()? {
            None if begun.elapsed() < TIME_LIMIT && is_wanted() => {}
            status => break status,
        }
        std::thread::sleep(
            (begun.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(100)),
        );
    };
    // What it has left behind would be taken for some task's.
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    child.wait()?;
    let (variables, output) = (contents(variables)?, contents(output)?);
    let how = match status {
        None if begun.elapsed() < TIME_LIMIT => return Ok(None),
        None => format!("has not ended within {} minutes", TIME_LIMIT.as_secs() / 60),
        Some(status) if !status.success() && output.is_empty() => {
            format!("has failed ({status}) without a word, as it does if it ends with a test that is false")
        }
        Some(status) if !status.success() => format!("has failed ({status})"),
        Some(_) if variables.is_empty() => "has left no variables, as after `exec` or a trap on EXIT".into(),
        Some(_) => {
            let pairs = variables.split_str("\0").filter_map(|pair| pair.split_once_str("="));
            let own = pairs.filter(|(name, _)| !matches!(*name, b"_" | b"SHLVL" | b"OLDPWD"));
            return Ok(Some(Ok(own.map(|(name, value)| (name.to_vec(), value.to_vec())).collect())));
        }
    };
    let end = output[output.len().saturating_sub(CAUSE_BYTES)..].to_str_lossy();
    let words = Vec::from_iter(end.split_whitespace()).join(" ");
    Ok(Some(Err(format!("its --setup {how}{}{words}", if words.is_empty() { "" } else { ": " }))))
}
