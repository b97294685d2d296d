//! GPUs, the masks that we inherit and the masks that tasks get.

use std::fmt;

use minicbor::{Decode, Encode};

use crate::CpuSet;

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";
const LEVEL_ZERO: &str = "ZE_AFFINITY_MASK";
/// Whether Level Zero counts cards (`COMPOSITE`) or, as by default, their tiles.
pub const HIERARCHY: &str = "ZE_FLAT_DEVICE_HIERARCHY";

/// Every variable by which some GPU runtime picks its devices.
pub const GPU_MASK_VARIABLES: [&str; 5] = [CUDA, ROCR, HIP, OPENCL, LEVEL_ZERO];

/// Level Zero reads an empty mask as "all", but skips an index that it does not have.
const NO_INTEL_GPU: &str = "9999";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Vendor {
    #[n(0)]
    Nvidia,
    #[n(1)]
    Amd,
    #[n(2)]
    Intel,
}

impl Vendor {
    pub fn name(self) -> &'static str {
        match self {
            Self::Nvidia => "nvidia",
            Self::Amd => "amd",
            Self::Intel => "intel",
        }
    }

    pub(crate) fn from_pci_id(id: &str) -> Option<Self> {
        match id.trim().trim_start_matches("0x") {
            "10de" => Some(Self::Nvidia),
            "1002" => Some(Self::Amd),
            "8086" => Some(Self::Intel),
            _ => None,
        }
    }

    pub fn mask_variable(self) -> &'static str {
        match self {
            Self::Nvidia => CUDA,
            Self::Amd => ROCR,
            Self::Intel => LEVEL_ZERO,
        }
    }
}

/// What names a GPU in its vendor's mask: an index, a UUID, a MIG slice or a tile. Opaque.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct GpuToken(#[n(0)] pub String);

impl fmt::Display for GpuToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl GpuToken {
    /// For formats that have only numbers: its own, or else its position among `all`.
    pub fn number(&self, all: &[Self]) -> Option<u32> {
        let are_numbers = all.iter().all(|token| token.0.parse::<u32>().is_ok());
        if are_numbers {
            self.0.parse().ok()
        } else {
            Some(all.iter().position(|token| token == self)? as u32)
        }
    }

    pub fn comma_list(tokens: &[Self]) -> String {
        tokens.iter().map(|token| token.0.as_str()).collect::<Vec<_>>().join(",")
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Gpu {
    #[n(0)]
    pub token: GpuToken,
    /// Empty when nothing says where it is.
    #[n(1)]
    pub near_cpus: CpuSet,
}

/// The GPUs that may be handed out. They are of one vendor, since a task gets one mask.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Gpus {
    /// Known also when a mask hides every device.
    #[n(0)]
    pub vendor: Option<Vendor>,
    #[n(1)]
    pub devices: Vec<Gpu>,
    /// Whether the tokens come from a mask that we inherited, and not from our own counting.
    #[n(2)]
    pub inherited: bool,
}

/// A usable GPU, as discovery found it.
#[derive(Clone)]
pub(crate) struct Device {
    pub vendor: Vendor,
    /// The number by which its runtime knows it.
    pub index: usize,
    pub uuid: Option<String>,
    pub near_cpus: CpuSet,
    /// Of an Intel card, or else 1.
    pub tiles: usize,
}

impl Gpus {
    /// Applies the inherited masks to the devices found. A mask is trusted over discovery: a
    /// container or a device cgroup can make the files say too much or too little.
    pub(crate) fn select(mut found: Vec<Device>, variable: &dyn Fn(&str) -> Option<String>) -> Self {
        let seen = found.iter().map(|device| device.vendor).min();
        // Intel's is often just the display chip beside a card whose driver we cannot see.
        let vendor = seen.filter(|vendor| *vendor != Vendor::Intel).or(vendor_of_masks(variable)).or(seen);
        let Some(vendor) = vendor else { return Self::default() };
        found.retain(|device| device.vendor == vendor);
        found.sort_by_key(|device| device.index);

        let mask = inherited_tokens(vendor, variable);
        let inherited = mask.is_some();
        // A token such as `1.0` is a tile of a card, whatever the variable says.
        let names_cards = mask.iter().flatten().any(|token| token.contains('.'))
            || variable(HIERARCHY).is_some_and(|mode| mode == "COMPOSITE");
        if vendor == Vendor::Intel && !names_cards {
            let tiles = found.iter().flat_map(|card| std::iter::repeat_n(card, card.tiles));
            found = tiles.enumerate().map(|(index, card)| Device { index, ..card.clone() }).collect();
        }
        let tokens = mask.unwrap_or_else(|| found.iter().map(|device| device.index.to_string()).collect());
        let devices = tokens.into_iter().map(|token| {
            let device = found.iter().find(|device| names(&token, device));
            Gpu { near_cpus: device.map(|d| d.near_cpus.clone()).unwrap_or_default(), token: GpuToken(token) }
        });
        Self { vendor: Some(vendor), devices: devices.collect(), inherited }
    }

