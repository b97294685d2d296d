//! Getting a run's job into the store: new, or resumed.

use berth_core::JobId;
use berth_core::job::{Outline, Step};
use berth_instance::succession;
use berth_server::{Store, Upload};

use super::checks::Checks;
use super::unprinted;
use crate::error::{Error, Result, refuse};
use crate::show;
use berth_spec::Draft;

/// Without a draft, the folder's job goes on as it was. `allocation` is the one that we are in.
pub fn install(
    store: &Store,
    draft: Option<Draft>,
    checks: &Checks,
    allocation: Option<String>,
) -> Result<JobId> {
    let folder = store.folder().display();
    match (store.job_of_run()?, draft) {
        (None, None) => refuse!("{folder} holds no run to resume; give a command after --"),
        (None, Some(draft)) => {
            let (upload, fingerprint) = (Upload::new()?, draft.fingerprint());
            draft.entries.drain(|chunks| Result::Ok(store.stage(upload, 0, &[], &chunks)?))?;
            let outline = Outline::of(&draft.steps).map_err(Error::Usage)?;
            Ok(store.insert(&draft.job, outline, &draft.steps, upload, Some(&fingerprint))?.id)
        }
        (Some((id, fingerprint)), Some(draft)) if fingerprint != draft.fingerprint() => {
            let commands = |steps: &[Step]| steps.iter().map(show::command).collect::<Vec<_>>();
            let other = if commands(&store.steps(id)?) == commands(&draft.steps) {
                "other entries or ids"
            } else {
                "another command"
            };
            refuse!(
                "{folder} holds a different job, with {other}; `berth run --dir {folder}` resumes that, and a new job needs another --dir"
            )
        }
        (Some((id, _)), draft) => {
            let (job, void) = (store.job(id)?, unprinted::read(store.folder()));
            let is_done = store.summary(id)?.counts.all_succeeded() && void.is_empty();
            if let Some(script) = job.script.as_ref().filter(|script| berth_host::script::has_changed(script))
            {
                show::note(&format!(
                    "{} has changed, {}",
                    show::safe(&script.path[..]),
                    if is_done {
                        "but its tasks have succeeded; to run the new text, give another --dir"
                    } else {
                        "so the tasks that are left run another text than those before"
                    }
                ));
            }
            match &draft {
                None if !store.summary(id)?.counts.all_succeeded() => checks.run(&job, &store.steps(id)?)?,
                Some(draft) if draft.job.folder != job.folder => {
                    show::note(&format!(
                        "the earlier tasks ran in {}; the rest run here",
                        show::safe(&job.folder[..])
                    ));
                }
                _ => {}
            }
            store.unended_workers()?.iter().try_for_each(|(_, worker)| {
                succession::await_end(&worker.profile, &allocation, show::tell)
            })?;
            store.resume(id, draft.as_ref().map(|draft| (&draft.job, &draft.steps[..])), &void)?;
            unprinted::clear(store.folder());
            Ok(id)
        }
    }
}
