//! Users' files as bytes and as lines.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use bstr::ByteSlice;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{Error, Result, refuse};

/// An entry is passed in a variable, and Linux allows one of those 128 KiB.
pub const MAX_ENTRY_BYTES: usize = 100_000;
/// Those of `.xlsx` and `.ods`, which are ZIP archives, and of `.xls`.
const SPREADSHEET_STARTS: [&[u8]; 2] = [b"PK\x03\x04", b"\xd0\xcf\x11\xe0"];

pub struct Input {
    /// For messages.
    pub name: String,
    reader: BufReader<Box<dyn Read + Send>>,
    /// Lines that have been looked at and not taken, and the number of the first.
    ahead: VecDeque<Vec<u8>>,
    number: u64,
    after_cr: bool,
}

impl Input {
    /// `-` is standard input. A byte-order mark is taken off, and UTF-16 that has one becomes
    /// UTF-8. Any other bytes stay as they are.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_as_it_is(path).map(|Self { name, reader, .. }| Self::new(name, reader.into_inner()))
    }

    /// For a stream, whose first line must not wait for a look at its encoding, and for names that end in NUL.
    pub(crate) fn open_as_it_is(path: &Path) -> Result<Self> {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        let bytes: Box<dyn Read + Send> = if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path).map_err(|error| unreadable(&name, error))?)
        };
        Ok(Self::of_bytes(name, bytes))
    }

    pub(crate) fn new(name: String, bytes: impl Read + Send + 'static) -> Self {
        Self::of_bytes(
            name,
            Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes)),
        )
    }

    fn of_bytes(name: String, bytes: Box<dyn Read + Send>) -> Self {
        Self { name, reader: BufReader::new(bytes), ahead: VecDeque::new(), number: 1, after_cr: false }
    }

    /// Up to `most` bytes of what has not been read yet.
    pub fn head(&mut self, most: u64) -> Result<Vec<u8>> {
        let mut head = Vec::new();
        self.reader
            .by_ref()
            .take(most)
            .read_to_end(&mut head)
            .map_err(|error| unreadable(&self.name, error))?;
        Ok(head)
    }

    /// The number of the next line.
    pub(crate) fn line_number(&self) -> u64 {
        self.number
    }

    /// The line that comes so many after the next.
    pub(crate) fn peek(&mut self, offset: usize) -> Result<Option<&[u8]>> {
        while self.ahead.len() <= offset {
            let Some(line) = self.read_line()? else { return Ok(None) };
            self.ahead.push_back(line);
        }
        Ok(Some(&self.ahead[offset]))
    }

    /// Passes over lines that have been looked at.
    pub(crate) fn skip(&mut self, lines: usize) {
        self.ahead.drain(..lines);
        self.number += lines as u64;
    }

    /// A line ends at LF, CRLF or CR.
    fn read_line(&mut self) -> Result<Option<Vec<u8>>> {
        let (name, number, mut line) = (&self.name, self.number + self.ahead.len() as u64, Vec::new());
        loop {
            let bytes = self.reader.fill_buf().map_err(|error| unreadable(name, error))?;
            if std::mem::take(&mut self.after_cr) && bytes.starts_with(b"\n") {
                self.reader.consume(1);
                continue;
            }
            let (end, available) = (bytes.find_byteset(b"\r\n"), bytes.len());
            line.extend_from_slice(&bytes[..end.unwrap_or(available)]);
            self.after_cr = end.is_some_and(|end| bytes[end] == b'\r');
            self.reader.consume(end.map_or(available, |end| end + 1));
            if number == 1 && SPREADSHEET_STARTS.iter().any(|start| line.starts_with(start)) {
                refuse!("{name} is a spreadsheet's own file, or an archive; save it as CSV");
            } else if line.contains(&0) {
                refuse!(
                    "{name} line {number} has a NUL byte, which no argument can hold; is it a text file, saved as UTF-8? For entries that end in NUL, add --null"
                );
            } else if line.len() > MAX_ENTRY_BYTES {
                refuse!("{name} line {number} is longer than the limit of {MAX_ENTRY_BYTES} bytes");
            } else if available == 0 && line.is_empty() {
                return Ok(None);
            } else if available == 0 || end.is_some() {
                // `cat a.csv b.csv` leaves the second file's mark in the middle.
                return Ok(Some(
                    line.strip_prefix("\u{feff}".as_bytes()).map(<[u8]>::to_vec).unwrap_or(line),
                ));
            }
        }
    }

    /// The next line that is not blank, and its number.
    pub(crate) fn next_line(&mut self) -> Result<Option<(Vec<u8>, u64)>> {
        while let Some(line) = self.read_line()? {
            self.number += 1;
            if !line.trim_ascii().is_empty() {
                return Ok(Some((line, self.number - 1)));
            }
        }
        Ok(None)
    }

    /// The next entry that ends in NUL and is not empty.
    pub(crate) fn next_terminated(&mut self) -> Result<Option<Vec<u8>>> {
        loop {
            let mut entry = Vec::new();
            self.reader
                .by_ref()
                .take(MAX_ENTRY_BYTES as u64 + 1)
                .read_until(0, &mut entry)
                .map_err(|error| unreadable(&self.name, error))?;
            self.number += 1;
            match entry.pop_if(|last| *last == 0) {
                Some(_) if entry.is_empty() => {}
                None if self.number == 2 && entry.contains(&b'\n') => {
                    refuse!("{} has lines and no NUL; leave --null out, or use `find -print0`", self.name)
                }
                _ if entry.len() > MAX_ENTRY_BYTES => refuse!(
                    "entry {} of {} is longer than the limit of {MAX_ENTRY_BYTES} bytes",
                    self.number - 1,
                    self.name
                ),
                _ => return Ok(Some(entry).filter(|entry| !entry.is_empty())),
            }
        }
    }

    /// Calls `take` with each line that is not blank, and its number.
    pub fn each_line(mut self, mut take: impl FnMut(&[u8], u64) -> Result<()>) -> Result<()> {
        while let Some((line, number)) = self.next_line()? {
            take(&line, number)?;
        }
        Ok(())
    }
}

