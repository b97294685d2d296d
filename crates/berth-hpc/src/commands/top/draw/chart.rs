//! Busy cores over time, with those that were held but idle shaded above them.

use berth_core::watch::{Point, Share, Totals};
use ratatui::style::Stylize;
use ratatui::text::{Line, Span};

use super::canvas::Canvas;
use super::styles::{self, ACCENT, FAINT, GREY, HEIGHTS, WARNING};
use crate::show::amount;

/// A shorter history is not stretched over the whole width.
const SHORTEST_MS: u64 = 30_000;

pub struct Chart<'a> {
    points: &'a [Point],
    /// Which cores it is about.
    share: &'a dyn Fn(&Totals) -> Share,
}

impl<'a> Chart<'a> {
    /// The time before the first task is left out.
    pub fn new(points: &'a [Point], share: &'a dyn Fn(&Totals) -> Share) -> Self {
        let first = points.iter().position(|point| point.totals.assigned.held > 0.0).unwrap_or(0);
        Self { points: &points[first..], share }
    }

    pub fn is_empty(&self) -> bool {
        self.points.iter().all(|point| (self.share)(&point.totals).held <= 0.0)
    }

    /// The used part of all that was held, over the whole time.
    pub fn mean(&self) -> Option<f32> {
        let mut sum = Share::default();
        for point in self.points {
            let (Share { held, used }, seconds) = ((self.share)(&point.totals), point.span_ms as f32 / 1e3);
            sum += Share { held: held * seconds, used: used * seconds };
        }
        sum.ratio()
    }

    /// The mean of the busy and of the assigned cores between two times, if anything is known of them.
    fn between(&self, from_ms: f64, to_ms: f64) -> Option<[f32; 2]> {
        let (mut sums, mut known) = ([0.0; 2], 0.0);
        for Point { end_ms, span_ms, totals, .. } in self.points {
            let overlap =
                (to_ms.min(*end_ms as f64) - from_ms.max(*end_ms as f64 - *span_ms as f64)).max(0.0) as f32;
            sums = [sums[0] + (self.share)(totals).used * overlap, sums[1] + totals.assigned.held * overlap];
            known += overlap;
        }
        (known > 0.0).then(|| sums.map(|sum| sum / known))
    }

    /// `height` includes the axis. `mark_ms` is a time to point at, and `end` the name of the last.
    pub fn draw(&self, canvas: &mut Canvas, height: usize, mark_ms: Option<u64>, end: &str) {
        let (Some(first), Some(last)) = (self.points.first(), self.points.last()) else { return };
        let top = self.points.iter().map(|point| (self.share)(&point.totals).held).fold(0.0, f32::max);
        let (label, rows) = (amount(top), height.saturating_sub(1));
        let (margin, span_ms) =
            (label.len(), (last.end_ms.saturating_sub(first.end_ms) + first.span_ms).max(SHORTEST_MS));
        let width = canvas.width().saturating_sub(margin + 2);
        let time_at =
            |column: usize| last.end_ms as f64 - span_ms as f64 * (1.0 - column as f64 / width as f64);
        let columns: Vec<_> =
            (0..width).map(|column| self.between(time_at(column), time_at(column + 1))).collect();
        let marked = mark_ms.and_then(|ms| (0..width).rfind(|column| time_at(*column) < ms as f64));

        for row in (0..rows).rev() {
            let cell = |(column, figures): (usize, &Option<[f32; 2]>)| {
                let eighths = |cores: f32| ((cores / top * rows as f32 - row as f32) * 8.0).round() as i32;
                match figures.unwrap_or_default().map(eighths) {
                    [busy, held] if busy > 0 => {
                        let colour = if marked == Some(column) { WARNING } else { ACCENT };
                        let top = HEIGHTS[busy.min(8) as usize - 1].fg(colour);
                        if busy < 8 && held >= 8 { top.bg(styles::SHADE) } else { top }
                    }
                    [_, held] if held >= 4 => styles::held(),
                    _ => Span::from(" "),
                }
            };
            let scale = if row + 1 == rows {
                &label
            } else if row == 0 {
                "0"
            } else {
                ""
            };
            let axis =
                [format!("{scale:>margin$}").fg(GREY), if scale.is_empty() { " │" } else { " ┤" }.fg(FAINT)];
            canvas.line(Line::from_iter(axis.into_iter().chain(columns.iter().enumerate().map(cell))));
        }
        let start = format!("-{}", styles::time(span_ms));
        let mut axis: Vec<char> =
            format!("{start}{end:>0$}", width.saturating_sub(start.len())).chars().collect();
        marked.and_then(|column| axis.get_mut(column)).into_iter().for_each(|symbol| *symbol = '▲');
        canvas.line(format!("{:margin$}  {}", "", String::from_iter(axis)).fg(GREY));
    }
}
