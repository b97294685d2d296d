//! A made-up instance, as a server would tell of it. What screens do not show comes from a real folder.

use std::path::Path;

use berth_core::protocol::Stream;
use berth_core::server::WorkerEnd;
use berth_core::watch::{Fault, Finding, GpuUse, Kind, Sample, Share, TaskUse, Totals};
use berth_core::{Counts, JobId, State, WorkerId};
use berth_topo::{Amount, CpuSet, GpuToken};
use berth_wire::api::{Found, History, JobSummary, Tally, WorkerSummary};

use super::super::data::{Data, Source};
use super::super::page::Page;

const NOW_MS: u64 = 1_800_000_000_000;
const MINUTE_MS: u64 = 60_000;

pub fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

pub fn stored(page: Page) -> Data {
    let mut data =
        Source::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1")).fetch(page).unwrap();
    data.now_ms = data.jobs[0].submitted_ms + MINUTE_MS;
    Data { folder: "~/.berth".into(), ..data }
}

pub fn task(job: u64, number: u64, list: &str, used: f32) -> TaskUse {
    TaskUse {
        job: JobId(job),
        index: number - 1,
        number,
        cpus: cpus(list),
        is_bound: true,
        cores: Share { held: cpus(list).len() as f32, used },
        threads: used.ceil() as u32,
        memory_bytes: number << 26,
        ..TaskUse::default()
    }
}

/// Each worker has CPUs 64 to 191 of 256, and runs the same tasks.
pub struct Cluster {
    pub workers: u64,
    pub tasks: Vec<TaskUse>,
    pub gpus: Vec<GpuUse>,
    /// For jobs, hosts and output.
    pub text: Option<&'static str>,
}

impl Cluster {
    pub fn with(tasks: Vec<TaskUse>) -> Self {
        Self { workers: 1, tasks, gpus: Vec::new(), text: None }
    }

    pub fn busy() -> Self {
        let of_four = |number: u64| task(2, number, &format!("{}-{}", 60 + 4 * number, 63 + 4 * number), 3.9);
        let mut tasks: Vec<_> = (1..=20).map(of_four).collect();
        let gpu = |token: &str, percent| GpuUse {
            token: GpuToken(token.into()),
            percent: Some(percent),
            memory_bytes: Some((u64::from(percent) << 29, 80 << 30)),
        };
        tasks.push(TaskUse {
            findings: vec![Kind::IdleCores],
            gpus: vec![GpuToken("0".into())],
            ..task(3, 7, "144-151", 1.0)
        });
        Self { workers: 1000, gpus: vec![gpu("0", 96), gpu("1", 0)], ..Self::with(tasks) }
    }

    /// The work took a few minutes to get going.
    fn sample(&self, minute: u64) -> Sample {
        let tasks = &self.tasks[..(self.tasks.len() * minute as usize).div_ceil(4).min(self.tasks.len())];
        let mut sample = Sample {
            end_ms: NOW_MS - (20 - minute) * MINUTE_MS,
            span_ms: MINUTE_MS,
            ended: 150,
            node: cpus("0-255"),
            assigned: tasks.iter().flat_map(|task| task.cpus.iter()).collect(),
            gpus: self.gpus.clone(),
            tasks: tasks.to_vec(),
            ..Sample::default()
        };
        // Someone else uses the first eight.
        let mut loads = [[100; 8].as_slice(), &[0; 248]].concat();
        for task in tasks {
            sample.totals.assigned += task.cores;
            *sample.jobs.entry(task.job).or_default() += task.cores;
            for (position, cpu) in task.cpus.iter().enumerate() {
                loads[usize::from(cpu.0)] =
                    ((task.cores.used - position as f32).clamp(0.0, 1.0) * 100.0).round() as u8;
            }
        }
        let used = sample.totals.assigned.used;
        (sample.totals.managed, sample.totals.all) =
            (Share { held: 128.0, used }, Share { held: 256.0, used: used + 8.0 });
        sample.totals.gpus = self.gpus.first().map_or(Share::default(), |_| Share { held: 1.0, used: 0.96 });
        Sample { loads: Some(loads.into()), ..sample }
    }

