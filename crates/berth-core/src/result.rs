//! What a task writes to `$BERTH_RESULT`: `name=value` lines, or a JSON object.

use std::fmt;

use bstr::ByteSlice;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

pub const MAX_BYTES: usize = 64 << 10;

/// By name, in the order in which they first appear. Each is JSON as it was written, so a number keeps every digit.
pub type Values = Vec<(String, Box<RawValue>)>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    #[error("it is larger than the limit of {} KiB", MAX_BYTES >> 10)]
    TooLarge,
    #[error("line {0} is not UTF-8 text")]
    NoText(usize),
    #[error("line {0} is not of the form name=value")]
    NoPair(usize),
    #[error("it is no JSON object: {0}")]
    Json(String),
}

/// Of a name that comes twice, the last value counts, so a task may add to the file as it goes.
pub fn parse(bytes: &[u8]) -> Result<Values, Flaw> {
    if bytes.len() > MAX_BYTES {
        return Err(Flaw::TooLarge);
    }
    let line_at = |offset: usize| bytes[..offset].iter().filter(|byte| **byte == b'\n').count() + 1;
    let text = bytes.to_str().map_err(|error| Flaw::NoText(line_at(error.valid_up_to())))?;
    if let Some(offset) = text.find('\0') {
        return Err(Flaw::NoText(line_at(offset)));
    }
    let text = text.trim_start_matches('\u{feff}');
    let pairs = if text.trim_start().starts_with(['{', '[']) { object(text)? } else { lines(text)? };
    let (mut values, mut positions) = (Values::new(), std::collections::HashMap::new());
    for (name, value) in pairs {
        match *positions.entry(name.clone()).or_insert(values.len()) {
            known if known < values.len() => values[known].1 = value,
            _ => values.push((name, value)),
        }
    }
    Ok(values)
}

fn lines(text: &str) -> Result<Values, Flaw> {
    let text = text.replace("\r\n", "\n");
    let lines = text
        .split(['\n', '\r'])
        .map(str::trim)
        .zip(1..)
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    let pair = |(line, number): (&str, usize)| {
        let (name, value) =
            line.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or(Flaw::NoPair(number))?;
        let value = value.trim();
        let as_number = value
            .starts_with(|first: char| first == '-' || first.is_ascii_digit())
            .then(|| RawValue::from_string(value.into()).ok())
            .flatten();
        let as_text = || serde_json::value::to_raw_value(value).expect("any text can be a JSON string");
        Ok((name.trim_end().to_owned(), as_number.unwrap_or_else(as_text)))
    };
    lines.map(pair).collect()
}

fn object(text: &str) -> Result<Values, Flaw> {
    struct Pairs;

    impl<'de> Visitor<'de> for Pairs {
        type Value = Values;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("names with values")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Values, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    let read = |text: &str| {
        let mut json = serde_json::Deserializer::from_str(text);
        (&mut json).deserialize_map(Pairs).and_then(|values| json.end().map(|()| values))
    };
    // Read twice, so that a flaw's line is the user's, and each value then fits on one line.
    let text = with_quoted_specials(text);
    read(&text)
        .and_then(|_| read(&text.replace(['\n', '\r'], "")))
        .map_err(|error| Flaw::Json(error.to_string()))
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. They become text, as in a `name=value` line.
fn with_quoted_specials(mut text: &str) -> String {
    let (mut quoted, mut is_in_string) = (String::new(), false);
    while let Some(first) = text.chars().next() {
        let special =
            ["NaN", "Infinity", "-Infinity"].into_iter().find(|word| !is_in_string && text.starts_with(word));
        let escaped = text[first.len_utf8()..].chars().next().filter(|_| is_in_string && first == '\\');
        let (part, rest) =
            text.split_at(special.map_or(first.len_utf8() + escaped.map_or(0, char::len_utf8), str::len));
        let quote = if special.is_some() { "\"" } else { "" };
        quoted.extend([quote, part, quote]);
        (text, is_in_string) = (rest, is_in_string != (first == '"'));
    }
    quoted
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(text: &str) -> Result<String, Flaw> {
        Ok(Vec::from_iter(parse(text.as_bytes())?.iter().map(|(name, value)| format!("{name}:{value}")))
            .join(" "))
    }

    #[test]
    fn lines_give_numbers_only_where_json_has_them() {
        let text = "\u{feff}# run 1\r\ne = -1.50e3\r\n\r\nid=007\nbig=123456789012345678901\nf=a=b\nx=nan\ne=2.0\nv=1 2";
        assert_eq!(
            shown(text).unwrap(),
            r#"e:2.0 id:"007" big:123456789012345678901 f:"a=b" x:"nan" v:"1 2""#
        );
        assert_eq!(shown("a=1\n3.14\n"), Err(Flaw::NoPair(2)));
    }

    #[test]
    fn objects_keep_their_order_and_what_python_writes() {
        let text = "{\"z\": [1,\n2], \"a\": NaN, \"t\": \"NaN \\\" NaN\", \"m\": -Infinity}\n";
        assert_eq!(shown(text).unwrap(), r#"z:[1,2] a:"NaN" t:"NaN \" NaN" m:"-Infinity""#);
        assert!(
            ["[1]", "{\"a\": 1} {}", "{\"a\": 1"]
                .iter()
                .all(|text| matches!(shown(text), Err(Flaw::Json(_))))
        );
    }

    #[test]
    fn any_bytes_give_valid_json_or_a_flaw() {
        let parts: [&[u8]; 14] = [
            b"{",
            b"}",
            b"\"",
            b"\\",
            b":",
            b",",
            b"=",
            b"\n",
            b"a",
            b"1",
            b"-",
            b"NaN",
            "\u{e9}".as_bytes(),
            b"\xff",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let bytes =
                Vec::from_iter((0..random.usize(0..10)).flat_map(|_| random.choice(parts).unwrap()).copied());
            for (_, value) in parse(&bytes).unwrap_or_default() {
                serde_json::from_str::<serde_json::Value>(value.get()).unwrap();
            }
        }
    }
}
