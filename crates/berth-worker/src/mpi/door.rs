//! Where a task's ranks call on their worker. It is set up when the worker takes its seat, and
//! opened when the gang goes.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_core::Bytes;
use berth_core::gang::Lead;
use berth_core::job::{Bind, Environment, Launcher, describes_a_place, rank_variables};
use berth_core::worker::{Batch, Launch, Ranks};
use berth_topo::{CpuSet, GPU_MASK_VARIABLES, MemoryPolicy, Placement};
use berth_wire::Connection;
use nix::poll::{PollFd, PollFlags, poll};
use tempfile::TempDir;

use super::command::{OPEN_MPI_FOLDER, binding_flag};
use super::guests::Guests;
use super::step::{self, Orders};
use super::{Chosen, LauncherCommand, Search, Wiring};
use crate::hub::Hub;
use crate::prepare;
use crate::process::orphans::Tag;

/// How soon an open door notices that its task has ended.
const CLOSING_MS: u16 = 100;
/// A step answers at once, unless its node is very busy.
const ANSWER_TIME: Duration = Duration::from_secs(10);

pub struct Door {
    /// By local rank.
    listeners: Vec<UnixListener>,
    /// Only the leader has one.
    chosen: Option<Chosen>,
    /// For the host file, and whatever the launcher leaves behind.
    scratch: TempDir,
}

/// Answers [`berth_core::worker::Action::Seat`]. It may have to wait for a launcher to say what it is.
pub fn set_up(hub: &Hub, batch: &Batch) {
    let ticket = batch.first_ticket();
    let ready = Door::new(hub, batch).map(|(door, lead)| {
        hub.doors().insert(ticket, door);
        lead
    });
    if !hub.update(|worker, now| worker.handle_seated(ticket, ready, now)) {
        hub.doors().remove(&ticket);
    }
}

impl Door {
    fn new(hub: &Hub, batch: &Batch) -> Result<(Self, Option<Lead>), String> {
        let (seat, nowhere) = (batch.loan.seat.ok_or("it has no ranks")?, Placement::default());
        let invocation = batch.invocation(batch.loan.indexes.start, &nowhere);
        let mut variables = hub.site.inherited(invocation.job);
        variables.extend(invocation.variables(&hub.site, &Default::default())?);
        let (argv, cwd) = (invocation.argv()?, prepare::enter(&invocation)?);
        let program = argv.first().map_or(&[][..], Vec::as_slice);
        crate::find_program(program, variables.get(&b"PATH"[..]).map(Vec::as_slice), &cwd)?;

        let listen = |rank| UnixListener::bind_addr(&step::address(seat.key, rank)?);
        let listeners =
            (seat.first_rank..seat.first_rank + seat.ranks).map(listen).collect::<io::Result<_>>();
        let listeners = listeners.map_err(|error| format!("cannot listen for its ranks: {error}"))?;
        let scratch =
            TempDir::with_prefix("berth-").map_err(|error| format!("cannot use TMPDIR: {error}"))?;
        if !seat.leads() {
            return Ok((Self { listeners, chosen: None, scratch }, None));
        }
        prepare::empty_output_files(&invocation)?;
        let wishes = &batch.step.program.launcher;
        let chosen = Search { wishes, variables: &variables, cwd: &cwd, program }.choose()?;
        let free_port = || Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port());
        let port = (chosen.launcher == Launcher::None).then(free_port).flatten();
        let lead = Lead { launcher: chosen.launcher, notes: chosen.notes.clone(), port };
        Ok((Self { listeners, chosen: Some(chosen), scratch }, Some(lead)))
    }

    /// Lets the ranks in from now on. Gives the command that this node has to run, if any.
    pub fn open(
        hub: &Arc<Hub>,
        launch: &Arc<Launch>,
        tag: Tag,
    ) -> Result<(Arc<Guests>, Option<LauncherCommand>), String> {
        let (door, ranks) =
            hub.doors().remove(&launch.ticket).zip(launch.ranks.as_deref()).ok_or("it has no seat")?;
        let (Self { listeners, chosen, scratch }, Ranks { seat, layout, .. }) = (door, ranks);
        let hostfile = scratch.path().join("hosts");
        let lines =
            layout.members.iter().map(|member| format!("{}\n", member.host).repeat(member.ranks as usize));
        std::fs::write(&hostfile, lines.collect::<String>())
            .map_err(|error| format!("cannot write {}: {error}", hostfile.display()))?;

        let (invocation, program) = (launch.invocation(), &launch.batch.step.program);
        let (inherited, binds) =
            (hub.site.inherited(invocation.job), hub.binds && program.bind != Bind::None);
        let command = match &chosen {
            _ if layout.lead.launcher == Launcher::None => Some(LauncherCommand {
                argv: step::local_command(seat, invocation.argv()?),
                ..Default::default()
            }),
            Some(chosen) => {
                let wiring = Wiring {
                    chosen,
                    layout,
                    program,
                    binds,
                    key: seat.key,
                    berth: &hub.own_path,
                    hostfile: &hostfile,
                };
                Some(wiring.command(invocation.argv()?, &inherited)?)
            }
            None => None,
        };
        let guests = Arc::new(Guests::new(listeners.len(), tag, scratch));
        let (hub, launch) = (hub.clone(), launch.clone());
        let porter = Porter { hub, launch, guests: guests.clone(), inherited, hostfile, binds };
        crate::thread("door", move || _ = porter.serve(listeners))
            .map_err(|error| format!("cannot await its ranks: {error}"))?;
        Ok((guests, command))
    }
}

