//! The shipped state machines in a simulated cluster, where a seed decides everything.
//!
//! A run has a stormy phase of crashes, partitions, delays and users' changes, then a calm one in which
//! every job must finish. `SEED=N` replays one run; `SEEDS=N` runs more than the usual number,
//! from `FIRST_SEED` on.

mod alloc;
mod audit;
mod checks;
mod disk;
mod filling;
mod living;
mod natures;
mod node;
mod processes;
mod promises;
mod ranks;
mod scale;
mod scheduling;
mod stages;
mod storm;
mod things;
mod time;
mod users;
mod work;
mod world;

use std::panic::catch_unwind;

#[test]
fn invariants_hold_through_faults_and_every_job_finishes() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let first = number("FIRST_SEED").unwrap_or(0);
    let seeds = number("SEED").map_or(first..first + number("SEEDS").unwrap_or(500), |seed| seed..seed + 1);
    let failed = Vec::from_iter(seeds.filter(|seed| catch_unwind(|| storm::run(*seed)).is_err()).take(20));
    assert!(
        failed.is_empty(),
        "replay {failed:?} with SEED=N cargo test -p berth-core --test simulation invariants"
    );
}

/// While a worker is suspected of being sick: a task that needs every worker, a control that succeeds, and
/// tasks with ranks that only the others may take.
#[test]
fn rare_turns_of_a_case_against_a_worker() {
    [780, 2140, 9300].into_iter().for_each(storm::run);
}
