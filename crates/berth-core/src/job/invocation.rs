//! From a task and its placement to the arguments, variables and paths of its process.
//!
//! The worker and `--dry-run` both use this, so that the plan shown is the plan carried out.

use std::sync::OnceLock;

use berth_topo::{CpuSet, GpuToken, Gpus, Machine, Placement, Share};
use bstr::ByteSlice;

use super::program::{Bind, Hook, TemplateCopy};
use super::step::Step;
use super::submission::Job;
use super::template::{self, Piece, Template, Value};
use super::variables::{self, Environment};
use crate::gang::Layout;
use crate::stream::Stream;
use crate::time::Outlook;
use crate::{AttemptId, JobId, WorkerId};

/// Of one text after its placeholders are filled in. Linux starts no command of a tenth of this.
pub const MAX_COMMAND_BYTES: usize = 16 << 20;

/// What is the same for all tasks of one worker.
#[derive(Clone, Debug)]
pub struct WorkerContext {
    /// The worker's own variables.
    pub environment: Environment,
    pub gpus: Gpus,
    pub state_folder: Vec<u8>,
    /// Where tasks write their results.
    pub results_folder: Option<Vec<u8>>,
    /// That in which each attempt with `--scratch` has one of its own.
    pub scratch_folder: Vec<u8>,
    share: Share,
    /// Set once the server has first welcomed the worker.
    pub worker: OnceLock<WorkerId>,
}

/// Where, inside a state folder, the child instances of a job's tasks are.
pub fn nests_of(job: JobId) -> String {
    format!("nests/{job}")
}

impl WorkerContext {
    pub fn new(machine: &Machine, environment: Environment, state_folder: Vec<u8>) -> Self {
        let (gpus, share) = (machine.topology.gpus.clone(), Share::template(machine));
        let (results_folder, scratch_folder, worker) = (None, b"SCRATCH".into(), OnceLock::new());
        Self { environment, gpus, state_folder, results_folder, scratch_folder, share, worker }
    }

    /// The attempt's `BERTH_SCRATCH`. Berth keeps its own notes beside it.
    pub fn scratch_of(&self, AttemptId { job, index, attempt }: AttemptId) -> Vec<u8> {
        [&self.scratch_folder[..], format!("/{job}.{index}.{attempt}/tmp").as_bytes()].concat()
    }

    pub fn result_file(&self, AttemptId { job, index, attempt }: AttemptId) -> Option<Vec<u8>> {
        Some([self.results_folder.as_deref()?, format!("/{job}.{index}.{attempt}").as_bytes()].concat())
    }

    /// The variables that all tasks of a job start from. [`Invocation::variables`] go on top.
    pub fn inherited(&self, job: &Job) -> Environment {
        let mut environment = variables::merge(job, &self.environment);
        if self.gpus.vendor.is_some() {
            environment.retain(|name, _| !variables::is_gpu_mask(name));
        }
        environment
    }
}

/// Why a task's placeholders cannot be filled in.
#[derive(Debug, thiserror::Error)]
pub enum Unfillable {
    #[error("{0:?} is used in shell arithmetic but is not a whole number")]
    NoInteger(bstr::BString),
    #[error("with its placeholders filled in, its command is longer than {} MiB", MAX_COMMAND_BYTES >> 20)]
    TooLong,
    #[error("its job lacks the text of a --template")]
    NoText,
}

/// One attempt, with everything that its process is made from.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub id: AttemptId,
    pub job: &'a Job,
    pub step: &'a Step,
    pub entry: Option<&'a [u8]>,
    pub placement: &'a Placement,
    /// How often the task has been continued.
    pub continues: u32,
}

