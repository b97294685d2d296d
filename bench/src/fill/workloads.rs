//! What the tasks of `fill` are like.
//!
//! The scheduler was tuned on those that say so. The others were written apart from it, and go by letters in the
//! table. They are a fair test only as long as nobody tunes on them, or changes one because a target is missed.

use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;

use super::tasks::{Tasks, Workload};

/// What the durations are meant for.
pub const LIFETIME: Duration = Duration::from_secs(40);

const fn untold(name: &'static str, tasks_per_core: u64, make: fn(&mut Rng, u64) -> Tasks) -> Workload {
    Workload { name, is_told: false, tasks_per_core, make }
}

const fn told(name: &'static str, tasks_per_core: u64, make: fn(&mut Rng, u64) -> Tasks) -> Workload {
    Workload { name, is_told: true, tasks_per_core, make }
}

/// Each has about twice the work that fits.
pub const TOO_MANY: &[Workload] = &[
    untold("6.5 s ± 30 % (tuned on)", 12, |random, count| {
        Tasks::array(count, || 6.5 * between(random, 0.7, 1.3))
    }),
    untold("Log-normal, median 4.5 s, σ 0.8 (tuned on)", 13, |random, count| {
        Tasks::array(count, || 4.5 * spread(random, 0.8))
    }),
    untold("Nine in ten 1.5 s, the rest 20 s (tuned on)", 24, |random, count| {
        Tasks::array(count, || if random.f64() < 0.9 { 1.5 } else { 20.0 })
    }),
    untold("A: nothing tells", 18, rare_events),
    untold("B: nothing tells", 8, replicas),
    untold("C: nothing tells", 17, solver),
    untold("D: nothing tells", 24, search),
    untold("E: nothing tells", 14, screening),
    told("F: a table tells", 16, electronic_structure),
    told("G: a table tells", 14, methods),
    told("H: a table tells", 14, sorted_meshes),
    told("I: a sweep tells", 15, convergence_study),
    told("J: a sweep tells (tuned on)", 15, phase_transition),
    told("K: the input's size tells", 18, alignment),
];

/// For runs with no deadline.
pub const LONG_TAILED: &[Workload] = &[
    told("10 tasks a core, log-normal with σ 0.8, shuffled", 10, |random, count| {
        sized(random, count, 0.8, false)
    }),
    told("… sorted, the shortest first", 10, |random, count| sized(random, count, 0.8, true)),
    told("10 tasks a core, log-normal with σ 1.1, shuffled", 10, |random, count| {
        sized(random, count, 1.1, false)
    }),
    told("… sorted, the shortest first", 10, |random, count| sized(random, count, 1.1, true)),
];

fn between(random: &mut Rng, least: f64, most: f64) -> f64 {
    least + (most - least) * random.f64()
}

/// With a mean of 1.
fn exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

/// A log-normal factor with a median of 1. A small `sigma` is the relative noise.
fn spread(random: &mut Rng, sigma: f64) -> f64 {
    (sigma * (2.0 * exponential(random)).sqrt() * (TAU * random.f64()).cos()).exp()
}

/// Each waits for an event that is as likely in one moment as in the next.
fn rare_events(random: &mut Rng, count: u64) -> Tasks {
    Tasks::array(count, || 0.5 + 4.0 * exponential(random))
}

/// The same number of steps from different seeds. Three fit, and the fourth does not.
fn replicas(random: &mut Rng, count: u64) -> Tasks {
    Tasks::table("seed", (0..count).map(|_| (random.u32(..).to_string(), 11.0 * spread(random, 0.03))))
}

/// It converges after a while, or gives up at its last iteration. Its parameters do not say which.
fn solver(random: &mut Rng, count: u64) -> Tasks {
    let row = |_| {
        let converged: f64 = (0..3).map(|_| exponential(random)).sum();
        let seconds = if random.f64() < 0.15 { 14.0 } else { converged.min(14.0) };
        (format!("{:.4},{:.2}", random.f64(), between(random, 1.0, 9.0)), seconds * spread(random, 0.02))
    };
    Tasks::table("mixing,strain", (0..count).map(row))
}

/// A backtracking search, with Pareto's tail. A few would outlast any allocation.
fn search(random: &mut Rng, count: u64) -> Tasks {
    Tasks::array(count, || 1.2 * (exponential(random) / 1.5).exp())
}

