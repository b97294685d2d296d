//! Finding placeholders in users' text.

use berth_core::job::{Piece, Template, Value};
use bstr::ByteSlice;

use crate::show;

const BUILT_IN: [(&str, Value); 3] =
    [("task", Value::Task), ("job", Value::Job), ("attempt", Value::Attempt)];

/// GNU parallel's, which its users will try.
const PARALLEL_FORMS: [&str; 6] = [".", "/", "//", "/.", "#", "%"];

/// The placeholders that a step has. Any other braces are left alone.
pub struct Placeholders {
    /// A column comes before a built-in name that it shares.
    known: Vec<(Vec<u8>, Value)>,
}

/// What stands between the braces at the start of `text`, if it starts with a pair.
fn braced(text: &[u8]) -> Option<&[u8]> {
    let inner = text.strip_prefix(b"{")?;
    let end = inner.find_byteset(b"{}")?;
    (inner[end] == b'}').then(|| &inner[..end])
}

/// The length of the `${…}` at the start of `text`, if it starts with one.
pub fn shell_variable(text: &[u8]) -> Option<usize> {
    let mut depth = 0;
    let closes = |byte: &u8| {
        depth += i32::from(*byte == b'{') - i32::from(*byte == b'}');
        depth == 0
    };
    text.starts_with(b"${").then(|| text[1..].iter().position(closes).map_or(2, |end| end + 2))
}

/// Every name that stands in braces, known or not.
pub fn names(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let starts = text.find_iter("{").filter(|start| !text[..*start].ends_with(b"$"));
    starts.filter_map(|start| braced(&text[start..])).filter(|name| !name.is_empty())
}

impl Placeholders {
    pub fn none() -> Self {
        Self { known: Vec::new() }
    }

    pub fn new(has_entries: bool, columns: &[Vec<u8>]) -> Self {
        let columns = columns
            .iter()
            .zip(0..)
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, column)| (name.clone(), Value::Column(column)));
        let built_in = BUILT_IN.into_iter().chain(has_entries.then_some(("", Value::Entry)));
        Self { known: columns.chain(built_in.map(|(name, value)| (name.into(), value))).collect() }
    }

    /// The placeholder at the start of `text`, and its length.
    pub fn at_start(&self, text: &[u8]) -> Option<(Value, usize)> {
        let name = braced(text)?;
        self.known.iter().find(|(known, _)| known == name).map(|(_, value)| (*value, name.len() + 2))
    }

    pub fn template(&self, mut text: &[u8]) -> Template {
        let mut template = Template::default();
        while !text.is_empty() {
            if let Some((value, length)) = self.at_start(text) {
                template.0.push(Piece::Value(value));
                text = &text[length..];
            } else {
                let (literal, rest) = text.split_at(shell_variable(text).unwrap_or(1));
                template.push_text(literal);
                text = rest;
            }
        }
        template
    }

    /// Warns of names that are nearly a placeholder's. They may be awk's or jq's, so it is no error.
    pub fn point_out_slips(&self, written: &[Vec<u8>]) {
        for name in written.iter().filter(|name| self.known.iter().all(|(known, _)| known != *name)) {
            let has_columns = self.known.iter().any(|(_, value)| matches!(value, Value::Column(_)));
            let is_word =
                name != b"print" && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_');
            let plain = |name: &[u8]| name.trim_ascii().to_str_lossy().to_lowercase();
            let rated = self
                .known
                .iter()
                .filter(|(known, _)| !known.is_empty())
                .map(|(known, _)| (strsim::osa_distance(&plain(name), &plain(known)), known));
            // One slip in a short name, two in a long one.
            if let Some((_, meant)) =
                rated.min().filter(|(distance, known)| *distance <= ((known.len() + 1) / 4).min(2))
            {
                show::warning(&format!(
                    "{{{}}} is not a placeholder and stays as it is; did you mean {{{}}}?",
                    name.as_bstr(),
                    meant.as_bstr()
                ));
            } else if PARALLEL_FORMS.iter().any(|form| name == form.as_bytes()) || (has_columns && is_word) {
                show::warning(&format!("{{{}}} is not a placeholder and stays as it is", name.as_bstr()));
            }
        }
    }
}
