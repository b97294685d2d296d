//! The test of whether a task fits into the time left.

use std::time::Duration;

use berth_core::time::*;
use berth_topo::Amount;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

fn s(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// At time 0, in an allocation of 600 s.
fn budget(left_s: u64, power: f64) -> Budget {
    Budget {
        end_ms: Some(left_s * 1000),
        reserve: Budget::reserve_for(s(600)),
        cpu_left: None,
        power: Power::new(power),
        margin: 0.2,
    }
}

fn time_need(timing: Timing, cores: u64) -> TimeNeed {
    TimeNeed { timing, cores: Amount::units(cores), ..TimeNeed::default() }
}

#[test]
fn work_counts_only_the_tasks_own_cores() {
    let timing = Timing { work: Some(Work(Amount::units(18_700))), ..Timing::default() };
    assert!(budget(110, 17.3).admit(&time_need(timing, 24), 0).is_ok());
    assert!(budget(30, 17.3).admit(&time_need(timing, 24), 0).is_err());
    assert!(budget(600, 17.3).admit(&time_need(timing, 1), 0).is_err());
}

#[test]
fn a_request_needs_the_reserve_but_no_margin() {
    let request = time_need(Timing { request: Some(s(100)), ..Timing::default() }, 2);
    assert_eq!(budget(112, 1.0).admit(&request, 0), Ok(s(200)));
    assert_eq!(budget(112, 1.0).admit(&request, 1), Err(Short::Wall(s(100))));
    assert_eq!(Budget::default().admit(&request, u64::MAX), Ok(s(200)));
    assert_eq!(Budget::reserve_for(s(86_400)), s(30));
}

#[test]
fn a_guess_needs_the_margin_and_scales_with_power() {
    let guess = Guess { wall: s(100), scaled: Power::new(10.0).map(|power| power.work_in(s(100))) };
    let guessed = TimeNeed { guess: Some(guess), ..time_need(Timing::default(), 1) };
    assert_eq!(budget(124, 10.0).admit(&guessed, 0), Err(Short::Wall(s(100))));
    assert!(budget(125, 10.0).admit(&guessed, 0).is_ok() && budget(63, 20.0).admit(&guessed, 0).is_ok());
}

#[test]
fn nothing_extends_a_parents_deadline() {
    let ending = |end_ms| Allowance { end_ms: Some(end_ms), ..Allowance::default() };
    let overrides = Overrides { stated: ending(900), parent_end_ms: Some(500), ..Overrides::default() };
    assert_eq!(overrides.apply(ending(100)).end_ms, Some(500));
    assert_eq!(ending(7).within(ending(3)).end_ms, Some(3));
}

proptest! {
    #![proptest_config(Config { cases: 5_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn more_budget_never_turns_a_fit_into_a_refusal(
        (request, work, guess) in (prop::option::of(1..9_000u64), prop::option::of(1..90_000u64), prop::option::of(1..9_000u64)),
        (cores, at_least) in (1..9u64, 0..2_000u64),
        (wall, cpu, power) in (0..12_000u64, 0..40_000u64, 1..30u32),
        more in prop::array::uniform3(prop_oneof![Just(0u64), Just(1), 0..5_000u64]),
    ) {
        let timing = Timing { request: request.map(s), work: work.map(|work| Work(Amount::units(work))), ..Timing::default() };
        let time_need = TimeNeed { at_least: s(at_least), guess: guess.map(|wall| Guess { wall: s(wall), scaled: None }), ..time_need(timing, cores) };
        let fits = |more: [u64; 3]| {
            let budget = Budget { cpu_left: Some(s(cpu + more[1])), reserve: Budget::reserve_for(s(wall + more[0])), ..budget(wall + more[0], f64::from(power) + more[2] as f64) };
            budget.admit(&time_need, 0).is_ok()
        };
        prop_assert!(!fits([0; 3]) || fits(more));
    }
}
