//! Serving PMIx, for Open MPI. Its wire format is private to `libpmix`, so this loads the one that the program uses and
//! calls its server side. The types are those of the PMIx standard, version 4 and later.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::ptr;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use berth_core::exchange::Data;
use bstr::ByteSlice;
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};
use nix::unistd::{getegid, geteuid};

use super::event::Event;
use super::plan::Plan;

type Status = c_int;
const SUCCESS: Status = 0;
const NOT_FOUND: Status = -46;
const NOT_SUPPORTED: Status = -47;
/// Done, and no callback follows.
const DONE: Status = -157;
const ALL_RANKS: u32 = u32::MAX - 1;

#[repr(C)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// A key, flags and a value, which only the library fills in.
#[repr(C, align(8))]
#[derive(Clone)]
struct Info([u8; 552]);

enum Value<'a> {
    Text(&'a [u8]),
    Count(u32),
    Rank(u32),
    /// As the library has generated it.
    Map(*const c_char),
}

type Release = unsafe extern "C" fn(*mut c_void);
type Fenced = unsafe extern "C" fn(Status, *const u8, usize, *mut c_void, Release, *mut c_void);

/// A barrier that the library waits to hear the end of.
pub struct Fence(Fenced, *mut c_void);

// SAFETY: the library lets any thread answer, and its pointer is only handed back.
unsafe impl Send for Fence {}

impl Fence {
    pub fn release(self, data: Arc<Data>) {
        unsafe extern "C" fn free(data: *mut c_void) {
            // SAFETY: it is the pointer from below, and the library calls this once.
            drop(unsafe { Arc::from_raw(data.cast::<Data>()) });
        }
        let (bytes, length) = (data.blobs.as_ptr(), data.blobs.len());
        // SAFETY: each fence is answered once, and the bytes live until `free`.
        unsafe { (self.0)(SUCCESS, bytes, length, self.1, free, Arc::into_raw(data).cast_mut().cast()) }
    }
}

/// The library has one server for each process, and calls on its own thread. With the number of ranks.
static HOST: OnceLock<(Sender<Event>, u32)> = OnceLock::new();

fn tell(event: Event, status: Status) -> Status {
    HOST.get().map(|(events, _)| events.send(event));
    status
}

// The library passes more arguments, which these have no use for.
extern "C" fn connected(process: &Process) -> Status {
    tell(Event::Connected(process.rank), DONE)
}

extern "C" fn finalized(process: &Process) -> Status {
    tell(Event::Finalized(process.rank), DONE)
}

/// It gets no answer, and so lives until it is ended with the others. They would take its going for a fault of their own.
extern "C" fn aborted(process: &Process, _: *mut c_void, code: c_int) -> Status {
    tell(Event::Aborted(process.rank, code), SUCCESS)
}

unsafe extern "C" fn fence(
    first: Option<&Process>,
    count: usize,
    _: *const Info,
    _: usize,
    data: *const u8,
    length: usize,
    fenced: Fenced,
    token: *mut c_void,
) -> Status {
    let is_of_all = first.is_none_or(|first| first.rank == ALL_RANKS)
        || HOST.get().is_some_and(|(_, size)| count == *size as usize);
    // SAFETY: the library passes so many bytes.
    let data = if data.is_null() { &[][..] } else { unsafe { std::slice::from_raw_parts(data, length) } };
    tell(Event::Fence(Fence(fenced, token), data.to_vec(), is_of_all), SUCCESS)
}

/// Every barrier brings all data, so what is asked for later has not been put.
extern "C" fn fetch() -> Status {
    NOT_FOUND
}

extern "C" fn publish(process: &Process) -> Status {
    tell(Event::Unserved(Some(process.rank), "MPI_Publish_name"), NOT_SUPPORTED)
}

extern "C" fn look_up(process: &Process) -> Status {
    tell(Event::Unserved(Some(process.rank), "MPI_Lookup_name"), NOT_SUPPORTED)
}

extern "C" fn spawn(process: &Process) -> Status {
    tell(Event::Unserved(Some(process.rank), "MPI_Comm_spawn"), NOT_SUPPORTED)
}

extern "C" fn connect() -> Status {
    tell(Event::Unserved(None, "MPI_Comm_connect"), NOT_SUPPORTED)
}

