//! Jobs, machines and times for the simulation.

use std::time::Duration;

use berth_core::AttemptId;
use berth_core::job::{Array, Hook, Job, Piece, Plan, Program, Step, Template};
use berth_core::protocol::Profile;
use berth_topo::{Gpu, GpuToken, Machine, discover};

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub fn s(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub fn job() -> Job {
    Job::new("", b"")
}

/// A step whose tasks take about `time` and fail with the given chance. Both ride in its command.
pub fn step(plan: Plan, time: Duration, fail_percent: u8) -> Step {
    let argv =
        [time.as_millis().to_string(), fail_percent.to_string()].map(|word| Template::literal(word.as_str()));
    let program = Program { grace: Duration::from_secs(5), ..Program::new(argv.into()) };
    Step { name: None, array: Array::consecutive(1, plan.count()), plan, program, product: None }
}

/// What [`step`] was given.
pub fn behaviour(step: &Step) -> (Duration, u8) {
    let number = |position: usize| match &step.program.argv[position].0[..] {
        [Piece::Text(text)] => std::str::from_utf8(text).unwrap().parse::<u64>().unwrap(),
        other => panic!("{other:?} is no number"),
    };
    (ms(number(0)), number(1) as u8)
}

pub fn hook() -> Hook {
    Hook { shell: None, code: Template::literal("hook"), written: Vec::new().into() }
}

pub fn machine(cores: u64, gpus: u64) -> Machine {
    let shape = if cores.is_multiple_of(2) {
        format!("numa:2 core:{} pu:1", cores / 2)
    } else {
        format!("core:{cores} pu:1")
    };
    let mut topology = discover::described(shape.as_ref(), &|_| None).unwrap();
    topology.gpus.devices = (0..gpus)
        .map(|gpu| Gpu { token: GpuToken(gpu.to_string()), near_cpus: Default::default() })
        .collect();
    topology.nodes.iter_mut().for_each(|node| node.memory_bytes = 1 << 30);
    Machine::new(topology)
}

pub fn profile(machine: &Machine, token: u64, lease: Duration) -> Profile {
    Profile {
        cgroup: None,
        token,
        host: format!("n{token}"),
        processes: Vec::new(),
        capacity: machine.capacity(),
        cpus: machine.topology.cpus(),
        lease: Some(lease),
        allocation: None,
        of_run: false,
        slurm_node: None,
        protocol: Some(berth_core::protocol::VERSION),
        inventory: Default::default(),
    }
}

/// What an attempt prints as it starts and again as it ends.
pub fn words(id: AttemptId) -> Vec<u8> {
    format!("{}.{}.{} ", id.job, id.index, id.attempt).into_bytes()
}
