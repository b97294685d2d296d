//! Who may write to a state folder. It needs no file locks, which shared file systems often lack.
//!
//! The owner is named in the file `owner.N` with the highest N. To become the owner is to create
//! the next one, which only one process can do, and to remove the older ones, which tells their
//! writers that they have been replaced. The file's time of change is the owner's lease.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use berth_core::protocol::Process;
use berth_host::identity;

use crate::error::{Error, cannot};
use crate::holder::{Holder, Kind};
use crate::reserve::Reserve;

impl Holder {
    fn holds(&self) -> bool {
        self.is_alive().unwrap_or(self.silent_for < Owner::LEASE)
    }
}

/// Whether a living owner may be replaced.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    IfFree,
    TakeOver,
}

pub struct Owner {
    pub folder: PathBuf,
    file: PathBuf,
    pub(crate) kind: Kind,
    /// Set if the last owner might still be running, and writing.
    pub(crate) contested: bool,
}

impl Owner {
    pub const RENEWAL: Duration = Duration::from_secs(2);
    /// Long enough for a stalled file system and for clocks that differ by seconds.
    pub const LEASE: Duration = Duration::from_secs(60);

    /// The process that has the folder now, as far as can be told.
    pub fn current(folder: &Path) -> Result<Option<Holder>, Error> {
        Ok(Self::last(folder)?.filter(Holder::holds))
    }

    /// The process that had the folder last, unless it gave it up in good order.
    pub fn last(folder: &Path) -> Result<Option<Holder>, Error> {
        Ok(newest(folder)?.1)
    }

    /// Creates the folder if need be.
    pub fn claim(folder: &Path, kind: Kind, claim: Claim) -> Result<Self, Error> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(cannot("create", folder))?;
        // A folder that was made for us is ours to close. In one that has other uses, each of our
        // files is private by itself.
        if fs::read_dir(folder).map_err(cannot("read", folder))?.next().is_none() {
            let _ = fs::set_permissions(folder, fs::Permissions::from_mode(0o700));
        }
        let Process { space, pid, start_ticks } = identity::process(std::process::id())?;
        let us = Holder { kind, host: identity::host(), pid, space, start_ticks, silent_for: Duration::ZERO };
        loop {
            let (generation, holder) = newest(folder)?;
            if let Some(holder) = holder.clone().filter(|holder| holder.holds() && claim == Claim::IfFree) {
                return Err(Error::Owned { folder: folder.to_owned(), holder: Box::new(holder) });
            }
            let file = path(folder, generation + 1);
            match create(&file, &us) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                Err(_) if fs::remove_file(Reserve::path(folder)).is_ok() => continue,
                created => created.map_err(cannot("create", &file))?,
            }
            // We may have been so slow that ours had been made and removed again meanwhile.
            let (older, newer): (Vec<u64>, Vec<u64>) =
                generations(folder)?.into_iter().partition(|other| *other <= generation + 1);
            if newer.is_empty() {
                older
                    .into_iter()
                    .filter(|other| *other <= generation)
                    .for_each(|other| _ = fs::remove_file(path(folder, other)));
                let contested = holder.is_some_and(|holder| holder.is_alive() != Some(false));
                return Ok(Self { folder: folder.to_owned(), file, kind, contested });
            }
        }
    }

    /// Opens the file, since on NFS only that is sure to ask the file server.
    fn open(&self) -> Result<File, Error> {
        File::options().write(true).open(&self.file).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle => {
                match generations(&self.folder) {
                    Ok(others) if others.is_empty() => Error::Deleted(self.folder.clone()),
                    _ => Error::Replaced,
                }
            }
            _ => cannot("open", &self.file)(cause),
        })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        // The write before has gone through, so a lack of descriptors must not make it seem to have failed.
        self.open().map(drop).or_else(|error| if error.is_fatal() { Err(error) } else { Ok(()) })
    }

    pub(crate) fn renew(&self) -> Result<(), Error> {
        self.open()?.set_modified(SystemTime::now()).map_err(cannot("renew", &self.file))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // If this fails, the next owner waits for the lease at worst.
        let _ = self.open().map(|file| file.set_len(0));
    }
}

fn path(folder: &Path, generation: u64) -> PathBuf {
    folder.join(format!("owner.{generation}"))
}

/// The file appears with its contents or not at all.
fn create(path: &Path, holder: &Holder) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    file.write_all(&serde_json::to_vec(holder)?)?;
    Ok(file.persist_noclobber(path).map(drop)?)
}

fn generations(folder: &Path) -> Result<Vec<u64>, Error> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(cannot("read", folder))?,
    };
    Ok(entries
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("owner.")?.parse().ok())
        .collect())
}

fn newest(folder: &Path) -> Result<(u64, Option<Holder>), Error> {
    loop {
        let Some(generation) = generations(folder)?.into_iter().max() else { return Ok((0, None)) };
        let path = path(folder, generation);
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => continue,
            file => file.map_err(cannot("read", &path))?,
        };
        let renewed =
            file.metadata().and_then(|metadata| metadata.modified()).map_err(cannot("read", &path))?;
        let holder = serde_json::from_reader(io::BufReader::new(file)).ok();
        return Ok((
            generation,
            holder.map(|holder| Holder { silent_for: renewed.elapsed().unwrap_or_default(), ..holder }),
        ));
    }
}
