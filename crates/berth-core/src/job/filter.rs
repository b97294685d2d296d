//! What may follow a placeholder's name, as in `{:stem}`.

use std::fmt;

use bstr::ByteSlice;
use minicbor::{Decode, Encode};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Filter {
    #[n(0)]
    Dir,
    #[n(1)]
    Name,
    #[n(2)]
    Stem,
    #[n(3)]
    Ext,
    #[n(4)]
    NoExt,
    #[n(5)]
    Pad(#[n(0)] u8),
}

impl Filter {
    pub fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"dir" => Self::Dir,
            b"name" => Self::Name,
            b"stem" => Self::Stem,
            b"ext" => Self::Ext,
            b"noext" => Self::NoExt,
            [b'p', b'a', b'd', digit @ b'2'..=b'9'] => Self::Pad(digit - b'0'),
            _ => return None,
        })
    }

    pub fn apply(self, value: &[u8]) -> Vec<u8> {
        // `runs/a/` is the folder `a`.
        let path =
            &value[..value.iter().rposition(|byte| *byte != b'/').map_or(value.len(), |last| last + 1)];
        let name = path.rfind_byte(b'/').map_or(0, |slash| slash + 1);
        // The dot of a hidden file starts no extension.
        let dot = path
            .rfind_byte(b'.')
            .filter(|dot| path[name.min(*dot)..*dot].iter().any(|byte| *byte != b'.'))
            .unwrap_or(path.len());
        match self {
            Self::Dir if name == 0 => b".".into(),
            Self::Dir => path[..(name - 1).max(1)].into(),
            Self::Name => path[name..].into(),
            Self::Stem => path[name..dot].into(),
            Self::Ext => path.get(dot + 1..).unwrap_or_default().into(),
            Self::NoExt => path[..dot].into(),
            Self::Pad(width) => {
                let (sign, digits) = value.split_at(usize::from(value.starts_with(b"-")));
                [sign, &b"0".repeat(usize::from(width).saturating_sub(value.len())), digits].concat()
            }
        }
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pad(width) => write!(f, "pad{width}"),
            other => f.write_str(&format!("{other:?}").to_lowercase()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_come_apart() {
        let parts = |path: &str| {
            ["dir", "name", "stem", "ext", "noext"]
                .map(|name| {
                    String::from_utf8(Filter::named(name.as_bytes()).unwrap().apply(path.as_bytes())).unwrap()
                })
                .join("|")
        };
        assert_eq!(parts("a/b.tar.gz"), "a|b.tar.gz|b.tar|gz|a/b.tar");
        assert_eq!(parts("b"), ".|b|b||b");
        assert_eq!(parts("/.profile"), "/|.profile|.profile||/.profile");
        assert_eq!(parts("v1.2/run/"), "v1.2|run|run||v1.2/run");
        assert_eq!(parts("../.."), "..|..|..||../..");
        assert_eq!(parts(""), ".||||");
        assert_eq!(parts("/"), "/||||/");
    }

    #[test]
    fn padding_keeps_the_sign_and_every_digit() {
        assert_eq!(
            ["7", "-7", "12345"].map(|value| Filter::Pad(4).apply(value.as_bytes())),
            [&b"0007"[..], b"-007", b"12345"]
        );
    }
}
