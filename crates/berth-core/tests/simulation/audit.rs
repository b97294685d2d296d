//! What must hold of the disk by itself.

use berth_core::job::{Intake, Plan};
use berth_core::{Counts, JobId, Outcome, State};

use crate::disk::Disk;

/// The counts of a job and of its steps are those of their tasks' states.
pub fn check_counts(disk: &Disk, job: JobId) {
    let (stored, mut all) = (&disk.jobs[&job], Counts::default());
    for (step, progress) in &stored.steps {
        let mut counts = Counts::default();
        step.plan
            .indexes
            .clone()
            .flat_map(|index| disk.state_of(job, index))
            .for_each(|state| counts[state] += 1);
        assert_eq!(counts, progress.counts, "a step of job {job} is miscounted");
        all += counts;
    }
    assert_eq!(all, stored.counts, "job {job} is miscounted");
    let is_over = all.unfinished() == 0 && stored.standing.intake != Intake::Open;
    // Failed tasks may yet run again, while a case against their worker is open.
    let may_wait = is_over && all[State::Failed] > 0;
    assert!(stored.is_finished == is_over || may_wait, "job {job} has ended at the wrong time: {all:?}");
}

pub fn check_finished(disk: &Disk, job: JobId) {
    check_counts(disk, job);
    for (step, progress) in disk.jobs[&job].steps.iter().filter(|(step, _)| !step.plan.is_dropped) {
        for index in step.plan.indexes.clone() {
            let state = disk.state_of(job, index).unwrap();
            check_attempts(disk, job, index, &step.plan);
            let is_doomed = is_doomed(disk, job, index, &step.plan);
            match state {
                // A retry passes over a step that is being cancelled.
                State::Skipped => assert!(
                    is_doomed || progress.closed == Some(State::Cancelled),
                    "task {job}.{index} stays skipped without a cause"
                ),
                State::Cancelled => {}
                _ => assert!(!is_doomed, "task {job}.{index} should have been skipped"),
            }
        }
    }
}

/// Whether something that it cannot do without has ended without success.
fn is_doomed(disk: &Disk, job: JobId, index: u64, plan: &Plan) -> bool {
    let stored = &disk.jobs[&job];
    let jobs = stored.job.after.iter().filter(|earlier| !stored.job.tolerates.contains(earlier));
    let steps = plan.needs.iter().filter(|need| !plan.tolerates.contains(need));
    let leaders = plan
        .follows
        .iter()
        .flat_map(|follow| disk.state_of(follow.job.unwrap_or(job), follow.leaders(index..index + 1).start));
    jobs.map(|earlier| disk.jobs[earlier].state())
        .chain(steps.map(|need| stored.counts_of(*need).state()))
        .chain(leaders)
        .any(State::is_setback)
}

/// They are numbered through, and the task has failed just if they have used up what it was allowed.
fn check_attempts(disk: &Disk, job: JobId, index: u64, plan: &Plan) {
    let attempts = Vec::from_iter(disk.attempts_of(job, index));
    assert!(attempts.iter().map(|record| record.id.attempt).eq(1..=attempts.len() as u32));
    assert!(attempts.iter().rev().skip(1).all(|record| record.state == State::Waiting));

    let counted = &attempts[disk.forgiven.get(&(job, index)).copied().unwrap_or(0)..];
    let count = |test: fn(&Outcome) -> bool| {
        counted.iter().filter(|record| !record.is_excused && test(record.outcome.as_ref().unwrap())).count()
            as u32
    };
    let failures = count(|o| {
        matches!(
            o,
            Outcome::Exited(1..) | Outcome::TimedOut | Outcome::OutOfMemory | Outcome::CouldNotStart(_)
        )
    });
    let losses = count(|o| matches!(o, Outcome::Lost | Outcome::Interrupted | Outcome::CutOff));
    // The disk does not say which amendment an attempt had, so any will do.
    let amendments = (1..).map_while(|number| disk.jobs[&job].standing.amendments.get(number));
    let mut allowed = amendments.filter_map(|amendment| amendment.retries).chain([plan.retries]);
    let has_failed = disk.state_of(job, index) == Some(State::Failed);
    // A control, which follows a failure on the same worker, leaves that failure standing.
    let is_control = matches!(attempts[..], [.., before, last]
        if (before.worker, last.state, &last.outcome) == (last.worker, State::Failed, &Some(Outcome::Exited(0)))
            && before.outcome != last.outcome);
    assert!(
        is_control || allowed.any(|retries| has_failed == (failures > retries || losses > plan.max_requeues)),
        "task {job}.{index} has had the wrong number of attempts"
    );
}
