//! Which job or task is selected, while the rows of a list come and go.

use super::data::Data;
use super::order::Target;
use super::page::Page;

#[derive(Clone, Default)]
pub struct Selection {
    /// As it was last drawn.
    shown: Option<Target>,
    /// Until the user has chosen a row, the mark stays on its line, so that the newest jobs stay in sight.
    is_chosen: bool,
    /// Whether the mark has come to another item without a key.
    has_slipped: bool,
}

impl Selection {
    /// For a row that the user has just moved to.
    pub fn chosen() -> Self {
        Self { is_chosen: true, ..Self::default() }
    }

    pub fn choose(&mut self) {
        self.is_chosen = true;
    }

    /// Moves `row` to where the selected item is in the data that is about to be drawn.
    pub fn settle(&mut self, page: Page, data: &Data, row: &mut usize) {
        let item = |row: usize| match page {
            Page::Jobs => data.jobs.get(row).map(|job| Target::job(job.id)),
            Page::Tasks { job, .. } => data.tasks.get(row).map(|task| Target::task(job, task)),
            _ => None,
        };
        let rows = match page {
            Page::Jobs => data.jobs.len(),
            Page::Tasks { .. } => data.tasks.len(),
            Page::Task { job, .. } => {
                return self.shown = data.task.as_ref().map(|task| Target::task(job, &task.summary));
            }
            _ => return,
        };
        if self.is_chosen && self.shown.is_some() && item(*row) != self.shown {
            *row = (0..rows).find(|row| item(*row) == self.shown).unwrap_or(*row);
        }
        let now = item((*row).min(rows.saturating_sub(1)));
        self.has_slipped |= self.shown.is_some() && now != self.shown;
        self.shown = now;
    }

    /// What a key is to act on. After a slip, the key may have been meant for the item before.
    pub fn target(&mut self) -> Result<Target, String> {
        self.is_chosen = true;
        match (self.shown.clone(), std::mem::take(&mut self.has_slipped)) {
            (None, _) => Err("no job or task is selected; 2 lists the jobs".into()),
            (Some(now), true) => {
                Err(format!("the list has moved, and {now} is selected now; press again for that"))
            }
            (Some(target), false) => Ok(target),
        }
    }
}
