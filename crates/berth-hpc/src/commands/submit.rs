//! `berth submit`

use std::ops::Range;

use berth_client::{Feed, Folder, Submitted};
use berth_core::JobId;
use berth_core::job::{Entries, Step};
use berth_spec::{Draft, Earlier, JobArgs};
use clap::Args;
use serde_json::json;

use super::run::checks::missing_image;
use super::run::dry::DryRun;
use super::{alloc, job};
use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::help::{self, Help};
use crate::options::{MachineOptions, Selection};
use crate::show;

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
    #[command(flatten)]
    help: Help,
}

impl Submit {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if self.help.is_wanted {
            return help::print_for_submit();
        }
        let submitter = &show::submitter().dry(self.dry_run);
        let draft = self.job.draft_after(&mut OnDemand { global, folder: None }, submitter)?;
        if self.dry_run {
            let (machine, folder) = (&self.machine.machine()?, &global.path()?);
            let dry_run = DryRun { machine, hosts: None, time: Default::default(), folder };
            return dry_run.print_draft(draft, global.json).map(|()| SUCCESS);
        }
        if let Some(flag) = self.machine.flags().first() {
            refuse!("{flag} is an option of `berth worker start`");
        }

        // It may be only on the nodes, or be made by an earlier job.
        if let Some(image) = draft.steps.first().and_then(|step| missing_image(&draft.job, step)) {
            show::warning(&format!("--container: there is no image {image} here"));
        }
        let (mut folder, feed) = (global.connect()?, Feed::of(&draft, submitter)?);
        let id = queue_and_warn(&mut folder, draft)?;
        show::print(if global.json { json!({"job": id.0}) } else { json!(id.0) })?;
        feed.map(|feed| folder.feed(id, feed, &mut |_| true)).transpose()?;
        match self.wait {
            true => job::wait(&mut folder, &[id]).map(|jobs| job::exit_code(&jobs)),
            false => Ok(SUCCESS),
        }
    }
}

/// Few jobs follow others, and the rest are drafted without a server.
struct OnDemand<'a> {
    global: &'a Global,
    folder: Option<Folder>,
}

impl OnDemand<'_> {
    fn folder(&mut self) -> berth_spec::Result<&mut Folder> {
        let path = self.global.path().map_err(|_| {
            berth_spec::Error::Refused("--after-each needs the state folder of a server".into())
        });
        let folder = self
            .folder
            .take()
            .map_or_else(|| Ok(Folder::connect(path?, show::tell)?), berth_spec::Result::Ok)?;
        Ok(self.folder.insert(folder))
    }
}

impl Earlier for OnDemand<'_> {
    fn job(&mut self, selection: &Selection) -> berth_spec::Result<(JobId, Vec<Step>, bool)> {
        Earlier::job(self.folder()?, selection)
    }

    fn stored(&mut self, job: JobId, indexes: Range<u64>) -> berth_spec::Result<Entries> {
        self.folder()?.stored(job, indexes)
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
