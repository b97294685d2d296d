//! The MPI library of a program, and what that needs of a process manager.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use berth_core::job::Launcher;
use bstr::ByteSlice;
use parking_lot::Mutex;

/// A program names its libraries near its start, after the table of its symbols.
const HEAD_BYTES: u64 = 8 << 20;

/// Empty unless it is a program or a library.
fn head_of(file: &Path) -> Vec<u8> {
    let mut head = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    if head.starts_with(b"\x7fELF") { head } else { Vec::new() }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Library {
    OpenMpi,
    Mpich,
    Cray,
}

impl Library {
    const FILES: [(&str, Self); 7] = [
        ("libmpi.so.40", Self::OpenMpi),
        ("libmpi_mpifh.so", Self::OpenMpi),
        ("libmpich.so", Self::Mpich),
        ("libmpi.so.12", Self::Mpich),
        ("libmpi_gnu", Self::Cray),
        ("libmpi_cray", Self::Cray),
        ("libmpi_nvidia", Self::Cray),
    ];

    /// The one that is named first.
    pub fn named_in(head: &[u8]) -> Option<Self> {
        let found = Self::FILES
            .iter()
            .filter_map(|(name, library)| Some((head.find(format!("\0{name}"))?, *library)));
        found.min_by_key(|(position, _)| *position).map(|(_, library)| library)
    }

    pub fn name(self) -> &'static str {
        ["Open MPI", "MPICH or Intel MPI", "Cray MPICH"][self as usize]
    }

    pub fn starts_with(self, launcher: Launcher) -> bool {
        matches!(
            (self, launcher),
            (Self::OpenMpi | Self::Mpich, Launcher::Builtin)
                | (Self::OpenMpi, Launcher::OpenMpi)
                | (Self::Mpich, Launcher::Hydra)
                | (Self::Mpich | Self::Cray, Launcher::Pals)
        )
    }
}

/// What a program's files tell.
#[derive(Clone, Default)]
pub(super) struct Needs {
    pub library: Option<Library>,
    /// The `libpmix` that its library uses.
    pub pmix: Option<PathBuf>,
    /// Why `--launcher builtin` may not serve it. Completes "the program …".
    pub obstacle: Option<String>,
    /// A function that it names, and that is not served.
    pub unserved: Option<String>,
}

/// What `--launcher builtin` does not serve.
const UNSERVED: [&str; 5] =
    ["comm_spawn", "comm_connect", "comm_accept", "publish_name", "comm_create_from_group"];

/// `ldd` lists the libraries that a file loads. An ensemble asks the same for every task, so the answer is remembered.
pub(super) fn needs_of(program: &Path, library_path: &[u8], ldd: impl Fn(&Path) -> String) -> Needs {
    type Known = BTreeMap<(PathBuf, Vec<u8>), (Option<SystemTime>, Needs)>;
    static KNOWN: Mutex<Known> = Mutex::new(BTreeMap::new());
    let key = (program.to_owned(), library_path.to_vec());
    let changed = fs::metadata(program).and_then(|file| file.modified()).ok();
    if let Some((_, needs)) = KNOWN.lock().get(&key).filter(|(when, _)| *when == changed) {
        return needs.clone();
    }
    let needs = examine(program, |file| loaded(&ldd(file)));
    KNOWN.lock().insert(key, (changed, needs.clone()));
    needs
}

/// From lines such as `libmpi.so.40 => /usr/lib/libmpi.so.40 (0x…)`: each name with its file.
fn loaded(listing: &str) -> Vec<(String, PathBuf)> {
    let pair = |line: &str| {
        let (name, rest) = line.trim().split_once(" => ")?;
        Some((name.to_owned(), rest.rsplit_once(" (")?.0.into()))
    };
    listing.lines().filter_map(pair).collect()
}

fn examine(program: &Path, loads: impl Fn(&Path) -> Vec<(String, PathBuf)>) -> Needs {
    let head = head_of(program);
    let loaded = if head.is_empty() { Vec::new() } else { loads(program) };
    let find = |start: &str, among: &[(String, PathBuf)]| {
        among.iter().find(|(name, _)| name.starts_with(start)).map(|(_, file)| file.clone())
    };
    let names = bstr::concat(loaded.iter().map(|(name, _)| format!("\0{name}")));
    let library = Library::named_in(&head).or_else(|| Library::named_in(&names));
    let plugin = || pmix_plugin(&find("libopen-pal.so", &loaded)?);
    let pmix = find("libpmix.so", &loaded).or_else(|| find("libpmix.so", &loads(&plugin()?)));
    let lower = if library.is_some() { head.to_ascii_lowercase() } else { Vec::new() };
    // One that has the whole of MPI in it has all names.
    let unserved = UNSERVED.into_iter().find(|name| lower.contains_str(format!("\0mpi_{name}")));
    let obstacle = match (library, &pmix) {
        (Some(Library::Cray), _) => {
            Some("is linked with Cray MPICH, which gets its network from its launcher".into())
        }
        _ if find("libpmi.so", &loaded).is_some() => {
            Some("is linked with libpmi, which speaks only to its own launcher".into())
        }
        (_, Some(pmix)) if !head_of(pmix).contains_str("\0PMIx_Info_load\0") => {
            Some("uses a PMIx before version 4.2".into())
        }
        (Some(Library::OpenMpi), None) => Some("uses an Open MPI whose libpmix was not found".into()),
        _ => None,
    };
    let unserved = unserved.map(|name| format!("MPI_{}{}", name[..1].to_uppercase(), &name[1..]));
    Needs { library, pmix, obstacle, unserved }
}

/// Open MPI 4 reaches PMIx through a plugin. Debian keeps that further down.
fn pmix_plugin(library: &Path) -> Option<PathBuf> {
    let beside = fs::canonicalize(library).ok()?.parent()?.to_owned();
    let folders = ["openmpi", "openmpi3", "openmpi/lib/openmpi3"]
        .into_iter()
        .filter_map(|folder| fs::read_dir(beside.join(folder)).ok());
    let is_plugin = |name: &[u8]| name.starts_with(b"mca_pmix_ext") && name.ends_with(b".so");
    folders
        .flatten()
        .flatten()
        .find(|file| is_plugin(file.file_name().as_encoded_bytes()))
        .map(|file| file.path())
}
