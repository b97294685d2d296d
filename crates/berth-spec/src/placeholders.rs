//! Finding placeholders in users' text.

use std::collections::BTreeSet;

use berth_core::job::{Filter, Piece, Template, Value};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::submitter::Submitter;

const BUILT_IN: [(&str, Value); 3] =
    [("task", Value::Task), ("job", Value::Job), ("attempt", Value::Attempt)];

/// In the name of a column, as far as a split one is noticed.
const MOST_WORDS: usize = 16;

/// GNU parallel's, which its users will try, each with what says the same.
const PARALLEL_FORMS: [(&str, &str); 6] = [
    (".", "{:noext}"),
    ("/", "{:name}"),
    ("//", "{:dir}"),
    ("/.", "{:stem}"),
    ("#", "{task}"),
    ("%", "--gpus 1, which picks a free GPU, or $BERTH_CPUS"),
];

/// What a step's texts have in braces.
#[derive(Clone, Default)]
pub struct Written {
    pub names: Vec<Vec<u8>>,
    /// Those that begin in one text and end in a later one, as when a shell has split them at a space.
    pub split_names: Vec<Vec<u8>>,
    /// Whether they have `{}`, or read its variable.
    pub uses_entry: bool,
    /// Whether they call GNU parallel, whose forms they then mean.
    pub calls_parallel: bool,
}

impl Written {
    pub fn in_texts(texts: &[&[u8]]) -> Self {
        let names: BTreeSet<&[u8]> = texts
            .iter()
            .copied()
            .flat_map(names)
            .map(|name| filtered(name).map_or(name, |(name, _)| name))
            .collect();
        let is_parallel = |word: &[u8]| word == b"parallel" || word == b"env_parallel";
        let is_open = |text: &[u8]| text.rfind_byte(b'{') > text.rfind_byte(b'}');
        let split = (0..texts.len()).filter(|first| is_open(texts[*first])).filter_map(|first| {
            let joined = bstr::join(" ", texts[first..].iter().take(MOST_WORDS));
            let name = braced(&joined[texts[first].rfind_byte(b'{')?..])?;
            Some(filtered(name).map_or(name, |(name, _)| name).to_vec())
        });
        Self {
            split_names: split.collect(),
            names: names.iter().filter(|name| !name.is_empty()).map(|name| name.to_vec()).collect(),
            uses_entry: names.contains(&b""[..])
                || texts.iter().any(|text| text.contains_str("{}") || text.contains_str("BERTH_ENTRY")),
            calls_parallel: texts
                .iter()
                .any(|text| text.split(|byte| b" \t\n/|;(".contains(byte)).any(is_parallel)),
        }
    }

    /// Those that could name a column, unlike the code of awk or jq, and are not built in.
    pub fn unknown_words(&self) -> impl Iterator<Item = &Vec<u8>> {
        let is_letter = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_- ".contains(byte);
        self.names.iter().filter(move |name| {
            let first = name.fields_with(char::is_whitespace).next().unwrap_or(b"print");
            name.iter().all(is_letter)
                && first != b"print"
                && BUILT_IN.iter().all(|(own, _)| own.as_bytes() != *name)
        })
    }
}

/// Whether any of these has `{}`. In shell code, that has become its variable.
pub fn uses_entry<'a>(templates: impl Iterator<Item = &'a Template>) -> bool {
    let reads_it = |piece: &Piece| matches!(piece, Piece::Text(text) if text.contains_str("BERTH_ENTRY"));
    templates.into_iter().any(|template| {
        template.values().any(|value| value.bare() == Value::Entry) || template.0.iter().any(reads_it)
    })
}

/// What to write for it, if it is one of GNU parallel's.
fn for_parallel_form(name: &[u8]) -> Option<&'static str> {
    let form = name.trim_start_with(|c| c.is_ascii_digit());
    let plain =
        PARALLEL_FORMS.iter().find(|(known, _)| known.as_bytes() == form).map(|(_, instead)| *instead);
    plain.or((form.len() > 1 && form.starts_with(b"=") && form.ends_with(b"="))
        .then_some("code that reads $BERTH_ENTRY, in --shell"))
}

/// The name and the filter in `NAME:FILTER`.
fn filtered(text: &[u8]) -> Option<(&[u8], Filter)> {
    let (name, filter) = text.rsplit_once_str(":")?;
    Some((name, Filter::named(filter)?))
}

