/// The range is wide enough for any real core, and narrow enough to catch a loop that was
/// optimised away or a wrong scale.
#[test]
fn a_core_has_a_plausible_power() {
    let power = berth_batch::power::measure();
    assert!((1.0..300.0).contains(&power), "{power}");
}
