//! What surrounds a task's command: its container, its variables' set-up and its scratch folder.

use std::ffi::OsString;

use clap::Args;

use crate::overlay;

const HEADING: &str = "Software and scratch";

#[derive(Args, Clone, Default, PartialEq)]
pub struct SiteOptions {
    /// Shell text such as 'module load gromacs'. It runs once on each node, and tasks get the variables that it leaves
    #[arg(long, value_name = "TEXT", help_heading = HEADING)]
    pub setup: Option<OsString>,
    /// Run in Apptainer or Singularity: a file, a folder, or an address such as docker://python, which is fetched once
    #[arg(long, value_name = "IMAGE|none", help_heading = HEADING)]
    pub container: Option<OsString>,
    /// Pass an argument to its `exec`
    #[arg(long, value_name = "ARG", allow_hyphen_values = true, help_heading = HEADING)]
    pub container_arg: Vec<OsString>,
    /// Give each attempt an empty folder on the node's own disk as its TMPDIR, and remove it afterwards
    #[arg(long, help_heading = HEADING)]
    pub scratch: bool,
    /// Copy a file or folder there, and run the task there
    #[arg(long, value_name = "PATH", help_heading = HEADING)]
    pub stage_in: Vec<OsString>,
    /// Run the task there, and once it has succeeded copy what matches back to its folder, or to FOLDER
    #[arg(long, value_name = "GLOB[:FOLDER]", help_heading = HEADING)]
    pub stage_out: Vec<OsString>,
}

impl SiteOptions {
    pub(super) fn over(self, base: &Self) -> Self {
        overlay!(
            self, base;
            setup, container;
            scratch: self.scratch || base.scratch,
            container_arg: [&base.container_arg[..], &self.container_arg].concat(),
            stage_in: [&base.stage_in[..], &self.stage_in].concat(),
            stage_out: [&base.stage_out[..], &self.stage_out].concat()
        )
    }

    /// Those in which placeholders may stand.
    pub(crate) fn texts(&self) -> impl Iterator<Item = &OsString> {
        self.container.iter().chain(&self.stage_in).chain(&self.stage_out)
    }
}
