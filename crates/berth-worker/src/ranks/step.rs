//! The step that every rank starts with.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use berth_core::job::{Launcher, Ulimit};
use berth_core::supervisor::{Action, Census, Role, Supervisor, Terms};
use berth_core::watch::Fault;
use berth_core::{Bytes, Outcome};
use berth_host::procfs;
use berth_host::tag::Tag;
use berth_host::{identity, limits};
use berth_topo::{CpuSet, MemoryPolicy};
use berth_wire::Connection;
use minicbor::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitPidFlag, WaitStatus, wait, waitpid};
use nix::unistd::{Pid, geteuid};

use super::label::Labels;
use crate::launchers::rank_command::is_colons;
use crate::prepare::container::Entrance;
use crate::prepare::files::path;
use crate::process::{sys, tree};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("this command is for Berth's own use")]
    Misused,
    #[error("the launcher has not set {0}; is it really of the kind `{1}`?")]
    WrongLauncher(&'static str, &'static str),
    #[error("rank {0} is not expected on {host}: its task has ended, or the launcher has put it on another node than Berth", host = identity::host())]
    Unexpected(u32),
    #[error("Slurm shows rank {0} only {1} of the {2} GPUs that the job has on {host}; ask for the same number on every node, with --gpus-per-node", host = identity::host())]
    HiddenGpus(u32, usize, usize),
    /// With what completes "cannot …".
    #[error("rank {0} cannot {1}: {2}")]
    System(u32, String, io::Error),
}

/// What a worker tells a rank.
#[derive(Encode, Decode)]
pub(super) struct RankSetup {
    /// The job's variables, for a rank whose launcher has not passed them on.
    #[n(0)]
    pub inherited: Vec<(Bytes, Bytes)>,
    /// Variables that the launcher may have set in its own way.
    #[n(1)]
    pub removed: Vec<String>,
    #[n(2)]
    pub variables: Vec<(Bytes, Bytes)>,
    #[n(3)]
    pub cwd: Bytes,
    /// `None` leaves the mask that the launcher has set.
    #[n(4)]
    pub cpus: Option<CpuSet>,
    #[n(5)]
    pub memory_policy: MemoryPolicy,
    #[n(6)]
    pub tag: u64,
    /// Whether the worker waits to hear the mask that the kernel reports then.
    #[n(7)]
    pub reports: bool,
    /// Set if the step is to stay as the program's parent: the grace, and whether to wait for leftovers.
    #[n(8)]
    pub stays: Option<(Duration, bool)>,
    #[n(9)]
    pub umask: Option<u32>,
    #[n(10)]
    #[cbor(default)]
    pub ulimits: Vec<Ulimit>,
    /// How many GPUs the worker may open, if a token means another GPU to a process that may open fewer.
    #[n(11)]
    pub open_gpus: Option<usize>,
    /// For a step that stays.
    #[n(12)]
    #[cbor(default)]
    pub labels: bool,
    /// Its own for each stream, and whether those are added to.
    #[n(13)]
    #[cbor(default)]
    pub files: ([Option<Bytes>; 2], bool),
    #[n(14)]
    pub container: Option<Entrance>,
}

/// What a step that stays tells its worker at the end.
#[derive(Default, Encode, Decode)]
pub struct RankEnd {
    /// Its code as a shell has it, unless that is 0 or the rank was told to end.
    #[n(0)]
    pub failure: Option<i32>,
    #[n(1)]
    pub leftovers: Option<Fault>,
}

/// Each rank has a socket of its own, so it finds its worker also where a host has several.
pub(super) fn address(key: u64, rank: u32) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("berth-rank-{key:016x}-{rank}"))
}

/// The process at the other end, if it is this user's and in our sight.
pub(super) fn peer(stream: &UnixStream) -> Option<Pid> {
    let peer = getsockopt(stream, sockopt::PeerCredentials).ok()?;
    (peer.uid() == geteuid().as_raw() && peer.pid() > 0).then(|| Pid::from_raw(peer.pid()))
}

