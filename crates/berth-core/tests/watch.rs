//! Which readings make a finding, and what merging keeps of samples.

use berth_core::JobId;
use berth_core::watch::{Fault, Focus, Given, Judge, Kind, Reading, Sample, Share, TaskUse};
use berth_topo::GpuToken;

fn holding(cores: f32) -> Given {
    Given { cores, threads_per_core: 1, is_real: true, ..Given::default() }
}

fn working(threads: u32) -> Reading {
    Reading { span_s: 1.0, wanted_cores: threads as f32, busy_threads: threads, ..Reading::default() }
}

/// Each reading comes for so many seconds. Gives what was last reported, and how many reports there were.
fn judged(given: Given, phases: &[(&Reading, usize)]) -> (Vec<Fault>, usize) {
    let mut judge = Judge::new(given);
    let readings = phases.iter().flat_map(|(reading, seconds)| std::iter::repeat_n(*reading, *seconds));
    let mut reports: Vec<_> = readings.filter_map(|reading| judge.hear(reading)).collect();
    let count = reports.len();
    (reports.pop().into_iter().flatten().map(|finding| finding.fault).collect(), count)
}

fn faults(given: Given, phases: &[(&Reading, usize)]) -> Vec<Fault> {
    judged(given, phases).0
}

fn bad() -> (Given, Reading) {
    let given = Given { memory_bytes: 100, gpus: vec![GpuToken("0".into())], ..holding(2.0) };
    let reading = Reading {
        strays: "7".parse().unwrap(),
        foreign_cores: 1.0,
        memory_bytes: 300,
        gpu_percents: vec![Some(0)],
        ..working(8)
    };
    (given, reading)
}

#[test]
fn one_reading_makes_no_finding_however_long_it_is() {
    let (given, reading) = bad();
    let mut judge = Judge::new(given);
    assert_eq!(judge.hear(&Reading { span_s: 100.0, ..reading.clone() }), None);
    judge.hear(&reading).unwrap();
    assert_eq!(
        judge.kinds(),
        [Kind::Outside, Kind::Memory, Kind::Crowded, Kind::IdleGpus, Kind::ForeignLoad]
    );
}

#[test]
fn now_and_then_is_no_evidence() {
    let ((given, bad), good) = (bad(), Reading { gpu_percents: vec![Some(90)], ..working(2) });
    assert_eq!(judged(given, &[(&good, 9), (&bad, 1)].repeat(50)), (vec![], 0));
}

#[test]
fn a_serial_start_is_forgiven_and_straying_is_not() {
    let idle = Fault::IdleCores { held: 8.0, busy: 1.0 };
    assert_eq!(faults(holding(8.0), &[(&working(1), 30)]), [idle]);
    assert_eq!(faults(holding(8.0), &[(&working(1), 30), (&working(8), 300)]), []);
    let (given, bad) = bad();
    let good = Reading { gpu_percents: vec![Some(90)], ..working(2) };
    assert!(matches!(
        faults(given, &[(&bad, 10), (&good, 300)])[..],
        [Fault::Outside { .. }, Fault::Memory { .. }]
    ));
}

#[test]
fn what_begins_late_in_a_long_task_is_found_as_soon() {
    let crowded = Fault::Crowded { threads: 6, room: 2, cores: 2 };
    assert_eq!(faults(holding(2.0), &[(&working(2), 10_000), (&working(6), 6)]), [crowded]);
}

#[test]
fn threads_are_counted_against_the_cores_that_they_may_run_on() {
    let pinned = Reading { room: Some(1), ..working(4) };
    assert_eq!(faults(holding(4.0), &[(&pinned, 10)]), [Fault::Crowded { threads: 4, room: 1, cores: 4 }]);
    assert_eq!(faults(Given { threads_per_core: 2, ..holding(2.0) }, &[(&working(4), 10)]), []);
    assert_eq!(faults(holding(0.25), &[(&working(1), 10)]), []);
    assert_eq!(faults(Given { ranks: Some(4), ..holding(1.0) }, &[(&working(4), 10)]), []);
}

