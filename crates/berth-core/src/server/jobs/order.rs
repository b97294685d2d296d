//! What comes after what: jobs after jobs, steps after steps and tasks after tasks.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Jobs, step_ids};
use crate::job::{Follow, Intake};
use crate::server::records::OpenJob;
use crate::{IndexSet, JobId, State, StepId};

/// Of an end.
pub(super) enum News {
    Tasks(JobId, Range<u64>, State),
    /// With the position of its head.
    Step(StepId),
    /// It may be over, though no step has ended just now.
    Job(JobId),
}

/// The tasks of one job, as those that follow them need to know them. The rest have succeeded.
pub(in crate::server) struct Leaders {
    pub unfinished: IndexSet,
    pub failed: IndexSet,
}

impl Jobs {
    /// Works out anew what these open jobs wait for, and skips what waits in vain. `leaders` has every job that they follow.
    pub fn link(&mut self, jobs: &[&OpenJob], leaders: &BTreeMap<JobId, Leaders>) {
        // Nothing ends until all know whom to tell.
        let doomed =
            Vec::from_iter(jobs.iter().map(|job| (self.link_tasks(job.id, leaders), self.link_steps(job))));
        for (job, (tasks, steps)) in jobs.iter().zip(doomed) {
            tasks.into_iter().for_each(|indexes| self.skip(job.id, indexes));
            match steps {
                Some(steps) => steps.into_iter().for_each(|step| self.close(step, State::Skipped)),
                None => self.close_job(job.id, State::Skipped),
            }
            self.news.push(News::Job(job.id));
        }
        self.propagate();
    }

    /// Gives the tasks whose leaders have failed.
    fn link_tasks(&mut self, job: JobId, leaders: &BTreeMap<JobId, Leaders>) -> Vec<Range<u64>> {
        let (mut doomed, is_revised) = (Vec::new(), self.open[&job].standing.revision > 0);
        for id in step_ids(job, self.open[&job].steps.len()) {
            let (terms, indexes) = (self[id].terms.clone(), self[id].indexes.clone());
            if self[id].counts()[State::Waiting] == 0
                || (terms.follows.is_empty() && !is_revised && !terms.learns_memory())
            {
                continue;
            }
            for follow in &terms.follows {
                let (theirs, wanted) = (follow.job.unwrap_or(job), follow.leaders(indexes.clone()));
                let Leaders { unfinished, failed } = &leaders[&theirs];
                unfinished
                    .within(wanted.clone())
                    .for_each(|run| self.edges.add(theirs, run, (job, follow.shift)));
                doomed.extend(
                    failed
                        .within(wanted)
                        .flat_map(|run| unfinished.gaps(run))
                        .map(|run| follow.followers(run)),
                );
            }
            self.reconsider(job, indexes);
        }
        doomed
    }

    /// Gives the steps that need one which has failed, or None if a job has that all of them come after.
    fn link_steps(&mut self, OpenJob { id, after, tolerates, .. }: &OpenJob) -> Option<Vec<StepId>> {
        let state_now = |(job, stored): &(JobId, State)| match self.ended.get(job) {
            _ if self.open.contains_key(job) => State::Waiting,
            ended => ended.map_or(*stored, |(state, _)| *state),
        };
        let is_doomed =
            after.iter().any(|earlier| state_now(earlier).is_setback() && !tolerates.contains(&earlier.0));
        let awaited = Vec::from_iter(
            after.iter().filter(|earlier| !state_now(earlier).is_final()).map(|(job, _)| *job),
        );
        for earlier in awaited {
            if self.job_mut(*id).after.insert(earlier) {
                self.dependents.entry(earlier).or_default().push(*id);
            }
        }
        let (job, mut doomed) = (&self.open[id], Vec::new());
        let mut blockers = vec![job.after.len() as u32 + u32::from(job.standing.is_held); job.steps.len()];
        for head in 0..job.steps.len() as u32 {
            let counts = job.counts_of(head);
            for &position in job.dependents.get(head).iter().filter(|_| !counts.all_succeeded()) {
                if counts.unfinished() > 0 {
                    blockers[position as usize] += 1;
                } else if !job.steps[position as usize].terms.tolerates.contains(&head) {
                    doomed.push(StepId { job: *id, position });
                }
            }
        }
        step_ids(*id, blockers.len())
            .zip(blockers)
            .for_each(|(step, blockers)| self.set_blockers(step, blockers));
        (!is_doomed).then_some(doomed)
    }

