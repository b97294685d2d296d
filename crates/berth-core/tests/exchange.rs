//! The key exchange of `--launcher builtin`, with all nodes in memory and messages in a random order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::exchange::wire::{MAX_REQUEST_BYTES, Parser, Request, Version, encode};
use berth_core::exchange::{Action, Exchange, Message, Verdict, children_of, parent_of};
use berth_core::watch::{Absence, Misstep};
use fastrand::Rng;

struct World {
    nodes: Vec<Exchange>,
    shape: Arc<[u32]>,
    /// From one node to another, in order.
    wires: BTreeMap<(usize, usize), VecDeque<Message>>,
    lost: Option<usize>,
    /// For each node: its ranks' last replies, its barriers of PMIx, and the messages and bytes that it has sent.
    replies: Vec<BTreeMap<usize, String>>,
    fenced: Vec<Vec<Vec<u8>>>,
    sent: Vec<(usize, usize)>,
    blamed: Vec<(u32, Misstep)>,
    random: Rng,
}

fn request(line: &str) -> Request {
    let mut parser = Parser::default();
    parser.feed(format!("{line}\n").as_bytes());
    parser.next_request().unwrap().unwrap()
}

impl World {
    fn new(shape: Vec<u32>, seed: u64) -> Self {
        let (count, shape): (_, Arc<[u32]>) = (shape.len(), shape.into());
        Self {
            nodes: (0..count)
                .map(|node| Exchange::new("w".into(), shape.clone(), node, Instant::now()))
                .collect(),
            shape,
            wires: BTreeMap::new(),
            lost: None,
            replies: vec![BTreeMap::new(); count],
            fenced: vec![Vec::new(); count],
            sent: vec![(0, 0); count],
            blamed: Vec::new(),
            random: Rng::with_seed(seed),
        }
    }

    /// Each with its node and its position there.
    fn ranks(&self) -> Vec<(usize, usize)> {
        (0..)
            .zip(&*self.shape)
            .flat_map(|(node, ranks)| (0..*ranks as usize).map(move |local| (node, local)))
            .collect()
    }

    fn act(&mut self, node: usize) {
        while let Some(action) = self.nodes[node].poll_action() {
            match action {
                Action::Reply(local, bytes) => {
                    _ = self.replies[node].insert(local, String::from_utf8(bytes).unwrap())
                }
                Action::Fenced(data) => self.fenced[node].push(data.blobs.to_vec()),
                Action::Send(to, message) => {
                    self.sent[node].0 += 1;
                    self.sent[node].1 += match &message {
                        Message::Up(data) => data.size_bytes(),
                        Message::Down(data) => data.size_bytes(),
                        _ => 0,
                    };
                    self.wires.entry((node, to)).or_default().push_back(message);
                }
                Action::Blame(rank, misstep) => self.blamed.push((rank, misstep)),
                Action::End => {}
            }
        }
    }

    fn ask(&mut self, (node, local): (usize, usize), line: &str) -> Option<String> {
        self.nodes[node].handle_request(local, request(line));
        self.act(node);
        self.replies[node].remove(&local)
    }

    fn deliver_one(&mut self) -> bool {
        let Some(wire @ (from, to)) = self.random.choice(self.wires.keys()).copied() else { return false };
        let message = self.wires.get_mut(&wire).unwrap().pop_front().unwrap();
        self.wires.retain(|_, messages| !messages.is_empty());
        if self.lost.is_none_or(|lost| lost != from && lost != to) {
            self.nodes[to].handle_message(from, message);
            self.act(to);
        }
        true
    }

    fn settle(&mut self) {
        while self.deliver_one() {}
    }

    fn lose(&mut self, lost: usize) {
        self.lost = Some(lost);
        for node in parent_of(lost).into_iter().chain(children_of(lost, self.nodes.len())) {
            self.nodes[node].handle_lost(lost, "reset".into());
            self.act(node);
        }
    }

