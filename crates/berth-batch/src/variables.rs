//! The environment that a batch system gave its job.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

#[derive(Clone)]
pub(crate) struct Variables(pub BTreeMap<String, String>);

impl Variables {
    /// An empty value counts as none: `NAME= command` is how scripts hide a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, names: &[&str]) -> Option<&str> {
        names.iter().find_map(|name| self.get(name))
    }

    /// Looks on the job's `PATH`, which need not be this process's.
    pub fn find_program(&self, name: &str) -> Result<PathBuf, String> {
        let is_program = |path: &PathBuf| {
            path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        let folders = self.get("PATH").unwrap_or_default().split(':').filter(|folder| !folder.is_empty());
        folders
            .map(|folder| Path::new(folder).join(name))
            .find(is_program)
            .ok_or_else(|| format!("{name} is not on the PATH"))
    }
}

/// Environments hold tokens and passwords, which must not reach a log.
impl fmt::Debug for Variables {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{} variables", self.0.len())
    }
}
