//! Remarks on ranks, each made once for all the ranks that it is true of.

use std::collections::BTreeMap;

use super::text::{self, Page};
use super::{Host, Rank};

pub(super) fn render(
    hosts: &[Host],
    columns: usize,
    remarks: impl Fn(&Host, &Rank) -> Vec<String>,
) -> String {
    let mut hosts_of: BTreeMap<(Vec<usize>, String), Vec<usize>> = BTreeMap::new();
    for (index, host) in hosts.iter().enumerate() {
        let mut locals_of: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (local, rank) in host.ranks.iter().enumerate() {
            remarks(host, rank)
                .into_iter()
                .for_each(|remark| locals_of.entry(remark).or_default().push(local));
        }
        for (remark, locals) in locals_of {
            hosts_of.entry((locals, remark)).or_default().push(index);
        }
    }
    let mut notes: Vec<_> = hosts_of.into_iter().collect();
    notes.sort_by_key(|(_, indexes)| indexes[0]);

    let mut page = Page::new(columns);
    for ((locals, remark), indexes) in notes {
        // The legend of a folded entry does not say who a single rank is.
        let who = match (&indexes[..], &locals[..]) {
            (&[index], &[local]) if hosts.len() > 1 => {
                format!(" (rank {} on {})", hosts[index].ranks[local].number, hosts[index].name)
            }
            _ => String::new(),
        };
        let plural = text::plural(locals.len());
        let [indexes, locals] = [indexes, locals].map(|numbers| text::runs(numbers, "-").join(","));
        page.prose(&format!("H{indexes} Lrank{plural} {locals}{who}: {remark}"));
    }
    page.finish()
}