    /// Every rank puts a value and enters the barrier. None is let out before the last has.
    fn barrier(&mut self, round: u32) {
        let mut ranks = Vec::from_iter(self.ranks().into_iter().enumerate());
        self.random.shuffle(&mut ranks);
        for (position, (rank, place)) in ranks.iter().enumerate() {
            self.ask(*place, &format!("cmd=put kvsname=w key=k{rank:06} value={round} of {rank:060}"))
                .unwrap();
            let reply = self.ask(*place, "cmd=barrier_in");
            reply.into_iter().for_each(|reply| _ = self.replies[place.0].insert(place.1, reply));
            if position + 1 < ranks.len() && position % 97 < 3 {
                self.settle();
                assert!(self.replies.iter().all(BTreeMap::is_empty));
            }
        }
        self.settle();
        for (_, (node, local)) in ranks {
            assert_eq!(self.replies[node].remove(&local).unwrap(), "cmd=barrier_out rc=0\n");
        }
    }

    fn check_value(&mut self, place: (usize, usize), rank: usize, round: u32) {
        let reply = self.ask(place, &format!("cmd=get kvsname=w key=k{rank:06}")).unwrap();
        assert_eq!(reply, format!("cmd=get_result rc=0 value={round} of {rank:060}\n"));
    }

    fn verdicts(&self) -> Vec<Option<Verdict>> {
        (0..)
            .zip(&self.nodes)
            .filter(|(node, _)| Some(*node) != self.lost)
            .map(|(_, node)| node.verdict())
            .collect()
    }
}

fn some_world(seed: u64) -> World {
    let mut random = Rng::with_seed(seed);
    World::new((0..random.usize(2..90)).map(|_| random.u32(1..4)).collect(), seed)
}

#[test]
fn after_a_barrier_every_rank_gets_what_any_has_put_last() {
    for seed in 0..30 {
        let mut world = some_world(seed);
        for round in 0..3 {
            world.barrier(round);
            let ranks = world.ranks();
            for place in ranks.clone() {
                let rank = world.random.usize(..ranks.len());
                world.check_value(place, rank, round);
            }
        }
        assert!(world.blamed.is_empty());
    }
}

#[test]
fn among_100000_ranks_no_node_does_more_than_a_few_times_the_data() {
    let [(small, small_data), (large, large_data)] = [100, 1_000].map(|nodes| {
        let mut world = World::new(vec![100; nodes], 1);
        world.barrier(0);
        [0, nodes / 2, nodes - 1]
            .into_iter()
            .for_each(|node| world.check_value((node, 7), nodes * 100 - 1, 0));
        let data_bytes = nodes * 100 * "k000000.0 of ".len() + nodes * 100 * 61;
        // One message to its parent, and one to each child.
        for (node, (messages, _)) in world.sent.iter().enumerate() {
            assert_eq!(*messages, usize::from(node > 0) + children_of(node, nodes).len());
        }
        (world.sent.iter().map(|(_, bytes)| *bytes).max().unwrap(), data_bytes)
    });
    assert!((small_data..=9 * small_data).contains(&small) && (large_data..=9 * large_data).contains(&large));
    assert!(large * 10 <= small * 102, "{large} against {small}");
}

#[test]
fn a_barrier_with_a_lost_node_ends_the_task_everywhere() {
    for seed in 0..100 {
        let mut world = some_world(seed);
        world.barrier(0);
        let (lost, ranks) = (world.random.usize(..world.nodes.len()), world.ranks());
        let when = world.random.usize(..ranks.len());
        for (position, place) in ranks.into_iter().enumerate() {
            (position == when).then(|| world.lose(lost));
            (place.0 != lost).then(|| world.ask(place, "cmd=barrier_in"));
            world.deliver_one();
        }
        world.settle();
        assert!(world.verdicts().iter().all(|verdict| *verdict == Some(Verdict::Failed(1))), "seed {seed}");
        assert_eq!(world.blamed[0], (world.shape[..lost].iter().sum(), Misstep::Unreachable("reset".into())));
    }
}

