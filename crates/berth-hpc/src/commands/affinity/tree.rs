//! `--pid`: the ranks in a process tree.

use std::collections::{BTreeMap, HashSet};

use berth_topo::GPU_MASK_VARIABLES;
use berth_topo::affinity::Host;
use berth_worker::observe::{self, Process};
use nix::unistd::Pid;

use super::foreign::{self, Subject};
use super::launchers::{self, Launched};
use super::srun;
use crate::error::{Result, refuse};
use crate::show;

pub fn host(root: Pid) -> Result<Host> {
    let mut processes = family(vec![root]);
    let steps: Vec<Pid> = processes.iter().flat_map(srun::local_tasks).collect();
    processes.extend(family(steps));
    // A tree may hold both an srun and the daemon that starts its tasks.
    let mut seen = HashSet::new();
    processes.retain(|process| seen.insert(process.pid));

    let mut subjects = ranks(&processes);
    let has_ranks = !subjects.is_empty();
    if !has_ranks {
        subjects = by_mask(&processes);
    }
    let Some(host) = foreign::host(subjects)? else { refuse!("there is no process {root} on this host") };
    if !has_ranks {
        show::note(&format!(
            "found no launcher's ranks under pid {root} on this host; processes with equal masks count as one"
        ));
    }
    Ok(host)
}

/// Parents first, and without the process that is looking.
fn family(roots: Vec<Pid>) -> Vec<Process> {
    let pids = berth_host::procfs::with_descendants(roots.clone()).into_iter();
    pids.filter(|pid| *pid != Pid::this() || roots.contains(pid)).filter_map(Process::read).collect()
}

fn label(process: &Process) -> String {
    format!("pid {} ({})", process.pid, process.name)
}

/// Launch by launch. A rank that holds a launch of its own gives way to that launch's ranks.
fn ranks(processes: &[Process]) -> Vec<Subject> {
    let mut found: Vec<(Launched, Subject)> = Vec::new();
    for process in processes {
        let parent = Process::read(process.parent);
        let Some(launched) = launchers::launched(process, parent.as_ref()) else { continue };
        let subject = Subject {
            number: launched.rank,
            label: Some(label(process)),
            processes: family(vec![process.pid]).iter().map(|member| member.pid).collect(),
            starter_cpus: parent.map(|parent| parent.cpus),
        };
        found.push((launched, subject));
    }
    let firsts: HashSet<Pid> = found.iter().filter_map(|(_, rank)| rank.processes.first().copied()).collect();
    found.retain(|(_, rank)| !rank.processes.iter().skip(1).any(|pid| firsts.contains(pid)));
    found.sort_by_cached_key(|(launched, _)| (launched.launch_id.clone(), launched.rank));
    found.into_iter().map(|(_, subject)| subject).collect()
}

/// One for each pair of CPU and GPU masks, in the order of the tree.
fn by_mask(processes: &[Process]) -> Vec<Subject> {
    let starter = processes.first().and_then(|root| Process::read(root.parent));
    let masks_of = |process: &Process| {
        let gpus = GPU_MASK_VARIABLES.map(|name| process.variable(name).map(String::from));
        (observe::rank(&[process.pid], None).cpus, gpus)
    };
    let masks: Vec<_> = processes.iter().map(masks_of).collect();
    let mut groups: BTreeMap<Option<usize>, Vec<&Process>> = BTreeMap::new();
    for (process, mask) in processes.iter().zip(&masks) {
        groups.entry(masks.iter().position(|first| first == mask)).or_default().push(process);
    }
    let subject = |(number, group): (u32, Vec<&Process>)| Subject {
        number,
        label: Some(match group.len() - 1 {
            0 => label(group[0]),
            others => format!("{} and {others} more", label(group[0])),
        }),
        processes: group.iter().map(|process| process.pid).collect(),
        starter_cpus: starter.as_ref().map(|starter| starter.cpus.clone()),
    };
    (0..).zip(groups.into_values()).map(subject).collect()
}
