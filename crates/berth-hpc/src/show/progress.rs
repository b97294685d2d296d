//! The progress bar. It draws only on a terminal.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use berth_core::{Counts, State};
use console::style;
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use super::{duration, number};

pub struct Progress {
    bar: ProgressBar,
    /// Tasks that were done before we began, which say nothing about the rate.
    before: u64,
    estimate: Arc<Mutex<Estimate>>,
}

type Estimator = Box<dyn Fn() -> Option<Duration> + Send>;

/// The server's word on the time left.
#[derive(Default)]
struct Estimate {
    left: Option<Duration>,
    asked_at: Option<Instant>,
    source: Option<Estimator>,
}

impl Estimate {
    fn current(&mut self) -> Option<Duration> {
        if let Some(source) = &self.source
            && self.asked_at.is_none_or(|time| time.elapsed() >= Progress::ESTIMATE_LIFE)
        {
            (self.left, self.asked_at) = (source(), Some(Instant::now()));
        }
        self.left
    }
}

/// Without an estimate, the rest is taken to go at the rate so far.
fn pace(ended: u64, unfinished: u64, elapsed: Duration, estimate: Option<Duration>) -> String {
    let rate = ended as f64 / elapsed.as_secs_f64();
    let left_s = estimate.map_or(unfinished as f64 / rate, |left| left.as_secs_f64());
    let so_far = match rate {
        _ if ended == 0 => format!("{} so far", duration(Duration::from_secs(elapsed.as_secs()))),
        1.0.. => format!("{rate:.0}/s"),
        _ if rate >= 1.0 / 60.0 => format!("{:.0}/min", rate * 60.0),
        _ => format!("{:.1}/h", rate * 3600.0),
    };
    match Duration::try_from_secs_f64(left_s.ceil()) {
        Ok(left) => format!("{so_far}, {} left", duration(left)),
        Err(_) => so_far,
    }
}

impl Progress {
    /// How often the server is asked for the time left.
    pub const ESTIMATE_LIFE: Duration = Duration::from_secs(1);

    pub fn new(counts: &Counts) -> Self {
        let (total, before) = (counts.total(), counts.total() - counts.unfinished());
        let estimate = Arc::<Mutex<Estimate>>::default();
        let shown = estimate.clone();
        let pace = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            let (ended, left) =
                (state.pos().saturating_sub(before), state.len().unwrap_or(0).saturating_sub(state.pos()));
            let estimate = shown.lock().ok().and_then(|mut estimate| estimate.current());
            let _ = out.write_str(&pace(ended, left, state.elapsed(), estimate));
        };
        let look =
            ProgressStyle::with_template("{wide_bar:.green/dim} {human_pos}/{human_len}  {msg}  {pace}");
        let look = look
            .unwrap_or_else(|_| ProgressStyle::default_bar())
            .with_key("pace", pace)
            .progress_chars("━╸─");
        let bar = ProgressBar::new(total).with_position(before).with_style(look);
        if !bar.is_hidden() {
            bar.enable_steady_tick(Duration::from_millis(250));
        }
        Self { bar, before, estimate }
    }

    /// For a server in this process. A bar that is not drawn never asks.
    pub fn estimated_by(self, source: impl Fn() -> Option<Duration> + Send + 'static) -> Self {
        if let Ok(mut estimate) = self.estimate.lock() {
            estimate.source = Some(Box::new(source));
        }
        self
    }

    pub fn expect(&self, left: Option<Duration>) {
        if let Ok(mut estimate) = self.estimate.lock() {
            estimate.left = left;
        }
    }

    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), before: 0, estimate: Arc::default() }
    }

    pub fn is_hidden(&self) -> bool {
        self.bar.is_hidden()
    }

    pub fn update(&self, counts: &Counts) {
        let mut message = format!("{} running", number(counts[State::Running]));
        if counts[State::Failed] > 0 {
            message += &format!(
                ", {}",
                style(format!("{} failed", number(counts[State::Failed]))).for_stderr().red()
            );
        }
        self.bar.set_length(counts.total());
        self.bar.set_position((counts.total() - counts.unfinished()).max(self.before));
        self.bar.set_message(message);
    }

    /// Takes the bar off the screen while something else is written.
    pub fn aside<T>(&self, write: impl FnOnce() -> T) -> T {
        self.bar.suspend(write)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_servers_estimate_goes_before_the_rate() {
        let (elapsed, estimate) = (Duration::from_secs(10), Some(Duration::from_millis(7_200)));
        assert_eq!(pace(20, 100, elapsed, None), "2/s, 50s left");
        assert_eq!(pace(2, 100, elapsed, estimate), "12/min, 8s left");
        assert_eq!(pace(0, 100, elapsed, None), "10s so far");
        assert_eq!(pace(0, 100, elapsed, estimate), "10s so far, 8s left");
    }
}