#[test]
fn an_abort_that_only_echoes_a_death_is_not_blamed() {
    let mut world = World::new(vec![1, 1], 0);
    world.ask((0, 0), "cmd=abort exitcode=14");
    world.nodes[1].handle_exit(0, Some(Misstep::Signalled(9)));
    world.act(1);
    world.settle();
    assert_eq!(world.blamed, [(1, Misstep::Signalled(9))]);
    assert_eq!(world.nodes[0].verdict(), Some(Verdict::Failed(137)));
}

#[test]
fn one_ranks_misstep_is_named_and_gives_all_nodes_its_code() {
    for seed in 0..100 {
        let mut world = some_world(seed);
        let ranks = world.ranks();
        let culprit = world.random.usize(..ranks.len());
        let ((node, local), when) = (ranks[culprit], world.random.usize(..ranks.len()));
        let missteps = [
            Misstep::Aborted(5),
            Misstep::Signalled(9),
            Misstep::Left(Absence::BeforeInit),
            Misstep::Rubbish("dance".into()),
        ];
        let misstep = world.random.choice(missteps).unwrap();
        for (rank, place) in ranks.into_iter().enumerate() {
            match &misstep {
                _ if rank != when => {}
                Misstep::Aborted(code) => {
                    world.ask((node, local), &format!("cmd=abort exitcode={code}"));
                    let due = world.nodes[node].due().unwrap();
                    world.nodes[node].handle_time(due);
                }
                Misstep::Rubbish(command) => _ = world.ask((node, local), &format!("cmd={command}")),
                Misstep::Left(_) => world.nodes[node].handle_exit(local, None),
                other => world.nodes[node].handle_exit(local, Some(other.clone())),
            }
            world.act(node);
            if rank != culprit {
                world.ask(place, "cmd=init pmi_version=1 pmi_subversion=1");
                world.ask(place, "cmd=barrier_in");
            }
            world.deliver_one();
        }
        world.settle();
        assert!(
            world.verdicts().iter().all(|verdict| *verdict == Some(Verdict::Failed(misstep.code()))),
            "seed {seed}"
        );
        assert!(
            world.blamed.iter().all(|blamed| *blamed == (culprit as u32, misstep.clone()))
                && !world.blamed.is_empty()
        );
    }
}

#[test]
fn ranks_that_end_well_or_use_no_mpi_are_not_blamed_in_whatever_order_they_end() {
    for seed in 0..60 {
        let (mut world, uses_mpi) = (some_world(seed), seed % 2 == 0);
        let mut ranks = world.ranks();
        for place in ranks.iter().filter(|_| uses_mpi) {
            world.ask(*place, "cmd=init pmi_version=1 pmi_subversion=1");
            world.nodes[place.0].handle_request(place.1, request("cmd=barrier_in"));
            world.act(place.0);
        }
        // Each ends as soon as it is let out, while others still wait to be.
        while !ranks.is_empty() {
            world.deliver_one();
            let position = world.random.usize(..ranks.len());
            let place @ (node, local) = ranks[position];
            if !uses_mpi || world.replies[node].remove(&local).is_some() {
                uses_mpi.then(|| world.ask(place, "cmd=finalize"));
                world.nodes[node].handle_exit(local, None);
                world.act(node);
                ranks.swap_remove(position);
            }
        }
        world.settle();
        assert!(world.nodes.iter().all(|node| node.is_over() && node.verdict().is_none()), "seed {seed}");
    }
}

#[test]
fn a_rank_without_finalize_ends_the_task_only_if_others_go_on_for_long() {
    let mut world = World::new(vec![1, 1], 0);
    world.ranks().into_iter().for_each(|place| _ = world.ask(place, "cmd=init pmi_version=1"));
    world.nodes[1].handle_exit(0, None);
    world.act(1);
    world.settle();
    let due = world.nodes[0].due().unwrap();
    world.nodes[0].handle_time(due - Duration::from_millis(1));
    assert_eq!(world.verdicts(), [None, None]);
    world.nodes[0].handle_time(due);
    world.act(0);
    assert_eq!(world.blamed, [(1, Misstep::Left(Absence::BeforeFinalize))]);
}

