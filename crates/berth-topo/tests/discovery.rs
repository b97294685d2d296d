//! Discovery from folders that stand for `/`, and the parsers under arbitrary input.

use std::fs;
use std::path::Path;

use berth_topo::*;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// Two packages of two cores with two threads, numbered as real machines do: siblings are four
/// apart, and the packages take turns. The NUMA nodes are 0 and 8, and node 255 has no CPUs.
struct Fake(tempfile::TempDir);

impl Fake {
    fn new() -> Self {
        let fake = Self(tempfile::tempdir().unwrap());
        fake.file("sys/devices/system/cpu/online", "0-7");
        for cpu in 0..8 {
            let topology = format!("sys/devices/system/cpu/cpu{cpu}/topology");
            fake.file(&format!("{topology}/core_cpus"), &format!("{:x}", 0x11 << (cpu % 4)));
            fake.file(&format!("{topology}/physical_package_id"), &(cpu % 2).to_string());
        }
        for (node, mask) in [(0, "55"), (8, "aa\n\0"), (255, "00")] {
            fake.file(&format!("sys/devices/system/node/node{node}/cpumap"), mask);
            fake.file(
                &format!("sys/devices/system/node/node{node}/meminfo"),
                &format!("Node {node} MemTotal: 1048576 kB"),
            );
        }
        fake
    }

    fn file(&self, path: &str, text: &str) -> &Self {
        let path = self.0.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
        self
    }

    fn intel_card(&self, minor: u16, address: &str, near: &str) {
        let device = format!("sys/bus/pci/devices/{address}");
        self.file(&format!("{device}/vendor"), "0x8086").file(&format!("{device}/local_cpus"), near);
        self.file(&format!("sys/class/drm/renderD{minor}/dev"), "");
        let link = self.0.path().join(format!("sys/class/drm/renderD{minor}/device"));
        std::os::unix::fs::symlink(self.0.path().join(device), link).unwrap();
    }

    fn read(&self) -> Topology {
        discover::described(self.0.path(), &|_| None).unwrap()
    }

    fn gpus(&self) -> Vec<String> {
        self.read().gpus.devices.iter().map(|gpu| format!("{} near {}", gpu.token, gpu.near_cpus)).collect()
    }
}

#[test]
fn interleaved_ids_come_in_hardware_order() {
    let topology = Fake::new().read();
    let cores: Vec<_> =
        topology.cores.iter().map(|core| (core.cpus.to_string(), core.package, core.node.0)).collect();
    assert_eq!(
        cores,
        [("0,4".into(), 0, 0), ("2,6".into(), 0, 0), ("1,5".into(), 1, 8), ("3,7".into(), 1, 8)]
    );
    assert_eq!(topology.nodes.len(), 3);
    assert_eq!(topology.memory_bytes(), 2 << 30, "a node without CPUs is not tasks' memory");
}

#[test]
fn packages_without_ids_are_told_apart_by_their_cpus() {
    for file in ["package_cpus", "core_siblings"] {
        let fake = Fake::new();
        for cpu in 0..8 {
            let topology = format!("sys/devices/system/cpu/cpu{cpu}/topology");
            fake.file(&format!("{topology}/physical_package_id"), "-1")
                .file(&format!("{topology}/{file}"), ["55", "aa"][cpu % 2]);
        }
        let packages: Vec<_> = fake.read().cores.iter().map(|core| core.package).collect();
        assert_eq!(packages, [0, 0, 1, 1], "{file}");
    }
}

#[test]
fn cgroup_v2_limits_hold_from_any_ancestor() {
    let fake = Fake::new();
    fake.file("proc/mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0")
        .file("proc/self/cgroup", "0::/job/step")
        .file("proc/self/status", "Cpus_allowed:\tfe\nCpus_allowed_list:\t1-7")
        .file("sys/fs/cgroup/job/cpuset.cpus.effective", "0-1,4-5")
        .file("sys/fs/cgroup/job/memory.max", "1000000")
        .file("sys/fs/cgroup/job/cpu.max", "50000 100000")
        .file("sys/fs/cgroup/job/step/cpu.max", "max 100000")
        .file("sys/fs/cgroup/job/step/memory.max", "max");
    let topology = fake.read();
    assert_eq!(topology.allowed.to_string(), "1,4-5");
    assert_eq!(topology.memory_bytes(), 1_000_000);
    assert_eq!(Machine::new(topology).capacity().cores, Amount::ONE);
}

