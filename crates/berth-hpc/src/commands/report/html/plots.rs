//! Shapes in inline SVG. They stretch with the page, so their labels are HTML beside them.

use super::super::parts::{Part, Parts};
use super::super::spread::Spread;
use super::super::timeline::{Axis, COLUMNS};

/// About a pixel in the tallest plot.
const LEVELS: f64 = 100.0;
const HISTOGRAM_BARS: usize = 20;
/// Their labels fit also on a narrow screen.
const MOST_TICKS: f64 = 8.0;

fn svg(class: &str, (width, height): (usize, f64), shapes: &str) -> String {
    format!("<svg class={class} viewBox=\"0 0 {width} {height}\" preserveAspectRatio=none>{shapes}</svg>")
}

/// The parts of one whole, side by side.
pub fn bar(whole: &Parts) -> String {
    let (widths, mut left) = (whole.apportion(1000), 0);
    let shapes = Part::ALL.into_iter().zip(widths).filter(|(_, width)| *width > 0).map(|(part, width)| {
        left += width;
        let (key, label, left) = (part.key(), part.label(), left - width);
        format!("<path class={key} d=\"M{left} 0h{width}v1h-{width}\"><title>{label}</title></path>")
    });
    svg("bar", (1000, 1.0), &shapes.collect::<String>())
}

pub fn peak(columns: &[Parts]) -> f64 {
    columns.iter().map(Parts::total).fold(0.0, f64::max)
}

/// The outline of columns with these heights. Level stretches cost nothing, which keeps pages small.
fn skyline(heights: &[i64]) -> String {
    let (mut path, mut level) = (format!("M0 {LEVELS}"), 0);
    for stretch in heights.chunk_by(|one, other| one == other) {
        path += &format!("v{}h{}", level - stretch[0], stretch.len());
        level = stretch[0];
    }
    path + &format!("V{LEVELS}")
}

/// Parts over time, one upon the other. Each is drawn from the floor and in front of the next, so
/// that no seams show between them.
pub fn stack(columns: &[Parts], axis: &Axis) -> String {
    let (peak, mut shapes) = (peak(columns), Vec::new());
    let (mut sums, mut below) = (vec![0.0; columns.len()], vec![0; columns.len()]);
    for part in Part::ALL {
        sums.iter_mut().zip(columns).for_each(|(sum, column)| *sum += column[part]);
        let heights: Vec<i64> = sums.iter().map(|sum| (sum / peak * LEVELS).round() as i64).collect();
        if heights != below {
            // Where it adds nothing it stays on the floor, or its colour would fringe the one in front.
            let own: Vec<i64> =
                heights.iter().zip(&below).map(|(top, below)| if top > below { *top } else { 0 }).collect();
            let (key, label) = (part.key(), part.label());
            shapes.push(format!("<path class={key} d=\"{}\"><title>{label}</title></path>", skyline(&own)));
        }
        below = heights;
    }
    let cuts = axis.cuts().map(|cut| (cut * COLUMNS as f64).round() as usize);
    let cuts: std::collections::BTreeSet<usize> = cuts.collect();
    let cuts: String = cuts.into_iter().map(|column| format!("M{column} 0v{LEVELS}")).collect();
    let cuts = (!cuts.is_empty()).then(|| format!("<path class=cut d=\"{cuts}\"/>"));
    svg("stack", (COLUMNS, LEVELS), &shapes.into_iter().rev().chain(cuts).collect::<String>())
}

/// The time since the start, at round steps.
pub fn ticks(axis: &Axis) -> String {
    let units = [(0.001, "ms"), (1.0, "s"), (60.0, "m"), (3600.0, "h"), (86_400.0, "d")];
    let least_s = axis.length_s / MOST_TICKS;
    let (unit_s, unit) = units.into_iter().rfind(|(unit_s, _)| least_s * 3.0 > *unit_s).unwrap_or(units[0]);
    let mut steps = (0..9).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
    let step = steps.find(|step| *step as f64 * unit_s >= least_s).unwrap_or(u64::from(u32::MAX));
    let ticks =
        (0..).map(|count| count * step).map(|time| (time, time as f64 * unit_s / axis.length_s * 100.0));
    let labels = ticks
        .take_while(|(_, left)| *left <= 100.0)
        .map(|(time, left)| format!("<small style=\"left:{left:.1}%\">{time}{unit}</small>"));
    format!("<div class=\"lane ticks\"><span></span><div>{}</div></div>\n", labels.collect::<String>())
}

/// From the least value to the most. Even a single outlier gets a bar that can be seen.
pub fn histogram(spread: &Spread) -> String {
    let mut counts = [0.0; HISTOGRAM_BARS];
    let position = |value: f64| (value - spread.least) / (spread.most - spread.least) * HISTOGRAM_BARS as f64;
    // A bucket is shared among the bars that it overlaps, or even values would make a jagged row.
    for (range, count) in spread.ranges() {
        let first = (position(range.start) as usize).min(HISTOGRAM_BARS - 1);
        let (start, end) = (position(range.start), position(range.end));
        if count == 1 || end <= first as f64 + 1.0 {
            counts[first] += count as f64;
            continue;
        }
        for (bar, sum) in counts.iter_mut().enumerate() {
            let overlap = end.min(bar as f64 + 1.0) - start.max(bar as f64);
            *sum += count as f64 * overlap.max(0.0) / (end - start);
        }
    }
    let most = counts.into_iter().fold(0.0, f64::max);
    let bars = counts.into_iter().enumerate().filter(|(_, count)| *count > 0.0);
    let bars =
        bars.map(|(bar, count)| format!("M{} 20v-{:.0}h5V20", bar * 6, (count / most * 20.0).max(2.0)));
    svg("histogram", (HISTOGRAM_BARS * 6 - 1, 20.0), &format!("<path d=\"{}\"/>", bars.collect::<String>()))
}
