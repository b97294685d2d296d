//! Who is bound where: the affinity map, and what differs from the plan.

mod compare;
mod entry;
mod fold;
mod header;
mod legend;
mod map;
mod notes;
mod text;
mod threads;

pub use self::text::escaped;

use minicbor::{Decode, Encode};

pub use self::compare::differences;
use crate::{CpuSet, GpuToken, Topology};

/// Room for `H0: ` and 16 characters of a map.
pub const MIN_COLUMNS: usize = 20;

/// The ranks on one host.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Host {
    #[n(0)]
    pub name: String,
    /// CPUs outside [`Topology::allowed`] are not ours.
    #[n(1)]
    pub topology: Topology,
    /// A rank's position is its local rank.
    #[n(2)]
    pub ranks: Vec<Rank>,
}

/// A rank of an MPI task, a whole task without ranks, or a process of somebody else's.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Rank {
    /// Among all ranks of its task.
    #[n(0)]
    pub number: u32,
    /// What else names it, such as `task 3.17` or `pid 4711 (lmp)`.
    #[n(1)]
    pub label: Option<String>,
    /// The masks of all its threads together.
    #[n(2)]
    pub cpus: CpuSet,
    #[n(3)]
    pub gpus: Vec<GpuToken>,
    /// Empty where nobody has looked.
    #[n(4)]
    pub threads: Vec<Thread>,
    /// What Berth gave it, if it is meant to be bound.
    #[n(5)]
    pub plan: Option<Planned>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Thread {
    #[n(0)]
    pub pid: u32,
    #[n(1)]
    pub tid: u32,
    #[n(2)]
    pub name: String,
    #[n(3)]
    pub cpus: CpuSet,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Planned {
    #[n(0)]
    pub cpus: CpuSet,
    #[n(1)]
    pub gpus: Vec<GpuToken>,
}

/// The map with its header and legend. No line is longer than `columns`, or than [`MIN_COLUMNS`]
/// if that is more.
pub fn render(hosts: &[Host], columns: usize) -> String {
    if hosts.is_empty() {
        return String::new();
    }
    let entries = fold::entries(hosts);
    let mut page = text::Page::new(columns);
    entries.iter().for_each(|entry| page.prose(&header::line(entry)));
    page.prose("");
    page.prose("Affinity per host:");
    entries.iter().flat_map(map::lines).for_each(|line| page.picture(&line));
    page.prose("");
    legend::lines(&entries).iter().for_each(|line| page.prose(line));
    page.finish()
}

/// Which threads may run where, with like ranks on one line. Empty if no thread was looked at.
pub fn render_threads(hosts: &[Host], columns: usize) -> String {
    notes::render(hosts, columns, |_, rank| threads::masks(rank).into_iter().collect())
}

/// The [`differences`] of all ranks, with like ranks on one line. Empty if there are none.
pub fn render_differences(hosts: &[Host], columns: usize) -> String {
    notes::render(hosts, columns, |host, rank| differences(rank, &host.topology))
}
