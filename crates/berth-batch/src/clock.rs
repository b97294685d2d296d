//! Turns what systems say about time into instants that hold still from one reading to the next.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use crate::duration;
use crate::variables::Variables;

/// An end worked out from "time left" wobbles with rounding and with the command's delay.
/// Limits are extended by minutes, so a gain below half a minute is taken for wobble.
const WOBBLE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug)]
pub(crate) struct Clock(Arc<Mutex<Seen>>);

#[derive(Debug)]
struct Seen {
    start: SystemTime,
    end: Option<SystemTime>,
}

impl Clock {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(Seen { start: SystemTime::now(), end: None })))
    }

    /// The earliest start that anything has shown, which is at the latest the moment of detection.
    /// Reports of time used lag and never lead, so the earliest is the nearest to the truth.
    pub fn start(&self, evidence: Option<SystemTime>) -> SystemTime {
        let mut seen = self.seen();
        seen.start = evidence.map_or(seen.start, |start| start.min(seen.start));
        seen.start
    }

    /// The end of a job that had `left` to run when it was `asked`.
    pub fn end(&self, asked: SystemTime, left: Duration) -> SystemTime {
        let mut seen = self.seen();
        let end = asked + left;
        let end = match seen.end {
            // An expired job has zero left for ever.
            Some(last) if left.is_zero() || end < last + WOBBLE => last.min(end),
            _ => end,
        };
        seen.end = Some(end);
        end
    }

    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Reads seconds since 1970. Zero is how systems write "not set".
pub(crate) fn unix_time(text: &str) -> Option<SystemTime> {
    duration::seconds(text).filter(|since| !since.is_zero()).map(|since| UNIX_EPOCH + since)
}

/// Reads a date without a zone, as printed by a command that was given `variables`.
pub(crate) fn local_time(variables: &Variables, format: &str, text: &str) -> Option<SystemTime> {
    let zone = match variables.get("TZ").map(|name| name.trim_start_matches(':')) {
        None | Some("/etc/localtime") => TimeZone::try_system(),
        Some(name) => TimeZone::get(name).or_else(|_| TimeZone::posix(name)),
    };
    // The hour that repeats in autumn is read as its first pass, which errs towards an early end.
    let time = zone.ok()?.to_ambiguous_timestamp(DateTime::strptime(format, text).ok()?).earlier().ok()?;
    Some(UNIX_EPOCH + duration::from_seconds(time.as_second() as f64)?)
}
