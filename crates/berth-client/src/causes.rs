//! A job's failures, grouped by what seems to have caused them.

use std::collections::HashMap;

use berth_core::{IndexSet, JobId, Outcome, State};
use berth_wire::api::{Extra, TaskDetails, TaskSummary};
use bstr::ByteSlice;

use crate::error::Result;
use crate::folder::Folder;
use crate::tasks::TaskFilter;

/// So many failures are looked at, which takes about a second.
const MOST_EXAMINED: usize = 20_000;
/// If one outcome has more kinds of last words than this, those tell nothing about causes.
const MOST_KINDS: usize = 5;
/// The largest are kept.
const MOST_CAUSES: usize = 10;

pub struct Cause {
    pub outcome: Outcome,
    pub numbers: IndexSet,
    /// What all its tasks have in common, and some other task does not.
    pub host: Option<String>,
    pub parameters: Vec<(Vec<u8>, Vec<u8>)>,
    /// The first of them.
    pub example: TaskDetails,
}

/// Text without what differs from task to task: its own parameters, and numbers.
fn gist(text: &[u8], task: &TaskSummary) -> Vec<u8> {
    let values = task.parameters.iter().map(|(_, value)| value).filter(|value| value.len() > 2);
    let mut text = values.fold(text.to_vec(), |text, value| text.replace(&value[..], ""));
    text.retain(|byte| !byte.is_ascii_digit() && !b".-+ ".contains(byte));
    text
}

/// Its step, and how it has ended.
fn kind(task: &TaskSummary) -> (Option<&str>, Vec<u8>) {
    let outcome = match task.last.as_ref().and_then(|last| last.outcome.as_ref()) {
        Some(Outcome::CouldNotStart(why)) => gist(why.as_bytes(), task),
        other => format!("{other:?}").into(),
    };
    (task.name.as_deref().and_then(|name| name.split('[').next()), outcome)
}

/// Of a task that was killed, they are only what it happened to say last.
fn last_words(task: &TaskSummary) -> Vec<u8> {
    let has_spoken = task.last.as_ref().is_some_and(|last| matches!(last.outcome, Some(Outcome::Exited(_))));
    let line = task
        .last_words
        .as_ref()
        .filter(|_| has_spoken)
        .and_then(|words| words.lines().rfind(|line| line.iter().any(u8::is_ascii_alphabetic)));
    gist(line.unwrap_or_default(), task)
}

fn grouped<'a, K: std::hash::Hash + Eq>(
    tasks: impl IntoIterator<Item = &'a TaskSummary>,
    key: impl Fn(&'a TaskSummary) -> K,
) -> Vec<Vec<&'a TaskSummary>> {
    let mut groups: HashMap<K, Vec<_>> = HashMap::new();
    tasks.into_iter().for_each(|task| groups.entry(key(task)).or_default().push(task));
    groups.into_values().collect()
}

fn host(task: &TaskSummary) -> Option<&String> {
    task.last.as_ref().map(|last| &last.host)
}

impl Folder {
    /// The largest first. They may not cover all failures.
    pub fn causes(&mut self, job: JobId) -> Result<Vec<Cause>> {
        let (all, extra, mut failed) =
            (&(0..u64::MAX).into(), self.speaks(3).then_some(Extra::LastWords), Vec::new());
        for page in self.task_pages(job, all, &TaskFilter::in_states(&[State::Failed]), extra) {
            failed.extend(page?);
            if failed.len() >= MOST_EXAMINED {
                break;
            }
        }
        let by_words = |alike: Vec<_>| {
            Some(grouped(alike.iter().copied(), last_words))
                .filter(|kinds| kinds.len() <= MOST_KINDS)
                .unwrap_or(vec![alike])
        };
        let mut groups = Vec::from_iter(grouped(&failed, kind).into_iter().flat_map(by_words));
        groups.sort_by_key(|group| (std::cmp::Reverse(group.len()), group[0].index));
        let cause = |group: Vec<&TaskSummary>| {
            let (first, succeeded) = (group[0], TaskFilter::in_states(&[State::Succeeded]));
            // Its neighbours, and those at the job's start.
            let mut others = Vec::new();
            for from in [0, first.index].into_iter().filter(|_| group.len() > 1) {
                others.extend(self.task_page(job, from, &succeeded.states)?.0);
            }
            let others = || others.iter().chain(&failed).filter(|other| kind(other).0 == kind(first).0);
            let is_telling = |has: &dyn Fn(&TaskSummary) -> bool| {
                group.len() > 1 && group.iter().all(|task| has(task)) && !others().all(has)
            };
            let shared = first
                .parameters
                .iter()
                .filter(|parameter| is_telling(&|task| task.parameters.contains(parameter)));
            Ok(Cause {
                outcome: first.last.as_ref().and_then(|last| last.outcome.clone()).unwrap_or(Outcome::Lost),
                numbers: group.iter().map(|task| task.number..task.number + 1).collect(),
                host: host(first).filter(|_| is_telling(&|task| host(task) == host(first))).cloned(),
                parameters: shared.map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
                example: self.task(job, first.index)?,
            })
        };
        groups.into_iter().take(MOST_CAUSES).map(cause).collect()
    }
}
