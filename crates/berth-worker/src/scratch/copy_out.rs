//! `--stage-out`. Everything is first copied into hidden *parcels* beside its targets, and synced. Only then is it renamed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use berth_host::glob;
use bstr::ByteSlice;
use nix::sys::signal::SigSet;
use walkdir::WalkDir;

use super::claims::claim;
use super::order::{Inputs, Order, Output, Stamp, cannot, copy};
use super::{is_full, remove};
use crate::prepare::files::path;

/// Beside a scratch folder: its parcels, each written before it is made and ended by a NUL.
const PARCELS: &str = "parcels";
const PARCEL_PREFIX: &str = ".berth-out-";

/// Removes what an attempt that was ended has left beside its targets.
pub(super) fn undo(attempt: &Path) {
    let listed = fs::read(attempt.join(PARCELS)).unwrap_or_default();
    let is_parcel = |folder: &&Path| {
        folder.file_name().is_some_and(|name| name.as_bytes().starts_with(PARCEL_PREFIX.as_bytes()))
    };
    listed.split_str("\0").map(path).filter(is_parcel).for_each(remove);
}

pub(super) fn run(order: &Order, inputs: &Inputs) -> Result<(), String> {
    let stamp = |file: &Path| fs::metadata(file).ok().map(|found| Stamp::from(&found));
    for (file, (before, is_shared)) in inputs {
        if *is_shared && stamp(file).is_some_and(|now| now.0 == before.0 && now != *before) {
            return Err(format!("its input {} was changed, and tasks share it", file.display()));
        }
    }
    if !order.outputs.is_empty() && is_full(".".as_ref()) {
        return Err(format!("{} is full, so its outputs may be cut short", super::disk().display()));
    }
    let is_input = |file: &Path| inputs.get(file).is_some_and(|(before, _)| stamp(file) == Some(*before));
    // By target, so a folder comes before what is in it.
    let mut sources = BTreeMap::new();
    for output in &order.outputs {
        let files = files_of(output, order.is_on_first_node, is_input)?;
        if files.is_empty() && order.is_on_first_node {
            return Err(format!("it has made no file that matches --stage-out {}", output.shown.as_bstr()));
        }
        sources.extend(files.into_iter().map(|file| (path(&output.folder).join(&file), file)));
    }
    for (target, source) in sources.iter().filter(|(_, source)| source.is_file()) {
        if !claim(order, source, target).map_err(cannot("stage out", source))? {
            return Err(format!(
                "another task has brought back {}; give each a folder, as in --stage-out 'GLOB:out/{{task}}'",
                target.display()
            ));
        }
    }
    let mut parcels = Parcels { order, made: BTreeSet::new(), moves: Vec::new() };
    let packed = sources
        .iter()
        .try_for_each(|(target, source)| parcels.pack(source, target).map_err(cannot("write", target)));
    // From here on it takes a moment, and half of it would be worse than all.
    let _ = SigSet::all().thread_block();
    let moved = packed.and_then(|()| {
        parcels.moves.iter().try_for_each(|(from, to)| merge(from, to).map_err(cannot("write", to)))
    });
    for parcel in &parcels.made {
        remove(parcel);
        // Not every file system can sync a folder.
        let _ = parcel.parent().map(|folder| File::open(folder).and_then(|folder| folder.sync_all()));
    }
    moved
}

/// The files that match or are in a folder that does, and the folders that are empty.
fn files_of(
    output: &Output,
    is_on_first_node: bool,
    is_input: impl Fn(&Path) -> bool,
) -> Result<Vec<PathBuf>, String> {
    let is_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !path(&output.pattern).components().all(is_inside) {
        return Err(format!("--stage-out {} is not inside its scratch folder", output.shown.as_bstr()));
    }
    let mut files = Vec::new();
    for found in glob::matches(path(&output.pattern))? {
        for entry in WalkDir::new(&found).follow_links(true) {
            let entry = entry.map_err(cannot("read", &found))?;
            let file =
                PathBuf::from_iter(entry.path().components().filter(|part| *part != Component::CurDir));
            let is_empty = || fs::read_dir(&file).is_ok_and(|mut contents| contents.next().is_none());
            let is_output = entry.file_type().is_file()
                && match (output.is_one_name, is_on_first_node) {
                    (true, true) => true,
                    (true, false) => entry.depth() > 0 && !is_input(&file),
                    (false, _) => !is_input(&file),
                };
            files.extend((is_output || (entry.file_type().is_dir() && is_empty())).then_some(file));
        }
    }
    Ok(files)
}

struct Parcels<'a> {
    order: &'a Order,
    made: BTreeSet<PathBuf>,
    /// From a parcel to a target.
    moves: Vec<(PathBuf, PathBuf)>,
}

impl Parcels<'_> {
    /// The parcel goes into the nearest folder that is there. So a new folder appears whole too, and nothing is
    /// renamed from one file system to another.
    fn pack(&mut self, source: &Path, target: &Path) -> io::Result<()> {
        match (source.is_dir(), fs::metadata(target)) {
            (true, Ok(found)) if found.is_dir() => return Ok(()),
            (true, Ok(_)) => return Err(io::ErrorKind::NotADirectory.into()),
            (false, Ok(found)) if found.is_dir() => return Err(io::ErrorKind::IsADirectory.into()),
            _ => {}
        }
        let folder =
            target.ancestors().skip(1).find(|folder| folder.exists()).ok_or(io::ErrorKind::NotFound)?;
        let parcel_of = |attempt| folder.join(format!("{PARCEL_PREFIX}{:016x}.{attempt}", self.order.task));
        let (parcel, below) =
            (parcel_of(self.order.attempt), target.strip_prefix(folder).map_err(io::Error::other)?);
        if self.made.insert(parcel.clone()) {
            // A node that has died has cleared nothing away.
            (1..=self.order.attempt).for_each(|attempt| remove(&parcel_of(attempt)));
            let mut list = File::options().append(true).create(true).open(Path::new("..").join(PARCELS))?;
            list.write_all(&[parcel.as_os_str().as_bytes(), b"\0"].concat())?;
        }
        let (packed, first) = (parcel.join(below), below.iter().next().unwrap_or_default());
        if self.moves.last().is_none_or(|(from, _)| *from != parcel.join(first)) {
            self.moves.push((parcel.join(first), folder.join(first)));
        }
        if source.is_dir() {
            return fs::create_dir_all(packed);
        }
        packed.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A copy of a shared input has got the mode of that.
        copy(source, &packed, |mode| mode | 0o200)?.sync_all()
    }
}

/// Another task may have made the same folder meanwhile.
fn merge(from: &Path, to: &Path) -> io::Result<()> {
    match fs::rename(from, to) {
        Err(_) if from.is_dir() && to.is_dir() => {
            let names =
                fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
            names.iter().try_for_each(|name| merge(&from.join(name), &to.join(name)))
        }
        renamed => renamed,
    }
}
