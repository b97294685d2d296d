//! Text with placeholders, after the client has found them.

use minicbor::{Decode, Encode};

use crate::Bytes;

/// What a placeholder stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Value {
    #[n(0)]
    Entry,
    #[n(1)]
    Task,
    #[n(2)]
    Job,
    #[n(3)]
    Attempt,
    #[n(4)]
    Column(#[n(0)] u32),
    /// The attempt's number, counted from 0. This and the next have no name in Berth's own options.
    #[n(30)]
    EarlierAttempts,
    /// As a comma list.
    #[n(31)]
    Cpus,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Piece {
    #[n(0)]
    Text(#[n(0)] Bytes),
    #[n(1)]
    Value(#[n(0)] Value),
    /// A value in shell arithmetic, which would evaluate anything but a number as code.
    #[n(2)]
    Integer(#[n(0)] Value),
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
#[cbor(transparent)]
pub struct Template(#[n(0)] pub Vec<Piece>);

impl Template {
    pub fn literal(text: impl AsRef<[u8]>) -> Self {
        let mut template = Self::default();
        template.push_text(text.as_ref());
        template
    }

    pub fn value(value: Value) -> Self {
        Self(vec![Piece::Value(value)])
    }

    pub fn push_text(&mut self, text: &[u8]) {
        match self.0.last_mut() {
            Some(Piece::Text(last)) => last.extend_from_slice(text),
            _ => self.0.push(Piece::Text(text.to_vec().into())),
        }
    }

    /// The text, if it is the same for every task.
    pub fn as_literal(&self) -> Option<&[u8]> {
        match &self.0[..] {
            [] => Some(&[]),
            [Piece::Text(text)] => Some(text),
            _ => None,
        }
    }

    pub fn values(&self) -> impl Iterator<Item = Value> + '_ {
        self.0.iter().filter_map(|piece| match piece {
            Piece::Text(_) => None,
            Piece::Value(value) | Piece::Integer(value) => Some(*value),
        })
    }
}
