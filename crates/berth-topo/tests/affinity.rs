//! The affinity map, and the words for threads and differences.

use std::io::Write;
use std::path::Path;

use berth_topo::affinity::*;
use berth_topo::{Cpu, CpuSet, Gpu, GpuToken, Topology, discover};

fn machine(source: &str) -> Topology {
    discover::described(Path::new(source), &|_| None).unwrap()
}

fn cpus(list: &str) -> CpuSet {
    list.parse().unwrap()
}

fn tokens(list: &str) -> Vec<GpuToken> {
    list.split_terminator(',').map(|token| GpuToken(token.into())).collect()
}

fn host(source: &str, masks: &[&str]) -> Host {
    let rank = |(number, mask): (u32, &&str)| Rank { number, cpus: cpus(mask), ..Rank::default() };
    Host { name: "n1".into(), topology: machine(source), ranks: (0..).zip(masks).map(rank).collect() }
}

fn map_of(page: &str) -> &str {
    page.split("\n\n").nth(1).unwrap().strip_prefix("Affinity per host:\n").unwrap()
}

fn picture(source: &str, masks: &[&str]) -> String {
    map_of(&render(&[host(source, masks)], 1000)).to_owned()
}

/// The first host's map with its wraps undone. Its own further lines are indented by less than six.
fn unwrapped(page: &str) -> String {
    map_of(page).replace("\n      ", "")
}

#[test]
fn overlapping_ranks_open_a_further_line() {
    let mut host = host("pack:2 numa:1 core:2 pu:2", &["0-1", "4-5", "0-3", "6-7"]);
    host.ranks[1].gpus = tokens("2,3");
    host.ranks[1].label = Some("pid 47 (lmp)".into());
    host.ranks[3].number = 9;
    let expected = "\
Host 0 [n1] ranks 0 - 2, 9

Affinity per host:
H0: [<aa/..>][<bb/..>] Lranks 0-1
    [<aa/aa>][<../bb>] Lranks 2-3

H0: a = Lrank 0  rank 0  CPUs 0-1  no GPU
    b = Lrank 1  rank 1  CPUs 4-5  GPUs 2,3  pid 47 (lmp)
    a = Lrank 2  rank 2  CPUs 0-3  no GPU
    b = Lrank 3  rank 9  CPUs 6-7  no GPU
[ ] package   < > NUMA node   / between cores   . unused
";
    assert_eq!(render(&[host], 80), expected);
}

#[test]
fn brackets_nest_as_the_hardware_does_and_cpus_follow_its_order() {
    assert_eq!(picture("pack:1 numa:2 core:2 pu:1", &["1-2"]), "H0: [<./a><a/.>] Lrank 0");
    assert_eq!(picture("numa:1 pack:2 core:2 pu:1", &["1-2"]), "H0: <[./a][a/.]> Lrank 0");
    assert_eq!(picture("pack:1 core:2 pu:2(indexes=0,2,1,3)", &["0-1", "2"]), "H0: [<ab/a.>] Lranks 0-1");
    assert_eq!(picture("pack:1 core:2 pu:1", &[]), "H0: [<./.>]");
}

#[test]
fn a_letter_wins_over_the_mark_of_cpus_that_are_not_ours() {
    let mut host = host("pack:1 core:4 pu:1", &["1-2"]);
    host.topology.allowed = cpus("0-1");
    let page = render(&[host], 80);
    assert_eq!(map_of(&page), "H0: [<./a/a/~>] Lrank 0");
    assert!(page.contains("~ not ours"));
}

#[test]
fn a_line_holds_52_ranks() {
    let masks: Vec<String> = (0..53).map(|cpu| cpu.to_string()).collect();
    let picture = picture("pack:1 core:1 pu:53", &masks.iter().map(String::as_str).collect::<Vec<_>>());
    let letters: String = ('a'..='z').chain('A'..='Z').collect();
    assert_eq!(picture, format!("H0: [<{letters}.>] Lranks 0-51\n    [<{}a>] Lrank 52", ".".repeat(52)));
}

