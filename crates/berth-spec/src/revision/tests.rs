//! Jobs that are given again and again with other entries, against a plain count of what has been run.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_core::job::Entries;

use super::*;
use crate::JobArgs;
use crate::options::{Options, from_words};
use crate::submitter::Submitter;

/// The entries of a store.
#[derive(Default)]
struct Disk(BTreeMap<u64, Vec<u8>>);

impl Disk {
    fn keep(&mut self, spool: Spool) {
        let keep = |chunks: Vec<Entries>| {
            for chunk in chunks {
                self.0.extend(chunk.indexes().zip(chunk.iter().map(<[u8]>::to_vec)));
            }
            Result::Ok(())
        };
        spool.drain(keep).unwrap();
    }

    /// What these tasks work on, each with its task's number, and whichever way round the columns are.
    fn work(&mut self, steps: &[Step], among: &IndexSet) -> Vec<(String, u64)> {
        let mut all = Vec::new();
        for step in steps {
            let x = step.program.columns.iter().position(|name| name[..] == *b"x");
            let mut take = |index, entry: &[u8]| {
                for (_, single) in singly(&step.program, entry).filter(|_| step.program.batch.is_some()) {
                    all.push((String::from_utf8(single).unwrap(), step.number(index)));
                }
                if step.program.batch.is_none() {
                    let mut fields = step.program.fields(entry);
                    fields.swap(0, x.unwrap_or(0));
                    all.push((String::from_utf8(fields.join(&0)).unwrap(), step.number(index)));
                }
                Ok(())
            };
            among
                .within(step.plan.indexes.clone())
                .for_each(|run| self.each_entry(step, run, &mut take).unwrap());
        }
        all.sort();
        all
    }
}

impl Stored for Disk {
    fn stored(&mut self, indexes: Range<u64>) -> Result<Entries> {
        let mut entries = Entries::starting_at(indexes.start);
        indexes.for_each(|index| entries.push(&self.0[&index]));
        Ok(entries)
    }
}

fn draft(flags: &[String], listed: Option<&[String]>) -> Draft {
    let mut options: Options = from_words(&Vec::from_iter(flags.iter().map(Into::into))).unwrap();
    options.task.inputs.source.listed =
        listed.map(|lines| lines.iter().map(|line| line.clone().into()).collect());
    JobArgs::new(None, vec!["true".into()], options).draft(&Submitter::silent()).unwrap()
}

fn values(random: &mut fastrand::Rng, most: usize) -> Vec<String> {
    Vec::from_iter((0..random.usize(1..=most)).map(|_| random.u8(1..6).to_string()))
}

fn pairs(xs: &[String], ys: &[String]) -> Vec<String> {
    Vec::from_iter(xs.iter().flat_map(|x| ys.iter().map(move |y| format!("{x}\0{y}"))))
}

/// `give` makes a draft, and says what work it asks for. In each round, some of the tasks that are to run succeed.
fn grow(give: impl Fn(&mut fastrand::Rng) -> (Draft, Vec<String>)) {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..40 {
        let (Draft { mut job, mut steps, entries, .. }, _) = give(&mut random);
        let (mut disk, mut succeeded) = (Disk::default(), live(&steps));
        disk.keep(entries);
        for _ in 0..5 {
            let (draft, mut wanted) = give(&mut random);
            let had = disk.work(&steps, &succeeded);
            let (standing, is_batched) = (Standing::at_submission(&job), steps[0].program.batch.is_some());
            let kept = Kept { job, steps, standing, succeeded, entries: &mut disk };
            let mut revision = kept.revise(draft, &[], "state").unwrap();
            disk.keep(revision.entries.take().unwrap());
            let (now, to_run) = (live(&revision.steps), revision.to_run());
            wanted.sort();
            assert_eq!(
                Vec::from_iter(disk.work(&revision.steps, &now).into_iter().map(|(work, _)| work)),
                wanted
            );
            // What counts as done was done, under the same number.
            let done = disk.work(&revision.steps, &now.without(&to_run));
            assert!(done.iter().all(|task| had.contains(task)), "{done:?} {had:?}");
            // A batch that has lost an entry runs its others again.
            for (work, _) in disk.work(&revision.steps, &to_run).iter().filter(|_| !is_batched) {
                let is_once = wanted.iter().filter(|other| *other == work).count() == 1;
                assert!(!is_once || had.iter().all(|(other, _)| other != work), "{work:?} runs again");
            }
            let lucky =
                to_run.ranges().flatten().filter(|_| random.u8(0..4) > 0).map(|index| index..index + 1);
            (succeeded, job, steps) =
                (revision.succeeded.union(&lucky.collect()), revision.job, revision.steps);
        }
    }
}

#[test]
fn lines_that_come_go_and_repeat_run_once() {
    grow(|random| {
        let lines = values(random, 8);
        (draft(&[], Some(&lines)), lines)
    });
}

#[test]
fn a_combination_is_known_whichever_factor_comes_first() {
    grow(|random| {
        let (xs, ys) = (values(random, 3), values(random, 3));
        let mut flags = [format!("--sweep=x={}", xs.join(",")), format!("--sweep=y={}", ys.join(","))];
        random.shuffle(&mut flags);
        (draft(&flags, None), pairs(&xs, &ys))
    });
}

#[test]
fn batches_of_any_size_cover_each_entry_once() {
    grow(|random| {
        let (lines, ys) = (values(random, 8), values(random, 2));
        let flags = [format!("--batch={}", random.u8(1..4)), format!("--sweep=y={}", ys.join(","))];
        (draft(&flags, Some(&lines)), pairs(&lines, &ys))
    });
}
