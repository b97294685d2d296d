//! The sums of each job, or in a workflow of each `[[task]]` table.

use berth_wire::ledger::{Ending, Entry, Sheet};

use super::parts::Time;
use super::spread::Spread;

/// A workflow can have millions of steps, and an engine submits a job for each task.
const MOST_KEPT: usize = 1_000;
/// In a shorter task, starting up hides how many cores it can keep busy.
const TELLING_S: f64 = 1.0;

pub struct StepSums {
    /// Without its entries.
    pub sheet: Sheet,
    pub time: Time,
    pub attempts: u64,
    pub timed_out: u64,
    /// Without those that `--mem auto` then gave more.
    pub out_of_memory: u64,
    pub continued: u64,
    /// This and the rest are of the attempts that succeeded.
    pub wall_s: Spread,
    pub max_rss_bytes: Spread,
    /// For each rank, on average over an attempt.
    pub busy_cores: Spread,
    /// The seconds of all ranks, added up.
    pub rank_s: f64,
}

impl StepSums {
    pub fn new(sheet: Sheet) -> Self {
        Self {
            sheet,
            time: Time::default(),
            attempts: 0,
            timed_out: 0,
            out_of_memory: 0,
            continued: 0,
            wall_s: Spread::default(),
            max_rss_bytes: Spread::default(),
            busy_cores: Spread::default(),
            rank_s: 0.0,
        }
    }

    pub fn observe(&mut self, entry: &Entry) {
        self.attempts += 1;
        match (entry.ending, entry.wall_us) {
            (Ending::TimedOut, _) => self.timed_out += 1,
            (Ending::OutOfMemory, _) if !entry.is_excused => self.out_of_memory += 1,
            (Ending::Checkpointed, _) if entry.is_continued => self.continued += 1,
            (Ending::Succeeded, Some(wall_us)) => {
                let wall_s = wall_us as f64 / 1e6;
                let rank_s = wall_s * f64::from(self.sheet.plan.shape.map_or(1, |shape| shape.ranks));
                self.wall_s.add(wall_s);
                self.max_rss_bytes.add(entry.max_rss_bytes as f64);
                self.rank_s += rank_s;
                if wall_s >= TELLING_S {
                    let threads = f64::from(self.sheet.threads_per_core.max(1));
                    self.busy_cores.add(entry.cpu_us as f64 / 1e6 / rank_s / threads);
                }
            }
            _ => {}
        }
    }

    /// As in `3` or `3.solve`.
    pub fn id(&self) -> String {
        let Sheet { job, step_name, .. } = &self.sheet;
        step_name.as_ref().map_or(job.to_string(), |name| format!("{job}.{name}"))
    }
}

/// Tasks that were added to a job later are steps of their own, but to the user they are the same as the first.
fn share_a_row(one: &Sheet, other: &Sheet) -> bool {
    let terms = |sheet: &Sheet| {
        let plan = &sheet.plan;
        (plan.shape, plan.timing, plan.learns_memory(), sheet.threads_per_core, sheet.is_amended)
    };
    (one.job, &one.step_name) == (other.job, &other.step_name)
        && (one.plan.indexes.start == other.plan.indexes.start
            || (one.plan.requests == other.plan.requests && terms(one) == terms(other)))
}

/// Those that held most, and the sums of the others.
#[derive(Default)]
pub struct Steps {
    pub kept: Vec<StepSums>,
    pub others: Others,
}

#[derive(Default)]
pub struct Others {
    pub count: u64,
    pub attempts: u64,
    pub time: Time,
}

impl Steps {
    /// Sheets come in order, so only the last step can have more attempts.
    pub fn of(&mut self, sheet: Sheet) -> &mut StepSums {
        let sums = self.kept.pop_if(|last| share_a_row(&last.sheet, &sheet));
        if self.kept.len() >= 2 * MOST_KEPT {
            self.close();
        }
        self.kept.push_mut(sums.unwrap_or_else(|| StepSums::new(sheet)))
    }

    pub fn close(&mut self) {
        self.keep_largest(MOST_KEPT);
    }

    pub fn keep_largest(&mut self, most: usize) {
        self.kept.sort_by(|one, other| other.time.cores.total().total_cmp(&one.time.cores.total()));
        for step in self.kept.drain(most.min(self.kept.len())..) {
            self.others.count += 1;
            self.others.attempts += step.attempts;
            self.others.time += &step.time;
        }
        self.kept.sort_by_key(|step| (step.sheet.job, step.sheet.plan.indexes.start));
    }

    pub fn attempts(&self) -> u64 {
        self.kept.iter().map(|step| step.attempts).sum::<u64>() + self.others.attempts
    }
}