#[test]
fn cgroup_v1_limits_hold() {
    let fake = Fake::new();
    fake.file(
        "proc/mounts",
        "c /cg/set cgroup rw,cpuset 0 0\nc /cg/mem cgroup rw,memory 0 0\nc /cg/two cgroup2 rw 0 0",
    )
    .file("proc/self/cgroup", "3:cpuset:/a\n2:memory:/b\n0::/")
    .file("cg/set/a/cpuset.cpus", "1,5")
    .file("cg/set/a/cpuset.mems", "8")
    .file("cg/mem/b/memory.limit_in_bytes", "9223372036854771712");
    let topology = fake.read();
    assert_eq!((topology.allowed.to_string(), topology.memory_bytes()), ("1,5".into(), 1 << 30));
    fake.file("cg/mem/b/memory.limit_in_bytes", "4096");
    assert_eq!(fake.read().memory_bytes(), 4096);
}

#[test]
fn only_usable_gpus_count_and_they_count_from_zero() {
    let fake = Fake::new();
    for (address, minor, near) in [("0000:07:00.0", 1, "55"), ("0001:03:00.0", 7, "aa")] {
        fake.file(
            &format!("proc/driver/nvidia/gpus/{address}/information"),
            &format!("Model: \t A100\nDevice Minor: \t {minor}"),
        )
        .file(&format!("sys/bus/pci/devices/{address}/local_cpus"), near);
    }
    assert_eq!(fake.gpus(), ["0 near 0,2,4,6", "1 near 1,3,5,7"]);
    fake.file("dev/nvidia7", "");
    assert_eq!(fake.gpus(), ["0 near 1,3,5,7"]);
}

#[test]
fn nvidia_files_are_missing_until_every_gpu_has_one() {
    let fake = Fake::new();
    let are_missing = || discover::nvidia_files_are_missing(fake.0.path());
    assert!(!are_missing());
    for address in ["0000:07:00.0", "0001:03:00.0"] {
        fake.file(&format!("proc/driver/nvidia/gpus/{address}/information"), "");
    }
    for file in ["nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"] {
        assert!(are_missing(), "before {file}");
        fake.file(&format!("dev/{file}"), "");
    }
    assert!(!are_missing());
}

#[test]
fn amd_gpus_are_in_the_drivers_order() {
    let fake = Fake::new();
    let nodes = "sys/devices/virtual/kfd/kfd/topology/nodes";
    fake.file(&format!("{nodes}/0/properties"), "simd_count 0\ndrm_render_minor 0")
        .file(&format!("{nodes}/2/properties"), "simd_count 440\ndrm_render_minor 129")
        .file(
            &format!("{nodes}/10/properties"),
            "simd_count 440\nlocation_id 769\ndomain 1\ndrm_render_minor 128",
        )
        .file("sys/bus/pci/devices/0001:03:00.0/local_cpus", "55")
        .file("sys/class/drm/renderD129/device/local_cpus", "aa");
    assert_eq!(fake.read().gpus.vendor, Some(Vendor::Amd));
    assert_eq!(fake.gpus(), ["0 near 1,3,5,7", "1 near 0,2,4,6"]);
}

#[test]
fn intel_gpus_are_in_the_order_of_their_whole_address() {
    let fake = Fake::new();
    for (minor, address, near) in [(128, "0001:18:00.0", "aa"), (129, "0000:42:00.0", "55")] {
        fake.intel_card(minor, address, near);
    }
    assert_eq!(fake.read().gpus.vendor, Some(Vendor::Intel));
    assert_eq!(fake.gpus(), ["0 near 0,2,4,6", "1 near 1,3,5,7"]);
}