#[test]
fn a_single_core_is_idle_only_after_a_minute_and_never_beside_a_gpu() {
    let asleep = Reading { foreign_cores: 1.0, gpu_percents: vec![None], ..working(0) };
    assert_eq!(faults(holding(1.0), &[(&asleep, 59)]), []);
    assert_eq!(faults(holding(1.0), &[(&asleep, 60)]), [Fault::IdleCores { held: 1.0, busy: 0.0 }]);
    assert_eq!(faults(Given { gpus: bad().0.gpus, ..holding(1.0) }, &[(&asleep, 600)]), []);
}

#[test]
fn on_a_described_machine_only_memory_is_judged() {
    let given = Given { is_real: false, memory_bytes: 100, ..holding(64.0) };
    let reading = Reading { memory_bytes: 300, ..working(1) };
    assert_eq!(faults(given, &[(&reading, 100)]), [Fault::Memory { asked_bytes: 100, used_bytes: 300 }]);
}

#[test]
fn a_task_near_a_bound_is_reported_a_few_times_in_a_day() {
    let wavering = |wanted_cores| Reading { wanted_cores, ..working(1) };
    let (faults, reports) = judged(holding(2.0), &[(&wavering(1.1), 1), (&wavering(1.3), 1)].repeat(43_200));
    assert!(faults.len() == 1 && reports < 12, "{reports} reports of {faults:?}");
}

fn sample(end_s: u64, span_s: u64, tasks: &[(u64, f32)]) -> Sample {
    let task = |(index, used): &(u64, f32)| TaskUse {
        job: JobId(1),
        index: *index,
        cores: Share { held: 1.0, used: *used },
        seen_ms: span_s * 1000,
        ..TaskUse::default()
    };
    let sum = Share { held: tasks.len() as f32, used: tasks.iter().map(|(_, used)| used).sum() };
    Sample {
        end_ms: end_s * 1000,
        span_ms: span_s * 1000,
        jobs: [(JobId(1), sum)].into(),
        loads: Some(vec![(sum.used * 10.0) as u8].into()),
        tasks: tasks.iter().map(task).collect(),
        ..Sample::default()
    }
}

#[test]
fn merging_weighs_by_time_and_remembers_tasks_that_are_over() {
    let mut merged = sample(4, 1, &[(0, 0.0)]);
    merged.absorb(sample(3, 3, &[(0, 1.0), (1, 1.0)]));
    let of = |index| merged.point(Some(Focus(JobId(1), index))).totals.assigned;
    assert_eq!((merged.span_ms, merged.loads.as_ref().unwrap()[0]), (4000, 15));
    assert_eq!(of(None), Share { held: 1.75, used: 1.5 });
    assert_eq!([0, 1, 2].map(|index| of(Some(index)).ratio()), [Some(0.75), Some(1.0), None]);
    assert_eq!(Vec::from_iter(merged.tasks.iter().map(|task| task.is_over)), [false, true]);
}

#[test]
fn a_merged_sample_has_a_bound_and_keeps_the_long_tasks() {
    let mut merged = sample(1, 1, &[]);
    for second in 2..2000 {
        let tasks = [(second, 1.0), (0, 1.0)];
        let older =
            std::mem::replace(&mut merged, sample(second, 1, &tasks[..if second < 99 { 2 } else { 1 }]));
        merged.absorb(older);
    }
    assert!(merged.tasks.len() < 200 && merged.tasks.iter().any(|task| task.index == 0));
}

#[test]
fn a_merged_sample_keeps_the_largest_of_very_many_jobs() {
    let of_job = |job: u64, held| Sample {
        jobs: [(JobId(job), Share { held, used: 0.0 })].into(),
        ..sample(job, 1, &[])
    };
    let mut merged = of_job(1, 64.0);
    for job in 2..1000 {
        let older = std::mem::replace(&mut merged, of_job(job, 1.0));
        merged.absorb(older);
    }
    assert!(merged.jobs.len() < 300 && merged.jobs.contains_key(&JobId(1)));
}

#[test]
fn an_abridged_sample_keeps_the_tasks_with_findings_and_its_sums() {
    let mut whole = sample(1, 1, &[(0, 1.0), (1, 1.0), (2, 0.0)]);
    whole.tasks[2].findings.push(Kind::IdleCores);
    let abridged = whole.clone().abridged(2);
    assert_eq!(
        (Vec::from_iter(abridged.tasks.iter().map(|task| task.index)), abridged.jobs),
        (vec![2, 0], whole.jobs)
    );
}
