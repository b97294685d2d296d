//! Paths, arguments and output are bytes, and JSON has only text. Here each byte is the character
//! of that number, which Python calls Latin-1.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use serde::Deserialize;

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub struct Word(pub OsString);

impl TryFrom<String> for Word {
    type Error = std::char::TryFromCharError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.chars().map(u8::try_from).collect::<Result<_, _>>().map(|bytes| Self(OsString::from_vec(bytes)))
    }
}

pub fn text(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}
