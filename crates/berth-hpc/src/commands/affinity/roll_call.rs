//! How the ranks of a launch meet without MPI: in a folder that all their hosts share.
//!
//! Rank 0 makes a new folder whose name starts with the launch's. Every other rank puts a file in each
//! such folder, and leaves once one of those is gone. Rank 0 reads only its own folder, so what a killed
//! launch of the same name has left cannot reach it. All waiting is done by listing a folder: NFS checks
//! a listing with its server, whereas it may remember for a minute that a name did not exist.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_topo::affinity::Host;
use xxhash_rust::xxh3::xxh3_128;

const PREFIX: &str = "affinity-";
/// Ranks on one host meet within this.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
/// Thousands of waiting ranks must not swamp a file server.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How much longer than rank 0 the others wait. Launchers kill all ranks when one fails, and it is
/// rank 0 that can say who is missing.
const HEAD_START: Duration = Duration::from_secs(5);
/// Where the number of ranks is unknown, the silence after which all are taken to have answered:
/// several of the longest pauses.
pub const QUIET: Duration = Duration::from_secs(5);
/// No launch waits this long, whatever the clocks of its hosts say.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

pub struct RollCall<'a> {
    place: &'a Path,
    prefix: String,
    timeout: Duration,
}

impl<'a> RollCall<'a> {
    pub fn new(place: &'a Path, launch: &str, timeout: Duration) -> Self {
        Self { place, prefix: format!("{PREFIX}{:032x}-", xxh3_128(launch.as_bytes())), timeout }
    }

    /// Rank 0's part. Passes on each answer, and gives the ranks that were heard, its own included.
    pub fn call(&self, size: Option<u32>, mut hear: impl FnMut(Host)) -> io::Result<BTreeSet<u32>> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.place)?;
        let folder =
            (tempfile::Builder::new().prefix(&self.prefix).permissions(Permissions::from_mode(0o700)))
                .tempdir_in(self.place)?;
        let (start, mut heard) = (Instant::now(), BTreeSet::from([0]));
        let mut last_answer = start;
        loop {
            for (name, path) in list(folder.path())? {
                if name.parse().is_ok_and(|rank| size.is_none_or(|size| rank < size) && heard.insert(rank)) {
                    let unreadable =
                        |error| io::Error::other(format!("rank {name}'s answer is unreadable: {error}"));
                    hear(minicbor::decode(&fs::read(path)?).map_err(unreadable)?);
                    last_answer = Instant::now();
                }
            }
            let is_complete = match size {
                Some(size) => heard.len() >= size as usize,
                None => heard.last() == Some(&(heard.len() as u32 - 1)) && last_answer.elapsed() >= QUIET,
            };
            if is_complete || start.elapsed() >= self.timeout {
                self.remove_abandoned();
                return Ok(heard);
            }
            pause(start);
        }
    }

    /// Any other rank's part. Says whether rank 0 has called and finished.
    pub fn answer(&self, rank: u32, answer: &Host) -> io::Result<bool> {
        let bytes = minicbor::to_vec(answer).map_err(io::Error::other)?;
        let (mut since, mut answered) = (Instant::now(), BTreeSet::new());
        while since.elapsed() < self.timeout + HEAD_START {
            let calls = list(self.place)?.into_iter().filter(|(name, _)| name.starts_with(&self.prefix));
            let calls: BTreeSet<PathBuf> = calls.map(|(_, path)| path).collect();
            // Checked first, since a new call may be from the next command of this launch.
            if !answered.is_subset(&calls) {
                return Ok(true);
            }
            for folder in calls {
                if answered.contains(&folder) {
                    continue;
                }
                let part = folder.join(format!("{rank}.part"));
                match fs::write(&part, &bytes).and_then(|()| fs::rename(&part, folder.join(rank.to_string())))
                {
                    Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                    _ => answered.insert(folder),
                };
                since = Instant::now();
            }
            pause(since);
        }
        Ok(false)
    }

    /// A rank 0 that was killed has left its folder. Failing to tidy up fails nothing.
    fn remove_abandoned(&self) {
        let is_ours = |name: &str| {
            let launch = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('-'));
            launch.is_some_and(|(hash, _)| hash.len() == 32 && u128::from_str_radix(hash, 16).is_ok())
        };
        for (name, path) in list(self.place).unwrap_or_default() {
            let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
            if is_ours(&name) && age().is_some_and(|age| age > ABANDONED) {
                let _ = fs::remove_dir_all(&path);
            }
        }
    }
}

/// Names and paths. A folder that is not there has none.
fn list(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    entries
        .map(|entry| entry.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())))
        .collect()
}

/// Adds at most a quarter to the time waited so far.
fn pause(waiting_since: Instant) {
    std::thread::sleep((waiting_since.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE));
}
