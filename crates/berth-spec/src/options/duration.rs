//! Durations, as people and batch systems write them.

use std::time::Duration;

/// A century, which keeps any sum of times far from overflow.
const LONGEST_S: f64 = 100.0 * 365.0 * 86_400.0;

const UNITS: [(&[&str], f64); 5] = [
    (&["ms"], 0.001),
    (&["s", "sec", "secs", "second", "seconds"], 1.0),
    (&["m", "min", "mins", "minute", "minutes"], 60.0),
    (&["h", "hr", "hrs", "hour", "hours"], 3_600.0),
    (&["d", "day", "days"], 86_400.0),
];

pub fn duration(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let seconds = match number(text) {
        Some(0.0) => Some(0.0),
        // Slurm reads it as minutes, and PBS as seconds.
        Some(_) => return Err(format!("a bare number is ambiguous; write {text}s, {text}m or {text}h")),
        None if text.contains(':') => clock(text),
        None => with_units(&text.to_ascii_lowercase()),
    };
    match seconds {
        Some(seconds) if seconds <= LONGEST_S => Ok(Duration::from_secs_f64(seconds)),
        Some(_) => Err("it is longer than 100 years".into()),
        None => Err("expected a duration such as 90s, 1h30m, 30:00, 1:30:00 or 2-00:00:00".into()),
    }
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|_| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.'))
}

/// `M:S`, `H:M:S`, and as in Slurm `D-H:M` and `D-H:M:S`.
fn clock(text: &str) -> Option<f64> {
    let (days, time) = text.split_once('-').map_or((None, text), |(days, time)| (Some(days), time));
    let parts: Vec<f64> = time.split(':').map(number).collect::<Option<_>>()?;
    let [hours, minutes, seconds] = match (days, &parts[..]) {
        _ if parts[1..].iter().any(|part| *part >= 60.0) => return None,
        (None, &[minutes, seconds]) => [0.0, minutes, seconds],
        (Some(_), &[hours, minutes]) => [hours, minutes, 0.0],
        (_, &[hours, minutes, seconds]) => [hours, minutes, seconds],
        _ => return None,
    };
    Some(((days.map_or(Some(0.0), number)? * 24.0 + hours) * 60.0 + minutes) * 60.0 + seconds)
}

fn with_units(mut text: &str) -> Option<f64> {
    let mut seconds = None;
    while !text.is_empty() {
        let (count, rest) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic())?);
        let (unit, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(rest.len()));
        let (_, factor) = UNITS.iter().find(|(names, _)| names.contains(&unit))?;
        *seconds.get_or_insert(0.0) += number(count.trim())? * factor;
        text = rest;
    }
    seconds
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_gives_the_same_time() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (d, h, m, s) = (random.u64(0..9), random.u64(0..24), random.u64(0..60), random.u64(0..60));
            let total = ((d * 24 + h) * 60 + m) * 60 + s;
            let forms = [
                format!("{total}s"),
                format!("{d}d{h}h {m}min {s} SEC"),
                format!("{d}-{h:02}:{m:02}:{s:02}"),
                format!("{}:{m:02}:{s:02}", d * 24 + h),
                format!("{}:{s:02}", total / 60),
                format!("{m}m{s:02}s{}h", total / 3600),
            ];
            forms
                .iter()
                .for_each(|form| assert_eq!(duration(form), Ok(Duration::from_secs(total)), "{form}"));
        }
        assert_eq!(duration("1.5h"), duration("0-1:30"));
        assert_eq!(duration("250ms"), Ok(Duration::from_millis(250)));
    }

    #[test]
    fn what_is_unclear_is_refused() {
        assert!(duration("30").unwrap_err().contains("ambiguous"));
        for bad in
            ["", "h", "1h30", "-5s", "1:75", "1:2:3:4", "1e9s", "infs", "5 parsecs", "9999999d", ":", "é"]
        {
            assert!(duration(bad).is_err(), "{bad}");
        }
    }
}
