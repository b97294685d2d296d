//! The options of `sbatch` that ask for what a running job has asked for. Slurm keeps no command line
//! that could be run again, so they come from `scontrol show job` and from the variables that `sbatch` sets.

use std::collections::BTreeMap;

use super::TIMEOUT;
use crate::Allocation;
use crate::query::{Query, unreadable};
use crate::variables::Variables;

/// Fields whose values may have spaces, and which therefore end their lines.
const TEXTS: [&str; 9] =
    ["JobName", "Command", "WorkDir", "Comment", "AdminComment", "SubmitLine", "StdErr", "StdIn", "StdOut"];
/// What `scontrol` shows where nothing was asked for.
const UNSET: [&str; 6] = ["", "(null)", "N/A", "0", "*", "NONE"];

const OF_FIELDS: [(&str, &str); 20] = [
    ("JobName", "job-name"),
    ("Account", "account"),
    ("QOS", "qos"),
    ("Partition", "partition"),
    ("Reservation", "reservation"),
    ("TimeLimit", "time"),
    ("TimeMin", "time-min"),
    ("NumNodes", "nodes"),
    ("ReqNodeList", "nodelist"),
    ("ExcNodeList", "exclude"),
    ("Features", "constraint"),
    ("Licenses", "licenses"),
    ("MinTmpDiskNode", "tmp"),
    ("CoreSpec", "core-spec"),
    ("Nice", "nice"),
    ("Comment", "comment"),
    ("MailUser", "mail-user"),
    ("MailType", "mail-type"),
    ("WorkDir", "chdir"),
    ("StdIn", "input"),
];

/// For these, the fields show also what Slurm has worked out, which `sbatch` might refuse beside the rest.
const OF_VARIABLES: [(&str, &str); 17] = [
    ("SLURM_NTASKS", "ntasks"),
    ("SLURM_NTASKS_PER_NODE", "ntasks-per-node"),
    ("SLURM_NTASKS_PER_SOCKET", "ntasks-per-socket"),
    ("SLURM_NTASKS_PER_CORE", "ntasks-per-core"),
    ("SLURM_NTASKS_PER_GPU", "ntasks-per-gpu"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_CPUS_PER_GPU", "cpus-per-gpu"),
    ("SLURM_THREADS_PER_CORE", "threads-per-core"),
    ("SLURM_GPUS", "gpus"),
    ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
    ("SLURM_GPUS_PER_SOCKET", "gpus-per-socket"),
    ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
    ("SLURM_MEM_PER_NODE", "mem"),
    ("SLURM_MEM_PER_CPU", "mem-per-cpu"),
    ("SLURM_MEM_PER_GPU", "mem-per-gpu"),
    ("SLURM_DISTRIBUTION", "distribution"),
    ("SLURM_EXPORT_ENV", "export"),
];

/// The fields of `scontrol show job`.
pub(super) struct Shown<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Shown<'a> {
    /// Refuses a job that is not one plain job script.
    pub fn of(text: &'a str, id: &str) -> Result<Self, String> {
        let mut fields = BTreeMap::new();
        for line in text.lines() {
            let mut rest = line.trim();
            while let Some((name, after)) = rest.split_once('=') {
                let (value, next) =
                    after.split_once(' ').filter(|_| !TEXTS.contains(&name)).unwrap_or((after, ""));
                fields.entry(name).or_insert(value);
                rest = next.trim_start();
            }
        }
        let shown = Self(fields);
        match () {
            () if shown.get("ArrayJobId").is_some() => {
                Err("this job is part of an array, all of which would be submitted again".into())
            }
            () if shown.get("HetJobId").is_some() => Err("this job is heterogeneous".into()),
            () if shown.get("JobId") != Some(id) || shown.get("TimeLimit").is_none() => {
                Err(unreadable("scontrol", "the job", text))
            }
            () if shown.get("BatchFlag").is_none() => Err("this job was not submitted with sbatch".into()),
            () => Ok(shown),
        }
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied().filter(|value| !UNSET.contains(value))
    }

    pub fn name(&self) -> &str {
        self.0.get("JobName").unwrap_or(&"")
    }

    /// `variables` are those that the script began with.
    pub fn options(&self, variables: &Variables) -> Vec<String> {
        let of_fields = OF_FIELDS.iter().filter_map(|(field, option)| Some((*option, self.get(field)?)));
        let of_variables =
            OF_VARIABLES.iter().filter_map(|(name, option)| Some((*option, variables.get(name)?)));
        let mut options = Vec::from_iter(
            of_fields.chain(of_variables).map(|(option, value)| format!("--{option}={value}")),
        );
        // `gres:gpu:2`, and in later releases `gres/gpu:2`.
        let resources = self.get("TresPerNode").into_iter().flat_map(|list| list.split(','));
        let resources = resources
            .map(|one| {
                one.strip_prefix("gres:").or(one.strip_prefix("gres/")).unwrap_or(one).replace('=', ":")
            })
            .filter(|one| !one.starts_with("gpu") || variables.get("SLURM_GPUS_PER_NODE").is_none());
        let resources = Vec::from_iter(resources).join(",");
        options.extend((!resources.is_empty()).then(|| format!("--gres={resources}")));
        let sharing = match self.get("OverSubscribe") {
            Some("NO") => Some("--exclusive"),
            Some("USER") => Some("--exclusive=user"),
            Some("MCS") => Some("--exclusive=mcs"),
            Some("YES") => Some("--oversubscribe"),
            _ => None,
        };
        let switches = [
            sharing,
            self.get("Contiguous").map(|_| "--contiguous"),
            Some(if self.get("Requeue").is_some() { "--requeue" } else { "--no-requeue" }),
        ];
        options.extend(switches.into_iter().flatten().map(String::from));
        options
    }

    /// Where a name has no `%j`, the next job must not empty this one's file.
    pub fn files(&self, job: &Allocation) -> Vec<String> {
        // Unlike `scontrol`, it shows the names before `%j` is filled in.
        let pattern = |field: &str| {
            let format = format!("--Format={field}:4096");
            let text = Query::new(&job.variables, TIMEOUT).run("squeue", &["-h", "-j", &job.id, &format]);
            let text = text.ok().map(|text| text.trim_end().to_owned()).filter(|text| text.starts_with('/'));
            let path = text.or(self.get(field).map(String::from))?;
            Some(match path.strip_suffix(&format!("/slurm-{}.out", job.id)) {
                Some(folder) => format!("{folder}/slurm-%j.out"),
                None => path,
            })
        };
        let is_apart = self.get("StdErr") != self.get("StdOut");
        let options = [
            Some("--open-mode=append".into()),
            pattern("StdOut").map(|path| format!("--output={path}")),
            is_apart.then(|| pattern("StdErr")).flatten().map(|path| format!("--error={path}")),
        ];
        options.into_iter().flatten().collect()
    }
}
