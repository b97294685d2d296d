//! How fast tasks end, and how long the rest will take.

use std::time::Duration;

use berth_core::watch::Point;

use crate::show;

/// The rate is taken over at least this long and this many tasks, as far as the work goes back.
const WINDOW_MS: u64 = 60_000;
const WINDOW_TASKS: u64 = 20;

/// In tasks a second.
pub fn rate(points: &[Point], start_ms: u64) -> Option<f64> {
    let (mut ended, mut span_ms) = (0, 0);
    for point in points.iter().rev().take_while(|point| point.end_ms > start_ms) {
        ended += point.ended;
        span_ms += point.span_ms.min(point.end_ms - start_ms);
        if span_ms >= WINDOW_MS && ended >= WINDOW_TASKS {
            break;
        }
    }
    (ended > 0).then(|| ended as f64 * 1e3 / span_ms.max(1) as f64)
}

pub fn in_words(rate: f64) -> String {
    let (figure, unit) = [(rate, "second"), (rate * 60.0, "minute")]
        .into_iter()
        .find(|(figure, _)| *figure >= 1.0)
        .unwrap_or((rate * 3600.0, "hour"));
    format!("{} tasks per {unit}", show::amount(figure as f32))
}

pub fn time_for(tasks: u64, rate: f64) -> Option<Duration> {
    Duration::try_from_secs_f64((tasks as f64 / rate).ceil()).ok()
}
