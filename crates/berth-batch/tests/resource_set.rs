//! Flux's R documents, with their idsets and host lists.

use std::time::{Duration, UNIX_EPOCH};

use berth_batch::resource_set::{Node, ResourceSet};
use serde_json::json;

const SAMPLE: &str = r#"{"version": 1, "scheduling": {"graph": []}, "attributes": {}, "execution": {
  "R_lite": [{"rank": "12", "children": {"core": "[0,1,4-4]", "gpu": ""}},
             {"rank": "9-10,14", "children": {"core": "8-11", "gpu": "1,3"}}],
  "nodelist": ["c[008,7]-ib", "", "big,big"], "nslots": 4, "properties": {"fast@x": "9,12"},
  "starttime": 1800000000.25, "expiration": 1800000600.5}}"#;

fn node(rank: u32, host: &str, cores: &[u32], gpus: &[u32]) -> Node {
    let ids = |ids: &[u32]| ids.iter().copied().collect();
    Node { rank, host: host.into(), cores: ids(cores), gpus: ids(gpus) }
}

fn parse_with(old: &str, new: &str) -> Result<ResourceSet, String> {
    assert_eq!(SAMPLE.matches(old).count(), 1, "{old}");
    ResourceSet::parse(&SAMPLE.replace(old, new))
}

#[track_caller]
fn assert_refused(result: Result<ResourceSet, String>, parts: &[&str]) {
    let error = result.unwrap_err();
    assert!(parts.iter().all(|part| error.contains(part)), "{error:?} lacks one of {parts:?}");
}

#[test]
fn hosts_pair_with_ranks_in_ascending_order() {
    let set = ResourceSet::parse(SAMPLE).unwrap();
    let like = |rank, host| node(rank, host, &[8, 9, 10, 11], &[1, 3]);
    let nodes = [like(9, "c008-ib"), like(10, "c007-ib"), node(12, "big", &[0, 1, 4], &[]), like(14, "big")];
    assert_eq!(set.nodes(), nodes);
    assert_eq!(set.expiration(), Some(UNIX_EPOCH + Duration::from_millis(1_800_000_600_500)));
    for unset in ["0", "0.0", "null"] {
        assert_eq!(parse_with("1800000600.5", unset).unwrap().expiration(), None);
    }
}

#[test]
fn like_nodes_are_written_as_one_entry() {
    let execution = json!({
        "R_lite": [
            {"rank": "9-10,14", "children": {"core": "8-11", "gpu": "1,3"}},
            {"rank": "12", "children": {"core": "0-1,4"}},
        ],
        "nodelist": ["c[008,007]-ib,big,big"], "starttime": 1800000000.25, "expiration": 1800000600.5,
    });
    assert_eq!(ResourceSet::parse(SAMPLE).unwrap().to_json(), json!({"version": 1, "execution": execution}));

    let nodes = (0..100_000).map(|rank| node(rank, &format!("n{:03}-ib0", rank + 1), &[0], &[])).collect();
    let execution = &ResourceSet::new(nodes, None, None).unwrap().to_json()["execution"];
    assert_eq!(execution["R_lite"], json!([{"rank": "0-99999", "children": {"core": "0"}}]));
    assert_eq!(execution["nodelist"], json!(["n[001-100000]-ib0"]));
}

#[test]
fn a_bad_idset_is_refused_at_its_character() {
    for (idset, why, character) in [
        ("0-99999999999", "above 65535", 3),
        ("1,65536", "above 65535", 3),
        ("0,01", "leading zero", 3),
        ("0-4,4", "has 4 after 4", 5),
        ("[7,2]", "has 2 after 7", 4),
        ("0,5-3", "rising range", 3),
        ("1-2-3", "rising range", 1),
        ("-1", "rising range", 1),
        ("1,", "rising range", 3),
        ("1, 2", "may not contain \" \"", 3),
        ("8–11", "may not contain \"–\"", 2),
        ("1]", "may not contain \"]\"", 2),
        ("[1", "does not end with", 1),
    ] {
        let place = format!("(at character {character})");
        assert_refused(parse_with("8-11", idset), &["execution.R_lite[1].children.core: ", why, &place]);
    }
}

#[test]
fn a_bad_host_list_is_refused_at_its_character() {
    for (list, why, character) in [
        ("a,n[0-99999999999]", "more than 262144 hosts", 3),
        ("n[2-262144]", "more than 262144 hosts", 1),
        ("a,n[1,x]", "rising range", 7),
        ("a,n[1", "a [ without a ]", 4),
        ("n[1],b]", "a ] without a [", 7),
        ("r[1]n[1-2]", "second [", 6),
        ("a b", "may not contain \" \"", 2),
        ("a,nö", "may not contain \"ö\"", 4),
        ("a,-b", "starts with -", 3),
    ] {
        let place = format!("(at character {character})");
        assert_refused(parse_with("big,big", list), &["execution.nodelist[2]: ", why, &place]);
    }
}

