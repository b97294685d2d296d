//! Options in a script's comments: `#BERTH` lines, and those for other programs.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::submitter::Submitter;

/// Those of batch systems, which a script that was written for one still has.
const FOREIGN_MARKS: [&str; 5] = ["#SBATCH", "#PBS", "#BSUB", "#flux:", "#$"];

pub struct Syntax {
    pub mark: &'static str,
    /// `None` if a quote is never closed.
    pub split: fn(&[u8]) -> Option<Vec<Vec<u8>>>,
}

pub const BERTH: Syntax = Syntax { mark: "#BERTH", split: shlex::bytes::split };
pub const HQ: Syntax = Syntax { mark: "#HQ", split: split_as_hyperqueue };

pub struct Directive {
    pub line: usize,
    pub words: Vec<OsString>,
    /// The lines that continue it and are no comments, so that a shell would run them.
    pub bare_lines: Vec<usize>,
}

/// Engines write names with apostrophes and backslashes bare, as HyperQueue takes them. A single
/// quote counts only around a whole value.
fn split_as_hyperqueue(mut text: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    while let rest @ [first, ..] = text.trim_ascii_start()
        && *first != b'#'
    {
        let mut word = Vec::new();
        text = rest;
        while let Some((&byte, rest)) = text.split_first().filter(|(byte, _)| !byte.is_ascii_whitespace()) {
            let closes = |end: &usize| match byte {
                b'"' => rest[*end] == b'"' && !rest[..*end].ends_with(b"\\"),
                b'\'' => {
                    rest[*end] == b'\''
                        && word.last().is_none_or(|last| *last == b'=')
                        && rest.get(end + 1).is_none_or(u8::is_ascii_whitespace)
                }
                _ => false,
            };
            let (part, used) =
                match (byte, b"\"'".contains(&byte).then(|| (0..rest.len()).find(closes)).flatten()) {
                    (_, Some(end)) => (rest[..end].replace("\\\"", "\""), end + 1),
                    (b'"', None) => return None,
                    (b'\\', _) if matches!(rest.first(), Some(b' ' | b'"')) => (rest[..1].to_vec(), 1),
                    _ => (vec![byte], 0),
                };
            word.extend(part);
            text = &rest[used..];
        }
        words.push(word);
    }
    Some(words)
}

fn after<'a>(mark: &str, line: &'a [u8]) -> Option<&'a [u8]> {
    line.trim_ascii()
        .strip_prefix(mark.as_bytes())
        .filter(|rest| rest.first().is_none_or(u8::is_ascii_whitespace))
}

impl Syntax {
    pub fn is_in(&self, text: &[u8]) -> bool {
        text.lines().any(|line| after(self.mark, line).is_some_and(|rest| !rest.is_empty()))
    }

    /// Such as `# BERTH --cores 2`, `#berth: -j 4` and `#BETRH --name x`. A second `#` turns a line off.
    fn is_nearly_in(&self, line: &[u8]) -> bool {
        let Some(rest) = line.trim_ascii().strip_prefix(b"#") else { return false };
        let rest = rest.trim_start_with(|c| c.is_whitespace() || c == '!');
        let (word, options) =
            rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_alphabetic()).count());
        let slips = usize::from(self.mark.len() > 4);
        options.trim_start_with(|c| c.is_whitespace() || c == ':').starts_with(b"-")
            && word.len() < 10
            && strsim::osa_distance(&word.to_str_lossy().to_uppercase(), &self.mark[1..]) <= slips
    }

    /// Those among the comments at the top. `name` is the script's.
    pub fn read(&self, text: &[u8], name: &str, submitter: &Submitter) -> Result<Vec<Directive>> {
        let (mark, mut in_header, mut directives) = (self.mark, true, Vec::new());
        let mut lines = text.lines().map(<[u8]>::trim_ascii).zip(1..);
        while let Some((text, line)) = lines.next() {
            in_header &= text.is_empty() || text.starts_with(b"#");
            let (mut options, mut bare_lines) = match after(mark, text) {
                Some(options) if in_header => (options.to_vec(), Vec::new()),
                Some(_) => {
                    submitter.warn(format!(
                        "{name} line {line} is ignored: {mark} lines must come before the first command"
                    ));
                    continue;
                }
                None if self.is_nearly_in(text) => {
                    submitter.warn(format!("{name} line {line} is only a comment: options are read after exactly `{mark}` and a space"));
                    continue;
                }
                None => continue,
            };
            while options.ends_with(b" \\") || options.ends_with(b"\t\\") {
                options.pop();
                let (next, number) = lines.next().unwrap_or_default();
                let comment = next.strip_prefix(b"#").map(|comment| after(mark, next).unwrap_or(comment));
                if comment.is_none() && !next.is_empty() && !next.starts_with(b"-") {
                    refuse!(
                        "{name} line {} ends in a backslash, but the next line has no option",
                        number - 1
                    );
                }
                bare_lines.extend((comment.is_none() && !next.is_empty()).then_some(number));
                options.extend(comment.unwrap_or(next));
            }
            let Some(words) = (self.split)(&options) else {
                refuse!("{name} line {line} opens a quote that is never closed")
            };
            directives.push(Directive {
                line,
                words: words.into_iter().map(OsString::from_vec).collect(),
                bare_lines,
            });
        }
        Ok(directives)
    }

    /// For a script that has none of ours.
    pub fn point_out_others(&self, text: &[u8], name: &str, submitter: &Submitter) {
        for mark in FOREIGN_MARKS.into_iter().chain([HQ.mark]).filter(|_| !self.is_in(text)) {
            if text
                .lines()
                .any(|line| after(mark, line).is_some_and(|rest| rest.trim_ascii().starts_with(b"-")))
            {
                let advice = if mark == HQ.mark {
                    ", and `berth setup hq` makes an `hq` that reads these"
                } else {
                    ""
                };
                submitter.warn(format!(
                    "the {mark} lines of {name} are not read; options go in {} lines{advice}",
                    self.mark
                ));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hyperqueue_takes_apostrophes_and_backslashes_as_text() {
        let split = |line: &str| {
            split_as_hyperqueue(line.as_bytes()).map(|words| words.join(&b'|').to_str_lossy().into_owned())
        };
        assert_eq!(
            split(r"--name nf-a_(it's)_(5'_end) --x a\b").unwrap(),
            r"--name|nf-a_(it's)_(5'_end)|--x|a\b"
        );
        assert_eq!(
            split(r#"--name="a \"b\"" --cwd 'c d' e\ f # why"#).unwrap(),
            r#"--name=a "b"|--cwd|c d|e f"#
        );
        assert_eq!(split("--name \"a"), None);
    }

    #[test]
    fn a_directive_is_the_same_however_it_is_continued() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut gap = || random.choice([" ", " \\\n#BERTH ", " \\\r\n#   ", " \\\n  "]).unwrap();
            let text = format!("#!/bin/sh\n#BERTH --a 1{}--b 'x y'{}--c\necho", gap(), gap());
            let directives = BERTH.read(text.as_bytes(), "s", &Submitter::silent()).unwrap();
            assert_eq!(directives[0].words, ["--a", "1", "--b", "x y", "--c"], "{text:?}");
            assert_eq!(directives[0].bare_lines.len(), text.matches("\n  ").count());
        }
    }
}
