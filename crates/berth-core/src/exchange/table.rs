//! The keys and values that a node knows.

use std::collections::HashMap;
use std::sync::Arc;

use super::messages::Data;

#[derive(Default)]
pub(super) struct Table {
    known: HashMap<Vec<u8>, Vec<u8>>,
    /// What barriers have brought, and nobody has asked about yet. A later value replaces an earlier one.
    unread: Vec<Arc<Data>>,
}

impl Table {
    pub fn learn(&mut self, data: Arc<Data>) {
        if !data.pairs.is_empty() {
            self.unread.push(data);
        }
    }

    pub fn insert(&mut self, key: &[u8], value: &[u8]) {
        self.read();
        self.known.insert(key.into(), value.into());
    }

    pub fn get(&mut self, key: &[u8]) -> Option<&[u8]> {
        self.read();
        self.known.get(key).map(Vec::as_slice)
    }

    fn read(&mut self) {
        for data in self.unread.drain(..) {
            let mut parts = data.pairs.split(|byte| *byte == 0).map(Vec::from);
            self.known.extend(std::iter::from_fn(|| parts.next().zip(parts.next())));
        }
    }
}
