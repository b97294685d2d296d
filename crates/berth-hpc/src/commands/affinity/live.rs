//! Running tasks, as their workers see them at this moment.

use std::collections::BTreeMap;

use berth_core::{IndexSet, JobId, WorkerId};
use berth_topo::affinity::Host;

use crate::error::Result;
use crate::show;
use berth_client::Folder;

/// The hosts on which these tasks run, or else any.
pub fn hosts(folder: &mut Folder, tasks: Option<(JobId, IndexSet)>) -> Result<Vec<Host>> {
    let queries = match tasks {
        Some((job, indexes)) => indexes.ranges().map(|run| Some((job, run))).collect(),
        None => vec![None],
    };
    let mut hosts = BTreeMap::<WorkerId, Host>::new();
    for tasks in queries {
        let mut from = WorkerId::default();
        loop {
            let page = folder.binding_page(tasks.clone(), from)?;
            let Some((last, _)) = page.last() else { break };
            from = WorkerId(last.0 + 1);
            for (worker, host) in page {
                match (host, hosts.get_mut(&worker)) {
                    (Some(host), Some(known)) => known.ranks.extend(host.ranks),
                    (Some(host), None) => drop(hosts.insert(worker, host)),
                    (None, _) => {
                        show::warning(&format!("worker {worker} does not answer, so its tasks are missing"))
                    }
                }
            }
        }
    }
    Ok(hosts.into_values().filter(|host| !host.ranks.is_empty()).collect())
}
