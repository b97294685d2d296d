//! The worker's side of nesting: how it starts a child instance, and how a Berth inside a task
//! learns its share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use berth_core::worker::Launch;
use berth_topo::Share;

use crate::failure::Failure;
use crate::launchers::LauncherCommand;
use crate::node::Node;
use crate::prepare;

/// `__nest FOLDER LEADS NODES GRACE_MS CMD…`
pub const COMMAND: &str = "__nest";

/// What one node of a child instance is told.
pub struct Arguments {
    pub folder: PathBuf,
    /// Whether the server and the command run on this node.
    pub leads: bool,
    pub nodes: usize,
    /// From the parent's TERM to its KILL.
    pub grace: Duration,
    pub command: Vec<OsString>,
}

impl Arguments {
    pub fn parse(arguments: &[OsString]) -> Option<Self> {
        let [folder, leads, nodes, grace_ms, command @ ..] = arguments else { return None };
        Some(Self {
            folder: folder.into(),
            leads: leads.to_str()?.parse().ok()?,
            nodes: nodes.to_str()?.parse().ok()?,
            grace: Duration::from_millis(grace_ms.to_str()?.parse().ok()?),
            command: Some(command.to_vec()).filter(|command| !command.is_empty())?,
        })
    }
}

/// What takes the place of a task's command, if it nests.
pub(crate) fn command(launch: &Launch, node: &Node) -> Result<Option<LauncherCommand>, Failure> {
    let invocation = launch.invocation();
    let Some(nest) = invocation.nest() else { return Ok(None) };
    let (leads, nodes) =
        launch.ranks.as_ref().map_or((true, 1), |ranks| (ranks.seat.leads(), ranks.layout.members.len()));
    let own = [
        berth_host::procfs::OWN_PROGRAM.into(),
        COMMAND.into(),
        [&node.context.state_folder[..], b"/", nest.as_bytes()].concat(),
        leads.to_string().into(),
        nodes.to_string().into(),
        invocation.step.program.grace.as_millis().to_string().into(),
    ];
    Ok(Some(LauncherCommand {
        argv: own.into_iter().chain(prepare::argv(invocation, node)?).collect(),
        ..LauncherCommand::default()
    }))
}

/// That of the task in which this process runs. The variable alone would not tell: `sbatch` in a
/// task carries it into another allocation.
pub fn own_share() -> Result<Option<Share>, String> {
    let text = std::env::var_os(Share::VARIABLE)
        .filter(|text| !text.is_empty() && berth_host::tag::is_inside_a_task());
    let read = |text: OsString| Share::from_text(str::from_utf8(text.as_bytes()).ok()?);
    text.map(|text| read(text).ok_or(format!("{} is not what a Berth has set", Share::VARIABLE))).transpose()
}
