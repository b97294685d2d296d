//! Starting a process in its place.
//!
//! `posix_spawn` cannot bind, and `fork` copies page tables, so this is `clone` with the semantics
//! of `vfork`: the child runs in our memory, on a stack of its own, while the calling thread waits
//! for its `exec`. In that time it may only make system calls. It must not allocate, lock or panic.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, Ordering};
use std::{io, ptr};

use berth_core::job::Rlimit;
use berth_host::limits;
use berth_host::tag::Tag;
use berth_topo::{CpuSet, MemoryPolicy};
use nix::errno::Errno;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::sys;
use crate::failure::Failure;

/// The child needs a few hundred bytes. The guard below is as large, and a whole page on any machine.
const STACK_BYTES: usize = 64 << 10;

pub struct Command<'a> {
    pub file: CString,
    pub argv: Vec<CString>,
    pub inherited: Vec<&'a CStr>,
    pub variables: Vec<CString>,
    pub cwd: CString,
    /// `None` is `/dev/null`, here and below.
    pub input: Option<OwnedFd>,
    pub output: [Option<OwnedFd>; 2],
    /// One more that it gets, under the same number.
    pub extra: Option<RawFd>,
    /// See [`super::cgroup::Cgroup::entrance`].
    pub cgroup: Option<RawFd>,
    /// `None` is all of the worker's.
    pub cpus: Option<CpuSet>,
    pub memory_policy: &'a MemoryPolicy,
    /// Those that differ from the worker's: soft and hard.
    pub limits: &'a [(Rlimit, u64, u64)],
    pub umask: Option<u32>,
}

/// The end of the child's stack until its `exec`. Its thread is permanent, so it is never unmapped.
pub struct Stack(NonNull<c_void>);

// SAFETY: it is plain memory, which only its owner's child uses.
unsafe impl Send for Stack {}

impl Stack {
    pub fn new() -> nix::Result<Self> {
        const WITH_GUARD: NonZeroUsize = NonZeroUsize::new(2 * STACK_BYTES).unwrap();
        // SAFETY: a new mapping touches nothing of ours, and both offsets lie within it.
        unsafe {
            let guard = mmap_anonymous(
                None,
                WITH_GUARD,
                ProtFlags::PROT_NONE,
                MapFlags::MAP_PRIVATE | MapFlags::MAP_STACK,
            )?;
            mprotect(guard.byte_add(STACK_BYTES), STACK_BYTES, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
            Ok(Self(guard.byte_add(WITH_GUARD.get())))
        }
    }
}

/// A start can hang on a file system, in our thread or in the child. Through this, another thread gives
/// it up: either that succeeds and the program never gets to run on, or the start is through.
#[derive(Default)]
pub struct Start(AtomicI32);

impl Start {
    /// Above these, it is the child's pid.
    const PREPARING: i32 = 0;
    const ABANDONED: i32 = -1;
    const THROUGH: i32 = -2;

    /// Gives the state before, unless that was one of the two last ones.
    fn advance(&self, next: i32) -> Option<i32> {
        self.0
            .try_update(Ordering::SeqCst, Ordering::SeqCst, |state| {
                (state >= Self::PREPARING).then_some(next)
            })
            .ok()
    }

    pub fn abandon(&self) -> bool {
        let before = self.advance(Self::ABANDONED);
        before
            .filter(|pid| *pid > 0)
            .into_iter()
            .for_each(|pid| _ = killpg(Pid::from_raw(pid), Signal::SIGKILL));
        before.is_some()
    }

    pub fn is_abandoned(&self) -> bool {
        self.0.load(Ordering::SeqCst) == Self::ABANDONED
    }

    /// Tells whether the result is still wanted.
    pub fn conclude(&self) -> bool {
        self.advance(Self::THROUGH).is_some()
    }
}

pub struct Spawner {
    null: File,
    pub own_cpus: CpuSet,
    pub has_pidfds: bool,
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
struct ChildSetup<'a> {
    spawner: &'a Spawner,
    command: &'a Command<'a>,
    argv: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    cpus: Option<&'a CpuSet>,
    memory_policy: Option<sys::NodePolicy>,
    tag: Tag,
    start: &'a Start,
    failure: Option<(Stage, Errno)>,
}

impl Spawner {
    pub fn new(own_cpus: CpuSet) -> io::Result<Self> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        Ok(Self { null, own_cpus, has_pidfds: sys::has_pidfds() })
    }

