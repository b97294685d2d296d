//! Reads and checks an R document. Unknown keys are skipped: the RFC keeps them for extensions.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::field::Field;
use super::{HIGHEST_CORE_OR_GPU, IdSet, MICROSECONDS_PER_SECOND, Node, ResourceSet};
use crate::hosts::{self, MOST_HOSTS};

/// RFC 20 bars these from the names of properties.
const NOT_IN_PROPERTY_NAMES: [char; 9] = ['!', '&', '\'', '"', '^', '`', '|', '(', ')'];

/// The start of the year 9999. It keeps sums of times from overflowing, and catches milliseconds.
const LATEST_UNIX_SECONDS: f64 = 253_370_764_800.0;

pub(super) fn resource_set(text: &str) -> Result<ResourceSet, String> {
    let document = serde_json::from_str(text).map_err(|error| format!("not valid JSON: {error}"))?;
    let root = Field::root(&document);
    let version = root.required("version")?;
    if version.number() != Ok(1.0) {
        return Err(version.expected("the number 1"));
    }
    if let Some(scheduling) = root.optional("scheduling")? {
        scheduling.object()?;
    }
    let execution = root.required("execution")?;
    let nodes = nodes(&execution)?;
    if let Some(slots) = execution.optional("nslots")?
        && !slots.number().is_ok_and(|count| count >= 1.0 && count.fract() == 0.0)
    {
        return Err(slots.expected("a whole number above 0"));
    }
    if let Some(properties) = execution.optional("properties")? {
        check_properties(&properties)?;
    }
    let (start, expiration) = (time(&execution, "starttime")?, time(&execution, "expiration")?);
    ResourceSet::new(nodes, start, expiration).map_err(|why| execution.error(why))
}

fn nodes(execution: &Field) -> Result<Vec<Node>, String> {
    let mut by_rank = BTreeMap::new();
    for (index, entry) in execution.required("R_lite")?.items()?.enumerate() {
        let (rank_field, children) = (entry.required("rank")?, entry.required("children")?);
        let ranks = idset(&rank_field, u32::MAX)?;
        let cores = idset(&children.required("core")?, HIGHEST_CORE_OR_GPU)?;
        let gpus = children.optional("gpu")?.map(|gpus| idset(&gpus, HIGHEST_CORE_OR_GPU));
        let gpus = gpus.transpose()?.unwrap_or_default();
        if ranks.count() > (MOST_HOSTS - by_rank.len()) as u64 {
            return Err(rank_field.error(format!("brings the set to more than {MOST_HOSTS} ranks")));
        }
        for rank in ranks.iter() {
            if let Some((other, ..)) = by_rank.insert(rank, (index, cores.clone(), gpus.clone())) {
                return Err(rank_field.error(format!("rank {rank} is also in R_lite[{other}]")));
            }
        }
    }

    let nodelist = execution.required("nodelist")?;
    let mut names = Vec::new();
    for list in nodelist.items()? {
        hosts::append_strictly(&mut names, list.text()?).map_err(|why| list.error(why))?;
    }
    if names.len() != by_rank.len() {
        let (ranks, hosts) = (by_rank.len(), names.len());
        return Err(nodelist.error(format!("needs one host for each rank, {ranks} in all, but has {hosts}")));
    }
    let node = |((rank, (_, cores, gpus)), host)| Node { rank, host, cores, gpus };
    Ok(by_rank.into_iter().zip(names).map(node).collect())
}

fn idset(field: &Field, highest_id: u32) -> Result<IdSet, String> {
    IdSet::parse(field.text()?, highest_id).map_err(|why| field.error(why))
}

fn check_properties(properties: &Field) -> Result<(), String> {
    for name in properties.object()?.keys() {
        let ranks = properties.required(name)?;
        if let Some(barred) = name.matches(NOT_IN_PROPERTY_NAMES).next() {
            return Err(ranks.error(format!("a property's name may not contain {barred}")));
        }
        idset(&ranks, u32::MAX)?;
    }
    Ok(())
}

/// Flux writes 0 for a time that is not set.
fn time(execution: &Field, key: &str) -> Result<Option<SystemTime>, String> {
    let Some(field) = execution.optional(key)? else { return Ok(None) };
    let seconds = field.number()?;
    if !(0.0..=LATEST_UNIX_SECONDS).contains(&seconds) {
        return Err(field.expected("Unix seconds between the years 1970 and 9999"));
    }
    let microseconds = (seconds * MICROSECONDS_PER_SECOND).round() as u64;
    Ok((microseconds > 0).then(|| UNIX_EPOCH + Duration::from_micros(microseconds)))
}
