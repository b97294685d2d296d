//! Whoever a job is made for.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use nix::unistd::Pid;

/// A workflow may give cause for the same kind of remark a million times.
const MOST_REMARKS: usize = 50;
/// And name as many programs. Only so many are looked into.
const MOST_FILES: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Remark {
    /// What was done, which is most likely what was meant.
    Note(String),
    /// What was done, which may well not be.
    Warning(String),
}

/// Hears what a library has to say beside its results.
pub type Tell = fn(&Remark);

pub struct Submitter {
    pub variables: Vec<(OsString, OsString)>,
    /// The process whose limits and umask go with the job.
    pub pid: Pid,
    /// The width of their terminal.
    pub columns: u16,
    /// Whether the job will only be shown, so that nothing is fetched for it.
    pub(crate) is_dry: bool,
    pub(crate) tell: Rc<dyn Fn(&Remark)>,
    told: RefCell<HashSet<Remark>>,
    files: RefCell<HashSet<Vec<u8>>>,
}

impl Submitter {
    /// `tell` hears each remark once.
    pub fn this_process(tell: impl Fn(&Remark) + 'static) -> Self {
        let (variables, tell) = (std::env::vars_os().collect(), Rc::new(tell));
        Self {
            variables,
            pid: Pid::this(),
            columns: 80,
            is_dry: false,
            tell,
            told: RefCell::default(),
            files: RefCell::default(),
        }
    }

    pub fn dry(self, is_dry: bool) -> Self {
        Self { is_dry, ..self }
    }

    pub(crate) fn variable(&self, name: &[u8]) -> Option<&[u8]> {
        self.variables.iter().find(|(known, _)| known.as_bytes() == name).map(|(_, value)| value.as_bytes())
    }

    /// The folder that a variable of XDG names, or else this one in their home.
    pub(crate) fn folder(&self, variable: &str, in_home: &str) -> Option<PathBuf> {
        let named =
            |name: &str| self.variable(name.as_bytes()).map(|path| PathBuf::from(OsStr::from_bytes(path)));
        named(variable).filter(|path| path.is_absolute()).or_else(|| Some(named("HOME")?.join(in_home)))
    }

    pub fn warn(&self, text: impl Into<String>) {
        self.remark(Remark::Warning(text.into()));
    }

    pub fn note(&self, text: impl Into<String>) {
        self.remark(Remark::Note(text.into()));
    }

    fn remark(&self, remark: Remark) {
        let mut told = self.told.borrow_mut();
        if told.len() < MOST_REMARKS && !told.contains(&remark) {
            (self.tell)(&remark);
            told.insert(remark);
        }
    }

    pub(crate) fn is_new_file(&self, name: &[u8]) -> bool {
        let mut files = self.files.borrow_mut();
        files.len() < MOST_FILES && !files.contains(name) && files.insert(name.to_vec())
    }

    #[cfg(test)]
    pub(crate) fn silent() -> Self {
        Self::this_process(|_| {})
    }

    #[cfg(test)]
    pub(crate) fn remarks(&self) -> String {
        format!("{:?}", self.told.borrow())
    }
}
