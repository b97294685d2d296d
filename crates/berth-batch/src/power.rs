//! A short benchmark of one core, scaled to DB12 units.
//!
//! Like DB12 it draws random numbers by rejection and sums them. It calls no library, so the
//! figure does not depend on how the program was linked. Any change to the loop needs a new
//! calibration, which `docs/batch-systems.md` describes.

use std::hint::black_box;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// Long enough for a core to leave its idle clock speed, and short enough to go unnoticed.
const RUN: Duration = Duration::from_millis(300);

/// The run is cut into this many laps and the median counts, which drops warm-up and disturbances.
const LAPS: u32 = 15;

/// A fraction of a millisecond, so that reading the clock is well under 1 % of the work.
const DRAWS_PER_BATCH: u32 = 50_000;

/// Draws in a CPU second for each unit of power: a core that DB12 scored as 25.8 made 133 million.
const DRAWS_PER_UNIT: f64 = 5.15e6;

/// The power of the core that this thread runs on. Cores are slower when all are busy, so run it
/// on all of them at once.
pub fn measure() -> f64 {
    let began = Instant::now();
    // CPU time leaves out the waits for a shared core. Without it, wall time errs on the slow side.
    let now =
        || clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map_or_else(|_| began.elapsed(), Duration::from);
    let mut state = black_box(1);
    let mut lap = || {
        let start = now();
        let mut draws = 0.0;
        loop {
            black_box(draw_batch(&mut state));
            draws += f64::from(DRAWS_PER_BATCH);
            let used = now().saturating_sub(start);
            if used >= RUN / LAPS {
                return draws / used.as_secs_f64();
            }
        }
    };
    let mut rates: Vec<f64> = (0..LAPS).map(|_| lap()).collect();
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2] / DRAWS_PER_UNIT
}

/// Draws points in a square, and sums a function of those inside its circle: integer and
/// floating-point work around a branch that cannot be predicted.
#[inline(never)]
fn draw_batch(state: &mut u64) -> (f64, f64) {
    let (mut sum, mut squares) = (0.0, 0.0);
    let mut left = DRAWS_PER_BATCH;
    while left != 0 {
        left = left.wrapping_sub(1);
        let (x, y) = (uniform(state), uniform(state));
        let distance = x * x + y * y;
        if distance < 1.0 {
            // Hidden from the optimiser, which could otherwise do away with the branch.
            let value = black_box(x / (1.0 + distance));
            sum += value;
            squares += value * value;
        }
    }
    (sum, squares)
}

/// A number in [0, 1) from Marsaglia's 64-bit xorshift generator.
#[inline(always)]
fn uniform(state: &mut u64) -> f64 {
    *state ^= *state << 13;
    *state ^= *state >> 7;
    *state ^= *state << 17;
    f64::from((*state >> 32) as u32) / (f64::from(u32::MAX) + 1.0)
}