    /// The variable that shows a task exactly these GPUs. The other [`GPU_MASK_VARIABLES`] must be
    /// removed, because AMD's layers filter one after the other.
    pub fn mask(&self, tokens: &[GpuToken]) -> Option<(&'static str, String)> {
        let vendor = self.vendor?;
        let value = match tokens {
            [] if vendor == Vendor::Intel => NO_INTEL_GPU.to_owned(),
            _ => GpuToken::comma_list(tokens),
        };
        Some((vendor.mask_variable(), value))
    }

    /// Variables that make the runtime number devices as we did. Inherited indexes keep their meaning.
    pub fn numbering(&self) -> &'static [(&'static str, &'static str)] {
        match self.vendor {
            Some(Vendor::Nvidia) if !self.inherited => &[("CUDA_DEVICE_ORDER", "PCI_BUS_ID")],
            Some(Vendor::Intel) if !self.inherited => &[("ZE_ENABLE_PCI_ID_DEVICE_ORDER", "1")],
            _ => &[],
        }
    }
}

/// Slurm may set every vendor's mask to one value. CUDA's then serves for AMD too, as HIP obeys it.
fn vendor_of_masks(variable: &dyn Fn(&str) -> Option<String>) -> Option<Vendor> {
    let (cuda, rocr) = (variable(CUDA), variable(ROCR));
    if variable(HIP).is_some() || (rocr.is_some() && rocr != cuda) {
        Some(Vendor::Amd)
    } else if cuda.is_some() {
        Some(Vendor::Nvidia)
    } else {
        variable(LEVEL_ZERO).filter(|mask| !mask.is_empty()).map(|_| Vendor::Intel)
    }
}

fn inherited_tokens(vendor: Vendor, variable: &dyn Fn(&str) -> Option<String>) -> Option<Vec<String>> {
    match vendor {
        Vendor::Nvidia => variable(CUDA).map(|mask| tokens(&mask)),
        Vendor::Intel => match variable(LEVEL_ZERO)?.as_str() {
            "" | "default" => None,
            NO_INTEL_GPU => Some(Vec::new()),
            mask => Some(tokens(mask)),
        },
        Vendor::Amd => match (variable(ROCR), variable(HIP).or(variable(CUDA)).or(variable(OPENCL))) {
            // Equal values are a batch system naming the same GPUs twice, not a second filter.
            (Some(lower), Some(upper)) if lower != upper => {
                let lower = tokens(&lower);
                let pick = |token: &String| match token.parse::<usize>() {
                    Ok(index) => lower.get(index).cloned(),
                    Err(_) => lower.contains(token).then(|| token.clone()),
                };
                Some(tokens(&upper).iter().map_while(pick).collect())
            }
            (lower, upper) => lower.or(upper).map(|mask| tokens(&mask)),
        },
    }
}

/// Runtimes stop reading at the first entry that cannot be a device, such as `-1` or `NoDevFiles`.
/// HTCondor hides all GPUs with `10000`.
fn tokens(mask: &str) -> Vec<String> {
    let valid = |token: &&str| {
        (token.starts_with(|c: char| c.is_ascii_digit()) && *token != "10000")
            || token.starts_with("GPU-")
            || token.starts_with("MIG-")
    };
    let mut tokens: Vec<String> = Vec::new();
    for token in mask.split(',').map(str::trim).take_while(valid) {
        if !tokens.iter().any(|seen| seen == token) {
            tokens.push(token.to_owned());
        }
    }
    tokens
}

