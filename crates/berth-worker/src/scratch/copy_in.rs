//! `--stage-in`. What tasks share is copied to the node once, and each gets links to that copy which it may only read.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::sys::statvfs::statvfs;
use walkdir::WalkDir;

use super::order::{Inputs, Order, Stamp, cannot, copy, digest_of};
use super::remove;
use crate::prepare::files::path;

/// In the folder of a shared input: the copy, and a digest of it that is written last. Each attempt that uses it has a
/// link to the digest, so the kernel counts them.
const COPY: &str = "copy";
const DIGEST: &str = "digest";

pub(super) fn run(order: &Order, home: &Path) -> Result<Inputs, String> {
    let mut inputs = Inputs::new();
    for (position, (written, is_shared)) in order.inputs.iter().enumerate() {
        let (source, name) = (home.join(path(written)), name_of(path(written))?);
        let mut note = |file: &Path| {
            let known = (Stamp::from(&fs::metadata(file)?), *is_shared);
            Ok(_ = inputs.insert(file.components().collect(), known))
        };
        let staged = match is_shared {
            true => link_shared(order, &source, position, &name, note),
            false => {
                mirror(&source, &name, |from, to| copy(from, to, |mode| mode | 0o200).and_then(|_| note(to)))
            }
        };
        staged.map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => format!("two of its inputs would both be {}", name.display()),
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                format!("{} has no room for its input {}", super::disk().display(), source.display())
            }
            io::ErrorKind::NotFound if berth_host::glob::has_wildcard(written) => {
                format!("there is no {}; --stage-in takes no wildcards, so name the folder", source.display())
            }
            _ => cannot("stage in", &source)(error),
        })?;
    }
    Ok(inputs)
}

/// A path below the task's folder stays as it is, so the command finds it unchanged. Of any other, the last name stays.
fn name_of(written: &Path) -> Result<PathBuf, String> {
    let parts = written.components().filter(|part| *part != Component::CurDir);
    let is_below = parts.clone().all(|part| matches!(part, Component::Normal(_)));
    let name =
        if is_below { parts.collect() } else { PathBuf::from(written.file_name().unwrap_or_default()) };
    let missing = || format!("cannot stage in `{}`, which names no file or folder", written.display());
    Some(name).filter(|name| !name.as_os_str().is_empty()).ok_or_else(missing)
}

/// Makes the folders of a tree anew, and has `file` make its files. Links are followed, since they may lead out of it.
fn mirror(from: &Path, to: &Path, mut file: impl FnMut(&Path, &Path) -> io::Result<()>) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    for entry in WalkDir::new(from).follow_links(true) {
        let entry = entry.map_err(|error| {
            if error.depth() == 0 {
                error.into_io_error().unwrap_or(io::ErrorKind::Other.into())
            } else {
                error.into()
            }
        })?;
        let target =
            PathBuf::from_iter(to.iter().chain(entry.path().strip_prefix(from).unwrap_or(entry.path())));
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir_all(target)?,
            kind if kind.is_file() => file(entry.path(), &target)?,
            _ => {
                return Err(io::Error::other(format!(
                    "{} is neither a file nor a folder",
                    entry.path().display()
                )));
            }
        }
    }
    Ok(())
}

fn digest_of_copy(folder: &Path) -> String {
    digest_of_tree(&folder.join(COPY))
}

fn digest_of_tree(top: &Path) -> String {
    let files = WalkDir::new(top).follow_links(true).sort_by_file_name().into_iter().flatten();
    digest_of(Vec::from_iter(files.filter_map(|file| Some(Stamp::from(&file.metadata().ok()?)))))
}

fn lock_of(folder: &Path) -> io::Result<File> {
    File::create(folder.with_extension("lock"))
}

fn link_shared(
    order: &Order,
    source: &Path,
    position: usize,
    name: &Path,
    mut note: impl FnMut(&Path) -> io::Result<()>,
) -> io::Result<()> {
    let (found, shared) = (fs::metadata(source)?, order.shared_folder());
    // Looking at every file of a folder loads the shared file system, so it is done only where it must be.
    let version = found.is_dir().then(|| order.era.ok_or_else(|| digest_of_tree(source)));
    let folder = shared.join(digest_of((found.dev(), Stamp::from(&found), version)));
    fs::create_dir_all(&shared)?;
    let lock = lock_of(&folder)?;
    lock.lock()?;
    if fs::read_to_string(folder.join(DIGEST)).ok() != Some(digest_of_copy(&folder)) {
        remove(&folder);
        if statvfs(".").is_ok_and(|disk| disk.blocks_available() < disk.blocks() / 2) {
            let all = fs::read_dir("../..")?.flatten();
            all.filter(|other| other.file_name().as_encoded_bytes().starts_with(b"shared."))
                .for_each(|other| drop_unused(&other.path()));
        }
        mirror(source, &folder.join(COPY), |from, to| copy(from, to, |mode| mode & !0o222).map(drop))
            .and_then(|()| fs::write(folder.join(DIGEST), digest_of_copy(&folder)))
            .inspect_err(|_| remove(&folder))?;
    }
    fs::hard_link(folder.join(DIGEST), format!("../uses.{position}"))?;
    mirror(&folder.join(COPY), name, |from, to| fs::hard_link(from, to).and_then(|()| note(to)))
}

/// Removes those of a job's shared inputs that no attempt has.
pub(super) fn drop_unused(shared: &Path) {
    for folder in fs::read_dir(shared).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if folder.is_dir()
            && let Ok(lock) = lock_of(&folder)
            && lock.try_lock().is_ok()
            && !fs::metadata(folder.join(DIGEST)).is_ok_and(|digest| digest.nlink() > 1)
        {
            remove(&folder);
        }
    }
}
