//! A node's CPUs in three classes: assigned to a task, managed but free, and not managed.

use std::collections::BTreeMap;

use berth_core::watch::{Focus, GpuUse, Sample, Share, TaskUse, Totals};
use berth_topo::{Cpu, CpuSet, Size};
use serde_json::{Value, json};

use super::{Table, amount, findings, safe};
use crate::error::Result;
use berth_client::json::cpu_numbers;

pub struct Classes<'a> {
    pub sample: &'a Sample,
    /// Those in focus that were running at the sample's end.
    pub tasks: Vec<&'a TaskUse>,
    pub assigned: CpuSet,
    /// Assigned to tasks that are not in focus.
    pub of_others: CpuSet,
    pub free: CpuSet,
    pub unmanaged: CpuSet,
    pub totals: Totals,
    percents: BTreeMap<Cpu, u8>,
}

/// As in "3.9 of 4".
pub fn share(Share { held, used }: Share) -> String {
    format!("{} of {}", if used < 100.0 { format!("{used:.1}") } else { amount(used) }, amount(held))
}

pub fn percent(ratio: Option<f32>) -> String {
    ratio.map(|ratio| format!("{:.0}%", ratio * 100.0)).unwrap_or_default()
}

pub fn gpu_memory(gpu: &GpuUse) -> String {
    gpu.memory_bytes.map(|(used, all)| format!("{} of {}", Size(used), Size(all))).unwrap_or_default()
}

/// Its findings, in a word each.
pub fn remarks(task: &TaskUse) -> String {
    let findings = task.findings.iter().map(|kind| findings::label(*kind));
    findings.collect::<Vec<_>>().join(", ")
}

impl<'a> Classes<'a> {
    pub fn new(sample: &'a Sample, managed: &CpuSet, focus: Option<Focus>) -> Self {
        let running = || sample.tasks.iter().filter(|task| !task.is_over);
        let tasks: Vec<_> = running().filter(|task| focus.is_none_or(|focus| focus.includes(task))).collect();
        let assigned = match focus {
            Some(_) => tasks.iter().flat_map(|task| task.cpus.iter()).collect(),
            None => sample.assigned.clone(),
        };
        let percents = sample.loads.iter().flat_map(|loads| sample.node.iter().zip(loads.iter().copied()));
        Self {
            of_others: sample.assigned.difference(&assigned),
            free: managed.difference(&sample.assigned),
            unmanaged: sample.node.difference(managed),
            totals: sample.point(focus).totals,
            percents: percents.collect(),
            sample,
            tasks,
            assigned,
        }
    }

    /// Nothing on a machine that is only described.
    pub fn percent(&self, cpu: Cpu) -> Option<u8> {
        self.percents.get(&cpu).copied()
    }

    /// The mean, from 0 to 1.
    pub fn load(&self, cpus: &CpuSet) -> Option<f32> {
        let percents: Vec<f32> = cpus.iter().filter_map(|cpu| self.percent(cpu)).map(f32::from).collect();
        (!percents.is_empty()).then(|| percents.iter().sum::<f32>() / percents.len() as f32 / 100.0)
    }

    pub fn holders(&self, gpu: &GpuUse) -> impl Iterator<Item = &TaskUse> {
        let tasks = self.sample.tasks.iter();
        tasks.filter(|task| !task.is_over && task.gpus.contains(&gpu.token)).collect::<Vec<_>>().into_iter()
    }

    fn named(&self) -> [(&'static str, &CpuSet); 3] {
        [("assigned", &self.assigned), ("free", &self.free), ("unmanaged", &self.unmanaged)]
    }

    pub fn object(&self) -> Value {
        // A float of 32 bits would be printed with digits that mean nothing.
        let rounded = |figure: f32| (f64::from(figure) * 1e3).round() / 1e3;
        let class = |cpus: &CpuSet| json!({"cpus": cpu_numbers(cpus), "load": self.load(cpus).map(rounded)});
        let mut object = Value::from_iter(self.named().map(|(name, cpus)| (name, class(cpus))));
        let task = |task: &&TaskUse| {
            json!({
                "job": task.job.0,
                "task": task.number,
                "cpus": cpu_numbers(&task.cpus),
                "gpus": super::ranks::tokens(&task.gpus),
                "cores_held": rounded(task.cores.held),
                "cores_used": rounded(task.cores.used),
                "threads": task.threads,
                "memory_bytes": task.memory_bytes,
                "findings": Value::from_iter(task.findings.iter().map(|kind| kind.name())),
            })
        };
        let gpu = |gpu: &GpuUse| {
            json!({
                "id": gpu.token.0,
                "load": gpu.percent.map(|percent| f64::from(percent) / 100.0),
                "memory_used_bytes": gpu.memory_bytes.map(|(used, _)| used),
                "memory_bytes": gpu.memory_bytes.map(|(_, all)| all),
            })
        };
        object["tasks"] = self.tasks.iter().map(task).collect();
        object["gpus"] = self.sample.gpus.iter().map(gpu).collect();
        object
    }

    pub fn print(&self) -> Result<()> {
        let id = |task: &TaskUse| format!("{}.{}", task.job, task.number);
        let class = |(name, cpus): (&str, &CpuSet)| {
            vec![name.into(), cpus.len().to_string(), percent(self.load(cpus)), cpus.to_string()]
        };
        let task = |task: &&TaskUse| {
            let (threads, memory) = (task.threads.to_string(), Size(task.memory_bytes).to_string());
            vec![id(task), task.cpus.to_string(), share(task.cores), threads, memory, remarks(task)]
        };
        let gpu = |gpu: &GpuUse| {
            let load = percent(gpu.percent.map(|percent| f32::from(percent) / 100.0));
            let holders = self.holders(gpu).map(id).collect::<Vec<_>>().join(",");
            vec![safe(&gpu.token.0), load, gpu_memory(gpu), holders]
        };
        let tables: [(&[&str], Vec<_>); 3] = [
            (&["CLASS", "COUNT", "LOAD", "CPUS"], self.named().map(class).into()),
            (
                &["TASK", "CPUS", "CORES BUSY", "THREADS", "MEMORY", "FINDINGS"],
                self.tasks.iter().map(task).collect(),
            ),
            (&["GPU", "LOAD", "MEMORY", "TASKS"], self.sample.gpus.iter().map(gpu).collect()),
        ];
        let mut filled = tables.into_iter().filter(|(_, rows)| !rows.is_empty());
        filled
            .try_for_each(|(headings, rows)| super::print("").and_then(|()| Table::new(headings).print(rows)))
    }
}
