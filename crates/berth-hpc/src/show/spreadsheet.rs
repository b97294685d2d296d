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
        // A spreadsheet would run it as a formula.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", super::safe(text))
        }
        Value::String(text) => super::safe(text),
        other => other.to_string(),
    }
}

fn print(rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    // Not straight to stdout, since the writer's errors would hide a closed pipe.
    let mut text = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut text);
    rows.into_iter()
        .try_for_each(|row| writer.write_record(row))
        .map_err(|error| Error::System(error.to_string()))?;
    drop(writer);
    Ok(io::stdout().write_all(&text)?)
}

pub fn print_header(object: &Value) -> Result<()> {
    print(object.as_object().into_iter().map(|fields| fields.keys().cloned().collect()))
}

pub fn print_rows(objects: impl Iterator<Item = Value>) -> Result<()> {
    print(objects.filter_map(|object| Some(object.as_object()?.values().map(cell).collect())))
}
