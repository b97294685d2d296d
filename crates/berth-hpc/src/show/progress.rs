//! The progress bar. It draws only on a terminal.

use std::time::Duration;

use berth_core::{Counts, State};
use console::style;
use indicatif::{ProgressBar, ProgressState, ProgressStyle};

use super::{duration, number};

pub struct Progress {
    bar: ProgressBar,
    /// Tasks that were done before we began, which say nothing about the rate.
    before: u64,
}

impl Progress {
    pub fn new(counts: &Counts) -> Self {
        let (total, before) = (counts.total(), counts.total() - counts.unfinished());
        let pace = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            let rate = state.pos().saturating_sub(before) as f64 / state.elapsed().as_secs_f64();
            let _ = match Duration::try_from_secs_f64(
                (state.len().unwrap_or(0).saturating_sub(state.pos()) as f64 / rate).ceil(),
            ) {
                Ok(left) if rate >= 1.0 => write!(out, "{rate:.0}/s, {} left", duration(left)),
                Ok(left) if rate >= 1.0 / 60.0 => {
                    write!(out, "{:.0}/min, {} left", rate * 60.0, duration(left))
                }
                Ok(left) => write!(out, "{:.1}/h, {} left", rate * 3600.0, duration(left)),
                Err(_) => write!(out, "{} so far", duration(Duration::from_secs(state.elapsed().as_secs()))),
            };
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
        Self { bar, before }
    }

    pub fn hidden() -> Self {
        Self { bar: ProgressBar::hidden(), before: 0 }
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
