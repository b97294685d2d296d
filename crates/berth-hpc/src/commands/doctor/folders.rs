//! The file systems of the state folder and of scratch folders.

use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use berth_topo::Size;
use nix::sys::statfs::statfs;

use super::Check;
use crate::show;

/// Every commit waits for one, and every link of a chain for a commit.
const SLOW_SYNC: Duration = Duration::from_millis(50);
const LITTLE_ROOM_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Reach {
    Memory,
    Node,
    Network,
}

/// By the numbers that `statfs` gives.
const KINDS: [(u32, &str, Reach); 14] = [
    (0x0102_1994, "tmpfs", Reach::Memory),
    (0x8584_58f6, "ramfs", Reach::Memory),
    (0xef53, "ext4", Reach::Node),
    (0x5846_5342, "XFS", Reach::Node),
    (0x9123_683e, "Btrfs", Reach::Node),
    (0x2fc1_2fc1, "ZFS", Reach::Node),
    (0x794c_7630, "overlayfs", Reach::Node),
    (0x6969, "NFS", Reach::Network),
    (0x0bd0_0bd0, "Lustre", Reach::Network),
    (0x4750_4653, "GPFS", Reach::Network),
    (0x1983_0326, "BeeGFS", Reach::Network),
    (0x00c3_6400, "CephFS", Reach::Network),
    (0xaad7_aaea, "PanFS", Reach::Network),
    (0x5346_414f, "AFS", Reach::Network),
];

struct Disk {
    fact: String,
    reach: Option<Reach>,
    free_bytes: u64,
    sync: Duration,
}

/// For a folder that is yet to be made.
pub(super) fn nearest(folder: &Path) -> &Path {
    folder.ancestors().find(|part| part.exists()).unwrap_or(folder)
}

fn examine(folder: &Path) -> io::Result<Disk> {
    let (found, mut file) = (statfs(nearest(folder))?, tempfile::tempfile_in(nearest(folder))?);
    let mut time = |_| {
        let begun = Instant::now();
        file.write_all(&[0; 4096]).and_then(|()| file.sync_data()).map(|()| begun.elapsed())
    };
    let mut times = (0..5).map(&mut time).collect::<io::Result<Vec<_>>>()?;
    times.sort();
    let (number, sync) = (found.filesystem_type().0 as u32, times[times.len() / 2]);
    let (kind, free_bytes) =
        (KINDS.iter().find(|kind| kind.0 == number), found.blocks_available() * found.block_size() as u64);
    let name = kind.map_or(format!("a file system of type {number:#x}"), |kind| kind.1.into());
    let fact = format!("{name}, {} free, a sync takes {}", Size(free_bytes), show::duration(sync));
    Ok(Disk { fact, reach: kind.map(|kind| kind.2), free_bytes, sync })
}

fn unusable(folder: &Path, error: &io::Error, remedy: &str) -> Check {
    Check::fail(
        format!("cannot be written: {}", error.kind()),
        format!("It is {}. {remedy}", folder.display()),
    )
}

pub(super) fn state(folder: &Path) -> Check {
    let remedy = "Name another with --dir or BERTH_DIR.";
    let why = match examine(folder) {
        Err(error) => return unusable(folder, &error, remedy),
        Ok(Disk { fact, reach: Some(Reach::Memory), .. }) => {
            (fact, "is in memory, and so lost with this node")
        }
        Ok(Disk { fact, reach: Some(Reach::Node), .. }) if super::node::is_on_a_cluster() => {
            (fact, "is on this node's own disk, so workers on other nodes may not see it")
        }
        Ok(Disk { fact, free_bytes: ..LITTLE_ROOM_BYTES, .. }) => {
            (fact, "has little room for results and output")
        }
        Ok(Disk { fact, sync, .. }) if sync > SLOW_SYNC => {
            (fact, "is slow, which delays submissions and dependent tasks")
        }
        Ok(Disk { fact, .. }) => return Check::ok(fact),
    };
    Check::advise(why.0, format!("{} {}. {remedy}", folder.display(), why.1))
}

pub(super) fn scratch(_: &Path) -> Check {
    let (folder, remedy) =
        (berth_worker::scratch::disk(), "Set BERTH_SCRATCH_ROOT to a local disk where workers start.");
    let why = match examine(&folder) {
        Err(error) => return unusable(&folder, &error, remedy),
        Ok(Disk { fact, reach: Some(Reach::Memory), .. }) => {
            (fact, "is in memory, so files there take from the tasks' memory")
        }
        Ok(Disk { fact, reach: Some(Reach::Network), .. }) => {
            (fact, "is on the network, so --scratch would gain nothing")
        }
        Ok(Disk { fact, free_bytes: ..LITTLE_ROOM_BYTES, .. }) => (fact, "has little room"),
        Ok(Disk { fact, .. }) => return Check::ok(fact),
    };
    Check::advise(why.0, format!("{} {}. {remedy}", folder.display(), why.1))
}
