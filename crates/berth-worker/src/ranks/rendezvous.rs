//! Where a task's ranks meet their worker. It is set up when the worker takes its seat, and opened
//! when the gang goes.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_core::Bytes;
use berth_core::gang::{Builtin, Lead, Readiness};
use berth_core::job::{Bind, Environment, Launcher, describes_a_place, rank_variables};
use berth_core::protocol::Stream;
use berth_core::watch::Fault;
use berth_core::worker::{Batch, Launch, Ranks};
use berth_host::tag::Tag;
use berth_topo::{CpuSet, GPU_MASK_VARIABLES, MemoryPolicy, Placement};
use berth_wire::listen::{self, Listen};
use berth_wire::{Connection, Key};
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::local::plan::{self, Plan};
use super::step::{self, RankSetup};
use super::table::RankTable;
use crate::failure::Failure;
use crate::launchers::{
    Chosen, LauncherCommand, OPEN_MPI_FOLDER, Search, Wiring, binding_flag, builtin, rank_command, slurm,
};
use crate::node::Node;
use crate::prepare;

/// How soon we notice that no further rank is wanted.
const CLOSING_MS: u16 = 100;
/// A step answers at once, unless its node is very busy.
const ANSWER_TIME: Duration = Duration::from_secs(10);

pub struct Seating {
    /// By local rank.
    listeners: Vec<UnixListener>,
    /// Only the leader has one.
    chosen: Option<Chosen>,
    /// For the host file, and whatever the launcher leaves behind.
    scratch: TempDir,
    /// For the other nodes, in case the launcher is to be `builtin`.
    network: Option<TcpListener>,
}