    /// Gives the child's pid, and if the kernel has such, a descriptor that becomes readable when it ends.
    pub fn spawn(
        &self,
        command: &Command,
        tag: Tag,
        start: &Start,
        thread_cpus: &CpuSet,
        stack: &mut Stack,
    ) -> Result<(Pid, Option<OwnedFd>), Failure> {
        let variables =
            command.inherited.iter().copied().chain(command.variables.iter().map(CString::as_c_str));
        let mut setup = ChildSetup {
            spawner: self,
            command,
            argv: command.argv.iter().map(|argument| argument.as_ptr()).chain([ptr::null()]).collect(),
            environment: variables.map(CStr::as_ptr).chain([ptr::null()]).collect(),
            cpus: Some(command.cpus.as_ref().unwrap_or(&self.own_cpus)).filter(|cpus| *cpus != thread_cpus),
            memory_policy: sys::NodePolicy::new(command.memory_policy),
            tag,
            start,
            failure: None,
        };
        let flags = libc::CLONE_VM
            | libc::CLONE_VFORK
            | libc::SIGCHLD
            | if self.has_pidfds { libc::CLONE_PIDFD } else { 0 };
        let mut pidfd: c_int = -1;
        // SAFETY: this thread is suspended until the child has called `exec` or `_exit`, so the
        // child has `setup` and `stack` to itself, and both outlive its use of them. The stack's
        // end is aligned to 16 bytes.
        let pid =
            unsafe { libc::clone(child, stack.0.as_ptr(), flags, (&raw mut setup).cast(), &raw mut pidfd) };
        let pid = Pid::from_raw(Errno::result(pid).map_err(|errno| Failure::of("make a process", errno))?);
        // SAFETY: the kernel has just opened it for us, and nothing else owns it.
        let pidfd = (pidfd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(pidfd) });
        let Some((stage, errno)) = setup.failure else { return Ok((pid, pidfd)) };
        // Its pid is about to be free for others.
        start.advance(Start::PREPARING);
        let _ = kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None));
        Err(explain(command, stage, errno))
    }
}

extern "C" fn child(setup: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `ChildSetup` and does not touch them until we are done.
    let setup = unsafe { &mut *setup.cast::<ChildSetup>() };
    let Err(failure) = become_task(setup);
    setup.failure = Some(failure);
    // SAFETY: unlike `exit`, it runs no clean-up in the memory that we share.
    unsafe { libc::_exit(127) }
}

fn become_task(setup: &ChildSetup) -> Result<std::convert::Infallible, (Stage, Errno)> {
    let ChildSetup { spawner, command, .. } = setup;
    let at = |stage| move |errno| (stage, errno);
    nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0)).map_err(at(Stage::Setup))?;
    setup.start.advance(Pid::this().as_raw()).ok_or((Stage::Setup, Errno::ECANCELED))?;
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).map_err(at(Stage::Setup))?;
    setup.tag.set();
    if let Some(cgroup) = command.cgroup {
        // SAFETY: the kernel reads one byte of a constant.
        Errno::result(unsafe { libc::write(cgroup, c"0".as_ptr().cast(), 1) }).map_err(at(Stage::Setup))?;
    }
    setup.cpus.map_or(Ok(()), sys::set_affinity).map_err(at(Stage::Cpus))?;
    setup.memory_policy.as_ref().map_or(Ok(()), sys::NodePolicy::apply).map_err(at(Stage::Memory))?;
    for (source, target) in [&command.input, &command.output[0], &command.output[1]].into_iter().zip(0..) {
        // SAFETY: the child has its own table of descriptors, so nothing of ours is closed.
        let result = unsafe {
            libc::dup2(source.as_ref().map_or(spawner.null.as_raw_fd(), AsRawFd::as_raw_fd), target)
        };
        Errno::result(result).map_err(at(Stage::Setup))?;
    }
    if let Some(extra) = command.extra {
        // SAFETY: it changes a flag in the child's own table.
        Errno::result(unsafe { libc::fcntl(extra, libc::F_SETFD, 0) }).map_err(at(Stage::Setup))?;
    }
    command
        .limits
        .iter()
        .try_for_each(|(kind, soft, hard)| limits::set(*kind, *soft, *hard))
        .map_err(at(Stage::Setup))?;
    command.umask.into_iter().for_each(|mask| _ = umask(Mode::from_bits_truncate(mask)));
    // SAFETY: the child has its own working folder, and the string is terminated.
    Errno::result(unsafe { libc::chdir(command.cwd.as_ptr()) }).map_err(at(Stage::Folder))?;
    SigSet::empty().thread_set_mask().map_err(at(Stage::Setup))?;
    // SAFETY: both lists end with a null pointer, and point into strings that `command` keeps alive.
    unsafe { libc::execve(command.file.as_ptr(), setup.argv.as_ptr(), setup.environment.as_ptr()) };
    Err((Stage::Exec, Errno::last()))
}

fn explain(command: &Command, stage: Stage, errno: Errno) -> Failure {
    let (file, cause) = (command.argv.first().unwrap_or(&command.file).to_string_lossy(), errno.desc());
    let exists = std::fs::exists(&*command.file.to_string_lossy()).unwrap_or(false);
    Failure::Cause(match (stage, errno) {
        (Stage::Exec, Errno::EAGAIN | Errno::ENFILE) => return Failure::of("run it", errno),
        (Stage::Exec, Errno::E2BIG) => {
            "its arguments and variables are longer than Linux allows: 128 KiB each, and about 2 MiB in all"
                .into()
        }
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
    })
}
