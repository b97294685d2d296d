//! What each letter stands for.

use super::entry::Entry;
use super::fold::{GpuIdentity, label_without_pid};
use super::{map, text};

/// A longer cell, such as a list of every other CPU, would push all rows past the terminal's edge.
const WIDEST_ALIGNED: usize = 24;

pub(super) fn lines(entries: &[Entry]) -> Vec<String> {
    let hosts = || entries.iter().map(Entry::first);
    let any_gpu = hosts().flat_map(|host| &host.ranks).any(|rank| !rank.gpus.is_empty());
    let mut lines: Vec<String> = entries.iter().flat_map(|entry| rows(entry, any_gpu)).collect();

    let mut key = vec!["[ ] package", "< > NUMA node", "/ between cores", ". unused"];
    if hosts().any(|host| !host.topology.cpus().is_subset(&host.topology.allowed)) {
        key.push("~ not ours");
    }
    if entries.iter().any(|entry| (0..entry.first().ranks.len()).any(|local| gpus_differ(entry, local))) {
        key.push("#N each host's GPU at position N");
    }
    lines.push(key.join("   "));
    lines
}

fn rows(entry: &Entry, with_gpus: bool) -> Vec<String> {
    let (ranks, prefix) = (&entry.first().ranks, entry.prefix());
    let cells = |(local, letter): (usize, char)| {
        let rank = &ranks[local];
        let mut cells = vec![format!("{letter} = Lrank {local}")];
        // The header says which ranks the hosts of a folded entry have.
        cells.extend((!entry.is_folded()).then(|| format!("rank {}", rank.number)));
        cells.push(text::cpus(&rank.cpus));
        cells.extend(with_gpus.then(|| gpus(entry, local)));
        let same_label = entry.hosts.iter().all(|(_, host)| host.ranks[local].label == rank.label);
        cells.extend(if same_label { rank.label.clone() } else { Some(label_without_pid(rank).into()) });
        cells
    };
    let rows: Vec<Vec<String>> = map::letters(ranks).enumerate().map(cells).collect();
    let width = |column: usize| {
        let widths = rows.iter().filter_map(|row| row.get(column)).map(String::len);
        widths.filter(|width| *width <= WIDEST_ALIGNED).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(width).collect();
    let line = |(local, row): (usize, &Vec<String>)| {
        let start = format!("{:1$}", if local == 0 { prefix.as_str() } else { "" }, prefix.len());
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  "));
        start + cells.collect::<String>().trim_end_matches(' ')
    };
    rows.iter().enumerate().map(line).collect()
}

fn gpus_differ(entry: &Entry, local: usize) -> bool {
    entry.hosts.iter().any(|(_, host)| host.ranks[local].gpus != entry.first().ranks[local].gpus)
}

fn gpus(entry: &Entry, local: usize) -> String {
    let (host, by_position) = (entry.first(), gpus_differ(entry, local));
    let name = |token| match GpuIdentity::of(token, host) {
        GpuIdentity::Place { position, .. } if by_position => format!("#{position}"),
        _ => token.to_string(),
    };
    text::gpus(&host.ranks[local].gpus.iter().map(name).collect::<Vec<_>>())
}