/// Whether a token means this device or a part of it.
pub(crate) fn names(token: &str, device: &Device) -> bool {
    let card = token.trim_start_matches("MIG-").split(['.', '/']).next().unwrap_or(token);
    card.parse() == Ok(device.index)
        || (card.starts_with("GPU-") && device.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(card)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(vendor: Vendor, count: usize, variables: &[(&str, &str)]) -> Gpus {
        let device = |index| Device {
            vendor,
            index,
            uuid: Some(format!("GPU-{index}abc")),
            near_cpus: index.to_string().parse().unwrap(),
            tiles: 2,
        };
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, v)| v.to_string());
        Gpus::select((0..count).map(device).collect(), &variable)
    }

    fn listed(gpus: &Gpus) -> String {
        gpus.devices
            .iter()
            .map(|gpu| format!("{}@{}", gpu.token, gpu.near_cpus))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn inherited_tokens_stay_as_they_are_and_keep_their_place() {
        let cuda = |mask| listed(&select(Vendor::Nvidia, 4, &[(CUDA, mask)]));
        assert_eq!(cuda("3,2"), "3@3 2@2");
        assert_eq!(cuda("GPU-2a,MIG-GPU-1abc/1/0,MIG-77"), "GPU-2a@2 MIG-GPU-1abc/1/0@1 MIG-77@");
        assert_eq!(cuda("0,2,-1,1"), "0@0 2@2");
        assert_eq!(cuda("1,1"), "1@1");
        assert_eq!(cuda("7"), "7@");
        assert_eq!(cuda(""), "");
        assert_eq!(cuda("NoDevFiles"), "");
        assert_eq!(cuda("10000"), "");
    }

    #[test]
    fn amd_masks_stack() {
        let amd = |variables| listed(&select(Vendor::Amd, 8, variables));
        assert_eq!(amd(&[(ROCR, "4,5")]), "4@4 5@5");
        assert_eq!(amd(&[(ROCR, "4,5"), (HIP, "1")]), "5@5");
        assert_eq!(amd(&[(ROCR, "4,5"), (CUDA, "1")]), "5@5");
        assert_eq!(amd(&[(ROCR, "4,5"), (CUDA, "4,5"), (OPENCL, "4,5")]), "4@4 5@5");
        assert_eq!(amd(&[(CUDA, "4,5")]), "4@4 5@5");
        assert_eq!(amd(&[(ROCR, "4,5"), (HIP, "")]), "");
    }

    #[test]
    fn without_devices_the_masks_name_the_vendor() {
        let vendor = |variables| select(Vendor::Nvidia, 0, variables).vendor;
        assert_eq!(vendor(&[]), None);
        assert_eq!(vendor(&[(CUDA, "0"), (ROCR, "0"), (LEVEL_ZERO, "0")]), Some(Vendor::Nvidia));
        assert_eq!(vendor(&[(ROCR, "0")]), Some(Vendor::Amd));
        assert_eq!(vendor(&[(LEVEL_ZERO, "0.1")]), Some(Vendor::Intel));
    }

    #[test]
    fn intel_tiles_lie_by_their_card_and_hiding_survives_nesting() {
        let gpus = select(Vendor::Intel, 2, &[(LEVEL_ZERO, "1.0,1.1")]);
        assert_eq!(listed(&gpus), "1.0@1 1.1@1");
        let (name, hidden) = gpus.mask(&[]).unwrap();
        assert_eq!(listed(&select(Vendor::Intel, 2, &[(name, &hidden)])), "");
    }

    #[test]
    fn intel_devices_are_tiles_unless_cards_are_asked_for() {
        let intel = |variables| listed(&select(Vendor::Intel, 2, variables));
        assert_eq!(intel(&[]), "0@0 1@0 2@1 3@1");
        assert_eq!(intel(&[(HIERARCHY, "COMBINED"), (LEVEL_ZERO, "1,2")]), "1@0 2@1");
        assert_eq!(intel(&[(HIERARCHY, "COMPOSITE")]), "0@0 1@1");
    }

    #[test]
    fn the_device_order_is_fixed_only_for_our_own_indexes() {
        assert_eq!(select(Vendor::Nvidia, 2, &[]).numbering(), [("CUDA_DEVICE_ORDER", "PCI_BUS_ID")]);
        assert_eq!(select(Vendor::Nvidia, 2, &[(CUDA, "1")]).numbering(), []);
    }
}
