//! `berth submit`

use berth_core::JobId;
use berth_core::job::{Script, Step};
use berth_wire::api::{Query, Request, Response};
use bstr::ByteSlice;
use clap::Args;
use serde_json::json;

use super::run::dry::DryRun;
use super::{alloc, job};
use crate::cli::Global;
use crate::error::{Result, SUCCESS, refuse};
use crate::folder::{self, Folder, answer};
use crate::options::MachineOptions;
use crate::show;
use berth_spec::{Draft, JobArgs};

/// Steps go to the server in frames of about this size.
const STEP_BATCH_BYTES: usize = 2 << 20;

/// So many of the newest jobs are checked for an older text of a script.
const JOBS_COMPARED: u64 = 4;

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
    let draft_descriptors = draft.named_descriptors();
    let Draft { mut job, steps, entries, after, .. } = draft;
    job.after = job::select(folder, &after)?.iter().map(|earlier| earlier.id).collect();
    if let Some(number) = draft_descriptors.first() {
        refuse!(
            "/dev/fd/{number} is open only in this command, as for a `<( )`, so tasks could not read it; use a file, or put it inside --shell"
        );
    } else if steps.iter().any(|step| step.plan.least_protocol > folder.protocol()) {
        refuse!(
            "the server is an older Berth, which cannot run this job as it is meant; restart it with `berth server stop --keep-workers` and `berth server start`"
        );
    } else if folder.protocol() == Some(1) {
        show::warning(
            "the server is an older Berth, so tasks get neither bash nor your limits; restart it and its workers",
        );
    }
    job.script.as_ref().map(|script| warn_of_changed_script(folder, script)).transpose()?;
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

/// Whoever is used to `sbatch` expects the jobs before to keep their text.
fn warn_of_changed_script(folder: &mut Folder, script: &Script) -> Result<()> {
    let last =
        answer!(folder.read(Query::LastJob)?, Response::Jobs(last) => last.first().map_or(0, |job| job.id.0));
    for earlier in job::in_range(folder, (last + 1).saturating_sub(JOBS_COMPARED)..last + 1)?
        .iter()
        .rev()
        .filter(|job| job.counts.unfinished() > 0)
    {
        let theirs =
            answer!(folder.read(Query::Steps(earlier.id, u32::MAX))?, Response::Steps(job, _) => job.script);
        if theirs.is_some_and(|theirs| {
            theirs.path == script.path && theirs.text.is_none() && theirs.digest != script.digest
        }) {
            show::warning(&format!(
                "{} has changed since job {} was submitted, whose tasks will run the new text too; --snapshot keeps a job's text",
                script.path.as_bstr(),
                earlier.id
            ));
            break;
        }
    }
    Ok(())
}
