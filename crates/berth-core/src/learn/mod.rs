//! What finished tasks teach about those that wait: how long they will take, and how much memory they will need.

mod endgame;
mod estimate;
mod evidence;
mod model;
mod probes;
mod spread;
mod study;
mod survey;
mod traits;

pub(crate) use self::endgame::Endgame;
pub(crate) use self::estimate::Estimate;
pub(crate) use self::study::{FEWEST, Study};
pub use self::survey::{Observation, Prediction, SLOW, Survey, Surveyed};
pub use self::traits::{Aspect, AspectKind, Traits, aspects_of, traits_of};