extern "C" fn group() -> Status {
    tell(Event::Unserved(None, "MPI_Comm_create_from_group"), NOT_SUPPORTED)
}

/// `pmix_server_module_t`, with room for what later versions add.
fn module() -> [*const (); 64] {
    let mut module = [ptr::null(); 64];
    module[..7].copy_from_slice(&[
        connected as _,
        finalized as _,
        aborted as _,
        fence as _,
        fetch as _,
        publish as _,
        look_up as _,
    ]);
    (module[8], module[9], module[25]) = (spawn as _, connect as _, group as _);
    module
}

/// As it starts, the library has hwloc explore the machine down to its PCI devices, which takes far longer than all
/// else that we do. It keeps what it finds to itself, and we ask it nothing that needs that. So it is shown one CPU.
pub struct HiddenMachine([(&'static str, Option<OsString>); 2]);

impl HiddenMachine {
    /// Must be called before this process has a second thread.
    pub fn hide() -> Self {
        Self([("HWLOC_SYNTHETIC", "pu:1"), ("HWLOC_PLUGINS_PATH", "/dev/null")].map(|(name, value)| {
            let before = std::env::var_os(name);
            // SAFETY: there is no other thread that could read the environment.
            unsafe { std::env::set_var(name, value) };
            (name, before)
        }))
    }

    /// A rank must see the real machine.
    pub fn reveal_to(&self, rank: &mut Command) {
        for (name, before) in &self.0 {
            match before {
                Some(value) => rank.env(name, value),
                None => rank.env_remove(name),
            };
        }
    }
}

pub struct Pmix {
    /// Never unloaded, since its threads run until we exit.
    library: &'static Library,
    namespace: [u8; 256],
}

fn text(bytes: impl Into<Vec<u8>>) -> Result<CString, String> {
    CString::new(bytes).map_err(|error| error.to_string())
}

/// Calls one of the library's functions, and checks its status. The types of the arguments must be the function's.
macro_rules! call {
    ($pmix:expr, $name:literal $(, $argument:expr => $kind:ty)*) => {{
        let library: &Library = $pmix.library;
        // SAFETY: every use gives the types of the function's declaration, and pointers to what outlives the call.
        let status = unsafe {
            library.get::<unsafe extern "C" fn($($kind),*) -> Status>($name.as_bytes()).map(|function| function($($argument),*))
        };
        match status.map_err(|error| error.to_string())? {
            SUCCESS | DONE => Ok(()),
            status => Err(format!("{} has failed with status {status}", $name)),
        }
    }};
}

impl Pmix {
    /// `folder` is for its files.
    pub fn start(path: &Path, plan: &Plan, folder: &Path, events: Sender<Event>) -> Result<Self, String> {
        // SAFETY: the library is the user's choice, and this process runs only their task.
        let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) }
            .map_err(|error| error.to_string())?;
        let (mut namespace, name, folder) = ([0; 256], plan.name(), folder.as_os_str().as_bytes());
        namespace[..name.len()].copy_from_slice(name.as_bytes());
        let (pmix, hosts) = (Self { library: Box::leak(Box::new(library)), namespace }, distinct_hosts(plan));
        HOST.get_or_init(|| (events, plan.size()));
        let settings = pmix.infos([
            (c"pmix.srvr.tmpdir", Value::Text(folder)),
            (c"pmix.sys.tmpdir", Value::Text(folder)),
            (c"pmix.hname", Value::Text(hosts[plan.position].as_bytes())),
        ])?;
        let module = Box::leak(Box::new(module())).as_ptr();
        call!(pmix, "PMIx_server_init", module => *const *const (), settings.as_ptr() => *const Info, settings.len() => usize)?;
        pmix.register(plan, &hosts, folder).map(|()| pmix)
    }

    fn infos<const N: usize>(&self, pairs: [(&CStr, Value); N]) -> Result<Vec<Info>, String> {
        let mut infos = vec![Info([0; _]); N];
        for (info, (key, value)) in infos.iter_mut().zip(pairs) {
            let owned;
            let (data, kind): (*const c_void, u16) = match &value {
                Value::Text(bytes) => {
                    owned = text(*bytes)?;
                    (owned.as_ptr().cast(), 3)
                }
                Value::Count(count) => (ptr::from_ref(count).cast(), 14),
                Value::Rank(rank) => (ptr::from_ref(rank).cast(), 40),
                Value::Map(map) => (map.cast(), 49),
            };
            call!(self, "PMIx_Info_load", info => *mut Info, key.as_ptr() => *const c_char, data => *const c_void, kind => u16)?;
        }
        Ok(infos)
    }

    fn register(&self, plan: &Plan, hosts: &[String], folder: &[u8]) -> Result<(), String> {
        let list = |node| Vec::from_iter(plan.ranks_of(node).map(|rank| rank.to_string())).join(",");
        let (names, lists) =
            (text(hosts.join(","))?, text(Vec::from_iter((0..hosts.len()).map(list)).join(";"))?);
        let (mut nodes, mut ranks) = (ptr::null(), ptr::null());
        call!(self, "PMIx_generate_regex", names.as_ptr() => *const c_char, &raw mut nodes => *mut *const c_char)?;
        call!(self, "PMIx_generate_ppn", lists.as_ptr() => *const c_char, &raw mut ranks => *mut *const c_char)?;
        let (size, here, name, peers) =
            (plan.size(), plan.ranks_of(plan.position), plan.name(), list(plan.position));
        let infos = self.infos([
            (c"pmix.jobid", Value::Text(name.as_bytes())),
            (c"pmix.job.size", Value::Count(size)),
            (c"pmix.univ.size", Value::Count(size)),
            (c"pmix.max.size", Value::Count(size)),
            (c"pmix.job.napps", Value::Count(1)),
            (c"pmix.appnum", Value::Count(0)),
            (c"pmix.num.nodes", Value::Count(hosts.len() as u32)),
            (c"pmix.local.size", Value::Count(here.end - here.start)),
            (c"pmix.node.size", Value::Count(here.end - here.start)),
            (c"pmix.lpeers", Value::Text(peers.as_bytes())),
            (c"pmix.lldr", Value::Rank(here.start)),
            (c"pmix.nmap", Value::Map(nodes)),
            (c"pmix.pmap", Value::Map(ranks)),
            (c"pmix.tmpdir", Value::Text(folder)),
            (c"pmix.nsdir", Value::Text(folder)),
        ])?;
        call!(
            self,
            "PMIx_server_register_nspace",
            self.namespace.as_ptr() => *const u8,
            here.len() as c_int => c_int,
            infos.as_ptr() => *const Info,
            infos.len() => usize,
            ptr::null() => *const c_void,
            ptr::null() => *const c_void
        )
    }

    /// Gives the variables by which this rank finds us.
    pub fn admit(&self, rank: u32) -> Result<Vec<(OsString, OsString)>, String> {
        let (process, mut variables) =
            (Process { namespace: self.namespace, rank }, ptr::null::<*const c_char>());
        call!(
            self,
            "PMIx_server_register_client",
            &raw const process => *const Process,
            geteuid().as_raw() => libc::uid_t,
            getegid().as_raw() => libc::gid_t,
            ptr::null() => *const c_void,
            ptr::null() => *const c_void,
            ptr::null() => *const c_void
        )?;
        call!(self, "PMIx_server_setup_fork", &raw const process => *const Process, &raw mut variables => *mut *const *const c_char)?;
        // SAFETY: the library has made a list of strings that ends with a null pointer, and never frees it.
        let nth = |position| unsafe {
            variables
                .as_ref()
                .and_then(|_| (*variables.add(position)).as_ref())
                .map(|first| CStr::from_ptr(first))
        };
        let pairs = (0..).map_while(nth).filter_map(|variable| variable.to_bytes().split_once_str("="));
        Ok(pairs
            .map(|(name, value)| (OsStr::from_bytes(name).into(), OsStr::from_bytes(value).into()))
            .collect())
    }
}

/// Two workers on one host are two nodes, and the library knows nodes by name.
fn distinct_hosts(plan: &Plan) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    let name = |(position, (host, _)): (usize, &(String, u32))| match seen.insert(host.clone()) {
        true => host.clone(),
        false => format!("w{position}-{host}"),
    };
    plan.nodes.iter().enumerate().map(name).collect()
}
