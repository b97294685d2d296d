//! Cutting a workflow file between its `[[task]]` tables. Parsed whole, a large one takes some fifty times its size.

use std::ops::Range;

const HEADER: &str = "\n[[task]]";
const PIECE_BYTES: usize = 128 << 10;

/// Tells where pieces end. A line that only looks like a header lies inside a string or a list, so the
/// piece that ends there does not parse; the caller then takes all the rest as one.
pub struct Pieces<'a> {
    text: &'a str,
    may_cut: bool,
}

impl<'a> Pieces<'a> {
    pub fn of(text: &'a str) -> Self {
        // A table of job options may follow the tasks, and must be read before them.
        let tasks = text.find(HEADER).map_or("", |start| &text[start..]);
        let mut headers = tasks.lines().map(str::trim_start).filter(|line| line.starts_with('['));
        let may_cut = text.len() > PIECE_BYTES
            && headers.all(|line| ["[[task]]", "[[task.", "[task."].iter().any(|own| line.starts_with(own)));
        Self { text, may_cut }
    }

    pub fn from(&self, start: usize) -> Range<usize> {
        let first_task = start + self.text[start..].find(HEADER).unwrap_or(0);
        let least = self.text.ceil_char_boundary(first_task + PIECE_BYTES);
        let cut = self.text[least..].find(HEADER).filter(|_| self.may_cut);
        start..cut.map_or(self.text.len(), |offset| least + offset + 1)
    }
}
