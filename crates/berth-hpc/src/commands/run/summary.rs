//! A run's last lines and its exit code.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use berth_core::JobId;
use berth_server::Store;
use berth_wire::api::{JobSummary, Tally, TaskDetails};

use super::supervise::Ending;
use crate::error::{Error, OUT_OF_TIME, Result, SUCCESS, TASK_FAILED, stopped_by};
use crate::show;
use berth_client::{json, task_files};

pub struct Summary {
    pub job: JobSummary,
    failures: Vec<TaskDetails>,
    findings: Vec<Tally>,
    /// The most time that a task which is left is known to need.
    longest_need: Duration,
    /// The least that any of them asks for.
    shortest_request: Option<Duration>,
}

pub fn print_json(job: &JobSummary, folder: &Path) -> Result<()> {
    let mut object = serde_json::json!(json::Job::from(job));
    object["dir"] = folder.to_string_lossy().into();
    show::print(object)
}

impl Summary {
    pub fn read(
        store: &mut Store,
        id: JobId,
        ending: &Ending,
    ) -> std::result::Result<Self, berth_server::Error> {
        let mut failures = ending
            .failures
            .iter()
            .map(|index| store.task(id, *index))
            .collect::<std::result::Result<Vec<_>, _>>()?;
        failures.iter_mut().for_each(|task| task_files::add_tail_of_file(id, task));
        failures.sort_by_key(|task| task.summary.index);
        let jobs = store.load()?.jobs;
        let unlent = || jobs.iter().flat_map(|job| job.unlent());
        let shortest_request = unlent().map(|(terms, ..)| terms.timing.request).min().flatten();
        let longest_need = unlent().map(|(_, tries, _)| tries.at_least()).max().unwrap_or_default();
        Ok(Self {
            job: store.summary(id)?,
            failures,
            findings: store.tallies(id)?,
            longest_need,
            shortest_request,
        })
    }

    /// `flags` are those that a resume needs again. Gives the exit code.
    pub fn conclude(mut self, ending: Ending, elapsed: Duration, folder: &Path, flags: &[String]) -> u8 {
        let (counts, time, on_terminal) =
            (self.job.counts, show::duration(elapsed), std::io::stderr().is_terminal());
        self.findings.iter().for_each(show::findings::say);
        let code = match (ending.error, ending.signal) {
            (Some(error), _) => show::report(error),
            _ if counts.all_succeeded() => SUCCESS,
            _ if counts.unfinished() == 0 => TASK_FAILED,
            (None, Some((signal, leave))) => stopped_by(signal, leave),
            _ if ending.out_of_time => OUT_OF_TIME,
            _ => show::report(Error::System("every worker has ended before the job has".into())),
        };
        if code == SUCCESS {
            if counts.total() > 1 && on_terminal {
                show::say(&format!("{} succeeded in {time}", show::count(counts.total(), "task")));
            }
            return code;
        }
        // A single task's errors have just been shown live.
        self.failures
            .iter_mut()
            .filter(|task| counts.total() == 1 && on_terminal && task.step.program.stderr.file().is_none())
            .for_each(|task| task.stderr_tail.clear());
        let dir = format!("--dir {}", show::shell_word(folder.as_os_str().as_encoded_bytes()));
        show::task::failures(
            self.job.id,
            &self.failures,
            &counts,
            &format!("berth task list 1 --state failed {dir}"),
        );
        show::say(&format!("{} after {time}", show::counts(&counts)));
        if code == OUT_OF_TIME {
            let request = self
                .shortest_request
                .map(|time| format!(" with a --time-request of at least {}", show::duration(time)))
                .unwrap_or_default();
            show::say(&format!(
                "there is not enough time left for {}{request}",
                show::count(counts.unfinished(), "task")
            ));
            if !self.longest_need.is_zero() {
                show::say(&format!(
                    "a task that was cut off starts again only with more time than it had (up to {}), or with --warn to checkpoint",
                    show::duration(self.longest_need)
                ));
            }
        }
        let words = ["berth run".into(), dir]
            .into_iter()
            .chain(flags.iter().map(|flag| show::shell_word(flag.as_bytes())));
        show::say(&format!("to run what has not succeeded: {}", words.collect::<Vec<_>>().join(" ")));
        code
    }
}