impl Invocation<'_> {
    fn value(&self, value: Value) -> Vec<u8> {
        let entry = self.entry.unwrap_or_default();
        match value {
            Value::Entry | Value::Column(_) => self.step.program.value_in(entry, value).unwrap_or_default(),
            Value::Filtered(_, filter) => filter.apply(&self.value(value.bare())),
            Value::Task => self.step.array_id(self.id.index).to_string().into(),
            Value::Job => self.id.job.to_string().into(),
            Value::Attempt => self.id.attempt.to_string().into(),
            Value::Rank => value.spelled(&[]),
            Value::EarlierAttempts => self.id.attempt.saturating_sub(1).to_string().into(),
            Value::Cpus => self.placement.cpus().comma_list().into(),
            Value::Gpus => GpuToken::comma_list(&self.placement.gpus).into(),
            Value::Items(position) => self
                .placement
                .custom
                .values()
                .nth(position as usize)
                .map(|(_, items)| items.join(","))
                .unwrap_or_default()
                .into(),
        }
    }

    /// One for each entry of a batch, if it stands for those.
    fn each(&self, value: Value) -> Option<impl Iterator<Item = Vec<u8>>> {
        let items = (self.step.program.batch.is_some() && value.bare() == Value::Entry)
            .then(|| self.step.program.items(self.entry.unwrap_or_default()))?;
        Some(items.map(move |item| value.filter().map_or_else(|| item.to_vec(), |filter| filter.apply(item))))
    }

    /// In which it reaches shell code.
    fn shell_variables(&self, value: Value) -> Vec<(String, Vec<u8>)> {
        let name = value.shell_variable().unwrap_or_default();
        match self.each(value) {
            Some(items) => items.zip(1..).map(|(item, number)| (format!("{name}_{number}"), item)).collect(),
            None => vec![(name, self.value(value))],
        }
    }

    pub fn expand(&self, template: &Template) -> Result<Vec<u8>, Unfillable> {
        let mut text = Vec::new();
        for piece in &template.0 {
            match piece {
                Piece::Text(literal) => text.extend_from_slice(literal),
                Piece::Value(value) => text.append(&mut self.value(*value)),
                Piece::Export(value) => self
                    .shell_variables(*value)
                    .iter()
                    .for_each(|(name, value)| text.extend(template::export(name, value).bytes())),
                Piece::Each(value) => text.extend(bstr::join(
                    " ",
                    self.shell_variables(*value).iter().map(|(name, _)| format!("\"${{{name}}}\"")),
                )),
                Piece::Integer(value) => {
                    let value = self.value(*value);
                    let number = value.to_str().ok().and_then(|value| value.trim().parse::<i64>().ok());
                    let refusal = || Unfillable::NoInteger(value.clone().into());
                    text.extend(format!("({})", number.ok_or_else(refusal)?).bytes());
                }
            }
            if text.len() > MAX_COMMAND_BYTES {
                return Err(Unfillable::TooLong);
            }
        }
        Ok(text)
    }

    /// As it is shown. The worker puts in the path of bash, and that of a script's copy.
    pub fn argv(&self) -> Result<Vec<Vec<u8>>, Unfillable> {
        let (program, mut argv, mut bytes) = (&self.step.program, Vec::new(), 0);
        for (position, word) in program.argv.iter().enumerate() {
            let before = argv.len();
            match &word.0[..] {
                _ if position == 0 && program.prefers_bash => argv.push(b"bash".into()),
                [Piece::Value(value)] if let Some(items) = self.each(*value) => argv.extend(items),
                _ => argv.push(self.expand(word)?),
            }
            bytes += argv[before..].iter().map(Vec::len).sum::<usize>();
            if bytes > MAX_COMMAND_BYTES {
                return Err(Unfillable::TooLong);
            }
        }
        Ok(argv)
    }

    pub fn argv_of(&self, hook: &Hook) -> Result<Vec<Vec<u8>>, Unfillable> {
        Ok(vec![
            hook.shell.as_ref().map_or(b"bash".into(), |shell| shell.to_vec()),
            b"-c".into(),
            self.expand(&hook.code)?,
        ])
    }

    /// The path of a `--template`'s copy, and its text.
    pub fn copy(
        &self,
        copy: &TemplateCopy,
        context: &WorkerContext,
    ) -> Result<(Vec<u8>, Vec<u8>), Unfillable> {
        let text = self.job.texts.get(copy.text as usize).ok_or(Unfillable::NoText)?;
        Ok((joined(&self.workplace(context)?, self.expand(&copy.name)?), self.expand(text)?))
    }

    /// Where it runs: in its folder, or with staging in its scratch folder.
    pub fn workplace(&self, context: &WorkerContext) -> Result<Vec<u8>, Unfillable> {
        self.step.program.staging().map_or_else(|| self.cwd(), |_| Ok(context.scratch_of(self.id)))
    }

    /// That of its container, if it has one.
    pub fn image(&self) -> Result<Option<Vec<u8>>, Unfillable> {
        let image = self.step.program.container.as_ref().map(|container| self.expand(&container.image));
        Ok(image.transpose()?.map(|image| joined(&self.job.folder, image)))
    }

    /// A relative one starts in the task's folder.
    pub fn path(&self, path: &Template) -> Result<Vec<u8>, Unfillable> {
        Ok(joined(&self.cwd()?, self.expand(path)?))
    }

    /// The file to which a stream goes, if it has one.
    pub fn file(&self, stream: Stream) -> Result<Option<Vec<u8>>, Unfillable> {
        self.step.program.sink(stream).file().map(|path| self.path(path)).transpose()
    }

    /// The same for one of its ranks, if each has its own.
    pub fn rank_file(&self, stream: Stream, rank: u32) -> Result<Option<Vec<u8>>, Unfillable> {
        let with_rank = |piece: &Piece| match piece {
            Piece::Value(Value::Rank) => Piece::Text(rank.to_string().into_bytes().into()),
            other => other.clone(),
        };
        let path = self.step.program.rank_files[stream as usize].as_ref();
        path.map(|path| self.path(&Template(path.0.iter().map(with_rank).collect()))).transpose()
    }

    /// Whether its output files are added to, and not emptied first. A task may go on from its checkpoint also after
    /// a crash or a retry.
    pub fn appends(&self) -> bool {
        self.step.program.appends || (self.step.plan.may_continue() && self.id.attempt > 1)
    }

    /// The folder of its child instance inside the state folder, if it has one.
    pub fn nest(&self) -> Option<String> {
        let AttemptId { job, index, attempt } = self.id;
        self.step.program.nests.then(|| format!("{}/{}.{attempt}", nests_of(job), self.step.number(index)))
    }

    /// A relative one starts where the job was submitted.
    pub fn cwd(&self) -> Result<Vec<u8>, Unfillable> {
        let Some(cwd) = &self.step.program.cwd else { return Ok(self.job.folder.to_vec()) };
        Ok(joined(&self.job.folder, self.expand(cwd)?))
    }

    /// The variables that tell the task who and where it is, and those of `--env`, which win.
    pub fn variables(&self, context: &WorkerContext, outlook: &Outlook) -> Result<Environment, Unfillable> {
        let Self { placement, step: Step { program, .. }, .. } = *self;
        let mut variables = Environment::new();
        let mut set = |name: &str, value: Vec<u8>| variables.insert(name.into(), value);
        set("BERTH_DIR", context.state_folder.clone());
        set("BERTH_JOB", self.value(Value::Job));
        set("BERTH_TASK", self.value(Value::Task));
        set("BERTH_ATTEMPT", self.value(Value::Attempt));
        if self.step.plan.may_continue() {
            set("BERTH_CONTINUES", self.continues.to_string().into());
        }
        if self.entry.is_some() {
            set("BERTH_ENTRY", self.value(Value::Entry));
        }
        for piece in program.batch.iter().flat_map(|_| program.templates()).flat_map(|template| &template.0) {
            if let Piece::Each(value) = piece {
                self.shell_variables(*value).into_iter().for_each(|(name, value)| _ = set(&name, value));
            }
        }
        if let Some(path) = context.result_file(self.id) {
            set("BERTH_RESULT", path);
        }
        set("BERTH_CPUS", self.value(Value::Cpus));
        set("BERTH_GPUS", self.value(Value::Gpus));
        let mut share = context.share.of(placement, program.memory_limit_bytes);
        share.outer_rank = share.outer_rank.or(context.worker.get().map(|worker| worker.rank()));
        set(Share::VARIABLE, share.to_text().into());
        for (name, (amount, items)) in &placement.custom {
            let name = name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            set(
                &format!("BERTH_RESOURCE_{name}"),
                if items.is_empty() { amount.to_string() } else { items.join(",") }.into(),
            );
        }
        if let Some((end_ms, left)) = outlook.deadline {
            set("BERTH_DEADLINE", (end_ms / 1000).to_string().into());
            set("BERTH_TIME_LEFT", left.as_secs().to_string().into());
        }
        outlook.power.and_then(|power| set("BERTH_POWER", power.0.to_string().into()));
        outlook.work_left.and_then(|work| set("BERTH_WORK_LEFT", work.0.whole().to_string().into()));
        set("PWD", self.workplace(context)?);
        if program.scratch.is_some() {
            set("BERTH_SCRATCH", context.scratch_of(self.id));
            set("TMPDIR", context.scratch_of(self.id));
        }
        set(
            "OMP_NUM_THREADS",
            (placement.cores.len() * program.threads_per_core as usize).to_string().into(),
        );
        if program.bind == Bind::Threads {
            set("OMP_PLACES", omp_places(&placement.cores, program.threads_per_core as usize).into());
            set("OMP_PROC_BIND", "close".into());
        }
        if let Some((name, mask)) = context.gpus.mask(&placement.gpus) {
            set(name, mask.into());
        }
        for (name, value) in context.gpus.numbering() {
            set(name, (*value).into());
        }
        for (name, value) in &program.environment {
            variables.insert(name.to_vec(), self.expand(value)?);
        }
        Ok(variables)
    }
}

