//! `berth job add`

use std::ffi::OsString;

use berth_core::job::Intake;
use berth_spec::Extension;
use clap::Args;
use serde_json::json;

use crate::error::{Result, refuse};
use crate::global::Global;
use crate::options::{Inputs, Selection, Source};
use crate::show;

#[derive(Args)]
pub struct Add {
    /// An id, a name or `last`
    job: Selection,
    /// Entries, as if each were a line of --each-line
    #[arg(last = true, value_name = "ENTRY", conflicts_with = "Source")]
    entries: Vec<OsString>,
    #[command(flatten)]
    inputs: Inputs,
}

impl Add {
    pub fn execute(mut self, global: &Global) -> Result<()> {
        let folder = &mut global.connect()?;
        let [job] = &folder.jobs(&[self.job])?[..] else { refuse!("tasks are added to one job") };
        if job.intake != Intake::Open {
            refuse!(
                "job {} is not open; only one that was submitted with --open takes more tasks, until it is closed",
                job.id
            );
        } else if !self.entries.is_empty() {
            self.inputs.source = Source {
                listed: Some(self.entries.into_iter().map(OsString::into_encoded_bytes).collect()),
                ..Source::default()
            };
        }
        let extension =
            Extension::read(&folder.submission(job.id)?, &self.inputs, &mut |_| true, &show::submitter())?;
        let numbers = folder.add(job.id, extension)?;
        if global.json {
            show::print(json!({"job": job.id.0, "tasks": numbers.to_string(), "count": numbers.len()}))
        } else {
            show::print(numbers)
        }
    }
}