/// Rank variables are inherited, so only that of the launcher in use can be believed.
pub(super) fn rank_variable(launcher: Launcher) -> &'static str {
    match launcher {
        Launcher::None | Launcher::Builtin => "BERTH_RANK",
        Launcher::OpenMpi => "OMPI_COMM_WORLD_RANK",
        Launcher::Hydra => "PMI_RANK",
        Launcher::Srun => "SLURM_PROCID",
        Launcher::Pals => "PALS_RANKID",
    }
}

/// Binds this process as its worker says, and runs the program. Gives its exit code.
pub fn run_rank(arguments: &[OsString]) -> Result<u8, Error> {
    let [key, launcher, program, rest @ ..] = arguments else { return Err(Error::Misused) };
    let key = key.to_str().and_then(|key| u64::from_str_radix(key, 16).ok());
    let (key, launcher) =
        key.zip(Launcher::ALL.into_iter().find(|known| launcher == known.name())).ok_or(Error::Misused)?;
    let variable = rank_variable(launcher);
    let rank: u32 = std::env::var(variable)
        .ok()
        .and_then(|rank| rank.parse().ok())
        .ok_or(Error::WrongLauncher(variable, launcher.name()))?;

    let stream = address(key, rank).and_then(|address| UnixStream::connect_addr(&address)).ok();
    let mut worker =
        Connection::trusted(stream.filter(|stream| peer(stream).is_some()).ok_or(Error::Unexpected(rank))?);
    let setup: RankSetup = worker.receiver.receive().map_err(|_| Error::Unexpected(rank))?;
    take_place(rank, &setup)?;
    if setup.reports {
        // The map is not worth failing for.
        let _ = worker.sender.send(&sys::affinity_of(Pid::this()).unwrap_or_default());
        // The worker answers when it no longer needs the task to be running.
        let _ = worker.receiver.receive::<()>();
    }

    let unescaped = |word: &OsString| {
        OsStr::from_bytes(&word.as_bytes()[usize::from(is_colons(word.as_bytes()))..]).to_owned()
    };
    let pair = |(name, value): &(Bytes, Bytes)| {
        (OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(value).to_owned())
    };
    let outer = setup.container.iter().flat_map(|entrance| &entrance.words).map(|word| path(word).into());
    let words: Vec<OsString> = outer.chain([program].into_iter().chain(rest).map(unescaped)).collect();
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir(OsStr::from_bytes(&setup.cwd));
    // What a launcher that does pass them on has changed in them is meant to be so.
    if std::env::var_os("BERTH_JOB").is_none() {
        command.envs(setup.inherited.iter().map(pair));
    }
    setup.removed.iter().for_each(|name| _ = command.env_remove(name));
    command.envs(setup.variables.iter().map(pair));
    if let Some(entrance) = &setup.container {
        let of_launcher = Vec::from_iter(std::env::vars_os().filter(|(name, _)| {
            ["PMI", "OMPI_", "I_MPI_"].iter().any(|start| name.as_bytes().starts_with(start.as_bytes()))
        }));
        let all = of_launcher.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes()));
        let carried =
            entrance.carried(all.chain(setup.variables.iter().map(|(name, value)| (&name[..], &value[..]))));
        command.envs(carried.iter().map(|(name, value)| (path(name), path(value))));
    }
    let (labels, (files, appends)) = (Labels::default(), &setup.files);
    setup.labels.then(|| labels.prepare(&mut command));
    let open = |file: &Bytes| {
        open_output(file, *appends)
            .map_err(|error| Error::System(rank, format!("create {}", path(file).display()), error))
    };
    files[0].as_ref().map(open).transpose()?.map(|file| command.stdout(file));
    files[1].as_ref().map(open).transpose()?.map(|file| command.stderr(file));
    let failed = |error| Error::System(rank, format!("run `{}`", program.display()), error);
    let Some((grace, waits_for_leftovers)) = setup.stays else { return Err(failed(command.exec())) };
    let terms =
        Terms { role: Role::Plain, grace, time_limit: None, memory_limit_bytes: None, waits_for_leftovers };
    let (code, end) = run_as_child(command, terms, |child| labels.pass_on(child, rank)).map_err(failed)?;
    labels.finish();
    // The worker hangs up when the launcher may know.
    let _ = worker.sender.send(&end).and_then(|()| worker.receiver.receive::<()>());
    Ok(code)
}

