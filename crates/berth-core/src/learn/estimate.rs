//! How long one task will take, as a distribution.

use std::time::Duration;

use super::spread::Spread;
use crate::time::{Guess, Power, seconds};

#[derive(Clone, Copy)]
pub struct Estimate<'a> {
    /// In seconds: the task takes this times a value of the spread.
    pub(super) scale: f64,
    pub(super) spread: &'a Spread,
    pub(super) at_least: f64,
    /// At which those seconds hold.
    pub(super) power: Option<Power>,
    /// Whether it rests on earlier jobs alone, whose command may have done something else.
    pub is_borrowed: bool,
}

impl Estimate<'_> {
    /// On a core of this power.
    pub fn at(self, power: Option<Power>) -> Self {
        match self.power.zip(power) {
            Some((own, other)) => {
                Self { scale: self.scale * own.0.as_f64() / other.0.as_f64(), power, ..self }
            }
            None => self,
        }
    }

    /// Of a task that is known to take this long.
    pub fn beyond(self, time: Duration) -> Self {
        Self { at_least: self.at_least.max(time.as_secs_f64()), ..self }
    }

    fn chance_above(&self, time_s: f64) -> f64 {
        self.spread.chance_above(time_s / self.scale)
    }

    /// That it takes no longer.
    pub fn chance_within(&self, time: Duration) -> f64 {
        (1.0 - self.chance_above(time.as_secs_f64()) / self.chance_above(self.at_least)).max(0.0)
    }

    /// It takes no longer than this with the given chance, which must be below 1.
    pub fn quantile(&self, chance: f64) -> Duration {
        let value = self.spread.exceeded_with((1.0 - chance) * self.chance_above(self.at_least));
        seconds((self.scale * value).max(self.at_least))
    }

    /// The 95th percentile, as far as anything that long has been seen.
    pub fn high(&self) -> Duration {
        self.quantile(0.95).min(seconds((self.scale * self.spread.largest()).max(self.at_least)))
    }

    pub fn guess(&self) -> Guess {
        let wall = self.high();
        Guess { wall, scaled: self.power.map(|power| power.work_in(wall)) }
    }
}
