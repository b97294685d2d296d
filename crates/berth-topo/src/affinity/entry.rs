//! Hosts that are drawn as one.

use super::{Host, text};

pub(super) struct Entry<'a> {
    /// With their indexes, ascending. Never empty, and all have equally many ranks.
    pub hosts: Vec<(usize, &'a Host)>,
}

impl<'a> Entry<'a> {
    /// The host that is drawn for all.
    pub fn first(&self) -> &'a Host {
        self.hosts[0].1
    }

    pub fn is_folded(&self) -> bool {
        self.hosts.len() > 1
    }

    pub fn index_runs(&self) -> Vec<String> {
        text::runs(self.hosts.iter().map(|(index, _)| *index), "-")
    }

    /// What its first line starts with. It is kept short, since it indents the map.
    pub fn prefix(&self) -> String {
        format!("H{}: ", text::cut_off(self.index_runs(), 1, ","))
    }
}
