//! Starting a process in its place.
//!
//! `posix_spawn` cannot bind, and `fork` copies page tables, so this is `clone` with the semantics
//! of `vfork`: the child runs in our memory, on a stack of its own, while the calling thread waits
//! for its `exec`. In that time it may only make system calls. It must not allocate, lock or panic.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{io, ptr};

use berth_topo::{CpuSet, MemoryPolicy};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::orphans::Tag;
use super::sys;

pub struct Command<'a> {
    pub file: CString,
    pub argv: Vec<CString>,
    pub inherited: Vec<&'a CStr>,
    pub variables: Vec<CString>,
    pub cwd: CString,
    /// `None` is `/dev/null`, which is also every task's input.
    pub output: [Option<OwnedFd>; 2],
    /// `None` is all of the worker's.
    pub cpus: Option<CpuSet>,
    pub memory_policy: &'a MemoryPolicy,
}

/// The child's stack until its `exec`. It needs a few hundred bytes.
pub struct Stack(Box<[MaybeUninit<u128>]>);

impl Stack {
    pub fn new() -> Self {
        Self(Box::new_uninit_slice(4096))
    }
}

pub struct Spawner {
    null: File,
    pub own_cpus: CpuSet,
    /// The limit on open files that we were given, if we have raised ours.
    open_files: Option<(u64, u64)>,
    most_locks: u64,
}

#[derive(Clone, Copy)]
enum Stage {
    Setup,
    Cpus,
    Memory,
    Folder,
    Exec,
}

/// What the child reads, and where it leaves its failure.
struct Orders<'a> {
    spawner: &'a Spawner,
    command: &'a Command<'a>,
    argv: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    cpus: Option<&'a CpuSet>,
    memory_policy: Option<sys::NodePolicy>,
    tag: Tag,
    failure: Option<(Stage, Errno)>,
}

impl Spawner {
    pub fn new(own_cpus: CpuSet) -> io::Result<Self> {
        // Each running task takes three descriptors. Tasks get the old limit back: `select` breaks above it.
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let raised = soft < hard && setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok();
        let null = File::options().read(true).write(true).open("/dev/null")?;
        Ok(Self {
            null,
            own_cpus,
            open_files: raised.then_some((soft, hard)),
            most_locks: getrlimit(Resource::RLIMIT_LOCKS)?.1,
        })
    }

    /// Gives the child's pid and a descriptor that becomes readable when it ends.
    pub fn spawn(
        &self,
        command: &Command,
        tag: Tag,
        thread_cpus: &CpuSet,
        stack: &mut Stack,
    ) -> Result<(Pid, OwnedFd), String> {
        let variables =
            command.inherited.iter().copied().chain(command.variables.iter().map(CString::as_c_str));
        let mut orders = Orders {
            spawner: self,
            command,
            argv: command.argv.iter().map(|argument| argument.as_ptr()).chain([ptr::null()]).collect(),
            environment: variables.map(CStr::as_ptr).chain([ptr::null()]).collect(),
            cpus: Some(command.cpus.as_ref().unwrap_or(&self.own_cpus)).filter(|cpus| *cpus != thread_cpus),
            memory_policy: sys::NodePolicy::new(command.memory_policy),
            tag,
            failure: None,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD | libc::SIGCHLD;
        let mut pidfd: c_int = -1;
        // SAFETY: this thread is suspended until the child has called `exec` or `_exit`, so the
        // child has `orders` and `stack` to itself, and both outlive its use of them. The stack's
        // end is aligned to 16 bytes.
        let pid = unsafe {
            libc::clone(
                child,
                stack.0.as_mut_ptr_range().end.cast(),
                flags,
                (&raw mut orders).cast(),
                &raw mut pidfd,
            )
        };
        let pid = Pid::from_raw(
            Errno::result(pid).map_err(|errno| format!("cannot make a process: {}", errno.desc()))?,
        );
        // SAFETY: the kernel has just opened it for us, and nothing else owns it.
        let pidfd = (pidfd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) });
        match (orders.failure, pidfd) {
            (None, Some(pidfd)) => Ok((pid, pidfd)),
            (failure, _) => {
                let _ = kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None));
                Err(failure.map_or("the kernel is too old: it has no pidfd".into(), |(stage, errno)| {
                    explain(command, stage, errno)
                }))
            }
        }
    }
}

