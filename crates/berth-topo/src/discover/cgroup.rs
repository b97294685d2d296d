//! The limits of our cgroup, in version 1 and 2.

use std::path::Path;

use super::{Root, field};
use crate::{Amount, CpuSet};

/// Version 1 writes "no limit" as a number just under 2^63.
const UNLIMITED_BYTES: u64 = 1 << 62;

pub(super) struct Limits {
    pub cpus: Option<CpuSet>,
    pub nodes: Option<CpuSet>,
    pub memory_bytes: Option<u64>,
    pub cpu_quota: Option<Amount>,
}

pub(super) fn limits(root: &Root) -> Limits {
    let cgroups = Cgroups::read(root);
    let list = |kind: &str| {
        let files = [format!("cpuset.{kind}.effective"), format!("cpuset.{kind}"), kind.into()];
        cgroups.folders("cpuset").iter().find_map(|folder| {
            files.iter().find_map(|file| {
                root.parsed(&format!("{folder}/{file}")).filter(|set: &CpuSet| !set.is_empty())
            })
        })
    };
    let memory = |folder: &String| {
        root.parsed(&format!("{folder}/memory.max"))
            .or_else(|| root.parsed(&format!("{folder}/memory.limit_in_bytes")))
    };
    Limits {
        cpus: list("cpus"),
        nodes: list("mems"),
        // A limit on any ancestor holds too: Slurm sets it on the job, and we run in a step.
        memory_bytes: cgroups
            .folders("memory")
            .iter()
            .filter_map(memory)
            .min()
            .filter(|bytes| *bytes < UNLIMITED_BYTES),
        cpu_quota: cgroups.folders("cpu").iter().filter_map(|folder| quota(root, folder)).min(),
    }
}

fn quota(root: &Root, folder: &str) -> Option<Amount> {
    let file = |name| root.text(&format!("{folder}/{name}"));
    let pair = file("cpu.max")
        .or_else(|| Some(format!("{} {}", file("cpu.cfs_quota_us")?, file("cpu.cfs_period_us")?)))?;
    let (quota, period) = pair.split_once(' ')?;
    Amount::units(quota.parse().ok()?).0.checked_div(period.parse().ok()?).map(Amount)
}

/// The folder of the one that accounts for our memory.
pub fn own_cgroup() -> Option<std::path::PathBuf> {
    Cgroups::read(&Root(Path::new("/"))).folders("memory").into_iter().next().map(Into::into)
}

/// Counts the processes that the kernel has killed for lack of memory, in our cgroup if it keeps
/// such a count and else on the whole machine.
pub struct OomCounter {
    file: String,
}

impl OomCounter {
    pub fn find() -> Self {
        let root = Root(Path::new("/"));
        let folders = Cgroups::read(&root).folders("memory");
        let files =
            folders.iter().flat_map(|f| [format!("{f}/memory.events"), format!("{f}/memory.oom_control")]);
        let counter = files.map(|file| Self { file }).find(|counter| counter.read().is_some());
        counter.unwrap_or(Self { file: "/proc/vmstat".into() })
    }

    pub fn read(&self) -> Option<u64> {
        field(&std::fs::read_to_string(&self.file).ok()?, "oom_kill")?.parse().ok()
    }
}

struct Cgroups {
    mounts: String,
    memberships: String,
}

impl Cgroups {
    fn read(root: &Root) -> Self {
        let from_cpuset = || root.text("/proc/self/cpuset").map(|path| format!("1:cpuset:{path}\n0::{path}"));
        Self {
            mounts: root.text("/proc/mounts").unwrap_or_default(),
            memberships: root.text("/proc/self/cgroup").or_else(from_cpuset).unwrap_or_default(),
        }
    }

    /// Our cgroup's folder for a controller, then its ancestors'. In a container that mounts only
    /// its own cgroup, the first ones do not exist and the last is ours.
    fn folders(&self, controller: &str) -> Vec<String> {
        let lists = |list: &str, name: &str| list.split(',').any(|item| item == name);
        let mounted = |wanted: &dyn Fn(&str, &str) -> bool| {
            self.mounts.lines().find_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
                [_, folder, kind, options, ..] if wanted(kind, options) => Some(folder),
                _ => None,
            })
        };
        let version_1 =
            mounted(&|kind, options| kind == controller || (kind == "cgroup" && lists(options, controller)));
        let (mount, listed_as) = match version_1 {
            Some(mount) => (Some(mount), controller),
            None => (mounted(&|kind, _| kind == "cgroup2"), ""),
        };
        let path =
            self.memberships.lines().find_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, controllers, path] if lists(controllers, listed_as) => Some(path),
                _ => None,
            });
        let (Some(mount), Some(path)) = (mount, path) else { return Vec::new() };
        Path::new(path).ancestors().map(|ancestor| format!("{mount}{}", ancestor.display())).collect()
    }
}