impl Seating {
    /// It may have to wait for a launcher to say what it is. `may_go_first` is whether the server knows of that.
    pub fn new(node: &Node, batch: &Batch, may_go_first: bool) -> Result<(Self, Readiness), Failure> {
        let (seat, nowhere) = (batch.loan.seat.expect("only a seat is set up"), Placement::default());
        let (invocation, step) = (batch.invocation(batch.loan.indexes.start, &nowhere), &batch.step);
        let mut variables = prepare::inherited(invocation.job, step, node);
        variables.extend(invocation.variables(&node.context, &Default::default())?);
        let files = prepare::files(invocation, node);
        let (argv, cwd) = (prepare::argv(invocation, node)?, files.folder()?);
        let program = argv.first().map_or(&[][..], Vec::as_slice);
        // What goes before may make the program.
        let is_prepared = step.program.before.is_some() || !step.program.copies.is_empty();
        if !is_prepared {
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

/// What the thread that meets the ranks has to tell.
pub enum Notice {
    /// The table has some.
    News,
    /// For the map, the mask of each local rank.
    Masks(Vec<CpuSet>),
}

pub struct Rendezvous {
    pub table: RankTable,
    launch: Arc<Launch>,
    tag: Tag,
    chosen: Option<Chosen>,
    hostfile: PathBuf,
    /// Until a thread has them, and until the task has ended.
    listeners: Mutex<Vec<UnixListener>>,
    /// The second is in memory.
    scratch: Mutex<Vec<TempDir>>,
    /// Until the process that is to have it has started.
    network: Mutex<Option<TcpListener>>,
}

/// A rank that has yet to come, or to end.
enum Awaited {
    Coming(UnixListener),
    Running(UnixStream, Connection),
}

impl Rendezvous {
    pub fn new(
        Seating { listeners, chosen, scratch, network }: Seating,
        launch: Arc<Launch>,
        tag: Tag,
    ) -> Self {
        let has_launcher = launch.ranks.as_ref().is_some_and(|ranks| ranks.layout.lead.launcher.is_foreign());
        let (table, hostfile) = (RankTable::new(listeners.len(), has_launcher), scratch.path().join("hosts"));
        Self {
            table,
            launch,
            tag,
            chosen,
            hostfile,
            listeners: Mutex::new(listeners),
            scratch: Mutex::new(vec![scratch]),
            network: Mutex::new(network),
        }
    }

    fn ranks(&self) -> &Ranks {
        self.launch.ranks.as_ref().expect("a task with a seat has ranks")
    }

    fn binds(&self, node: &Node) -> bool {
        node.binds && self.launch.batch.step.program.bind != Bind::None
    }

    /// Lets the ranks in from now on. Gives the command that this node has to run, if any. After a
    /// failure, it may be called again.
    pub fn open(
        self: &Arc<Self>,
        node: &Arc<Node>,
        notify: impl Fn(Notice) + Send + 'static,
    ) -> Result<Option<LauncherCommand>, Failure> {
        let (Ranks { seat, layout, .. }, hostfile) = (self.ranks(), &self.hostfile);
        let lines =
            layout.members.iter().map(|member| format!("{}\n", member.host).repeat(member.ranks as usize));
        std::fs::write(hostfile, lines.collect::<String>())
            .map_err(|error| Failure::of(format_args!("write {}", hostfile.display()), error))?;
        let invocation = self.launch.invocation();
        let (inherited, program) =
            (prepare::inherited(invocation.job, invocation.step, node), &invocation.step.program);
        let argv = prepare::argv(invocation, node)?;
        let command = match &self.chosen {
            _ if !layout.lead.launcher.is_foreign() => Some(self.local_command(argv, &inherited, node)?),
            Some(chosen) => {
                let hosts: Vec<&str> = layout.members.iter().map(|member| &member.host[..]).collect();
                let needs_step = chosen.launcher == Launcher::Srun || hosts.len() > 1;
                let step_options =
                    if needs_step { slurm::step_options(&inherited, &hosts) } else { Vec::new() };
                let wiring = Wiring {
                    chosen: &Chosen { step_options, ..chosen.clone() },
                    layout,
                    program,
                    binds: self.binds(node),
                    key: seat.key,
                    berth: &node.own_path,
                    hostfile,
                };
                Some(wiring.command(argv, &inherited)?)
            }
            None => None,
        };
        if !self.listeners.lock().is_empty() {
            let (this, node) = (self.clone(), node.clone());
            let meet = std::thread::Builder::new()
                .name("ranks".into())
                .spawn(move || this.meet(&node, &inherited, notify));
            meet.map_err(|error| Failure::of("await its ranks", error))?;
        }
        Ok(command)
    }

    fn folder(&self) -> &Path {
        self.hostfile.parent().expect("it is in the scratch folder")
    }

    /// Of the process that starts this node's ranks where there is no launcher.
    fn local_command(
        &self,
        argv: Vec<Vec<u8>>,
        inherited: &Environment,
        node: &Node,
    ) -> Result<LauncherCommand, Failure> {
        let (ranks @ Ranks { seat, layout, parent, .. }, program) =
            (self.ranks(), &self.launch.batch.step.program);
        let mut command =
            LauncherCommand { argv: rank_command::local_command(self.folder(), argv), ..Default::default() };
        if let Some(Builtin { pmix, .. }) = &layout.lead.builtin {
            let in_memory = pmix.as_ref().and(node.context.results_folder.as_ref());
            let shared = in_memory.and_then(|folder| TempDir::new_in(prepare::files::path(folder)).ok());
            command.variables = builtin::of_node(ranks, inherited, shared.as_ref().map(TempDir::path));
            command
                .variables
                .retain(|name, _| !program.environment.iter().any(|(own, _)| own[..] == name[..]));
            command.descriptor = self.network.lock().as_ref().map(AsRawFd::as_raw_fd);
            command.hides = Some(builtin::misleads);
            self.scratch.lock().extend(shared);
        }
        let plan = Plan {
            key: seat.key,
            nodes: layout.members.iter().map(|member| (member.host.clone(), member.ranks)).collect(),
            position: layout.position_of(seat),
            grace: program.grace,
            labels: program.labels,
            builtin: layout.lead.builtin.clone(),
            parent: parent.clone(),
            listener: command.descriptor,
        };
        plan.write(self.folder())
            .map_err(|error| Failure::of(format_args!("write to {}", self.folder().display()), error))?;
        Ok(command)
    }

    /// From now on, nodes that call after this one's ranks have ended are refused.
    pub fn note_started(&self) {
        self.network.lock().take();
    }

    /// What its ranks have done wrong, once the process that has started them is gone.
    pub fn fault(&self) -> Option<Fault> {
        self.ranks().layout.lead.builtin.as_ref().and_then(|_| plan::fault_in(self.folder()))
    }

    /// For a task that has no process left.
    pub fn finish(&self) {
        self.table.close();
        self.table.release();
        self.scratch.lock().clear();
    }

    /// Returns when every rank has ended, or is no longer wanted.
    fn meet(&self, node: &Node, inherited: &Environment, notify: impl Fn(Notice)) {
        let listeners = std::mem::take(&mut *self.listeners.lock());
        let mut masks = vec![None; listeners.len()];
        let mut awaited: Vec<(usize, Awaited)> =
            listeners.into_iter().map(Awaited::Coming).enumerate().collect();
        while !awaited.is_empty() {
            let is_coming = |(_, rank): &(usize, Awaited)| matches!(rank, Awaited::Coming(_));
            let sockets = awaited.iter().map(|(_, rank)| match rank {
                Awaited::Coming(listener) => listener.as_fd(),
                Awaited::Running(stream, _) => stream.as_fd(),
            });
            let mut polled: Vec<PollFd> =
                sockets.map(|socket| PollFd::new(socket, PollFlags::POLLIN)).collect();
            let _ = poll(&mut polled, awaited.iter().any(is_coming).then_some(CLOSING_MS));
            let ready: Vec<bool> = polled.iter().map(|socket| socket.any() == Some(true)).collect();
            for ((local, rank), is_ready) in std::mem::take(&mut awaited).into_iter().zip(ready) {
                let next = match rank {
                    Awaited::Coming(_) if !self.table.is_open() => None,
                    _ if !is_ready => Some(rank),
                    Awaited::Coming(listener) => {
                        match self.admit(local, &listener, node, inherited, &mut masks, &notify) {
                            Ok(running) => running,
                            // Not our rank, or no descriptor is free just now.
                            Err(_) => {
                                std::thread::sleep(Duration::from_millis(CLOSING_MS.into()));
                                Some(Awaited::Coming(listener))
                            }
                        }
                    }
                    Awaited::Running(_, mut connection) => {
                        // A step that was killed says nothing.
                        self.table.note_end(
                            local,
                            connection.receiver.receive().unwrap_or_default(),
                            connection,
                        );
                        notify(Notice::News);
                        None
                    }
                };
                awaited.extend(next.map(|rank| (local, rank)));
            }
        }
    }

    fn admit(
        &self,
        local: usize,
        listener: &UnixListener,
        node: &Node,
        inherited: &Environment,
        masks: &mut [Option<CpuSet>],
        notify: impl Fn(Notice),
    ) -> io::Result<Option<Awaited>> {
        let setup = self.setup(local, node, inherited).map_err(io::Error::other)?;
        // Taken first, so that a rank which has been accepted is not dropped for lack of it.
        let spare = listener.try_clone()?;
        let (stream, _) = listener.accept()?;
        drop(spare);
        let mut connection = Connection::trusted(stream.try_clone()?);
        stream.set_write_timeout(Some(ANSWER_TIME)).and(stream.set_read_timeout(Some(ANSWER_TIME)))?;
        if !self.table.admit(local, step::peer(&stream).ok_or(io::ErrorKind::PermissionDenied)?) {
            return Ok(None);
        }
        // If the rank has died, its launcher will say so.
        let _ = connection.sender.send(&setup);
        if setup.reports {
            masks[local] = Some(connection.receiver.receive().unwrap_or_default());
            // The last rank to come waits until the map is recorded. A brief task could else end first.
            masks
                .iter()
                .cloned()
                .collect::<Option<_>>()
                .into_iter()
                .for_each(|all| notify(Notice::Masks(all)));
            let _ = connection.sender.send(&());
        }
        Ok(setup.stays.map(|_| Awaited::Running(stream, connection)))
    }

    fn setup(&self, local: usize, node: &Node, inherited: &Environment) -> Result<RankSetup, Failure> {
        let (Launch { ticket, batch, outlook, .. }, ranks @ Ranks { seat, placements, layout, .. }) =
            (&*self.launch, self.ranks());
        let (placement, context, program, launcher) =
            (&placements[local], &node.context, &batch.step.program, layout.lead.launcher);
        let invocation = batch.invocation(ticket.index, placement);
        let mut variables =
            rank_variables(layout, seat.first_rank + local as u32, self.hostfile.as_os_str().as_bytes());
        if launcher == Launcher::Builtin {
            variables.extend(builtin::of_rank(ranks, local as u32, inherited));
        }
        let [stdout, stderr] =
            Stream::BOTH.map(|stream| invocation.rank_file(stream, seat.first_rank + local as u32));
        // A launcher copies its own node's.
        variables.extend(inherited.get(&b"HOSTNAME"[..]).map(|name| ("HOSTNAME".into(), name.clone())));
        variables.extend(invocation.variables(context, &outlook.of_one_of(seat.ranks))?);
        if let Some((name, mask)) =
            context.gpus.mask(&Placement::gpus_in_rank_order(placements)).filter(|_| program.shows_task_gpus)
        {
            variables.insert(name.into(), mask.into());
        }
        let mut removed: Vec<&str> = context.gpus.vendor.iter().flat_map(|_| GPU_MASK_VARIABLES).collect();
        removed.push(OPEN_MPI_FOLDER);
        let is_left_to_launcher = binding_flag(launcher, &program.launcher.arguments).is_some();
        if is_left_to_launcher && program.bind == Bind::Threads {
            // Our places name CPUs that the rank may not have.
            variables.remove(&b"OMP_PLACES"[..]);
            removed.push("OMP_PLACES");
        }
        let pair =
            |(name, value): (&Vec<u8>, &Vec<u8>)| (Bytes::from(name.clone()), Bytes::from(value.clone()));
        let binds = self.binds(node) && !is_left_to_launcher;
        let may_lack_gpus = launcher.is_foreign()
            && layout.members.len() > 1
            && !placement.gpus.is_empty()
            && slurm::is_in_a_job(inherited);
        Ok(RankSetup {
            inherited: inherited.iter().filter(|(name, _)| !describes_a_place(name)).map(pair).collect(),
            removed: removed.into_iter().map(String::from).collect(),
            variables: variables.iter().map(pair).collect(),
            cwd: invocation.cwd()?.into(),
            cpus: (!is_left_to_launcher)
                .then(|| if binds { placement.cpus() } else { node.spawner.own_cpus.clone() }),
            memory_policy: if binds { placement.memory_policy.clone() } else { MemoryPolicy::Inherit },
            tag: self.tag.0,
            reports: program.map_columns.is_some(),
            stays: (launcher.is_foreign()).then_some((program.grace, program.waits_for_leftovers)),
            umask: batch.job.umask,
            ulimits: batch.job.ulimits.clone(),
            labels: program.labels && launcher.is_foreign(),
            files: ([stdout?.map(Bytes::from), stderr?.map(Bytes::from)], invocation.appends()),
            open_gpus: may_lack_gpus.then(berth_topo::discover::open_gpus),
        })
    }
}
