//! What a Slurm job was granted. A heterogeneous job has several parts, and any other has one.

use std::collections::BTreeMap;

use super::is_inside_step;
use crate::query::{Query, unreadable};
use crate::variables::Variables;
use crate::{Allocation, Grant, expand_hosts};

pub(super) struct Part {
    /// Its number, in a heterogeneous job.
    pub group: Option<u32>,
    pub nodes: Vec<String>,
}

impl Part {
    fn variable<'a>(&self, variables: &'a Variables, name: &str) -> Option<&'a str> {
        variables.get(&self.group.map_or_else(|| name.into(), |group| format!("{name}_HET_GROUP_{group}")))
    }

    /// The GPUs on each of its nodes, in their order. No variable says this.
    pub fn gpus(&self, job: &Allocation, query: &Query) -> Result<Vec<u64>, String> {
        let id = self.variable(&job.variables, "SLURM_JOB_ID").unwrap_or(&job.id);
        let by_node = gpus_by_node(&query.run("scontrol", &["-d", "show", "job", id])?, id)?;
        Ok(self.nodes.iter().map(|node| by_node.get(node).copied().unwrap_or(0)).collect())
    }
}

pub(super) fn all(variables: &Variables) -> Result<Vec<Part>, String> {
    let list = |group| variables.get(&format!("SLURM_JOB_NODELIST_HET_GROUP_{group}"));
    let groups = (0..).map_while(|group| Some((Some(group), list(group)?)));
    let mut lists: Vec<_> = groups.collect();
    // `sbatch` in a heterogeneous job passes that job's variables on to the new one.
    if variables.get("SLURM_JOB_ID_HET_GROUP_0") != variables.get("SLURM_JOB_ID") || lists.is_empty() {
        let list = variables.first_of(&["SLURM_JOB_NODELIST", "SLURM_NODELIST"]);
        lists = vec![(None, list.ok_or("SLURM_JOB_NODELIST is not set")?)];
    }
    lists.into_iter().map(|(group, list)| Ok(Part { group, nodes: expand_hosts(list)? })).collect()
}

/// The one that this process runs in.
pub(super) fn own(variables: &Variables) -> Option<Part> {
    let (mut parts, here) = (all(variables).ok()?, variables.get("SLURMD_NODENAME"));
    let at = parts.iter().position(|part| part.nodes.iter().any(|node| Some(node.as_str()) == here));
    Some(parts.swap_remove(at.unwrap_or(0)))
}

pub(crate) fn own_group(variables: &Variables) -> Option<u32> {
    variables.get("SLURM_HET_SIZE")?;
    own(variables)?.group
}

pub(crate) fn hosts(job: &Allocation) -> Result<Vec<String>, String> {
    Ok(all(&job.variables)?.into_iter().flat_map(|part| part.nodes).collect())
}

pub(crate) fn grant(job: &Allocation, query: &Query) -> Option<Grant> {
    let parts = all(&job.variables).ok()?;
    let cpus = |part: &Part| sum_of_counts(part.variable(&job.variables, "SLURM_JOB_CPUS_PER_NODE")?);
    let gpus = |part: &Part| Some(part.gpus(job, query).ok()?.iter().sum::<u64>());
    Some(Grant { cpus: parts.iter().map(cpus).sum(), gpus: parts.iter().map(gpus).sum(), ..Grant::default() })
}

/// Where a step has several tasks on a node, it is not said how they share it.
pub(crate) fn grant_here(variables: &Variables) -> Option<Grant> {
    let number = |name| variables.get(name)?.parse().ok();
    let is_alone =
        !is_inside_step(variables) || number("SLURM_STEP_NUM_TASKS") == number("SLURM_STEP_NUM_NODES");
    is_alone.then(|| Grant {
        cpus: number("SLURM_CPUS_ON_NODE"),
        gpus: number("SLURM_GPUS_ON_NODE"),
        ..Grant::default()
    })
}

/// Of a list such as `72(x2),36`.
fn sum_of_counts(list: &str) -> Option<u64> {
    list.split(',').try_fold(0u64, |sum, item| {
        let (count, times) = item.trim_end_matches(')').split_once("(x").unwrap_or((item, "1"));
        sum.checked_add(count.parse::<u64>().ok()?.checked_mul(times.parse().ok()?)?)
    })
}

/// Reads lines such as `Nodes=n[1-2] CPU_IDs=0-7 Mem=64 GRES=gpu:a100:2(IDX:0,2),nic:1(IDX:0)`.
fn gpus_by_node(output: &str, id: &str) -> Result<BTreeMap<String, u64>, String> {
    let (mut by_node, mut is_ours) = (BTreeMap::new(), false);
    for line in output.lines().map(str::trim) {
        let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name));
        // The id of an array, or of a first part, lists the others too.
        if line.starts_with("JobId=") {
            is_ours = field("JobId=") == Some(id);
        }
        let Some(nodes) = field("Nodes=").filter(|_| is_ours && line.starts_with("Nodes=")) else { continue };
        let mut count = 0u64;
        for item in field("GRES=").unwrap_or_default().split(',').filter(|item| item.starts_with("gpu:")) {
            let number = item.split('(').next().and_then(|name| name.rsplit(':').next()?.parse().ok());
            count = count.saturating_add(number.ok_or_else(|| unreadable("scontrol", "the GPUs", item))?);
        }
        by_node.extend(expand_hosts(nodes)?.into_iter().map(|node| (node, count)));
    }
    if by_node.is_empty() { Err(unreadable("scontrol", "the job's nodes", output)) } else { Ok(by_node) }
}
