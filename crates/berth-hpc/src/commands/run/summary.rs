//! A run's last lines and its exit code.

use std::io::IsTerminal;
use std::path::Path;
use std::time::Duration;

use berth_client::{Folder, json};
use berth_core::job::Intake;
use berth_core::{JobId, State};
use berth_server::Store;
use berth_wire::api::{JobSummary, Tally};

use super::supervise::Ending;
use crate::error::{Error, OUT_OF_TIME, Result, SUCCESS, TASK_FAILED, stopped_by};
use crate::show;
use crate::show::causes::Rerun;

pub struct Summary {
    pub job: JobSummary,
    findings: Vec<Tally>,
    is_stream_left: bool,
    /// How many of the tasks that are left have been continued.
    continued: u64,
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
    pub fn read(store: &mut Store, id: JobId) -> std::result::Result<Self, berth_server::Error> {
        let jobs = store.load()?.jobs;
        let unlent = || jobs.iter().flat_map(|job| job.unlent());
        let shortest_request = unlent().map(|(terms, ..)| terms.timing.request).min().flatten();
        let longest_need = unlent().map(|(_, tries, _)| tries.at_least()).max().unwrap_or_default();
        Ok(Self {
            is_stream_left: store.standing(id)?.intake != Intake::Closed
                && store.job(id)?.pattern.is_some_and(|pattern| pattern.is_streamed),
            job: store.summary(id)?,
            findings: store.tallies(id)?,
            continued: unlent().filter(|(_, tries, _)| tries.continues > 0).map(|(.., set)| set.len()).sum(),
            longest_need,
            shortest_request,
        })
    }

    pub fn is_out_of_time(&self, ending: &Ending) -> bool {
        let is_for_time = ending.signal.map_or(ending.out_of_time, |(_, leave)| leave.is_for_time());
        is_for_time && ending.error.is_none() && !self.job.is_finished()
    }

    /// `flags` are those that a resume needs again, and `sequel` is what `--resubmit` has done. Gives the exit code.
    pub fn conclude(
        self,
        ending: Ending,
        elapsed: Duration,
        folder: &Path,
        flags: &[String],
        sequel: Option<(String, bool)>,
    ) -> u8 {
        let (counts, time, on_terminal) =
            (self.job.counts, show::duration(elapsed), std::io::stderr().is_terminal());
        self.findings.iter().for_each(show::findings::say);
        let code = match (ending.error, ending.signal) {
            (Some(error), _) => show::report(error),
            _ if self.job.has_succeeded() => SUCCESS,
            _ if self.job.is_finished() => TASK_FAILED,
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
        let dir = format!("--dir {}", show::shell_word(folder.as_os_str().as_encoded_bytes()));
        let words = ["berth run".into(), dir.clone()]
            .into_iter()
            .chain(flags.iter().map(|flag| show::shell_word(flag.as_bytes())));
        let resume = Vec::from_iter(words).join(" ");
        // The counts below are due even if the folder cannot be read.
        let read = || Folder::glance(folder.into())?.causes(self.job.id);
        let mut causes =
            (counts[State::Failed] > 0).then(read).and_then(|causes| causes.ok()).unwrap_or_default();
        // A single task's errors have just been shown live.
        let shown = causes
            .iter_mut()
            .map(|cause| &mut cause.example)
            .filter(|task| counts.total() == 1 && on_terminal && task.step.program.stderr.file().is_none());
        shown.for_each(|task| (task.stderr_tail, task.summary.last_words) = (Vec::new().into(), None));
        show::causes::say(
            &self.job,
            &causes,
            &Rerun::ByResuming(resume.clone()),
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
                    "a task that was cut off starts again only with more time than it had (up to {}), or with --resumable if it checkpoints",
                    show::duration(self.longest_need)
                ));
            }
        }
        if self.continued > 0 {
            show::say(&format!("{} will go on from a checkpoint", show::count(self.continued, "task")));
        }
        sequel.iter().for_each(|(words, _)| show::say(words));
        let has_advice =
            code == TASK_FAILED && !self.is_stream_left && show::causes::all_need_more(&self.job, &causes);
        if has_advice || sequel.is_some_and(|(_, goes_on)| goes_on) {
            return code;
        }
        show::say(&match self.is_stream_left {
            true => format!(
                "not all input has been read; to go on, repeat the command with the same input and {dir}"
            ),
            false => format!("to run what has not succeeded: {resume}"),
        });
        code
    }
}
