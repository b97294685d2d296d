//! What all of a worker's threads share that is not its state machine.

use std::io;
use std::path::PathBuf;

use berth_core::job::WorkerContext;
use berth_topo::{CpuSet, Machine, Topology};

use crate::interpreters::Interpreters;
use crate::launchers::Confinement;
use crate::prepare::setup::Setups;
use crate::process::cgroup::Cgroups;
use crate::process::inheritance::Limits;
use crate::process::oom::OomKills;
use crate::process::orphans::Orphans;
use crate::process::peak::OwnPeak;
use crate::process::spawn::Spawner;
use crate::scratch::Scratch;

pub struct Node {
    pub context: WorkerContext,
    pub topology: Topology,
    /// Where this program was when it started.
    pub own_path: PathBuf,
    /// Whether placements name this machine's CPUs.
    pub binds: bool,
    pub limits: Limits,
    pub confinement: Confinement,
    pub setups: Setups,
    pub scratch: Scratch,
    pub cgroups: Cgroups,
    pub spawner: Spawner,
    pub orphans: Orphans,
    pub interpreters: Interpreters,
    pub oom_kills: OomKills,
    pub own_peak: OwnPeak,
}

impl Node {
    /// `own_cpus` are those of this machine that unbound tasks may use.
    pub fn new(
        machine: &Machine,
        context: WorkerContext,
        cgroups: Cgroups,
        own_cpus: CpuSet,
    ) -> io::Result<Self> {
        let (own_path, limits) = (std::env::current_exe()?, Limits::own());
        berth_host::limits::raise_open_files();
        Ok(Self {
            topology: machine.topology.clone(),
            binds: !machine.described,
            confinement: Confinement::new(&context.environment, &own_path),
            interpreters: Interpreters::new(machine.cores().len()),
            spawner: Spawner::new(own_cpus)?,
            orphans: Orphans::adopt()?,
            oom_kills: OomKills::new(),
            own_peak: OwnPeak::default(),
            setups: Setups::default(),
            scratch: Scratch::default(),
            cgroups,
            context,
            own_path,
            limits,
        })
    }
}