fn wraps_like_sierra(source: &str) {
    let page = render(&[host(source, &["0-3", "88-91", "4-7", "92-95"])], 72);
    let rest = "/....".repeat(20);
    assert_eq!(unwrapped(&page), format!("H0: [<aaaa/cccc{rest}>][<bbbb/dddd{rest}>] Lranks 0-3"));
    assert_eq!(map_of(&page).lines().map(str::len).collect::<Vec<_>>(), [71, 69, 71, 48]);
}

#[test]
fn wrapping_loses_no_character() {
    wraps_like_sierra("pack:2 numa:1 core:22 pu:4");
}

#[test]
fn sierra_wraps_at_72_columns() {
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../shared/machines/sierra.xml");
    if Path::new(file).exists() {
        wraps_like_sierra(file);
    } else {
        // Past the harness, which would swallow it.
        let why = b"skipped sierra_wraps_at_72_columns: the topologies of real machines are not beside this checkout\n";
        std::io::stderr().write_all(why).unwrap();
    }
}

/// The masks of the local ranks, and the CPUs that are marked as not ours.
fn read_back(page: &str, topology: &Topology) -> (Vec<CpuSet>, CpuSet) {
    let order: Vec<Cpu> = topology.cores.iter().flat_map(|core| core.cpus.iter()).collect();
    let (mut masks, mut foreign) = (Vec::new(), CpuSet::default());
    for line in unwrapped(page).lines() {
        let [picture, _, locals] = line[4..].split(' ').collect::<Vec<_>>()[..] else { panic!("{page}") };
        let (first, last) = locals.split_once('-').unwrap_or((locals, locals));
        let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
        assert_eq!(first, masks.len(), "{page}");
        masks.resize(last + 1, CpuSet::default());
        let marks: Vec<char> = picture.chars().filter(|c| !"[]<>/".contains(*c)).collect();
        assert_eq!(marks.len(), order.len(), "{page}");
        for (mark, cpu) in marks.into_iter().zip(&order) {
            match ('a'..='z').chain('A'..='Z').position(|letter| letter == mark) {
                Some(offset) => masks[first + offset].insert(*cpu),
                None if mark == '~' => foreign.insert(*cpu),
                None => assert_eq!(mark, '.', "{page}"),
            }
        }
    }
    (masks, foreign)
}

#[test]
fn every_map_reads_back_into_its_masks() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let [outer, inner, cores, threads] = [3, 2, 12, 4].map(|most| random.u16(1..=most));
        let mut ids: Vec<Cpu> = (0..outer * inner * cores * threads).map(Cpu).collect();
        random.shuffle(&mut ids);
        let indexes = ids.iter().map(Cpu::to_string).collect::<Vec<_>>().join(",");
        let [a, b] = if random.bool() { ["pack", "numa"] } else { ["numa", "pack"] };
        let mut host =
            host(&format!("{a}:{outer} {b}:{inner} core:{cores} pu:{threads}(indexes={indexes})"), &[]);
        host.topology.allowed = ids.iter().copied().filter(|_| random.u8(..4) > 0).collect();
        random.shuffle(&mut ids);
        // Few overlaps in some maps, so that the letters run out.
        let overlap_percent = random.choice([0, 2, 50]).unwrap();
        let masks: Vec<CpuSet> = (ids.chunks(random.usize(1..4)).take(random.usize(1..120)))
            .map(|own| match random.u8(..100) < overlap_percent {
                true => ids.iter().copied().filter(|_| random.bool()).collect(),
                false => own.iter().copied().collect(),
            })
            .collect();
        host.ranks = masks.iter().map(|mask| Rank { cpus: mask.clone(), ..Rank::default() }).collect();

        let columns = random.usize(MIN_COLUMNS..120);
        let page = render(std::slice::from_ref(&host), columns);
        assert!(page.lines().all(|line| line.len() <= columns), "seed {seed}\n{page}");
        let (read, foreign) = read_back(&page, &host.topology);
        assert_eq!(read, masks, "seed {seed}\n{page}");
        let not_ours = host.topology.cpus().difference(&host.topology.allowed);
        let unheld = masks.iter().fold(not_ours.clone(), |rest, mask| rest.difference(mask));
        assert!(unheld.is_subset(&foreign) && foreign.is_subset(&not_ours), "seed {seed}\n{page}");
    }
}

