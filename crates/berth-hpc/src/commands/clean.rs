//! `berth clean`

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_server::{Claim, Kind, Owner, Store};
use berth_topo::Size;
use berth_wire::api::JobSummary;
use clap::Args;
use serde_json::json;

use crate::error::{Error, Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options;
use crate::show::{self, Listing};
use berth_client::runs;

/// Home folders have quotas of some gigabytes, and of files, of which a run has about ten.
const LARGE_BYTES: u64 = 500 << 20;
const MANY_RUNS: usize = 200;

#[derive(Args)]
pub struct Clean {
    /// Only runs that ended longer ago than this, such as 7d
    #[arg(long, value_name = "D", value_parser = options::duration)]
    older_than: Option<Duration>,
    /// Remove them; without this, they are only listed
    #[arg(long, short)]
    yes: bool,
}

struct OldRun {
    folder: PathBuf,
    bytes: u64,
    age: Duration,
    /// Unless its store cannot be read.
    job: Option<JobSummary>,
}

fn bytes_in(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| {
        entry.metadata().map_or(0, |file| if file.is_dir() { bytes_in(&entry.path()) } else { file.len() })
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}

impl OldRun {
    fn read(folder: PathBuf) -> Self {
        let ages = fs::read_dir(&folder)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.metadata().ok()?.modified().ok());
        let age = ages.max().and_then(|newest| newest.elapsed().ok()).unwrap_or_default();
        let job =
            Store::open_to_read(&folder).ok().and_then(|store| store.summary(store.job_of_run().ok()??).ok());
        Self { bytes: bytes_in(&folder), age, job, folder }
    }

    fn remove(&self) -> Result<()> {
        // It may have been resumed since it was listed. A full disk must not keep us from making room.
        if let Err(error @ berth_server::Error::Owned { .. }) =
            Owner::claim(&self.folder, Kind::Run, Claim::IfFree)
        {
            return Err(error.into());
        }
        fs::remove_dir_all(&self.folder)
            .map_err(|error| Error::System(format!("cannot remove {}: {error}", self.folder.display())))
    }
}

impl Clean {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if global.dir.is_some() || global.last_run {
            refuse!(
                "`clean` is for the runs that had no --dir; in a server's folder, `berth job forget` makes room"
            );
        }
        let mut runs: Vec<OldRun> = runs::unsuccessful()?.into_iter().map(OldRun::read).collect();
        runs.retain(|run| self.older_than.is_none_or(|least| run.age >= least));
        let row = |run: &OldRun| {
            let (name, tasks) = run
                .job
                .as_ref()
                .map(|job| (show::safe(&job.name), show::counts(&job.counts)))
                .unwrap_or_default();
            vec![
                show::safe(run.folder.as_os_str().as_encoded_bytes()),
                show::duration(run.age),
                Size(run.bytes).to_string(),
                name,
                tasks,
            ]
        };
        let object = |run: &OldRun| json!({"dir": run.folder.to_string_lossy(), "age_s": run.age.as_secs(), "bytes": run.bytes, "name": run.job.as_ref().map(|job| &job.name), "removed": self.yes});
        runs.iter().filter(|_| self.yes).try_for_each(OldRun::remove)?;
        let mut listing = Listing::new(global.json, &["FOLDER", "AGE", "SIZE", "NAME", "TASKS"]);
        listing.page(&runs, row, object)?;
        listing.finish("no such runs")?;
        let all = format!(
            "{} with {}",
            show::count(runs.len() as u64, "run"),
            Size(runs.iter().map(|run| run.bytes).sum())
        );
        match self.yes {
            _ if runs.is_empty() || global.json => {}
            true => show::say(&format!("removed {all}")),
            false => show::say(&format!("{all} could still be resumed; add --yes to remove them")),
        }
        Ok(SUCCESS)
    }
}

pub fn note_if_large() {
    let (Ok(root), Ok(runs)) = (runs::root(), runs::unsuccessful()) else { return };
    // Measuring them all would slow every failing run down.
    let bytes = (runs.len() < MANY_RUNS).then(|| runs.iter().map(|folder| bytes_in(folder)).sum::<u64>());
    if bytes.is_none_or(|bytes| bytes >= LARGE_BYTES) {
        let size = bytes.map(|bytes| format!(" with {}", Size(bytes))).unwrap_or_default();
        show::note(&format!(
            "{} holds {}{size}; `berth clean` lists and removes them",
            root.display(),
            show::count(runs.len() as u64, "unsuccessful run")
        ));
    }
}