/// Three in ten candidates are rejected at once. The size of their files says nothing.
fn screening(random: &mut Rng, count: u64) -> Tasks {
    Tasks::files((0..count).map(|_| {
        let seconds =
            if random.f64() < 0.3 { between(random, 0.05, 0.15) } else { between(random, 4.0, 12.0) };
        (random.u64(2_000..9_000), seconds)
    }))
}

/// The cube of the number of atoms, on top of a fixed start. No two have the same name.
fn electronic_structure(random: &mut Rng, count: u64) -> Tasks {
    let row = |_| {
        let atoms = (40.0 * 6f64.powf(random.f64())).round();
        let seconds = (0.6 + 22.0 * (atoms / 240.0).powi(3)) * spread(random, 0.07);
        (format!("mp-{},{atoms},{}", random.u32(..), random.i8(-1..=1)), seconds)
    };
    Tasks::table("material,atoms,charge", (0..count).map(row))
}

/// Two columns of names tell together. The molecule does not.
fn methods(random: &mut Rng, count: u64) -> Tasks {
    let row = |_| {
        let (method, base) = [("hf", 0.7), ("b3lyp", 1.6), ("mp2", 4.0), ("ccsd", 9.0)][random.usize(..4)];
        let (basis, factor) = [("cc-pvdz", 1.0), ("cc-pvtz", 2.1)][random.usize(..2)];
        (format!("mol{},{method},{basis}", random.u8(..60)), base * factor * spread(random, 0.05))
    };
    Tasks::table("molecule,method,basis", (0..count).map(row))
}

/// Sorted by their cells, the smallest first, so the first to finish are unlike the rest.
fn sorted_meshes(random: &mut Rng, count: u64) -> Tasks {
    let mut meshes = Vec::from_iter((0..count).map(|_| (1e5 * 20f64.powf(random.f64())).round()));
    meshes.sort_by(f64::total_cmp);
    let row = |cells: f64| {
        let seconds = (0.4 + 17.0 * (cells / 2e6).powf(1.2)) * spread(random, 0.08);
        (format!("{cells},{:.1}", between(random, -5.0, 15.0)), seconds)
    };
    Tasks::table("cells,angle", meshes.into_iter().map(row))
}

/// The square of the resolution, divided by the time step. The viscosity does not matter.
fn convergence_study(random: &mut Rng, count: u64) -> Tasks {
    let factors = vec![
        ("resolution", vec![64.0, 96.0, 128.0, 160.0, 192.0]),
        ("dt", vec![0.004, 0.002, 0.001]),
        ("viscosity", vec![0.1, 0.2, 0.5, 1.0]),
    ];
    Tasks::sweep(count, factors, |at| {
        (0.3 + 18.0 * (at[0] / 192.0).powi(2) * 0.001 / at[1]) * spread(random, 0.04)
    })
}

/// It slows down near a critical temperature, in the middle of the range.
fn phase_transition(random: &mut Rng, count: u64) -> Tasks {
    let temperatures = (0..32).map(|step| f64::from(150 + 5 * step) / 100.0).collect();
    Tasks::sweep(count, vec![("temperature", temperatures)], |at| {
        (1.5 + 14.0 / (1.0 + ((at[0] - 2.27) / 0.17).powi(2))) * spread(random, 0.06)
    })
}

/// It loads an index, and then goes through its file at a steady rate.
fn alignment(random: &mut Rng, count: u64) -> Tasks {
    Tasks::files((0..count).map(|_| {
        let bytes = 250e3 * spread(random, 0.75);
        (bytes as u64, (1.2 + bytes / 100e3) * spread(random, 0.1))
    }))
}

/// In proportion to a column, with a median of 2 s.
fn sized(random: &mut Rng, count: u64, sigma: f64, is_sorted: bool) -> Tasks {
    let mut sizes = Vec::from_iter((0..count).map(|_| (1000.0 * spread(random, sigma)).ceil()));
    if is_sorted {
        sizes.sort_by(f64::total_cmp);
    }
    Tasks::table("size", sizes.iter().map(|size| (size.to_string(), size / 500.0 * spread(random, 0.05))))
}
