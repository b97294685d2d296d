//! The worker's driver: it carries out what [`berth_core::worker::Worker`] decides.
//!
//! A parent-death signal reaches only direct children, so a worker is two processes that watch each
//! other. The [`Guardian`] is the one that the user started, and [`serve`] runs in its child and
//! starts the tasks. Both adopt orphans, and whichever survives the other ends every descendant.

mod background;
mod backlog;
mod bindings;
mod config;
mod cut_off;
mod failure;
mod guardian;
mod hub;
mod interpreters;
mod lane;
pub mod launchers;
pub mod nest;
mod node;
pub mod observe;
mod prepare;
mod process;
pub mod ranks;
mod results;
mod sampler;
pub mod scratch;
pub mod signals;
pub mod surroundings;
mod task;
mod uplink;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use berth_core::job::WorkerContext;
use berth_core::protocol::{self, Leave, Profile};
use berth_core::time::Epoch;
use berth_core::worker::Setup;
use berth_host::identity;
use berth_host::tag::Tag;
use berth_topo::CpuSet;
use berth_topo::ids::Inventory;
use berth_wire::Connection;
use nix::sys::signal::{SigSet, Signal};

use self::config::EXIT_CODES;
pub use self::config::{Config, News, SERVE_COMMAND};
pub use self::failure::Failure;
pub use self::guardian::{Guardian, Remote};
use self::hub::Hub;
use self::node::Node;
pub use self::prepare::container::Entrance;
pub use self::prepare::own_environment;
pub use self::process::cgroup::delegated as delegated_cgroup;
use self::process::inheritance;
pub use self::process::sys::tie_to_this_thread;
pub use self::sampler::wake_nvidia_driver;
use self::surroundings::Surroundings;

fn inherited_socket(descriptor: BorrowedFd) -> io::Result<Connection> {
    Ok(Connection::trusted(UnixStream::from(descriptor.try_clone_to_owned()?)))
}

fn thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(body).map(drop)
}

/// Runs the worker, and gives its exit code. Standard input is a socket to the guardian. For a
/// worker without a lease, standard output is one to the server.
pub fn serve() -> Result<i32, Failure> {
    start_and_run().map_err(|error| match error {
        berth_wire::Error::Io(error) => Failure::of("set itself up", error),
        other => Failure::Cause(other.to_string()),
    })
}

fn start_and_run() -> Result<i32, berth_wire::Error> {
    // Out of the terminal's reach, and of a signal to the guardian's whole process group.
    nix::unistd::setsid().map_err(io::Error::from)?;
    let signals = signals::Stops::block()?;
    let Connection { sender: to_guardian, receiver: mut from_guardian, .. } =
        inherited_socket(io::stdin().as_fd())?;
    let Config { machine, folder, token, lease, idle_timeout, overrides, of_run, passed_on } =
        from_guardian.receive()?;
    inheritance::keep_from_tasks(&passed_on);
    if !Tag::can_be_set() {
        tracing::warn!(
            "`ulimit -x` and `ulimit -R` both have a hard limit, so a task's daemons may outlast it, and a Berth in a task does not know its share; lift one of them"
        );
    }
    let surroundings = Arc::new(Surroundings::detect());
    let inner = identity::process(std::process::id())?;
    let cgroups = process::cgroup::Cgroups::new(token);
    let profile = Profile {
        token,
        host: identity::host(),
        processes: vec![identity::process(std::os::unix::process::parent_id())?, inner.clone()],
        capacity: machine.capacity(),
        cpus: machine.cores().iter().flat_map(|core| core.cpus.iter()).collect(),
        lease,
        allocation: surroundings.name(),
        of_run,
        slurm_node: launchers::slurm::this_node(),
        protocol: Some(protocol::VERSION),
        inventory: Inventory::of(&machine),
        cgroup: cgroups.delegated.as_ref().map(|folder| folder.display().to_string()),
    };
    let mut context = WorkerContext::new(&machine, own_environment(), folder.into());
    context.results_folder =
        results::new_folder(token).map(|folder| folder.into_os_string().into_encoded_bytes());
    context.scratch_folder = scratch::folder_of(token);
    let (lanes, silence_limit) = (lane::plan(&machine)?, profile.silence_limit());
    let epoch = Epoch { instant: Instant::now(), unix_ms: surroundings::unix_ms(SystemTime::now()) };
    let overrides = overrides.within(surroundings.parent_end_ms);
    let own_cpus =
        if machine.described { lanes.iter().flat_map(CpuSet::iter).collect() } else { profile.cpus.clone() };
    let node = Node::new(&machine, context, cgroups, own_cpus)?;
    let setup = Setup {
        machine: &machine,
        profile,
        idle_timeout,
        epoch,
        overrides,
        first_guess: surroundings.allowance(),
    };
    let (to_background, work) = std::sync::mpsc::channel();
    let (to_sampler, wishes) = std::sync::mpsc::sync_channel(sampler::MOST_WISHES);
    let hub = Arc::new(Hub::new(setup, node, &lanes, to_background, to_sampler)?);
    if !hub.node.spawner.has_pidfds {
        let (ours, ends) = (hub.clone(), SigSet::from(Signal::SIGCHLD));
        ends.thread_block().map_err(io::Error::from)?;
        thread("children", move || {
            while ends.wait().is_ok() {
                ours.wake_lanes()
            }
        })?;
    }
    lane::threads::start(&hub, lanes)?;
    let (most_tasks, shortage) = inheritance::most_tasks();
    hub.update(|worker, _| worker.handle_limit(most_tasks, shortage));
    let pair = if lease.is_none() { Some(inherited_socket(io::stdout().as_fd())?) } else { None };
    let (ours, whole) = (hub.clone(), machine.clone());
    thread("sampler", move || sampler::run(&ours, &whole, &wishes))?;
    let uplink = uplink::Uplink { hub: hub.clone(), guardian: to_guardian, silence_limit };
    thread("uplink", move || uplink.run(pair))?;
    let ours = hub.clone();
    thread("guardian", move || {
        while let Ok(leave) = from_guardian.receive() {
            ours.update(|worker, now| worker.handle_leave(leave, now));
        }
        ours.update(|worker, now| worker.handle_leave(Leave::Kill, now));
    })?;
    let (ours, around, cpus) = (hub.clone(), surroundings.clone(), surroundings::benchmark_cpus(&machine));
    thread("background", move || background::run(&work, &ours, &around, &cpus))?;
    let ours = hub.clone();
    thread("signals", move || {
        while let Ok(signal) = signals.wait() {
            ours.update(|worker, now| worker.handle_leave(surroundings.meaning(signal), now));
        }
    })?;

    // This thread starts no process, so its children are exactly the orphans of tasks.
    let exit = hub.keep_time();
    hub.node.interpreters.retire_all(&hub.node.orphans);
    process::tree::end_children(&[]);
    if ranks::table::HAS_HAD_RANKS.load(std::sync::atomic::Ordering::Relaxed) {
        process::tree::end_ranks(&inner);
    }
    hub.node.confinement.remove_links();
    guardian::clear_away(token);
    Ok(EXIT_CODES.iter().find(|(known, _)| *known == exit).map_or(0, |(_, code)| *code))
}
