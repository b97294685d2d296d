//! What the nodes of one task say to each other. They form a tree, so none has more than a few neighbours.

use std::ops::Range;
use std::sync::Arc;

use minicbor::{Decode, Encode};

use crate::Bytes;
use crate::watch::Absence;

/// A barrier of 4,681 nodes passes four levels each way, and no node sends its data more than eight times.
const CHILDREN: usize = 8;

/// Nodes go by their positions in the task's layout.
pub fn parent_of(node: usize) -> Option<usize> {
    node.checked_sub(1).map(|before| before / CHILDREN)
}

pub fn children_of(node: usize, nodes: usize) -> Range<usize> {
    (node * CHILDREN + 1).min(nodes)..((node + 1) * CHILDREN + 1).min(nodes)
}

/// What ranks have put since the last barrier.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Data {
    /// Those of PMI: a key, NUL, its value and NUL, again and again.
    #[n(0)]
    pub pairs: Bytes,
    /// Those of PMIx, which only its library can read.
    #[n(1)]
    pub blobs: Bytes,
}

impl Default for Data {
    fn default() -> Self {
        Self { pairs: Vec::new().into(), blobs: Vec::new().into() }
    }
}

impl Data {
    pub fn size_bytes(&self) -> usize {
        self.pairs.len() + self.blobs.len()
    }

    pub(super) fn append(&mut self, other: &Self) {
        self.pairs.extend_from_slice(&other.pairs);
        self.blobs.extend_from_slice(&other.blobs);
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Message {
    /// All ranks of this node and of those below it are in the barrier.
    #[n(0)]
    Up(#[n(0)] Data),
    /// All are.
    #[n(1)]
    Down(
        #[n(0)]
        #[cbor(with = "shared")]
        Arc<Data>,
    ),
    /// No barrier can be passed any more.
    #[n(2)]
    Left(#[n(0)] u32, #[n(1)] Absence),
    /// The task is to end with this code. Without one, Berth is ending it.
    #[n(3)]
    End(#[n(0)] Option<i32>),
}

mod shared {
    use std::sync::Arc;

    use minicbor::decode::{Decoder, Error as DecodeError};
    use minicbor::encode::{Encoder, Error, Write};

    use super::Data;

    pub fn encode<C, W: Write>(
        data: &Arc<Data>,
        to: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), Error<W::Error>> {
        to.encode(&**data).map(drop)
    }

    pub fn decode<C>(from: &mut Decoder, _: &mut C) -> Result<Arc<Data>, DecodeError> {
        from.decode().map(Arc::new)
    }
}
