//! Getting a run's job into the store: new, resumed, or given again with more.

use std::ops::Range;

use berth_core::job::{Amendment, Entries, Outline, Standing, Step};
use berth_core::{IndexSet, JobId};
use berth_instance::succession;
use berth_server::{Revised, Store, Upload};
use berth_spec::revision::{Kept, Revision, Tally};
use berth_spec::{Draft, Spool, Stored};

use super::checks::Checks;
use super::unprinted;
use crate::error::{Error, Result, refuse};
use crate::show;

/// What the user has asked for.
pub enum Wish {
    Given(Box<Draft>),
    /// The folder's job as it is, with other requests and limits if there are any.
    Resumed(Box<Amendment>),
}

/// Says of each entry of a stream whether it is to make a task.
pub type IsWanted = Box<dyn FnMut(&[u8]) -> bool + Send>;

/// The entries of a job in a store, and those that are to be added from an index on.
pub struct EntriesOf<'a> {
    pub store: &'a Store,
    pub job: JobId,
    pub new: Option<(Range<u64>, Spool)>,
}

impl Stored for EntriesOf<'_> {
    fn stored(&mut self, indexes: Range<u64>) -> berth_spec::Result<Entries> {
        match self.new.as_mut().filter(|(new, _)| new.contains(&indexes.start)) {
            Some((_, spool)) => spool.stored(indexes),
            None => self
                .store
                .stored_entries(self.job, indexes)
                .map_err(|error| berth_spec::Error::Earlier(error.to_string())),
        }
    }
}

/// Works out what becomes of a folder's job, and says so. It changes nothing.
pub fn revise(store: &Store, id: JobId, wish: Wish, rerun: &[String]) -> Result<(Revision, IsWanted)> {
    let (job, standing, entries) = (
        store.job(id)?,
        Standing::clone(&*store.standing(id)?),
        &mut EntriesOf { store, job: id, new: None },
    );
    let (script, folder) = (job.script.clone().filter(berth_host::script::has_changed), job.folder.clone());
    let mut kept = Kept { job, steps: store.steps(id)?, standing, succeeded: store.succeeded(id)?, entries };
    let is_streamed = matches!(&wish, Wish::Given(draft) if draft.stream.is_some());
    let is_wanted: IsWanted = if is_streamed { Box::new(kept.lacks()?) } else { Box::new(|_| true) };
    let mut revision = match wish {
        Wish::Given(draft) => kept.revise(*draft, rerun, &store.folder().display().to_string())?,
        Wish::Resumed(amendment) => kept.resume(&amendment, rerun)?,
    };
    revision.succeeded = revision.succeeded.without(&unprinted::read(store.folder()));
    if let Some(script) = script.filter(|_| !revision.succeeded.is_empty()) {
        let effect = match revision.to_run().is_empty() {
            true => {
                "but its tasks have succeeded; to run the new text, add --rerun all or give another --dir"
            }
            false => "so the tasks that are left run another text than those before",
        };
        show::note(&format!("{} has changed, {effect}", show::safe(&script.path[..])));
    }
    if revision.job.folder != folder {
        show::note(&format!("the earlier tasks ran in {}; the rest run here", show::safe(&folder[..])));
    }
    if revision.drops_amendments {
        show::note(
            "requests or limits are given anew, so what was changed about them since the last command no longer holds",
        );
    }
    Ok((revision, is_wanted))
}

pub fn tally_in_words(Tally { kept, new, dropped, again }: Tally) -> String {
    let again = if again > 0 {
        format!("; {} that had succeeded will run again", show::number(again))
    } else {
        String::new()
    };
    format!(
        "{} kept, {} new, {} dropped{again}",
        show::number(kept),
        show::number(new),
        show::number(dropped)
    )
}

/// Its steps with what has been changed about all of them.
pub fn amended(Revision { steps, standing, .. }: &Revision, to_run: &IndexSet) -> Vec<Step> {
    let mut steps = steps.clone();
    for step in &mut steps {
        standing.amendments.general().into_iter().for_each(|amendment| amendment.apply(step));
        step.plan.is_dropped |= to_run.within(step.plan.indexes.clone()).next().is_none();
    }
    steps
}

/// `allocation` is the one that we are in. Gives also the steps that have tasks to run.
pub fn install(
    store: &Store,
    wish: Wish,
    rerun: &[String],
    checks: &Checks,
    allocation: Option<String>,
) -> Result<(JobId, Vec<Step>, IsWanted)> {
    let (id, wish) = match (store.job_of_run()?, wish) {
        (None, Wish::Resumed(_)) => {
            refuse!("{} holds no run to resume; give a command after --", store.folder().display())
        }
        (None, Wish::Given(draft)) => {
            let (upload, Draft { job, steps, entries, .. }) = (Upload::new()?, *draft);
            entries.drain(|chunks| Result::Ok(store.stage(upload, 0, &[], &chunks)?))?;
            let id = store.insert(&job, Outline::of(&steps).map_err(Error::Usage)?, &steps, upload, true)?.id;
            return Ok((id, steps, Box::new(|_| true)));
        }
        (Some(id), wish) => (id, wish),
    };
    let (revision, is_wanted) = revise(store, id, wish, rerun)?;
    let (to_run, tally) = (revision.to_run(), revision.tally);
    let (mut live, amendments) = (Vec::new(), &revision.standing.amendments);
    for step in revision.steps.iter().filter(|step| !step.plan.is_dropped) {
        let runs = amendments.split(step.plan.indexes.clone()).into_iter();
        for (number, run) in runs.filter(|(_, run)| to_run.within(run.clone()).next().is_some()) {
            let mut part = step.part(run);
            amendments.get(number).into_iter().for_each(|amendment| amendment.apply(&mut part));
            live.push(part);
        }
    }
    // Steps that are given now have been checked, but not with what has been changed about them.
    let is_unchecked = revision.entries.is_none() || *amendments != Default::default();
    is_unchecked.then(|| checks.run(&revision.job, &live)).transpose()?;
    let Revision { job, steps, entries, standing, succeeded, .. } = revision;
    store
        .unended_workers()?
        .iter()
        .try_for_each(|(_, worker)| succession::await_end(&worker.profile, &allocation, show::tell))?;
    let mut chunks = entries.map(Spool::into_chunks);
    store.resume(
        id,
        chunks.as_mut().map(|entries| Revised { job: &job, steps: &steps, entries }),
        &standing,
        &succeeded,
    )?;
    unprinted::clear(store.folder());
    if tally.new + tally.dropped + tally.again > 0 || (chunks.is_some() && job.pattern.is_none()) {
        show::say(&tally_in_words(tally));
    }
    let dir = berth_client::location::flag(store.folder());
    match standing.held.intersection(&to_run).len() {
        _ if standing.is_held && !to_run.is_empty() => {
            show::note(&format!("the job is held, and this run waits for `berth job release {id}{dir}`"))
        }
        0 => {}
        held => show::note(&format!(
            "this run waits for {} to be released, as by `berth task release {id} --state waiting{dir}`",
            show::count(held, "held task")
        )),
    }
    Ok((id, live, is_wanted))
}
