//! The two hidden commands that run between a launcher and the program: the step that every rank
//! starts with, and the launcher for tasks that use none.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use berth_core::Bytes;
use berth_core::gang::Seat;
use berth_core::job::Launcher;
use berth_topo::{CpuSet, MemoryPolicy};
use berth_wire::{Connection, identity};
use minicbor::{Decode, Encode};
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::wait::{WaitStatus, wait};
use nix::unistd::{Pid, geteuid, getpid};

use crate::process::orphans::Tag;
use crate::process::sys;

/// `__rank KEY LAUNCHER CMD…`
pub const RANK_COMMAND: &str = "__rank";
/// `__ranks KEY FIRST COUNT CMD…`
pub const RANKS_COMMAND: &str = "__ranks";

/// What a worker tells a rank.
#[derive(Encode, Decode)]
pub(super) struct Orders {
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
fn rank_variable(launcher: Launcher) -> &'static str {
    match launcher {
        Launcher::None => "BERTH_RANK",
        Launcher::OpenMpi => "OMPI_COMM_WORLD_RANK",
        Launcher::Hydra => "PMI_RANK",
        Launcher::Srun => "SLURM_PROCID",
        Launcher::Pals => "PALS_RANKID",
    }
}

/// Launchers take a lone colon for the start of another program. So words that consist of colons
/// get one more, which the step takes off.
fn is_colons(word: &[u8]) -> bool {
    !word.is_empty() && word.iter().all(|byte| *byte == b':')
}

/// What a launcher starts as each rank.
pub(super) fn command(berth: &Path, key: u64, launcher: Launcher, argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let own = [
        berth.as_os_str().as_bytes().into(),
        RANK_COMMAND.into(),
        format!("{key:016x}").into(),
        launcher.name().into(),
    ];
    own.into_iter()
        .chain(argv.into_iter().map(|word| if is_colons(&word) { [&word, &b":"[..]].concat() } else { word }))
        .collect()
}

/// What starts one node's ranks where there is no launcher.
pub(super) fn local_command(seat: &Seat, argv: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let numbers =
        [seat.key, seat.first_rank.into(), seat.ranks.into()].map(|number| number.to_string().into());
    [crate::OWN_PROGRAM.into(), RANKS_COMMAND.into()].into_iter().chain(numbers).chain(argv).collect()
}

/// Binds this process as its worker says, and replaces it by the program.
pub fn become_rank(arguments: &[OsString]) -> Result<std::convert::Infallible, String> {
    let [key, launcher, program, rest @ ..] = arguments else { return Err("there is no command".into()) };
    let key = key.to_str().and_then(|key| u64::from_str_radix(key, 16).ok());
    let launcher = Launcher::ALL.into_iter().find(|known| launcher == known.name());
    let (key, launcher) = key.zip(launcher).ok_or("this command is for Berth's own use")?;
    let variable = rank_variable(launcher);
    let rank: u32 = std::env::var(variable).ok().and_then(|rank| rank.parse().ok()).ok_or_else(|| {
        format!("the launcher has not set {variable}; is it really of the kind `{}`?", launcher.name())
    })?;

    let stream = address(key, rank).and_then(|address| UnixStream::connect_addr(&address)).ok();
    let unexpected = || {
        format!(
            "rank {rank} is not expected on {}: its task has ended, or the launcher has put it on another node than Berth",
            identity::host()
        )
    };
    let mut connection =
        Connection::trusted(stream.filter(|stream| peer(stream).is_some()).ok_or_else(unexpected)?);
    let orders: Orders = connection.receiver.receive().map_err(|_| unexpected())?;
    let failed = |what: &str, cause: &dyn std::fmt::Display| format!("rank {rank} cannot {what}: {cause}");
    sys::set_tag(Tag(orders.tag));
    if let Some(cpus) = &orders.cpus {
        sys::set_affinity(cpus)
            .map_err(|errno| failed(&format!("be bound to CPUs {cpus}"), &errno.desc()))?;
    }
    let policy = sys::NodePolicy::new(&orders.memory_policy);
    policy
        .map_or(Ok(()), |policy| policy.apply())
        .map_err(|errno| failed("bind its memory", &errno.desc()))?;
    if orders.reports {
        // The map is not worth failing for.
        let _ = connection.sender.send(&crate::observe::rank(&[getpid()], None).cpus);
        // The worker hangs up when it no longer needs the task to be running.
        let _ = connection.receiver.receive::<()>();
    }

    let unescaped = |word: &OsString| {
        OsStr::from_bytes(&word.as_bytes()[usize::from(is_colons(word.as_bytes()))..]).to_owned()
    };
    let pair = |(name, value): &(Bytes, Bytes)| {
        (OsStr::from_bytes(name).to_owned(), OsStr::from_bytes(value).to_owned())
    };
    let mut command = Command::new(unescaped(program));
    command.args(rest.iter().map(unescaped)).current_dir(OsStr::from_bytes(&orders.cwd));
    // What a launcher that does pass them on has changed in them is meant to be so.
    if std::env::var_os("BERTH_JOB").is_none() {
        command.envs(orders.inherited.iter().map(pair));
    }
    orders.removed.iter().for_each(|name| _ = command.env_remove(name));
    Err(failed(
        &format!("run `{}`", program.display()),
        &command.envs(orders.variables.iter().map(pair)).exec(),
    ))
}

/// Starts this node's ranks, and gives the exit code of the first that fails. The worker ends the rest.
pub fn start_ranks(arguments: &[OsString]) -> Result<u8, String> {
    let number = |position: usize| arguments.get(position)?.to_str()?.parse::<u64>().ok();
    let ((key, first), count) =
        number(0).zip(number(1)).zip(number(2)).ok_or("this command is for Berth's own use")?;
    let argv = arguments[3..].iter().map(|word| word.as_bytes().to_vec()).collect();
    let step = command(Path::new(crate::OWN_PROGRAM), key, Launcher::None, argv);
    for rank in first..first + count {
        Command::new(crate::OWN_PROGRAM)
            .args(step[1..].iter().map(|word| OsStr::from_bytes(word)))
            .env(rank_variable(Launcher::None), rank.to_string())
            .spawn()
            .map_err(|error| format!("cannot start rank {rank}: {error}"))?;
    }
    loop {
        match wait() {
            Ok(WaitStatus::Exited(_, code @ 1..)) => return Ok(code as u8),
            Ok(WaitStatus::Signaled(_, signal, _)) => return Ok(128 + signal as u8),
            Ok(_) => {}
            Err(nix::errno::Errno::ECHILD) => return Ok(0),
            Err(errno) => return Err(format!("cannot wait for the ranks: {}", errno.desc())),
        }
    }
}
