//! The ways in which batch systems write a length of time.

use std::time::Duration;

/// About 300 years: beyond any limit or date, yet small enough that sums of times cannot overflow.
const LONGEST_S: f64 = 1e10;

const MINUTE_S: f64 = 60.0;
const HOUR_S: f64 = 3600.0;
const DAY_S: f64 = 86400.0;

/// Digits with an optional fraction: no sign, exponent, `inf` or `nan`.
pub(crate) fn number(text: &str) -> Option<f64> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    text.parse().ok().filter(|number: &f64| is_plain && number.is_finite())
}

pub(crate) fn from_seconds(seconds: f64) -> Option<Duration> {
    (0.0..=LONGEST_S).contains(&seconds).then(|| Duration::from_secs_f64(seconds))
}

pub(crate) fn seconds(text: &str) -> Option<Duration> {
    from_seconds(number(text)?)
}

pub(crate) fn minutes(text: &str) -> Option<Duration> {
    from_seconds(number(text)? * MINUTE_S)
}

/// `[[[D:]H:]M:]S[.fraction]`. No part has an upper bound: PBS writes `120:00:00`.
pub(crate) fn colons(text: &str) -> Option<Duration> {
    let mut units_s = [1.0, MINUTE_S, HOUR_S, DAY_S].into_iter();
    let parts_s = text.rsplit(':').map(|part| Some(number(part)? * units_s.next()?));
    from_seconds(parts_s.sum::<Option<f64>>()?)
}

/// `M:SS`, `H:MM:SS` or `D-HH:MM:SS`, as Slurm prints them.
pub(crate) fn slurm(text: &str) -> Option<Duration> {
    match (text.split_once('-'), text.matches(':').count()) {
        (None, 1 | 2) => colons(text),
        (Some((days, rest)), 2) => colons(&format!("{days}:{rest}")),
        _ => None,
    }
}

/// Seconds, `H:M:S` or `D:H:M:S`, where Grid Engine lets a zero be left out: `1::1`.
pub(crate) fn grid_engine(text: &str) -> Option<Duration> {
    let parts: Vec<_> = text.split(':').map(|part| if part.is_empty() { "0" } else { part }).collect();
    match parts.len() {
        1 => seconds(text),
        3 | 4 => colons(&parts.join(":")),
        _ => None,
    }
}

/// `H:MM:SS`, which both systems read alike.
pub(crate) fn clock(time: Duration) -> String {
    let seconds = time.as_secs();
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}
