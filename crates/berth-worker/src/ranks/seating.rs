//! Getting ready for a task's ranks, before its gang goes.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;

use berth_core::gang::{Builtin, Lead, Readiness};
use berth_core::job::Launcher;
use berth_core::worker::Batch;
use berth_topo::Placement;
use berth_wire::Key;
use berth_wire::listen::{self, Listen};
use tempfile::TempDir;

use super::step;
use crate::failure::Failure;
use crate::launchers::{Chosen, Search};
use crate::node::Node;
use crate::prepare;

pub struct Seating {
    /// By local rank.
    pub(super) listeners: Vec<UnixListener>,
    /// Only the leader has one.
    pub(super) chosen: Option<Chosen>,
    /// For the host file, and whatever the launcher leaves behind.
    pub(super) scratch: TempDir,
    /// For the other nodes, in case the launcher is to be `builtin`.
    pub(super) network: Option<TcpListener>,
}

impl Seating {
    /// It may have to wait for a launcher to say what it is. `may_go_first` is whether the server knows of that.
    pub fn new(node: &Node, batch: &Batch, may_go_first: bool) -> Result<(Self, Readiness), Failure> {
        let (seat, nowhere) = (batch.loan.seat.expect("only a seat is set up"), Placement::default());
        let (invocation, step) = (batch.invocation(batch.loan.indexes.start, &nowhere), &batch.step);
        let mut variables = prepare::inherited(batch, node)?;
        variables.extend(invocation.variables(&node.context, &Default::default())?);
        let files = prepare::files(invocation, node);
        let (argv, cwd) = (prepare::argv(invocation, node)?, files.folder()?);
        let program = argv.first().map_or(&[][..], Vec::as_slice);
        let is_prepared = step.program.before.is_some() || !step.program.copies.is_empty();
        if !step.program.has_hidden_program() {
            berth_host::find_program(program, variables.get(&b"PATH"[..]).map(Vec::as_slice), &cwd)?;
        }

        let listen = |rank| UnixListener::bind_addr(&step::address(seat.key, rank)?);
        let listeners =
            (seat.first_rank..seat.first_rank + seat.ranks).map(listen).collect::<io::Result<_>>();
        let listeners = listeners.map_err(|error| Failure::of("listen for its ranks", error))?;
        let scratch = TempDir::with_prefix("berth-").map_err(|error| Failure::of("use TMPDIR", error))?;
        let (wishes, allows_builtin) = (&step.program.launcher, seat.allows_builtin);
        let is_alone = step.plan.shape.is_some_and(|shape| shape.ranks == seat.ranks);
        let may_be_builtin = allows_builtin && wishes.kind.is_none_or(|kind| kind == Launcher::Builtin);
        let (network, addresses) = (may_be_builtin && !is_alone).then(listen_for_nodes).transpose()?.unzip();
        let addresses = addresses.unwrap_or_default();
        if !seat.leads() {
            return Ok((
                Self { listeners, chosen: None, scratch, network },
                Readiness { lead: None, addresses },
            ));
        }
        // A file of the same name outside a container is another program.
        let program = if step.program.container.is_some() { &[][..] } else { program };
        let chosen = Search { wishes, variables: &variables, cwd: &cwd, program, allows_builtin }.choose()?;
        let has_launcher = chosen.launcher.is_foreign();
        // Without a launcher, every node writes to the output files.
        let shares_files =
            !has_launcher && !is_alone && step.program.stdout.file().or(step.program.stderr.file()).is_some();
        if shares_files && !may_go_first {
            files.streams(|| true)?;
        }
        let free_port = || Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port());
        let (port, notes) = ((!has_launcher).then(free_port).flatten(), chosen.notes.clone());
        let lead = Lead {
            launcher: chosen.launcher,
            notes,
            port,
            goes_first: (shares_files || (is_prepared && !is_alone)) && may_go_first,
            builtin: (chosen.launcher == Launcher::Builtin).then(|| for_builtin(&chosen)).transpose()?,
        };
        Ok((
            Self { listeners, chosen: Some(chosen), scratch, network },
            Readiness { lead: Some(lead), addresses },
        ))
    }
}

fn listen_for_nodes() -> Result<(TcpListener, Vec<String>), Failure> {
    let wish: Listen =
        std::env::var("BERTH_LISTEN").ok().and_then(|wish| wish.parse().ok()).unwrap_or_default();
    let bound =
        listen::bind(&wish.elsewhere(), None).and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) =
        bound.map_err(|error| Failure::of("listen for the task's other nodes", error))?;
    Ok((listener, listen::advertised(address)))
}

fn for_builtin(Chosen { pmix, is_linked, .. }: &Chosen) -> Result<Builtin, Failure> {
    let Key(secret) = Key::generate().map_err(|error| Failure::of("make a key", error))?;
    let pmix = pmix.as_ref().map(|file| file.as_os_str().as_bytes().to_vec().into());
    Ok(Builtin { secret, pmix, is_linked: *is_linked })
}
