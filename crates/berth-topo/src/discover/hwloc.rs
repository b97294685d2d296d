//! hwloc's XML, versions 1 to 3, as `lstopo machine.xml` writes it.

use roxmltree::{Document, Node, ParsingOptions};

use crate::gpu::Device;
use crate::topology::Parts;
use crate::{Cpu, CpuSet, NodeId, NumaNode, Topology, Vendor};

pub(super) fn read(xml: &str) -> Result<(Topology, Vec<Device>), String> {
    let options = ParsingOptions { allow_dtd: true, ..ParsingOptions::default() };
    let document = Document::parse_with_options(xml, options).map_err(|error| error.to_string())?;
    let root = document.root_element();
    let version = root.attribute("version").unwrap_or("1");
    if !matches!(version.split('.').next(), Some("1" | "2" | "3")) {
        return Err(format!("it is of version {version}, and Berth reads versions 1 to 3"));
    }
    let machine = root.children().find(|node| node.has_tag_name("object")).ok_or("it has no <object>")?;
    let allowed_nodes = set(machine, "allowed_nodeset")?;

    let mut parts = Parts::default();
    let mut cards = Vec::new();
    for object in machine.descendants().filter(|node| node.has_tag_name("object")) {
        let cpus = set(object, "cpuset")?.unwrap_or_default();
        match object.attribute("type").unwrap_or_default() {
            "PU" => parts.cpus.extend(cpus.iter()),
            "Core" => parts.cores.push(cpus),
            "Package" | "Socket" => {
                let id = number(object, "os_index").unwrap_or(parts.packages.len() as u32);
                parts.packages.entry(id).or_default().extend(cpus.iter());
            }
            "NUMANode" => {
                let id = number(object, "os_index").unwrap_or(parts.nodes.len() as u16);
                let allowed = allowed_nodes.as_ref().is_none_or(|nodes| nodes.contains(Cpu(id)));
                let memory_bytes = number(object, "local_memory").unwrap_or(0);
                parts.nodes.push(NumaNode { id: NodeId(id), cpus, memory_bytes, allowed });
            }
            "PCIDev" => cards.extend(gpu_vendor(object).map(|vendor| (vendor, object))),
            kind if kind.ends_with("Cache") && kind != "MemCache" => parts.caches.push(cpus),
            _ => {}
        }
    }
    if parts.cpus.is_empty() {
        return Err("it lists no CPUs".into());
    }
    if parts.nodes.is_empty() {
        // Version 1 has no node on a machine without NUMA.
        let memory_bytes = number(machine, "local_memory").unwrap_or(0);
        parts.nodes.push(NumaNode { id: NodeId(0), cpus: parts.cpus.clone(), memory_bytes, allowed: true });
    }
    let mut topology = Topology::assemble(parts);
    if let Some(allowed) = set(machine, "allowed_cpuset")? {
        topology.allowed = topology.allowed.intersection(&allowed);
    }
    Ok((topology, devices(cards)))
}

fn number<T: std::str::FromStr>(object: Node, attribute: &str) -> Option<T> {
    object.attribute(attribute)?.parse().ok()
}

fn set(object: Node, attribute: &str) -> Result<Option<CpuSet>, String> {
    // `0xf...f` stands for an infinite set, which restricts nothing.
    let Some(mask) = object.attribute(attribute).filter(|mask| !mask.starts_with("0xf...f")) else {
        return Ok(None);
    };
    let position = || object.document().text_pos_at(object.range().start);
    CpuSet::from_hex_mask(mask).map(Some).ok_or_else(|| format!("bad {attribute} at {}", position()))
}

/// `pci_type` reads `CLASS [VENDOR:DEVICE] …`. Classes 03 and 12 are displays and accelerators.
fn gpu_vendor(card: Node) -> Option<Vendor> {
    let (class, rest) = card.attribute("pci_type")?.split_once(" [")?;
    let vendor = Vendor::from_pci_id(rest.get(..4)?)?;
    (class.starts_with("03") || (class.starts_with("12") && vendor == Vendor::Amd)).then_some(vendor)
}

fn devices(mut cards: Vec<(Vendor, Node)>) -> Vec<Device> {
    cards.sort_by_key(|(vendor, card)| (*vendor, card.attribute("pci_busid")));
    let mut devices = Vec::new();
    for same_vendor in cards.chunk_by(|a, b| a.0 == b.0) {
        // ROCm's numbers are not in bus order; hwloc records them as the names `rsmiN`.
        let rocm_number = |card: Node| {
            card.descendants()
                .find_map(|node| node.attribute("name")?.strip_prefix("rsmi")?.parse::<usize>().ok())
        };
        let numbered = same_vendor.iter().any(|(_, card)| rocm_number(*card).is_some());
        for (position, &(vendor, card)) in same_vendor.iter().enumerate() {
            let Some(index) = (if numbered { rocm_number(card) } else { Some(position) }) else { continue };
            let uuid = card.descendants().find_map(|info| {
                match (info.attribute("name")?, info.attribute("value")?) {
                    ("NVIDIAUUID", uuid) => Some(uuid.to_owned()),
                    ("AMDUUID", uuid) => Some(format!("GPU-{uuid:0>16}")),
                    _ => None,
                }
            });
            let near_cpus =
                card.ancestors().find_map(|holder| set(holder, "cpuset").ok()?).unwrap_or_default();
            // A tile is named as in `ze2.1`.
            let is_tile = |node: &Node| {
                node.attribute("name").is_some_and(|name| name.starts_with("ze") && name.contains('.'))
            };
            let tiles = card.descendants().filter(is_tile).count().max(1);
            devices.push(Device { vendor, index, uuid, near_cpus, tiles });
        }
    }
    devices
}