struct Porter {
    hub: Arc<Hub>,
    launch: Arc<Launch>,
    guests: Arc<Guests>,
    inherited: Environment,
    hostfile: PathBuf,
    binds: bool,
}

impl Porter {
    /// Returns when all ranks have come or the task has ended. Any that come later are refused.
    fn serve(&self, listeners: Vec<UnixListener>) -> Option<()> {
        let mut masks = vec![CpuSet::default(); listeners.len()];
        let mut waiting: Vec<(usize, UnixListener)> = listeners.into_iter().enumerate().collect();
        // The last rank to come waits on this until the map is recorded. A brief task could else end first.
        let mut last_caller = None;
        while !waiting.is_empty() {
            last_caller = None;
            let mut polled: Vec<PollFd> = waiting
                .iter()
                .map(|(_, listener)| PollFd::new(listener.as_fd(), PollFlags::POLLIN))
                .collect();
            let _ = poll(&mut polled, CLOSING_MS);
            let calling: Vec<bool> = polled.iter().map(|socket| socket.any() == Some(true)).collect();
            self.guests.is_open().then_some(())?;
            let mut calling = calling.into_iter();
            waiting.retain(|(local, listener)| {
                let stream =
                    calling.next().filter(|is_calling| *is_calling).and_then(|_| listener.accept().ok());
                stream
                    .and_then(|(stream, _)| self.admit(*local, stream))
                    .map(|(mask, connection)| (masks[*local], last_caller) = (mask, Some(connection)))
                    .is_none()
            });
        }
        self.launch.batch.step.program.map_columns?;
        let host = crate::sight::at_launch(&self.hub, &self.launch, masks);
        self.hub.update(|worker, now| worker.handle_bound(self.launch.ticket, host, now));
        drop(last_caller);
        Some(())
    }

    /// Gives the rank's mask, if that is to be shown.
    fn admit(&self, local: usize, stream: UnixStream) -> Option<(CpuSet, Connection)> {
        let orders = self.orders(local).ok()?;
        self.guests.admit(local, step::peer(&stream)?)?;
        stream.set_write_timeout(Some(ANSWER_TIME)).and(stream.set_read_timeout(Some(ANSWER_TIME))).ok()?;
        let Connection { mut sender, mut receiver } = Connection::trusted(stream);
        // If the rank has died, its launcher will say so.
        let answer =
            sender.send(&orders).ok().filter(|()| orders.reports).and_then(|()| receiver.receive().ok());
        Some((answer.unwrap_or_default(), Connection { sender, receiver }))
    }

    fn orders(&self, local: usize) -> Result<Orders, String> {
        let Launch { ticket, batch, outlook, ranks, .. } = &*self.launch;
        let (Ranks { seat, placements, layout }, program) =
            (ranks.as_deref().ok_or("it has no ranks")?, &batch.step.program);
        let (placement, site) = (&placements[local], &self.hub.site);
        let invocation = batch.invocation(ticket.index, placement);
        let mut variables =
            rank_variables(layout, seat.first_rank + local as u32, self.hostfile.as_os_str().as_bytes());
        variables.extend(invocation.variables(site, &outlook.of_one_of(seat.ranks))?);
        let mut removed: Vec<&str> = site.gpus.vendor.iter().flat_map(|_| GPU_MASK_VARIABLES).collect();
        removed.push(OPEN_MPI_FOLDER);
        let is_left_to_launcher = binding_flag(layout.lead.launcher, &program.launcher.arguments).is_some();
        if is_left_to_launcher && program.bind == Bind::Threads {
            // Our places name CPUs that the rank may not have.
            variables.remove(&b"OMP_PLACES"[..]);
            removed.push("OMP_PLACES");
        }
        let pair =
            |(name, value): (&Vec<u8>, &Vec<u8>)| (Bytes::from(name.clone()), Bytes::from(value.clone()));
        let binds = self.binds && !is_left_to_launcher;
        Ok(Orders {
            inherited: self.inherited.iter().filter(|(name, _)| !describes_a_place(name)).map(pair).collect(),
            removed: removed.into_iter().map(String::from).collect(),
            variables: variables.iter().map(pair).collect(),
            cwd: invocation.cwd()?.into(),
            cpus: (!is_left_to_launcher)
                .then(|| if binds { placement.cpus() } else { self.hub.spawner.own_cpus.clone() }),
            memory_policy: if binds { placement.memory_policy.clone() } else { MemoryPolicy::Inherit },
            tag: self.guests.tag.0,
            reports: program.map_columns.is_some(),
        })
    }
}
