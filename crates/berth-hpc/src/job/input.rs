//! Users' files as bytes and as lines.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use bstr::ByteSlice;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::error::{Error, Result, refuse};

/// An entry is passed in a variable, and Linux allows one of those 128 KiB.
pub const MAX_ENTRY_BYTES: usize = 100_000;

pub struct Input {
    /// For messages.
    pub name: String,
    pub reader: BufReader<Box<dyn Read>>,
}

impl Input {
    /// `-` is standard input. A byte-order mark is taken off, and UTF-16 that has one becomes
    /// UTF-8. Any other bytes stay as they are.
    pub fn open(path: &Path) -> Result<Self> {
        let name = if path == "-" { "standard input".into() } else { path.display().to_string() };
        let bytes: Box<dyn Read> = if path == "-" {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path).map_err(|error| unreadable(&name, error))?)
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        Ok(Self { name, reader: BufReader::new(Box::new(text)) })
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

    pub fn check_entry(name: &str, line: u64, entry: &[u8]) -> Result<()> {
        if entry.contains(&0) {
            refuse!(
                "{name} line {line} has a NUL byte, which no argument can hold; is it a text file, saved as UTF-8?"
            );
        }
        if entry.len() > MAX_ENTRY_BYTES {
            refuse!("{name} line {line} is longer than the limit of {MAX_ENTRY_BYTES} bytes");
        }
        Ok(())
    }

    /// Calls `take` with each line that is not blank. A line ends at LF, CRLF or CR.
    pub fn each_line(mut self, mut take: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let (mut line, mut number, mut after_cr) = (Vec::new(), 1, false);
        loop {
            let bytes = self.reader.fill_buf().map_err(|error| unreadable(&self.name, error))?;
            let (end, at_end) = (bytes.find_byteset(b"\r\n"), bytes.is_empty());
            line.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            let (ending, used) = end.map_or((None, bytes.len()), |end| (Some(bytes[end]), end + 1));
            self.reader.consume(used);
            Self::check_entry(&self.name, number, &line)?;
            if ending.is_some() || at_end {
                if !line.trim_ascii().is_empty() {
                    take(&line)?;
                }
                number += u64::from(!(after_cr && line.is_empty() && ending == Some(b'\n')));
                after_cr = ending == Some(b'\r');
                line.clear();
            }
            if at_end {
                return Ok(());
            }
        }
    }
}

pub fn unreadable(name: &str, error: impl std::fmt::Display) -> Error {
    Error::Usage(format!("cannot read {name}: {error}"))
}

#[cfg(test)]
impl Input {
    pub fn of(bytes: &[u8]) -> Self {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        io::Write::write_all(&mut file, bytes).unwrap();
        Self { name: "in".into(), ..Self::open(file.path()).unwrap() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut lines = Vec::new();
        Input::of(bytes).each_line(|line| {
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
