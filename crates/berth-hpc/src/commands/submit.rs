//! `berth submit`

use berth_core::JobId;
use berth_core::job::Step;
use berth_wire::api::{Request, Response};
use clap::Args;
use serde_json::json;

use super::run::dry::DryRun;
use super::{alloc, job};
use crate::cli::Global;
use crate::error::{Result, SUCCESS, refuse};
use crate::folder::{self, Folder, answer};
use crate::job::{Draft, JobArgs};
use crate::options::MachineOptions;
use crate::show;

/// Steps go to the server in frames of about this size.
const STEP_BATCH_BYTES: usize = 2 << 20;

#[derive(Args)]
#[command(override_usage = "berth submit [OPTIONS] [-- CMD... | SCRIPT]")]
pub struct Submit {
    /// Wait until the job has finished, and exit with 1 unless it succeeded
    #[arg(long)]
    wait: bool,
    /// Print where the first tasks would go on this machine or on --topology, and submit nothing
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    #[command(flatten)]
    job: JobArgs,
    #[command(flatten, next_help_heading = "Machine (for --dry-run)")]
    machine: MachineOptions,
}

impl Submit {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let draft = self.job.draft()?;
        if self.dry_run {
            let (machine, folder) = (&self.machine.machine()?, &folder::path(global)?);
            let dry_run = DryRun { machine, hosts: None, time: Default::default(), folder };
            return dry_run.print(draft, global.json).map(|()| SUCCESS);
        }
        if let Some(flag) = self.machine.flags().first() {
            refuse!("{flag} is an option of `berth worker start`");
        }

        let mut folder = Folder::connect(global)?;
        let id = queue_and_warn(&mut folder, draft)?;
        show::print(if global.json { json!({"job": id.0}) } else { json!(id.0) })?;
        match self.wait {
            true => job::wait(&mut folder, &[id]).map(|jobs| job::exit_code(&jobs)),
            false => Ok(SUCCESS),
        }
    }
}

/// Also says so if, as things are, the job will never start.
pub fn queue_and_warn(folder: &mut Folder, draft: Draft) -> Result<JobId> {
    let (id, too_large) = queue(folder, draft)?;
    if let Some(what) = too_large {
        show::warning(&format!("tasks ask for {what}; job {id} waits until a worker has that"));
    }
    // The job is accepted, so its id is due whatever becomes of this question.
    let _ = alloc::warn_of_wait(folder, id);
    Ok(id)
}

/// Gives the job's id, and what its tasks ask for if no worker could hold them.
pub fn queue(folder: &mut Folder, draft: Draft) -> Result<(JobId, Option<String>)> {
    let Draft { mut job, steps, entries, after } = draft;
    job.after = job::select(folder, &after)?.iter().map(|earlier| earlier.id).collect();
    entries.drain(|chunks| folder.call(&Request::Stage(Vec::new(), chunks)).map(drop))?;
    let (mut batch, mut batch_bytes): (Vec<Step>, _) = (Vec::new(), 0);
    for step in steps {
        if batch_bytes >= STEP_BATCH_BYTES {
            folder.call(&Request::Stage(std::mem::take(&mut batch), Vec::new()))?;
            batch_bytes = 0;
        }
        batch_bytes += berth_core::encode(&step).len();
        batch.push(step);
    }
    Ok(
        answer!(folder.call(&Request::Submit(job, batch))?, Response::Submitted(id, too_large) => (id, too_large)),
    )
}
