//! `--each-rank`: every rank looks at itself, and rank 0 prints them all.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use berth_topo::CpuSet;
use berth_topo::affinity::Host;
use berth_worker::observe::Process;
use nix::unistd::Pid;

use super::foreign::{self, Subject};
use super::launchers::{self, Launched};
use super::roll_call::{QUIET, RollCall};
use crate::error::{Error, Result, refuse};
use crate::show;

/// Enough of the missing ranks to see which hosts they are on, in about a line.
const MOST_RUNS: usize = 12;

pub fn take_part(
    place: &Path,
    launch_id: Option<String>,
    timeout: Duration,
    print: impl Fn(&[Host]) -> Result<()>,
) -> Result<()> {
    let Some((launched, starter_cpus)) = nearest_launch() else {
        refuse!(
            "--each-rank found no launcher's rank variables; start it as in `mpirun -n 4 berth affinity --each-rank`"
        )
    };
    let Launched { launcher, rank, size, .. } = launched;
    let subject = Subject { number: rank, label: None, processes: vec![Pid::this()], starter_cpus };
    let mut own = foreign::host(vec![subject])?.ok_or(Error::System("cannot read /proc/self/task".into()))?;
    // Our threads say nothing about those of the user's program.
    own.ranks.iter_mut().for_each(|rank| rank.threads.clear());
    if size == Some(1) {
        return print(&[own]);
    }

    let Some(launch_id) = launch_id.or(launched.launch_id) else {
        refuse!("this {} does not say which launch a rank belongs to; add --launch-id $$", launcher.name)
    };
    let roll_call = RollCall::new(place, &format!("{} {launch_id}", launcher.name), timeout);
    let unusable = |error| Error::System(format!("the ranks cannot meet in {}: {error}", place.display()));
    let unanswered = |who: String| {
        Error::System(format!(
            "{who} within {}. Every rank must run this command, and every host must share {}; name a shared \
             folder with --dir, or wait longer with --timeout",
            show::duration(timeout),
            place.display()
        ))
    };
    if rank != 0 {
        return match roll_call.answer(rank, &own).map_err(unusable)? {
            true => Ok(()),
            false => Err(unanswered(format!("rank {rank} on {} did not hear from rank 0", own.name))),
        };
    }

    let mut hosts = BTreeMap::from([(own.name.clone(), own)]);
    let hear = |part: Host| match hosts.entry(part.name.clone()) {
        Entry::Occupied(mut whole) => foreign::merge(whole.get_mut(), part),
        Entry::Vacant(new) => _ = new.insert(part),
    };
    let heard = roll_call.call(size, hear).map_err(unusable)?;
    print(&in_rank_order(hosts.into_values().collect()))?;
    if size.is_none() {
        show::note(&format!(
            "{} does not say how many ranks there are; no more than these {} had answered after a wait of {}",
            launcher.name,
            heard.len(),
            show::duration(QUIET.min(timeout))
        ));
    }
    missing(&heard, size).map_or(Ok(()), |ranks| Err(unanswered(format!("{ranks} did not answer"))))
}

/// The innermost rank that this process is part of, and the mask of what started that.
fn nearest_launch() -> Option<(Launched, Option<CpuSet>)> {
    let mut process = Process::read(Pid::this())?;
    loop {
        let parent = Process::read(process.parent);
        if let Some(launched) = launchers::launched(&process, parent.as_ref()) {
            return Some((launched, parent.map(|parent| parent.cpus)));
        }
        process = parent?;
    }
}

/// Answers come in any order, which must not show.
fn in_rank_order(mut hosts: Vec<Host>) -> Vec<Host> {
    for host in &mut hosts {
        host.ranks.sort_by_key(|rank| rank.number);
        let first_user =
            |token| host.ranks.iter().flat_map(|rank| &rank.gpus).position(|used| *used == token);
        host.topology.gpus.devices.sort_by_cached_key(|gpu| first_user(gpu.token.clone()));
    }
    hosts.sort_by_key(|host| host.ranks.first().map(|rank| rank.number));
    hosts
}

/// As in `ranks 2, 4-7`.
fn missing(heard: &BTreeSet<u32>, size: Option<u32>) -> Option<String> {
    let ends = heard.iter().skip(1).copied().chain(size);
    let gaps: Vec<_> =
        heard.iter().zip(ends).filter(|(before, end)| end.saturating_sub(**before) > 1).collect();
    let count: u32 = gaps.iter().map(|(before, end)| end - *before - 1).sum();
    let mut runs: Vec<String> = (gaps.iter().take(MOST_RUNS))
        .map(|&(before, end)| match (before + 1, end - 1) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        })
        .collect();
    runs.extend((gaps.len() > MOST_RUNS).then(|| format!(".. ({count} in all)")));
    (count > 0).then(|| format!("rank{} {}", if count == 1 { "" } else { "s" }, runs.join(", ")))
}
