//! Running a job again, with more: what a folder has, against what is given now.
//!
//! Every task that the job has had keeps its index and its id. New ones are added at the end, and those that are no
//! longer given are marked as dropped. The steps are then cut anew, with today's command and options.

mod leaders;
mod matching;
mod merging;
mod returns;
mod staleness;
mod terms;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};

use berth_core::IndexSet;
use berth_core::job::select::{self, live};
use berth_core::job::{Amendment, Array, Intake, Job, Piece, Program, Standing, Step, Template};
use xxhash_rust::xxh3::xxh3_128;

use self::merging::Merged;
use crate::draft::Draft;
use crate::error::{Result, refuse};
use crate::lines::singly;
use crate::spool::{Spool, Stored};
use crate::submitter::Remark;

/// The job that a folder has.
pub struct Kept<'a> {
    pub job: Job,
    pub steps: Vec<Step>,
    pub standing: Standing,
    /// With those that have been dropped.
    pub succeeded: IndexSet,
    pub entries: &'a mut dyn Stored,
}

/// How many tasks are in the job as before, have come, and have gone.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub kept: u64,
    pub new: u64,
    pub dropped: u64,
    /// Those of the kept that have succeeded, and run again all the same.
    pub again: u64,
}

pub struct Revision {
    pub job: Job,
    pub steps: Vec<Step>,
    /// Of the new tasks. None if the job is as it was.
    pub entries: Option<Spool>,
    pub standing: Standing,
    /// The tasks whose success still counts.
    pub succeeded: IndexSet,
    pub tally: Tally,
    /// Whether what `job set` and `job retry` have changed gives way to other options.
    pub drops_amendments: bool,
    /// The tasks that were cancelled one by one, and those that are skipped because of them.
    blocked: IndexSet,
}

fn position_of(steps: &[Step], index: u64) -> usize {
    steps.partition_point(|step| step.plan.indexes.end <= index)
}

/// How a value reaches a shell is no part of the command.
fn same_words(one: &Program, other: &Program) -> bool {
    let bare = |Template(pieces): &Template| {
        let mut template = Template::default();
        template.extend(pieces.iter().filter(|piece| !matches!(piece, Piece::Export(_))).cloned());
        template
    };
    one.argv.iter().map(bare).eq(other.argv.iter().map(bare))
}

/// What differs between the work of two steps, if anything does. Requests, variables and paths of output may change freely.
fn difference(old: &Program, new: &Program) -> Option<&'static str> {
    let hooks = |program: &Program| {
        [&program.before, &program.then].map(|hook| hook.as_ref().map(|hook| hook.written.clone()))
    };
    let copies = |program: &Program| {
        Vec::from_iter(program.copies.iter().map(|copy| (copy.name.spelled(&program.columns), copy.digest)))
    };
    let stdin = |program: &Program| program.stdin.as_ref().map(|path| path.spelled(&program.columns));
    let staged = |program: &Program| {
        let paths = program.scratch.iter().flat_map(|scratch| scratch.templates());
        Vec::from_iter(paths.map(|path| path.spelled(&program.columns)))
    };
    let is_same_command = ((old.columns.is_empty() || old.columns == new.columns) && same_words(old, new))
        || old.spelled() == new.spelled();
    match () {
        () if !is_same_command => Some("another command"),
        () if hooks(old) != hooks(new) => Some("another --before or --then"),
        () if staged(old) != staged(new) => Some("another --stage-in or --stage-out"),
        () if copies(old) != copies(new) => Some("another text in --template"),
        () => (stdin(old) != stdin(new)).then_some("another --stdin"),
    }
}

/// An option that differs, and may or may not bear on a result: it is as often changed to mend a failure.
fn doubtful_difference(old: &Program, new: &Program) -> Option<&'static str> {
    let variables = |program: &Program| {
        let given = program.environment.iter().filter(|(name, _)| !name.starts_with(b"BERTH_"));
        HashMap::<_, _>::from_iter(
            given.map(|(name, value)| (name.to_vec(), value.spelled(&program.columns))),
        )
    };
    let cwd = |program: &Program| program.cwd.as_ref().map(|path| path.spelled(&program.columns));
    let all = [
        ("--env", variables(old) != variables(new)),
        ("--cwd", cwd(old) != cwd(new)),
        ("--setup", old.setup != new.setup),
        ("--container", old.container != new.container),
    ];
    all.into_iter().find_map(|(flag, differs)| differs.then_some(flag))
}