extern "C" fn child(orders: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Orders` and does not touch them until we are done.
    let orders = unsafe { &mut *orders.cast::<Orders>() };
    let Err(failure) = become_task(orders);
    orders.failure = Some(failure);
    // SAFETY: unlike `exit`, it runs no clean-up in the memory that we share.
    unsafe { libc::_exit(127) }
}

fn become_task(orders: &Orders) -> Result<std::convert::Infallible, (Stage, Errno)> {
    let Orders { spawner, command, .. } = orders;
    let at = |stage| move |errno| (stage, errno);
    nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).map_err(at(Stage::Setup))?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).map_err(at(Stage::Setup))?;
    // Under a low hard limit the task goes untagged, which `orphans` copes with.
    let _ = setrlimit(Resource::RLIMIT_LOCKS, orders.tag.0, spawner.most_locks);
    orders.cpus.map_or(Ok(()), sys::set_affinity).map_err(at(Stage::Cpus))?;
    orders.memory_policy.as_ref().map_or(Ok(()), sys::NodePolicy::apply).map_err(at(Stage::Memory))?;
    for (source, target) in [&None, &command.output[0], &command.output[1]].into_iter().zip(0..) {
        // SAFETY: the child has its own table of descriptors, so nothing of ours is closed.
        let result = unsafe {
            libc::dup2(source.as_ref().map_or(spawner.null.as_raw_fd(), AsRawFd::as_raw_fd), target)
        };
        Errno::result(result).map_err(at(Stage::Setup))?;
    }
    if let Some((soft, hard)) = spawner.open_files {
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard).map_err(at(Stage::Setup))?;
    }
    // SAFETY: the child has its own working folder, and the string is terminated.
    Errno::result(unsafe { libc::chdir(command.cwd.as_ptr()) }).map_err(at(Stage::Folder))?;
    // SAFETY: the child has its own table of actions. Rust ignores SIGPIPE, and programs expect it not to be.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    SigSet::empty().thread_set_mask().map_err(at(Stage::Setup))?;
    // SAFETY: both lists end with a null pointer, and point into strings that `command` keeps alive.
    unsafe { libc::execve(command.file.as_ptr(), orders.argv.as_ptr(), orders.environment.as_ptr()) };
    Err((Stage::Exec, Errno::last()))
}

fn explain(command: &Command, stage: Stage, errno: Errno) -> String {
    let (file, cause) = (command.argv.first().unwrap_or(&command.file).to_string_lossy(), errno.desc());
    let exists = std::fs::exists(&*command.file.to_string_lossy()).unwrap_or(false);
    match (stage, errno) {
        (Stage::Setup, _) => format!("cannot set up its process: {cause}"),
        (Stage::Cpus, _) => {
            format!("cannot bind it to CPUs {}: {cause}", command.cpus.clone().unwrap_or_default())
        }
        (Stage::Memory, _) => format!("cannot bind its memory: {cause}"),
        (Stage::Folder, _) => format!("cannot enter the folder {}: {cause}", command.cwd.to_string_lossy()),
        (Stage::Exec, Errno::ENOEXEC) => {
            format!("`{file}` is neither a program for this machine nor a script that starts with #!")
        }
        (Stage::Exec, Errno::ENOENT) if exists => {
            format!(
                "the interpreter of `{file}` was not found; check its #! line, and that it has no Windows line ends"
            )
        }
        (Stage::Exec, _) => format!("cannot run `{file}`: {cause}"),
    }
}
