//! Naming jobs, workers and tasks on the command line.

use std::ops::Range;
use std::str::FromStr;

use berth_core::IndexSet;
use berth_core::job::select;

/// One argument: ids and ranges with commas between them, `last`, `all`, or the name of a job.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Ids(Vec<Range<u64>>),
    Last,
    All,
    Name(String),
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text, select::ids(text)) {
            ("last", _) => Ok(Self::Last),
            ("all", _) => Ok(Self::All),
            (_, Some(ranges)) => Ok(Self::Ids(ranges)),
            _ if text.chars().all(|c| c.is_ascii_digit() || c.is_whitespace() || "-,".contains(c)) => {
                Err("expected ids such as 3 or 1-5,8, or `last` or `all`".into())
            }
            _ => Ok(Self::Name(text.into())),
        }
    }
}

/// `JOB` or `JOB.TASKS`. A name may have dots, so only the folder can tell where it ends.
#[derive(Clone, Debug)]
pub struct TaskRef {
    pub job: Selection,
    /// Numbers, or in a workflow also `NAME` or `NAME[IDS]`.
    pub task: Option<String>,
}

impl FromStr for TaskRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (job, task) =
            text.split_once('.').map_or((text, None), |(job, task)| (job, Some(task.to_owned())));
        match job {
            _ if job == "last" || job.parse::<u64>().is_ok() => Ok(Self { job: job.parse()?, task }),
            _ if let Ok(name @ Selection::Name(_)) = text.parse() => Ok(Self { job: name, task: None }),
            _ => Err("expected a job such as 3 or `last`, or a task such as 3.17".into()),
        }
    }
}

/// Completes "there is no job …".
impl std::fmt::Display for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            // Joined into one range, an id that names no job would be passed over in silence.
            Self::Ids(ranges) => {
                Vec::from_iter(ranges.iter().map(|ids| IndexSet::from(ids.clone()).to_string()))
                    .join(",")
                    .fmt(f)
            }
            Self::Name(name) => write!(f, "named `{name}`"),
            Self::Last | Self::All => f.write_str("yet"),
        }
    }
}
