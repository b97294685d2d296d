//! Naming jobs, workers and tasks on the command line.

use std::ops::Range;
use std::str::FromStr;

/// One argument: ids and ranges with commas between them, `last` or `all`.
#[derive(Clone, Debug, PartialEq)]
pub enum Selection {
    Ids(Vec<Range<u64>>),
    Last,
    All,
}

impl FromStr for Selection {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
                .filter(|range| !range.is_empty())
        };
        let parts = text.split([',', ' ', '\n']).filter(|part| !part.is_empty());
        match text {
            "last" => Ok(Self::Last),
            "all" => Ok(Self::All),
            _ => {
                let ranges = parts.map(range).collect::<Option<Vec<_>>>().filter(|ranges| !ranges.is_empty());
                ranges.map(Self::Ids).ok_or("expected ids such as 3 or 1-5,8, or `last` or `all`".into())
            }
        }
    }
}

/// `JOB` or `JOB.TASK`.
#[derive(Clone, Debug)]
pub struct TaskRef {
    pub job: Selection,
    /// A number, or in a workflow also `NAME` or `NAME[ID]`.
    pub task: Option<String>,
}

impl FromStr for TaskRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (job, task) =
            text.split_once('.').map_or((text, None), |(job, task)| (job, Some(task.to_owned())));
        match job {
            _ if job == "last" || job.parse::<u64>().is_ok() => Ok(Self { job: job.parse()?, task }),
            _ => Err("expected a job such as 3 or `last`, or a task such as 3.17".into()),
        }
    }
}

/// Completes "there is no job …".
impl std::fmt::Display for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let range = |ids: &Range<u64>| {
            if ids.end - ids.start == 1 {
                ids.start.to_string()
            } else {
                format!("{}-{}", ids.start, ids.end - 1)
            }
        };
        match self {
            Self::Ids(ranges) => f.write_str(&ranges.iter().map(range).collect::<Vec<_>>().join(",")),
            Self::Last | Self::All => f.write_str("yet"),
        }
    }
}
