//! Whether tasks use what they were given.
//!
//! A worker measures its node and its tasks about once a second. The figures become a [`Sample`],
//! which may be lost on the way and is merged with its neighbours as it ages. They also go to each
//! task's [`Judge`], whose [`Findings`] are reported as reliably as a result is.

mod finding;
mod judge;
mod misstep;
mod sample;

pub use self::finding::{Fault, Finding, Findings, Kind, Refusal};
pub use self::judge::{Given, Judge, Reading};
pub use self::misstep::{Absence, Misstep};
pub use self::sample::{Focus, GpuUse, Point, Sample, Share, TaskUse, Totals, pair_to_merge};
