//! Each launcher's command line. The worker and `--dry-run` both use this.
//!
//! It is the rank's step that binds. A launcher is given the same masks where its flags can say
//! them in the kernel's numbers, and is otherwise told not to bind.

use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use berth_core::gang::{Layout, Member};
use berth_core::job::{Environment, Launcher, Program};
use berth_topo::{CpuSet, Placement};

use super::flags::{binding_flag, has_flag};
use super::{Chosen, rank_command, slurm};
use crate::failure::Failure;

/// Only for `mpirun` itself: a rank that inherits it refuses to start.
pub(crate) const OPEN_MPI_FOLDER: &str = "OMPI_MCA_orte_local_tmpdir_base";

/// Everything that a launcher's command is made from.
pub struct Wiring<'a> {
    pub chosen: &'a Chosen,
    pub layout: &'a Layout,
    pub program: &'a Program,
    /// Whether the placements are to be masks.
    pub binds: bool,
    pub key: u64,
    /// This program, under a path that every node has.
    pub berth: &'a Path,
    /// It has a line for each rank.
    pub hostfile: &'a Path,
}

#[derive(Default)]
pub struct LauncherCommand {
    pub argv: Vec<Vec<u8>>,
    pub variables: Environment,
    /// Picks the inherited variables that it must not see.
    pub hides: Option<fn(&[u8]) -> bool>,
    /// One that it inherits.
    pub descriptor: Option<RawFd>,
}

fn joined<T>(items: impl IntoIterator<Item = T>, separator: &str, text: impl Fn(T) -> String) -> String {
    items.into_iter().map(text).collect::<Vec<_>>().join(separator)
}

impl LauncherCommand {
    fn add<T: AsRef<[u8]>>(&mut self, words: impl IntoIterator<Item = T>) {
        self.argv.extend(words.into_iter().map(|word| word.as_ref().to_vec()));
    }

    fn set(&mut self, name: &str, value: impl AsRef<[u8]>) {
        self.variables.insert(name.into(), value.as_ref().to_vec());
    }
}