/// Appending, so that both streams can go to one file.
fn open_output(file: &[u8], appends: bool) -> io::Result<File> {
    path(file).parent().map_or(Ok(()), std::fs::create_dir_all)?;
    let file = File::options().append(true).create(true).open(path(file))?;
    (!appends && file.metadata()?.len() > 0).then(|| file.set_len(0)).transpose().map(|_| file)
}

fn take_place(rank: u32, setup: &RankSetup) -> Result<(), Error> {
    let failed = |what: String| move |errno: Errno| Error::System(rank, what, errno.into());
    Tag(setup.tag).set();
    if let Some(cpus) = &setup.cpus {
        sys::set_affinity(cpus).map_err(failed(format!("be bound to CPUs {cpus}")))?;
    }
    sys::NodePolicy::new(&setup.memory_policy)
        .map_or(Ok(()), |policy| policy.apply())
        .map_err(failed("bind its memory".into()))?;
    setup.umask.into_iter().for_each(|mask| _ = umask(Mode::from_bits_truncate(mask)));
    for limit in &setup.ulimits {
        let own @ (_, hard) = limits::own(limit.kind);
        limits::set(limit.kind, limit.within(own), hard).map_err(failed("take its limits".into()))?;
    }
    match setup.open_gpus.map(|granted| (berth_topo::discover::open_gpus(), granted)) {
        Some((open, granted)) if open < granted => Err(Error::HiddenGpus(rank, open, granted)),
        _ => Ok(()),
    }
}

pub(super) fn code_of(status: WaitStatus) -> Option<u8> {
    match status {
        WaitStatus::Exited(_, code) => Some(code as u8),
        WaitStatus::Signaled(_, signal, _) => Some(128 + signal as u8),
        _ => None,
    }
}

/// Launchers signal a rank's whole group, so we pass nothing on, and only KILL ends us.
fn run_as_child(
    mut command: Command,
    terms: Terms,
    started: impl FnOnce(&mut Child) -> io::Result<()>,
) -> io::Result<(u8, RankEnd)> {
    SigSet::all().thread_block()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let _ = nix::sys::prctl::set_name(c"berth-rank");
    let terms_received =
        SignalFd::with_flags(&SigSet::from(Signal::SIGTERM), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let mut child = berth_host::child::tie_with(&mut command, Signal::SIGKILL).spawn()?;
    started(&mut child)?;
    let child = Pid::from_raw(child.id() as i32);
    let code = loop {
        let status = wait()?;
        if let Some(code) = code_of(status).filter(|_| status.pid() == Some(child)) {
            break code;
        }
    };
    let was_told = terms_received.read_signal().is_ok_and(|signal| signal.is_some());
    let end = RankEnd {
        failure: Some(code.into()).filter(|code| *code != 0 && !was_told),
        leftovers: (code == 0).then(|| see_to_leftovers(terms)).flatten(),
    };
    Ok((code, end))
}

/// As a worker does for a task without ranks. A launcher would kill them at once, and in silence.
fn see_to_leftovers(terms: Terms) -> Option<Fault> {
    let (mut supervisor, mut warned, mut named) =
        (Supervisor::new(terms, Instant::now()), tree::Warned::default(), None);
    supervisor.handle_started(Instant::now());
    supervisor.handle_exit(Outcome::Exited(0), None, Instant::now());
    while let Some(due) = supervisor.due() {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status != WaitStatus::StillAlive) {
        }
        let left = procfs::with_descendants(procfs::children(Pid::this()));
        let (activity, is_busy) = tree::activity(&left);
        supervisor.handle_census(
            Census {
                processes: left.len(),
                warned: warned.among(&left),
                activity,
                is_busy,
                ..Census::default()
            },
            Instant::now(),
        );
        while let Some(action) = supervisor.poll_action() {
            match action {
                Action::Term(_) => warned.term(left.clone(), None),
                Action::Kill(_) => tree::signal(&left, None, Signal::SIGKILL),
                Action::NameLeftovers { were_working } => {
                    named = Some(tree::as_leftovers(&left, were_working))
                }
                _ => {}
            }
        }
    }
    named
}
