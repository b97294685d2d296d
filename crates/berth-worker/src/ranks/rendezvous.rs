//! Where a task's ranks meet their worker. It is made of a [`Seating`], and opened when the gang goes.

use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_core::Bytes;
use berth_core::gang::Builtin;
use berth_core::job::{Bind, Environment, Invocation, Launcher, describes_a_place, rank_variables};
use berth_core::protocol::Stream;
use berth_core::watch::Fault;
use berth_core::worker::{Launch, Ranks};
use berth_host::tag::Tag;
use berth_topo::{CpuSet, GPU_MASK_VARIABLES, MemoryPolicy, Placement};
use berth_wire::Connection;
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;
use tempfile::TempDir;

use super::local::plan::{self, Plan};
use super::seating::Seating;
use super::step::{self, RankSetup};
use super::table::RankTable;
use crate::failure::Failure;
use crate::launchers::{
    Chosen, LauncherCommand, OPEN_MPI_FOLDER, Wiring, binding_flag, builtin, rank_command, slurm,
};
use crate::node::Node;
use crate::prepare;
use crate::prepare::container::Entrance;

/// How soon we notice that no further rank is wanted.
const CLOSING_MS: u16 = 100;
/// A step answers at once, unless its node is very busy.
const ANSWER_TIME: Duration = Duration::from_secs(10);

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
        let (inherited, program) = (prepare::inherited(&self.launch.batch, node)?, &invocation.step.program);
        let argv = prepare::argv(invocation, node)?;
        // A rank could only say that it has not been let in.
        self.entrance(invocation, node, &inherited)?;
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

    fn entrance(
        &self,
        invocation: Invocation,
        node: &Node,
        inherited: &Environment,
    ) -> Result<Option<Entrance>, Failure> {
        let search_path = inherited.get(&b"PATH"[..]).map(Vec::as_slice);
        Entrance::new(invocation, &node.context, search_path, &[self.folder().as_os_str().as_bytes()])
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
            is_staged: program.staging().is_some(),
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
        let mut variables = Environment::new();
        if program.setup.is_some() && launcher.is_foreign() && !seat.leads() {
            // A launcher brings along what it has left on the first node.
            let before = context.inherited(&batch.job);
            variables.extend(
                inherited.clone().into_iter().filter(|(name, value)| before.get(name) != Some(value)),
            );
        }
        variables.extend(rank_variables(
            layout,
            seat.first_rank + local as u32,
            self.hostfile.as_os_str().as_bytes(),
        ));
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
            cwd: invocation.workplace(context)?.into(),
            container: self.entrance(invocation, node, inherited)?,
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
