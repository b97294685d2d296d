//! `hq job open`, and what `hq submit --job` does with such a job.
//!
//! It is an open job without a command of its own: each submit adds a step.

use berth_client::Folder;
use berth_core::JobId;
use berth_core::job::{Intake, Template};
use berth_spec::{Draft, Extension, JobArgs};
use clap::Args;

use super::context::{Context, Words, unsupported};
use super::submit::drop_own_variables;
use crate::error::{Result, SUCCESS, refuse};
use crate::{options, show};

#[derive(Args)]
pub struct Open {
    #[arg(long, default_value = "job")]
    name: String,
    #[arg(long)]
    max_fails: Option<String>,
}

impl Open {
    pub(super) fn execute(self, context: &Context) -> Result<u8> {
        let words = Words::of("--open --no-placeholders --bind=none")
            .with("name", [self.name])
            .with("max-fails", self.max_fails);
        // No job can be drafted without a command, so it has one until then.
        let mut draft = JobArgs::new(None, vec!["true".into()], options::from_words(&words.0)?)
            .draft(&show::submitter())?;
        draft.job.pattern.iter_mut().for_each(|pattern| pattern.step.program.argv.clear());
        drop_own_variables(&mut draft.job);
        let id = context.global.connect()?.submit(draft)?.id;
        context.print_id(id, format!("Job {id} is open.")).map(|()| SUCCESS)
    }
}

/// Without ids of their own, the server numbers the tasks, so several callers can add at once.
pub fn add(folder: &mut Folder, id: JobId, draft: Draft, has_own_ids: bool) -> Result<()> {
    if folder.job(id)?.intake != Intake::Open {
        refuse!(
            "job {id} is not open; `hq job open` makes one that takes tasks until it is closed or cancelled"
        );
    } else if folder.submission(id)?.pattern.is_some_and(|pattern| !pattern.step.program.argv.is_empty()) {
        refuse!("job {id} has a command of its own, so give it tasks with `berth job add {id}`");
    } else if draft.job.script.as_ref().is_some_and(|script| script.text.is_some()) {
        refuse!(
            "{}; save it as a plain file",
            unsupported("--job with a script that is piped or needs mending")
        );
    } else if let Some(number) = draft.named_descriptors().first() {
        refuse!("/dev/fd/{number} is open only in this command, so tasks could not read it; use a file");
    }
    let Draft { job, mut steps, entries, .. } = draft;
    // The job's own folder is where it was opened.
    for step in &mut steps {
        step.program.cwd.get_or_insert_with(|| Template::literal(&job.folder[..]));
    }
    folder.add(id, Extension { steps, entries, has_own_ids })?;
    Ok(())
}
