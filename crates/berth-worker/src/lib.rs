//! The worker's driver: it carries out what [`berth_core::worker::Worker`] decides.
//!
//! A parent-death signal reaches only direct children, so a worker is two processes that watch each
//! other. The [`Guardian`] is the one that the user started, and [`serve`] runs in its child and
//! starts the tasks. Both adopt orphans, and whichever survives the other ends every descendant.

mod backlog;
mod chores;
mod guardian;
mod hub;
mod lane;
pub mod mpi;
pub mod nest;
pub mod observe;
mod prepare;
mod process;
mod sampler;
mod sight;
pub mod signals;
pub mod surroundings;
mod task;
mod uplink;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use berth_core::job::Site;
use berth_core::protocol::{Leave, Profile};
use berth_core::time::{Epoch, Overrides};
use berth_core::worker::{Exit, Setup};
use berth_core::{Bytes, WorkerId};
use berth_topo::Machine;
use berth_topo::ids::Inventory;
use berth_wire::{Connection, identity};
use minicbor::{Decode, Encode};

pub use self::guardian::{Guardian, Remote};
use self::hub::Hub;
pub use self::prepare::{find_program, own_environment};
pub use self::process::sys::tie_to_this_thread;
use self::surroundings::Surroundings;

/// The hidden command that calls [`serve`].
pub const SERVE_COMMAND: &str = "__worker";

/// Unlike the program's path, this is still us after an upgrade has replaced the file.
const OWN_PROGRAM: &str = "/proc/self/exe";

#[derive(Debug, Encode, Decode)]
pub struct Config {
    #[n(0)]
    pub machine: Machine,
    /// The state folder, or one with a copy of its access file.
    #[n(1)]
    pub folder: Bytes,
    #[n(2)]
    pub token: u64,
    /// Without one, the server is at the other end of a socket pair and the worker ends with it.
    #[n(3)]
    pub lease: Option<Duration>,
    #[n(4)]
    pub idle_timeout: Option<Duration>,
    #[n(5)]
    pub overrides: Overrides,
    /// Whether a `berth run` has started it.
    #[n(6)]
    pub of_run: bool,
}

/// What the guardian hears from the worker.
#[derive(Debug, Encode, Decode)]
pub enum News {
    #[n(0)]
    Joined(#[n(0)] WorkerId),
}

/// The worker's exit codes. After any other end, the guardian has to clean up.
const EXIT_CODES: [(Exit, i32); 4] =
    [(Exit::Left, 0), (Exit::Unreachable, 10), (Exit::Dismissed, 11), (Exit::OutOfTime, 12)];

fn inherited_socket(descriptor: BorrowedFd) -> io::Result<Connection> {
    Ok(Connection::trusted(UnixStream::from(descriptor.try_clone_to_owned()?)))
}

fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop)
}

/// Runs the worker, and gives its exit code. Standard input is a socket to the guardian. For a
/// worker without a lease, standard output is one to the server.
pub fn serve() -> Result<i32, berth_wire::Error> {
    // Out of the terminal's reach, and of a signal to the guardian's whole process group.
    nix::unistd::setsid().map_err(io::Error::from)?;
    let signals = signals::Stops::block()?;
    let Connection { sender: to_guardian, receiver: mut from_guardian } =
        inherited_socket(io::stdin().as_fd())?;
    let Config { machine, folder, token, lease, idle_timeout, overrides, of_run } =
        from_guardian.receive()?;
    let surroundings = Arc::new(Surroundings::detect());
    let inner = identity::process(std::process::id())?;
    let profile = Profile {
        token,
        host: identity::host(),
        processes: vec![identity::process(std::os::unix::process::parent_id())?, inner.clone()],
        capacity: machine.capacity(),
        cpus: machine.cores().iter().flat_map(|core| core.cpus.iter()).collect(),
        lease,
        allocation: surroundings.name(),
        of_run,
        slurm_node: mpi::slurm::this_node(),
        inventory: Inventory::of(&machine),
    };
    let site = Site::new(&machine, own_environment(), folder.into());
    let (lanes, silence_limit) = (lane::plan(&machine)?, profile.silence_limit());
    let epoch = Epoch { instant: Instant::now(), unix_ms: surroundings::unix_ms(SystemTime::now()) };
    let overrides = overrides.within(surroundings.parent_end_ms);
    let setup = Setup {
        machine: &machine,
        profile,
        idle_timeout,
        epoch,
        overrides,
        first_guess: surroundings.allowance(),
    };
    let (to_chores, chores) = std::sync::mpsc::channel();
    let hub = Arc::new(Hub::new(setup, site, &lanes, to_chores)?);

    for (index, cpus) in lanes.into_iter().enumerate() {
        let lane = lane::Lane::new(hub.clone(), index, cpus)?;
        thread("lane", move || lane.run())?;
    }
    let pair = if lease.is_none() { Some(inherited_socket(io::stdout().as_fd())?) } else { None };
    let (ours, whole, (to_sampler, wishes)) =
        (hub.clone(), machine.clone(), std::sync::mpsc::sync_channel(sampler::MOST_WISHES));
    thread("sampler", move || sampler::run(&ours, &whole, &wishes))?;
    let uplink =
        uplink::Uplink { hub: hub.clone(), guardian: to_guardian, sampler: to_sampler, silence_limit };
    thread("uplink", move || uplink.run(pair))?;
    let ours = hub.clone();
    thread("guardian", move || {
        while let Ok(leave) = from_guardian.receive() {
            ours.update(|worker, now| worker.handle_leave(leave, now));
        }
        ours.update(|worker, now| worker.handle_leave(Leave::Kill, now));
    })?;
    let (ours, around, cpus) = (hub.clone(), surroundings.clone(), surroundings::benchmark_cpus(&machine));
    thread("chores", move || chores::run(&chores, &ours, &around, &cpus))?;
    let ours = hub.clone();
    thread("signals", move || {
        while let Ok(signal) = signals.wait() {
            ours.update(|worker, now| worker.handle_leave(surroundings.meaning(signal), now));
        }
    })?;

    // This thread starts no process, so its children are exactly the orphans of tasks.
    let exit = hub.keep_time();
    process::tree::end_children(&[]);
    if mpi::guests::HAS_HAD_GUESTS.load(std::sync::atomic::Ordering::Relaxed) {
        process::tree::end_guests(&inner);
    }
    Ok(EXIT_CODES.iter().find(|(known, _)| *known == exit).map_or(0, |(_, code)| *code))
}
