//! How fast tasks end, and how long the rest will take.

use std::time::Duration;

use berth_core::watch::Point;
use berth_wire::api::JobSummary;

use crate::show;
use crate::show::prediction::TimeLeft;

/// The rate is taken over at least this long and this many tasks, as far as the work goes back.
const WINDOW_MS: u64 = 60_000;
const WINDOW_TASKS: u64 = 20;

/// The rate of the work that began at `start_ms`, and the time that the unfinished jobs still need.
pub fn outlook(
    jobs: &[JobSummary],
    points: &[Point],
    start_ms: u64,
    since: impl Fn(u64) -> String,
) -> String {
    // Samples do not say whose tasks have ended. Those that a finished job has a part in say nothing of the others.
    let earlier_end_ms = jobs.iter().filter_map(|job| job.finished_ms).max().unwrap_or(0);
    let later = &points
        [points.partition_point(|point| point.end_ms.saturating_sub(point.span_ms) < earlier_end_ms)..];
    let unfinished = Vec::from_iter(jobs.iter().filter(|job| job.counts.unfinished() > 0));
    let has_ended_any = unfinished.iter().any(|job| job.counts.unfinished() < job.counts.total());
    let own_start_ms = unfinished.iter().map(|job| job.submitted_ms).min().unwrap_or(start_ms);
    let own_rate = rate(later, own_start_ms).filter(|_| has_ended_any);
    let left = TimeLeft::of(unfinished.iter().copied()).or_else(|| {
        time_for(unfinished.iter().map(|job| job.counts.unfinished()).sum(), own_rate?).map(TimeLeft::About)
    });
    // Many small jobs have a rate only together.
    let has_any_ended = has_ended_any || earlier_end_ms >= start_ms;
    let so_far = match own_rate.or_else(|| rate(points, start_ms).filter(|_| has_any_ended)) {
        Some(rate) => in_words(rate),
        None => format!("no task has ended in {}", since(start_ms)),
    };
    match left {
        Some(TimeLeft::About(left)) => format!("{so_far}, about {} to go", show::duration(left)),
        Some(TimeLeft::AtLeast(left)) => format!("{so_far}, at least {} to go", show::duration(left)),
        None => so_far,
    }
}

/// In tasks a second.
fn rate(points: &[Point], start_ms: u64) -> Option<f64> {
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

fn in_words(rate: f64) -> String {
    let (figure, unit) = [(rate, "second"), (rate * 60.0, "minute")]
        .into_iter()
        .find(|(figure, _)| *figure >= 1.0)
        .unwrap_or((rate * 3600.0, "hour"));
    format!("{} tasks per {unit}", show::amount(figure as f32))
}

fn time_for(tasks: u64, rate: f64) -> Option<Duration> {
    Duration::try_from_secs_f64((tasks as f64 / rate).ceil()).ok()
}

#[cfg(test)]
mod tests {
    use berth_core::{Counts, JobId, State};

    use super::*;

    fn job(succeeded: u64, waiting: u64, finished_ms: Option<u64>) -> JobSummary {
        let mut counts = Counts::waiting(waiting);
        counts[State::Succeeded] = succeeded;
        let (name, intake, is_held, time_to_finish) = Default::default();
        JobSummary {
            id: JobId(1),
            name,
            counts,
            submitted_ms: 0,
            finished_ms,
            intake,
            is_held,
            time_to_finish,
        }
    }

    #[test]
    fn the_time_to_go_owes_nothing_to_a_job_that_has_finished() {
        let point = |(ended, second): (u64, u64)| Point {
            end_ms: second * 1000,
            span_ms: 1000,
            ended,
            totals: Default::default(),
        };
        let points = Vec::from_iter([900, 100, 2, 2].into_iter().zip(1..).map(point));
        let beside_brief = |own| outlook(&[own, job(1000, 0, Some(1500))], &points, 0, |_| "4s".into());
        assert_eq!(beside_brief(job(4, 100, None)), "2 tasks per second, about 50s to go");
        assert_eq!(beside_brief(job(0, 100, None)), "251 tasks per second");
        let predicted = JobSummary { time_to_finish: Some(Duration::from_secs(9)), ..job(4, 100, None) };
        assert_eq!(beside_brief(predicted), "2 tasks per second, about 9s to go");
    }
}
