//! The requests that change a job while it lives.

use berth_client::{Change, Folder};
use berth_core::job::Intake;
use berth_core::{IndexSet, JobId};
use berth_spec::{Extension, Submitter};
use serde::Deserialize;

use crate::error::{Result, refuse};
use crate::options::{Inputs, TermOptions};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Cancel,
    Hold,
    Release,
    Retry,
    Set,
    Close,
    /// Closes a job as one that has not got all its tasks.
    CutShort,
}

impl Verb {
    /// To these tasks, or else to the job. Tells to how many it has applied.
    pub fn apply(
        self,
        folder: &mut Folder,
        id: JobId,
        tasks: Option<IndexSet>,
        terms: &TermOptions,
    ) -> Result<u64> {
        let (job, amendment) = (folder.job(id)?, terms.amendment()?);
        let change = match self {
            _ if tasks.as_ref().is_some_and(IndexSet::is_empty) => return Ok(0),
            // An older server retries only whole jobs, and does not count.
            Self::Retry => return Ok(folder.retry(id, tasks, &amendment)?.unwrap_or(0)),
            Self::Set if amendment.is_empty() => {
                refuse!("give what is to change, such as priority=5 or mem=\"8G\"")
            }
            Self::Set if job.is_finished() => {
                refuse!("job {id} has finished already; `retry` takes the same options")
            }
            Self::Close | Self::CutShort if job.intake != Intake::Open => return Ok(0),
            _ if job.is_finished() => return Ok(0),
            Self::Set => Change::Set(Box::new(amendment)),
            Self::Cancel => Change::Cancel(tasks.unwrap_or((0..u64::MAX).into())),
            Self::Hold => Change::Hold(tasks),
            Self::Release => Change::Release(tasks),
            Self::Close => Change::Close(true),
            Self::CutShort => Change::Close(false),
        };
        Ok(folder.change(id, change)?)
    }
}

/// Gives the indexes of the new tasks.
pub fn add(folder: &mut Folder, id: JobId, inputs: &Inputs, submitter: &Submitter) -> Result<IndexSet> {
    let job = folder.job(id)?;
    if job.intake != Intake::Open {
        refuse!(
            "job {id} is not open; only one that was submitted with open=True takes more tasks, until it is closed"
        );
    }
    let extension = Extension::read(&folder.submission(id)?, inputs, &mut |_| true, submitter)?;
    let numbers = folder.add(id, extension)?;
    // Numbers only rise, so no other task has one within a stretch.
    let spans = numbers.stretches(0..u64::MAX).map(|stretch| match stretch.count {
        1 => stretch.first.to_string(),
        count => format!("{}-{}", stretch.first, stretch.first + (count - 1) * stretch.step),
    });
    match Vec::from_iter(spans).join(",") {
        none if none.is_empty() => Ok(IndexSet::default()),
        spans => Ok(folder.select(&job, Some(&spans))?),
    }
}