/// Whether the entries of a stream can be compared with those of these steps, field by field.
fn suits_stream(steps: &[Step], stream: &Program) -> bool {
    steps.iter().filter(|step| !step.plan.is_dropped).all(|Step { plan, program, .. }| {
        plan.entry_bytes.is_some()
            && program.columns == stream.columns
            && program.batch.is_some() == stream.batch.is_some()
    })
}

/// The tasks that `--rerun` names. Words go between commas, unless those are in brackets. `all` and a step's name
/// also mean the tasks that have been dropped, which would else come back with what they did before.
fn named(steps: &[Step], rerun: &[String], succeeded: &IndexSet) -> Result<IndexSet> {
    let mut chosen = IndexSet::default();
    let among = |text: &str| {
        let namesakes = steps.iter().filter(|step| step.name.as_deref() == Some(text));
        let found = select::among(steps, text);
        if found.is_empty() {
            found
        } else {
            found.union(&namesakes.map(|step| step.plan.indexes.clone()).collect())
        }
    };
    for text in rerun {
        let mut is_in_brackets = false;
        let words = text.split(|c| {
            is_in_brackets = c == '[' || (is_in_brackets && c != ']');
            c == ',' && !is_in_brackets
        });
        let whole = among(text);
        for word in Vec::from_iter(words).into_iter().filter(|_| whole.is_empty()) {
            chosen = chosen.union(&match (among(word), word) {
                (found, _) if !found.is_empty() => found,
                (_, "all") => steps.iter().map(|step| step.plan.indexes.clone()).collect(),
                (_, "failed") => live(steps).without(succeeded),
                _ => refuse!("--rerun {word}: the job has no such step or task; it takes names, numbers such as 3,7-9, `failed` or `all`"),
            });
        }
        chosen = chosen.union(&whole);
    }
    Ok(chosen)
}