    fn job(&self, id: u64, name: &str, minutes: u64, parts: &[(State, u64)]) -> JobSummary {
        let mut counts = Counts::default();
        parts.iter().for_each(|(state, count)| counts[*state] = *count);
        let submitted_ms = NOW_MS - minutes * MINUTE_MS;
        let finished_ms = (counts.unfinished() == 0).then_some(submitted_ms + MINUTE_MS);
        JobSummary {
            id: JobId(id),
            name: self.text.unwrap_or(name).into(),
            counts,
            submitted_ms,
            finished_ms,
            intake: Default::default(),
            is_held: false,
            time_to_finish: None,
        }
    }

    fn worker(&self, id: u64, totals: Totals, mut worker: WorkerSummary) -> WorkerSummary {
        let (is_lost, profile) = (id.is_multiple_of(500), &mut worker.record.profile);
        (profile.host, profile.cpus) = (self.text.map_or(format!("n{id:04}"), String::from), cpus("64-191"));
        profile.capacity.cores = Amount::units(128);
        profile.capacity.gpus = Amount::units(self.gpus.len() as u64);
        profile.capacity.memory_bytes = 256 << 30;
        profile.capacity.custom.clear();
        worker.record.end = is_lost.then_some(WorkerEnd::LeaseEnded);
        worker.record.budget.end_ms = Some(NOW_MS + (90 + id / 10) * MINUTE_MS);
        (worker.id, worker.connected, worker.totals) = (WorkerId(id), !is_lost, (!is_lost).then_some(totals));
        (worker.running, worker.queued) = if is_lost { (0, 0) } else { (self.tasks.len() as u64, 4) };
        worker
    }

    fn history(&self, page: Page) -> History {
        let mut samples: Vec<Sample> = (1..=20).map(|minute| self.sample(minute)).collect();
        let node = if let Page::Worker(node) = page { Some(node) } else { None };
        for sample in samples.iter_mut().filter(|_| node.is_none()) {
            let one = sample.clone();
            (1..self.workers - self.workers / 500).for_each(|_| sample.add(&one));
        }
        let points = samples.iter().map(|sample| sample.point(node.and_then(|node| node.focus))).collect();
        samples.retain(|sample| node.and_then(|node| node.at_ms).is_none_or(|at_ms| sample.end_ms <= at_ms));
        History { points, sample: samples.pop() }
    }

    pub fn fetch(&self, page: Page) -> Data {
        use State::{Failed, Running, Succeeded, Waiting};
        let real = stored(match page {
            Page::Tasks { state, .. } => Page::Tasks { job: JobId(1), state, from: 0 },
            _ => Page::Task { job: JobId(1), index: 1, stream: Stream::Stderr },
        });
        let tally = |job, number, tasks, fault| {
            let finding = Finding { fault, ranks: None };
            let example =
                Found { index: number - 1, attempt: 1, worker: WorkerId(1), host: "n0001".into(), finding };
            Tally { job: JobId(job), tasks, number, example }
        };
        let totals = self.sample(20).totals;
        let mut workers: Vec<_> =
            (1..=self.workers).map(|id| self.worker(id, totals, real.workers[0].clone())).collect();
        workers.sort_by_key(|worker| worker.record.end.is_some());
        Data {
            page,
            now_ms: NOW_MS,
            is_live: true,
            jobs: vec![
                self.job(3, "assemble", 12, &[(Succeeded, 200), (Running, 998), (Waiting, 802)]),
                self.job(
                    2,
                    "align",
                    20,
                    &[(Succeeded, 52_000), (Failed, 3_100), (Running, 19_960), (Waiting, 24_940)],
                ),
                self.job(1, "index", 40, &[(Succeeded, 1), (Failed, 1)]),
            ],
            workers,
            history: self.history(page),
            tallies: vec![
                tally(2, 9, 1, Fault::Outside { given: cpus("96-99"), strays: cpus("0-7") }),
                tally(3, 7, 998, Fault::IdleCores { held: 8.0, busy: 1.0 }),
            ],
            output: self.text.map_or(real.output.clone(), Vec::from),
            ..real
        }
    }
}
