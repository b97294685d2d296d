//! The use of each GPU. Where it cannot be read, as for Intel's and for MIG slices, it is left out.

use std::path::{Path, PathBuf};

use berth_core::watch::GpuUse;
use berth_topo::{GpuToken, Machine, Vendor, discover};
use nvml_wrapper::Nvml;

enum Source {
    /// By NVML's index.
    Nvidia(u32),
    /// The device's folder in sysfs.
    Amd(PathBuf),
}

pub struct GpuMeter {
    nvml: Option<Nvml>,
    gpus: Vec<(GpuToken, Option<Source>)>,
}

impl GpuMeter {
    /// NVIDIA's library is loaded only where there are such GPUs to hand out.
    pub fn new(machine: &Machine) -> Self {
        let gpus = &machine.topology.gpus;
        let vendor = gpus.vendor.filter(|_| !machine.described && !gpus.devices.is_empty());
        let nvml = (vendor == Some(Vendor::Nvidia)).then(|| Nvml::init().ok()).flatten();
        let source = |token: &GpuToken| match vendor? {
            Vendor::Nvidia => nvml_index(nvml.as_ref()?, token).map(Source::Nvidia),
            Vendor::Amd => discover::amd_folder(Path::new("/"), token).map(Source::Amd),
            Vendor::Intel => None,
        };
        let gpus = gpus.devices.iter().map(|gpu| (gpu.token.clone(), source(&gpu.token))).collect();
        Self { nvml, gpus }
    }

    pub fn read(&self) -> Vec<GpuUse> {
        let read = |(token, source): &(GpuToken, Option<Source>)| {
            let figures = match source {
                Some(Source::Nvidia(index)) => self.nvml.as_ref().and_then(|nvml| nvidia(nvml, *index)),
                Some(Source::Amd(folder)) => Some(amd(folder)),
                None => None,
            };
            let (percent, memory_bytes) = figures.unwrap_or_default();
            GpuUse {
                token: token.clone(),
                percent: percent.map(|percent| percent.min(100) as u8),
                memory_bytes,
            }
        };
        self.gpus.iter().map(read).collect()
    }
}

/// Without the persistence daemon, NVIDIA's device files are made when its library is first loaded.
pub fn wake_nvidia_driver() {
    if discover::nvidia_files_are_missing(Path::new("/")) {
        let _ = Nvml::init().and_then(|nvml| {
            (0..nvml.device_count()?).try_for_each(|index| nvml.device_by_index(index).map(drop))
        });
    }
}

type Figures = (Option<u64>, Option<(u64, u64)>);

/// A token is an index, or the start of a UUID.
fn nvml_index(nvml: &Nvml, GpuToken(token): &GpuToken) -> Option<u32> {
    let has_it = |index: &u32| {
        nvml.device_by_index(*index)
            .and_then(|device| device.uuid())
            .is_ok_and(|uuid| uuid.starts_with(token))
    };
    token.parse().ok().or_else(|| (0..nvml.device_count().ok()?).find(has_it))
}

fn nvidia(nvml: &Nvml, index: u32) -> Option<Figures> {
    let device = nvml.device_by_index(index).ok()?;
    Some((
        device.utilization_rates().ok().map(|rates| rates.gpu.into()),
        device.memory_info().ok().map(|memory| (memory.used, memory.total)),
    ))
}

fn amd(folder: &Path) -> Figures {
    let number = |file: &str| std::fs::read_to_string(folder.join(file)).ok()?.trim().parse().ok();
    (number("gpu_busy_percent"), number("mem_info_vram_used").zip(number("mem_info_vram_total")))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::task::GpuTime;

    /// Two AMD GPUs, 97 % and 3 % busy.
    fn amd_sysfs() -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        // The first node is a CPU, and the render nodes are in another order than the GPUs.
        for (node, (simds, minor, busy)) in
            [(0, 0, "0"), (440, 130, "97\n"), (440, 128, "3\n")].iter().enumerate()
        {
            write(
                format!("sys/devices/virtual/kfd/kfd/topology/nodes/{node}/properties"),
                &format!("simd_count {simds}\ndrm_render_minor {minor}\nunique_id {node}\n"),
            );
            write(format!("sys/class/drm/renderD{minor}/device/gpu_busy_percent"), busy);
        }
        write("sys/class/drm/renderD130/device/mem_info_vram_used".into(), "5\n");
        write("sys/class/drm/renderD130/device/mem_info_vram_total".into(), "64\n");
        root
    }

    #[test]
    fn an_amd_gpu_is_read_from_the_folder_of_its_render_node() {
        let root = amd_sysfs();
        let read =
            |token: &str| discover::amd_folder(root.path(), &GpuToken(token.into())).map(|at| amd(&at));
        assert_eq!(read("0"), Some((Some(97), Some((5, 64)))));
        assert_eq!(read("GPU-0000000000000002"), Some((Some(3), None)));
        assert_eq!(read("2"), None);
    }

    #[test]
    fn a_tasks_gpu_time_is_its_share_of_the_load_over_time() {
        let (root, tokens) = (amd_sysfs(), ["0", "1", "2"].map(|token| GpuToken(token.into())));
        let gpu =
            |token: &GpuToken| (token.clone(), discover::amd_folder(root.path(), token).map(Source::Amd));
        let meter = GpuMeter { nvml: None, gpus: tokens.iter().map(gpu).collect() };
        let tasks = [(1.0, 0..1), (0.25, 0..1), (2.0, 0..2), (2.0, 1..3)]
            .map(|(held, own)| (GpuTime::default(), held, &tokens[own]));
        let busy_us = || tasks.each_ref().map(|(time, ..)| time.busy_us(10_000_000));
        assert_eq!(busy_us(), [None; 4]);
        // The first GPU's mean is 40 %; its unreadable seconds do not count.
        for (seconds, load) in [(1, "97"), (2, "N/A"), (3, "21")] {
            std::fs::write(root.path().join("sys/class/drm/renderD130/device/gpu_busy_percent"), load)
                .unwrap();
            for (time, held, own) in &tasks {
                time.add(Duration::from_secs(seconds), *held, own, &meter.read());
            }
        }
        assert_eq!(busy_us(), [Some(4_000_000), Some(1_000_000), Some(4_300_000), None]);
    }
}
