//! From the words that name tasks to their indexes.

use berth_core::job::{Step, select};
use berth_core::{IndexSet, JobId};
use rusqlite::params;

use super::{Store, decoded};
use crate::Error;

impl Store {
    pub(super) fn select(&self, job: JobId, text: &str) -> Result<IndexSet, Error> {
        let total = self.summary(job)?.counts.total();
        if text.is_empty() && self.last_step(job)?.is_none_or(|(_, last)| last.plan.indexes.end == total) {
            return Ok((0..total).into());
        } else if text.is_empty() {
            return Ok(select::live(&self.steps(job)?));
        }
        let named = |name: &str| {
            self.db.rows("SELECT spec FROM steps WHERE job = ? AND name = ?", params![job.0, name], |row| {
                decoded::<Step>(row, 0)
            })
        };
        // As a rule one number is meant, of a step that its index tells. That spares reading a million steps.
        let likely =
            text.parse::<u64>().ok().and_then(|number| self.step_at(job, number.saturating_sub(1)).ok());
        let steps = match (likely, select::name_in(text)) {
            (Some((_, step)), _) if !select::among(std::slice::from_ref(&step), text).is_empty() => {
                vec![step]
            }
            (_, Some(name)) => named(name)?,
            _ => self.steps(job)?,
        };
        Some(select::among(&steps, text))
            .filter(|found| !found.is_empty())
            .ok_or_else(|| Error::Refused(format!("job {job} has no task {text}")))
    }
}
