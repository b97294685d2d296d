//! Cutting a workflow file between its `[[task]]` tables. Parsed whole, a large one takes some fifty times its size.

use toml::de::DeTable;

const HEADER: &str = "\n[[task]]";
const PIECE_BYTES: usize = 128 << 10;

pub struct Piece<'a> {
    pub start: usize,
    pub top: Result<DeTable<'a>, toml::de::Error>,
}

/// A line that only looks like a header lies inside a string or a list, so the piece that ends there does not parse.
/// All the rest is then taken as one.
pub struct Pieces<'a> {
    text: &'a str,
    pub may_cut: bool,
    next: Option<usize>,
}

impl<'a> Pieces<'a> {
    pub fn of(text: &'a str) -> Self {
        // A table of job options may follow the tasks, and must be read before them.
        let tasks = text.find(HEADER).map_or("", |start| &text[start..]);
        let mut headers = tasks.lines().map(str::trim_start).filter(|line| line.starts_with('['));
        let may_cut = text.len() > PIECE_BYTES
            && headers.all(|line| ["[[task]]", "[[task.", "[task."].iter().any(|own| line.starts_with(own)));
        Self { text, may_cut, next: Some(0) }
    }

    fn end_from(&self, start: usize) -> usize {
        let first_task = start + self.text[start..].find(HEADER).unwrap_or(0);
        let least = self.text.ceil_char_boundary(first_task + PIECE_BYTES);
        let cut = self.text[least..].find(HEADER).filter(|_| self.may_cut);
        cut.map_or(self.text.len(), |offset| least + offset + 1)
    }
}

impl<'a> Iterator for Pieces<'a> {
    type Item = Piece<'a>;

    fn next(&mut self) -> Option<Piece<'a>> {
        let (start, text) = (self.next.take()?, self.text);
        let parse = |end: usize| DeTable::parse(&text[start..end]).map(|top| (top.into_inner(), end));
        let parsed = parse(self.end_from(start)).or_else(|_| parse(text.len()));
        self.next = parsed.as_ref().ok().map(|(_, end)| *end).filter(|end| *end < text.len());
        Some(Piece { start, top: parsed.map(|(top, _)| top) })
    }
}
