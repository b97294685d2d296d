//! Splitting a table's lines into fields.
//!
//! Spreadsheets put quotes around a field that holds a delimiter or a line end. Programs that write
//! TSV mostly do not, and there a `"` is an inch or a second of arc. A CSV library reads both as
//! quoting, drops the quotes and joins rows, and does not tell.

use bstr::ByteSlice;

use crate::error::Result;
use crate::input::{Input, MAX_ENTRY_BYTES};

#[derive(Clone, PartialEq)]
pub struct Field {
    pub text: Vec<u8>,
    pub is_quoted: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Quoting {
    Sound,
    /// A field starts with a quote that is taken as text.
    Literal,
    /// Quotes join lines each of which would make a whole row.
    Doubtful,
    Unclosed,
}

pub struct Record {
    pub line: u64,
    pub lines: usize,
    pub fields: Vec<Field>,
    pub quoting: Quoting,
}

impl Record {
    pub fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.text.trim_ascii().is_empty()).count()
    }

    /// What follows the `#`, if it starts with one.
    pub fn after_hash(&self) -> Option<&[u8]> {
        self.fields.first().filter(|first| !first.is_quoted)?.text.trim_ascii_start().strip_prefix(b"#")
    }

    pub fn joined(&self, separator: u8) -> Vec<u8> {
        bstr::join([separator], self.fields.iter().map(|field| &field.text))
    }
}

fn without_spaces(text: &[u8]) -> &[u8] {
    text.trim_start_with(|c| c == ' ')
}

/// The record that starts so many lines ahead. `width` is that of the header, once it is known.
pub fn peek(input: &mut Input, offset: usize, delimiter: u8, width: Option<usize>) -> Result<Option<Record>> {
    let line = input.line_number() + offset as u64;
    let Some(text) = input.peek(offset)? else { return Ok(None) };
    let fields =
        text.split(|byte| *byte == delimiter).map(|text| Field { text: text.to_vec(), is_quoted: false });
    let plain = Record { line, lines: 1, fields: fields.collect(), quoting: Quoting::Sound };
    if !plain.fields.iter().any(|field| without_spaces(&field.text).starts_with(b"\"")) {
        return Ok(Some(plain));
    }
    let quoted = with_quotes(input, offset, delimiter)?;
    let mut is_doubtful = quoted.lines > 1 && width > Some(1);
    for next in offset..offset + quoted.lines {
        let fields = |text: &[u8]| text.split(|byte| *byte == delimiter).count();
        is_doubtful &= input.peek(next)?.is_none_or(|text| text.is_empty() || Some(fields(text)) == width);
    }
    // An inch that closes the quote of a line far below.
    let is_misfit =
        quoted.lines > 1 && width == Some(plain.fields.len()) && width != Some(quoted.fields.len());
    Ok(Some(match quoted.quoting == Quoting::Unclosed {
        is_unclosed if plain.after_hash().is_some() && (is_unclosed || quoted.lines > 1) => plain,
        is_unclosed if delimiter == b'\t' && (is_unclosed || is_doubtful || is_misfit) => {
            Record { quoting: Quoting::Literal, ..plain }
        }
        false if is_doubtful => Record { quoting: Quoting::Doubtful, ..quoted },
        _ => quoted,
    }))
}

fn with_quotes(input: &mut Input, offset: usize, delimiter: u8) -> Result<Record> {
    let line = input.line_number() + offset as u64;
    let mut record = Record { line, lines: 1, fields: Vec::new(), quoting: Quoting::Sound };
    let (mut text, mut start) = (input.peek(offset)?.unwrap_or_default().to_vec(), 0);
    while start <= text.len() {
        let (opening, lines) = (text.len() - without_spaces(&text[start..]).len(), record.lines);
        if text.get(opening) == Some(&b'"') {
            let mut searched = opening + 1;
            let closing = loop {
                match text[searched..].find_byte(b'"').map(|quote| searched + quote) {
                    Some(quote) if text.get(quote + 1) == Some(&b'"') => searched = quote + 2,
                    Some(quote) => break quote,
                    None => {
                        let next = input.peek(offset + record.lines)?;
                        let Some(next) = next.filter(|next| text.len() + next.len() < MAX_ENTRY_BYTES) else {
                            return Ok(Record { quoting: Quoting::Unclosed, lines: 1, ..record });
                        };
                        searched = text.len();
                        text.extend([b"\n", next].concat());
                        record.lines += 1;
                    }
                }
            };
            let rest = without_spaces(&text[closing + 1..]);
            if rest.first().is_none_or(|byte| *byte == delimiter) {
                record
                    .fields
                    .push(Field { text: text[opening + 1..closing].replace("\"\"", "\""), is_quoted: true });
                start = text.len() - rest.len() + 1;
                continue;
            } else if record.lines > lines {
                return Ok(Record { quoting: Quoting::Unclosed, lines: 1, ..record });
            }
            record.quoting = Quoting::Literal;
        }
        let end = text[start..].find_byte(delimiter).map_or(text.len(), |end| start + end);
        record.fields.push(Field { text: text[start..end].to_vec(), is_quoted: false });
        start = end + 1;
    }
    Ok(record)
}
