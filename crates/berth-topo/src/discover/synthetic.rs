//! hwloc's synthetic form, such as `pack:2 numa:2 core:8 pu:2`, also as `lstopo --of synthetic` writes it.

use crate::topology::Parts;
use crate::{Cpu, CpuSet, NodeId, NumaNode, Size, Topology};

/// The most that any Linux kernel can be built for.
const MAX_CPUS: usize = 8192;
/// What hwloc gives a node that states no memory.
const DEFAULT_NODE_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Package,
    Numa,
    Cache,
    Core,
    Cpu,
    Other,
}

struct Level<'a> {
    kind: Kind,
    /// How many objects of this level the whole machine has.
    total: usize,
    attributes: &'a str,
}

impl Level<'_> {
    fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.split_whitespace().find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    }
}

pub(super) fn read(text: &str) -> Result<Topology, String> {
    let mut levels = levels(text)?;
    if !levels.iter().any(|level| level.kind == Kind::Numa) {
        levels.insert(0, Level { kind: Kind::Numa, total: 1, attributes: "" });
    }
    let last =
        levels.iter().rfind(|level| level.kind != Kind::Numa).or(levels.last()).ok_or("it is empty")?;
    let count = levels.iter().map(|level| level.total).max().unwrap_or(1);
    let cpus: Vec<Cpu> = match last.kind {
        Kind::Cpu => indexes(last)?.into_iter().map(Cpu).collect(),
        _ => (0..count as u16).map(Cpu).collect(),
    };
    if cpus.len() != count {
        return Err("`pu` must be the last level".into());
    }
    let mut parts = Parts { cpus: cpus.iter().copied().collect(), ..Parts::default() };
    for level in &levels {
        let objects = cpus.chunks(count / level.total).map(|chunk| chunk.iter().copied().collect::<CpuSet>());
        match level.kind {
            Kind::Package => parts.packages.extend(indexes(level)?.into_iter().map(u32::from).zip(objects)),
            Kind::Cache => parts.caches.extend(objects),
            Kind::Core => parts.cores.extend(objects),
            Kind::Numa => {
                let (memory_bytes, first) = (memory_bytes(level)?, parts.nodes.len() as u16);
                parts.nodes.extend(indexes(level)?.into_iter().zip(objects).map(|(id, cpus)| NumaNode {
                    id: NodeId(first.saturating_add(id)),
                    cpus,
                    memory_bytes,
                    allowed: true,
                }));
            }
            Kind::Cpu | Kind::Other => {}
        }
    }
    Ok(Topology::assemble(parts))
}

fn levels(text: &str) -> Result<Vec<Level<'_>>, String> {
    let mut depth = 0;
    let words = text.split(|c: char| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c.is_whitespace() && depth == 0
    });
    let mut levels = Vec::new();
    let mut total = 1usize;
    for word in words.filter(|word| !word.is_empty()) {
        // `[numa]` attaches one node to each object of the level before.
        let attached = word.strip_prefix('[').and_then(|inner| inner.strip_suffix(']'));
        let (head, attributes) = match attached.unwrap_or(word).split_once('(') {
            Some((head, rest)) => (head, rest.strip_suffix(')').ok_or(format!("`{word}` lacks a `)`"))?),
            None => (attached.unwrap_or(word), ""),
        };
        let (name, count) = match attached {
            Some(_) => (head, "1"),
            None => head.split_once(':').ok_or(format!("`{word}` is not TYPE:COUNT"))?,
        };
        let count =
            count.parse().ok().filter(|count| *count > 0).ok_or(format!("`{word}` has no count above 0"))?;
        total = total.saturating_mul(count);
        if total > MAX_CPUS {
            return Err(format!("it has more than {MAX_CPUS} CPUs"));
        }
        levels.push(Level { kind: kind(name)?, total, attributes });
    }
    if levels.is_empty() { Err("it is empty".into()) } else { Ok(levels) }
}

/// As in hwloc, a type's name may be cut short.
fn kind(name: &str) -> Result<Kind, String> {
    let lower = name.to_ascii_lowercase();
    if let [b'l', b'1'..=b'5', ..] = lower.as_bytes() {
        return Ok(Kind::Cache);
    }
    let kinds = [
        ("package", Kind::Package),
        ("socket", Kind::Package),
        ("numanode", Kind::Numa),
        ("node", Kind::Numa),
        ("core", Kind::Core),
        ("pu", Kind::Cpu),
        ("die", Kind::Other),
        ("group", Kind::Other),
        ("machine", Kind::Other),
    ];
    let known = kinds.iter().find(|(full, _)| lower.len() >= 2 && full.starts_with(&lower));
    known.map(|(_, kind)| *kind).ok_or(format!("`{name}` is not one of pack, numa, l3, core and pu"))
}

fn memory_bytes(level: &Level) -> Result<u64, String> {
    match level.attribute("memory") {
        Some(size) => size.parse().or_else(|_| size.parse().map(|Size(bytes)| bytes)),
        None => Ok(DEFAULT_NODE_BYTES),
    }
}

/// The OS numbers of a level's objects: a list, or nested loops of the form `STEP*COUNT:…`.
fn indexes(level: &Level) -> Result<Vec<u16>, String> {
    let positions = 0..level.total as u16;
    let Some(text) = level.attribute("indexes") else { return Ok(positions.collect()) };
    let interleaved = |position: u16| {
        let (mut index, mut weight) = (0u16, 1u16);
        for part in text.split(':') {
            let (step, count) = part.split_once('*')?;
            let (step, count): (u16, u16) = (step.parse().ok()?, count.parse().ok()?);
            index =
                index.checked_add(position.checked_div(step)?.checked_rem(count)?.checked_mul(weight)?)?;
            weight = weight.checked_mul(count)?;
        }
        Some(index)
    };
    let indexes: Option<Vec<u16>> = match text.contains('*') {
        true => positions.map(interleaved).collect(),
        false => text.split(',').map(|index| index.parse().ok()).collect(),
    };
    let distinct = |indexes: &[u16]| indexes.iter().copied().map(Cpu).collect::<CpuSet>().len();
    indexes
        .filter(|indexes| indexes.len() == level.total && distinct(indexes) == level.total)
        .ok_or(format!("`indexes={text}` does not give {} different numbers", level.total))
}
