//! Running tasks, as their workers see them at this moment.

use std::ops::Range;

use berth_core::{JobId, WorkerId};
use berth_topo::affinity::Host;

use crate::error::Result;
use crate::show;
use berth_client::Folder;

/// The hosts on which these tasks run, or else any.
pub fn hosts(folder: &mut Folder, tasks: Option<(JobId, Range<u64>)>) -> Result<Vec<Host>> {
    let (mut hosts, mut from) = (Vec::new(), WorkerId::default());
    loop {
        let page = folder.binding_page(tasks.clone(), from)?;
        let Some((last, _)) = page.last() else { return Ok(hosts) };
        from = WorkerId(last.0 + 1);
        for (worker, host) in page {
            match host {
                Some(host) => hosts.extend(Some(host).filter(|host| !host.ranks.is_empty())),
                None => show::warning(&format!("worker {worker} does not answer, so its tasks are missing")),
            }
        }
    }
}
