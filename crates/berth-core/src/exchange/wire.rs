//! The two forms in which ranks speak PMI.
//!
//! Version 1 has lines of `NAME=VALUE` with spaces between. So has the first message of version 2. Each later one is its
//! length in six characters, and `NAME=VALUE;` for each field, where `;;` stands for `;`.

use bstr::ByteSlice;

/// Far more than a key and a value. Only a request to spawn can be longer.
pub const MAX_REQUEST_BYTES: usize = 64 << 10;
const LENGTH_BYTES: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Version {
    #[default]
    One,
    Two,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub version: Version,
    pub fields: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Request {
    pub fn get(&self, name: &str) -> Option<&[u8]> {
        self.fields.iter().find(|(known, _)| known == name.as_bytes()).map(|(_, value)| &value[..])
    }

    pub fn command(&self) -> &[u8] {
        self.get("cmd").or(self.get("mcmd")).unwrap_or_default()
    }

    pub(super) fn asks_for_version_two(&self) -> bool {
        self.command() == b"init" && self.get("pmi_version") == Some(b"2")
    }
}

/// With its first bytes.
#[derive(Debug, PartialEq)]
pub struct Rubbish(pub Vec<u8>);

impl Rubbish {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(bytes[..bytes.len().min(40)].to_vec())
    }
}

/// Of one rank's connection.
#[derive(Default)]
pub struct Parser {
    version: Version,
    unread: Vec<u8>,
}

impl Parser {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    /// None until a whole one has come.
    pub fn next_request(&mut self) -> Result<Option<Request>, Rubbish> {
        let rubbish = || Rubbish::of(&self.unread);
        let (fields, length) = match self.version {
            Version::One => match self.unread.find_byte(b'\n').filter(|end| *end <= MAX_REQUEST_BYTES) {
                Some(end) => (words(&self.unread[..end]), end + 1),
                None if self.unread.len() > MAX_REQUEST_BYTES => return Err(rubbish()),
                None => return Ok(None),
            },
            Version::Two => {
                let Some((length, rest)) = self.unread.split_first_chunk::<LENGTH_BYTES>() else {
                    return Ok(None);
                };
                let length = length.trim_ascii().to_str().ok().and_then(|text| text.parse().ok());
                let length: usize =
                    length.filter(|length| *length <= MAX_REQUEST_BYTES).ok_or_else(rubbish)?;
                let Some(text) = rest.get(..length) else { return Ok(None) };
                (items(text), LENGTH_BYTES + length)
            }
        };
        let request = fields.map(|fields| Request { version: self.version, fields });
        let request = request.filter(|request| !request.command().is_empty()).ok_or_else(rubbish)?;
        self.unread.drain(..length);
        if request.asks_for_version_two() {
            self.version = Version::Two;
        } else if request.command() == b"finalize" {
            // A script may run another program.
            self.version = Version::One;
        }
        Ok(Some(request))
    }
}

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

fn field(text: &[u8]) -> Option<(Vec<u8>, Vec<u8>)> {
    text.split_once_str("=").filter(|_| !text.contains(&0)).map(|(name, value)| (name.into(), value.into()))
}

/// A value to put, and the message of an abort, take the rest of the line.
fn words(line: &[u8]) -> Option<Fields> {
    let last = [" value=", " message=", " error_msg="].iter().filter_map(|name| line.find(name)).min();
    let (words, last) = last.map_or((line, None), |start| (&line[..start], Some(&line[start + 1..])));
    words.split(|byte| *byte == b' ').filter(|word| !word.is_empty()).chain(last).map(field).collect()
}

fn items(text: &[u8]) -> Option<Fields> {
    let (mut fields, mut item, mut bytes) = (Vec::new(), Vec::new(), text.iter().peekable());
    while let Some(byte) = bytes.next() {
        match *byte == b';' && bytes.next_if_eq(&&b';').is_none() {
            true => fields.push(field(&std::mem::take(&mut item))?),
            false => item.push(*byte),
        }
    }
    item.is_empty().then_some(fields)
}

pub fn encode(version: Version, fields: &[(&str, &[u8])]) -> Vec<u8> {
    let each = |(name, value): &(&str, &[u8])| match version {
        Version::One => [name.as_bytes(), b"=", value].concat(),
        Version::Two => [name.as_bytes(), b"=", &value.replace(";", ";;"), b";"].concat(),
    };
    match version {
        Version::One => [&bstr::join(" ", fields.iter().map(each))[..], b"\n"].concat(),
        Version::Two => {
            let text = bstr::concat(fields.iter().map(each));
            [format!("{:<LENGTH_BYTES$}", text.len()).as_bytes(), &text].concat()
        }
    }
}
