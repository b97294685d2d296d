//! How busy a task's GPUs have been. The sampler adds to it, and the task's lane reads it at the end.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use berth_core::watch::GpuUse;
use berth_topo::GpuToken;

#[derive(Default)]
pub struct GpuTime(Mutex<Sums>);

#[derive(Default)]
struct Sums {
    seen_s: f64,
    busy_s: f64,
}

impl GpuTime {
    fn lock(&self) -> MutexGuard<'_, Sums> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The task holds `held` GPUs in equal shares on the devices `own`. A driver tells only the load of
    /// a whole device, so each sharer gets its share of that. Nothing counts unless all could be read.
    pub fn add(&self, span: Duration, held: f64, own: &[GpuToken], all: &[GpuUse]) -> Option<()> {
        let percent = |token: &GpuToken| all.iter().find(|gpu| gpu.token == *token)?.percent.map(f64::from);
        let mean = own.iter().map(percent).sum::<Option<f64>>()? / own.len().max(1) as f64;
        let mut sums = self.lock();
        sums.seen_s += span.as_secs_f64();
        sums.busy_s += span.as_secs_f64() * held * mean / 100.0;
        Some(())
    }

    /// The time that no sample covers is taken to be like the rest.
    pub fn busy_us(&self, wall_us: u64) -> Option<u64> {
        let sums = self.lock();
        (sums.seen_s > 0.0).then(|| (wall_us as f64 * sums.busy_s / sums.seen_s).round() as u64)
    }
}
