//! The history of each worker's use. It has a bounded number of rows, which grow longer with age.

use berth_core::watch::{Sample, pair_to_merge};
use berth_core::{WorkerId, encode};
use berth_wire::api::{History, HistoryQuery};
use rusqlite::params;

use super::{Cbor, Store, decoded};
use crate::Error;

/// Rows for one worker. With the most, a day's history has a sample for each of its last dozen
/// seconds, and none longer than a tenth of its age.
const ROWS_EACH: [usize; 2] = [4, 200];
/// What the workers that run share: rows, and tasks named in them, at some 50 bytes each.
const MOST_ROWS: usize = 50_000;
const MOST_TASKS: usize = 1_000_000;
/// Beyond this, the histories that ended first go.
const MOST_BYTES: u64 = 256 << 20;

impl Store {
    /// `workers` is how many there are now. Only those that have gone make the table grow for good.
    pub(crate) fn add_samples(
        &self,
        samples: &[(WorkerId, Vec<Sample>)],
        workers: usize,
        have_some_gone: bool,
    ) -> Result<(), Error> {
        let rows = (MOST_ROWS / workers.max(1)).clamp(ROWS_EACH[0], ROWS_EACH[1]);
        let tasks = MOST_TASKS / workers.max(1) / rows;
        self.transaction(|| {
            for (worker, samples) in samples {
                for sample in samples {
                    self.db.run(
                        "INSERT INTO samples (worker, end_ms, span_ms, sample) VALUES (?, ?, ?, ?)",
                        params![
                            worker.0,
                            sample.end_ms,
                            sample.span_ms,
                            encode(&sample.clone().abridged(tasks))
                        ],
                    )?;
                }
                self.thin(
                    *worker,
                    if *worker == HistoryQuery::ALL_WORKERS { ROWS_EACH[1] } else { rows },
                    tasks,
                )?;
            }
            if have_some_gone { self.drop_histories_beyond(MOST_BYTES) } else { Ok(()) }
        })
    }

    /// The index has the lengths, so no sample is read.
    fn drop_histories_beyond(&self, most_bytes: u64) -> Result<(), Error> {
        let sql = "DELETE FROM samples WHERE worker IN (SELECT worker FROM \
                   (SELECT worker, sum(sum(length(sample))) OVER (ORDER BY max(serial) DESC) AS bytes \
                   FROM samples WHERE worker > 0 GROUP BY worker) WHERE bytes > ?)";
        self.db.run(sql, [most_bytes]).map(drop)
    }

    fn thin(&self, worker: WorkerId, most: usize, tasks: usize) -> Result<(), Error> {
        let sql = "SELECT serial, end_ms, span_ms FROM samples WHERE worker = ? ORDER BY serial";
        let rows: Vec<(u64, _)> =
            self.db.rows(sql, [worker.0], |row| Ok((row.get(0)?, (row.get(1)?, row.get(2)?))))?;
        let (mut serials, mut spans): (Vec<u64>, Vec<(u64, u64)>) = rows.into_iter().unzip();
        while let Some(position) = (spans.len() > most).then(|| pair_to_merge(&spans)).flatten() {
            let (older, newer) = (serials.remove(position), serials[position]);
            let read = |serial| {
                self.db.value::<Cbor<Sample>>("SELECT sample FROM samples WHERE serial = ?", [serial])
            };
            let Cbor(mut merged) = read(newer)?;
            merged.absorb(read(older)?.0);
            let merged = merged.abridged(tasks);
            self.db.run("DELETE FROM samples WHERE serial = ?", [older])?;
            self.db.run(
                "UPDATE samples SET span_ms = ?, sample = ? WHERE serial = ?",
                params![merged.span_ms, encode(&merged), newer],
            )?;
            spans.remove(position);
            spans[position].1 = merged.span_ms;
        }
        Ok(())
    }

    /// `newer` are the samples that have not been stored.
    pub(crate) fn history(&self, query: &HistoryQuery, newer: Vec<Sample>) -> Result<History, Error> {
        let sql = "SELECT sample FROM samples WHERE worker = ? ORDER BY serial";
        let mut samples: Vec<Sample> = self.db.rows(sql, [query.worker.0], |row| decoded(row, 0))?;
        samples.extend(newer);
        let points = samples.iter().map(|sample| sample.point(query.focus)).collect();
        let chosen = query.at_ms.and_then(|at_ms| samples.iter().position(|sample| sample.end_ms >= at_ms));
        samples.truncate(chosen.map_or(usize::MAX, |position| position + 1));
        Ok(History { points, sample: samples.pop() })
    }
}

#[cfg(test)]
mod tests {
    use berth_core::watch::{Share, Totals};

    use super::*;
    use crate::{Claim, Kind, Owner};

    #[test]
    fn history_is_bounded_and_keeps_its_whole_time_and_its_mean() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(Owner::claim(folder.path(), Kind::Run, Claim::IfFree).unwrap()).unwrap();
        let sample = |second: u64| Sample {
            end_ms: second * 1000,
            span_ms: 1000,
            totals: Totals { assigned: Share { held: 4.0, used: (second % 5) as f32 }, ..Totals::default() },
            ..Sample::default()
        };
        let history = |worker| {
            let query =
                HistoryQuery { worker: WorkerId(worker), focus: None, at_ms: Some(1), is_fresh: false };
            store.history(&query, Vec::new()).unwrap()
        };
        for (worker, workers, rows) in [(1, 1, 200), (2, 10_000, 5)] {
            for start in (1..=2000).step_by(100) {
                let samples = (start..start + 100).map(sample).collect();
                store.add_samples(&[(WorkerId(worker), samples)], workers, true).unwrap();
            }
            let History { points, sample } = history(worker);
            assert_eq!((points.len(), sample.unwrap().end_ms), (rows, points[0].end_ms));
            assert_eq!(points.iter().map(|point| point.span_ms).sum::<u64>(), 2_000_000);
            let used: f32 =
                points.iter().map(|point| point.totals.assigned.used * point.span_ms as f32).sum();
            assert!((used / 2e6 - 2.0).abs() < 1e-3, "{used}");
            assert_eq!(points[rows - 1].span_ms, 1000);
        }
        assert!(
            history(1).points.iter().all(|point| point.span_ms <= 1000 + (2_000_000 - point.end_ms) / 10)
        );

        // Worker 2 has five rows of some 100 bytes, and was heard of last.
        store.drop_histories_beyond(1000).unwrap();
        assert_eq!([1, 2].map(|worker| history(worker).points.len()), [0, 5]);
    }
}
