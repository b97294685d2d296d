//! Aligned columns, without borders, so that `grep` and `awk` work on them.

use std::io::{self, Write};

use console::{measure_text_width, style};

use crate::error::Result;

pub struct Table {
    /// Until they are printed, with the first rows.
    headings: Option<Vec<String>>,
    /// They only grow, so later pages line up with earlier ones as far as they can.
    widths: Vec<usize>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        Self {
            headings: Some(headings.iter().map(|heading| style(heading).bold().to_string()).collect()),
            widths: vec![0; headings.len()],
        }
    }

    pub fn is_empty(&self) -> bool {
        self.headings.is_some()
    }

    /// An empty cell is shown as `-`.
    pub fn print(&mut self, mut rows: Vec<Vec<String>>) -> Result<()> {
        rows.splice(..0, self.headings.take_if(|_| !rows.is_empty()));
        for row in &mut rows {
            for (cell, width) in row.iter_mut().zip(&mut self.widths) {
                if cell.is_empty() {
                    cell.push('-');
                }
                *width = measure_text_width(cell).max(*width);
            }
        }
        let mut out = io::BufWriter::new(io::stdout().lock());
        for row in rows {
            let cells = row
                .iter()
                .zip(&self.widths)
                .map(|(cell, width)| format!("{cell}{}", " ".repeat(width + 2 - measure_text_width(cell))));
            writeln!(out, "{}", cells.collect::<String>().trim_end())?;
        }
        Ok(out.flush()?)
    }
}

/// The details of one thing, a line for each that has a value.
pub fn fields(fields: &[(&str, String)]) -> Result<()> {
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    let mut filled = fields.iter().filter(|(_, value)| !value.is_empty());
    filled.try_for_each(|(name, value)| super::print(format_args!("{:width$}  {value}", style(name).bold())))
}
