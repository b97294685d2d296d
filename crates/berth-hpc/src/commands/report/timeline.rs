//! What was held when, on each worker, in a fixed number of columns.

use std::ops::Range;

use berth_wire::ledger::Stay;

use super::parts::{Part, Parts, Time};

/// Each is about four pixels wide on the page.
pub const COLUMNS: usize = 240;
/// With more workers, neighbours share a row, which bounds the size of the page.
const MOST_ROWS: usize = 64;
/// A time with no worker is cut out of the axis if it is longer than this part of the time with some.
const CUT_GAP: f64 = 0.1;

/// Time, without the long gaps between allocations.
pub struct Axis {
    /// Each with the length of those before it.
    periods: Vec<(Range<f64>, f64)>,
    pub length_s: f64,
}

impl Axis {
    fn new(mut stays: Vec<Range<f64>>) -> Self {
        stays.sort_by(|one, other| one.start.total_cmp(&other.start));
        let merged = |longest_gap: f64| {
            let (mut periods, mut length_s) = (Vec::<(Range<f64>, f64)>::new(), 0.0);
            for stay in &stays {
                let (start, end, before) = match periods.pop_if(|last| stay.start <= last.0.end + longest_gap)
                {
                    Some((last, before)) => (last.start, last.end.max(stay.end), before),
                    None => (stay.start, stay.end, length_s),
                };
                periods.push((start..end, before));
                length_s = before + end - start;
            }
            Self { periods, length_s }
        };
        merged(merged(0.0).length_s * CUT_GAP)
    }

    /// From 0 to [`COLUMNS`].
    fn column(&self, unix_s: f64) -> f64 {
        let begun = &self.periods[..self.periods.partition_point(|(period, _)| period.start <= unix_s)];
        begun.last().map_or(0.0, |(period, before)| {
            (before + unix_s.min(period.end) - period.start) / self.length_s * COLUMNS as f64
        })
    }

    /// Where time has been cut out, from 0 to 1.
    pub fn cuts(&self) -> impl Iterator<Item = f64> {
        self.periods.iter().skip(1).map(|(_, before)| before / self.length_s)
    }

    /// The columns that a time touches, each with its seconds in them.
    fn columns(&self, unix_s: &Range<f64>) -> impl Iterator<Item = (usize, f64)> + use<> {
        let (start, end, column_s) = (self.column(unix_s.start), self.column(unix_s.end), self.column_s());
        let touched = start as usize..(end.ceil() as usize).min(COLUMNS);
        touched
            .map(move |column| (column, (end.min(column as f64 + 1.0) - start.max(column as f64)) * column_s))
    }

    pub fn column_s(&self) -> f64 {
        self.length_s / COLUMNS as f64
    }
}

pub fn in_seconds(unix_ms: &Range<u64>) -> Range<f64> {
    unix_ms.start as f64 / 1e3..unix_ms.end as f64 / 1e3
}

pub struct Row {
    /// Positions among the stays that the timeline was made from.
    pub stays: Vec<usize>,
    pub cores: Vec<Parts>,
}

pub struct Timeline {
    pub axis: Axis,
    pub rows: Vec<Row>,
    /// Of all workers together.
    pub gpus: Vec<Parts>,
    row_of_stay: Vec<Option<usize>>,
}

/// Spreads `parts` evenly over a time.
fn paint(columns: &mut [Parts], axis: &Axis, unix_s: &Range<f64>, parts: &Parts) {
    if !unix_s.is_empty() {
        for (column, seconds) in axis.columns(unix_s) {
            columns[column].add_scaled(parts, seconds / (unix_s.end - unix_s.start));
        }
    }
}

impl Timeline {
    /// It shows the stays as far as they lie `within` this time.
    pub fn new(stays: &[Stay], within: &Range<u64>) -> Self {
        let shown = |stay: &Stay| stay.unix_ms.start.max(within.start)..stay.unix_ms.end.min(within.end);
        let present: Vec<usize> = (0..stays.len()).filter(|stay| !shown(&stays[*stay]).is_empty()).collect();
        let axis = Axis::new(present.iter().map(|stay| in_seconds(&shown(&stays[*stay]))).collect());
        let (mut rows, mut row_of_stay) = (Vec::new(), vec![None; stays.len()]);
        for stays in present.chunks(present.len().div_ceil(MOST_ROWS).max(1)) {
            stays.iter().for_each(|stay| row_of_stay[*stay] = Some(rows.len()));
            rows.push(Row { stays: stays.to_vec(), cores: vec![Parts::default(); COLUMNS] });
        }
        Self { axis, rows, gpus: vec![Parts::default(); COLUMNS], row_of_stay }
    }

    pub fn add(&mut self, stay: usize, unix_s: Range<f64>, time: &Time) {
        let Some(row) = self.row_of_stay.get(stay).copied().flatten() else { return };
        paint(&mut self.rows[row].cores, &self.axis, &unix_s, &time.cores);
        if time.gpus != Parts::default() {
            paint(&mut self.gpus, &self.axis, &unix_s, &time.gpus);
        }
    }

    /// Adds what no attempt held, once all have been added.
    pub fn close(&mut self, stays: &[Stay], with_forgotten: bool) {
        let forgotten = |stay: &Stay| stay.forgotten.clone().filter(|_| with_forgotten);
        for row in &mut self.rows {
            let own = row.stays.iter().map(|stay| &stays[*stay]);
            let sums = own.clone().filter_map(forgotten).map(|sum| (in_seconds(&sum.unix_ms), sum.core_s));
            fill(&mut row.cores, &self.axis, own.map(|stay| (in_seconds(&stay.unix_ms), stay.cores)), sums);
        }
        let sums = stays.iter().filter_map(forgotten).map(|sum| (in_seconds(&sum.unix_ms), sum.gpu_s));
        fill(
            &mut self.gpus,
            &self.axis,
            stays.iter().map(|stay| (in_seconds(&stay.unix_ms), stay.gpus)),
            sums,
        );
    }

    /// Of all workers together.
    pub fn cores(&self) -> Vec<Parts> {
        let mut all = vec![Parts::default(); COLUMNS];
        for row in &self.rows {
            all.iter_mut().zip(&row.cores).for_each(|(all, own)| all.add_scaled(own, 1.0));
        }
        all
    }
}

fn fill(
    columns: &mut [Parts],
    axis: &Axis,
    offers: impl Iterator<Item = (Range<f64>, f64)>,
    forgotten: impl Iterator<Item = (Range<f64>, f64)>,
) {
    let mut offered_s = [0.0; COLUMNS];
    for (unix_s, count) in offers {
        axis.columns(&unix_s).for_each(|(column, seconds)| offered_s[column] += seconds * count);
    }
    columns.iter_mut().zip(offered_s).for_each(|(column, offered_s)| column.fill_up_to(offered_s));
    // Only their first start and last end are known, so they are spread over the room between these.
    for (unix_s, held_s) in forgotten {
        let room_s: f64 = axis.columns(&unix_s).map(|(column, _)| columns[column][Part::Unassigned]).sum();
        for (column, _) in axis.columns(&unix_s).filter(|_| room_s > 0.0) {
            let taken_s = columns[column][Part::Unassigned] * (held_s / room_s).min(1.0);
            columns[column][Part::Unassigned] -= taken_s;
            columns[column][Part::Forgotten] += taken_s;
        }
    }
}