#[test]
fn each_tile_of_an_intel_card_is_a_gpu_unless_cards_are_asked_for() {
    // As the drivers `xe` and `i915` show them.
    for tile in ["tile", "drm/card0/gt/gt"] {
        let fake = Fake::new();
        for (minor, address, near) in [(128, "0000:18:00.0", "55"), (129, "0001:18:00.0", "aa")] {
            fake.intel_card(minor, address, near);
            (0..2).for_each(|id| _ = fake.file(&format!("sys/bus/pci/devices/{address}/{tile}{id}/id"), ""));
        }
        assert_eq!(fake.gpus(), ["0 near 0,2,4,6", "1 near 0,2,4,6", "2 near 1,3,5,7", "3 near 1,3,5,7"]);
        let composite = |name: &str| (name == "ZE_FLAT_DEVICE_HIERARCHY").then(|| "COMPOSITE".into());
        assert_eq!(discover::described(fake.0.path(), &composite).unwrap().gpus.devices.len(), 2);
    }
}

#[test]
fn a_processors_own_display_chip_has_one_tile() {
    let fake = Fake::new();
    fake.intel_card(128, "0000:00:02.0", "ff");
    (0..2).for_each(|id| {
        _ = fake.file(&format!("sys/bus/pci/devices/0000:00:02.0/drm/card0/gt/gt{id}/id"), "")
    });
    assert_eq!(fake.gpus(), ["0 near 0-7"]);
}

#[test]
fn bad_descriptions_name_the_cause() {
    let error = |source: &str| discover::described(Path::new(source), &|_| None).unwrap_err().to_string();
    assert!(error("pack:2 cpu:4").contains("`cpu` is not one of"));
    assert!(error("pack:99999 core:99999").contains("more than 8192 CPUs"));
    assert!(error("node.xml").contains("No such file"));
    let fake = Fake::new();
    fake.file("new.xml", "<topology version=\"4.0\"/>").file("cut.xml", "<topology><object");
    assert!(error(fake.0.path().join("new.xml").to_str().unwrap()).contains("versions 1 to 3"));
    assert!(error(fake.0.path().join("cut.xml").to_str().unwrap()).contains("not an hwloc XML"));
    assert!(error(fake.0.path().join("sys").to_str().unwrap()).contains("found no CPUs"));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn cpu_sets_survive_text_and_encoding(cpus in prop::collection::vec(prop_oneof![0..80u16, any::<u16>()], 0..40)) {
        let set: CpuSet = cpus.into_iter().map(Cpu).collect();
        prop_assert_eq!(&set.to_string().parse::<CpuSet>().unwrap(), &set);
        prop_assert_eq!(minicbor::decode::<CpuSet>(&minicbor::to_vec(&set).unwrap()).unwrap(), set);
    }

    #[test]
    fn a_synthetic_form_is_refused_or_gives_disjoint_cores(
        text in r"(((pack|numa|l3|core|pu|x):[0-4]|\[numa\])(\((memory=[0-9]G?|indexes=[0-4*:,]{1,7})\)?)? ){0,5}",
    ) {
        if let Ok(topology) = discover::described(Path::new(&text), &|_| None) {
            prop_assert_eq!(topology.cores.iter().map(|core| core.cpus.len()).sum::<usize>(), topology.allowed.len());
            prop_assert_eq!(topology.cpus(), topology.allowed);
        }
    }

    #[test]
    fn amounts_and_sizes_are_refused_or_read_back(text in "[0-9.,eKMGiB -]{0,22}|\\PC{0,6}") {
        if let Ok(amount) = text.parse::<Amount>() {
            prop_assert_eq!(amount.to_string().parse(), Ok(amount));
        }
        if let Ok(size) = text.parse::<Size>() {
            prop_assert!(size.to_string().parse::<Size>().is_ok());
        }
    }
}
