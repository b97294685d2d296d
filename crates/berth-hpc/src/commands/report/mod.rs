//! `berth report`
//!
//! The store gives its attempts in pages. [`account`] adds them up as they pass, in memory that does
//! not grow with their number, and [`text`], [`json`] and [`html`] each show the same sums.

mod account;
mod fit;
mod html;
mod json;
mod parts;
mod spread;
mod steps;
mod text;
mod timeline;
mod words;

use std::ops::Range;
use std::path::PathBuf;

use berth_wire::api::JobSummary;
use clap::Args;

use self::account::Account;
use crate::error::{Error, Result, SUCCESS};
use crate::global::Global;
use crate::options::Selection;
use crate::show;

#[derive(Args)]
pub struct Report {
    /// Only what these jobs held: ids, ranges or `last` [default: all the time of all workers]
    #[arg(value_name = "JOB")]
    jobs: Vec<Selection>,
    /// Write one self-contained page with plots to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Report {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let folder = &mut global.open()?;
        let is_narrowed = !self.jobs.is_empty() && !self.jobs.contains(&Selection::All);
        let chosen = is_narrowed.then(|| folder.jobs(&self.jobs)).transpose()?;
        let mut account = Account::new(folder.stays()?, chosen.as_deref());
        for jobs in chosen.as_deref().map_or(vec![Range { start: 0, end: u64::MAX }], id_ranges) {
            folder.each_ledger_sheet(jobs, |sheet| account.enter(sheet))?;
        }
        let mut sums = account.close();
        if global.json {
            show::print(json::object(&sums))?;
        }
        match &self.html {
            Some(file) => std::fs::write(file, html::page(&mut sums, &folder.path))
                .map_err(|error| Error::Usage(format!("cannot write {}: {error}", file.display())))?,
            None if global.json => {}
            None => text::print(&mut sums)?,
        }
        Ok(SUCCESS)
    }
}

fn id_ranges(jobs: &[JobSummary]) -> Vec<Range<u64>> {
    let runs = jobs.chunk_by(|job, next| job.id.0 + 1 == next.id.0);
    runs.map(|run| run[0].id.0..run[0].id.0 + run.len() as u64).collect()
}
