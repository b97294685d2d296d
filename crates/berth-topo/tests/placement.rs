//! The placement rules, by example and as properties.

use std::collections::BTreeMap;
use std::path::Path;

use berth_topo::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// A synthetic machine with one GPU beside each of the given CPU lists.
fn machine(synthetic: &str, gpus: &[&str]) -> Machine {
    let mut topology = discover::described(Path::new(synthetic), &|_| None).unwrap();
    let gpu = |(index, near): (usize, &&str)| Gpu {
        token: GpuToken(index.to_string()),
        near_cpus: near.parse().unwrap(),
    };
    topology.gpus = Gpus {
        vendor: Some(Vendor::Nvidia),
        devices: gpus.iter().enumerate().map(gpu).collect(),
        inherited: false,
    };
    Machine::new(topology)
}

fn request(cores: &str, gpus: &str, place: Place) -> Request {
    let want = |text: &str| if text == "all" { Want::All } else { Want::Exactly(text.parse().unwrap()) };
    Request { cores: want(cores), gpus: want(gpus), place, ..Request::default() }
}

fn place(pool: &mut Pool, request: &Request) -> Option<Grant> {
    let demand = pool.demand(request).unwrap();
    pool.place(&demand)
}

/// Places a task for good, and gives its place as `CPUS` or `CPUS gpu GPUS`.
fn take(pool: &mut Pool, cores: &str, gpus: &str, policy: Place) -> String {
    match place(pool, &request(cores, gpus, policy)).map(|grant| grant.placement) {
        None => "waits".into(),
        Some(placement) if placement.gpus.is_empty() => placement.cpus().to_string(),
        Some(placement) => format!("{} gpu {}", placement.cpus(), GpuToken::comma_list(&placement.gpus)),
    }
}

#[test]
fn a_core_comes_with_its_siblings_unless_threads_count_as_cores() {
    let mut machine = machine("core:4 pu:2(indexes=2*4:1*2)", &[]);
    assert_eq!(take(&mut Pool::new(&machine), "2", "0", Place::Compact), "0-1,4-5");
    machine.smt = true;
    assert_eq!(take(&mut Pool::new(&machine), "3", "0", Place::Compact), "0-1,4");
}

#[test]
fn compact_keeps_to_one_cache_node_and_package_where_it_can() {
    let pool = &mut Pool::new(&machine("pack:2 numa:2 l3:2 core:4 pu:1", &[]));
    assert_eq!(take(pool, "3", "0", Place::Compact), "0-2");
    assert_eq!(take(pool, "4", "0", Place::Compact), "4-7");
    assert_eq!(take(pool, "12", "0", Place::Compact), "16-27");
    assert_eq!(take(pool, "1", "0", Place::Compact), "3");
}

#[test]
fn numa_waits_where_compact_would_split() {
    let pool = &mut Pool::new(&machine("numa:2 core:4 pu:1", &[]));
    let first = place(pool, &request("3", "0", Place::Compact)).unwrap();
    assert_eq!(first.placement.memory_policy, MemoryPolicy::Prefer(NodeId(0)));
    take(pool, "3", "0", Place::Compact);
    assert_eq!(take(pool, "2", "0", Place::Numa), "waits");
    let split = place(pool, &request("2", "0", Place::Compact)).unwrap();
    assert_eq!(
        (split.placement.cpus().to_string(), &split.placement.memory_policy),
        ("3,7".into(), &MemoryPolicy::Inherit)
    );
    pool.release(first);
    let bound = place(pool, &request("2", "0", Place::Numa)).unwrap();
    assert_eq!(bound.placement.memory_policy, MemoryPolicy::Bind(vec![NodeId(0)]));
}

#[test]
fn bound_memory_must_fit_its_nodes() {
    let pool = &mut Pool::new(&machine("numa:3(memory=4GiB) core:4 pu:1", &[]));
    let with_memory =
        |gib: u64| Request { memory_bytes: Want::Exactly(gib << 30), ..request("1", "0", Place::Numa) };
    let mut policy = |gib| place(pool, &with_memory(gib)).map(|grant| grant.placement.memory_policy);
    assert_eq!(policy(3), Some(MemoryPolicy::Bind(vec![NodeId(0)])));
    assert_eq!(policy(6), Some(MemoryPolicy::Bind(vec![NodeId(1), NodeId(2)])));
    assert_eq!(policy(3), None);
}

