//! Random jobs: arrays, workflows in parts, followers, stages and open jobs.

use berth_core::JobId;
use berth_core::job::{Follow, Job, Launcher, Limits, Pattern, Plan, Step};
use berth_core::time::Timing;
use berth_topo::{Amount, Place, Request, Shape, Want};
use fastrand::Rng;

use crate::world::{World, hook, job, ms, step};

fn limits(random: &mut Rng) -> Limits {
    Limits {
        max_running: (random.u8(0..5) == 0).then(|| random.u64(1..6)),
        max_fails: (random.u8(0..8) == 0).then(|| random.u64(0..3)),
    }
}

fn request(cores: &str, gpus: u64) -> Request {
    Request {
        cores: Want::Exactly(cores.parse().unwrap()),
        gpus: Want::Exactly(Amount::units(gpus)),
        ..Request::default()
    }
}

fn shape(random: &mut Rng) -> Option<Shape> {
    let shapes =
        [(Some(2), None, None), (Some(5), None, None), (None, Some(2), Some(2)), (Some(3), None, Some(3))];
    let (ranks, per_node, nodes) = random.choice(shapes).filter(|_| random.u8(0..3) == 0)?;
    Shape::new(ranks, per_node, nodes).unwrap()
}

fn rank_requests(random: &mut Rng) -> Vec<Request> {
    let (cores, gpus) = random.choice([("1", 0), ("1", 0), ("0.5", 0), ("4", 0), ("1", 1)]).unwrap();
    vec![request(cores, gpus)]
}

fn requests(random: &mut Rng) -> Vec<Request> {
    match random.u8(0..10) {
        0 => vec![request("0.3", 0)],
        1 => vec![request("3", 0)],
        2 => vec![request("8", 0)],
        3 => vec![request("1", 1)],
        4 => vec![request("2", 1), request("4", 0)],
        5 => vec![Request { place: Place::Numa, ..request("2", 0) }],
        6 => vec![Request { cores: Want::All, ..Request::default() }],
        _ => vec![Request::default()],
    }
}

/// One that waits for nothing, and starts at index `first`.
pub fn free_step(random: &mut Rng, first: u64, is_long: bool) -> Step {
    let sizes = [(1, 30_000), (1, 5), (2, 3_000), (4, 20), (6, 3_000), (30, 200), (100, 5)];
    let (count, time_ms) = *random.choice(&sizes[..if is_long { 7 } else { 4 }]).unwrap();
    let shape = shape(random).filter(|_| count < 100);
    let plan = Plan {
        shape,
        requests: if shape.is_some() { rank_requests(random) } else { requests(random) },
        priority: random.choice([0, 0, 0, 1, -1]).unwrap(),
        retries: random.choice([0, 0, 1, 2]).unwrap(),
        max_requeues: random.choice([0, 1, 5, 5]).unwrap(),
        limits: limits(random),
        timing: Timing {
            request: (random.u8(0..4) == 0).then_some(ms(time_ms)),
            limit: (random.u8(0..5) == 0).then_some(ms(time_ms)),
            ..Timing::default()
        },
        learns_memory_up_to: (shape.is_none() && random.u8(0..6) == 0).then_some(u64::MAX),
        ..Plan::new(first..first + count)
    };
    let mut step = step(plan, ms(time_ms), random.choice([0, 0, 20, 50]).unwrap());
    step.program.launcher.kind = random.choice([Launcher::None, Launcher::Hydra]);
    step.program.waits_for_leftovers = random.u8(0..4) == 0;
    step.program.before = (random.u8(0..5) == 0).then(hook);
    step.program.then = (random.u8(0..5) == 0).then(hook);
    step
}

/// Leaders in earlier jobs, and among the job's own first `earlier` tasks.
fn follows(world: &World, random: &mut Rng, plan: &Plan, earlier: u64) -> Vec<Follow> {
    let others = world.disk.jobs.iter().map(|(id, stored)| (Some(*id), stored.task_count()));
    let sources = [Some((None, earlier)), random.choice(Vec::from_iter(others))].into_iter().flatten();
    let mut all = Vec::new();
    for (job, count) in sources.filter(|(_, count)| *count >= plan.count()) {
        let shift = random.u64(0..=count - plan.count()) as i64 - plan.indexes.start as i64;
        all.extend((random.u8(0..3) == 0).then_some(Follow { job, shift }));
    }
    all
}

