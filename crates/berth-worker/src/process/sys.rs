//! System calls for which no crate has a safe form that fits.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{io, mem, ptr};

use berth_core::Usage;
use berth_topo::{Cpu, CpuSet, MemoryPolicy};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

/// For the calling thread. `cpu_set_t` would stop at 1,024 CPUs.
pub fn set_affinity(cpus: &CpuSet) -> Result<(), Errno> {
    bind(Pid::from_raw(0), cpus)
}

/// The same for any thread.
pub fn bind(thread: Pid, cpus: &CpuSet) -> Result<(), Errno> {
    let words = cpus.words();
    // SAFETY: the kernel reads as many bytes as `words` has.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_sched_setaffinity, thread.as_raw(), size_of_val(words), words.as_ptr())
    })
    .map(drop)
}

/// Of any thread. Asking the kernel costs a twentieth of reading `/proc/PID/status`.
pub fn affinity_of(thread: Pid) -> Option<CpuSet> {
    // For 8,192 CPUs, the most that Linux can be built for.
    let mut words = [0u64; 128];
    // SAFETY: the kernel writes at most as many bytes as `words` has.
    let bytes = unsafe {
        libc::syscall(libc::SYS_sched_getaffinity, thread.as_raw(), size_of_val(&words), words.as_mut_ptr())
    };
    Some(CpuSet::from_words(words.get(..usize::try_from(bytes).ok()?.div_ceil(8))?))
}

/// Of the calling thread. `getrusage` would lag by up to a tick.
pub fn own_cpu_time() -> Duration {
    // SAFETY: `timespec` is plain numbers, and the pointer is to a live local.
    let time = unsafe {
        let mut time: libc::timespec = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Whether two processes run in the same memory, as after a `vfork`. Containers often forbid asking.
pub fn share_memory(one: Pid, other: Pid) -> Option<bool> {
    const KCMP_VM: libc::c_long = 1;
    // SAFETY: the call takes no pointer.
    let order =
        unsafe { libc::syscall(libc::SYS_kcmp, one.as_raw(), other.as_raw(), KCMP_VM, 0usize, 0usize) };
    (order >= 0).then_some(order == 0)
}

/// A child that has ended, with what it and the children that it waited for have used.
pub struct Reaped {
    pub status: ExitStatus,
    pub usage: Usage,
    pub faults: u64,
}

pub fn try_reap(pid: Pid) -> io::Result<Option<Reaped>> {
    let mut status = 0;
    // SAFETY: `rusage` is plain numbers, and both pointers are to live locals.
    let (reaped, used) = unsafe {
        let mut used: libc::rusage = mem::zeroed();
        (libc::wait4(pid.as_raw(), &mut status, libc::WNOHANG, &mut used), used)
    };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let usage = Usage {
        wall_us: 0,
        cpu_us: micros(used.ru_utime) + micros(used.ru_stime),
        max_rss_bytes: used.ru_maxrss as u64 * 1024,
        gpu_busy_us: None,
    };
    let faults = (used.ru_minflt + used.ru_majflt) as u64;
    Ok((Errno::result(reaped)? != 0).then(|| Reaped { status: ExitStatus::from_raw(status), usage, faults }))
}

/// A memory policy in the kernel's form, so that applying it allocates nothing.
pub struct NodePolicy {
    mode: i32,
    /// A bitmap, as for CPUs.
    nodes: CpuSet,
}

impl NodePolicy {
    pub fn new(policy: &MemoryPolicy) -> Option<Self> {
        let (mode, nodes) = match policy {
            MemoryPolicy::Inherit => return None,
            MemoryPolicy::Prefer(node) => (libc::MPOL_PREFERRED, std::slice::from_ref(node)),
            MemoryPolicy::Bind(nodes) => (libc::MPOL_BIND, &nodes[..]),
        };
        Some(Self { mode, nodes: nodes.iter().map(|node| Cpu(node.0)).collect() })
    }

    pub fn apply(&self) -> Result<(), Errno> {
        let words = self.nodes.words();
        // SAFETY: the kernel reads one bit fewer than it is told, which is all of `words`.
        let result = unsafe {
            libc::syscall(libc::SYS_set_mempolicy, self.mode, words.as_ptr(), words.len() * 64 + 1)
        };
        // Containers often forbid the call. A mere preference is not worth failing for.
        if self.mode == libc::MPOL_BIND { Errno::result(result).map(drop) } else { Ok(()) }
    }
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: `sigaction` is valid when zeroed; nothing is set, and the old action goes to a live local.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal as i32, ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// If whoever started us ignored SIGCHLD, the kernel would throw our children's results away.
pub fn restore_child_signal() {
    // SAFETY: the default action involves no handler.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// A program inherits which signals are ignored, but we clear its mask. Blocked, they do as little to us.
pub fn block_instead_of_ignoring() {
    let ignored = SigSet::from_iter(Signal::iterator().filter(|signal| is_ignored(*signal)));
    let _ = ignored.thread_block();
    // The C library refuses to touch its own two, which a parent may have left ignored all the same.
    for signal in ignored.iter().map(|signal| signal as i32).chain(32..=64) {
        // SAFETY: all zeros is the default action with no flags, and the kernel reads fewer bytes than these.
        unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, [0u64; 8].as_ptr(), 0usize, size_of::<u64>())
        };
    }
}

/// Takes over a descriptor that our parent has left open for us alone. Our own children do not get it.
pub fn inherit(descriptor: RawFd) -> OwnedFd {
    close_on_exec(descriptor);
    // SAFETY: the parent has named it, and this is called once for it.
    unsafe { OwnedFd::from_raw_fd(descriptor) }
}

pub fn close_on_exec(descriptor: RawFd) {
    // SAFETY: it changes a flag, and fails harmlessly if the descriptor is not open.
    unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
}

/// Whether a descriptor can tell of a process's end. RHEL 8 before 8.7 gives one that cannot be polled.
pub fn has_pidfds() -> bool {
    // SAFETY: the call takes no pointer.
    let opened = unsafe { libc::syscall(libc::SYS_pidfd_open, libc::getpid(), 0) };
    // SAFETY: the kernel has just opened it for us, and nothing else owns it.
    let pidfd = (opened >= 0).then(|| unsafe { OwnedFd::from_raw_fd(opened as RawFd) });
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).ok();
    pidfd
        .zip(epoll)
        .is_some_and(|(pidfd, epoll)| epoll.add(pidfd, EpollEvent::new(EpollFlags::EPOLLIN, 0)).is_ok())
}

/// Has a helper such as `srun` start outside the terminal's reach, and get TERM when the calling thread ends.
pub fn tie_to_this_thread(command: &mut Command) {
    berth_host::child::tie_with(command, Signal::SIGTERM).process_group(0);
}
