use super::*;
use crate::Cpu;

fn node(rank: u32, cores: impl IntoIterator<Item = u16>, gpus: &[&str]) -> OuterNode {
    let core = |index: u16| OuterCore {
        index: index.into(),
        cpus: [Cpu(index), Cpu(index + 100)].into_iter().collect(),
    };
    let gpus = gpus.iter().map(|token| GpuToken(token.to_string())).collect();
    OuterNode { rank, cores: cores.into_iter().map(core).collect(), gpus }
}

/// The answer or the miss, as a user reads it.
fn ask(map: &IdMap, rank: u32, kind: &str, id: u32) -> String {
    map.query(rank, kind.parse().unwrap(), id).map_or_else(|miss| miss.to_string(), |id| id.to_string())
}

fn rows(map: &IdMap) -> Vec<String> {
    map.entries().map(|entry| format!("{} {}", entry.mapping.kind(), entry.ranks)).collect()
}

#[test]
fn ids_lead_outwards_and_a_miss_says_what_is_there() {
    let map = IdMap::from_nodes([node(7, 22..44, &["2", "3"]), node(4, [5], &["MIG-9f"]), node(5, [5], &[])]);
    let map = map.unwrap();
    for (rank, kind, id, answer) in [
        (0, "gpu", 0, "2"),
        (0, "GPU", 1, "3"),
        (1, "gpu", 0, "MIG-9f"),
        (0, "core", 21, "43"),
        (0, "rank", 0, "7"),
        (0, "rank", 2, "5"),
        (0, "gpu", 2, "rank 0 has no gpu 2; it has gpus 0-1"),
        (2, "gpu", 0, "rank 2 has no gpu 0; it has no gpus"),
        (2, "core", 5, "rank 2 has no core 5; it has only core 0"),
        (3, "core", 0, "this instance has no rank 3; it has ranks 0-2"),
        (3, "rank", 0, "this instance has no rank 3; it has ranks 0-2"),
        (0, "rank", 7, "this instance has no rank 7; it has ranks 0-2"),
    ] {
        assert_eq!(ask(&map, rank, kind, id), answer);
    }
    assert!("cpu".parse::<Kind>().unwrap_err().contains("use gpu, core or rank"));
}

#[test]
fn like_nodes_share_their_entries() {
    let like = node(0, 4..8, &["2", "3"]);
    let map = IdMap::from_nodes((50..100_050).map(|rank| OuterNode { rank, ..like.clone() })).unwrap();
    assert_eq!(rows(&map), ["rank 0-99999", "core 0-99999", "gpu 0-99999"]);
    assert_eq!(ask(&map, 99_999, "rank", 99_999), "100049");
    assert!(minicbor::to_vec(&map).unwrap().len() < 200);

    let scattered = IdMap::from_nodes([node(u32::MAX, 0..4, &["GPU-a"]), node(0, 0..4, &["GPU-b"])]).unwrap();
    assert_eq!(rows(&scattered), ["rank 0", "rank 1", "core 0-1", "gpu 0", "gpu 1"]);
}

#[test]
fn two_ids_cannot_lead_to_the_same_hardware() {
    let refusal = |node| IdMap::from_nodes([node]).unwrap_err().to_string();
    assert_eq!(refusal(node(0, [1, 2, 1], &[])), "two ids of ranks 0 lead to the same core, 1");
    assert_eq!(refusal(node(0, [1], &["3", "3"])), "two ids of ranks 0 lead to the same gpu, 3");
}

#[test]
fn entries_that_break_a_rule_do_not_decode() {
    let span = |first, last| Ranks { first, last };
    let ranks = |inner, outer| Entry { ranks: inner, mapping: Mapping::Ranks(outer) };
    let gpus = |ranks| Entry { ranks, mapping: Mapping::Gpus(vec![GpuToken("1".into())]) };
    for (extra, why) in [
        (gpus(span(3, 5)), "the gpu ids of ranks 3-5 are given twice"),
        (gpus(span(0, 3)), "ranks 0-3 overlap those of ranks 3-5"),
        (gpus(span(5, 6)), "ranks 5-6 overlap those of ranks 3-5"),
        (gpus(span(4, 4)), "ranks 4 overlap those of ranks 3-5"),
        (gpus(span(0, 9)), "ranks 0-9 overlap those of ranks 3-5"),
        (gpus(span(8, 7)), "8-7 runs backwards"),
        (gpus(span(9, 10)), "rank 10 has no outer rank"),
        (ranks(span(11, 11), span(0, 0)), "rank 10 has no outer rank"),
        (ranks(span(10, 11), span(0, 2)), "not as many"),
        (ranks(span(10, 11), span(1, 0)), "not as many"),
    ] {
        let bytes = minicbor::to_vec(vec![ranks(span(0, 9), span(20, 29)), gpus(span(3, 5)), extra]).unwrap();
        let error = minicbor::decode::<IdMap>(&bytes).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_stored_map_answers_as_the_plain_list_of_its_nodes() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut rank = 0;
        let nodes: Vec<_> = (0..random.usize(..12))
            .map(|_| {
                rank = if random.u8(..4) == 0 { random.u32(..50) } else { rank + 1 };
                let gpus: &[&str] = random.choice([&[][..], &["1", "0"], &["1", "0"], &["GPU-c"]]).unwrap();
                node(rank, random.u16(..2)..random.u16(1..4), gpus)
            })
            .collect();
        let bytes = minicbor::to_vec(IdMap::from_nodes(nodes.clone()).unwrap()).unwrap();
        let map: IdMap = minicbor::decode(&bytes).unwrap();
        for (rank, id) in (0..13).flat_map(|rank| (0..13).map(move |id| (rank, id))) {
            let (node, query) = (nodes.get(rank), |kind| map.query(rank as u32, kind, id as u32).ok());
            assert_eq!(query(Kind::Rank), node.and(nodes.get(id)).map(|node| OuterId::Rank(node.rank)));
            assert_eq!(query(Kind::Core), node.and_then(|node| node.cores.get(id)).map(OuterId::Core));
            assert_eq!(query(Kind::Gpu), node.and_then(|node| node.gpus.get(id)).map(OuterId::Gpu));
        }
    }
}