fn joined(folder: &[u8], path: Vec<u8>) -> Vec<u8> {
    if path.starts_with(b"/") { path } else { [folder, b"/", &path].concat() }
}

/// A place for each thread: its whole core if it is alone there, else a hardware thread.
fn omp_places(cores: &[CpuSet], threads_per_core: usize) -> String {
    let places: Vec<String> = match threads_per_core {
        1 => cores.iter().map(CpuSet::comma_list).collect(),
        _ => cores
            .iter()
            .flat_map(|core| core.iter().take(threads_per_core))
            .map(|cpu| cpu.to_string())
            .collect(),
    };
    format!("{{{}}}", places.join("},{"))
}

/// Tells a rank its number, and what it needs to find the others. [`Invocation::variables`] go on top.
pub fn rank_variables(layout: &Layout, rank: u32, hostfile: &[u8]) -> Environment {
    let (mut node, mut local) = (0, rank);
    while let Some(later) = layout.members.get(node).and_then(|member| local.checked_sub(member.ranks)) {
        (node, local) = (node + 1, later);
    }
    let (all, here) = (layout.rank_count(), layout.members.get(node).map_or(0, |member| member.ranks));
    let mut numbers = vec![
        ("BERTH_RANK", rank),
        ("BERTH_RANKS", all),
        ("BERTH_LOCAL_RANK", local),
        ("BERTH_LOCAL_RANKS", here),
    ];
    let mut variables = Environment::from([("BERTH_HOSTFILE".into(), hostfile.to_vec())]);
    // The names that `torchrun` sets, and that other frameworks have taken up.
    if !layout.lead.launcher.is_foreign() {
        numbers.extend([
            ("RANK", rank),
            ("WORLD_SIZE", all),
            ("LOCAL_RANK", local),
            ("LOCAL_WORLD_SIZE", here),
        ]);
        numbers.extend([("GROUP_RANK", node as u32)]);
        numbers.extend(layout.lead.port.map(|port| ("MASTER_PORT", port.into())));
        variables
            .extend(layout.members.first().map(|leader| ("MASTER_ADDR".into(), leader.host.clone().into())));
    }
    variables.extend(numbers.into_iter().map(|(name, number)| (name.into(), number.to_string().into())));
    variables
}
