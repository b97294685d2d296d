//! What finished tasks teach about those that wait: how long they will take, and how much memory they will need.

mod survey;
mod traits;

pub use self::survey::{Observation, Prediction, SLOW, Survey, Surveyed};
pub use self::traits::{Aspect, AspectKind, Traits, aspects_of, traits_of};
