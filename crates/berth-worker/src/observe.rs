//! Where running processes may run now, as `/proc` has it.
//!
//! Processes come and go while we look, and other users' hide their variables. What cannot be read
//! is left out.

use std::collections::{BTreeMap, HashMap};

use berth_host::procfs::{self, Status};
use berth_topo::affinity::{Rank, Thread};
use berth_topo::{CpuSet, GpuToken, Gpus, Vendor};
use nix::unistd::Pid;

/// A thread for each CPU of a large node, twice over. A rank's record stays below 100 kB.
const MOST_THREADS: usize = 1024;

/// One rank, from the pids of its whole tree. Its number, label and plan are for the caller to fill in.
pub fn rank(processes: &[Pid], vendor: Option<Vendor>) -> Rank {
    let mut rank =
        Rank { gpus: vendor.map(|vendor| gpus(processes, vendor)).unwrap_or_default(), ..Rank::default() };
    for thread in processes.iter().flat_map(|pid| threads(*pid)) {
        // Past the bound, a thread that strays is still worth naming. There is at most one for each CPU.
        if rank.threads.len() < MOST_THREADS || !thread.cpus.is_subset(&rank.cpus) {
            rank.cpus.extend(thread.cpus.iter());
            rank.threads.push(thread);
        }
    }
    rank
}

fn threads(pid: Pid) -> impl Iterator<Item = Thread> {
    procfs::threads(pid).filter_map(move |tid| {
        let status = Status::of(tid).filter(|status| !status.has_ended)?;
        Some(Thread {
            pid: pid.as_raw() as u32,
            tid: tid.as_raw() as u32,
            name: status.name,
            cpus: status.cpus,
        })
    })
}

fn gpus(processes: &[Pid], vendor: Vendor) -> Vec<GpuToken> {
    let name = vendor.mask_variable();
    let Some(process) = innermost_with(processes, &[name]) else { return Vec::new() };
    let mask = process.variable(name).unwrap_or_default();
    let hiding = Gpus { vendor: Some(vendor), ..Gpus::default() }.mask(&[]);
    if hiding.is_some_and(|(_, hiding)| hiding == mask) {
        return Vec::new();
    }
    mask.split(',')
        .map(str::trim)
        .filter(|token| !token.is_empty())
        .map(|token| GpuToken(token.into()))
        .collect()
}

/// The deepest of the processes that has one of these variables. A wrapper script's own record does
/// not show what it exports; that of the program which it starts does.
pub fn innermost_with(processes: &[Pid], variables: &[&str]) -> Option<Process> {
    let processes: Vec<Process> = processes.iter().filter_map(|pid| Process::read(*pid)).collect();
    let parents: HashMap<Pid, Pid> = processes.iter().map(|process| (process.pid, process.parent)).collect();
    // A pid that was used again while we read could close a circle.
    let depth = |pid| {
        std::iter::successors(Some(pid), |pid| parents.get(pid).copied()).take(parents.len() + 1).count()
    };
    let having =
        processes.into_iter().filter(|process| variables.iter().any(|name| process.variable(name).is_some()));
    having.max_by_key(|process| depth(process.pid))
}

/// It has no `Debug`, since variables hold tokens and passwords.
pub struct Process {
    pub pid: Pid,
    pub parent: Pid,
    /// At most 15 bytes of it.
    pub name: String,
    /// Of its first thread.
    pub cpus: CpuSet,
    variables: BTreeMap<String, String>,
}

impl Process {
    /// `None` if there is no such process, or it only waits to be reaped.
    pub fn read(pid: Pid) -> Option<Self> {
        // Its first thread may end before the others do.
        let status = Status::of(pid).filter(|_| threads(pid).next().is_some())?;
        Some(Self {
            pid,
            parent: status.parent,
            name: status.name,
            cpus: status.cpus,
            variables: procfs::variables(pid),
        })
    }

    /// As it was at the last `exec`.
    pub fn variable(&self, name: &str) -> Option<&str> {
        self.variables.get(name).map(String::as_str)
    }

    pub fn arguments(&self) -> Vec<String> {
        procfs::arguments(self.pid)
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};
    use std::sync::RwLock;

    use super::*;

    #[test]
    fn the_gpus_are_those_that_a_wrapper_gives_its_program() {
        let script = "CUDA_VISIBLE_DEVICES=2,GPU-a sh -c 'echo; read _'; :";
        let mut wrapper = (Command::new("sh").args(["-c", script]))
            .envs([("CUDA_VISIBLE_DEVICES", "0"), ("ZE_AFFINITY_MASK", "9999")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        BufReader::new(wrapper.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let mut tree = procfs::with_descendants(vec![Pid::from_raw(wrapper.id() as i32)]);
        for _ in 0..2 {
            let seen = rank(&tree, Some(Vendor::Nvidia));
            assert_eq!((GpuToken::comma_list(&seen.gpus).as_str(), seen.threads.len()), ("2,GPU-a", 2));
            tree.reverse();
        }
        assert_eq!(rank(&tree, Some(Vendor::Intel)).gpus, []);
        wrapper.wait().unwrap();
        assert_eq!(rank(&tree, Some(Vendor::Nvidia)), Rank::default());
    }

    #[test]
    fn the_number_of_threads_is_bounded() {
        let gate = RwLock::new(());
        let seen = std::thread::scope(|scope| {
            let _closed = gate.write().unwrap();
            (0..MOST_THREADS).for_each(|_| _ = scope.spawn(|| drop(gate.read())));
            rank(&[Pid::this()], None)
        });
        assert_eq!(seen.threads.len(), MOST_THREADS);
    }
}
