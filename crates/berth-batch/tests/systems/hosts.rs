use berth_batch::expand_hosts;

use crate::site::assert_fails;

#[test]
fn lists_expand_as_slurm_expands_them() {
    for (list, hosts) in [
        ("n[08-11],gpu7", "n08 n09 n10 n11 gpu7"),
        ("n[9-11]", "n9 n10 n11"),
        ("n[00-2]", "n00 n01 n02"),
        ("r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"),
        ("n[005,4,11-12]", "n005 n4 n11 n12"),
        ("n[1-2]-ib", "n1-ib n2-ib"),
        ("a, b,,a\n", "a b a"),
    ] {
        assert_eq!(expand_hosts(list).unwrap().join(" "), hosts);
    }
}

#[test]
fn bad_lists_are_refused() {
    for list in
        ["n[]", "n[2-1]", "n[a]", "n[1,]", "n[1-2-3]", "n[[1]]", "n[+1]", "n[1-99999999999999999999999]"]
    {
        assert_fails(expand_hosts(list), "where a number or a rising range belongs");
    }
    assert_fails(expand_hosts(" ,"), "names no host");
    assert_fails(expand_hosts("n[1-2"), "a [ without a ]");
    assert_fails(expand_hosts("n1-2]"), "a ] without a [");
    assert_fails(expand_hosts("a,-oProxyCommand=x"), "starts with -");
}

#[test]
fn huge_lists_are_refused_before_they_are_built() {
    let widest = "[0-18446744073709551615]";
    for list in
        [&format!("n{widest}"), &widest.repeat(3), "a[1-999]b[1-999]c[1-999]", "a[1-200000],b[1-200000]"]
    {
        assert_fails(expand_hosts(list), "more than 262144 hosts");
    }
    assert_fails(expand_hosts(&format!("n[{}1-9]", "0".repeat(100_000))), "longer than 253 bytes");
    assert_eq!(expand_hosts("n[1-160000]").unwrap().len(), 160_000);
}

#[test]
fn a_compressed_list_expands_to_the_hosts_that_it_was_made_from() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..2000 {
        let (mut patterns, mut hosts) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(1..4) {
            let (prefix, suffix) = (random.lowercase(), random.choice(["", "-ib"]).unwrap());
            let mut ranges = Vec::new();
            for _ in 0..random.usize(1..4) {
                let (first, more, width) = (random.u32(..1100), random.u32(..12), random.usize(..6));
                ranges.push(match more {
                    0 => format!("{first:0width$}"),
                    _ => format!("{first:0width$}-{:0width$}", first + more),
                });
                hosts
                    .extend((first..=first + more).map(|number| format!("{prefix}{number:0width$}{suffix}")));
            }
            patterns.push(format!("{prefix}[{}]{suffix}", ranges.join(",")));
        }
        assert_eq!(expand_hosts(&patterns.join(",")), Ok(hosts));
    }
}

#[test]
fn noise_gives_plain_names_or_an_error() {
    let mut random = fastrand::Rng::with_seed(4);
    let letters: Vec<char> = "n019[[]],- ƒ".chars().collect();
    for _ in 0..50_000 {
        let list: String = (0..random.usize(..12)).map(|_| *random.choice(&letters).unwrap()).collect();
        for host in expand_hosts(&list).unwrap_or_default() {
            assert!(!host.is_empty() && !host.contains(['[', ']', ',', ' ']), "{list:?} gave {host:?}");
        }
    }
}
