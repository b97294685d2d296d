//! `ulimit`: which of a submitter's limits go with a job, and what tasks then get.

use berth_core::job::{Rlimit, Ulimit};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, getsid};

use crate::procfs::{self, Stat};

fn resource(kind: Rlimit) -> Resource {
    match kind {
        Rlimit::Stack => Resource::RLIMIT_STACK,
        Rlimit::OpenFiles => Resource::RLIMIT_NOFILE,
        Rlimit::LockedMemory => Resource::RLIMIT_MEMLOCK,
        Rlimit::CoreFile => Resource::RLIMIT_CORE,
        Rlimit::AddressSpace => Resource::RLIMIT_AS,
        Rlimit::Data => Resource::RLIMIT_DATA,
        Rlimit::FileSize => Resource::RLIMIT_FSIZE,
        Rlimit::CpuTime => Resource::RLIMIT_CPU,
        Rlimit::Processes => Resource::RLIMIT_NPROC,
    }
}

/// Ours, soft and hard. Without a limit, it is the largest number.
pub fn own(kind: Rlimit) -> (u64, u64) {
    getrlimit(resource(kind)).unwrap_or((u64::MAX, u64::MAX))
}

/// For the calling process. It only makes a system call.
pub fn set(kind: Rlimit, soft: u64, hard: u64) -> nix::Result<()> {
    setrlimit(resource(kind), soft, hard)
}

/// Raises our limit on open files as far as we may, and gives it.
pub fn raise_open_files() -> u64 {
    let (soft, hard) = own(Rlimit::OpenFiles);
    set(Rlimit::OpenFiles, hard, hard).map_or(soft, |()| hard)
}

/// Those that go with a job which this process submits.
///
/// Sites keep login nodes on tight limits, which would kill tasks. So a limit counts as chosen only
/// if it differs from that of whatever began the session, such as `sshd`. Of the others, only those
/// go along of which more does no harm.
pub fn of_submitter(pid: Pid) -> Vec<Ulimit> {
    let opener =
        getsid(Some(pid)).ok().and_then(Stat::of).map(|leader| leader.parent).filter(|pid| pid.as_raw() > 0);
    let (now, at_login) = (procfs::soft_limits(pid), procfs::soft_limits(opener.unwrap_or(Pid::from_raw(1))));
    let limit = |kind: Rlimit| {
        let number = resource(kind) as usize;
        let soft = *now.get(number)?;
        let is_chosen = at_login.get(number).is_some_and(|usual| *usual != soft);
        let may_only_raise = matches!(kind, Rlimit::Stack | Rlimit::OpenFiles | Rlimit::LockedMemory);
        (is_chosen || may_only_raise).then_some(Ulimit { kind, soft, is_chosen })
    };
    Rlimit::ALL.into_iter().filter_map(limit).collect()
}
