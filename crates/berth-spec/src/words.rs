//! Text, numbers and times as all messages write them.

use std::time::Duration;

use bstr::ByteSlice;

/// Text with its control characters spelled out.
pub fn safe(text: impl AsRef<[u8]>) -> String {
    berth_topo::affinity::escaped(&text.as_ref().to_str_lossy())
}

/// A word as it would be typed.
pub fn shell_word(word: &[u8]) -> String {
    let is_plain = !word.is_empty()
        && word.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-+=/.,:@%{}".contains(byte));
    let has_brace_list = word.contains(&b'{') && (word.contains(&b',') || word.contains_str(".."));
    if is_plain && !has_brace_list { safe(word) } else { format!("'{}'", safe(word).replace('\'', r"'\''")) }
}

pub fn number(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", number(count), if count == 1 { "" } else { "s" })
}

/// To about three digits, and without spaces, in a form that options accept.
pub fn duration(time: Duration) -> String {
    let (ms, s) = (time.as_millis(), time.as_secs());
    match s {
        _ if time.is_zero() => "0s".into(),
        0 => format!("{}ms", ms.max(1)),
        1..60 => format!("{}s", (ms / 100) as f64 / 10.0),
        60..3600 => format!("{}m{:02}s", s / 60, s % 60),
        3600..86_400 => format!("{}h{:02}m", s / 3600, s / 60 % 60),
        _ => format!("{}d{:02}h", s / 86_400, s / 3600 % 24),
    }
}
