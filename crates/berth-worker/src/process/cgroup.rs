//! A cgroup for a task, where the worker's own is delegated to its user. The kernel then keeps it to its memory limit,
//! knows its peak, and lets none of its processes escape.
//!
//! ```text
//! DELEGATED/berth-others/        whoever was in the delegated one: only a cgroup without processes can be divided
//!           berth-WORKER/TAG/    a task
//! ```
//!
//! Making one takes longer than a brief task runs. So only tasks that state their memory get one, and nothing is
//! changed before the first of them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use berth_host::procfs;
use berth_host::tag::Tag;
use nix::unistd::{Pid, geteuid};
use walkdir::WalkDir;

const OTHERS: &str = "berth-others";
/// Processes may be born in a cgroup while it is being emptied.
const MOST_ROUNDS: usize = 20;

fn members(cgroup: &Path) -> Vec<Pid> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    // One of another namespace is listed as 0, which would mean our own group to `kill`.
    listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 0).map(Pid::from_raw).collect()
}

fn move_all(from: &Path, to: &Path) {
    members(from).iter().for_each(|pid| _ = fs::write(to.join("cgroup.procs"), pid.to_string()));
}

fn remove(cgroup: &Path) {
    let all = WalkDir::new(cgroup).contents_first(true).into_iter().flatten();
    all.filter(|entry| entry.file_type().is_dir()).for_each(|entry| _ = fs::remove_dir(entry.path()));
}

/// The cgroup that a worker may divide, or else why there is none.
pub fn delegated() -> Result<PathBuf, &'static str> {
    if std::env::var_os("BERTH_CGROUP").is_some_and(|wish| wish == "none") {
        return Err("BERTH_CGROUP is none");
    }
    let mut own = berth_topo::discover::own_cgroup().ok_or("no cgroup is mounted")?;
    let is_divided = own.ends_with(OTHERS) && own.pop();
    let controllers = fs::read_to_string(own.join("cgroup.controllers"))
        .map_err(|_| "memory is under cgroups of version 1")?;
    let is_writable = |name| {
        let file = own.join(name);
        fs::metadata(&file).is_ok_and(|found| found.uid() == geteuid().as_raw())
            && File::options().write(true).open(file).is_ok()
    };
    // All cgroups belong to root, so that one takes only a cgroup which was made for this command.
    let is_ours_alone = || {
        let ours = Vec::from_iter(procfs::ancestors(Pid::this()).chain([Pid::this()]));
        members(&own).iter().all(|pid| ours.contains(pid) && pid.as_raw() != 1)
    };
    if !controllers.split_whitespace().any(|name| name == "memory") {
        Err("the cgroup has no memory controller")
    } else if !["cgroup.procs", "cgroup.subtree_control"].into_iter().all(is_writable)
        || (geteuid().is_root() && !is_divided && !is_ours_alone())
    {
        Err("the cgroup is not delegated to this user")
    } else {
        Ok(own)
    }
}

fn name_of(token: u64) -> String {
    format!("berth-{token:016x}")
}

/// For a worker of which no task is left. The last to go leaves the cgroup as it was found.
pub fn give_back(token: u64) {
    let Some(others) = berth_topo::discover::own_cgroup().filter(|own| own.ends_with(OTHERS)) else { return };
    let base = others.parent().unwrap_or(&others);
    remove(&base.join(name_of(token)));
    let parts = fs::read_dir(base).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    if parts.count() == 1 && fs::write(base.join("cgroup.subtree_control"), "-memory").is_ok() {
        move_all(&others, base);
        let _ = fs::remove_dir(&others);
    }
}

pub struct Cgroups {
    pub delegated: Option<PathBuf>,
    token: u64,
    own: OnceLock<Option<PathBuf>>,
}

impl Cgroups {
    pub fn new(token: u64) -> Self {
        Self { delegated: delegated().ok(), token, own: OnceLock::new() }
    }

    fn divide(&self, base: &Path) -> io::Result<PathBuf> {
        let (own, others) = (base.join(name_of(self.token)), base.join(OTHERS));
        fs::create_dir_all(&own).and(fs::create_dir_all(&others))?;
        let enable = |cgroup: &Path| fs::write(cgroup.join("cgroup.subtree_control"), "+memory");
        let empty = |_| {
            move_all(base, &others);
            enable(base).is_ok()
        };
        (0..MOST_ROUNDS).any(empty);
        enable(&own).map(|()| own)
    }

    /// Without one, the task is contained by looking.
    pub fn for_task(&self, tag: Tag, limit_bytes: Option<u64>) -> Option<Cgroup> {
        let base = self.delegated.as_ref()?;
        let warn = |error: &io::Error| {
            tracing::warn!(
                "cannot divide the cgroup {} ({error}), so memory is limited by looking",
                base.display()
            )
        };
        let folder = self
            .own
            .get_or_init(|| self.divide(base).inspect_err(warn).ok())
            .as_ref()?
            .join(tag.0.to_string());
        fs::create_dir(&folder).ok()?;
        let entrance = File::options().write(true).open(folder.join("cgroup.procs"));
        let cgroup = Cgroup { entrance: entrance.inspect_err(|_| remove(&folder)).ok()?, folder };
        if let Some(bytes) = limit_bytes {
            fs::write(cgroup.folder.join("memory.max"), bytes.to_string()).ok()?;
            // Without swap there is no such file. The other has the whole task end, and not only its largest process.
            let _ = fs::write(cgroup.folder.join("memory.swap.max"), "0");
            let _ = fs::write(cgroup.folder.join("memory.oom.group"), "1");
        }
        Some(cgroup)
    }
}

pub struct Cgroup {
    folder: PathBuf,
    entrance: File,
}

impl Cgroup {
    /// A process joins by writing 0 to it.
    pub fn entrance(&self) -> RawFd {
        self.entrance.as_raw_fd()
    }

    /// Also those of a Berth inside it, which may have divided it further.
    pub fn processes(&self) -> Vec<Pid> {
        let all = WalkDir::new(&self.folder).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
        all.flat_map(|entry| members(entry.path())).collect()
    }

    /// At one stroke, since Linux 5.14.
    pub fn kill(&self) {
        let _ = fs::write(self.folder.join("cgroup.kill"), "1");
    }

    fn number(&self, file: &str, key: &str) -> Option<u64> {
        let text = fs::read_to_string(self.folder.join(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
    }

    pub fn has_run_out(&self) -> bool {
        self.number("memory.events", "oom_kill ") > Some(0)
    }

    /// Known since Linux 5.19. Files that are still cached for it are taken off, since it can do without them.
    pub fn peak_bytes(&self) -> Option<u64> {
        let cached =
            self.number("memory.stat", "file ")?.saturating_sub(self.number("memory.stat", "shmem ")?);
        Some(self.number("memory.peak", "")?.saturating_sub(cached))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.folder);
    }
}