impl Kept<'_> {
    /// With its command and entries as they are.
    pub fn resume(mut self, amendment: &Amendment, rerun: &[String]) -> Result<Revision> {
        if self.job.pattern.as_ref().is_some_and(|pattern| pattern.is_streamed)
            && self.standing.intake != Intake::Closed
        {
            refuse!(
                "this run had not read all of its --stream; repeat its command with the same input, and what has succeeded is passed over"
            );
        } else if !amendment.is_empty() {
            self.standing.amendments.add(amendment, None);
            self.standing.revision += 1;
        }
        let tally = Tally { kept: live(&self.steps).len(), ..Tally::default() };
        let Self { job, steps, standing, succeeded, .. } = self;
        Revision {
            job,
            steps,
            entries: None,
            standing,
            succeeded: succeeded.clone(),
            tally,
            drops_amendments: false,
            blocked: IndexSet::default(),
        }
        .settle(&succeeded, rerun, &HashSet::new(), &IndexSet::default())
    }

    /// `folder` is for messages.
    pub fn revise(mut self, mut draft: Draft, rerun: &[String], folder: &str) -> Result<Revision> {
        let is_workflow = |steps: &[Step]| steps.first().is_some_and(|step| step.name.is_some());
        let program_of = |job: &Job, steps: &[Step]| {
            let step = job
                .pattern
                .as_ref()
                .map(|pattern| &pattern.step)
                .or(steps.iter().find(|step| !step.plan.is_dropped));
            step.map(|step| step.program.clone())
        };
        let is_other_kind = is_workflow(&self.steps) != is_workflow(&draft.steps);
        let is_other_script = draft.script_digest.is_some()
            && draft.script_digest != self.job.script.as_ref().map(|script| script.digest);
        let of_programs = program_of(&self.job, &self.steps)
            .zip(program_of(&draft.job, &draft.steps))
            .and_then(|(old, new)| difference(&old, &new));
        let refusal = |what: &str| {
            refuse!(
                "{folder} holds a different job, with {what}; `berth run --dir {folder}` resumes that. To change it, add --rerun all, or --rerun failed to keep what has succeeded; a new job needs another --dir"
            )
        };
        if is_other_kind {
            refuse!(
                "{folder} holds a different job, with another command; `berth run --dir {folder}` resumes that, and a new job needs another --dir"
            );
        } else if let Some(what) = of_programs
            .or(is_other_script.then_some("another command"))
            .filter(|_| !is_workflow(&self.steps) && rerun.is_empty())
        {
            return refusal(what);
        } else if let Some(pattern) = draft.job.pattern.as_ref().filter(|pattern| pattern.is_streamed)
            && !suits_stream(&self.steps, &pattern.step.program)
        {
            refuse!(
                "{folder} holds a job with other kinds of entries; --stream goes on only with lines, with the same names in --sweep in the same order, and with --batch if the job has it"
            );
        }
        let Merged { steps, entries, changed, doubtful, lost, has_other_terms } =
            merging::merge(&mut self, &mut draft)?;
        let (before, now, end) =
            (live(&self.steps), live(&steps), self.steps.last().map_or(0, |step| step.plan.indexes.end));
        let kept = now.intersection(&(0..end).into()).len();
        let tally = Tally { kept, new: now.len() - kept, dropped: before.without(&now).len(), again: 0 };
        // A plain job's command changes only at the user's word, which also says what that means for the tasks that it has.
        let changed = if is_workflow(&steps) { changed } else { changed.without(&before) };
        let has_other_terms = has_other_terms
            || terms::differ_in_patterns(&self.job, &draft.job)
            || terms::differ_in_amended_order(&self.steps, &steps, &self.standing);
        let drops_amendments = (has_other_terms || draft.job.limits != self.job.limits)
            && self.standing.amendments != Default::default();
        let amendments = if drops_amendments { Default::default() } else { self.standing.amendments };
        let standing =
            Standing { intake: Standing::at_submission(&draft.job).intake, amendments, ..self.standing };
        if let Some(pattern) = &mut draft.job.pattern {
            pattern.step.array = steps
                .iter()
                .filter_map(|step| step.array.last())
                .max()
                .map(|id| Array::consecutive(id, 1))
                .unwrap_or_default();
        }
        let mut succeeded = self.succeeded.without(&changed);
        let digest = |job: &Job| job.script.as_ref().map(|script| script.digest);
        if digest(&self.job) != digest(&draft.job) {
            // Only the job knows its script, so a task that is away could not tell later which text it ran.
            succeeded = succeeded.intersection(&before).intersection(&now);
        }
        let back = returns::of_whole_steps(&self.steps, &steps);
        let revision = Revision {
            job: draft.job,
            steps,
            entries: Some(entries),
            standing,
            succeeded,
            tally,
            drops_amendments,
            blocked: IndexSet::default(),
        }
        .settle(&self.succeeded, rerun, &lost, &back)?;
        if let Some((flag, _)) =
            doubtful.iter().find(|(_, run)| revision.succeeded.within(run.clone()).next().is_some())
        {
            (draft.tell)(&Remark::Warning(format!(
                "tasks that have succeeded with another {flag} are kept; if it bears on their results, add --rerun with their step or `all`"
            )));
        }
        returns::note(&revision.steps, &revision.succeeded.intersection(&now).without(&before))
            .inspect(|note| (draft.tell)(note));
        Ok(revision)
    }

    /// For a stream that is read again: says of each entry whether the job lacks it. Those of batches go one by one.
    pub fn lacks(&mut self) -> Result<impl FnMut(&[u8]) -> bool + Send + use<>> {
        let mut known = HashMap::<u128, u32>::new();
        for step in self.steps.iter().filter(|step| !step.plan.is_dropped) {
            self.entries.each_entry(step, step.plan.indexes.clone(), &mut |_, entry| {
                let mut count = |entry: &[u8]| *known.entry(xxh3_128(entry)).or_default() += 1;
                match step.program.batch {
                    Some(_) => singly(&step.program, entry).for_each(|(_, single)| count(&single)),
                    None => count(entry),
                };
                Ok(())
            })?;
        }
        Ok(move |entry: &[u8]| {
            known.get_mut(&xxh3_128(entry)).filter(|count| **count > 0).map(|count| *count -= 1).is_none()
        })
    }
}

impl Revision {
    /// `back` are the tasks of the steps that had been dropped as a whole.
    fn settle(
        mut self,
        once_succeeded: &IndexSet,
        rerun: &[String],
        lost: &HashSet<u32>,
        back: &IndexSet,
    ) -> Result<Self> {
        let chosen = named(&self.steps, rerun, &self.succeeded)?;
        (self.succeeded, self.standing.cancelled) =
            (self.succeeded.without(&chosen), self.standing.cancelled.without(&chosen));
        loop {
            self.blocked = staleness::pass_on(
                &self.steps,
                &mut self.succeeded,
                once_succeeded,
                lost,
                &self.standing.cancelled,
            );
            // The step that stood in for one has often written the same files.
            let needed = returns::needed(&self.steps, &back.intersection(&self.succeeded), &self.to_run());
            if needed.is_empty() {
                break;
            }
            self.succeeded = self.succeeded.without(&needed);
        }
        self.tally.again = once_succeeded.without(&self.succeeded).intersection(&live(&self.steps)).len();
        Ok(self)
    }

    /// The tasks that wait, once it is stored.
    pub fn to_run(&self) -> IndexSet {
        live(&self.steps).without(&self.succeeded).without(&self.blocked)
    }
}
