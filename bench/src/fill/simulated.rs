//! A trial on a simulated clock.

use std::sync::Arc;
use std::time::Duration;

use berth_core::time::Allowance;
use berth_spec::{JobArgs, Submitter};
use clap::Parser;

use super::{Tally, Trial, Variant};
use crate::Result;
use crate::fake_worker::{self, Circumstances, FakeWorker};
use crate::simulation::{Simulation, StoredJob};
use crate::workspace::Workspace;

/// In lifetimes. A run that takes longer is stuck.
const PATIENCE: u32 = 50;

#[derive(Parser)]
struct CommandLine {
    #[command(flatten)]
    job: JobArgs,
}

/// As `berth run` would store it.
fn job(workspace: &Workspace, trial: &Trial) -> Result<StoredJob> {
    let folder = workspace.folder()?;
    let line = CommandLine::try_parse_from([vec!["run".into()], trial.job_words(folder.path())?].concat())?;
    let draft = line.job.draft(&Submitter::this_process(|_| {})).map_err(|error| error.to_string())?;
    if draft.steps.last().map(|step| step.plan.indexes.end) != Some(trial.tasks.seconds.len() as u64) {
        return Err("the job does not have the tasks of its workload".into());
    }
    let has_files = trial.variant != Variant::KnownDurations;
    Ok(StoredJob {
        steps: draft.steps,
        chunks: draft.entries.into_chunks().map(|chunk| chunk.map(Arc::new)).collect::<Result<_, _>>()?,
        input_bytes: if has_files { trial.tasks.input_bytes().to_vec() } else { Vec::new() },
    })
}

pub fn run(workspace: &Workspace, trial @ Trial { setting, variant, tasks }: &Trial) -> Result<Tally> {
    let (machine, epoch) = (fake_worker::machine(&setting.topology())?, Simulation::epoch());
    let circumstances = Circumstances {
        allowance: variant.knows_deadline().then(|| Allowance {
            end_ms: Some(epoch.unix_ms(epoch.instant + setting.lifetime)),
            lifetime: Some(setting.lifetime),
            ..Allowance::default()
        }),
        allocation: (setting.workers > 1).then(|| "slurm:1".into()),
        of_run: true,
        durations: Some(tasks.durations().collect()),
    };
    let worker = |token| FakeWorker::under(circumstances.clone(), &machine, token, epoch);
    let mut run = Simulation::new(epoch, (1..=setting.workers).map(worker).collect(), Duration::ZERO);
    run.submit(job(workspace, trial)?)?;

    let has_deadline = variant.knows_deadline() || *variant == Variant::IgnoringDeadline;
    let killed = epoch.instant + setting.lifetime * if has_deadline { 1 } else { PATIENCE };
    let is_done = |run: &Simulation| run.server.counts().unfinished() == 0;
    // The nodes of an allocation are paid for until the last has left.
    let is_held = |run: &Simulation| run.workers.iter().any(|worker| worker.exited.is_none());
    while run.now < killed && is_held(&run) && !is_done(&run) {
        run.advance_to_next_event(killed)?;
    }
    match (has_deadline, is_done(&run)) {
        (true, true) => return Err("all its tasks fit".into()),
        (false, false) => return Err("its tasks never finish".into()),
        _ => {}
    }
    Ok(Tally {
        finished_core_s: run.workers.iter().map(|worker| worker.finished.as_secs_f64()).sum(),
        held_s: (run.now - epoch.instant).as_secs_f64(),
        longest_s: tasks.durations().max().unwrap_or_default().as_secs_f64(),
    })
}