#[test]
fn barriers_of_pmix_bring_every_nodes_data_in_their_order() {
    let mut world = World::new(vec![4; 20], 3);
    for node in (0..20).rev() {
        [node, 100 + node].into_iter().for_each(|byte| world.nodes[node as usize].handle_fence(vec![byte]));
        world.act(node as usize);
    }
    world.settle();
    for mut fenced in world.fenced {
        fenced.iter_mut().for_each(|bytes| bytes.sort_unstable());
        assert_eq!(fenced, [Vec::from_iter(0..20), Vec::from_iter(100..120)]);
    }
}

#[test]
fn ranks_learn_who_shares_their_node() {
    let reply = World::new(vec![4, 4, 3], 0).ask((2, 0), "cmd=get kvsname=w key=PMI_process_mapping");
    assert_eq!(reply.unwrap(), "cmd=get_result rc=0 value=(vector,(0,2,4),(2,1,3))\n");
}

fn text(random: &mut Rng, letters: &[u8]) -> Vec<u8> {
    (0..random.usize(1..12)).map(|_| *random.choice(letters).unwrap()).collect()
}

#[test]
fn requests_are_read_as_they_were_written_however_they_are_cut() {
    let mut random = Rng::with_seed(1);
    for _ in 0..500 {
        let (version, mut stream, mut expected) =
            (random.choice([Version::One, Version::Two]).unwrap(), Vec::new(), Vec::new());
        if version == Version::Two {
            stream.extend(b"cmd=init pmi_version=2 pmi_subversion=0\n");
            expected.push(request("cmd=init pmi_version=2 pmi_subversion=0"));
        }
        for _ in 0..random.usize(1..5) {
            let (key, value) = (text(&mut random, b"ab-#"), text(&mut random, b"ab ;=\xff"));
            let fields = [("cmd", &b"put"[..]), ("key", &key), ("value", &value)];
            stream.extend(encode(version, &fields));
            expected.push(Request {
                version,
                fields: fields.iter().map(|(name, value)| (name.as_bytes().into(), value.to_vec())).collect(),
            });
        }
        let (mut parser, mut found) = (Parser::default(), Vec::new());
        for piece in stream.chunks(random.usize(1..30)) {
            parser.feed(piece);
            found.extend(std::iter::from_fn(|| parser.next_request().unwrap()));
        }
        assert_eq!(found, expected);
    }
}

#[test]
fn no_input_makes_a_node_panic_or_a_parser_grow() {
    let words = [
        "cmd=",
        "mcmd=",
        "init",
        " pmi_version=2",
        "put",
        "get",
        "kvs-put",
        "kvs-fence",
        "barrier_in",
        "info-getnodeattr",
        "info-putnodeattr",
        "abort",
        "finalize",
        " key=",
        ";key=k",
        " value=",
        ";value=",
        ";wait=TRUE",
        ";",
        "\n",
        "\n",
        " ",
        "\0",
        "14    ",
        "-1",
    ];
    let mut random = Rng::with_seed(2);
    for seed in 0..3_000 {
        let (mut world, mut parser) = (World::new(vec![2], seed), Parser::default());
        for _ in 0..40 {
            parser.feed(random.choice(words).unwrap().as_bytes());
            match parser.next_request() {
                Ok(request) => {
                    request.into_iter().for_each(|request| world.nodes[0].handle_request(0, request))
                }
                Err(_) => parser = Parser::default(),
            }
            world.act(0);
        }
    }
    for start in ["", "cmd=init pmi_version=2\n999999"] {
        let mut parser = Parser::default();
        parser.feed(start.as_bytes());
        parser.feed(&vec![b'x'; MAX_REQUEST_BYTES + 1]);
        assert!(parser.next_request().and_then(|_| parser.next_request()).is_err());
    }
}
