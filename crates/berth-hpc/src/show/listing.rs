//! Results that come in pages.

use std::io::{self, Write};

use serde::Serialize;

use super::messages::{print, say};
use super::table::Table;
use crate::error::Result;

/// A JSON array that is written as its items come, one to a line.
#[derive(Default)]
pub struct JsonArray {
    has_items: bool,
}

impl JsonArray {
    pub fn extend(&mut self, items: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
        let mut out = io::BufWriter::new(io::stdout().lock());
        for item in items {
            writeln!(out, "{}", if std::mem::replace(&mut self.has_items, true) { "," } else { "[" })?;
            serde_json::to_writer(&mut out, &item).map_err(io::Error::from)?;
        }
        Ok(out.flush()?)
    }

    pub fn finish(self) -> Result<()> {
        print(if self.has_items { "\n]" } else { "[]" })
    }
}

/// A list that comes in pages, as a table or as JSON.
pub enum Listing {
    Table(Table),
    Json(JsonArray),
}

impl Listing {
    pub fn new(json: bool, headings: &[&str]) -> Self {
        if json { Self::Json(JsonArray::default()) } else { Self::Table(Table::new(headings)) }
    }

    pub fn page<'a, T, J: Serialize>(
        &mut self,
        items: &'a [T],
        row: impl Fn(&T) -> Vec<String>,
        object: impl Fn(&'a T) -> J,
    ) -> Result<()> {
        match self {
            Self::Table(table) => table.print(items.iter().map(row).collect()),
            Self::Json(array) => array.extend(items.iter().map(object)),
        }
    }

    /// `nothing` is what to say if there was no item.
    pub fn finish(self, nothing: &str) -> Result<()> {
        match self {
            Self::Table(table) if table.is_empty() => say(nothing),
            Self::Table(_) => {}
            Self::Json(array) => array.finish()?,
        }
        Ok(())
    }
}