/// Two ranks on each, with nothing in common that could differ between like nodes.
fn cluster(count: u32, number: impl Fn(u32, u32) -> u32) -> Vec<Host> {
    let model = host("pack:1 numa:2 core:2 pu:1", &["0-1", "2-3"]);
    let node = |index: u32| {
        let mut host = Host { name: format!("n{:04}", index + 1), ..model.clone() };
        host.topology.nodes[0].memory_bytes += u64::from(index);
        for (local, rank) in (0..).zip(&mut host.ranks) {
            let (pid, token) = (1000 + 2 * index + local, GpuToken(format!("GPU-{index}-{local}")));
            host.topology.gpus.devices.insert(0, Gpu { token: token.clone(), near_cpus: rank.cpus.clone() });
            rank.number = number(index, local);
            rank.label = Some(format!("pid {pid} (app)"));
            rank.gpus = vec![token];
            rank.threads = vec![Thread { pid, tid: pid, name: "app".into(), cpus: rank.cpus.clone() }];
            rank.plan = Some(Planned { cpus: rank.cpus.clone(), gpus: rank.gpus.clone() });
        }
        host
    };
    (0..count).map(node).collect()
}

#[test]
fn a_thousand_like_hosts_are_one_entry() {
    let hosts = cluster(1000, |host, local| 2 * host + local);
    let expected = "\
Hosts 0-999 [n0001..n1000] (1000 alike) ranks 0 - 1, then +2 per host

Affinity per host:
H0-999: [<a/a><b/b>] Lranks 0-1

H0-999: a = Lrank 0  CPUs 0-1  GPU #1  (app)
        b = Lrank 1  CPUs 2-3  GPU #0  (app)
[ ] package   < > NUMA node   / between cores   . unused   #N each host's GPU at position N
";
    assert_eq!(render(&hosts, 100), expected);
    assert_eq!(render_threads(&hosts, 100), "H0-999 Lranks 0-1: 1 thread with the rank's whole mask (app)\n");
    assert_eq!(render_differences(&hosts, 100), "");
}

#[test]
fn the_header_of_folded_hosts_tells_how_ranks_are_dealt() {
    let header = |hosts: Vec<Host>| render(&hosts, 200).lines().next().unwrap().to_owned();
    assert!(header(cluster(4, |host, local| host + 4 * local)).ends_with("ranks 0, 4, then +1 per host"));
    assert!(header(cluster(4, |host, local| 2 * (host ^ 1) + local)).ends_with("0 - 7, in no regular order"));
    let mut scattered = cluster(1000, |_, local| local);
    scattered.iter_mut().for_each(|host| host.name.push('x'));
    assert!(header(scattered).ends_with("n0006x, ..] (1000 alike) ranks 0 - 1 on each"));
}

#[test]
fn a_host_that_differs_stands_out() {
    let changes: [fn(&mut Host); 5] = [
        |host| host.ranks[1].cpus = cpus("2"),
        |host| host.ranks[1].gpus = host.ranks[0].gpus.clone(),
        |host| host.ranks[1].label = Some("task 3.17".into()),
        |host| host.topology.allowed = cpus("0-2"),
        |host| host.topology.gpus.devices[0].near_cpus = cpus("0-1"),
    ];
    for change in changes {
        let mut hosts = cluster(10, |host, local| 2 * host + local);
        change(&mut hosts[4]);
        let page = render(&hosts, 100);
        let expected = "Hosts 0-3,5-9 [n0001..n0004, n0006..n0010] (9 alike) ranks 0 - 1, then +2 per host\n\
                        Host 4 [n0005] ranks 8 - 9\n\n";
        assert!(page.starts_with(expected) && page.contains("\nH0-3,..: [<a/a><b/b>]"), "{page}");
    }
}