/// Those of `parallel --plus`. They could be text as well.
fn looks_like_a_filter(name: &[u8]) -> bool {
    matches!(name, b".." | b"/.." | b"+/" | b"+." | b"+.." | b"##")
}

/// The placeholders that a step has. Any other braces are left alone.
pub struct Placeholders {
    /// A column comes before a built-in name that it shares.
    known: Vec<(Vec<u8>, Value)>,
    /// Whether `{}` stands for several entries.
    pub is_batch: bool,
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
        Self { known: Vec::new(), is_batch: false }
    }

    pub fn new(has_entries: bool, columns: &[Vec<u8>]) -> Self {
        let columns = columns
            .iter()
            .zip(0..)
            .filter(|(name, _)| !name.is_empty())
            .map(|(name, column)| (name.clone(), Value::Column(column)));
        let built_in = BUILT_IN.into_iter().chain(has_entries.then_some(("", Value::Entry)));
        Self {
            known: columns.chain(built_in.map(|(name, value)| (name.into(), value))).collect(),
            is_batch: false,
        }
    }

    /// The placeholder at the start of `text`, and its length.
    pub fn at_start(&self, text: &[u8]) -> Option<(Value, usize)> {
        let name = braced(text)?;
        let with_filter = || filtered(name).and_then(|(name, filter)| self.value(name)?.through(filter));
        self.value(name).or_else(with_filter).map(|value| (value, name.len() + 2))
    }

    fn value(&self, name: &[u8]) -> Option<Value> {
        self.known.iter().find(|(known, _)| known == name).map(|(_, value)| *value)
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
    pub fn point_out_slips(&self, written: &Written, submitter: &Submitter) -> Result<()> {
        let has = |is_it: fn(&Value) -> bool| self.known.iter().any(|(_, value)| is_it(value));
        let (has_entries, has_columns) =
            (has(|value| *value == Value::Entry), has(|value| matches!(value, Value::Column(_))));
        if let Some(name) = written.split_names.iter().find(|name| self.value(name).is_some()) {
            refuse!("your shell has split {{{0}}} at its space; write '{{{0}}}' in quotes", name.as_bstr());
        }
        let words: Vec<&Vec<u8>> = written.unknown_words().collect();
        for name in written.names.iter().filter(|name| self.known.iter().all(|(known, _)| known != *name)) {
            let stays = format!("{{{}}} is not a placeholder and stays as it is", name.as_bstr());
            if let Some(instead) = for_parallel_form(name).filter(|_| !written.calls_parallel) {
                if has_entries {
                    refuse!(
                        "{{{}}} is GNU parallel's, and every task would get it as text; write {instead}. --no-placeholders keeps it as text",
                        name.as_bstr()
                    );
                }
                submitter.warn(stays);
            } else if name.rsplit_once_str(":").is_some_and(|(name, filter)| {
                self.value(name).is_some()
                    && !filter.is_empty()
                    && filter.iter().all(u8::is_ascii_alphanumeric)
                    && !written.calls_parallel
            }) {
                submitter
                    .warn(format!("{stays}; the filters are dir, name, stem, ext, noext and pad2 to pad9"));
            } else if let Some(meant) = self.nearest(name) {
                submitter.warn(format!("{stays}; did you mean {{{}}}?", meant.as_bstr()));
            } else if (has_columns && words.contains(&name))
                || (has_entries && looks_like_a_filter(name) && !written.calls_parallel)
            {
                submitter.warn(stays);
            } else if has_entries && name == b"1" && !written.calls_parallel {
                submitter.warn(format!(
                    "{stays}; the line is {{}}, and --table with --no-header numbers its fields"
                ));
            }
        }
        Ok(())
    }

    /// One slip in a short name, two in a long one.
    fn nearest(&self, name: &[u8]) -> Option<&[u8]> {
        let plain = |name: &[u8]| name.trim_ascii().to_str_lossy().to_lowercase();
        let alike =
            self.known.iter().filter(|(known, _)| !known.is_empty() && known.len().abs_diff(name.len()) < 8);
        let (distance, known) =
            alike.map(|(known, _)| (strsim::osa_distance(&plain(name), &plain(known)), known)).min()?;
        (distance <= ((known.len() + 1) / 4).min(2)).then_some(known)
    }
}