#[test]
fn a_bad_document_is_refused_at_its_path() {
    for (old, new, error) in [
        ("\"nslots\":", "\"nslots\"", "line 4 column 56"),
        ("\"version\": 1", "\"version\": 2", "version: expected the number 1, but found 2"),
        ("\"execution\"", "\"resources\"", "execution is missing"),
        ("{\"graph\": []}", "[]", "scheduling: expected an object, but found an array"),
        ("\"nodelist\"", "\"hosts\"", "execution.nodelist is missing"),
        ("\"core\": \"8", "\"cores\": \"8", "execution.R_lite[1].children.core is missing"),
        ("\"12\"", "12", "execution.R_lite[0].rank: expected a string in quotes, but found 12"),
        ("\"12\"", "\"10\"", "execution.R_lite[1].rank: rank 10 is also in R_lite[0]"),
        ("\"12\"", "\"0-4294967295\"", "execution.R_lite[0].rank: brings the set to more than 262144"),
        ("\"12\"", "\"0-99999999999\"", "has an id above 4294967295 (at character 3)"),
        ("1,3", "3,1", "execution.R_lite[1].children.gpu: the idset"),
        ("big,big", "big", "execution.nodelist: needs one host for each rank, 4 in all, but has 3"),
        ("\"nslots\": 4", "\"nslots\": 0", "execution.nslots: expected a whole number above 0"),
        ("fast@x", "a|b", "execution.properties.a|b: a property's name may not contain |"),
        ("9,12", "all", "execution.properties.fast@x: the idset"),
        ("1800000000.25", "-1", "execution.starttime: expected Unix seconds"),
        ("1800000600.5", "1e300", "execution.expiration: expected Unix seconds"),
        ("1800000600.5", "1800000000.25", "execution: expiration (1800000000.25) must be later"),
    ] {
        assert_refused(parse_with(old, new), &[error]);
    }
}

#[test]
fn what_r_cannot_say_is_refused() {
    let new = |nodes| ResourceSet::new(nodes, None, None);
    assert_refused(new(vec![]), &["needs 1 to 262144 ranks"]);
    assert_refused(new([1, 0, 1].map(|rank| node(rank, "a", &[0], &[])).into()), &["rank 1 is given twice"]);
    assert_refused(new(vec![node(0, "a", &[0], &[65536])]), &["above 65535"]);
    for name in ["", "a,b", "a[1]", "a b", "-a", &"a".repeat(254)] {
        assert_refused(new(vec![node(0, name, &[0], &[])]), &["a host list cannot hold"]);
    }
}

#[test]
fn a_written_set_reads_back_the_same() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..3000 {
        let prefixes = random.choice([["n", "n"], ["", "r1n"], ["n", "n+"], ["n18446744073709551", "n0"]]);
        let suffixes = random.choice([["", ""], ["-ib0", "-ib0"], ["", ".1"]]);
        let mut number = random.choice([0, 7, 97, 613]).unwrap();
        let mut nodes = Vec::new();
        for index in 0..random.u32(1..10) {
            number = if random.u8(..4) == 0 { random.u32(..12) } else { number + 1 };
            let [prefix, suffix] = [prefixes, suffixes].map(|two| random.choice(two.unwrap()).unwrap());
            let host = format!("{prefix}{number:0width$}{suffix}", width = random.usize(..4));
            let [cores, gpus] = [6, 2].map(|ids| (0..ids).filter(|_| random.bool()).collect::<Vec<_>>());
            nodes.push(node(u32::MAX - 2 * index - random.u32(..2), &host, &cores, &gpus));
        }
        let start = UNIX_EPOCH + Duration::from_micros(random.u64(1..2_000_000_000_000_000));
        let end = start + Duration::from_micros(random.u64(1..1000));
        let set =
            ResourceSet::new(nodes, random.bool().then_some(start), random.bool().then_some(end)).unwrap();
        assert_eq!(ResourceSet::parse(&set.to_json().to_string()), Ok(set));
    }
}

#[test]
fn a_damaged_document_gives_an_error_or_a_set_that_reads_back() {
    let mut random = fastrand::Rng::with_seed(6);
    let pieces =
        ["", "0", "9", "-", ",", "[", "]", "\"", " ", "ƒ", "e9", "4294967295", "99999999999999999999"];
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut text: Vec<String> = SAMPLE.chars().map(String::from).collect();
        for _ in 0..random.usize(1..3) {
            text[random.usize(..SAMPLE.len())] = random.choice(pieces).unwrap().into();
        }
        if let Ok(set) = ResourceSet::parse(&text.concat()) {
            assert_eq!(ResourceSet::parse(&set.to_json().to_string()).unwrap().nodes(), set.nodes());
            accepted += 1;
        }
    }
    assert!((1000..19_000).contains(&accepted), "{accepted}");
}
