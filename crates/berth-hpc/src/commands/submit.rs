//! `berth submit`

use berth_client::Submitted;
use berth_core::JobId;
use clap::Args;
use serde_json::json;

use super::run::dry::DryRun;
use super::{alloc, job};
use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::MachineOptions;
use crate::show;
use berth_client::Folder;
use berth_spec::{Draft, JobArgs};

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
        let draft = self.job.draft(&show::submitter())?;
        if self.dry_run {
            let (machine, folder) = (&self.machine.machine()?, &global.path()?);
            let dry_run = DryRun { machine, hosts: None, time: Default::default(), folder };
            return dry_run.print(draft, global.json).map(|()| SUCCESS);
        }
        if let Some(flag) = self.machine.flags().first() {
            refuse!("{flag} is an option of `berth worker start`");
        }

        let mut folder = global.connect()?;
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
    let Submitted { id, too_large } = folder.submit(draft)?;
    if let Some(what) = too_large {
        show::warning(&format!("tasks ask for {what}; job {id} waits until a worker has that"));
    }
    // The job is accepted, so its id is due whatever becomes of this question.
    let _ = alloc::warn_of_wait(folder, id);
    Ok(id)
}
