//! Trees of nested instances, as a property.

use berth_topo::ids::{IdMap, Inventory, Kind, OuterId};
use berth_topo::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// A task that nests: its cores, GPUs and GiB, its place, and the tasks of its child instance.
#[derive(Clone, Debug)]
struct Nest(u64, u64, u64, Place, Vec<Nest>);

fn nests() -> impl Strategy<Value = Vec<Nest>> {
    let place = || prop_oneof![Just(Place::Compact), Just(Place::Numa), Just(Place::Spread)];
    let leaf = (1..4u64, 0..2u64, 0..2u64, place())
        .prop_map(|(cores, gpus, gib, place)| Nest(cores, gpus, gib, place, Vec::new()));
    let tree = leaf.prop_recursive(4, 40, 4, move |inner| {
        (prop::collection::vec(inner, 1..4), 0..3u64, place()).prop_map(|(children, spare, place)| {
            let sum = |part: fn(&Nest) -> u64| children.iter().map(part).sum::<u64>();
            Nest(sum(|nest| nest.0) + spare, sum(|nest| nest.1), sum(|nest| nest.2), place, children)
        })
    });
    prop::collection::vec(tree, 1..5)
}

fn whole(tokens: &str) -> Machine {
    let mut topology =
        discover::described("pack:2 numa:2(memory=16GiB) core:12 pu:2".as_ref(), &|_| None).unwrap();
    let near = |gpu: usize| topology.cores[gpu * 3].cpus.clone();
    let gpu = |gpu| Gpu { token: GpuToken(format!("{tokens}{}", 15 - gpu)), near_cpus: near(gpu) };
    topology.gpus =
        Gpus { vendor: Some(Vendor::Nvidia), devices: (0..16).map(gpu).collect(), inherited: true };
    Machine::new(topology)
}

/// Every child starts from the whole machine, as discovery gives it to an unbound task.
fn check(whole: &Machine, parent: &Machine, nests: &[Nest]) {
    let (mut pool, mut cpus, mut gpus, mut memory) = (Pool::new(parent), CpuSet::default(), Vec::new(), 0);
    for Nest(cores, gpu_count, gib, place, children) in nests {
        let request = Request {
            cores: Want::Exactly(Amount::units(*cores)),
            gpus: Want::Exactly(Amount::units(*gpu_count)),
            memory_bytes: Want::Exactly(gib << 30),
            place: *place,
            ..Request::default()
        };
        let Some(grant) = pool.demand(&request).ok().and_then(|demand| pool.place(&demand)) else { continue };
        let mut child = whole.clone();
        let text = Share::template(parent).of(&grant.placement, None).to_text();
        Share::from_text(&text).unwrap().narrow(&mut child);
        let (capacity, inventory) = (child.capacity(), Inventory::of(&child));
        assert_eq!((capacity.cores.whole(), capacity.gpus.whole()), (*cores, *gpu_count));

        let map = IdMap::from_nodes(inventory.outer_node()).unwrap();
        for id in 0..*cores as u32 {
            let Ok(OuterId::Core(core)) = map.query(0, Kind::Core, id) else {
                panic!("core {id} is missing")
            };
            assert!(core.cpus.is_subset(&whole.topology.cores[core.index as usize].cpus));
            assert!(core.cpus.is_subset(&parent.topology.allowed) && !core.cpus.intersects(&cpus));
            cpus.extend(core.cpus.iter());
        }
        for id in 0..*gpu_count as u32 {
            let Ok(OuterId::Gpu(token)) = map.query(0, Kind::Gpu, id) else { panic!("GPU {id} is missing") };
            assert!(
                parent.topology.gpus.devices.iter().any(|gpu| gpu.token == *token) && !gpus.contains(token)
            );
            gpus.push(token.clone());
        }
        assert!(
            map.query(0, Kind::Core, *cores as u32).is_err()
                && map.query(0, Kind::Gpu, *gpu_count as u32).is_err()
        );
        memory += if *gib > 0 { capacity.memory_bytes } else { 0 };
        assert!(memory.max(capacity.memory_bytes) <= parent.capacity().memory_bytes);
        check(whole, &child, children);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(6), cases: 200, failure_persistence: None, ..Config::default() })]

    #[test]
    fn siblings_share_no_hardware_and_no_child_leaves_its_parent(nests in nests(), smt: bool, high: bool, uuids: bool) {
        let whole = whole(if uuids { "GPU-ab" } else { "" });
        let prefer = if high { Prefer::High } else { Prefer::Low };
        check(&whole, &Machine { smt, prefer, outer_rank: Some(0), ..whole.clone() }, &nests);
    }
}