#[test]
fn spread_uses_every_node_within_a_task_and_between_tasks() {
    let machine = machine("pack:2 numa:2 core:4 pu:1", &[]);
    assert_eq!(take(&mut Pool::new(&machine), "2", "0", Place::Spread), "0,8");
    assert_eq!(take(&mut Pool::new(&machine), "4", "0", Place::Spread), "0,4,8,12");
    let pool = &mut Pool::new(&machine);
    assert_eq!([0; 4].map(|_| take(pool, "1", "0", Place::Spread)), ["0", "4", "8", "12"]);
}

#[test]
fn cores_lie_beside_the_gpus() {
    let reversed = machine("numa:4 core:4 pu:1", &["12-15", "8-11", "4-7", "0-3"]);
    let pool = &mut Pool::new(&reversed);
    assert_eq!(take(pool, "2", "1", Place::Compact), "12-13 gpu 0");
    assert_eq!(take(pool, "2", "2", Place::Compact), "4,8 gpu 1,2");
    assert_eq!(take(pool, "0.5", "0.5", Place::Compact), "0 gpu 3");
    assert_eq!(take(pool, "0.5", "0.5", Place::Compact), "0 gpu 3");
    assert_eq!(take(pool, "1", "0.5", Place::Compact), "waits");
}

#[test]
fn a_gpu_whose_cores_are_taken_is_passed_over() {
    let pool = &mut Pool::new(&machine("numa:2 core:4 pu:1", &["0-3", "4-7"]));
    assert_eq!(take(pool, "3", "0", Place::Compact), "0-2");
    assert_eq!(take(pool, "2", "1", Place::Compact), "4-5 gpu 1");
    assert_eq!(take(pool, "2", "1", Place::Numa), "waits");
    assert_eq!(take(pool, "2", "1", Place::Compact), "3,6 gpu 0");
}

#[test]
fn tasks_without_a_gpu_leave_its_cores_for_last() {
    let pool = &mut Pool::new(&machine("numa:3 core:2 pu:1", &["0-1", "2-3"]));
    assert_eq!(take(pool, "1", "1", Place::Compact), "0 gpu 0");
    assert_eq!([0; 5].map(|_| take(pool, "1", "0", Place::Compact)), ["4", "5", "1", "2", "3"]);
}

#[test]
fn preferring_high_ids_mirrors_the_choice() {
    let mut machine = machine("pack:2 numa:1 core:4 pu:1", &["0-3", "0-3", "4-7", "4-7"]);
    assert_eq!(take(&mut Pool::new(&machine), "3", "2", Place::Compact), "0-2 gpu 0,1");
    machine.prefer = Prefer::High;
    assert_eq!(take(&mut Pool::new(&machine), "3", "2", Place::Compact), "5-7 gpu 2,3");
}

#[test]
fn all_means_what_is_allowed_and_never_nothing() {
    let mut machine = machine("core:8 pu:1", &[]);
    machine.topology.allowed = "2-4".parse().unwrap();
    let pool = &mut Pool::new(&machine);
    assert_eq!(take(pool, "all", "0", Place::Compact), "2-4");
    let shortfall = pool.demand(&request("1", "all", Place::Compact)).unwrap_err();
    assert_eq!((shortfall.wanted(), shortfall.offered()), ("all GPUs".into(), "none".into()));
}

prop_compose! {
    fn any_machine()(
        (packages, nodes, caches, cores, threads) in (1..=2u16, 1..=3u16, 1..=2u16, 1..=3u16, 1..=2u16),
        forbidden in prop::collection::vec(1..72u16, 0..12),
        gpu_nodes in prop::collection::vec(0..7usize, 0..5),
        smt: bool,
        high: bool,
        quota in prop::option::weighted(0.2, 1..6u64),
    ) -> Machine {
        let mut machine = machine(&format!("pack:{packages} numa:{nodes} l3:{caches} core:{cores} pu:{threads}"), &[]);
        let topology = &mut machine.topology;
        topology.allowed = topology.allowed.difference(&forbidden.into_iter().map(Cpu).collect());
        topology.cpu_quota = quota.map(Amount::units);
        for (index, node) in gpu_nodes.into_iter().enumerate() {
            let near_cpus = topology.nodes.get(node).map(|node| node.cpus.clone()).unwrap_or_default();
            topology.gpus.devices.push(Gpu { token: GpuToken(index.to_string()), near_cpus });
        }
        machine.supplies.insert("licence".into(), Supply::Amount(Amount::units(3)));
        machine.supplies.insert("port".into(), Supply::Items(vec!["a".into(), "b".into()]));
        Machine { smt, prefer: if high { Prefer::High } else { Prefer::Low }, ..machine }
    }
}

