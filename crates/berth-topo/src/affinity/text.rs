//! Lists, wrapping and escaping.

use super::MIN_COLUMNS;
use crate::CpuSet;

/// As in Open MPI's display, which people know.
const CONTINUATION: &str = "      ";

/// All output passes through here, so that no line is too long and users' text cannot steer a terminal.
pub(super) struct Page {
    text: String,
    columns: usize,
}

impl Page {
    pub fn new(columns: usize) -> Self {
        Self { text: String::new(), columns: columns.max(MIN_COLUMNS) }
    }

    /// Keeps every character, and wraps between cores unless one is longer than a line.
    pub fn picture(&mut self, line: &str) {
        self.wrap(line, |fitting, rest| {
            let gap = fitting.rfind(['/', '>', ']']).filter(|_| !rest.starts_with(['/', '>', ']']));
            let (kept, moved) = fitting.split_at(gap.map_or(fitting.len(), |gap| gap + 1));
            (kept.to_owned(), format!("{moved}{rest}"))
        });
    }

    /// Wraps after a space or comma where there is one.
    pub fn prose(&mut self, line: &str) {
        self.wrap(line, |fitting, rest| {
            let indent = fitting.len() - fitting.trim_start().len();
            let gap = fitting.rfind([' ', ',']).filter(|gap| *gap > indent && !rest.starts_with(' '));
            let (kept, moved) = fitting.split_at(gap.map_or(fitting.len(), |gap| gap + 1));
            (kept.trim_end().to_owned(), format!("{moved}{rest}").trim_start().to_owned())
        });
    }

    /// `divide` is given what fits and what does not, and may move the cut.
    fn wrap(&mut self, line: &str, divide: impl Fn(String, String) -> (String, String)) {
        let (mut indent, mut line) = ("", escaped(line));
        while let Some(cut) = overflow(&line, self.columns - indent.len()) {
            let rest = line.split_off(cut);
            let (kept, rest) = divide(line, rest);
            self.text.extend([indent, &kept, "\n"]);
            if rest.is_empty() {
                return;
            }
            (indent, line) = (CONTINUATION, rest);
        }
        self.text.extend([indent, &line, "\n"]);
    }

    pub fn finish(self) -> String {
        self.text
    }
}

/// Where the first character starts that has no room. No character is wider than two columns.
fn overflow(line: &str, columns: usize) -> Option<usize> {
    let mut width = 0;
    line.char_indices().find_map(|(at, c)| {
        width += if c.is_ascii() { 1 } else { 2 };
        (width > columns).then_some(at)
    })
}

/// Spells out control characters, and those that turn the direction of writing.
pub fn escaped(text: &str) -> String {
    let is_special =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_special(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// Each run of consecutive numbers, with `dash` between its first and its last.
pub(super) fn runs(numbers: impl IntoIterator<Item = usize>, dash: &str) -> Vec<String> {
    let numbers: Vec<usize> = numbers.into_iter().collect();
    let run = |run: &[usize]| match run {
        [first, .., last] => format!("{first}{dash}{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(run).collect()
}

/// The first `most` items, and `..` if there are more.
pub(super) fn cut_off(mut items: Vec<String>, most: usize, separator: &str) -> String {
    if items.len() > most {
        items.splice(most.., ["..".to_owned()]);
    }
    items.join(separator)
}

pub(super) fn plural(count: usize) -> &'static str {
    if count == 1 { "" } else { "s" }
}

/// As in `CPU 3` and `CPUs 0-3`.
pub(super) fn cpus(cpus: &CpuSet) -> String {
    if cpus.is_empty() { "no CPU".into() } else { format!("CPU{} {cpus}", plural(cpus.len())) }
}

/// As in `GPU 3` and `GPUs 0,1`.
pub(super) fn gpus(names: &[impl ToString]) -> String {
    let list = names.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    if names.is_empty() { "no GPU".into() } else { format!("GPU{} {list}", plural(names.len())) }
}
