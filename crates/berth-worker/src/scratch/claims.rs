//! Which task has brought back which file. Two that bring back one name would lose a result in silence, and
//! what a wildcard will match cannot be seen when the job is submitted.
//!
//! A claim is a link in the job's folder on this node. Its name stands for the target, and its text for the task
//! and the contents.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use xxhash_rust::xxh3::Xxh3;

use super::order::{Order, digest_of};

/// A folder of this size has a thousand claims or more. Tasks that share a name show that long before.
const MOST_FOLDER_BYTES: u64 = 64 << 10;

/// Tells whether the target is this task's to write. It is also if another has brought back the same contents.
pub(super) fn claim(order: &Order, source: &Path, target: &Path) -> io::Result<bool> {
    let shared = order.shared_folder();
    fs::create_dir_all(&shared)?;
    let link = shared.join(format!("out-{}", digest_of((order.round, target))));
    if !link.is_symlink() && fs::metadata(&shared)?.len() > MOST_FOLDER_BYTES {
        return Ok(true);
    }
    let mut hasher = Xxh3::new();
    io::copy(&mut File::open(source)?, &mut hasher)?;
    let (task, contents) = (format!("{:x}", order.task), format!("{:x}", hasher.digest128()));
    match symlink(format!("{task} {contents}"), &link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let earlier = fs::read_link(&link)?;
            let earlier = earlier.to_string_lossy();
            Ok(earlier.split_once(' ').is_some_and(|(whose, what)| whose == task || what == contents))
        }
        made => made.map(|()| true),
    }
}
