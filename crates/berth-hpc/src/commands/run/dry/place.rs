//! Filling idle nodes with a job's first tasks.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::time::{Duration, SystemTime};

use berth_core::gang::{Layout, Member};
use berth_core::job::{Job, Step};
use berth_core::time::{Budget, Outlook, Overrides, TimeNeed};
use berth_core::{IndexSet, WorkerId};
use berth_topo::{Machine, Pool, Request, Shape};

pub struct Placed<'a> {
    pub step: &'a Step,
    pub index: u64,
    /// A task without ranks has one. A member's worker is its position among the hosts.
    pub layout: Layout,
    pub outlook: Outlook,
    pub entry: Option<Vec<u8>>,
}

struct Node<'a> {
    host: &'a str,
    pool: Pool,
    budget: Budget,
}

pub fn first_tasks<'a>(
    job: &Job,
    steps: &'a [Step],
    to_run: &IndexSet,
    machine: &Machine,
    hosts: &[String],
    time: &Overrides,
) -> Vec<Placed<'a>> {
    let (stated, now_ms) = (time.stated, berth_worker::surroundings::unix_ms(SystemTime::now()));
    let budget = Budget {
        end_ms: stated.end_ms,
        reserve: Budget::reserve_for(stated.lifetime.unwrap_or_default()),
        cpu_left: stated.cpu_limit,
        power: stated.power,
        margin: time.margin,
    };
    let mut nodes: Vec<Node> =
        hosts.iter().map(|host| Node { host, pool: Pool::new(machine), budget }).collect();
    let heads = steps
        .iter()
        .zip(0..)
        .filter(|(step, _)| !step.plan.is_dropped)
        .map(|(step, position)| step.plan.head.unwrap_or(position));
    let unfinished = HashSet::<u32>::from_iter(heads);
    let mut ready = Vec::from_iter(
        steps.iter().filter(|step| !step.plan.needs.iter().any(|need| unfinished.contains(need))),
    );
    ready.sort_by_key(|step| Reverse(step.plan.priority));
    let mut placed = Vec::new();
    for step in ready {
        let of_job = job.limits.max_running.map(|most| most.saturating_sub(placed.len() as u64));
        let most = step.plan.limits.max_running.or(of_job).unwrap_or(u64::MAX);
        let own = step.plan.follows.iter().filter(|follow| follow.job.is_none());
        let led = own.flat_map(|follow| {
            to_run.within(follow.leaders(step.plan.indexes.clone())).map(|leaders| follow.followers(leaders))
        });
        let free = IndexSet::from_iter(to_run.within(step.plan.indexes.clone())).without(&led.collect());
        placed.extend(free.ranges().flatten().take(most as usize).map_while(|index| {
            let (layout, outlook) =
                step.plan.requests.iter().find_map(|request| place(step, request, &mut nodes, now_ms))?;
            Some(Placed { step, index, layout, outlook, entry: None })
        }));
    }
    placed
}

fn place(step: &Step, request: &Request, nodes: &mut [Node], now_ms: u64) -> Option<(Layout, Outlook)> {
    let shape = step.plan.shape.unwrap_or(Shape { ranks: 1, per_node: None, nodes: None });
    let need = request.resolve(nodes.first()?.pool.capacity()).ok()?;
    let time_need = TimeNeed {
        timing: step.plan.timing.of_ranks(1, shape.ranks),
        cores: need.cores,
        ..TimeNeed::default()
    };
    let room = |node: &Node| {
        if node.budget.admit(&time_need, now_ms).is_ok() { node.pool.free().room_for(&need) } else { 0 }
    };
    let mut rooms: Vec<(u32, usize)> = nodes.iter().map(room).zip(0..).collect();
    rooms.sort_by_key(|(room, _)| Reverse(*room));
    let split = shape.split_evenly(&rooms.iter().map(|(room, _)| *room).collect::<Vec<_>>())?;
    let outlook = nodes[rooms[0].1].budget.outlook(step.plan.timing.limit, need.cores, now_ms);
    let member = |(ranks, (_, position)): (u32, (u32, usize))| {
        let Node { host, pool, budget } = &mut nodes[position];
        let reserved: Duration = budget.admit(&time_need, now_ms).ok()? * ranks;
        let demand = if step.plan.shape.is_some() {
            pool.demand_for_ranks(request, ranks)?
        } else {
            pool.demand(request).ok()?
        };
        let (_, placements) = pool.place_ranks(&demand, ranks)?;
        budget.cpu_left = budget.cpu_left.map(|left| left.saturating_sub(reserved));
        Some(Member {
            worker: WorkerId(position as u64),
            host: (*host).to_owned(),
            ranks,
            placements,
            addresses: Vec::new(),
        })
    };
    let members = split.into_iter().zip(rooms).map(member).collect::<Option<_>>()?;
    Some((Layout { members, ..Layout::default() }, outlook))
}
