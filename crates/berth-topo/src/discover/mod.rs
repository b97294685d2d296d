//! Reading a topology: of this machine, or of one that is described.

mod cgroup;
mod gpus;
mod hwloc;
mod synthetic;
mod sysfs;

use std::path::{Path, PathBuf};
use std::{fs, io};

pub use cgroup::{OomCounter, own_cgroup};
pub use gpus::{amd_folder, nvidia_files_are_missing, open_gpus};

use crate::gpu::Device;
use crate::{Gpus, Topology};

/// The XML of the largest machines has a few megabytes.
const MAX_XML_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("{} is not an hwloc XML topology: {problem}", path.display())]
    Xml { path: PathBuf, problem: String },
    #[error("`{text}` is neither a file nor a topology such as `pack:2 numa:2 core:8 pu:2`: {problem}")]
    Synthetic { text: String, problem: String },
    #[error("found no CPUs under {}", .0.join("sys/devices/system/cpu").display())]
    NoCpus(PathBuf),
}

/// Looks up an environment variable.
pub type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

/// This machine, within our affinity mask, cgroup and GPU masks.
pub fn this_machine(variables: Variables) -> Result<Topology, Error> {
    Ok(with_gpus(sysfs::read(&Root(Path::new("/")))?, variables))
}

/// The machine of an hwloc XML file, a folder that holds `sys` and `proc`, or a synthetic
/// description. GPU masks apply to it; the limits of the machine that we are on do not.
pub fn described(source: &Path, variables: Variables) -> Result<Topology, Error> {
    let unreadable = |cause| Error::Read { path: source.to_owned(), cause };
    let text = source.to_string_lossy();
    let found = match fs::metadata(source) {
        Ok(metadata) if metadata.is_dir() => sysfs::read(&Root(source))?,
        Ok(_) => {
            let file = fs::File::open(source).map_err(unreadable)?;
            let xml = io::read_to_string(io::Read::take(file, MAX_XML_BYTES)).map_err(unreadable)?;
            hwloc::read(&xml).map_err(|problem| Error::Xml { path: source.to_owned(), problem })?
        }
        Err(cause) if text.contains('/') || text.ends_with(".xml") => return Err(unreadable(cause)),
        Err(_) => match synthetic::read(&text) {
            Ok(topology) => (topology, Vec::new()),
            Err(problem) => return Err(Error::Synthetic { text: text.into_owned(), problem }),
        },
    };
    Ok(with_gpus(found, variables))
}

fn with_gpus((mut topology, mut devices): (Topology, Vec<Device>), variables: Variables) -> Topology {
    let cpus = topology.cpus();
    for device in &mut devices {
        device.near_cpus = device.near_cpus.intersection(&cpus);
    }
    topology.gpus = Gpus::select(devices, variables);
    topology
}

/// The folder that stands for `/`. Kernels differ in which files they have, so a file that cannot
/// be read is simply not there.
struct Root<'a>(&'a Path);

impl Root<'_> {
    fn path(&self, path: &str) -> PathBuf {
        self.0.join(path.trim_start_matches('/'))
    }

    fn text(&self, path: &str) -> Option<String> {
        // Some kernels end their masks with a NUL byte.
        fs::read_to_string(self.path(path))
            .ok()
            .map(|text| text.trim_end_matches(['\0', '\n']).trim().to_owned())
    }

    fn parsed<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        self.text(path)?.parse().ok()
    }

    fn mask(&self, path: &str) -> Option<crate::CpuSet> {
        crate::CpuSet::from_hex_mask(&self.text(path)?)
    }

    /// The names in a folder, sorted.
    fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten().flatten();
        let mut names: Vec<String> =
            entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }

    /// The numbers N for which the folder has an entry `<prefix>N`, ascending.
    fn numbered(&self, folder: &str, prefix: &str) -> Vec<u16> {
        let mut numbers: Vec<u16> =
            self.names(folder).iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
        numbers.sort_unstable();
        numbers
    }
}

/// The word after `key` in a file of `key value` lines.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let (before, after) = line.split_once(key)?;
        let whole_key =
            !before.ends_with(|c: char| !c.is_whitespace()) && after.starts_with(char::is_whitespace);
        after.split_whitespace().next().filter(|_| whole_key)
    })
}