/// Whether it starts or ends with a space of any kind, which nobody sees in a file.
pub fn has_outer_space(text: &[u8]) -> bool {
    text.trim_with(char::is_whitespace).len() < text.len()
}

pub fn unreadable(name: &str, error: impl std::fmt::Display) -> Error {
    Error::Refused(format!("cannot read {name}: {error}"))
}

#[cfg(test)]
impl Input {
    pub fn of(bytes: &[u8]) -> Self {
        Self::new("in".into(), io::Cursor::new(bytes.to_vec()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        Input::of(bytes).each_line(|line, _| {
            lines.push(line.to_vec());
            Ok(())
        })?;
        Ok(lines)
    }

    #[test]
    fn lines_are_the_same_however_the_file_was_saved() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let line = |_| (0..random.usize(0..4_000)).map(|_| random.u8(14..)).chain(*b"x").rev().collect();
            let wanted: Vec<Vec<u8>> = (0..6).map(line).collect();
            let ending = random.choice(["\n", "\r\n", "\r", "\n\n", "\r\n \t\r\n"]).unwrap();
            let (mark, last) =
                (random.choice(["", "\u{feff}"]).unwrap(), random.choice(["", ending]).unwrap());
            assert_eq!(
                lines(&[mark.as_bytes(), &wanted.join(ending.as_bytes()), last.as_bytes()].concat()).unwrap(),
                wanted
            );
        }
        let utf16: Vec<u8> = "\u{feff}é\r\nb".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(lines(&utf16).unwrap(), ["é".as_bytes(), b"b"]);
    }

    #[test]
    fn errors_name_the_line() {
        assert!(format!("{:?}", lines(b"a\r\n\r\nb\0")).contains("in line 3 has a NUL"));
        assert!(
            format!("{:?}", lines(&[b"a\n", &[b'x'; 200_000][..]].concat())).contains("in line 2 is longer")
        );
    }
}
