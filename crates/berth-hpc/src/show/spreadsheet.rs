//! CSV, made from the same objects as JSON.

use std::io::{self, Write};

use serde_json::Value;

use crate::error::{Error, Result};

/// A list becomes its items with spaces between: a spreadsheet would take `1-4` for a date and
/// `1,234` for one number.
fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(" "),
        Value::Object(fields) => {
            fields.iter().map(|(name, value)| format!("{name}={}", cell(value))).collect::<Vec<_>>().join(" ")
        }
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Text that a spreadsheet would run as a formula gets a `'` before it. A negative number is none.
fn guarded(text: &str) -> String {
    let is_number = text.starts_with('-')
        && text.parse::<f64>().is_ok()
        && text.bytes().any(|byte| byte.is_ascii_digit());
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']) && !is_number;
    format!("{}{}", if is_formula { "'" } else { "" }, super::safe(text))
}

pub fn print_rows(rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    // Not straight to stdout, since the writer's errors would hide a closed pipe.
    let mut text = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut text);
    rows.into_iter()
        .try_for_each(|row| writer.write_record(row.iter().map(|text| guarded(text))))
        .map_err(|error| Error::System(error.to_string()))?;
    drop(writer);
    Ok(io::stdout().write_all(&text)?)
}

pub fn print_header(object: &Value) -> Result<()> {
    print_rows(object.as_object().into_iter().map(|fields| fields.keys().cloned().collect()))
}

pub fn print_objects(objects: impl Iterator<Item = Value>) -> Result<()> {
    print_rows(objects.filter_map(|object| Some(object.as_object()?.values().map(cell).collect())))
}
