//! GPUs from `/proc` and `/sys`, with no vendor's library.
//!
//! Those files list every GPU of the node, but a runtime numbers only the ones that it may open.
//! So each vendor's list is filtered by access to the device file first and numbered afterwards.

use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use super::{Root, field};
use crate::gpu::{Device, names};
use crate::{CpuSet, GpuToken, Vendor};

const NVIDIA: &str = "/proc/driver/nvidia/gpus";
const KFD: &str = "/sys/devices/virtual/kfd/kfd/topology/nodes";
const DRM: &str = "/sys/class/drm";

/// A GPU's UUID and its near CPUs.
type Found = (Option<String>, CpuSet);

pub(super) fn find(root: &Root) -> Vec<Device> {
    let amd = amd(root).into_iter().map(|(found, _)| found).collect();
    let whole = |list: Vec<Found>| list.into_iter().map(|found| (found, 1)).collect();
    let lists =
        [(Vendor::Nvidia, whole(nvidia(root))), (Vendor::Amd, whole(amd)), (Vendor::Intel, intel(root))];
    let numbered = lists.into_iter().flat_map(|(vendor, list)| {
        list.into_iter().enumerate().map(move |(index, ((uuid, near_cpus), tiles))| Device {
            vendor,
            index,
            uuid,
            near_cpus,
            tiles,
        })
    });
    numbered.collect()
}

/// How many GPUs this process may open, whatever its masks say.
pub fn open_gpus() -> usize {
    find(&Root(Path::new("/"))).len()
}

/// Whether NVIDIA's driver has a GPU whose device file is yet to be made, as on a freshly booted node.
pub fn nvidia_files_are_missing(root: &Path) -> bool {
    let root = Root(root);
    root.numbered("/dev", "nvidia").len() < root.names(NVIDIA).len()
}

/// In the order of PCI addresses, as `nvidia-smi` has them.
fn nvidia(root: &Root) -> Vec<Found> {
    let addresses = root.names(NVIDIA);
    if addresses.is_empty() {
        // Some sandboxes pass the devices through but not the driver's files.
        let minors = root.numbered("/dev", "nvidia").into_iter();
        return minors
            .filter(|minor| usable(root, &format!("/dev/nvidia{minor}")))
            .map(|_| Found::default())
            .collect();
    }
    let gpu = |address: &String| {
        let information = root.text(&format!("{NVIDIA}/{address}/information")).unwrap_or_default();
        let minor = field(&information, "Device Minor:");
        minor.is_none_or(|minor| usable(root, &format!("/dev/nvidia{minor}"))).then(|| {
            let uuid = field(&information, "GPU UUID:").map(str::to_owned);
            (uuid, near_cpus(root, &format!("/sys/bus/pci/devices/{address}")))
        })
    };
    addresses.iter().filter_map(gpu).collect()
}

/// Where the driver shows the use of the AMD GPU with this token. `root` stands for `/`.
pub fn amd_folder(root: &Path, token: &GpuToken) -> Option<PathBuf> {
    amd(&Root(root)).into_iter().enumerate().find_map(|(index, ((uuid, near_cpus), folder))| {
        names(&token.0, &Device { vendor: Vendor::Amd, index, uuid, near_cpus, tiles: 1 }).then_some(folder)
    })
}

/// In the order of the kernel driver's nodes, which ROCm follows and which is not that of the bus.
/// Each comes with its folder.
fn amd(root: &Root) -> Vec<(Found, PathBuf)> {
    let gpu = |node: u16| {
        let properties = root.text(&format!("{KFD}/{node}/properties"))?;
        let number = |key| field(&properties, key)?.parse::<u64>().ok();
        let render = format!("renderD{}", number("drm_render_minor")?);
        (number("simd_count")? > 0 && usable(root, &format!("/dev/dri/{render}"))).then(|| {
            let uuid = number("unique_id").map(|id| format!("GPU-{id:016x}"));
            // The partitions of an MI300 have render nodes of their own but the card's location.
            let location = number("location_id").unwrap_or(0);
            let address = format!(
                "{:04x}:{:02x}:{:02x}.0",
                number("domain").unwrap_or(0),
                location >> 8 & 0xff,
                location >> 3 & 0x1f
            );
            let folder = format!("{DRM}/{render}/device");
            let near = Some(near_cpus(root, &folder))
                .filter(|near| !near.is_empty())
                .unwrap_or_else(|| near_cpus(root, &format!("/sys/bus/pci/devices/{address}")));
            ((uuid, near), root.path(&folder))
        })
    };
    root.numbered(KFD, "").into_iter().filter_map(gpu).collect()
}

/// In the order of PCI addresses, each with the number of its tiles.
fn intel(root: &Root) -> Vec<(Found, usize)> {
    let card = |minor: u16| {
        let device = format!("{DRM}/renderD{minor}/device");
        let vendor = Vendor::from_pci_id(&root.text(&format!("{device}/vendor"))?)?;
        let address = root.path(&device).canonicalize().ok()?.file_name()?.to_owned();
        (vendor == Vendor::Intel && usable(root, &format!("/dev/dri/renderD{minor}")))
            .then(|| (address, near_cpus(root, &device), tiles(root, &device)))
    };
    let mut cards: Vec<_> = root.numbered(DRM, "renderD").into_iter().filter_map(card).collect();
    cards.sort_by(|a, b| a.0.cmp(&b.0));
    cards.into_iter().map(|(_, near, tiles)| ((None, near), tiles)).collect()
}

/// The driver `xe` has a folder for each tile. `i915` has one for each group of engines, of which
/// the display chip in a processor, at a fixed address, may have two on its one tile.
fn tiles(root: &Root, device: &str) -> usize {
    let is_built_in = root.path(device).canonicalize().is_ok_and(|path| path.ends_with("0000:00:02.0"));
    let card = root.numbered(&format!("{device}/drm"), "card").pop().filter(|_| !is_built_in);
    let groups = card.map_or(0, |card| root.numbered(&format!("{device}/drm/card{card}/gt"), "gt").len());
    root.numbered(device, "tile").len().max(groups).max(1)
}

fn near_cpus(root: &Root, pci_device: &str) -> CpuSet {
    root.mask(&format!("{pci_device}/local_cpus"))
        .or_else(|| root.parsed(&format!("{pci_device}/local_cpulist")))
        .unwrap_or_default()
}

/// `access` obeys a device cgroup, and unlike `open` it does not wake the GPU, which can take
/// seconds. A copy of a machine that has no `dev` folder says nothing against any device.
fn usable(root: &Root, device: &str) -> bool {
    access(&root.path(device), AccessFlags::R_OK | AccessFlags::W_OK).is_ok() || !root.path("/dev").exists()
}
