//! A job's steps as the server needs them: no commands, and what steps have in common only once.

use std::collections::BTreeMap;
use std::ops::Range;

use super::array::MAX_TASKS;
use super::step::{Plan, Step};
use crate::encode;

/// Each step takes room in the server's memory, unlike the tasks of an array, and so does each need.
pub const MAX_STEPS: usize = 2_000_000;
const MAX_NEEDS: usize = 50_000_000;

#[derive(Clone, Debug, Default)]
pub struct Outline {
    terms: Vec<Plan>,
    /// The positions of the terms, by their encoding.
    known: BTreeMap<Vec<u8>, u32>,
    steps: Vec<Outlined>,
    /// Of all steps, one after another.
    needs: Vec<u32>,
    /// If not, its steps are all parts of one.
    pub is_workflow: bool,
}

/// Its indexes and its needs start where those of the step before it end.
#[derive(Clone, Copy, Debug, Default)]
struct Outlined {
    indexes_end: u64,
    needs_end: u32,
    terms: u32,
}

impl Outline {
    pub fn of<'a>(steps: impl IntoIterator<Item = &'a Step>) -> Result<Self, String> {
        let mut outline = Self::default();
        steps.into_iter().try_for_each(|step| outline.push(step))?;
        outline.check().map(|()| outline)
    }

    pub fn push(&mut self, step @ Step { plan, .. }: &Step) -> Result<(), String> {
        let is_headed = |head: u32| {
            head as usize == self.steps.len()
                || self
                    .steps
                    .get(head as usize)
                    .is_some_and(|first| self.terms[first.terms as usize].head == Some(head))
        };
        if plan.indexes.start != self.task_count() || !step.is_sound() || !plan.head.is_none_or(is_headed) {
            return Err(format!("the step that starts at task index {} is malformed", self.task_count()));
        }
        if plan.indexes.end > MAX_TASKS {
            return Err(format!("a job can have at most {MAX_TASKS} tasks"));
        }
        if self.steps.len() >= MAX_STEPS || self.needs.len() + plan.needs.len() > MAX_NEEDS {
            return Err(format!(
                "a workflow can have at most {MAX_STEPS} [[task]] tables and {MAX_NEEDS} needs"
            ));
        }
        let terms = plan.terms();
        let terms = match self.terms.last() == Some(&terms) {
            true => self.terms.len() as u32 - 1,
            false => *self.known.entry(encode(&terms)).or_insert_with(|| {
                self.terms.push(terms);
                self.terms.len() as u32 - 1
            }),
        };
        self.is_workflow = step.name.is_some();
        self.needs.extend(&plan.needs);
        self.steps.push(Outlined {
            indexes_end: plan.indexes.end,
            needs_end: self.needs.len() as u32,
            terms,
        });
        Ok(())
    }

    /// Once all steps are there, finds what would keep them from ever finishing.
    pub fn check(&self) -> Result<(), String> {
        let is_head = |need: &u32| {
            (*need as usize) < self.steps.len()
                && self.plan(*need as usize).head.is_none_or(|head| head == *need)
        };
        let has_leaders = |position| {
            let mut own = self.plan(position).follows.iter().filter(|follow| follow.job.is_none());
            own.all(|follow| {
                follow.shift != 0 && follow.leaders(self.indexes(position)).end <= self.task_count()
            })
        };
        if !self.needs.iter().all(is_head) || !(0..self.steps.len()).all(has_leaders) {
            Err("one of its tasks needs a task that it does not have".into())
        } else {
            // All parts of a step have the same needs, so their head speaks for them.
            let cycle = find_cycle(self.steps.len(), |position| self.needs(position));
            cycle.map_or(Ok(()), |_| Err("its tasks need each other".into()))
        }
    }

    pub fn step_count(&self) -> usize {
        self.steps.len()
    }

    /// With those that have been dropped.
    pub fn task_count(&self) -> u64 {
        self.before(self.steps.len()).indexes_end
    }

    /// The different plans that its steps have, apart from their indexes and needs, which are empty here.
    pub fn terms(&self) -> &[Plan] {
        &self.terms
    }

    /// A position in [`Self::terms`].
    pub fn terms_of(&self, position: usize) -> usize {
        self.steps[position].terms as usize
    }

    pub fn plan(&self, position: usize) -> &Plan {
        &self.terms[self.terms_of(position)]
    }

    pub fn indexes(&self, position: usize) -> Range<u64> {
        self.before(position).indexes_end..self.steps[position].indexes_end
    }

    pub fn needs(&self, position: usize) -> &[u32] {
        &self.needs[self.before(position).needs_end as usize..self.steps[position].needs_end as usize]
    }

    fn before(&self, position: usize) -> Outlined {
        position.checked_sub(1).map(|last| self.steps[last]).unwrap_or_default()
    }
}

/// Steps of which each needs the next, and the last the first.
pub fn find_cycle<'a>(count: usize, needs: impl Fn(usize) -> &'a [u32]) -> Option<Vec<usize>> {
    #[derive(Clone, Copy, PartialEq)]
    enum Mark {
        Unseen,
        OnPath,
        Done,
    }
    let mut marks = vec![Mark::Unseen; count];
    for root in 0..count {
        // A stack of our own, since a chain may be a million steps long.
        let mut path = vec![(root, needs(root).iter())];
        while let Some((step, rest)) = path.last_mut() {
            marks[*step] = Mark::OnPath;
            match rest.next().map(|need| *need as usize) {
                None => {
                    marks[*step] = Mark::Done;
                    path.pop();
                }
                Some(need) if marks[need] == Mark::OnPath => {
                    return Some(
                        path.iter().map(|(step, _)| *step).skip_while(|step| *step != need).collect(),
                    );
                }
                Some(need) if marks[need] == Mark::Unseen => path.push((need, needs(need).iter())),
                Some(_) => {}
            }
        }
    }
    None
}