/// A rank that was given two cores of two CPUs each, and whose threads have these pids and masks.
fn running(threads: &[(u32, &str)]) -> Host {
    let mut host = host("pack:1 core:4 pu:2", &[""]);
    let rank = &mut host.ranks[0];
    for (tid, (pid, mask)) in (0..).zip(threads) {
        rank.threads.push(Thread { pid: *pid, tid, name: format!("p{pid}"), cpus: cpus(mask) });
        rank.cpus.extend(cpus(mask).iter());
    }
    rank.plan = Some(Planned { cpus: cpus("0-3"), gpus: Vec::new() });
    host
}

#[test]
fn differences_are_named_and_pinning_inside_the_plan_is_none() {
    let said = |threads| {
        let host = running(threads);
        differences(&host.ranks[0], &host.topology).join("; ")
    };
    assert_eq!(said(&[(1, "0-3")]), "");
    assert_eq!(said(&[(1, "0"), (1, "2")]), "");
    assert_eq!(said(&[(1, "0-3"), (2, "0"), (2, "0"), (3, "2"), (3, "2")]), "");
    assert_eq!(said(&[(1, "0-7")]), "it may run on CPUs 4-7, outside the planned CPUs 0-3");
    assert_eq!(
        said(&[(1, "0-3"), (2, "7")]),
        "1 of its 2 threads (p2) may run on CPU 7, outside the planned CPUs 0-3"
    );
    assert_eq!(said(&[(1, "0")]), "no thread may run on CPUs 2-3 of the planned CPUs 0-3");
    assert_eq!(
        said(&[(1, "0-3"), (2, "0"), (2, "0")]),
        "2 threads (p2) share CPU 0 and leave out the planned CPUs 2-3"
    );
    assert_eq!(said(&[]), "none of its processes was found");

    let mut hosts = cluster(3, |host, local| 2 * host + local);
    hosts[2].ranks[1].gpus = tokens("0,1");
    assert_eq!(
        render_differences(&hosts, 100),
        "H2 Lrank 1 (rank 5 on n0003): its mask names GPUs 0,1, but it was given GPU GPU-2-1\n"
    );
}

#[test]
fn threads_with_like_masks_are_counted_together() {
    let host = running(&[(1, "0-3"), (2, "0-3"), (2, "2"), (2, "0"), (2, "1")]);
    assert_eq!(
        render_threads(&[host], 100),
        "H0 Lrank 0: 5 threads: 1 each on CPUs 0 | 1 | 2 (p2); 2 on CPUs 0-3 (p1, p2)\n"
    );
}

#[test]
fn users_text_cannot_steer_the_terminal_or_overrun_a_line() {
    let hostile = format!("\x1b[2J\n\u{9b}\u{202e}{}", "é".repeat(50));
    let mut host = running(&[(1, "0-3"), (1, "7")]);
    host.name = hostile.clone();
    host.ranks[0].label = Some(hostile.clone());
    host.ranks[0].gpus = tokens(&hostile);
    host.ranks[0].threads[1].name = hostile;
    let words = differences(&host.ranks[0], &host.topology).concat();
    assert!(!words.contains(char::is_control), "{words:?}");
    let hosts = [host];
    for page in [render, render_threads, render_differences].map(|render| render(&hosts, 0)) {
        assert!(!page.contains(['\x1b', '\u{9b}', '\u{202e}']) && page.contains("u{1b}"), "{page:?}");
        assert!(page.lines().all(|line| line.chars().count() <= MIN_COLUMNS), "{page}");
    }
}
