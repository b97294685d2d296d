//! A trial with `berth run` and tasks that sleep, judged by the records that it leaves.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::{Tally, Trial, Variant};
use crate::Result;
use crate::measure::{json, number};
use crate::workspace::Workspace;

/// The time of a run that ignores its deadline counts from its worker's joining, which takes far less than this.
const START_UP: Duration = Duration::from_secs(3);
/// The exit code of a run that has tasks left for lack of time.
const OUT_OF_TIME: i32 = 4;

pub fn run(workspace: &Workspace, trial @ Trial { setting, variant, tasks }: &Trial) -> Result<Tally> {
    let folder = workspace.folder()?;
    let berth = |words: &str| {
        let mut command = workspace.berth(words);
        command.current_dir(&folder).args(["--dir", "state"]).stdin(Stdio::null());
        command
    };
    tasks.write_durations(folder.path())?;
    let (mut command, errors) = (berth("run"), folder.path().join("errors"));
    command.args(["--topology", &setting.topology()]);
    command.args(variant.knows_deadline().then(|| format!("--lifetime={}s", setting.lifetime.as_secs())));
    command.args(trial.job_words(folder.path())?).stdout(Stdio::null()).stderr(File::create(&errors)?);
    let mut child = command.spawn()?;
    let is_killed = *variant == Variant::IgnoringDeadline;
    if is_killed {
        std::thread::sleep(setting.lifetime + START_UP);
        kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM)?;
    }
    let status = child.wait()?;
    if !is_killed && status.code() != Some(if variant.knows_deadline() { OUT_OF_TIME } else { 0 }) {
        return Err(format!("the run has ended with {status}: {}", fs::read_to_string(errors)?).into());
    }

    let [worker] = &list(berth("worker list --all --json"))?[..] else {
        return Err(format!("the run did not have one worker: {}", fs::read_to_string(errors)?).into());
    };
    let (joined, left) = (number(worker, "started_at")?, number(worker, "ended_at")?);
    let end = if is_killed { joined + setting.lifetime.as_secs_f64() } else { left };
    if left < end {
        return Err(format!("the run has ended too early: {}", fs::read_to_string(errors)?).into());
    }
    let mut tally = Tally { finished_core_s: 0.0, held_s: end - joined, longest_s: 0.0 };
    for task in list(berth("task list --state succeeded --json"))? {
        let wall_s = number(&task, "wall_s")?;
        if !is_killed || number(&task, "started_at")? + wall_s <= end {
            (tally.finished_core_s, tally.longest_s) =
                (tally.finished_core_s + wall_s, tally.longest_s.max(wall_s));
        }
    }
    Ok(tally)
}

fn list(command: Command) -> Result<Vec<Value>> {
    Ok(serde_json::from_value(json(command)?)?)
}