    fn skip(&mut self, job: JobId, indexes: Range<u64>) {
        for (position, part) in self.open[&job].steps_with(indexes) {
            let id = StepId { job, position };
            self.take_out(id, part)
                .into_iter()
                .for_each(|(tries, run)| self.rule(id, tries, run, State::Skipped));
        }
    }

    /// The tasks that wait and are on no loan.
    pub fn at_rest(&self, job: JobId) -> Vec<Range<u64>> {
        let steps = self
            .open
            .get(&job)
            .into_iter()
            .flat_map(|job| &job.steps)
            .filter(|step| step.counts()[State::Waiting] > 0);
        steps
            .flat_map(|step| Vec::from_iter(step.progress().at_rest().flat_map(|(_, set)| set.ranges())))
            .collect()
    }

    /// A leader for which the task still waits.
    pub fn awaited_by(&self, id: StepId, index: u64) -> Option<(JobId, u64)> {
        self[id].terms.follows.iter().find_map(|follow| {
            let job = follow.job.unwrap_or(id.job);
            Some((job, self.edges.pending(job, follow.leaders(index..index + 1)).next()?.start))
        })
    }

    fn unblock(&mut self, id: StepId) {
        self.set_blockers(id, self[id].blockers - 1);
    }

    /// Passes ends on to what comes after them. A loop and not recursion, since a failure may run down a chain of a million.
    pub fn propagate(&mut self) {
        let mut touched = Vec::new();
        loop {
            match self.news.pop() {
                Some(News::Tasks(job, indexes, state)) => self.tell_followers(job, indexes, state),
                Some(News::Job(job)) => touched.push(job),
                Some(News::Step(id)) => {
                    if self.open[&id.job].is_workflow {
                        self.end_course(id);
                    }
                    let succeeded = self.open[&id.job].counts_of(id.position).all_succeeded();
                    for position in self.open[&id.job].dependents.get(id.position).to_vec() {
                        let dependent = StepId { position, ..id };
                        if !succeeded && !self[dependent].terms.tolerates.contains(&id.position) {
                            self.close(dependent, State::Skipped);
                        }
                        self.unblock(dependent);
                    }
                    touched.extend(Some(id.job).filter(|job| touched.last() != Some(job)));
                }
                None => match touched.pop() {
                    Some(job) => self.end_if_over(job),
                    None => return,
                },
            }
        }
    }

    fn tell_followers(&mut self, job: JobId, indexes: Range<u64>, state: State) {
        for (leaders, all) in self.edges.take(job, indexes) {
            for (follower, shift) in all {
                let followers = Follow { job: Some(job), shift }.followers(leaders.clone());
                match state {
                    _ if !self.open.contains_key(&follower) => {}
                    State::Succeeded => self.reconsider(follower, followers),
                    _ => self.skip(follower, followers),
                }
            }
        }
    }

    pub fn keep_open(&mut self, id: JobId, is_kept_open: bool) {
        self.job_mut(id).is_kept_open = is_kept_open;
        self.news.push(News::Job(id));
    }

    fn end_if_over(&mut self, id: JobId) {
        if !self.open.get(&id).is_some_and(|job| {
            job.counts.unfinished() == 0 && job.standing.intake != Intake::Open && !job.is_kept_open
        }) {
            return;
        }
        let job = self.open.remove(&id).expect("it was just found");
        let state = job.standing.intake.state(&job.counts);
        self.ended.insert(id, (state, false));
        self.counts -= job.counts;
        self.unwritten.jobs.push((id, job.counts));
        self.unwritten.ended.push(id);
        self.unwritten.standings.extend(self.changed_standings.remove(&id).then_some((id, job.standing)));
        self.revised.remove(&id);
        job.courses.keys().for_each(|&position| _ = self.studied.remove(&StepId { job: id, position }));
        job.amended.into_values().for_each(|(_, class)| self.classes.leave(class));
        for (step_id, step) in step_ids(id, job.steps.len()).zip(job.steps) {
            self.classes.leave(step.class);
            self.closed_on_loan.remove(&step_id);
            if self.changed.remove(&step_id) {
                self.unwritten.steps.push((step_id, step.progress().into_owned()));
            }
        }
        for earlier in job.after {
            self.dependents.entry(earlier).and_modify(|waiting| waiting.retain(|other| *other != id));
        }
        for dependent in self.dependents.remove(&id).unwrap_or_default() {
            if state != State::Succeeded && !self.open[&dependent].tolerates.contains(&id) {
                self.close_job(dependent, State::Skipped);
            }
            self.job_mut(dependent).after.remove(&id);
            step_ids(dependent, self.open[&dependent].steps.len()).for_each(|step| self.unblock(step));
        }
    }
}