prop_compose! {
    fn any_request()(
        cores in prop::sample::select(&["0.25", "0.6", "1", "1", "1.5", "2", "3", "7", "all"]),
        gpus in prop::sample::select(&["0", "0", "0", "0.5", "1", "1.5", "2", "all"]),
        policy in prop::sample::select(&[Place::Compact, Place::Numa, Place::Spread]),
        memory_mib in prop::sample::select(&[0, 0, 300u64, 1500]),
        custom in prop::option::weighted(0.3, (prop::sample::select(&["licence", "port"]), 1..4u64)),
    ) -> Request {
        let custom = custom.map(|(name, halves)| (name.to_owned(), Want::Exactly(Amount(halves * 5_000))));
        Request { memory_bytes: Want::Exactly(memory_mib << 20), custom: custom.into_iter().collect(), ..request(cores, gpus, policy) }
    }
}

/// Judges by the placements alone. They do not say which unit holds a task's share, so each of
/// its units is charged just the share.
fn assert_within_capacity(machine: &Machine, grants: &[Grant]) {
    let mut load: BTreeMap<String, u64> = BTreeMap::new();
    let mut left = machine.capacity();
    for Grant { placement, need, .. } in grants {
        assert_eq!(left.lacks(need), None);
        left.subtract(need, 1);
        let mut charge = |amount: Amount, units: Vec<String>| {
            assert_eq!(units.len() as u64, amount.0.div_ceil(Amount::PARTS));
            for unit in units {
                *load.entry(unit).or_default() +=
                    if amount.fraction() > 0 { amount.fraction() } else { Amount::PARTS };
            }
        };
        charge(need.cores, placement.cores.iter().map(|cpus| format!("core {cpus}")).collect());
        charge(need.gpus, placement.gpus.iter().map(|gpu| format!("gpu {gpu}")).collect());
        placement.custom.get("port").into_iter().for_each(|(amount, items)| charge(*amount, items.clone()));
        assert!(placement.cores.iter().all(|cpus| machine.cores().iter().any(|core| core.cpus == *cpus)));
    }
    assert!(load.values().all(|parts| *parts <= Amount::PARTS), "{load:?}");
}

proptest! {
    #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn no_sequence_overlaps_or_leaks(
        machine in any_machine(),
        steps in prop::collection::vec((any_request(), prop::option::weighted(0.4, any::<prop::sample::Index>())), 1..60),
    ) {
        let mut pool = Pool::new(&machine);
        let mut grants: Vec<Grant> = Vec::new();
        for (request, release) in steps {
            if let Some(index) = release.filter(|_| !grants.is_empty()) {
                pool.release(grants.swap_remove(index.index(grants.len())));
            }
            if let Ok(demand) = pool.demand(&request) {
                let grant = pool.place(&demand);
                prop_assert!(grant.is_some() || !grants.is_empty(), "an idle machine refused {request}");
                grants.extend(grant);
            }
            assert_within_capacity(&machine, &grants);
        }
        grants.into_iter().for_each(|grant| pool.release(grant));
        prop_assert!(pool.is_idle());
    }

    #[test]
    fn whole_cores_never_wait_while_enough_are_free(machine in any_machine(), counts in prop::collection::vec(1..6u64, 1..30), spread: bool) {
        let mut pool = Pool::new(&machine);
        for count in counts {
            let Ok(demand) = pool.demand(&request(&count.to_string(), "0", if spread { Place::Spread } else { Place::Compact })) else { continue };
            let enough = pool.free().cores.whole() >= count;
            prop_assert_eq!(pool.place(&demand).is_some(), enough);
        }
    }
}
