//! `--resubmit`: whether a run that is out of time has its job script submitted again.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use berth_batch::resubmit::{Ancestor, Resubmission, Successor};
use berth_host::procfs;
use berth_worker::surroundings::Surroundings;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

use crate::show;

pub struct Resubmitter {
    resubmission: Resubmission,
    most: u32,
    folder: PathBuf,
}

/// It has the number of resubmissions so far.
fn counter(folder: &Path) -> PathBuf {
    folder.join("resubmissions")
}

fn read_count(folder: &Path) -> io::Result<u32> {
    match std::fs::read_to_string(counter(folder)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(0),
        text => text?.trim().parse().map_err(io::Error::other),
    }
}

fn write_count(folder: &Path, count: u32) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(file, "{count}").and_then(|()| file.as_file().sync_data())?;
    Ok(file.persist(counter(folder)).map(drop)?)
}

/// For a job that has finished. What is added to it later starts a count of its own.
pub fn forget_count(folder: &Path) {
    let _ = std::fs::remove_file(counter(folder));
}

impl Resubmitter {
    /// If it cannot be done, this says why. The run goes ahead, since its allocation is paid for.
    pub fn prepare(most: u32, surroundings: &Surroundings, folder: &Path) -> Option<Self> {
        let ancestors = procfs::ancestors(Pid::this())
            .map(|pid| Ancestor { arguments: procfs::arguments(pid), variables: procfs::variables(pid) });
        let job = surroundings.allocations.first().ok_or("this run is not in a job script".into());
        job.and_then(|job| Resubmission::prepare(job, ancestors))
            .inspect_err(|why| show::warning(&format!("--resubmit will submit nothing: {why}")))
            .map(|resubmission| Self { resubmission, most, folder: folder.into() })
            .ok()
    }

    /// For a run that has ended for lack of time. Gives what to tell the user, and whether a job will go on.
    pub fn act(&self, has_progressed: bool, signal: Option<Signal>) -> (String, bool) {
        match self.submit(has_progressed, signal) {
            Ok(words) => (words, true),
            Err(why) => (format!("the job script is not submitted again: {why}"), false),
        }
    }

    fn submit(&self, has_progressed: bool, signal: Option<Signal>) -> Result<String, String> {
        let Self { resubmission, most, folder } = self;
        let unusable = |error| format!("cannot keep count in {}: {error}", counter(folder).display());
        let count = read_count(folder).map_err(unusable)?;
        if !has_progressed {
            return Err(
                "no task has succeeded or been continued in this job, so the next would get no further"
                    .into(),
            );
        } else if count >= *most {
            return Err(format!(
                "--resubmit {most} has been used up; to go on, raise it and submit the script"
            ));
        }
        // Counted first, so that being killed in between cannot make the chain endless.
        Ok(
            match resubmission.submit(signal, &folder.join("job-script"), || {
                write_count(folder, count + 1).map_err(unusable)
            })? {
                Successor::Submitted(id) => {
                    format!("submitted the job script again as job {id} ({} of at most {most})", count + 1)
                }
                Successor::Waiting(id) => {
                    format!("the job script has been submitted again already, as job {id}")
                }
            },
        )
    }
}
