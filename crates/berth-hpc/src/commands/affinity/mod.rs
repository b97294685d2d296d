//! `berth affinity`

mod each_rank;
mod foreign;
mod json;
mod launchers;
pub mod live;
mod roll_call;
mod srun;
mod tree;

use std::time::Duration;

use berth_topo::affinity::{self, Host, MIN_COLUMNS};
use clap::builder::RangedU64ValueParser;
use clap::{ArgGroup, Args, value_parser};
use nix::unistd::Pid;

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::options::TaskRef;
use crate::{options, show};
use berth_client::Folder;

#[derive(Args)]
#[command(group = ArgGroup::new("subject"))]
pub struct Affinity {
    /// Show these running tasks, beside their plan [default: all]
    #[arg(value_name = "JOB[.TASK]", group = "subject")]
    tasks: Option<TaskRef>,
    /// Show this process and its descendants, such as an mpirun and its ranks on this host
    #[arg(long, group = "subject", value_parser = value_parser!(i32).range(1..))]
    pid: Option<i32>,
    /// Be the program of mpirun, mpiexec or srun, and print one map of all its ranks
    #[arg(long, group = "subject")]
    each_rank: bool,
    /// How long the ranks of --each-rank wait for each other
    #[arg(long, value_name = "D", default_value = "60s", value_parser = options::duration, conflicts_with = "pid")]
    timeout: Duration,
    /// What tells this launch from others at the same time, if its launcher does not say
    #[arg(long, value_name = "TEXT", conflicts_with = "pid")]
    launch_id: Option<String>,
    /// Wrap lines at this width [default: the terminal's, else 80]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(MIN_COLUMNS as u64..))]
    columns: Option<usize>,
}

impl Affinity {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let columns = self.columns.unwrap_or_else(show::default_columns);
        let print = |hosts: &[Host]| show(hosts, columns, global.json);
        if let Some(pid) = self.pid {
            print(&[tree::host(Pid::from_raw(pid))?])?;
        } else if self.each_rank {
            each_rank::take_part(&global.path()?, self.launch_id, self.timeout, print)?;
        } else {
            let folder = &mut Folder::connect(global.path_in_use()?, show::tell)?;
            let tasks = self.tasks.map(|tasks| folder.resolve(&tasks)).transpose()?;
            match live::hosts(folder, tasks.map(|(job, indexes)| (job.id, indexes)))? {
                hosts if hosts.is_empty() && !global.json => show::note("no such task is running"),
                hosts => print(&hosts)?,
            }
        }
        Ok(SUCCESS)
    }
}

/// Prints the map, the threads' masks where they are known, and the differences where there is a plan.
pub fn show(hosts: &[Host], columns: usize, json: bool) -> Result<()> {
    if json {
        let mut array = show::JsonArray::default();
        array.extend(hosts.iter().map(json::host))?;
        return array.finish();
    }
    show::print(page(hosts, columns).trim_end())
}

pub fn page(hosts: &[Host], columns: usize) -> String {
    let mut page = affinity::render(hosts, columns);
    let threads = affinity::render_threads(hosts, columns);
    if !threads.is_empty() {
        page += &format!("\nThreads:\n{threads}");
    }
    if hosts.iter().flat_map(|host| &host.ranks).any(|rank| rank.plan.is_some()) {
        page += &match affinity::render_differences(hosts, columns).as_str() {
            "" => "\nAll is as planned.\n".to_owned(),
            differences => format!("\nNot as planned:\n{differences}"),
        };
    }
    page
}
