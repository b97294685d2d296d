//! What must hold of `--before` and `--then`.

use berth_core::AttemptId;
use berth_core::job::{Launcher, Stage};
use berth_core::worker::Launch;

use crate::checks::Run;
use crate::disk::Disk;

/// Whether the attempt has no stage after this one.
pub fn is_last(disk: &Disk, id: AttemptId, stage: Stage) -> bool {
    let (step, _) =
        disk.jobs[&id.job].steps.iter().find(|(step, _)| step.plan.indexes.contains(&id.index)).unwrap();
    stage == if step.program.then.is_some() { Stage::Then } else { Stage::Command }
}

/// Stages run in order, once, and on the leader only. `runs` are the task's so far.
pub fn check_launch(disk: &Disk, node: u64, launch: &Launch, runs: &[Run]) {
    let (id, program) = (launch.invocation().id, &launch.batch.step.program);
    let on = |node: u64| runs.iter().filter(move |run| (run.node, run.attempt) == (node, id.attempt));
    let has_passed = |node: u64, stage: Stage| on(node).any(|run| run.stage == stage && run.has_succeeded());
    let layout = launch.batch.loan.seat.map(|_| disk.attempts[&id].layout.as_ref().unwrap());
    let members = layout.map_or(vec![node], |layout| {
        layout.members.iter().map(|member| disk.workers[&member.worker].profile.token).collect()
    });

    let leads = node == members[0];
    let due = [
        (Stage::Before, leads && program.before.is_some()),
        (Stage::Command, true),
        (Stage::Then, leads && program.then.is_some()),
    ];
    let due = Vec::from_iter(due.into_iter().filter_map(|(stage, is_due)| is_due.then_some(stage)));
    let launched = Vec::from_iter(on(node).map(|run| run.stage).chain([launch.stage]));
    assert!(due.starts_with(&launched), "{id:?} has the stages {launched:?}");
    assert_eq!(launch.ranks.is_some(), layout.is_some() && launch.stage == Stage::Command);
    match launch.stage {
        Stage::CopyIn | Stage::Before | Stage::CopyOut => {}
        Stage::Command => assert!(
            program.before.is_none() || has_passed(members[0], Stage::Before),
            "{id:?} starts though its --before has not succeeded"
        ),
        Stage::Then => {
            // A launcher speaks for all its ranks.
            let has_launcher = layout.is_some_and(|layout| layout.lead.launcher != Launcher::None);
            let deciding = &members[..if has_launcher { 1 } else { members.len() }];
            assert!(
                deciding.iter().all(|member| has_passed(*member, Stage::Command)),
                "{id:?} runs its --then though not all its ranks have succeeded"
            );
        }
    }
}
