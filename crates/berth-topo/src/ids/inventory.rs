//! A worker's cores and GPUs in the outermost ids. It is part of every worker's record, so it is
//! kept small: most machines are one run of cores.

use minicbor::{Decode, Encode};

use super::{OuterCore, OuterNode};
use crate::{Cpu, CpuSet, GpuToken, Machine};

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Inventory {
    #[n(0)]
    cores: Vec<Run>,
    #[n(1)]
    pub gpus: Vec<GpuToken>,
    /// See [`Machine::outer_rank`].
    #[n(2)]
    pub outer_rank: Option<u32>,
}

/// Cores with consecutive indexes, each with the CPUs of the one before it plus `stride`.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
struct Run {
    #[n(0)]
    first: OuterCore,
    #[n(1)]
    count: u16,
    #[n(2)]
    stride: u16,
}

impl Run {
    fn nth(&self, position: u16, stride: u16) -> OuterCore {
        let shifted = |cpu: Cpu| Cpu(cpu.0.wrapping_add(position.wrapping_mul(stride)));
        OuterCore {
            index: self.first.index.wrapping_add(position.into()),
            cpus: self.first.cpus.iter().map(shifted).collect(),
        }
    }

    /// Grows by `next` if that follows the pattern, and says whether it did.
    fn absorb(&mut self, next: &OuterCore) -> bool {
        let lowest = |cpus: &CpuSet| cpus.first().map_or(0, |cpu| cpu.0);
        let stride = if self.count == 1 {
            lowest(&next.cpus).wrapping_sub(lowest(&self.first.cpus))
        } else {
            self.stride
        };
        let follows = self.count < u16::MAX && self.nth(self.count, stride) == *next;
        if follows {
            (self.count, self.stride) = (self.count + 1, stride);
        }
        follows
    }
}

impl Inventory {
    pub fn of(machine: &Machine) -> Self {
        let (mut runs, mut whole) = (Vec::<Run>::new(), machine.topology.cores.iter().zip(0..).peekable());
        for core in machine.cores() {
            while whole.next_if(|(other, _)| !other.cpus.intersects(&core.cpus)).is_some() {}
            let core = OuterCore { index: whole.peek().map_or(0, |(_, index)| *index), cpus: core.cpus };
            if !runs.last_mut().is_some_and(|run| run.absorb(&core)) {
                runs.push(Run { first: core, count: 1, stride: 0 });
            }
        }
        let gpus = machine.topology.gpus.devices.iter().map(|gpu| gpu.token.clone()).collect();
        Self { cores: runs, gpus, outer_rank: machine.outer_rank }
    }

    pub fn cores(&self) -> impl Iterator<Item = OuterCore> + '_ {
        self.cores.iter().flat_map(|run| (0..run.count).map(|position| run.nth(position, run.stride)))
    }

    /// Nothing for a worker of an outermost instance.
    pub fn outer_node(&self) -> Option<OuterNode> {
        Some(OuterNode { rank: self.outer_rank?, cores: self.cores().collect(), gpus: self.gpus.clone() })
    }
}