impl Wiring<'_> {
    /// The command that starts `argv` as every rank. `inherited` are the task's variables.
    pub fn command(&self, argv: Vec<Vec<u8>>, inherited: &Environment) -> Result<LauncherCommand, Failure> {
        let mut command =
            LauncherCommand { hides: Some(berth_batch::describes_slurm_tasks), ..LauncherCommand::default() };
        command.add([self.chosen.program.as_os_str().as_bytes()]);
        command.set("BERTH_HOSTFILE", self.hostfile());
        match self.chosen.launcher {
            Launcher::None | Launcher::Builtin => {
                return Ok(LauncherCommand { argv, ..LauncherCommand::default() });
            }
            Launcher::OpenMpi => self.open_mpi(&mut command, inherited),
            Launcher::Hydra => self.hydra(&mut command, inherited),
            Launcher::Srun => self.srun(&mut command),
            Launcher::Pals => self.pals(&mut command)?,
        }
        if matches!(self.chosen.launcher, Launcher::OpenMpi | Launcher::Hydra) {
            self.shape_helpers_step(&mut command, inherited);
        }
        command.add(self.program.launcher.arguments.iter().map(|argument| &argument[..]));
        command.add(rank_command::command(self.berth, self.key, self.chosen.launcher, argv));
        Ok(command)
    }

    /// In a Slurm job, `mpirun` starts its helpers on other nodes with `srun`.
    fn shape_helpers_step(&self, command: &mut LauncherCommand, inherited: &Environment) {
        // Under `sbatch --export=NONE`, they would get no `PATH` and no libraries.
        if inherited.contains_key(&b"SLURM_EXPORT_ENV"[..]) {
            command.set("SLURM_EXPORT_ENV", "ALL");
        }
        if self.chosen.step_options.is_empty() {
            return;
        }
        // Newer versions of Slurm set these too. What they or the user have said comes last, and so holds.
        let options = |name: &str| {
            let ours = self.chosen.step_options.iter().map(String::as_bytes);
            bstr::join(" ", ours.chain(inherited.get(name.as_bytes()).map(Vec::as_slice)))
        };
        if self.chosen.launcher == Launcher::Hydra {
            for name in ["HYDRA_LAUNCHER_EXTRA_ARGS", "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS"] {
                command.set(name, options(name));
            }
        } else if has_flag(&self.program.launcher.arguments, &["plm_slurm_args"]).is_none() {
            // Version 5 ignores the variable.
            command.add([&b"--mca"[..], b"plm_slurm_args", &options("OMPI_MCA_plm_slurm_args")]);
        }
    }

    fn hostfile(&self) -> &[u8] {
        self.hostfile.as_os_str().as_bytes()
    }

    fn ranks(&self) -> String {
        self.layout.rank_count().to_string()
    }

    fn own_binding(&self) -> Option<(&str, &[u8])> {
        binding_flag(self.chosen.launcher, &self.program.launcher.arguments)
    }

    /// Each host with its number of ranks. Two workers on one host are one to a launcher.
    fn hosts(&self) -> Vec<(&str, u32)> {
        let hosts = self.layout.members.chunk_by(|a, b| a.host == b.host);
        hosts.map(|same| (&same[0].host[..], same.iter().map(|member| member.ranks).sum())).collect()
    }

    /// The masks by local rank, if they are the same on every node. No launcher takes a list for each.
    fn common_masks(&self) -> Option<Vec<CpuSet>> {
        let masks = |member: &Member| member.placements.iter().map(Placement::cpus).collect::<Vec<_>>();
        let longest = masks(self.layout.members.iter().max_by_key(|member| member.ranks)?);
        let are_alike = self.layout.members.iter().all(|member| longest.starts_with(&masks(member)));
        (self.binds && are_alike && self.hosts().len() == self.layout.members.len()).then_some(longest)
    }

    /// Its rankfile counts cores in its own way, which depends on the version and on the cgroup of
    /// each node. So it never binds.
    fn open_mpi(&self, command: &mut LauncherCommand, inherited: &Environment) {
        command.add(["-n", &self.ranks()]);
        let has_own_mapping =
            has_flag(&self.program.launcher.arguments, &["--map-by", "-map-by", "--rankfile", "-rf"]);
        if self.hosts().len() == 1 || has_own_mapping.is_some() {
            command.add(["--host", &joined(self.hosts(), ",", |(host, ranks)| format!("{host}:{ranks}"))]);
        } else {
            // Given only counts, it would even them out.
            command.add([b"--hostfile", self.hostfile(), b"--map-by", b"seq"]);
        }
        // Ranks that share a core are more than the slots that it takes a node to have.
        command.add(["--oversubscribe"]);
        if self.own_binding().is_none() {
            command.add(["--bind-to", "none"]);
        }
        if let Some(cpus) = inherited.get(&b"SLURM_JOB_CPUS_PER_NODE"[..]) {
            command.set("SLURM_TASKS_PER_NODE", cpus);
        }
        // In version 4, one that ends removes the common folder under one that starts.
        if let Some(own) = self.hostfile.parent().filter(|folder| folder.is_absolute())
            && !inherited.keys().any(|name| name.ends_with(b"tmpdir_base"))
        {
            command.set(OPEN_MPI_FOLDER, own.as_os_str().as_bytes());
        }
    }

    fn hydra(&self, command: &mut LauncherCommand, inherited: &Environment) {
        let ways: &[(&str, &str)] = match self.hosts().len() {
            // It would else reach its own node by a step, of which a job has only so many.
            1 => &[("HYDRA_LAUNCHER", "fork"), ("I_MPI_HYDRA_BOOTSTRAP", "fork")],
            // Given a machine file, Intel's would use SSH, which compute nodes often refuse.
            _ => &[("I_MPI_HYDRA_BOOTSTRAP", "slurm")],
        };
        for (name, way) in ways.iter().filter(|_| slurm::is_in_a_job(inherited)) {
            // Newer versions of Slurm name themselves there.
            if inherited.get(name.as_bytes()).is_none_or(|way| way == b"slurm") {
                command.set(name, way);
            }
        }
        command.add([b"-n", self.ranks().as_bytes(), b"-machinefile", self.hostfile()]);
        // Intel's would otherwise follow the batch system's count of tasks for each node.
        command.set("I_MPI_JOB_RESPECT_PROCESS_PLACEMENT", "0");
        if self.own_binding().is_none() {
            // Its list for MPICH is not one that Intel's reads, and only Intel's binds unasked.
            command.set("I_MPI_PIN", "0");
        }
    }

    fn srun(&self, command: &mut LauncherCommand) {
        // The step gets the whole of its nodes, which it shares with the workers and all other tasks.
        command.add(["--overlap", "--whole", "--overcommit", &format!("--ntasks={}", self.ranks())]);
        command.add(["--distribution=arbitrary", "--kill-on-bad-exit=1", "--export=ALL"]);
        command.add(&self.chosen.step_options);
        command.set("SLURM_HOSTFILE", self.hostfile());
        command.add(self.chosen.wire_up.map(|plugin| format!("--mpi={plugin}")));
        if self.own_binding().is_none() {
            // Each node checks the whole list against its CPUs, also one with fewer ranks.
            let is_even = self.layout.members.windows(2).all(|pair| pair[0].ranks == pair[1].ranks);
            let masks = self.common_masks().filter(|_| is_even);
            let masks = masks.map(|masks| format!("mask_cpu:{}", joined(&masks, ",", hex_mask)));
            command.add([format!("--cpu-bind={}", masks.as_deref().unwrap_or("none"))]);
        }
    }

    fn pals(&self, command: &mut LauncherCommand) -> Result<(), Failure> {
        let hosts = self.hosts();
        let each = hosts.first().map_or(0, |(_, ranks)| *ranks);
        let is_even = hosts.iter().rev().skip(1).all(|(_, ranks)| *ranks == each);
        if !is_even || hosts.last().is_some_and(|(_, ranks)| *ranks > each) {
            return Err(Failure::Cause(
                "PALS needs the same number of ranks on each node; give --ranks-per-node".into(),
            ));
        }
        command.add(["-n", &self.ranks(), "--ppn", &each.to_string()]);
        command.add(["--hosts", &joined(hosts, ",", |(host, _)| host.to_owned())]);
        let cores = self.layout.ranks().next().map_or(1, |(_, placement)| placement.cores.len());
        let depth = match self.own_binding().map(|(_, mode)| mode.strip_prefix(b"verbose,").unwrap_or(mode)) {
            None => {
                let list = self
                    .common_masks()
                    .map(|masks| format!("list:{}", joined(&masks, ":", CpuSet::to_string)));
                command.add(["--cpu-bind", list.as_deref().unwrap_or("none")]);
                None
            }
            Some(b"core" | b"cores") => Some(cores),
            Some(b"depth" | b"numa") => Some(cores * self.program.threads_per_core as usize),
            Some(_) => None,
        };
        if let Some(depth) =
            depth.filter(|_| has_flag(&self.program.launcher.arguments, &["-d", "--depth"]).is_none())
        {
            command.add(["-d", &depth.to_string()]);
        }
        Ok(())
    }
}

fn hex_mask(cpus: &CpuSet) -> String {
    let digits: String = cpus.words().iter().rev().map(|word| format!("{word:016x}")).collect();
    format!("0x{}", digits.trim_start_matches('0'))
}