fn add_part(world: &World, random: &mut Rng, steps: &mut Vec<Step>, head: usize, is_long: bool) {
    let mut part = free_step(random, steps.last().unwrap().plan.indexes.end, is_long);
    let first = &mut steps[head].plan;
    first.head = Some(head as u32);
    let (needs, tolerates) = (first.needs.clone(), first.tolerates.clone());
    let (follows, is_dropped) =
        (follows(world, random, &part.plan, first.indexes.start), random.u8(0..4) == 0);
    part.plan =
        Plan { head: first.head, limits: first.limits, needs, tolerates, follows, is_dropped, ..part.plan };
    first.is_dropped |= random.u8(0..8) == 0;
    steps.push(part);
}

fn workflow(world: &World, random: &mut Rng, is_long: bool) -> Vec<Step> {
    let (mut steps, mut heads) = (Vec::<Step>::new(), Vec::<u32>::new());
    for _ in 0..random.choice([1, 1, 2, 4]).unwrap() {
        let (head, first) = (steps.len(), steps.last().map_or(0, |last| last.plan.indexes.end));
        let mut step = free_step(random, first, is_long);
        let plan = &mut step.plan;
        plan.needs = heads.iter().copied().filter(|_| random.u8(0..5) < 2).collect();
        plan.tolerates = plan.needs.iter().copied().filter(|_| random.u8(0..3) == 0).collect();
        plan.follows = follows(world, random, plan, first);
        // A chain, in which each task follows the one before it.
        plan.follows.extend((first > 0 && random.u8(0..10) == 0).then_some(Follow { job: None, shift: -1 }));
        steps.push(step);
        heads.push(head as u32);
        if random.u8(0..6) == 0 {
            add_part(world, random, &mut steps, head, is_long);
        }
    }
    // A step that has grown has its later parts at the end.
    if let Some(head) = random.choice(heads).filter(|_| random.u8(0..5) == 0) {
        add_part(world, random, &mut steps, head as usize, is_long);
    }
    steps
}

/// Single tasks, of which most need just the one before.
pub fn chain(random: &mut Rng) -> Vec<Step> {
    let link = |position: u32| {
        let (index, earlier) = (u64::from(position), position.checked_sub(1));
        let other = earlier.map(|last| random.u32(0..=last)).filter(|other| Some(*other) != earlier);
        let plan = Plan {
            needs: earlier.into_iter().chain(other.filter(|_| random.u8(0..10) == 0)).collect(),
            tolerates: earlier.into_iter().filter(|_| random.u8(0..4) == 0).collect(),
            retries: random.choice([0, 1, 2]).unwrap(),
            ..Plan::new(index..index + 1)
        };
        let time_ms = if random.u8(0..15) == 0 { 2_000 } else { random.choice([1, 20, 200]).unwrap() };
        step(plan, ms(time_ms), random.choice([0, 0, 0, 20]).unwrap())
    };
    (0..40).map(link).collect()
}

pub fn submit(world: &mut World, random: &mut Rng, is_long: bool) {
    let jobs = world.disk.jobs.len() as u64;
    let after = Vec::from_iter((1..=jobs).filter(|_| random.u64(0..jobs + 3) == 0).map(JobId));
    let tolerates = after.iter().copied().filter(|_| random.u8(0..3) == 0).collect();
    let mut job = Job { after, tolerates, limits: limits(random), ..job() };
    let steps = if random.u8(0..5) == 0 {
        let step = free_step(random, 0, is_long);
        job.pattern = Some(Box::new(Pattern { step: step.clone(), varying: Vec::new(), is_streamed: false }));
        Vec::from_iter(random.bool().then_some(step))
    } else if random.u8(0..6) == 0 {
        chain(random)
    } else {
        workflow(world, random, is_long)
    };
    world.submit(job, steps);
}
