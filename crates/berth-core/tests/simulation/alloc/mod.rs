//! Allocation queues, with the real server and workers and a made-up batch system.

mod batch;
mod policy;
mod ranks;
mod site;
mod storm;

use std::panic::catch_unwind;

#[test]
fn no_limit_or_budget_is_passed_and_every_task_that_fits_finishes() {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    for seed in number("SEED").map_or(0..number("SEEDS").unwrap_or(50), |seed| seed..seed + 1) {
        assert!(
            catch_unwind(|| storm::run(seed)).is_ok(),
            "replay with SEED={seed} cargo test -p berth-core --test simulation no_limit"
        );
    }
}
