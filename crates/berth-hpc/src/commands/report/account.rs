//! Adding up attempts by worker, by step and over time.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_core::WorkerId;
use berth_wire::api::JobSummary;
use berth_wire::ledger::{Ending, Sheet, Stay};

use super::parts::{Part, Parts, Time};
use super::steps::Steps;
use super::timeline::{Timeline, in_seconds};

pub struct Account {
    sums: Sums,
    positions: BTreeMap<WorkerId, usize>,
}

pub struct Sums {
    /// Whether these are the sums of chosen jobs, with no regard to the rest of the workers' time.
    pub is_narrowed: bool,
    pub whole: Time,
    pub finished: Finished,
    pub workers: Vec<WorkerSums>,
    pub steps: Steps,
    pub timeline: Timeline,
}

/// The core-time whose work has been kept.
#[derive(Default)]
pub struct Finished {
    pub core_s: f64,
    /// The part of it that continued attempts held.
    pub continued_core_s: f64,
}

pub struct WorkerSums {
    pub stay: Stay,
    pub time: Time,
    /// Its stay, widened to hold its attempts. These are timed by its own clock and not the server's,
    /// and may have ended after it was last seen. In a narrowed report, only its attempts.
    pub unix_s: Option<Range<f64>>,
}

fn covering(one: Option<Range<f64>>, other: &Range<f64>) -> Option<Range<f64>> {
    Some(one.map_or(other.clone(), |one| one.start.min(other.start)..one.end.max(other.end)))
}

impl Account {
    pub fn new(stays: Vec<Stay>, chosen: Option<&[JobSummary]>) -> Self {
        let within = chosen.map_or(0..u64::MAX, |jobs| {
            let (starts, ends) =
                (jobs.iter().map(|job| job.submitted_ms), jobs.iter().map(|job| job.finished_ms));
            starts.min().unwrap_or(0)..ends.map(|end| end.unwrap_or(u64::MAX)).max().unwrap_or(0)
        });
        let (timeline, is_narrowed) = (Timeline::new(&stays, &within), chosen.is_some());
        let positions = stays.iter().map(|stay| stay.worker).zip(0..).collect();
        let unspent = |stay: Stay| WorkerSums {
            unix_s: (!is_narrowed).then(|| in_seconds(&stay.unix_ms)),
            time: Time::default(),
            stay,
        };
        let workers = stays.into_iter().map(unspent).collect();
        let (whole, finished, steps) = Default::default();
        let sums = Sums { is_narrowed, whole, finished, workers, steps, timeline };
        Self { sums, positions }
    }

    pub fn enter(&mut self, mut sheet: Sheet) {
        let Sums { finished, workers, steps, timeline, .. } = &mut self.sums;
        let entries = std::mem::take(&mut sheet.entries);
        let step = steps.of(sheet);
        for entry in &entries {
            step.observe(entry);
            let (cores, gpus) =
                entry.shares.iter().fold((0.0, 0.0), |sum, share| (sum.0 + share.cores, sum.1 + share.gpus));
            for share in &entry.shares {
                // It has joined since the stays were read, or its record was lost to damage.
                let position = *self.positions.entry(share.worker).or_insert_with(|| {
                    let stay = Stay { worker: share.worker, ..Stay::default() };
                    workers.push(WorkerSums { stay, time: Time::default(), unix_s: None });
                    workers.len() - 1
                });
                let worker = &mut workers[position];
                let held_s = entry.held_s(worker.stay.unix_ms.end);
                let busy_s =
                    |busy_us: u64, own: f64, all: f64| busy_us as f64 / 1e6 * own / all.max(f64::EPSILON);
                let (cores_busy_s, gpus_busy_s) = (
                    busy_s(entry.cpu_us, share.cores, cores),
                    entry.gpu_busy_us.map(|busy_us| busy_s(busy_us, share.gpus, gpus)),
                );
                let time = Time {
                    cores: Parts::of(entry, share.cores * held_s, Some(cores_busy_s)),
                    gpus: Parts::of(entry, share.gpus * held_s, gpus_busy_s),
                };
                if entry.ending == Ending::Succeeded || entry.is_continued {
                    finished.core_s += time.cores.total();
                }
                if entry.is_continued {
                    finished.continued_core_s += time.cores.total();
                }
                let started_s = entry.started_ms as f64 / 1e3;
                let unix_s = started_s..started_s + held_s;
                step.time += &time;
                worker.time += &time;
                worker.unix_s = covering(worker.unix_s.take(), &unix_s);
                timeline.add(position, unix_s, &time);
            }
        }
    }

