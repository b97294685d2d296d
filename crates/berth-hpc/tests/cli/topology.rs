//! Topologies, with hwloc's `lstopo` as the judge.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::support::*;

fn has_hwloc() -> bool {
    has("hwloc", "command -v lstopo-no-graphics")
}

/// The CPUs of each object of a kind, by its logical number for cores and its OS number otherwise.
fn hwloc_groups(sh: &Shell, input: &str, kind: &str) -> BTreeMap<u64, BTreeSet<u64>> {
    let numbering = if kind == "core" { "-l" } else { "-p" };
    let lines = sh.out(&format!(
        "lstopo-no-graphics {input} --disallowed --only {kind} {numbering} --cpuset --taskset"
    ));
    let group = |line: &str| {
        let number = line.split_once('#').unwrap().1.split([' ', ')']).next().unwrap().parse().unwrap();
        let digits = line
            .rsplit_once("cpuset=0x")
            .unwrap()
            .1
            .trim()
            .chars()
            .rev()
            .map(|digit| digit.to_digit(16).unwrap());
        (
            number,
            digits
                .zip(0..)
                .flat_map(|(digit, place)| {
                    (0..4).filter(move |bit| digit >> bit & 1 == 1).map(move |bit| 4 * place + bit)
                })
                .collect(),
        )
    };
    lines.lines().map(group).filter(|(_, cpus): &(u64, BTreeSet<u64>)| !cpus.is_empty()).collect()
}

fn groups(topology: &Value, field: &str) -> BTreeMap<u64, BTreeSet<u64>> {
    let mut groups: BTreeMap<u64, BTreeSet<u64>> = BTreeMap::new();
    for cpu in topology["cpus"].as_array().unwrap() {
        groups.entry(cpu[field].as_u64().unwrap()).or_default().insert(cpu["id"].as_u64().unwrap());
    }
    groups
}

#[track_caller]
fn assert_agrees(sh: &Shell, ours: &str, theirs: &str) -> Value {
    let topology = sh.json(&format!("berth topo --json {ours}"));
    assert_eq!(groups(&topology, "core"), hwloc_groups(sh, theirs, "core"), "{ours}");
    assert_eq!(groups(&topology, "package"), hwloc_groups(sh, theirs, "package"), "{ours}");
    // hwloc also lends CPUs to the nodes that have none.
    let nodes = hwloc_groups(sh, theirs, "numa");
    assert!(groups(&topology, "numa").iter().all(|(node, cpus)| nodes[node] == *cpus), "{ours}");
    let allowed = sh.out(&format!(
        "lstopo-no-graphics {theirs} --only pu {}",
        if theirs.is_empty() { "--restrict binding" } else { "" }
    ));
    assert_eq!(
        column(&topology["cpus"], "allowed")
            .as_array()
            .unwrap()
            .iter()
            .filter(|allowed| **allowed == true)
            .count(),
        allowed.lines().count()
    );
    topology
}

#[test]
fn this_machine_live_and_as_xml() {
    if has_hwloc() {
        let sh = Shell::new();
        assert_agrees(&sh, "", "");
        for flags in ["", "--export-xml-flags 1"] {
            sh.out(&format!("lstopo-no-graphics -f {flags} here.xml"));
            assert_agrees(&sh, "--topology here.xml", "-i here.xml");
        }
    }
}

#[test]
fn synthetic_forms() {
    if has_hwloc() {
        let sh = Shell::new();
        let polaris = sh.out(&format!(
            "lstopo-no-graphics -i {} --no-io --of synthetic",
            crate_file("tests/data/polaris.xml").display()
        ));
        for form in [
            "pack:2 numa:2 core:8 pu:2",
            "numa:2 socket:2 l3:2 core:3 pu:1",
            "Package:2 [NUMANode] Core:2 PU:2(indexes=4*2:2*2:1*2)",
            polaris.trim(),
        ] {
            assert_agrees(&sh, &format!("--topology '{form}'"), &format!("-i '{form}'"));
        }
    }
}

#[test]
fn real_machines() {
    let machines = crate_file("../../../shared/machines");
    if !machines.exists() {
        return say_skipped("the topologies of real machines are not beside this checkout");
    }
    if !has_hwloc() {
        return;
    }
    let sh = Shell::new();
    // Debian's hwloc reads the CPUs of version 3 once the file says that it is of version 2.
    let prepare = "for f in $M/*.xml; do sed 's/version=\"3.0\"/version=\"2.0\"/; /<cpukind/,/<\\/cpukind>/d; s/ id=\"obj[0-9]*\"//' $f > ${f##*/}; done";
    sh.out(&format!(
        "M={}; {prepare}; mkdir sysfs; for f in $M/sysfs/*.bz2; do tar -C sysfs -xjf $f; done",
        machines.display()
    ));
    for folder in sh.out("ls -d sysfs/*").lines() {
        assert_agrees(&sh, &format!("--topology {folder}"), &format!("-i {folder}"));
    }
    let gpus = [
        ("sierra", "cuda", 4),
        ("corona", "rsmi", 8),
        ("tuolumne", "rsmi", 4),
        ("dgx2", "nvml", 16),
        ("polaris", "nvml", 4),
        ("uv-384cpu", "", 0),
    ];
    for (name, device, count) in gpus {
        let topology = assert_agrees(
            &sh,
            &format!("--topology {}/{name}.xml", machines.display()),
            &format!("-i {name}.xml"),
        );
        assert_eq!(topology["gpus"].as_array().unwrap().len(), count, "{name}");
        for gpu in topology["gpus"].as_array().unwrap() {
            let near = sh.out(&format!(
                "hwloc-calc -i {name}.xml --po -I pu os={device}{} | tr , '\\n' | sort -n",
                gpu["id"].as_str().unwrap()
            ));
            assert_eq!(
                gpu["near_cpus"],
                near.lines().map(|cpu| json!(cpu.parse::<u64>().unwrap())).collect::<Value>(),
                "{name}"
            );
        }
    }
}

#[test]
fn the_drawing_stays_small_and_marks_what_is_not_ours() {
    let sh = Shell::new();
    for form in ["pack:24 numa:1 core:8 pu:2", "pack:2 numa:1 l3:12 core:8 pu:2", "core:384 pu:1"] {
        let drawing = sh.out(&format!("berth topo --topology '{form}'"));
        assert!(drawing.lines().count() <= 30 && drawing.lines().all(|line| line.len() <= 80), "{drawing}");
    }
    assert!(sh.out("berth topo --topology 'l3:2 core:4 pu:1' --use-cpus 2-4").contains("[..##][#...]"));
}
