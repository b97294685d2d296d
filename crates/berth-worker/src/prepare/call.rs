//! What a call needs of its interpreter.

use std::hash::Hash;

use berth_core::job::{Bind, Environment, Sink};
use berth_core::worker::Launch;
use berth_topo::{CpuSet, MemoryPolicy};
use xxhash_rust::xxh3::Xxh3;

use super::Preparer;
use crate::failure::Failure;
use crate::node::Node;

/// A digest of all that a process takes in as it starts, and that cannot be changed for it later: its command, folder,
/// limits, variables, thread count, GPUs and memory policy. An interpreter serves only calls of its own kin.
#[derive(Clone, Copy, PartialEq)]
pub struct Kin(u128);

pub struct Call {
    pub kin: Kin,
    /// Beyond those of its job.
    pub variables: Environment,
    /// None if it is not bound.
    pub cpus: Option<CpuSet>,
}

fn digest(things: impl Hash) -> u128 {
    let mut hasher = Xxh3::new();
    things.hash(&mut hasher);
    hasher.digest128()
}

impl Preparer {
    pub fn call(&mut self, launch: &Launch, node: &Node) -> Result<Call, Failure> {
        let (invocation, placement) = (launch.invocation(), &launch.placement);
        let (program, is_bound) = (&invocation.step.program, self.turn_to(launch, false, node)?);
        let of_job = *self.digest.get_or_insert_with(|| {
            let limits =
                Vec::from_iter(self.limits.iter().map(|(kind, soft, hard)| (*kind as u8, soft, hard)));
            digest((&self.inherited, limits, invocation.job.umask))
        });
        let mut variables = invocation.variables(&node.context, &launch.outlook)?;
        // Libraries read the others once. Ours tell a call who and where it is, and are set anew for each.
        let lasting = Vec::from_iter(variables.iter().filter(|(name, _)| !name.starts_with(b"BERTH_")));
        let memory = match &placement.memory_policy {
            MemoryPolicy::Inherit => (false, &[][..]),
            MemoryPolicy::Prefer(node) => (false, std::slice::from_ref(node)),
            MemoryPolicy::Bind(nodes) => (true, &nodes[..]),
        };
        let cpus = placement.cpus();
        let kin = Kin(digest((
            (of_job, invocation.argv()?, lasting, invocation.step.plan.calls),
            (cpus.len(), &placement.gpus, memory, program.bind == Bind::None),
            (program.stdout == Sink::Capture, program.stderr == Sink::Capture),
        )));
        is_bound.then(|| node.confinement.add_for_task(&mut variables, placement));
        Ok(Call { kin, variables, cpus: is_bound.then_some(cpus) })
    }
}