    pub fn close(self) -> Sums {
        let mut sums = self.sums;
        for WorkerSums { stay, time, unix_s } in &mut sums.workers {
            if let Some(forgotten) = stay.forgotten.as_ref().filter(|_| !sums.is_narrowed) {
                time.cores[Part::Forgotten] = forgotten.core_s;
                time.gpus[Part::Forgotten] = forgotten.gpu_s;
                *unix_s = covering(unix_s.take(), &in_seconds(&forgotten.unix_ms));
            }
            if let Some(unix_s) = unix_s.as_ref().filter(|_| !sums.is_narrowed) {
                time.cores.fill_up_to(stay.cores * (unix_s.end - unix_s.start));
                time.gpus.fill_up_to(stay.gpus * (unix_s.end - unix_s.start));
            }
            sums.whole += time;
        }
        let stays: Vec<Stay> = sums.workers.iter().map(|worker| worker.stay.clone()).collect();
        sums.timeline.close(&stays, !sums.is_narrowed);
        sums.steps.close();
        sums
    }
}

impl Sums {
    /// Those that have a part in these sums, with their times.
    pub fn involved(&self) -> impl Iterator<Item = (&WorkerSums, &Range<f64>)> {
        self.workers.iter().filter_map(|worker| Some((worker, worker.unix_s.as_ref()?)))
    }

    pub fn unix_s(&self) -> Option<Range<f64>> {
        self.involved().map(|(_, unix_s)| unix_s).fold(None, covering)
    }

    /// From 0 to 1, if any cores were held.
    pub fn finished_share(&self) -> Option<f64> {
        let held_s = self.whole.cores.total();
        (held_s > 0.0).then(|| self.finished.core_s / held_s)
    }

    pub fn has_gpus(&self) -> bool {
        self.whole.gpus.total() > 0.0
    }
}

#[cfg(test)]
mod tests {
    use berth_core::JobId;
    use berth_core::job::Plan;
    use berth_wire::ledger::{Entry, Share};

    use super::*;

    /// Two cores and two GPUs for 10 s, with one core and half a GPU busy.
    fn sums(stays_ms: [Range<u64>; 2], starts_ms: [u64; 2]) -> Sums {
        let stay =
            |(unix_ms, id)| Stay { worker: WorkerId(id), cores: 4.0, gpus: 2.0, unix_ms, ..Stay::default() };
        let entry = |(started_ms, id)| Entry {
            ending: Ending::Succeeded,
            started_ms,
            wall_us: Some(10_000_000),
            cpu_us: 10_000_000,
            max_rss_bytes: 0,
            shares: vec![Share { worker: WorkerId(id), cores: 2.0, gpus: 2.0 }],
            gpu_busy_us: Some(5_000_000),
            is_excused: false,
            is_continued: false,
        };
        let mut account = Account::new(stays_ms.into_iter().zip(1..).map(stay).collect(), None);
        account.enter(Sheet {
            job: JobId(1),
            job_name: String::new(),
            step_name: None,
            plan: Plan::new(0..2),
            threads_per_core: 1,
            is_amended: false,
            entries: starts_ms.into_iter().zip(1..).map(entry).collect(),
        });
        account.close()
    }

    #[test]
    fn the_timeline_has_the_same_parts_and_no_time_without_workers() {
        let sums = sums([0..20_000, 900_000..920_000], [3_333, 907_777]);
        assert_eq!((sums.timeline.axis.length_s, sums.timeline.axis.cuts().collect()), (40.0, vec![0.5]));
        let kinds = [
            (sums.whole.cores, sums.timeline.cores(), [20.0, 20.0, 120.0]),
            (sums.whole.gpus, sums.timeline.gpus, [10.0, 30.0, 40.0]),
        ];
        for (whole, columns, expected) in kinds {
            for (part, expected) in [Part::Used, Part::Idle, Part::Unassigned].into_iter().zip(expected) {
                let drawn: f64 = columns.iter().map(|column| column[part]).sum();
                assert!((whole[part] - expected).abs() < 1e-6 && (drawn - expected).abs() < 1e-6, "{part:?}");
            }
        }
    }

    #[test]
    fn a_stay_is_widened_to_hold_what_a_wrong_clock_puts_outside() {
        let sums = sums([50_000..60_000, 50_000..60_000], [45_000, 55_000]);
        assert_eq!((sums.unix_s(), sums.whole.cores.total()), (Some(45.0..65.0), 2.0 * 4.0 * 15.0));
    }
}
