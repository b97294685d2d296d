//! What a worker tells the process that copies for an attempt.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::hash::Hash;
use std::io::{self, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_core::Bytes;
use berth_core::job::{Piece, Stage, Template};
use berth_core::worker::Launch;
use berth_host::glob;
use minicbor::{Decode, Encode};
use nix::sys::signal::{SigSet, Signal};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::{copy_in, copy_out};
use crate::failure::Failure;
use crate::node::Node;
use crate::prepare::files::{in_memory, path};

/// It runs in the scratch folder, and reads its order from standard input.
pub const COMMAND: &str = "__stage";

#[derive(Encode, Decode)]
pub(super) struct Order {
    #[n(0)]
    is_out: bool,
    /// Where the task would have run.
    #[n(1)]
    pub home: Bytes,
    /// Each as it was written, with whether it is shared.
    #[n(2)]
    pub inputs: Vec<(Bytes, bool)>,
    #[n(3)]
    pub outputs: Vec<Output>,
    #[n(4)]
    pub job: u64,
    /// A step may find a folder changed by an earlier one, or by the user before a retry. None if each of its tasks
    /// may, since they follow others or are added one by one.
    #[n(5)]
    pub era: Option<(u32, u32)>,
    /// The same for all attempts of one task on this one of its nodes.
    #[n(6)]
    pub task: u64,
    #[n(7)]
    pub attempt: u32,
    /// Only there must each output match, and a file that is named in full comes only from there.
    #[n(8)]
    pub is_on_first_node: bool,
    /// The same for the tasks that must not replace each other's outputs: those of a step, until the user changes the job.
    #[n(9)]
    pub round: u64,
}

impl Order {
    /// Of its job on this node, as seen from the scratch folder.
    pub fn shared_folder(&self) -> PathBuf {
        format!("../../shared.{}", self.job).into()
    }
}

pub(super) fn digest_of(things: impl Hash) -> String {
    let mut hasher = Xxh3::new();
    things.hash(&mut hasher);
    format!("{:032x}", hasher.digest128())
}

#[derive(Encode, Decode)]
pub(super) struct Output {
    #[n(0)]
    pub pattern: Bytes,
    #[n(1)]
    pub shown: Bytes,
    #[n(2)]
    pub folder: Bytes,
    /// Whether it has no wildcard. It then stands also for an input that the task has not changed.
    #[n(3)]
    pub is_one_name: bool,
}

/// What tells a file from what it was before: its inode, its size and the time of its last change.
#[derive(Clone, Copy, Hash, PartialEq, Encode, Decode)]
pub(super) struct Stamp(#[n(0)] pub u64, #[n(1)] u64, #[n(2)] i64, #[n(3)] i64);

impl From<&Metadata> for Stamp {
    fn from(file: &Metadata) -> Self {
        Self(file.ino(), file.len(), file.mtime(), file.mtime_nsec())
    }
}

/// The files that were staged in, by their paths in the scratch folder, each with whether it is shared.
pub(super) type Inputs = BTreeMap<PathBuf, (Stamp, bool)>;
pub(super) const INPUTS: &str = "../inputs";

/// `action` completes "cannot …".
pub(super) fn cannot<E: Into<io::Error>>(action: &str, file: &Path) -> impl FnOnce(E) -> String {
    move |error| format!("cannot {action} {}: {}", file.display(), error.into())
}

/// With its permissions and its time. Gives the copy, open.
pub(super) fn copy(from: &Path, to: &Path, mode: impl FnOnce(u32) -> u32) -> io::Result<File> {
    let (mut source, mut target) = (File::open(from)?, File::create_new(to)?);
    let found = source.metadata()?;
    io::copy(&mut source, &mut target)?;
    target.set_modified(found.modified()?)?;
    target.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(mode(found.mode() & 0o777)))?;
    Ok(target)
}

/// Gives the process's standard input.
pub(crate) fn order(launch: &Launch, node: &Node) -> Result<OwnedFd, Failure> {
    let (invocation, loan) = (launch.invocation(), &launch.batch.loan);
    let scratch = invocation.step.program.staging().expect("only with staging is there such a stage");
    let input = |(path, is_shared): &(Template, bool)| Ok((invocation.expand(path)?.into(), *is_shared));
    let output = |(pattern, folder): &(Template, Template)| {
        let piece = |piece: &Piece| match piece {
            Piece::Text(text) => Ok(text.to_vec()),
            value => invocation.expand(&Template(vec![value.clone()])).map(|text| glob::escaped(&text)),
        };
        let is_one_name =
            !pattern.0.iter().any(|piece| matches!(piece, Piece::Text(text) if glob::has_wildcard(text)));
        Ok(Output {
            pattern: pattern.0.iter().map(piece).collect::<Result<Vec<_>, _>>()?.concat().into(),
            shown: invocation.expand(pattern)?.into(),
            folder: invocation.path(folder)?.into(),
            is_one_name,
        })
    };
    let task =
        format!("{}.{}.{:?}", loan.step.job, launch.ticket.index, loan.seat.map(|seat| seat.first_rank));
    let order = Order {
        is_out: launch.stage == Stage::CopyOut,
        home: invocation.cwd()?.into(),
        inputs: scratch.inputs.iter().map(input).collect::<Result<_, Failure>>()?,
        outputs: scratch.outputs.iter().map(output).collect::<Result<_, Failure>>()?,
        job: loan.step.job.0,
        era: (invocation.step.plan.follows.is_empty() && invocation.job.pattern.is_none())
            .then(|| (invocation.step.plan.head.unwrap_or(loan.step.position), loan.revision)),
        task: xxh3_64(&[&node.context.state_folder[..], task.as_bytes()].concat()),
        attempt: invocation.id.attempt,
        is_on_first_node: launch.is_on_first_node(),
        round: xxh3_64(format!("{:?} {}", invocation.step.name, loan.revision).as_bytes()),
    };
    let write =
        |mut file: File| file.write_all(&berth_core::encode(&order)).and(file.rewind()).map(|()| file.into());
    in_memory().and_then(write).map_err(|error| Failure::of("prepare its staging", error))
}

/// An error is the cause, for the user.
pub fn carry_out() -> Result<(), String> {
    // A --warn is for the task's own program.
    let mut blocked = SigSet::all();
    blocked.remove(Signal::SIGTERM);
    let (_, mut bytes) = (blocked.thread_block(), Vec::new());
    io::stdin().read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    let order: Order = minicbor::decode(&bytes).map_err(|_| "this command is for Berth's own use")?;
    if order.is_out {
        let notes = fs::read(INPUTS).map_err(cannot("read", INPUTS.as_ref()))?;
        let inputs: Vec<(Bytes, _)> = minicbor::decode(&notes).map_err(|error| error.to_string())?;
        return copy_out::run(
            &order,
            &inputs.iter().map(|(name, known)| (path(name).to_owned(), *known)).collect(),
        );
    }
    let inputs = copy_in::run(&order, path(&order.home))?;
    let inputs = Vec::from_iter(
        inputs
            .into_iter()
            .map(|(name, known)| (Bytes::from(name.into_os_string().into_encoded_bytes()), known)),
    );
    fs::write(INPUTS, berth_core::encode(&inputs)).map_err(cannot("write to", &super::disk()))
}
